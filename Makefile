# Each target installs what it needs into .venv, except the gpu-* ones, which install nothing.
#
#   make run        the quick benchmark; ARGS goes to `thinmm bench`
#   make test       the C and Python tests; ARGS goes to pytest
#   make lint       clang-format, clang-tidy, ruff, import-linter and mypy
#   make sanitize   the C tests and a short fuzzing run, under ASan and UBSan
#   make races      the CPU's threaded C tests, under ThreadSanitizer
#   make fuzz       each fuzzer for FUZZ_SECONDS
#   make portable   from x86 Linux: tests other x86 levels and Arm Linux, and builds for macOS
#   make dist       the sdist and a manylinux wheel, in dist/
#   make packages   tries those, and the C package, from outside the checkout
#   make jax        the JAX tests on the oldest and the newest JAX that the docs name
#   make writers    loads checkpoints that the quantisers' own packages write
#   make engines    tests the plug-ins in the released SGLang and vLLM; installs about 20 GB
#   make docs       regenerates docs/errors.md and the tables of the other pages
#   make interface  records the public interface in tests/interface.txt
#   make gpu        on a GPU host with no network: gpu-test, gpu-sanitize and gpu-bench
#   make gpu-sglang on a GPU host that has SGLang: its speed with and without thinmm; takes ARGS

# Kernels take minutes to compile, so only this machine's GPUs get any, unless CUDA=ON asks.
GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
    awk '$$1 + 0 >= 8 { print $$1 * 10 }' | sort -u | paste -sd';' -)
CUDA ?= $(if $(GPUS),AUTO,OFF)
ARCHITECTURES ?= $(or $(GPUS),80;90;100;120)
WERROR ?= OFF
FUZZ_SECONDS ?= 600
TEST_WORKERS ?= auto
GPU_PYTHON ?= python3
GPU_WORKERS ?= 8

# Without cached bytecode, every process that a test starts would compile PyTorch's sources again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(CURDIR)/.venv/bin
PYTHON := PYTHONPATH=python '$(BIN)/python'
WITH_VENV := PATH='$(BIN)':"$$PATH"
SETUP := tools/setup.sh
CONFIGURE := cmake -S . -G Ninja --log-level=WARNING -DTHINMM_TESTS=ON -DTHINMM_WERROR=$(WERROR) \
    '-DTHINMM_CUDA_ARCHITECTURES=$(ARCHITECTURES)'
CTEST := ctest --output-on-failure --no-tests=error --timeout 600 --parallel 2
SANITIZE_GPU := compute-sanitizer --error-exitcode 1
C_FILES = $(shell find include src python tests tools examples bench -regex '.*\.\(c\|h\|cc\|cu\|cuh\)' 2>/dev/null)

.PHONY: run test lint format docs interface configure extension build dist \
        sanitize sanitize-build races fuzz packages jax writers clean \
        lint-format lint-ruff lint-imports lint-mypy lint-tidy \
        portable portable-x86 portable-arm portable-macos \
        engines engine-sglang engine-vllm gpu gpu-build gpu-test gpu-sanitize gpu-bench gpu-sglang
.NOTPARALLEL:

run: .venv/bench.stamp extension
	$(PYTHON) -m thinmm bench $(ARGS)

# The tests read machine code with cuobjdump, whose wheel puts it in this folder. Workers share the
# cores, so idle threads must sleep.
test: .venv/test.stamp build
	$(WITH_VENV) $(CTEST) --test-dir build/release
	$(WITH_VENV):"$$(echo '$(CURDIR)'/.venv/lib/*/site-packages/nvidia/cu13/bin)" \
	    OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -n $(TEST_WORKERS) --maxprocesses 4 \
	    --dist loadfile $(ARGS)

lint: lint-format lint-ruff lint-imports lint-mypy lint-tidy

lint-format: .venv/lint.stamp
	'$(BIN)/clang-format' --dry-run --Werror --ferror-limit=1 $(C_FILES)

lint-ruff: .venv/lint.stamp
	'$(BIN)/ruff' check
	'$(BIN)/ruff' format --check

lint-imports: .venv/lint.stamp
	PYTHONPATH=python '$(BIN)/lint-imports' --no-cache

