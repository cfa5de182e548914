# Builds the programs and the library; `make help` lists the other targets, and docs/internals/development.md explains them.
# Each top-level folder's sources are archived together; programs link the archives they may use.
BUILD ?= build
CFLAGS ?= -O2 -g
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

.DEFAULT_GOAL := all
.PHONY: all run setup clean help libraries
.SECONDARY:
.SUFFIXES:
.DELETE_ON_ERROR:
MAKEFLAGS += --no-print-directory

include mk/settings.mk
include mk/cuda.mk
include mk/xgrammar.mk

PACKAGES := jansson libpcre2-8 libutf8proc libedit libcurl libxxhash libcrypto inih liburing libprotobuf-c libsystemd md4c
PACKAGE_CFLAGS := $(shell pkg-config --cflags $(PACKAGES) 2>/dev/null)
HTTP_CFLAGS := $(shell pkg-config --cflags libmicrohttpd 2>/dev/null)
PACKAGE_LIBS := $(shell pkg-config --libs $(PACKAGES) libmicrohttpd 2>/dev/null)
LANGUAGE_FLAGS := -std=c17 -D_GNU_SOURCE -I. -Iclient/include -I$(BUILD)/gen $(PACKAGE_CFLAGS)
C_COMMAND := $(CC) $(LANGUAGE_FLAGS) -Wall -Wextra -Wshadow -Wvla $(if $(WERROR),-Werror) -fPIC -fvisibility=hidden \
	-pthread $(CPPFLAGS) $(CFLAGS)
CPU_KERNEL_FLAGS := -fopenmp -O3 -ffp-contract=fast -Wno-psabi
LINK_COMMAND := $(CC) $(CFLAGS) $(LDFLAGS)
# GCC's OpenMP runtime is linked statically, so that kernels/cpu/backend.c can configure it before it starts.
OPENMP_LIBS := $(if $(findstring clang,$(shell $(CC) --version 2>/dev/null)),-fopenmp,-l:libgomp.a)
LIBS := -Wl,--as-needed $(PACKAGE_LIBS) -lcsv -pthread $(OPENMP_LIBS) -lm

sources = $(sort $(shell find $(1) -name '*.$(2)'))
objects = $(patsubst %,$(BUILD)/obj/%.o,$(basename $(1)))
archive = $(patsubst %,$(BUILD)/obj/%.a,$(1))
link_inputs = $(filter %.o %.a,$^)

