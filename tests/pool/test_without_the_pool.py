"""Without the native library, without an allocator hook, and on a back end that we don't know.

Each is brought about in processes of their own, on the CPU, by a `sitecustomize` module.
"""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from pipelines import cluster

from shoehorn.nets._training.checkpoint import load_checkpoint
from shoehorn.profiler._commands import main
from shoehorn.profiler._jax import backend_of

SITUATIONS = {
    "no library": """
        from pathlib import Path

        exists = Path.exists
        Path.exists = lambda path: path.suffix not in (".so", ".dylib", ".dll") and exists(path)
        from shoehorn.profiler.pool._bindings import library
        Path.exists = exists
    """,
    "no hook": """
        from shoehorn.profiler.pool._bindings import library

        library.HAS_HOOK = False
    """,
    # The flags keep the CPU from merging what is recomputed, as fit's own options for it would.
    "unknown back end": """
        import os
        from shoehorn.profiler import _jax
        from shoehorn.profiler.pool._bindings.library import native

        _jax.backend_of = lambda device: "other"
        native.shoehorn_hook_cpu = native.shoehorn_hook_cuda = None
        os.environ["XLA_FLAGS"] += (
            " --xla_disable_hlo_passes=cse_barrier_expander"
            " --xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        )
    """,
}
CAUSES = {
    "no library": "needs Shoehorn's native library",
    "no hook": "has no allocator hook for",
    "unknown back end": "needs the CPU or CUDA",
}
in_each_situation = pytest.mark.parametrize("situation", SITUATIONS)
pytestmark = pytest.mark.usefixtures("quick_compiler")

HELPERS = """
import jax, jax.numpy as jnp, numpy as np, pytest
from shoehorn.profiler import *

def refusal(function, *args, kind=UnsupportedError, **kwargs):
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    return str(caught.value)
"""
TRAIN = "train", "lenet", "--data", "synthetic", "--batch-size", 256, "--out", "run"


@pytest.fixture
def run(tmp_path):
    """Runs Python in that situation, or with None as it is."""

    def run_in(situation, *arguments, status=0, **environment):
        (site := tmp_path / "site").mkdir(exist_ok=True)
        (site / "sitecustomize.py").write_text(textwrap.dedent(SITUATIONS.get(situation, "")))
        environment |= {
            "PYTHONPATH": os.pathsep.join(map(str, (site, Path(__file__).parents[1] / "support"))),
            "PYTHONDONTWRITEBYTECODE": "1",
            "JAX_PLATFORMS": "cpu",
        }
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=os.environ | environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert "Error in sitecustomize" not in done.stderr, done.stderr
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run_in


@pytest.fixture
def program(run):
    def run_in(situation, text, **environment):
        return run(situation, "-c", HELPERS + textwrap.dedent(text), **environment)

    return run_in


@pytest.fixture
def shoehorn(run):
    def run_in(situation, *arguments, **options):
        start = "from shoehorn.profiler._commands import main; main()"
        printed = run(situation, "-c", start, *arguments, **options)
        assert "Traceback" not in printed
        return printed

    return run_in


def slowly(situation):
    return pytest.param(situation, marks=pytest.mark.slow)


def summary_in(folder):
    return json.loads((folder / "run" / "summary.json").read_text())


