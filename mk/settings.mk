# $(BUILD)/settings/NAME holds the value that variable NAME had in the last build, and is rewritten only when that
# changes. Whatever depends on the file is therefore rebuilt with its variable.
setting = $(addprefix $(BUILD)/settings/,$(1))
quote = '$(subst ','\'',$(1))'

.PHONY: always
$(BUILD)/settings/%: always
	@mkdir -p $(@D)
	@printf '%s\n' $(call quote,$($*)) | cmp -s - $@ || printf '%s\n' $(call quote,$($*)) > $@

# `make install` keeps the last build's choices. Under sudo, PATH and the environment differ, and it would otherwise
# build something else and install that.
CHOICES := CC CPPFLAGS CFLAGS LDFLAGS WERROR NVCC NVCCFLAGS CUDA_ARCHS CXX CXXFLAGS XGRAMMAR
all: $(call setting,$(CHOICES))
ifeq ($(MAKECMDGOALS),install)
$(foreach path,$(wildcard $(call setting,$(CHOICES))),$(eval $(notdir $(path)) := $$(file <$(path))))
endif

# One short line for each step, or with V=1 the commands themselves.
Q := $(if $(V),,@)
step = @mkdir -p $(@D) $(if $(V),,&& printf '  %-7s%s\n' $(1) $@)
