# XGrammar fills the token masks of constrained replies. It is built once for each user, outside every build folder.
# With XGRAMMAR empty, or before `make setup`, the daemon is built without it.
.PHONY: xgrammar
XGRAMMAR_VERSION := $(shell sed -n 's/^xgrammar==\([^ ]*\).*/\1/p' scripts/xgrammar-requirements.txt)
XGRAMMAR ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/latent-build/xgrammar-$(XGRAMMAR_VERSION)
CXXFLAGS ?= -O2 -g

ifneq ($(and $(XGRAMMAR),$(wildcard $(XGRAMMAR)/lib/libxgrammar.a)),)
XGRAMMAR_SHIM := model/grammar/xgrammar.cc model/grammar/budget.cc
XGRAMMAR_LIBS := $(XGRAMMAR)/lib/libxgrammar.a -lstdc++ -Wl,--wrap=_Znwm,--wrap=_ZdlPv,--wrap=_ZdlPvm,--undefined=__wrap__Znwm
else
XGRAMMAR_SHIM := model/grammar/no_xgrammar.c
endif

xgrammar:
ifneq ($(XGRAMMAR),)
	@scripts/setup.sh build $(if $(XGRAMMAR_LIBS),,xgrammar)
	@CXX=$(call quote,$(CXX)) scripts/xgrammar.sh $(call quote,$(XGRAMMAR))
endif

# Not with CFLAGS: the shim shares inline functions with the library, so a sanitizer must see both or neither.
CXX_COMMAND := $(CXX) -std=c++17 -I. -isystem $(XGRAMMAR)/include -Wall -Wextra $(if $(WERROR),-Werror) -fPIC \
	-fvisibility=hidden $(CPPFLAGS) $(CXXFLAGS)

$(BUILD)/obj/%.o: %.cc $(call setting,CXX_COMMAND)
	$(call step,c++)
	$(Q)$(CXX_COMMAND) -MMD -MP -c $< -o $@
