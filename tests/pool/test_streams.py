"""The tiers of a GPU: on the real driver if JAX has found one, and else on its stand-in."""

import re
import subprocess
from pathlib import Path

import jax
import pytest

CASES = re.findall(
    r"def (case_\w+)", (Path(__file__).parents[1] / "support" / "stream_cases.py").read_text()
)


@pytest.mark.parametrize("case", CASES)
def test_case(python, fake_driver, case):
    driver = {} if jax.default_backend() == "gpu" else {"LD_LIBRARY_PATH": fake_driver}
    assert python(f"import stream_cases; print(stream_cases.{case}())", **driver) == "None\n"


def test_a_driver_that_cannot_map_host_memory_registers_it(python, fake_driver):
    program = """
        from stream_cases import *
        case_bytes_survive_a_copy_between_any_two_tiers()
        case_the_host_waits_for_a_copy_from_a_freed_pinned_block()
        print(pinned._arena.stats().page // MIB)
    """
    assert python(program, LD_LIBRARY_PATH=fake_driver, FAKE_CUDA_PINS_BY_REGISTERING="1") == "16\n"


@pytest.fixture
def as_xla(python, fake_driver, tmp_path):
    """Runs a program whose `find` looks a function of the driver up as XLA's plugin does."""
    source, plugin = tmp_path / "plugin.c", tmp_path / "plugin.so"
    source.write_text(
        "#include <dlfcn.h>\n"
        'void* find(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name); }'
    )
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", plugin, "-ldl"], check=True)
    start = f"""
        from stream_cases import *
        assert native.shoehorn_hook_cuda({bytes(plugin)!r})
        find = ctypes.CDLL({str(plugin)!r}).find
        find.restype = ctypes.CFUNCTYPE(ctypes.c_int)
    """
    return lambda program: python(start + program, LD_LIBRARY_PATH=fake_driver)


def test_blocks_may_outlive_xlas_stream(as_xla):
    program = """
        compute, blocks = c_void_p(new_stream()), [c_size_t(), c_size_t()]
        for block in blocks:
            assert not find(b"cuMemAllocFromPoolAsync")(byref(block), c_size_t(SIZE), None, compute)
        find(b"cuMemFreeAsync")(blocks[0], compute)
        find(b"cuStreamDestroy_v2")(compute)
        find(b"cuMemFreeAsync")(blocks[1], None)
        print(device.allocate(2 * SIZE, new_stream()).address == blocks[0].value)
    """
    assert as_xla(program) == "True\n"


def test_xlas_captures_let_a_library_set_itself_up(as_xla):
    program = """
        thread_local = c_void_p(new_stream()), None, None, None, c_size_t(0), 1
        for capture in driver.cuStreamBeginCaptureToGraph, find(b"cuStreamBeginCaptureToGraph"):
            print(capture(*thread_local) == 0)
    """
    assert as_xla(program) == "False\nTrue\n"


def test_a_full_device_and_a_missing_one_say_so(python, fake_driver):
    program = """
        from shoehorn.profiler.pool import Tier
        kept = Tier.device(1).allocate("200MiB")
        for attempt in (lambda: Tier.device(0).allocate("100MiB"), lambda: Tier.device(2)):
            try:
                attempt()
            except (MemoryError, RuntimeError) as error:
                print(error)
        print(Tier.device(0).stats().reserved_bytes, Tier.device(0).allocate("56MiB").size >> 20)
    """
    printed = python(program, LD_LIBRARY_PATH=fake_driver)
    assert re.search(r"GPU 0\. Of the .* that the system can give", printed)
    assert printed.endswith("There is no GPU 2: CUDA sees 2, numbered from 0.\n0 56\n")


def test_a_gpu_that_counts_the_page_cache_as_used_gives_what_it_has(python, fake_driver):
    program = """
        from shoehorn.profiler.pool import Tier
        device = Tier.device()
        # Half a GiB of its one is left to libraries.
        print(device._arena.obtainable() >> 20)
        kept = device.allocate("900MiB")
        try:
            Tier.device(1).allocate("200MiB")
        except MemoryError:
            print(device.stats().reserved_bytes >> 20, Tier.device(1).allocate("124MiB").size >> 20)
    """
    printed = python(program, LD_LIBRARY_PATH=fake_driver, FAKE_CUDA_IS_INTEGRATED="1")
    assert printed.split() == ["512", "900", "124"]


def test_without_a_gpu_it_says_what_is_needed(python):
    program = """
        from shoehorn.profiler.pool import Tier
        try:
            Tier.pinned()
        except RuntimeError as error:
            print(error)
    """
    assert "need an NVIDIA GPU" in python(program, CUDA_VISIBLE_DEVICES="")
