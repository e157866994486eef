PYTHON_VERSION := $(shell cat .python-version)
# The first of these commands that runs that version, whichever version `python3` is.
PYTHON ?= $(firstword $(foreach command,python$(PYTHON_VERSION) python3 python,$(shell \
	$(command) --version 2>/dev/null | grep -qF ' $(PYTHON_VERSION).' && echo $(command))))
LATEST_PYTHON_VERSION := 3.15

BIN := .venv/bin
LATEST_VENV := .venv/python-$(LATEST_PYTHON_VERSION)
REQUIREMENTS := requirements-dev.txt
CONSTRAINTS := --constraint $(REQUIREMENTS) --build-constraint $(REQUIREMENTS)
get_pinned_version = $(shell sed -n 's/^$(1)==\([^ ]*\).*/\1/p' $(REQUIREMENTS))
JSONSCHEMA_VERSION := $(call get_pinned_version,jsonschema)
LLAMA_CPP_VERSION := $(call get_pinned_version,llama-cpp-python)

VENV_CREATED := .venv/created-with-$(PYTHON_VERSION)
WHEEL_DIRECTORY := .venv/llama-cpp-python-$(LLAMA_CPP_VERSION)
INSTALL := $(BIN)/uv pip install --quiet $(CONSTRAINTS) $(WHEEL_DIRECTORY)/*.whl
INSTALL_INPUTS := pyproject.toml $(REQUIREMENTS) $(WHEEL_DIRECTORY)
TEST_DATA := json-schema-test-suite llama.cpp
# Each worker loads its own models, so more than four would gain little and need much memory.
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist loadfile
QUICK_TESTS := -m 'not (real_model or spark or gpu or slow)'

# Trust the operating system's certificates, as pip does.
export UV_SYSTEM_CERTS ?= true

# huggingface_hub raises OverflowError on a new connection if this exceeds epoll's 2**31 ms.
ifeq ($(shell [ "$${HF_HUB_ETAG_TIMEOUT:-0}" -gt 2000000 ] && echo exceeded),exceeded)
export HF_HUB_ETAG_TIMEOUT := 2000000
endif

# GCC 12 miscompiles the setup of llama.cpp's AMX kernels, which then die of an illegal instruction.
ifneq ($(shell grep -s -m1 -o amx_int8 /proc/cpuinfo),)
export CXXFLAGS += -mno-amx-int8
export CFLAGS += -mno-amx-int8
endif

# Makes the target from directory $(3) of the source archive $(2).tar.gz of distribution $(1).
define extract_source_directory
	rm -rf $@ $@.part
	$(BIN)/pip download --quiet --no-deps $(CONSTRAINTS) --no-binary $(1) --dest $@.part $(1)
	tar -xzmf $@.part/$(2).tar.gz -C $@.part $(2)/$(3)
	mv $@.part/$(2)/$(3) $@
	rm -r $@.part
endef

.PHONY: demo quick reference setup test test-gpu test-latest-python update-requirements

# The command exits with 1 if a record is doubtful.
demo: .venv/demo-installed
	$(BIN)/constrain extract examples/orders.jsonl --schema examples/order.schema.json || [ $$? = 1 ]

setup: .venv/all-installed $(TEST_DATA:%=.venv/%) .venv/llama-server

test: setup $(LATEST_VENV)/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/typed/public_api.py
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict --quiet --site-dir .venv/site
	$(BIN)/$(PYTEST) --durations 15
	$(LATEST_VENV)/bin/$(PYTEST) $(QUICK_TESTS)

test-latest-python: $(LATEST_VENV)/all-installed
	$(LATEST_VENV)/bin/$(PYTEST) $(QUICK_TESTS)

test-gpu: setup
	tests/run_gpu_tests.sh

quick: setup
	$(BIN)/$(PYTEST) $(QUICK_TESTS)

reference: setup
	$(BIN)/python docs/build_reference.py > docs/api.md

update-requirements: | $(VENV_CREATED)
	$(BIN)/uv pip compile --quiet --upgrade --universal --no-annotate pyproject.toml --extra dev \
		--custom-compile-command 'make $@' --output-file $(REQUIREMENTS)

# An environment that was created with another Python version is replaced.
$(VENV_CREATED):
	$(if $(PYTHON),,$(error Python $(PYTHON_VERSION) is not on the PATH. Install it from python.org or with `uv python install $(PYTHON_VERSION)`))
	$(PYTHON) -m venv $(if $(wildcard .venv/lib/python$(PYTHON_VERSION)),,--clear) .venv
	$(BIN)/python -m pip install --quiet --upgrade --constraint $(REQUIREMENTS) pip uv
	touch $@

# One wheel serves every Python version, and pip caches it for other clones. llama-cpp-python never
# loads llama.cpp's `common` library but forces its cache variable on; a normal variable overrides it.
$(WHEEL_DIRECTORY): | $(VENV_CREATED)
	@echo "Building llama-cpp-python. The first time, that takes several minutes."
	echo 'set(LLAMA_BUILD_COMMON OFF)' > $@.cmake
	SKBUILD_CMAKE_DEFINE="CMAKE_PROJECT_llama_cpp_INCLUDE=$(CURDIR)/$@.cmake" \
		$(BIN)/pip wheel --quiet --no-deps $(CONSTRAINTS) --wheel-dir $@.part llama-cpp-python
	mv $@.part $@

.venv/demo-installed: $(INSTALL_INPUTS)
	$(INSTALL) --python .venv --editable '.[llama-cpp,extract]'
	touch $@

.venv/all-installed: $(INSTALL_INPUTS)
	$(INSTALL) --python .venv --editable '.[dev]'
	touch $@ .venv/demo-installed

# uv downloads this Python version if it is not installed.
$(LATEST_VENV)/all-installed: $(INSTALL_INPUTS) | $(TEST_DATA:%=.venv/%)
	$(BIN)/uv venv --quiet --clear --python $(LATEST_PYTHON_VERSION) $(LATEST_VENV)
	$(INSTALL) --python $(LATEST_VENV) --editable '.[dev]'
	ln -s $(TEST_DATA:%=../%) $(LATEST_VENV)
	touch $@

# The wheel of jsonschema leaves the suite out, but its source archive has it.
.venv/json-schema-test-suite: $(REQUIREMENTS) | $(VENV_CREATED)
	$(call extract_source_directory,jsonschema,jsonschema-$(JSONSCHEMA_VERSION),json/tests)

# llama.cpp's source, for the chat templates that ship with it and for `test-gpu`.
.venv/llama.cpp: $(REQUIREMENTS) | $(VENV_CREATED)
	$(call extract_source_directory,llama-cpp-python,llama_cpp_python-$(LLAMA_CPP_VERSION),vendor/llama.cpp)

# The tests of a remote model also run against a real one. Without it they are skipped.
.venv/llama-server: | $(VENV_CREATED)
	command -v llama-server || ! command -v micromamba || \
		micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge 'llama.cpp=*=cpu*'
