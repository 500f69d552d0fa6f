"""`shoehorn run`, `report` and `diff` on scripts that know nothing of us."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from recordings import MIB, bytes_at, files_of, full_disk, opened, shoehorn, summary_of

from shoehorn.profiler import profile

SHOEHORN = Path(sys.executable).with_name("shoehorn")

pytestmark = pytest.mark.usefixtures("quick_compiler")

TRAINING = """
    import jax, jax.numpy as jnp

    def loss(weights, x):
        for weight in weights:
            x = jnp.tanh(x @ weight)  # layer
        return x.sum()

    weights = [jnp.eye(64) for _ in range(8)]  # weights
    x = jnp.ones((16384, 64))  # batch
    print(jax.jit(jax.grad(loss))(weights, x)[0].block_until_ready().shape)
"""


@pytest.fixture
def script(tmp_path):
    def write(text, name="model.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text).lstrip())
        return name

    return write


@pytest.fixture
def started(script, tmp_path):
    """Starts a run in a process group of its own, and waits for its first line."""

    def start(text):
        command = [SHOEHORN, "run", "--out", "run", script(text)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, cwd=tmp_path, process_group=0, **pipes)
        return process, int(process.stdout.readline())

    return start


@pytest.mark.parametrize("start", [["a b/job.py"], ["-m", "a b.job"]])
def test_a_script_sees_what_python_would_show_it(script, tmp_path, start):
    script("MARK = 1", "site/sitecustomize.py")
    program = """
        import os, sys, sitecustomize
        print(sys.argv, sys.path, __name__, __file__, sorted(os.environ.items()), input())
        print(sitecustomize.MARK, "jax" in sys.modules, "numpy" in sys.modules)
        print("to the error stream", file=sys.stderr)
        sys.exit(3)
    """
    script(program, "a b/job.py")
    theirs, ours = (
        subprocess.run(
            [*runner, *start, "--out", "-m", "--help", "$HOME; é", ""],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
            input="typed\n",
            capture_output=True,
            text=True,
        )
        for runner in ([sys.executable], [SHOEHORN, "run", "--out", "run"])
    )
    assert (ours.returncode, ours.stdout) == (3, theirs.stdout)
    assert ours.stderr.startswith(theirs.stderr)
    assert "ended with status 3" in (tmp_path / "run" / "report.html").read_text()


def test_report_and_diff_name_the_lines(command, script, tmp_path):
    done = command("shoehorn", "run", "--out", "a", script(TRAINING))
    assert (done.returncode, done.stdout) == (0, "(64, 64)\n")
    summary = json.loads((tmp_path / "a" / "summary.json").read_text())
    assert sum(line["bytes"] for line in summary["peak_lines"]) == summary["peak_bytes"]
    (tmp_path / "a" / "report.html").unlink()
    printed = shoehorn("report", tmp_path / "a").stdout
    assert "model.py:5" in printed
    assert "f32[16384,64]" in printed
    assert "x = jnp.tanh(x @ weight)" in (tmp_path / "a" / "report.html").read_text()

    assert "already holds a run" in command("shoehorn", "run", "--out", "a", "model.py").stderr
    edited = TRAINING.replace("range(8)", "range(4)").replace("def loss", "\n    def loss")
    edited = edited.replace("    print", "    extra = jnp.ones(1 << 20)\n    print")
    assert command("shoehorn", "run", "--force", "--out", "b", script(edited)).returncode == 0
    rows = shoehorn("diff", tmp_path / "a", tmp_path / "b").stdout.splitlines()[3:]
    assert rows[0].split()[0].startswith("-")
    assert "model.py:6 (was model.py:5)" in rows[0]
    assert rows[1].split()[:5] == ["+4.00", "MiB", "4.00", "MiB", "model.py:11"]
    assert not any("(was model.py:9)" in row for row in rows)
    assert (
        "Every line holds what it held" in shoehorn("diff", tmp_path / "a", tmp_path / "a").stdout
    )


def test_a_script_sets_jax_up_forks_and_spawns_as_it_would(command, script, tmp_path):
    program = """
        import multiprocessing, os, sys
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax, jax.numpy as jnp
        jax.config.update("jax_num_cpu_devices", 2)

        def spread(x):
            return jnp.sin(x)  # spread

        if __name__ == "__main__":
            mesh = jax.sharding.Mesh(jax.devices(), "rows")
            x = jax.device_put(jnp.ones((2, 1 << 18)), jax.NamedSharding(mesh, jax.P("rows")))
            y = jax.jit(spread)(x)
            if not os.fork():
                del x, y
                sys.exit()
            os.wait()
            with multiprocessing.get_context("spawn").Pool(1) as workers:
                print(workers.map(abs, [-1]), len(jax.jit(spread)(y).devices()))
    """
    done = command("shoehorn", "run", "--out", "run", script(program))
    assert (done.returncode, done.stdout) == (0, "[1] 2\n"), done.stderr
    assert bytes_at(opened(tmp_path / "run").peak.holdings, "spread") == 4 * MIB


@pytest.mark.parametrize("victim", ["script", "shoehorn"])
def test_a_killed_run_leaves_its_recording(started, command, script, tmp_path, victim):
    process, pid = started(
        """
        import os, time, jax.numpy as jnp
        held = jnp.ones(1 << 20).block_until_ready()  # held
        print(os.getpid(), flush=True)
        time.sleep(100)
        """
    )
    second = command("shoehorn", "run", "--out", "run", script("", "other.py"))
    assert "This run is in run/concurrent-run-1" in second.stderr
    assert "other.py" in (tmp_path / "run/concurrent-run-1/report.html").read_text()
    os.kill(pid if victim == "script" else process.pid, signal.SIGKILL)
    # The pipes close only once the script is gone too.
    process.communicate(timeout=60)
    assert process.returncode == -signal.SIGKILL
    assert (tmp_path / "run" / "report.html").exists() == (victim == "script")
    assert "model.py:2" in shoehorn("report", tmp_path / "run").stdout
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["peak_bytes"] >= 4 * MIB


@pytest.mark.parametrize("victim", ["getpid", "getppid"])
def test_a_killed_run_leaves_the_earlier_one(command, script, tmp_path, victim):
    run, forced = tmp_path / "run", ("shoehorn", "run", "--force", "--out", "run")
    with profile(run):
        pass
    before = files_of(run)
    command(*forced, script(f"import os, time; os.kill(os.{victim}(), 9); time.sleep(100)"))
    assert files_of(run).items() > before.items()
    assert f"is in {run}/pending-run-1" in shoehorn("report", run).stdout
    ending = "was killed" if victim == "getpid" else "is cut short"
    assert ending in shoehorn("report", run / "pending-run-1").stdout
    assert command(*forced, script("", "other.py")).returncode == 0
    assert sorted(os.listdir(run)) == ["recording", "report.html", "summary.json"]
    assert "other.py" in (run / "report.html").read_text()


def test_a_script_runs_on_a_full_disk_and_keeps_its_status(command, script, tmp_path):
    name = script("print('ran'); raise SystemExit(3)")
    with full_disk(0):
        done = command("shoehorn", "run", "--out", "run", name)
    assert (done.returncode, done.stdout) == (3, "ran\n")
    assert "File too large" in done.stderr
    assert os.listdir(tmp_path / "run") == []


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_script_once(started, tmp_path, send):
    process, _ = started(
        """
        import os, signal
        awaited = {signal.SIGINT, signal.SIGUSR1}
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        print(os.getpid(), flush=True)
        while signal.sigwait(awaited) == signal.SIGINT:
            print("interrupted", flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        """
    )
    send(process.pid, signal.SIGINT)
    assert process.stdout.readline() == "interrupted\n"
    time.sleep(0.3)
    process.send_signal(signal.SIGUSR1)
    assert process.communicate(timeout=60)[0] == ""
    assert process.returncode == -signal.SIGTERM
    assert (tmp_path / "run" / "report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nothing.py"], "There is no script nothing.py"),
        (["--limit", "0.5", "model.py"], "ambiguous"),
        (["--limt", "1g", "model.py"], "--limt"),
        (["-m"], "name of a module"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_no_run(command, script, tmp_path, arguments, cause):
    script("")
    done = command("shoehorn", "run", "--out", "run", *arguments)
    assert done.returncode
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_step_over_the_limit_gets_a_command_that_fits_it_and_says_what_changed(
    script, command, tmp_path, monkeypatch
):
    # On a GPU, cuBLAS's workspace alone is over this limit.
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    name = script(TRAINING, "my model.py")
    refused = command("shoehorn", "run", "--limit", "30MiB", "--out", "run", name, "--budget")
    error, _, ours = refused.stderr.partition("\nOut of memory in loss at my model.py:10")
    assert (refused.returncode, "RESOURCE_EXHAUSTED" in error) == (1, True)
    assert "calls.py" not in error
    assert "my model.py:5" in ours
    assert "my model.py:9" in ours.partition("These held the memory")[2]
    assert "fit would help" in ours
    (advised,) = (line for line in refused.stderr.splitlines() if "fitted-run" in line)
    done = command(*shlex.split(advised))
    assert (done.returncode, done.stdout) == (0, "(64, 64)\n"), done.stderr
    summary = summary_of(tmp_path / "fitted-run")
    (changed,) = summary["changed_programs"]
    assert changed["peak_bytes"] <= summary["peak_bytes"] <= 30 * MIB < changed["jit_bytes"]
    assert changed["slowdown"] > 1
    for text in (done.stderr, shoehorn("report", tmp_path / "fitted-run").output):
        assert re.search(r"MiB +1\.\d\dx +\d+ ops .* 1  loss at my model\.py:10", text)
    assert "were changed to fit" in (tmp_path / "fitted-run" / "report.html").read_text()


@pytest.mark.slow
def test_without_a_size_each_thread_gets_what_is_free(script, command, tmp_path):
    threaded = """
        import runpy, threading
        from shoehorn.profiler import install

        install(limit="30MiB")
        threading.Thread(target=runpy.run_path, args=["model.py"]).start()
    """
    script(TRAINING)
    done = command("shoehorn", "run", "--out", "run", "--budget", script(threaded, "main.py"))
    assert done.stdout == "(64, 64)\n", done.stderr
    assert summary_of(tmp_path / "run")["changed_programs"]


@pytest.mark.parametrize(("budget", "message"), [("25%", "is a share"), ("lots", "not a size")])
def test_a_bad_budget_is_refused_before_the_script_runs(tmp_path, budget, message):
    result = shoehorn("run", "--budget", budget, "--out", tmp_path / "run", __file__)
    assert result.exit_code == 1
    assert message in result.output
    assert not (tmp_path / "run").exists()


def test_a_killed_run_takes_its_script_along_where_there_is_no_prctl():
    sleeper = "import time; print(flush=True); time.sleep(100)"
    program = f"""
        import os, sys
        from shoehorn.profiler._run.child import posix

        posix._prctl = None
        print(posix.run_child([sys.executable, "-c", "exit(3)"], os.environ), flush=True)
        posix.run_child([sys.executable, "-c", {sleeper!r}], os.environ)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert [process.stdout.readline() for _ in range(2)] == ["3\n", "\n"]
    while len(psutil.Process(process.pid).children()) < 2:
        time.sleep(0.01)
    process.kill()
    # The pipes close only once the script is gone too.
    assert process.communicate(timeout=60) == ("", "")
