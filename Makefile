# The front door. CMake does the building; each target first installs whatever it lacks.
#
#   make               build/tonsor and, where CUDA is installed, the plug-in for GPUs
#   make cuda          the plug-in alone: build/libtonsor-cuda.so
#   make demo          shrink a small chat model from the hub, and show its replies before and after
#   make install       the command, the C library and the manual, under PREFIX
#   make deb           the same as a Debian package, in build/
#   make wheel         the command and the Python module, with their libraries, in dist/
#   make mpi           build/tonsor-mpi, for several machines
#   make test          unit and command-line tests: quick, offline, no PyTorch
#   make test-interop  check the outputs against the real PyTorch and transformers
#   make test-producers  check packed weights against the libraries that make and load them
#   make test-python   the Python module, without NumPy or PyTorch
#   make test-wheel    the wheel, in a fresh environment
#   make test-package  the installed tree and the Debian package: linking, man page, completions
#   make test-mpi      three local ranks against one process
#   make test-neon     the NEON arithmetic against the scalar, on any machine, under qemu-user
#   make test-cuda-host  the CUDA plug-in without a GPU: built for the host, and built by nvcc
#   make test-gpu      the same jobs on a GPU, then compute-sanitizer; offline, installs nothing
#   make gpu-kit       a folder that runs those on another machine: make test-gpu KIT=FOLDER
#   make sanitize      `make test` under AddressSanitizer and UndefinedBehaviorSanitizer
#   make races         the parallel paths under ThreadSanitizer
#   make fuzz          fuzz each parser for FUZZ_SECONDS, under the same sanitizers
#   make lint          format, static analysis and the order of src/'s folders
#   make bench         time conversions against cp
#   make bench-engine  time eval against sgemm, transformers and llama.cpp
#   make bench-cuts    time score and prune against PyTorch
#   make bench-train   time train against PyTorch with fused AdamW
#   make bench-tasks   time eval --task against lm-evaluation-harness, and compare their scores
#   make bench-dequantize  time dequantising each packed format against cp
#   make bench-quantize  time and judge GGUF's quantised types against llama-quantize
#   make bench-data    peak memory in reading 1 GB of data: ARGS="TEXT"
#   make bench-gpu     time a GPU against PyTorch; offline, installs nothing, takes KIT too
#   make bench-quality cut real models, and redraw docs/quality.svg: ARGS="CALIBRATION JUDGED"
#   make bench-recovery  the same cuts with and without --recover: ARGS="CALIBRATION JUDGED"
#   make bench-quantize-quality  likewise for `quantize` and its peers, and docs/quantize.svg
#   make bench-shrink  likewise for `shrink` at the sizes of llama.cpp's mixes, and docs/shrink.svg
#   make bench-experts train small mixtures, and halve their experts: ARGS="C4 WIKITEXT"
#   make bench-bits    `quantize --bits` against the mixes of its size: ARGS="CALIBRATION JUDGED"
#
# ARGS goes to pytest, the fuzzer or the benchmark: make test ARGS='-k composer'

BUILD ?= build
CMAKE_FLAGS ?=
PREFIX ?= /usr/local
FUZZ_SECONDS ?= 4
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_SIZE ?= 33%
# The system's own Python is the one that sees the system's pytest.
PYTHON ?= $(firstword $(wildcard /usr/bin/python3) python3)
# On a machine with a GPU, the one in PATH is the likelier to have PyTorch.
GPU_PYTHON ?= python3

export TONSOR = $(abspath $(BUILD))/tonsor
export CMAKE_GENERATOR ?= Ninja
CONFIGURE = cmake -S . -B $(BUILD) --log-level=WARNING $(CMAKE_FLAGS)
BUILD_WHEEL = BUILD=$(BUILD) PYTHON=$(PYTHON) CMAKE_ARGS='$(CMAKE_FLAGS)' scripts/build-wheel.sh
# `make sanitize` and `make fuzz` share one build.
ASAN = BUILD=$(BUILD)-asan CC=clang \
    CMAKE_FLAGS='$(CMAKE_FLAGS) -DTONSOR_FUZZ=ON -DTONSOR_SANITIZE=address,undefined'
