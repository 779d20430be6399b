# The first run makes a virtual environment. TORCH chooses its torch: make test TORCH=torch==2.16.0
# SEED chooses a share of the costly tests. By default the commit does.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
PYTEST_ARGS ?=
CLANG ?= clang++
GPU ?= H100
NVRTC_TESTS ?= tests/loops/compiler/test_loop_kernels.py tests/loops/compiler/test_loop_launches.py

BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-$(subst =,,$(TORCH))
NATIVE_SOURCES = $(shell find csrc examples tests -name '*.cpp' -o -name '*.h' -o -name '*.cu*')

SANITIZERS := -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all -O0
SANITIZED := TORCH_TENSORARRAY_CUDA=0 TORCH_TENSORARRAY_CXXFLAGS='$(SANITIZERS)'
# Leaves out what spends its time in Python's tracers, and adds no C++ paths.
SANITIZED_TESTS := not (compile and not compiler or cpu-script or cpu-operators or cannot or private) \
	and not test_freeze_ and (not test_loop_ or loop_arrays or loop_layouts or loop_plans or loop_regions)
# The profiler cannot run beside the sanitizer, nor a graph without the caching allocator.
SANITIZED_CUDA_TESTS := not (compile and not compiler or graph or one_launch or no_launch or 2_to_the_32)
# Of the two costliest families, a few cases are enough to show what Clang does differently.
CLANG_TESTS := not random_step and (not each_operator or bfloat16 or uint8)
# libstdc++ must load right after libasan, or a thrown exception aborts.
PRELOAD = LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"

.PHONY: demo test test-clang test-emulated test-faults test-nvrtc gpu-check sanitize sanitize-cuda benchmark lint format library

demo: library
	$(BIN)/python examples/one_line.py
	$(BIN)/python examples/char_lstm.py $(TEXT)

test: library
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal $(PYTEST_ARGS)

# A build's name leaves out the compiler, so this one gets a cache of its own.
test-clang: export CXX = $(CLANG)
test-clang: export XDG_CACHE_HOME = $(abspath $(VENV))/clang
test-clang: $(INSTALLED)
	$(BIN)/python -m torch_tensorarray
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow and not cuda' -k '$(CLANG_TESTS)' $(PYTEST_ARGS) \
		tests/array/test_contiguous.py tests/array/test_join.py tests/loops/compiler/test_loop_kernels.py

# csrc/cuda and the code that launches kernels, on a stand-in for CUDA's runtime.
STAND_IN = PYTHONPATH=tests/tools $(BIN)/python -m cuda_stand_in
EMULATED_TESTS := tests/gpu tests/array/test_join.py tests/array/test_contiguous.py

test-emulated: library
	$(STAND_IN) --sanitize address --every-line $(EMULATED_TESTS) $(PYTEST_ARGS)
	$(STAND_IN) --sanitize thread -k 'not compile' $(EMULATED_TESTS) $(PYTEST_ARGS)

test-faults: library
	$(STAND_IN).faults

# It needs a CUDA build of torch, and no GPU.
test-nvrtc: library
	$(BIN)/pytest -q -n 2 --dist worksteal --compile-for-gpu --gpu $(GPU) \
		tests/gpu $(NVRTC_TESTS) $(PYTEST_ARGS)

# Runs on the torch and the pytest that $(PYTHON) has, and installs nothing.
gpu-check:
	PYTHONPATH="tests/tools:$$PYTHONPATH" $(PYTHON) -m gpu_check $(if $(RUN),--run $(RUN)) $(CHECK_ARGS)

# It builds first, since the preload slows the compiler too.
# Python itself leaks at exit, so tests/array/test_stress.py looks for leaks instead.
sanitize: $(INSTALLED)
	rm -rf torch_tensorarray/_native/lib
	$(SANITIZED) PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python torch_tensorarray/_native/recipe.py \
		csrc torch_tensorarray/_native/lib > $(VENV)/sanitize-build.log
	$(SANITIZED) $(PRELOAD) ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -q -n 2 --capture=sys \
		-m 'not slow and not cuda' -k '$(SANITIZED_TESTS)' $(PYTEST_ARGS)

sanitize-cuda: library
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name kns=tensorarray --kernel-name kns=fused_steps \
			$(BIN)/pytest -q --require-cuda -m 'cuda and not slow' -k '$(SANITIZED_CUDA_TESTS)' \
			$(EMULATED_TESTS) tests/loops/compiler/test_loop_launches.py $(PYTEST_ARGS) \
			|| exit 1; \
	done

benchmark: library
	$(BIN)/pip install --editable '.[peers]'
	for name in against_list stack compiled_loop contiguous rolled_compile short_loops \
		varying_batches loops against_jax arrays_in_loops row_writes transforms rolled_for \
		against_cpp large_states frozen; do \
		$(BIN)/python benchmarks/$$name.py || exit 1; \
	done

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

library: $(INSTALLED)
	$(BIN)/python -c 'import torch_tensorarray'

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/installed-*
	$(BIN)/pip install '$(TORCH)' --editable '.[test,lint]'
	touch $@
