"""A program's cap on its GPU's memory holds under the pool, and what can't hold is refused."""

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoehorn.profiler.pool._xla.settings import (
    _parse_fraction,
    check_gpu_settings,
    memory_fraction,
)

OLD, NEW = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
UNIFIED, OPTIONS = "TF_FORCE_UNIFIED_MEMORY", "jax_pjrt_client_create_options"
UNSET = dict.fromkeys((OLD, NEW, UNIFIED), "")

on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="It needs a GPU.")


@pytest.fixture
def configure(monkeypatch):
    def set_all(settings):
        for name, value in (UNSET | settings).items():
            jax.config.update(name, value) if name == OPTIONS else monkeypatch.setenv(name, value)

    before = getattr(jax.config, OPTIONS)
    yield set_all
    jax.config.update(OPTIONS, before)


@pytest.mark.parametrize(
    ("settings", "fraction"),
    [
        ({}, None),
        ({OLD: ".25"}, 0.25),
        ({NEW: " 5e-2 "}, 0.05),
        ({NEW: "4.0"}, None),
        ({OLD: "0.9", OPTIONS: {"memory_fraction": 0.3}}, 0.3),
        ({OLD: "0.9", OPTIONS: "memory_fraction_policy:0.2-0.4"}, 0.4),
        ({OPTIONS: {"memory_fraction_policy": "0.2+"}}, None),
        ({UNIFIED: "0", OPTIONS: {"allocator": "cuda_async"}}, None),
    ],
)
def test_the_fraction_is_the_one_that_xla_would_take(configure, settings, fraction):
    configure(settings)
    check_gpu_settings()
    assert memory_fraction() == fraction


@pytest.mark.parametrize(
    "settings",
    [
        *({UNIFIED: text} for text in ("1", "True")),
        *({OLD: text} for text in ("0", "-0.5", "nan", "50%")),
        {OPTIONS: "allocator:bfc"},
    ],
)
def test_what_cannot_hold_is_refused_by_name(configure, settings):
    configure(settings)
    with pytest.raises(ValueError, match=next(iter(settings))):
        check_gpu_settings() or memory_fraction()


@given(st.floats(1e-9, 1), st.floats(1e-9, 1))
def test_a_range_is_capped_at_its_end(start, cap):
    assert _parse_fraction("", f"{start}-{cap}") == _parse_fraction("", str(cap)) == cap


def test_the_fraction_caps_each_gpu_that_was_given_no_limit(python, fake_driver):
    program = f"""
        import os
        from shoehorn.profiler import _jax, install
        from shoehorn.profiler.pool import Tier
        from shoehorn.profiler.pool._xla import hook, pool
        from shoehorn.profiler.pool._bindings.arena import Arena

        def limits():
            print(*(Tier.device(gpu).stats().largest_free_bytes >> 20 for gpu in (0, 1)))

        _jax.cuda_plugins, _jax.local_devices = lambda: ["/nowhere"], lambda: [0, 1]
        hook.prove = lambda gpu, _: (Arena.on_device(gpu), gpu)
        try:
            install()
        except ValueError as error:
            print(str(error).split()[0])
        del os.environ[{UNIFIED!r}]
        Tier.device(1).set_limit("100MiB")
        for limit in (None, "200MiB", None):
            install(limit)
            limits()
    """
    settings = UNSET | {OLD: "0.25", UNIFIED: "1", "LD_LIBRARY_PATH": fake_driver}
    assert python(program, **settings).splitlines() == [UNIFIED, "64 100", "200 200", "200 200"]


@on_gpu
@pytest.mark.parametrize("name", [OLD, NEW])
def test_on_a_gpu_the_fraction_caps_arrays_and_steps_until_a_limit_is_given(python, name):
    program = """
        from shoehorn.profiler import fit, install
        install()
        import jax, jax.numpy as jnp
        from shoehorn.profiler.pool._xla.pool import arena_of

        total = arena_of().capacity()
        rows = int(0.03 * total) >> 20
        print(round(fit(jnp.sin).plan(jnp.ones(8)).budget_bytes / total, 3))
        try:
            jnp.ones((rows, 1 << 20), jnp.uint8).block_until_ready()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            print(str(error).split(":")[0])
        install(limit=total // 10)
        print(jnp.ones((rows, 1 << 20), jnp.uint8).block_until_ready().nbytes == rows << 20)
    """
    printed = python(program, **UNSET | {name: "0.02"})
    assert printed.split() == ["0.02", "RESOURCE_EXHAUSTED", "True"]


@on_gpu
def test_on_a_gpu_unified_memory_is_refused(python):
    program = """
        from shoehorn.profiler import install
        try:
            install()
        except ValueError as error:
            print(error)
    """
    assert python(program, **{UNIFIED: "1"}).startswith(f"{UNIFIED} is set")
