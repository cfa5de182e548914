# tests/fuzz/fuzz_NAME.c is a libFuzzer target. They are built by a second make, with clang, in $(FUZZ_BUILD).
.PHONY: fuzz fuzz-programs
FUZZ_CC ?= clang-14
FUZZ_SECONDS ?= 120
FUZZERS ?= $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))
FUZZ_BUILD ?= $(BUILD)/fuzz
FUZZ_CFLAGS := -O1 -g -fno-omit-frame-pointer -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all

fuzz:
	@scripts/setup.sh build fuzz
	@$(MAKE) $(JOBS) fuzz-programs BUILD=$(FUZZ_BUILD) NVCC= XGRAMMAR= CC=$(call quote,$(FUZZ_CC)) CFLAGS='$(FUZZ_CFLAGS)'
	@tests/fuzz/run.sh $(FUZZ_BUILD) $(FUZZ_SECONDS) $(FUZZERS)

FUZZ_PROGRAMS := $(addprefix $(BUILD)/bin/fuzz_,$(FUZZERS))
fuzz-programs: $(FUZZ_PROGRAMS)

$(FUZZ_PROGRAMS): $(BUILD)/bin/%: $(BUILD)/obj/tests/fuzz/%.o $(call objects,tests/fuzz/fuzz.c) \
		$(call archive,daemon cli client model select ipc base) $(call setting,LINK_COMMAND)
	$(call step,link)
	$(Q)$(LINK_COMMAND) -fsanitize=fuzzer -o $@ $(link_inputs) -Wl,--as-needed $(PACKAGE_LIBS) -lcsv
