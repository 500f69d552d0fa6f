import gc
import os
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import pytest
from hypothesis import HealthCheck, settings
from settling import settle

from shoehorn.profiler import install
from shoehorn.profiler._ir import HARDWARE

SUPPORT = str(Path(__file__).with_name("support"))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

jax.config.update("jax_num_cpu_devices", 4)
# JAX 0.10 still has its older code generator for the CPU, which compiles in two thirds of the time.
# Splitting a module among threads only adds work, where each core already runs a test.
FLAGS = " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
QUICK_FLAGS = {
    "XLA_FLAGS": os.environ.get("XLA_FLAGS", "") + (FLAGS if jax.__version_info__ < (0, 11) else "")
}
with mock.patch.dict(os.environ, QUICK_FLAGS):
    install()
jax.config.update("jax_default_matmul_precision", "highest")
# LLVM's passes are a third of a plan's cost, and come after XLA has fused and assigned buffers.
# A process of its own still gets them, unless its test asks for `quick_compiler`.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """JAX's caches grow to millions of objects, which every full collection would walk again."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def pool():
    """The pool without a limit, before and after the test."""
    settle()
    gc.freeze()
    yield install()
    install(limit=2**62, host_limit=2**62)


@pytest.fixture
def least_tile(monkeypatch):
    """Sets the size up to which values stay whole."""

    def set_to(size):
        own = HARDWARE[jax.default_backend()]
        monkeypatch.setitem(HARDWARE, jax.default_backend(), replace(own, least_tile_bytes=size))

    return set_to


@pytest.fixture
def whole_operations(least_tile):
    """A GPU's pages make the tests' activations large enough to be tiled."""
    least_tile(2**40)


@pytest.fixture
def quick_compiler():
    """The processes that the test starts compile as this one does."""
    names = "jax_disable_most_optimizations", "jax_default_matmul_precision"
    settings = {name.upper(): str(jax.config.values[name]) for name in names}
    with mock.patch.dict(os.environ, QUICK_FLAGS | settings):
        yield


@pytest.fixture
def python():
    """Runs a program in a process of its own, and returns what it printed."""

    def run(program, **environment):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(program)],
            env=os.environ | {"PYTHONPATH": SUPPORT} | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def spawn(tmp_path):
    """Starts programs that share a network with only loopback, and ends them after the test."""
    raise_loopback = (
        "import fcntl, socket, sys; fcntl.ioctl(socket.socket(), 0x8914, b'lo'.ljust(16, b'\\0') "
        "+ b'A'.ljust(24, b'\\0')); print('up', flush=True); sys.stdin.read()"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    holding = ["unshare", "--map-root-user", "--net", sys.executable, "-c", raise_loopback]
    environment = QUICK_FLAGS | {
        "PYTHONPATH": SUPPORT,
        "HOME": str(tmp_path),
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    with ExitStack() as stack:
        holder = stack.enter_context(subprocess.Popen(holding, stdin=subprocess.PIPE, **pipes))
        if not holder.stdout.readline():
            pytest.skip(f"needs a network namespace: {holder.stderr.read()}")

        def start(name, *arguments):
            entering = f"nsenter --target {holder.pid} --user --net --preserve-credentials".split()
            process = subprocess.Popen(
                [*entering, Path(sys.executable).with_name(name), *map(str, arguments)],
                cwd=tmp_path,
                env=os.environ | environment,
                **pipes,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    """A folder with a stand-in for CUDA's driver."""
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("native") / "fake_cuda.cc"
    subprocess.run(
        ["c++", "-std=c++17", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True
    )
    return str(folder)


@pytest.fixture
def command(tmp_path):
    """Runs one of the installed commands in the test's folder."""

    def run(name, *arguments):
        program = Path(sys.executable).with_name(name)
        return subprocess.run(
            [program, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True
        )

    return run


@pytest.fixture(scope="session")
def cifar_sample():
    return Path(__file__).parents[1] / "demo" / "cifar-10-batches-bin"