@pytest.mark.parametrize("situation", ["no library", slowly("no hook"), slowly("unknown back end")])
def test_fit_recomputes_and_tiles_and_what_needs_the_pool_says_why_not(
    program, situation, tmp_path
):
    program(
        situation,
        f"""
        def kernel_sums(x):
            return jnp.exp(-((x[:, None] - x[None]) ** 2)).cumsum(1).max(1)

        tiled = fit(kernel_sums, "24MiB")
        from steps import assert_same, layers, mlp_arguments, mlp_step

        x = jnp.linspace(0, 1, 3072)
        assert_same(tiled(x), jax.jit(kernel_sums)(x))
        assert "tiled" in str(tiled.plan(x))

        step, arguments = fit(mlp_step, layers(9), policy="recompute"), mlp_arguments()
        assert_same(step(*arguments), jax.jit(mlp_step)(*arguments))
        memory = step.lower(*arguments).compile().memory_analysis()
        assert memory.temp_size_in_bytes + memory.argument_size_in_bytes <= layers(9)
        assert step.plan(*arguments).jit_bytes > layers(9)

        assert {CAUSES[situation]!r} in refusal(install)
        assert {CAUSES[situation]!r} in refusal(profile("run").__enter__)
        """,
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("situation", ["no library", slowly("unknown back end")])
def test_where_nothing_can_be_offloaded_no_plan_and_no_advice_counts_on_it(program, situation):
    program(
        situation,
        f"""
        from steps import assert_same, layers, mlp_arguments, mlp_step
        arguments = mlp_arguments(6)

        def call(budget=layers(8), **options):
            return fit(mlp_step, budget, **options)(*arguments)

        assert {CAUSES[situation]!r} in refusal(call, policy="offload")
        assert {CAUSES[situation]!r} in refusal(call, offload_state=True, donate_argnums=0)
        assert not arguments[0][0].is_deleted()

        for policy in ("auto", "recompute"):
            advice = refusal(call, layers(0.5), policy=policy, kind=BudgetError).splitlines()[-1]
            assert advice == "Raise the budget, or lower the batch size."

        with pytest.raises(BudgetError) as caught:
            call(layers(0.5))
        leanest = fit(mlp_step, caught.value.minimum_bytes)
        assert_same(leanest(*arguments), jax.jit(mlp_step)(*arguments))
        assert leanest.plan(*arguments).offloaded_bytes == 0
        """,
    )


@pytest.mark.slow
def test_without_a_hook_values_and_state_are_offloaded(program):
    program(
        "no hook",
        """
        step = fit(lambda state: state * 2 + 1, "6MiB", offload_state=True, donate_argnums=0)
        state = step(step(np.ones((2048, 1024), np.float32)))
        assert type(state) is HostArray and (np.asarray(state) == 7).all()

        from steps import assert_same, layers, mlp_arguments, mlp_step
        step, arguments = fit(mlp_step, layers(8), policy="offload"), mlp_arguments()
        assert_same(step(*arguments), jax.jit(mlp_step)(*arguments))
        assert step.plan(*arguments).offloaded_bytes > 0
        """,
    )


def test_without_the_library_all_imports_and_the_tiers_say_what_is_missing(program):
    program(
        "no library",
        """
        import importlib, pkgutil
        from shoehorn import convert, nets, profiler
        from shoehorn.profiler import pool

        elsewhere = "__main__", "sitecustomize", "windows", "libshoehorn"
        for package in (convert, nets, profiler):
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                if not module.name.endswith(elsewhere) and "parameter_server." not in module.name:
                    importlib.import_module(module.name)

        needy = pool.Tier.host, pool.Tier.file, pool.share_with_cupy, pool.share_with_torch
        for function in needy:
            assert "native library" in refusal(function, kind=RuntimeError)
        """,
    )


@pytest.mark.parametrize("situation", ["no library", "no hook"])
@pytest.mark.parametrize("options", [(), ("--budget", "1GiB")], ids=["plain", "budget"])
def test_shoehorn_run_is_refused_before_it_writes(shoehorn, situation, options, tmp_path):
    (tmp_path / "script.py").write_text("open('ran', 'w')")
    printed = shoehorn(situation, "run", *options, "--out", "run", "script.py", status=1)
    assert printed.startswith("Error: shoehorn run needs")
    assert CAUSES[situation] in printed
    assert {path.name for path in tmp_path.iterdir()} == {"site", "script.py"}


@pytest.mark.slow
@in_each_situation
def test_training_leaves_a_run_without_a_recording(shoehorn, situation, tmp_path):
    printed = shoehorn(situation, *TRAIN, "--steps", 3, "--budget", "70%")
    assert printed.count("no memory recording") == 1
    assert CAUSES[situation] in printed
    assert "Planned peak" in printed

    run, summary = tmp_path / "run", summary_in(tmp_path)
    names = {path.name for path in run.iterdir()}
    assert names == {"checkpoint.safetensors", "summary.json", "report.html"}
    assert summary["peak_bytes"] is None
    assert 0 < summary["planned_peak_bytes"] <= summary["budget_bytes"] <= summary["jit_bytes"]
    assert summary["losses"] == pytest.approx(list(load_checkpoint(run).losses))
    assert len(summary["losses"]) == 3

    assert "no memory recording" in CliRunner().invoke(main, ["report", str(run)]).output
    assert "no memory recording" in (run / "report.html").read_text("utf-8")
    assert "no recording" in CliRunner().invoke(main, ["diff", str(run), str(run)]).output


@pytest.mark.slow
def test_a_run_goes_from_the_pool_to_no_library_and_back(shoehorn, tmp_path):
    shoehorn(None, *TRAIN, "--steps", 2)
    assert "Peak: " in shoehorn("no library", "report", "run")
    assert "Peak" in shoehorn("no library", "diff", "run", "run")

    shoehorn("no library", *TRAIN, "--steps", 4, "--resume")
    assert summary_in(tmp_path)["peak_bytes"] is None
    assert not (tmp_path / "run" / "recording").exists()
    assert "at step 4" in shoehorn("no library", *TRAIN, "--steps", 4, "--resume")
    assert "after 4 steps" in shoehorn("no library", "eval", "run", "--budget", "50MiB")

    shoehorn(None, *TRAIN, "--steps", 6, "--resume")
    assert summary_in(tmp_path)["peak_bytes"] > 0
    assert len(summary_in(tmp_path)["losses"]) == 6


@pytest.mark.slow
def test_without_the_library_the_commands_plan_and_refuse_to_offload(shoehorn, tmp_path):
    curve = json.loads(shoehorn("no library", "plan", "lenet", "--json"))["curve"]
    assert curve[0]["budget_bytes"] < curve[-1]["jit_bytes"]
    assert not any(plan["offloaded_bytes"] for plan in curve)
    for options in (["--offload-state"], ["--policy", "offload"]):
        assert CAUSES["no library"] in shoehorn("no library", *TRAIN, *options, status=1)
        assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("situation", ["no library", "no hook"])
def test_a_pipeline_trains(shoehorn, situation, tmp_path):
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in cluster(2, host_gb_per_s=2).items())
    (tmp_path / "c.toml").write_text("".join(lines))
    options = "--cluster", "c.toml", "--stages", 2
    assert not json.loads(shoehorn(situation, "split", "lenet", *options, "--json"))["compiled"]
    assert "stages 2" in shoehorn(situation, *TRAIN, "--steps", 2, *options)
    assert summary_in(tmp_path)["process_peak_bytes"] is None


