"""`profile` after JAX has started, and what a notebook's cell shows."""

import html
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from IPython.core.formatters import DisplayFormatter

from shoehorn.profiler import fit, profile
from shoehorn.profiler.pool._xla import hook


def test_on_the_cpu_the_pool_goes_under_a_running_jax_and_takes_over_its_arrays(python, tmp_path):
    program = f"""
        import jax, jax.numpy as jnp, numpy as np
        from shoehorn.profiler import install, profile

        jax.config.update("jax_num_cpu_devices", 2)
        rows = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
        weights, key, weak = jnp.ones((1024, 1024)), jax.random.key(1), jnp.asarray(2.0)
        sharded, view = jax.device_put(np.arange(1 << 18), rows), np.asarray(weights)
        square = jax.jit(lambda x: x @ x)
        draw, _ = jax.random.normal(key), square(weights).delete()
        with profile({str(tmp_path)!r}) as recording:
            total = square(weights)[0, 0]
        assert 9 << 20 <= recording.peak_bytes < 14 << 20, recording
        assert (total, view[3, 3], jax.random.normal(key)) == (1024, 1, draw)
        assert weak.weak_type and not weights.committed and sharded.sharding == rows
        assert np.array_equal(sharded, np.arange(1 << 18))
        before = install().stats().live_bytes
        del weights, view
        print((before - install().stats().live_bytes) >> 20)
    """
    assert python(program, JAX_PLATFORMS="cpu") == "4\n"


def test_on_a_gpu_it_says_to_restart_and_what_to_put_first():
    with (
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        pytest.raises(
            RuntimeError, match=r"(?s)restart the kernel.*import install\n    install\(\)"
        ),
    ):
        hook.start_jax(may_be_late=True)


def shown(thing):
    return DisplayFormatter().format(thing)[0]


def test_a_plan_shows_its_table():
    plan = fit(jnp.sin, "1GiB").plan(jnp.ones(4))
    assert shown(plan)["text/plain"] == str(plan)
    assert html.unescape(shown(plan)["text/html"]) == f"<pre>{plan}</pre>"


def test_a_recording_shows_its_peak_or_its_page(tmp_path):
    with profile() as bare, profile(tmp_path / "<run>") as whole:
        jnp.ones(1 << 20).block_until_ready()
    assert "MiB" in shown(bare)["text/html"]
    assert "test_notebook.py:" in shown(whole)["text/plain"]
    frame = shown(whole)["text/html"]
    assert frame.count("<") == 2
    assert (tmp_path / "<run>" / "report.html").read_text() in html.unescape(frame)