lint-mypy: .venv/test.stamp .venv/lint.stamp
	'$(BIN)/mypy'

lint-tidy: build
	$(SETUP) system clang clang-tidy
	$(PYTHON) tools/clang_tidy.py build/release

format: .venv/lint.stamp
	'$(BIN)/clang-format' -i $(C_FILES)
	'$(BIN)/ruff' check --fix-only
	'$(BIN)/ruff' format

docs: .venv/test.stamp extension
	$(PYTHON) tools/error_docs.py
	$(PYTHON) tools/sharing_table.py
	$(PYTHON) tools/support_tables.py
	$(PYTHON) bench/render.py

interface: .venv/test.stamp build
	$(PYTHON) tools/interface.py

configure: .venv/build.stamp
	$(SETUP) system build-essential
	$(WITH_VENV) $(CONFIGURE) -B build/release -DTHINMM_CUDA=$(CUDA) -DTHINMM_PYTHON=ON \
	    -DPython_EXECUTABLE='$(BIN)/python'

extension: configure
	$(WITH_VENV) cmake --build build/release --target _core

build: configure
	$(WITH_VENV) cmake --build build/release

sanitize-build: .venv/build.stamp
	$(SETUP) system clang libclang-rt-dev
	$(WITH_VENV) $(CONFIGURE) -B build/sanitize -DTHINMM_CUDA=OFF -DTHINMM_SANITIZE=ON \
	    -DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS=-O1
	$(WITH_VENV) cmake --build build/sanitize

sanitize: sanitize-build
	$(WITH_VENV) $(CTEST) --test-dir build/sanitize

races: .venv/build.stamp
	$(SETUP) system clang libclang-rt-dev
	$(WITH_VENV) $(CONFIGURE) -B build/races -DTHINMM_CUDA=OFF -DCMAKE_C_COMPILER=clang \
	    -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS='-O1 -fsanitize=thread -DTMM_KERNELS_UNSPECIALISED'
	$(WITH_VENV) cmake --build build/races --target test_cpu_threads test_pack_threads test_cpu_pack
	$(WITH_VENV) TSAN_OPTIONS=die_after_fork=0 $(CTEST) --test-dir build/races \
	    -R 'cpu_threads|pack_threads|cpu_pack'

fuzz: sanitize-build
	for name in $(basename $(notdir $(wildcard tests/fuzz/fuzz_*.c))); do \
	    echo "== $$name"; \
	    tests/fuzz/run.sh build/sanitize/tests/fuzz/$$name -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