@pytest.mark.slow
def test_a_cached_plan_that_offloads_is_not_taken_without_the_library(program, tmp_path):
    text = """
        from dataclasses import replace
        from shoehorn.profiler._ir import HARDWARE
        from steps import assert_same, layers, mlp_arguments, mlp_step

        HARDWARE["cpu"] = replace(HARDWARE["cpu"], copy_bytes_per_second=1e13, launch_seconds=0)
        step, arguments = fit(mlp_step, layers(9)), mlp_arguments()
        assert_same(step(*arguments), jax.jit(mlp_step)(*arguments))
        print(step.plan(*arguments).offloaded_bytes)
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    assert int(program("no hook", text, **cache).splitlines()[0]) > 0
    assert list((tmp_path / "cache" / "shoehorn").iterdir())
    assert int(program("no library", text, **cache).splitlines()[0]) == 0


@pytest.mark.slow
@in_each_situation
def test_fit_every_jit_and_the_curve(program, situation):
    program(
        situation,
        """
        with fit_every_jit("2.25MiB"):
            from steps import assert_same, layers, mlp_arguments, mlp_step
            arguments = mlp_arguments()
            memory = jax.jit(mlp_step).lower(*arguments).compile().memory_analysis()
            results = jax.jit(mlp_step)(*arguments)
        assert memory.temp_size_in_bytes + memory.argument_size_in_bytes <= layers(9)
        assert_same(results, jax.jit(mlp_step)(*arguments))

        least, *_, whole = fit(mlp_step).curve(*arguments)
        assert least.budget_bytes < layers(9) < whole.budget_bytes
        """,
    )


@pytest.mark.slow
def test_an_unknown_back_end_gets_no_setting_or_option_of_another(program):
    program(
        "unknown back end",
        """
        import os
        from shoehorn.profiler import _jax
        from shoehorn.profiler._fit import executable_of

        seen = []
        def noting_settings(start):
            return lambda platform: seen.extend(os.environ) or start(platform)
        _jax.around_each_backends_start(noting_settings)
        fit(jnp.sin)
        assert seen and "XLA_PYTHON_CLIENT_ALLOCATOR" not in seen

        from steps import layers, mlp_arguments, mlp_step
        options = executable_of(fit(mlp_step, layers(9)), *mlp_arguments()).summary.options
        assert set(options) == {"xla_allow_excess_precision", "xla_disable_hlo_passes"}
        """,
    )


@pytest.mark.slow
def test_a_compiler_that_refuses_large_programs_or_gives_no_figures(program):
    """A TPU's compiler refuses what its memory can't hold."""
    program(
        "unknown back end",
        """
        from unittest import mock
        from jax._src.interpreters.pxla import MeshComputation, MeshExecutable
        from steps import assert_same, layers, mlp_arguments, mlp_step

        arguments, compile, refused = mlp_arguments(), MeshComputation.compile, []
        expected = jax.jit(mlp_step)(*arguments)

        def within_memory(*args, **kwargs):
            executable = compile(*args, **kwargs)
            if executable.memory_analysis().temp_size_in_bytes > layers(10):
                refused.append(executable)
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm.")
            return executable

        with mock.patch.object(MeshComputation, "compile", within_memory):
            assert_same(fit(mlp_step, "60%")(*arguments), expected)
        assert refused

        with mock.patch.object(MeshExecutable, "memory_analysis", return_value=None):
            assert "no memory_analysis" in refusal(fit(mlp_step, layers(9)), *arguments)
        """,
    )


@pytest.mark.parametrize(
    ("platform", "version", "backend"),
    [
        ("cpu", "cpu", "cpu"),
        ("gpu", "PJRT C API\ncuda 13000", "cuda"),
        ("gpu", "PJRT C API\nrocm 60400", "other"),
        ("tpu", "PJRT C API\nTFRT TPU v4", "other"),
        ("METAL", "metal_0.5.1", "other"),
    ],
)
def test_only_cudas_gpus_count_as_cuda(platform, version, backend):
    device = SimpleNamespace(platform=platform, client=SimpleNamespace(platform_version=version))
    assert backend_of(device) == backend


@pytest.mark.slow
@in_each_situation
@pytest.mark.parametrize("start", ["", "jnp.ones(1)"], ids=["in time", "late"])
def test_a_marked_test_runs_and_counts_as_skipped(run, situation, start, tmp_path):
    tests = f"""
        import jax, jax.numpy as jnp, pytest
        {start}

        @pytest.mark.memory_limit("1B")
        def test_marked():
            assert jax.jit(jnp.sum)(jnp.ones(4)) == 4

        def test_unmarked():
            assert jnp.ones(4).sum() == 4

        @pytest.mark.memory_limit("1B")
        def test_wrong():
            assert jnp.ones(4).sum() == 5, "its own failure"
    """
    (tmp_path / "test_model.py").write_text(textwrap.dedent(tests))
    printed = run(situation, "-m", "pytest", "-rs", "-Werror", "-p", "no:benchmark", status=1)
    assert "1 failed, 1 passed, 1 skipped" in printed
    assert "its own failure" in printed
    assert CAUSES[situation] in printed
