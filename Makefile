# Names the tasks; CMake does the building. `make help` lists them.

MULTIHEAD_VENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/multihead/venv
JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
WERROR ?= OFF
FUZZ_SECONDS ?= 1200

BIN := $(MULTIHEAD_VENV)/bin
PYTHON := PYTHONPATH=$(CURDIR)/python $(BIN)/python
DRIVER := $(CURDIR)/build/release/bench/mha_bench
PYTEST := PATH=$(BIN):$$PATH MULTIHEAD_BENCH_DRIVER=$(DRIVER) $(PYTHON) -m pytest -q
WITH_CLANG = -DCMAKE_C_COMPILER=$$(scripts/find-clang)

# With ccache, clones and packages share their object files.
export CMAKE_C_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CCACHE_BASEDIR ?= $(CURDIR)
export CCACHE_NOHASHDIR ?= 1

# A report names source lines, and ends in a signal, on which a test prints the case to rerun.
SANITIZER_OPTIONS = abort_on_error=1:print_stacktrace=1:external_symbolizer_path=$(shell command -v addr2line)
export ASAN_OPTIONS ?= $(SANITIZER_OPTIONS)
export UBSAN_OPTIONS ?= $(SANITIZER_OPTIONS)

MAKEFLAGS += --no-print-directory

# $(call build,PRESET,CMAKE OPTIONS,TARGETS)
define build
cmake --preset $1 --log-level=WARNING -DCMAKE_COMPILE_WARNING_AS_ERROR=$(WERROR) $2 >/dev/null
cmake --build build/$1 --parallel $(JOBS) $(if $3,--target $3)
endef

# $(call ctest,PRESET,PERCENT OF THE RANDOM CASES,CTEST OPTIONS)
ctest = MHA_TEST_PERCENT=$2 OMP_WAIT_POLICY=passive \
	ctest --test-dir build/$1 --parallel $(JOBS) --output-on-failure --no-tests=error $3

.NOTPARALLEL:
.PHONY: $(shell sed -n 's/^\([a-z-]*\):.*/\1/p' Makefile)

help: ## this list
	@sed -n 's/^\([a-z-]*\):.*## /\1:/p' Makefile | awk -F: '{printf "%-18s%s\n", $$1, $$2}'

# ---- Examples ----

run: ## one layer in C, with its error and its speed
	@$(call build,release,,example_layer)
	@build/release/examples/layer

generate: ## prefill, then decode with a KV cache
	@$(call build,release,,example_generate)
	@build/release/examples/generate

emerge: ## train a toy model until an induction head appears (SEED=n)
	@$(call build,release,,example_emerge)
	@build/release/examples/emerge $(SEED)

# ---- Tests ----

test: test-c test-python test-distributed test-cuda test-packages ## all that needs no large download

test-c: test-native test-install test-sanitizers test-races test-neon test-old-cpus ## the part that needs no Python

test-native: release ## the C tests and examples on this CPU
	$(call ctest,release,100,-L 'cpu|example')

test-install: release ## C and C++ programs against the installed library
	@scripts/need pkg-config
	tests/release/c_library.sh build/release

test-sanitizers: sanitizers ## every x86 kernel set under ASan and UBSan, and a short fuzzing run
	$(call ctest,sanitizers,15,-L 'cpu|fuzz')

test-races: test-tools ## many callers and many workers under ThreadSanitizer
	@scripts/need clang
	$(call build,races,$(WITH_CLANG),test_threads test_same_bits test_statistics)
	$(call ctest,races,10,-R 'threads|same_bits|statistics')

test-neon: test-tools ## the Arm kernels under qemu
	@scripts/need clang arm-libraries qemu
	$(call build,neon,$(WITH_CLANG))
	MHA_ISA=neon $(call ctest,neon,15,-L cpu)

test-old-cpus: release ## start-up on emulated CPUs without AVX2
ifeq ($(shell uname -m),x86_64)
	@scripts/need qemu
	tests/release/old_cpus.sh build/release
endif

test-python: python ## the Python package, the command and the snippets in the docs
	@scripts/need chromium
	$(PYTEST) -m 'not models and not distributed' --ignore=tests/release $(ARGS)

test-distributed: python ## several ranks on this machine
	$(PYTEST) -m distributed $(ARGS)

test-cuda: python ## the CUDA back end: on a stand-in for the GPU, and on a GPU if there is one
	PYTHON=$(BIN)/python JOBS=$(JOBS) WERROR=$(WERROR) tests/cuda/run

test-packages: venv ## the sdist, the wheel and `pip install git+file://`, outside the checkout
	$(PYTEST) tests/release $(ARGS)

test-models: python ## larger pretrained models; downloads them
	$(PYTEST) -m models $(ARGS)

test-huge: release ## tensors of more than 2^31 elements; needs 5 GB
	$(call ctest,release,100,-L huge)

fuzz: sanitizers ## libFuzzer over the C API's descriptors (FUZZ_SECONDS=1200)
	mkdir -p build/corpus
	build/sanitizers/tests/fuzz -max_total_time=$(FUZZ_SECONDS) -max_len=600 -len_control=0 \
		-timeout=60 -print_funcs=0 -artifact_prefix=build/ build/corpus

# ---- Style ----

SOURCES = $(shell git ls-files '*.c' '*.h' '*.cu' '*.cuh' '*.cpp')

lint: python ## clang-format, clang-tidy, ruff and mypy
	@$(BIN)/clang-format --dry-run --Werror $(SOURCES)
	$(BIN)/ruff format --check . scripts/make-venv
	$(BIN)/ruff check . scripts/make-venv
	$(BIN)/mypy
	@scripts/need clang arm-libraries
	cmake --preset neon $(WITH_CLANG) >/dev/null
	PATH=$(BIN):$$PATH scripts/tidy $(JOBS)

format: venv ## rewrite the sources in the project's style
	@$(BIN)/clang-format -i $(SOURCES)
	$(BIN)/ruff format . scripts/make-venv

# ---- Benchmarks ----

bench: python ## the workloads beside the peers; without ARGS, also rewrites the tables in docs/
	$(PYTHON) -m multihead bench --driver $(DRIVER) --json build/workloads.json $(ARGS)
	$(if $(ARGS),,$(PYTHON) bench/publish.py results build/workloads.json)

bench-sweep: python ## the same for random shapes
	$(PYTHON) -m multihead bench --sweep --driver $(DRIVER) --json build/sweep.json $(ARGS)
	$(if $(ARGS),,$(PYTHON) bench/publish.py results build/sweep.json)

bench-scaling: python ## working memory, and the division of work among 64 threads
	$(PYTHON) bench/publish.py scaling $(DRIVER)

bench-heads: python ## the cost of head statistics
	$(PYTHON) bench/heads_cost.py

bench-cuda: ## the CUDA back end beside PyTorch's; needs a GPU, and installs nothing
	bench/cuda/run $(ARGS)

# ---- Set-up ----

test-tools:
	@scripts/need ccache git

release: test-tools
	$(call build,release)

sanitizers: test-tools
	@scripts/need clang simde
	$(call build,sanitizers,$(WITH_CLANG))

venv: test-tools
	@scripts/need python
	@scripts/make-venv $(MULTIHEAD_VENV)

python: venv ## build the extension in place, in python/multihead/
	$(call build,release,-DMHA_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python)

clean: ## remove what was built
	rm -rf build python/multihead/*.so