WITH_JUDGES = judges=$$(scripts/install-judges.sh) && "$$judges/bin/python"

.PHONY: default all cuda demo install deb wheel mpi gpu-build gpu-kit gpu-check clean
.PHONY: test test-interop test-producers test-python test-wheel test-package test-mpi test-neon \
    test-cuda-host test-gpu sanitize races fuzz fuzzer lint
.PHONY: bench bench-train bench-engine bench-tasks bench-data bench-cuts bench-gpu bench-quality \
    bench-dequantize bench-quantize bench-quantize-quality bench-bits bench-recovery \
    bench-experts bench-shrink
.NOTPARALLEL:

# A toolkit that cannot build the plug-in does not fail the build.
default: all
	@cmake --build $(BUILD) --target cuda || \
	    echo "The CUDA plug-in could not be built. $(BUILD)/tonsor is ready, and runs on the CPU."

cuda:
	@scripts/install-packages.sh build
	$(CONFIGURE)
	cmake --build $(BUILD) --target cuda

all:
	@scripts/install-packages.sh build
	$(CONFIGURE)
	cmake --build $(BUILD) --target tonsor

# The build says nothing unless it fails.
demo:
	@scripts/install-packages.sh build
	@mkdir -p $(BUILD)/demo
	@echo "Building $(BUILD)/tonsor"
	@$(MAKE) all >$(BUILD)/demo/build.log 2>&1 || { cat $(BUILD)/demo/build.log; exit 1; }
	$(BUILD)/tonsor shrink $(DEMO_MODEL) $(BUILD)/demo/model.gguf --size $(DEMO_SIZE) \
	    --seq-len 128 --samples 48 --plot $(BUILD)/demo/sizes.svg --force

install: default
	cmake --build $(BUILD) --target installable
	cmake --install $(BUILD) --prefix $(PREFIX)
	if [ -z "$(DESTDIR)" ] && [ -w /etc/ld.so.cache ]; then /sbin/ldconfig; fi

deb: all
	@scripts/install-packages.sh deb
	cmake --build $(BUILD) --target deb

wheel:
	$(BUILD_WHEEL)

mpi:
	@scripts/install-packages.sh build mpi
	$(CONFIGURE) -DTONSOR_MPI=ON
	cmake --build $(BUILD) --target tonsor-mpi

test:
	@scripts/install-packages.sh build test
	$(CONFIGURE) -DTONSOR_TESTS=ON
	cmake --build $(BUILD)
	cd $(BUILD) && ctest --output-on-failure --parallel $$(nproc)
	@grep -B 1 SKIPPED $(BUILD)/Testing/Temporary/LastTest.log || true
	$(PYTHON) -m pytest -q tests/cli $(ARGS)

test-interop test-python: export PYTHONPATH = $(abspath $(BUILD))/python

test-interop: all
	@scripts/install-packages.sh test
	cmake --build $(BUILD) --target token_ids logits gradients masks render_chats
	$(WITH_JUDGES) -m pytest -q tests/interop $(ARGS)

PRODUCERS = $(abspath $(BUILD))/producers

$(PRODUCERS)/%: tests/producers/%.txt
	rm -rf $@
	$(WITH_JUDGES) -m pip install --quiet --root-user-action ignore --no-deps --target $@ --requirement $<

test-producers: all $(PRODUCERS)/current $(PRODUCERS)/old
	export PYTHONPATH=$(PRODUCERS)/current:tests/interop OLD_PRODUCERS=$(PRODUCERS)/old && \
	    $(WITH_JUDGES) -m pytest -q tests/producers $(ARGS)

test-python: all
	@scripts/install-packages.sh test
	$(PYTHON) -m pytest -q tests/python --ignore tests/python/test_wheel.py $(ARGS)

