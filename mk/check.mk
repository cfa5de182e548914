# Tests, linters and benchmarks.
LINTERS := clang-format ruff-format ruff mypy shellcheck tidy
.PHONY: test test-programs test-packages test-systemd test-multi-gpu lint format bench $(LINTERS)
VENV ?= .venv
PYTESTS ?= tests/system tests/reference
# How many tests run at once. On a GPU they take turns, since a daemon's default pool fills the card.
TEST_JOBS ?= $(if $(filter cuda%,$(LATENT_TEST_DEVICE)),0,4)
# Each version of these formats and warns a little differently.
CLANG_FORMAT ?= clang-format-14
CLANG_TIDY ?= clang-tidy-14

# tests/DIR/test_NAME.c is a cmocka program; the other C files in tests/DIR are its helpers.
TEST_SOURCES := $(wildcard tests/unit/test_*.c tests/kernels/test_*.c)
test-support_SOURCES := $(filter-out $(TEST_SOURCES),$(wildcard tests/unit/*.c tests/kernels/*.c))
TEST_PROGRAMS := $(TEST_SOURCES:%.c=$(BUILD)/%)

$(TEST_PROGRAMS): $(BUILD)/%: $(BUILD)/obj/%.o $(call archive,test-support daemon cli client model kernels select hub ipc base) \
		$(call setting,LINK_COMMAND)
	$(link) -lcmocka

$(BUILD)/tests/unit/test_nccl_connect: | $(BUILD)/tests/stand_ins/libnccl.so.2
$(BUILD)/tests/stand_ins/libnccl.so.2: $(call objects,tests/stand_ins/libnccl.c)
	$(call step,link)
	$(Q)$(LINK_COMMAND) -shared -Wl,-soname,$(@F) -o $@ $<

# tests/drivers/NAME.c is a program that shows the Python tests what the daemon does not.
TEST_DRIVERS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/drivers/*.c))
$(TEST_DRIVERS): $(BUILD)/%: $(BUILD)/obj/%.o $(call archive,model kernels select base) $(call setting,LINK_COMMAND)
	$(link)

test-programs: all $(TEST_PROGRAMS) $(TEST_DRIVERS) $(BUILD)/bench/baseline $(BUILD)/bench/serving $(BUILD)/bench/loader

test: xgrammar
	@scripts/setup.sh build test
	@scripts/venv.sh $(VENV) tests/requirements.txt
	@$(MAKE) $(JOBS) test-programs
	@LATENT_BUILD=$(BUILD) $(VENV)/bin/python scripts/run_tests.py --jobs $(TEST_JOBS) \
		--cmocka $(TEST_PROGRAMS) --pytest $(PYTESTS)

# GPUS=0,0 tries it with two ranks on one GPU.
GPUS ?= $(shell nvidia-smi --query-gpu=index --format=csv,noheader 2>/dev/null | grep -x '[0-9]*' | paste -sd ,)

test-multi-gpu:
	@case '$(GPUS)' in *,*) $(MAKE) test-on-gpus GPUS='$(GPUS)' ;; \
		*) echo 'Skipped: this host has fewer than two GPUs. GPUS=0,0 runs two ranks on one.' ;; esac

.PHONY: test-on-gpus
test-on-gpus: xgrammar
	@scripts/setup.sh build test
	@scripts/venv.sh $(VENV) scripts/pytest-requirements.txt
	@$(MAKE) $(JOBS) all
	LATENT_BUILD=$(BUILD) LATENT_TEST_DEVICE=cuda LATENT_TEST_GPUS=$(GPUS) \
		$(VENV)/bin/python -m pytest -v tests/system/test_sharding.py tests/system/test_parallel*.py $(PYTEST_FLAGS)

test-packages: deb
	@scripts/setup.sh test
	@scripts/venv.sh $(VENV) scripts/pytest-requirements.txt
	LATENT_DEBS=$(DEB_DIR) $(VENV)/bin/python -m pytest tests/packages $(PYTEST_FLAGS)

# The guest has no GPU, so its packages come from a CPU-only build.
CPU_BUILD := $(BUILD)$(if $(CUDA_NVCC),/cpu-only)
IMAGE ?= $(BUILD)/image

test-systemd:
	@scripts/setup.sh test qemu
	@scripts/venv.sh $(VENV) scripts/pytest-requirements.txt
	@tests/systemd/build-image.sh $(IMAGE)
	@$(MAKE) deb BUILD=$(CPU_BUILD) DEB_DIR=$(CPU_BUILD)/deb NVCC=
	LATENT_IMAGE=$(IMAGE) LATENT_DEBS=$(CPU_BUILD)/deb $(VENV)/bin/python -m pytest -v tests/systemd $(PYTEST_FLAGS)

SOURCE_FOLDERS := base client daemon hub ipc kernels model tests
FORMATTED = $(shell find $(SOURCE_FOLDERS) -name '*.[ch]' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

lint:
	@scripts/setup.sh build test lint
	@scripts/venv.sh $(VENV) scripts/lint-requirements.txt
	@$(MAKE) $(JOBS) --keep-going --output-sync $(LINTERS)

clang-format:
	@echo '$(CLANG_FORMAT)'; $(CLANG_FORMAT) --dry-run --Werror $(FORMATTED)
ruff-format:
	$(VENV)/bin/ruff format --check client/python scripts tests
ruff:
	$(VENV)/bin/ruff check client/python scripts tests
mypy:
	$(VENV)/bin/mypy client/python/latent_client scripts tests/*.py tests/bench/*.py tests/fuzz/*.py
shellcheck:
	shellcheck .ci/run scripts/*.sh packaging/*.*sh packaging/deb/* tests/*/*.sh

tidy: $(addprefix tidy/,$(shell find $(SOURCE_FOLDERS) -name '*.c'))
tidy/%: always | $(PROTO_SOURCES)
	@echo '$(CLANG_TIDY) $*'
	@report=$$($(CLANG_TIDY) --quiet $* -- $(LANGUAGE_FLAGS) -fopenmp 2>&1) || { echo "$$report"; exit 1; }

format:
	@scripts/setup.sh lint
	@scripts/venv.sh $(VENV) scripts/lint-requirements.txt
	@$(CLANG_FORMAT) -i $(FORMATTED)
	@$(VENV)/bin/ruff format client/python scripts tests

ifeq ($(CUDA_NVCC),)
.PHONY: $(BUILD)/bench/kernels
$(BUILD)/bench/kernels:
	$(error The benchmarks need CUDA, but $(CUDA_FOUND))
else
$(BUILD)/bench/kernels: $(call objects,$(wildcard tests/bench/*.c tests/bench/*.cu)) $(call archive,kernels select base) \
		$(call setting,LINK_COMMAND)
	$(link)
endif

# Measures a running latentd; docs/performance.md has the commands.
$(BUILD)/bench/serving: $(call objects,$(wildcard tests/bench/serving/*.c)) \
		$(call archive,client daemon model select ipc base) $(call setting,LINK_COMMAND)
	$(link)

# Run by tests/bench/python_client.py.
$(BUILD)/bench/baseline: $(call objects,tests/bench/baseline/main.c) $(call archive,client ipc base) \
		$(call setting,LINK_COMMAND)
	$(link)

# Run by tests/bench/load.py.
$(BUILD)/bench/loader: $(call objects,tests/bench/loader/main.c) $(call archive,model kernels select base) \
		$(call setting,LINK_COMMAND)
	$(link)

bench: setup
	@$(MAKE) $(JOBS) $(BUILD)/bench/kernels
	$(BUILD)/bench/kernels --json $(BUILD)/bench.json $(BENCH_FLAGS)
