PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
STEPS ?= 28
DATA ?= demo/cifar-10-batches-bin
# A folder's name reaches the recipe through the environment, so that it stays text.
override DATA := $(value DATA)
export DATA

BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-$(EXTRAS)

.PHONY: demo test test-slow sanitize lint install wheels portability

demo: $(INSTALLED)
	@$(BIN)/python demo/run.py "$$DATA" build/demo $(STEPS)

# The tests start a hundred processes, and Python may have been told to cache no bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

# The native code alone, against a model of the allocator and a stand-in for CUDA's driver.
NATIVE := $(wildcard profiler/pool/native/*.cc)
NATIVE_FILES := $(wildcard profiler/pool/native/*.* profiler/pool/native/os/* profiler/pool/include/*)
SMALL_RAM := tests/native/small_ram.cc -Wl,--wrap=sysconf
CHECKED := -std=c++17 -O1 -g1 -Wall -Wextra -Werror -fno-sanitize-recover=all -Iprofiler/pool/native
build/sanitized/memory/stress: SANITIZERS := address,undefined
build/sanitized/threads/stress: SANITIZERS := thread
build/sanitized/%/stress: $(NATIVE_FILES) $(wildcard tests/native/*)
	mkdir -p $(@D)
	$(CXX) $(CHECKED) -fsanitize=$(SANITIZERS) -shared -fPIC -ftls-model=initial-exec tests/native/fake_cuda.cc -o $(@D)/libcuda.so.1
	$(CXX) $(CHECKED) -fsanitize=$(SANITIZERS) $(NATIVE) tests/native/stress.cc $(SMALL_RAM) -ldl -pthread -o $@

# ThreadSanitizer's shadow memory needs addresses that randomisation may have taken.
sanitize: build/sanitized/memory/stress build/sanitized/threads/stress
	for test in $^; do LD_LIBRARY_PATH=$$(dirname $$test) setarch -R $$test || exit; done

# Zig's C++ compiler brings each system's headers and libraries with it.
TOOLS := build/wheel-tools
ZIG := $(CURDIR)/$(TOOLS)/bin/python -m ziglang c++
TARGET.manylinux_2_27_x86_64 := x86_64-linux-gnu.2.27
TARGET.manylinux_2_27_aarch64 := aarch64-linux-gnu.2.27
TARGET.macosx_11_0_arm64 := aarch64-macos.11.0
TARGET.win_amd64 := x86_64-windows-gnu
WHEELS := $(patsubst TARGET.%,wheel-%,$(filter TARGET.%,$(.VARIABLES)))

$(TOOLS)/installed:
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/python -m pip install --quiet auditwheel build "setuptools>=70.1" "ziglang==0.17.*"
	touch $@

wheels: $(WHEELS)
	$(TOOLS)/bin/python portability/audit.py dist/*manylinux*.whl

.PHONY: sdist
sdist: $(TOOLS)/installed
	rm -rf dist
	$(TOOLS)/bin/python -m build --quiet --no-isolation --sdist

# Each from a copy of its own, so that no wheel gets another's library.
wheel-%: sdist
	rm -rf build/$@ && mkdir build/$@ && tar -xf dist/*.tar.gz --strip-components 1 -C build/$@
	CXX="$(ZIG) -target $(TARGET.$*) -s" $(TOOLS)/bin/python -m build --quiet --no-isolation --wheel \
	  --config-setting=--build-option=--plat-name=$* --outdir dist build/$@

CROSS := -std=c++17 -O1 -g0 -Wall -Wextra -Werror -Iprofiler/pool/native
build/portability/x86_64-windows/stress.exe: DRIVER := nvcuda.dll
build/portability/aarch64-linux-gnu/stress: DRIVER := libcuda.so.1
build/portability/aarch64-linux-gnu/stress: CROSS_RAM := $(SMALL_RAM)
CROSS_STRESS := build/portability/x86_64-windows/stress.exe build/portability/aarch64-linux-gnu/stress
$(CROSS_STRESS): $(TOOLS)/installed $(NATIVE_FILES) $(wildcard tests/native/*)
	mkdir -p $(@D)
	$(ZIG) -target $(notdir $(@D)) $(CROSS) -shared tests/native/fake_cuda.cc -o $(@D)/$(DRIVER)
	$(ZIG) -target $(notdir $(@D)) $(CROSS) $(NATIVE) tests/native/stress.cc $(CROSS_RAM) -o $@

# Android has Linux's files without the hook. So has musl, for which there is a toolchain.
portability: wheels $(CROSS_STRESS)
	$(ZIG) -target aarch64-linux-musl $(CROSS) -shared $(NATIVE) -o build/portability/musl.so
	portability/linux.sh
	portability/arm64.sh
	portability/windows.sh

# mypy finds packages by their folders, so it gets one called shoehorn.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=.ci $(BIN)/lint-imports --no-cache --no-logo
	mkdir -p build/typed/shoehorn
	ln -sf ../../../convert ../../../nets ../../../profiler build/typed/shoehorn
	MYPYPATH=build/typed $(BIN)/mypy -m _shoehorn_pytest -p shoehorn.convert -p shoehorn.nets -p shoehorn.profiler

install: $(INSTALLED)

$(INSTALLED): setup.cfg setup.py $(NATIVE_FILES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
