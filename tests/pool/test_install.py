"""The pool is really under XLA."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoehorn.profiler import install
from shoehorn.profiler.pool import Tier
from shoehorn.profiler.pool._xla.pool import arena_of

MIB = 1 << 20

pytestmark = pytest.mark.usefixtures("quick_compiler")


def test_arrays_live_in_the_pool(pool):
    before = pool.stats()
    array = jnp.ones(8 * MIB, np.uint8).block_until_ready()
    assert arena_of().owns(array.unsafe_buffer_pointer())
    assert pool.stats().live_bytes == before.live_bytes + 8 * MIB
    assert pool.stats().allocations > before.allocations
    del array
    assert pool.stats().live_bytes == before.live_bytes
    reserved = pool.stats().reserved_bytes
    pool.trim()
    assert pool.stats().reserved_bytes <= reserved - 4 * MIB


def test_the_temporaries_of_plain_jit_come_from_the_pool(python):
    printed = python("""
        from shoehorn.profiler import install
        pool = install()
        import jax, jax.numpy as jnp

        x = jnp.ones((1024, 8))
        compiled = jax.jit(lambda x: jnp.sort(x @ x.T)[:, 3]).lower(x).compile()
        compiled(x).block_until_ready()
        print(compiled.memory_analysis().temp_size_in_bytes, pool.stats().peak_bytes)
    """)
    temporaries, peak = map(int, printed.split())
    assert 4 * MIB <= temporaries <= peak


def test_running_full_is_an_exception_that_harms_nothing(python):
    printed = python("""
        from shoehorn.profiler import install
        pool = install(limit="256MiB")
        import jax, jax.numpy as jnp

        kept = jnp.arange(1 << 20)
        for _ in range(2):
            try:
                jnp.ones(1 << 27).block_until_ready()
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                print(str(error).split(":")[0])
        print(int(kept[-1]), int(jnp.ones(1 << 23).sum()), pool.stats().reserved_bytes <= 256 << 20)
        assert install(limit="1GiB") is pool
        print(jnp.ones(1 << 27).block_until_ready().nbytes)
    """)
    assert printed.split() == [
        *["RESOURCE_EXHAUSTED"] * 2,
        "1048575",
        "8388608",
        "True",
        "536870912",
    ]


def test_a_refusal_of_xlas_is_explained_once():
    program = """if True:
        from shoehorn.profiler import install
        install(limit="64MiB")
        import jax.numpy as jnp
        kept = jnp.ones(10 << 20).block_until_ready()
        jnp.ones(12 << 20).block_until_ready()
    """
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert said.count("Shoehorn: There is no room for 48.0 MiB") == 1
    assert ": 40.0 MiB at 0x" in said
    assert "RESOURCE_EXHAUSTED" in said


def test_jax_and_the_tiers_share_their_memory_and_their_limit(pool):
    tier = Tier.device() if jax.default_backend() == "gpu" else Tier.host()
    install(limit=arena_of().stats().held + 64 * MIB)
    with tier.allocate(40 * MIB):
        assert tier.stats() == pool.stats()
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="RESOURCE_EXHAUSTED"):
            jnp.ones(40 * MIB, np.uint8).block_until_ready()
    assert jnp.ones(40 * MIB, np.uint8).block_until_ready()[-1] == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("jax.__version_info__ = (0, 9, 0)", "too old"),
        ("import jaxlib; jaxlib.__file__ = '/nowhere/x'", "libjax_common.so is missing"),
    ],
)
def test_what_is_not_supported_is_told_what_is(python, change, cause):
    printed = python(f"""
        import jax
        try:
            {change}
            from shoehorn.profiler import install
            install()
        except (ImportError, RuntimeError) as error:
            print(error)
    """)
    assert cause in printed
    assert "JAX 0.10.2 and later: on the CPU, and on NVIDIA GPUs" in printed


@pytest.mark.parametrize(("platform", "kind"), [("tpu", "TPU v5"), ("gpu", "MI300")])
def test_another_back_end_is_named(python, platform, kind):
    printed = python(f"""
        from unittest.mock import Mock
        from shoehorn.profiler import UnsupportedError, _jax, install
        client = Mock(platform_version="rocm 7")
        device = Mock(platform={platform!r}, device_kind={kind!r}, client=client)
        _jax.local_devices = lambda: [device]
        try:
            install()
        except UnsupportedError as error:
            print(error)
    """)
    assert f"needs the CPU or CUDA, and JAX runs on {kind}" in printed


def test_both_cuda_plugins_are_found(python, tmp_path):
    for version in (12, 13):
        (folder := tmp_path / "jax_plugins" / f"xla_cuda{version}").mkdir(parents=True)
        (folder / "xla_cuda_plugin.so").touch()
    program = "from shoehorn.profiler import _jax; print(*_jax.cuda_plugins(), sep='\\n')"
    found = python(program, PYTHONPATH=str(tmp_path), JAX_PLATFORMS="").splitlines()
    assert set(found) >= set(map(str, tmp_path.rglob("*.so")))


def test_a_spill_dir_in_ram_gets_a_warning(python):
    program = """
        import warnings
        from shoehorn.profiler import install
        with warnings.catch_warnings(record=True) as caught:
            install(spill_dir="/dev/shm")
        print(*(warning.message for warning in caught))
    """
    assert "/dev/shm is itself in RAM" in python(program, JAX_PLATFORMS="cpu")


def test_after_jax_has_started_it_says_where_the_call_goes(python):
    printed = python("""
        import jax.numpy as jnp
        from shoehorn.profiler import install
        jnp.ones(3)
        try:
            install()
        except RuntimeError as error:
            print(error)
    """)
    assert "at the top of the program" in printed


def test_a_hook_that_does_not_take_is_found_out(python):
    printed = python("""
        from shoehorn.profiler import install
        from shoehorn.profiler.pool._bindings.library import native
        native.shoehorn_hook_cpu = native.shoehorn_hook_cuda = lambda *_: True
        try:
            install()
        except RuntimeError as error:
            print(error)
    """)
    assert "didn't come from the pool" in printed


def test_cpu_devices_share_one_pool_and_a_step_follows_its_arguments(python):
    program = """
        from shoehorn.profiler import fit, install
        pool = install()
        import jax
        from steps import assert_same, mlp_arguments, mlp_step

        first, second = jax.devices()
        weights, x = jax.device_put(mlp_arguments(), second)
        results = fit(mlp_step, "60%")(weights, x)
        assert_same(results, jax.jit(mlp_step)(weights, x))
        print(results[1].device == second, pool.stats(first) == pool.stats(second))
        try:
            fit(mlp_step)(weights, jax.device_put(x, first))
        except ValueError as error:
            print(error)
    """
    printed = python(program, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert printed.startswith("True True\nReceived incompatible devices")


def test_the_spill_file_lies_in_spill_dir_and_has_no_name(python, tmp_path):
    program = f"""
        from shoehorn.profiler import fit, install
        install(spill_dir={str(tmp_path)!r})
        from pathlib import Path
        from steps import mlp_arguments, mlp_step

        fit(mlp_step, "60%", policy="offload")(*mlp_arguments())
        for link in Path("/proc/self/fd").iterdir():
            if link.exists() and {str(tmp_path)!r} in str(link.readlink()):
                print(any(link.read_bytes()))
    """
    assert python(program, JAX_PLATFORMS="cpu") == "True\n"
    assert not list(tmp_path.iterdir())


def test_bad_settings_are_refused(pool, tmp_path):
    array = jnp.ones(8 * MIB, np.uint8)
    with pytest.raises(ValueError, match="already hold"):
        install(limit=array.nbytes // 2)
    with pytest.raises(ValueError, match="spill_dir"):
        install(spill_dir=tmp_path / "missing")
    with pytest.raises(ValueError, match="limit '50%' is not a size"):
        install(limit="50%")
    assert pool.stats(jax.devices()[0]).largest_free_bytes > array.nbytes
