"""Follows the manual as a reader would.

A code block with `title="NAME"` is saved as that file, and a `diff` with that title edits it. In a
`console` block, each `$` line is run, and must print the lines that follow it. `...` stands for
lines that are left out.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def blocks_of(page):
    """The language, the title and the text of each code block."""
    text = (ROOT / page).read_text("utf-8")
    return re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', text, re.MULTILINE | re.DOTALL)


def run(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=os.environ | {"PATH": path, "JAX_PLATFORMS": "cpu", "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


def apply_diff(diff, file):
    lines = diff.splitlines(keepends=True)
    before = "".join(line[1:] for line in lines if not line.startswith("+"))
    after = "".join(line[1:] for line in lines if not line.startswith("-"))
    assert file.read_text().count(before) == 1
    file.write_text(file.read_text().replace(before, after))


def without_figures(line):
    """Sizes and times depend on the machine and on the version of JAX."""
    return " ".join(re.sub(r"\d[\d.,]*( ([KMG]iB|B|m?s)\b)?", "#", line).split())


def check_command(command, shown, folder):
    done = run(command, folder)
    assert bool(done.returncode) == any("Error: " in line for line in shown), done.stdout
    printed = iter(map(without_figures, done.stdout.splitlines()))
    for line in shown:
        # A table's rows are indented. Which operations they name is up to XLA and the planner.
        if line and not line.startswith((" ", "...")):
            assert without_figures(line) in printed, f"{line!r} is not in:\n{done.stdout}"
    return done.stdout


def follow(page, folder):
    """Returns what each of the page's commands printed."""
    outputs = []
    for language, title, text in blocks_of(page):
        if language == "diff":
            apply_diff(text, folder / title)
        elif title:
            (folder / title).write_text(text)
        elif language == "console":
            for transcript in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                command, *shown = transcript.splitlines()
                outputs.append(check_command(command, shown, folder))
    return outputs


def losses_in(output):
    return [float(loss) for loss in re.findall(r"^step \d: loss (\S+)", output, re.MULTILINE)]


def test_the_tutorial_trains_as_jit_does_within_each_budget(tmp_path):
    too_large, fitted, planned, lower, _, streamed = follow("docs/tutorial.md", tmp_path)
    assert re.search(r"train\.py:11 .*f32\[4096,512\]", too_large)
    assert re.search(r"tiled +train\.py:13", planned)
    assert "streamed" in streamed

    (tmp_path / "plain.py").write_text(blocks_of("docs/tutorial.md")[0][2])
    expected = losses_in(run("python plain.py", tmp_path).stdout)
    assert expected[-1] < expected[0]
    for output in (fitted, planned, lower, streamed):
        assert losses_in(output) == pytest.approx(expected, abs=1e-3)


def test_the_leak_is_found(tmp_path):
    before, after, _ = follow("docs/how-to/find-memory.md", tmp_path)
    assert "leak.py:7" in before.partition("Memory that grows")[2]
    assert "Memory that grows" not in after


def test_the_distances_are_tiled(tmp_path):
    (plan,) = follow("docs/how-to/scientific.md", tmp_path)
    assert re.search(r"tiled +nearest\.py:9", plan)


READERS_SCRIPT = """
import jax
import jax.numpy as jnp

def loss_fn(params, batch):
    return jnp.mean((batch @ params) ** 2)

{step}

params, batch = jnp.ones((8, 8)), jnp.ones((4, 8))
assert loss_fn(train_step(params, batch), batch) < loss_fn(params, batch)
"""


def test_the_readmes_step_and_commands_run(tmp_path):
    blocks = blocks_of("README.md")
    (step,) = (text for language, _, text in blocks if language == "python")
    (tmp_path / "train.py").write_text(READERS_SCRIPT.format(step=step))
    (tmp_path / "demo").symlink_to(ROOT / "demo")

    commands = "".join(text for language, _, text in blocks if language == "sh").splitlines()
    for command in commands:
        if not command.startswith("pip "):
            done = run(command, tmp_path)
            assert done.returncode == 0, done.stdout
    reports = {report.parent.name for report in tmp_path.glob("*/report.html")}
    assert reports == {"before", "after", "run"}