test-wheel:
	@scripts/install-packages.sh test
	wheel=$$($(BUILD_WHEEL) $(BUILD)) && \
	    TONSOR_WHEEL=$$wheel $(PYTHON) -m pytest -q tests/python/test_wheel.py $(ARGS)

test-package: all
	@scripts/install-packages.sh test deb shells
	$(PYTHON) -m pytest -q tests/package $(ARGS)

test-mpi:
	@scripts/install-packages.sh build test mpi
	$(CONFIGURE) -DTONSOR_MPI=ON -DTONSOR_TESTS=ON
	cmake --build $(BUILD) --target tonsor-mpi faults
	$(PYTHON) -m pytest -q tests/mpi $(ARGS)

test-cuda-host: export TONSOR_CUDA_PLUGIN = $(abspath $(BUILD))/tests/cuda/libcuda_host.so
test-cuda-host:
	@scripts/install-packages.sh build test mpi standins
	$(CONFIGURE) -DTONSOR_MPI=ON -DTONSOR_TESTS=ON -DTONSOR_CUDA_STANDINS=ON
	cmake --build $(BUILD) --target tonsor-mpi cuda cuda_host cuda_mistakes cuda_overlap
	$(PYTHON) -m pytest -q tests/cuda --ignore tests/cuda/test_sanitizers.py $(ARGS)

gpu-build:
	$(CONFIGURE)
	cmake --build $(BUILD) --target tonsor cuda

gpu-kit: gpu-build
	scripts/pack-gpu-kit.sh $(BUILD)/tonsor $(BUILD)/libtonsor-cuda.so $(BUILD)/gpu-kit

