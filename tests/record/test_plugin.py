"""The pytest plugin, in test runs of their own."""

import json
import subprocess
import sys
import textwrap

import pytest

MARKED = """
    import jax.numpy as jnp
    import pytest
    {start}

    @pytest.fixture
    def batch():
        jnp.ones(1 << 24).block_until_ready()
        return jnp.ones(1 << 20)

    def test_unmarked():
        jnp.ones(1 << 24)

    @pytest.mark.memory_limit("20MiB")
    def test_within(batch):
        jnp.sin(batch)

    @pytest.mark.memory_limit("20MiB")
    def test_over(batch):
        kept = [jnp.sin(batch) for _ in range(8)]
    {more}
"""

MORE = """
    @pytest.mark.memory_limit(0.5)
    def test_ambiguous():
        pass

    @pytest.mark.memory_limit("1B")
    def test_wrong():
        assert jnp.ones(4).sum() == 5, "its own failure"
"""


@pytest.fixture
def run_pytest(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def run(tests, *options):
        (tmp_path / "test_model.py").write_text(textwrap.dedent(tests).lstrip())
        command = [sys.executable, "-m", "pytest", "--strict-markers", "-Werror", *options]
        # That plugin warns of the run that we are inside.
        command += ["-p", "no:benchmark"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    return run


def test_a_test_that_peaks_higher_fails_with_its_lines(run_pytest):
    printed = run_pytest(MARKED.format(start="", more=MORE))
    assert "3 failed, 2 passed" in printed
    assert "peaked at 36.0 MiB, over its memory_limit of 20.0 MiB" in printed
    assert "32.0 MiB  89%  test_model.py:19  sin f32[1048576] x8" in printed
    assert "test_model.py:8" in printed
    assert "The memory_limit 0.5 is ambiguous" in printed
    assert "its own failure" in printed


PLUGIN = """
import os

def pytest_addoption(parser):
    parser.addoption("--results")

def pytest_configure(config):
    global results
    results = open(os.devnull if hasattr(config, "workerinput") else config.option.results, "w")

def pytest_runtest_logreport(report):
    if report.when == "call":
        print(report.head_line, file=results, flush=True)

def pytest_unconfigure():
    results.close()
"""

LOGGING = """
    import logging

    @pytest.fixture(autouse=True)
    def logged(request, tmp_path):
        logging.warning(request.node.name)
        (tmp_path / "kept").touch()
"""


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--debug=debug.log"], ["-n", "1"]])
def test_a_test_in_its_own_process_leaves_the_runs_files_alone(
    run_pytest, tmp_path, monkeypatch, options
):
    (tmp_path / "conftest.py").write_text(PLUGIN)
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\nlog_file = log\nlog_file_format = %(message)s\naddopts = --results=results"
    )
    monkeypatch.setenv("PYTEST_ADDOPTS", "--basetemp=temp --junitxml=out.xml")
    # Importing the tests starts JAX.
    tests = MARKED.format(start="EARLY = jnp.ones(2)", more=LOGGING)
    printed = run_pytest(tests, *options, "--", "test_model.py")
    assert "1 failed, 2 passed" in printed
    assert "test_model.py:19" in printed

    names = ["test_unmarked", "test_within", "test_over"]
    assert (tmp_path / "log").read_text().split() == names
    assert (tmp_path / "results").read_text().split() == names
    assert 'tests="3"' in (tmp_path / "out.xml").read_text()
    assert len({path.resolve() for path in tmp_path.glob("temp/**/kept")}) == 3
    failed = json.loads((tmp_path / ".pytest_cache/v/cache/lastfailed").read_text())
    assert list(failed) == ["test_model.py::test_over"]
    if "-n" not in options:
        debug = (tmp_path / "debug.log").read_text()
        assert "\0" not in debug
        assert "<Function test_unmarked>" in debug


def test_a_run_without_the_mark_is_left_alone(run_pytest):
    tests = """
        import sys
        import pytest

        def test_nothing_was_imported():
            assert not {"jax", "numpy", "shoehorn.profiler.pool"} & set(sys.modules)

        @pytest.mark.memory_limit("1B")
        def test_deselected():
            pass
    """
    # Other plugins that are installed here import JAX themselves.
    options = "--disable-plugin-autoload", "-p", "shoehorn", "-k", "nothing"
    assert "1 passed, 1 deselected" in run_pytest(tests, *options)