# auditwheel finds the oldest glibc that the wheel runs on, and names it in the wheel's tag.
dist: .venv/dist.stamp
	$(SETUP) system build-essential
	rm -rf dist build/untagged
	$(WITH_VENV) python -m build --no-isolation --sdist
	$(WITH_VENV) THINMM_CUDA=$(CUDA) THINMM_WERROR=$(WERROR) THINMM_CUDA_ARCHITECTURES='$(ARCHITECTURES)' \
	    python -m build --no-isolation --wheel -Cbuild-dir=build/wheel --outdir build/untagged
	$(WITH_VENV) auditwheel repair --wheel-dir dist build/untagged/*.whl

packages: .venv/test.stamp build dist
	$(SETUP) system git pkg-config python3-venv
	$(WITH_VENV) THINMM_CUDA=$(CUDA) THINMM_WERROR=$(WERROR) python -m pytest tests/packages $(ARGS)

jax: extension
	for release in oldest newest; do \
	    $(SETUP) jax $$release && PYTHONPATH=python build/jax-$$release/bin/python -m pytest \
	        -m 'not gpu' tests/python/bridge/test_jax*.py $(ARGS) || exit; \
	done

writers: .venv/test.stamp extension
	$(SETUP) writers
	$(PYTHON) -m pytest tests/writers $(ARGS)

engines: engine-sglang engine-vllm

ENGINE_TESTS = -m pytest --disable-warnings tests/engines/test_$(@:engine-%=%).py $(ARGS)
BOTH_ENGINES_TESTS = tests/engines/test_checkpoints.py tests/engines/test_known.py

engine-sglang:
	$(SETUP) engine sglang
	build/sglang/bin/python $(ENGINE_TESTS) $(BOTH_ENGINES_TESTS)

engine-vllm:
	$(SETUP) engine vllm
	THINMM_WEIGHTS=plain build/vllm/bin/python $(ENGINE_TESTS)
	THINMM_WEIGHTS=lossless build/vllm/bin/python $(ENGINE_TESTS) $(BOTH_ENGINES_TESTS) \
	    tests/engines/test_vllm_errors.py

portable: portable-x86 portable-arm portable-macos

portable-x86: .venv/build.stamp
	$(SETUP) system build-essential libsimde-dev qemu-user
	$(WITH_VENV) $(CONFIGURE) -B build/x86 -DTHINMM_CUDA=OFF -DTHINMM_EMULATORS=ON
	$(WITH_VENV) cmake --build build/x86 --target check_level test_avx512_emulated
	$(WITH_VENV) $(CTEST) --test-dir build/x86 -R '^x86'

# This is also the build without OpenMP.
portable-arm: .venv/build.stamp
	$(SETUP) system gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
	$(WITH_VENV) $(CONFIGURE) -B build/arm -DTHINMM_CUDA=OFF -DTHINMM_OPENMP=OFF \
	    --toolchain tests/portability/aarch64-linux.cmake
	$(WITH_VENV) cmake --build build/arm
	$(WITH_VENV) $(CTEST) --test-dir build/arm -j2

portable-macos: .venv/macos.stamp
	$(WITH_VENV) $(CONFIGURE) -B build/macos -DTHINMM_CUDA=OFF \
	    --toolchain tests/portability/aarch64-macos.cmake
	$(WITH_VENV) cmake --build build/macos

clean:
	rm -rf build dist .venv python/thinmm/*.so

.venv/build.stamp: WANTED :=
.venv/bench.stamp: WANTED := --extra bench
.venv/test.stamp: WANTED := --all-extras --group test $(if $(shell command -v nvcc),--group sass)
.venv/lint.stamp: WANTED := --group lint
.venv/dist.stamp: WANTED := --group dist
.venv/macos.stamp: WANTED := --group macos
.venv/%.stamp: pyproject.toml
	$(SETUP) python $(WANTED)
	@touch $@

gpu: gpu-test gpu-sanitize gpu-bench

gpu-build:
	$(CONFIGURE) -B build/gpu -DTHINMM_CUDA=ON -DTHINMM_PYTHON=ON \
	    -DPython_EXECUTABLE="$$($(GPU_PYTHON) -c 'import sys; print(sys.executable)')"
	cmake --build build/gpu

# Without the first check, every test would skip and the target would pass.
gpu-test: gpu-build
	$(GPU_PYTHON) -c 'import torch; torch.cuda.init()'
	$(CTEST) --test-dir build/gpu -R 'cuda|error|bad_input'
	PYTHONPATH=python XLA_PYTHON_CLIENT_PREALLOCATE=false $(GPU_PYTHON) -m pytest -m gpu \
	    $$($(GPU_PYTHON) -c 'import xdist; print("-n $(GPU_WORKERS)")' 2>/dev/null) $(ARGS)

# racecheck is slow, so it runs side by side: every tactic on the three small shapes, and those
# with the largest tile on the last shape.
RACECHECKS := 0 . 1 . 2 . 8 t128_

gpu-sanitize: gpu-build
	$(SANITIZE_GPU) --tool memcheck build/gpu/tests/c/test_cuda
	$(SANITIZE_GPU) --tool synccheck build/gpu/tests/c/test_cuda
	printf '%s %s\n' $(RACECHECKS) | \
	    xargs -L1 -P$(GPU_WORKERS) $(SANITIZE_GPU) --tool racecheck build/gpu/tests/c/test_cuda
	PYTHONPATH=python $(SANITIZE_GPU) --tool memcheck --kernel-name kns=tmm \
	    $(GPU_PYTHON) -m pytest -m gpu tests/python/experts tests/python/decoder

gpu-bench: gpu-build
	PYTHONPATH=python $(GPU_PYTHON) -m thinmm bench $(BENCH_ARGS)

gpu-sglang: gpu-build
	PYTHONPATH=python$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) bench/sglang_speed.py $(ARGS)