PROTO_SOURCES := $(patsubst %.proto,$(BUILD)/gen/%.pb-c.c,$(wildcard proto/*.proto))
base_SOURCES := $(wildcard base/*.c)
select_SOURCES := $(wildcard kernels/select/*.c)
kernels_SOURCES := $(filter-out kernels/no_cuda.c $(select_SOURCES),$(call sources,kernels,c)) \
	$(if $(CUDA_NVCC),$(call sources,kernels/cuda,cu),kernels/no_cuda.c)
model_SOURCES := $(filter-out model/tool/% model/grammar/no_xgrammar.c,$(call sources,model,c)) $(XGRAMMAR_SHIM)
hub_SOURCES := $(wildcard hub/*.c)
ipc_SOURCES := $(wildcard ipc/*.c) $(PROTO_SOURCES)
daemon_SOURCES := $(filter-out daemon/main.c,$(call sources,daemon,c))
client_SOURCES := $(wildcard client/lib/*.c)
cli_SOURCES := $(filter-out client/cli/main.c,$(call sources,$(addprefix client/,cli common http measure),c))

PROGRAMS := $(addprefix $(BUILD)/bin/,latentd latent latent-model)
LIBRARY := $(BUILD)/lib/liblatent-client.so.1
LIBRARY_LINKS := $(BUILD)/lib/libclient.so $(BUILD)/lib/liblatent-client.so
EXAMPLES := $(patsubst client/%.c,$(BUILD)/%,$(wildcard client/examples/*.c))

all: $(PROGRAMS) $(LIBRARY_LINKS) $(EXAMPLES)
	@echo 'Built $(BUILD)/bin $(BACK_ENDS)'
	$(if $(XGRAMMAR_LIBS),,@echo 'Without XGrammar, it refuses json_schema and forced tool calls; `make setup` builds that.')

# Targets that install packages first build in a second make, which sees what was installed.
JOBS = $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))

setup: xgrammar
	@scripts/setup.sh build

run: setup
	@$(MAKE) $(JOBS) all
	@scripts/foreground.sh $(BUILD)/bin/latent run $(MODEL)

libraries:
	$(if $(PACKAGE_LIBS),,$(error Libraries are missing; `make setup` installs them))

define link
$(call step,link)
$(Q)$(LINK_COMMAND) -o $@ $(link_inputs) $(if $(filter %/model.a,$^),$(XGRAMMAR_LIBS)) $(LIBS) \
	$(if $(filter %/kernels.a,$^),$(CUDA_LIBS))
endef

$(PROGRAMS) $(LIBRARY): $(call setting,LINK_COMMAND)
$(BUILD)/bin/latentd: $(call objects,daemon/main.c) $(call archive,daemon model kernels select ipc base)
	$(link)
$(BUILD)/bin/latent-model: $(call objects,$(wildcard model/tool/*.c)) $(call archive,model select hub base)
	$(link)
$(BUILD)/bin/latent: $(call objects,client/cli/main.c) $(call archive,cli client hub ipc base)
	$(link)

$(LIBRARY): $(call objects,$(client_SOURCES)) $(call archive,ipc base) client/lib/client.map
	$(call step,link)
	$(Q)$(LINK_COMMAND) -shared -Wl,-soname,$(@F),--version-script=client/lib/client.map -o $@ $(link_inputs) $(LIBS)
$(LIBRARY_LINKS): $(LIBRARY)
	$(Q)ln -sf $(<F) $@

$(BUILD)/examples/%: $(BUILD)/obj/client/examples/%.o $(BUILD)/lib/libclient.so
	$(call step,link)
	$(Q)$(LINK_COMMAND) -o $@ $< -L$(BUILD)/lib -Wl,-rpath,'$$ORIGIN/../lib' -lclient

include mk/check.mk
include mk/fuzz.mk
include mk/install.mk

# The list of sources is a prerequisite too, so that a deleted file leaves its archive.
$(foreach folder,base select hub kernels model ipc daemon client cli test-support,\
	$(eval $(call archive,$(folder)): $(call objects,$($(folder)_SOURCES)) $(call setting,$(folder)_SOURCES)))
$(BUILD)/obj/%.a:
	$(Q)mkdir -p $(@D) && rm -f $@ && $(AR) rcs $@ $(link_inputs)

$(BUILD)/gen/%.pb-c.c $(BUILD)/gen/%.pb-c.h: %.proto | libraries
	$(call step,protoc)
	$(Q)protoc-c --c_out=$(BUILD)/gen $<

$(call objects,$(wildcard kernels/cpu/*.c)): $(call setting,CPU_KERNEL_FLAGS)
$(BUILD)/obj/%.o: %.c $(call setting,C_COMMAND) | $(PROTO_SOURCES) libraries
	$(call step,cc)
	$(Q)$(C_COMMAND) $(if $(filter kernels/cpu/%,$<),$(CPU_KERNEL_FLAGS)) \
		$(if $(filter client/http/%,$<),$(HTTP_CFLAGS)) -MMD -MP -c $< -o $@

clean:
	rm -rf $(BUILD)

help:
	@echo 'make            build the programs and the library in $(BUILD)/'
	@echo 'make setup      install the distribution packages that the build needs, and XGrammar'
	@echo 'make run        set up, build, download MODEL and chat with it'
	@echo 'make test       set up and run every test that this machine can'
	@echo '                `make test-packages` and `make test-systemd` are the slower ones'
	@echo '                `make test-multi-gpu` is for a host with two GPUs or more'
	@echo 'make fuzz       run each fuzz target for FUZZ_SECONDS ($(FUZZ_SECONDS))'
	@echo 'make lint       check formatting and run the linters; `make format` reformats'
	@echo 'make bench      time the CUDA kernels'
	@echo 'make install    install under PREFIX ($(PREFIX)); `make uninstall` undoes it'
	@echo 'make deb        build Debian packages in $(DEB_DIR)/'
	@echo 'make clean      remove $(BUILD)/'

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