# Where a kit runs, the only cuBLAS and cuSOLVER may be those that came with PyTorch.
ifdef KIT
export TONSOR = $(abspath $(KIT))/tonsor
SITE := $(shell $(GPU_PYTHON) -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
export LD_LIBRARY_PATH := $(addsuffix :,$(LD_LIBRARY_PATH))$(SITE)/nvidia/cu13/lib
endif

gpu-check: $(if $(KIT),,gpu-build)
	$(TONSOR) devices --device cuda

test-gpu: gpu-check
	$(GPU_PYTHON) -m pytest -v tests/cuda/test_jobs.py tests/cuda/test_sanitizers.py $(ARGS)

test-neon:
	@scripts/install-packages.sh neon
	@mkdir -p $(BUILD)
	aarch64-linux-gnu-gcc -std=c11 -O2 -ffp-contract=off -D_GNU_SOURCE -Wall -Wextra -Werror -static \
	    -Iinclude -Isrc -ffunction-sections -Wl,--gc-sections -o $(BUILD)/test_math_neon \
	    $$(pkg-config --cflags json-c) tests/unit/test_math.c src/backend/cpu/math*.c \
	    src/kernel/*.c src/base/str.c -lm
	qemu-aarch64 $(BUILD)/test_math_neon

# These take minutes under the sanitizers, on paths that smaller inputs and the unit tests take too.
TOO_SLOW = hundred_thousand or huge_experts or its_check or gpu.md or devices.md
sanitize:
	@scripts/install-packages.sh fuzz
	$(MAKE) test $(ASAN) ARGS="-k 'not ($(TOO_SLOW))' $(ARGS)"

# Without `setarch -R`, older ThreadSanitizers fail on kernels that randomise addresses widely.
races: export TONSOR = $(abspath $(BUILD))-races/tonsor
races:
	@scripts/install-packages.sh build test
	cmake -S . -B $(BUILD)-races --log-level=WARNING $(CMAKE_FLAGS) \
	    -DTONSOR_TESTS=ON -DTONSOR_SANITIZE=thread -DCMAKE_BUILD_TYPE=Debug
	cmake --build $(BUILD)-races --target tonsor test_api test_team
	fixed=$$(setarch -R true 2>/dev/null && echo setarch -R); \
	    $$fixed $(BUILD)-races/tests/test_api && $$fixed $(BUILD)-races/tests/test_team && \
	    $$fixed $(PYTHON) -m pytest -q tests/cli/base/test_threads.py $(ARGS)

fuzz:
	@scripts/install-packages.sh build test fuzz
	$(MAKE) fuzzer $(ASAN)
	PYTHONPATH=tests $(PYTHON) fuzz/run.py $(BUILD)-asan $(FUZZ_SECONDS) $(ARGS)

fuzzer:
	$(CONFIGURE)
	cmake --build $(BUILD) --target fuzzer

lint:
	@scripts/install-packages.sh build test lint mpi standins
	cmake -S . -B $(BUILD)-lint --log-level=WARNING $(CMAKE_FLAGS) -DTONSOR_TESTS=ON -DTONSOR_MPI=ON \
	    -DTONSOR_CUDA=OFF -DTONSOR_CUDA_STANDINS=ON
	scripts/lint.sh $(BUILD)-lint $(PYTHON)

bench: all
	@scripts/install-packages.sh test
	export PYTHONPATH=tests && $(WITH_JUDGES) bench/run.py $(ARGS)

bench-engine: all
	@scripts/install-packages.sh test
	[ -d $(BUILD)/peers ] || { $(WITH_JUDGES) -m pip install --quiet --root-user-action ignore \
	    --no-deps --target $(BUILD)/peers --requirement bench/requirements.txt; }
	export PYTHONPATH=tests:$(BUILD)/peers && $(WITH_JUDGES) bench/engine.py $(ARGS)

bench-cuts: all
	@scripts/install-packages.sh test
	export PYTHONPATH=tests:tests/interop && $(WITH_JUDGES) bench/cuts.py $(ARGS)

bench-train: all
	@scripts/install-packages.sh test
	export PYTHONPATH=tests && $(WITH_JUDGES) bench/train.py $(ARGS)

bench-dequantize: all
	@scripts/install-packages.sh test
	PYTHONPATH=tests $(PYTHON) bench/dequantize.py $(ARGS)

bench-quantize: all
	@scripts/install-packages.sh test
	export PYTHONPATH=tests && $(WITH_JUDGES) bench/gguf_types.py $(ARGS)

bench-data: all
	@scripts/install-packages.sh test
	PYTHONPATH=tests $(PYTHON) bench/data.py $(ARGS)

bench-tasks: all
	export PYTHONPATH=tests:tests/interop && $(WITH_JUDGES) bench/tasks.py $(ARGS)

bench-gpu: gpu-check
	PYTHONPATH=tests:tests/interop $(GPU_PYTHON) bench/gpu.py $(ARGS)

bench-quantize-quality: all
	@scripts/install-packages.sh test
	[ -d $(BUILD)/llm-compressor ] || { $(WITH_JUDGES) -m pip install --quiet --root-user-action \
	    ignore --no-deps --target $(BUILD)/llm-compressor --requirement bench/llm-compressor.txt; }
	export PYTHONPATH=tests:$(BUILD)/llm-compressor && $(WITH_JUDGES) bench/quantize_quality.py $(ARGS)

bench-bits: all
	@scripts/install-packages.sh test
	PYTHONPATH=tests $(PYTHON) bench/bits_quality.py $(ARGS)

bench-quality: all
	@scripts/install-packages.sh test
	PYTHONPATH=tests $(PYTHON) bench/quality.py $(ARGS)

bench-recovery: all
	@scripts/install-packages.sh test
	PYTHONPATH=tests $(PYTHON) bench/recovery.py $(ARGS)

bench-shrink: all
	@scripts/install-packages.sh test
	export PYTHONPATH=tests && $(WITH_JUDGES) bench/shrink.py $(ARGS)

bench-experts: all
	@scripts/install-packages.sh test
	export PYTHONPATH=tests && $(WITH_JUDGES) bench/experts.py $(ARGS)

clean:
	rm -rf $(BUILD) $(addprefix $(BUILD)-,asan lint races second wheel)
