"""`shoehorn run`."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from .._sizes import parse_size
from ..report._files import note
from . import _script
from ._child import exit_as, run_child
from ._new_run import NewRun


@click.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
@click.option("--limit", metavar="SIZE", help="The most that the pool holds on each device.")
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="RUN",
    help="The folder for the recording and the report.",
)
@click.option("--force", is_flag=True, help="Replace the run that is in that folder.")
@click.argument(
    "command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="SCRIPT|-m MODULE [ARGS]..."
)
def run(limit: str | None, out: Path, force: bool, command: tuple[str, ...]) -> None:
    """Run an unchanged script on the pool, and report where its memory went."""
    limit_bytes = None if limit is None else parse_size(limit, "limit")
    package = _package_of(command)
    with NewRun(out, may_replace=force) as new:
        if new.recording:
            with suppress(OSError):
                note(new.recording, command=command)
        environment = _environment(new.recording, limit_bytes, package)
        status = run_child([sys.executable, *command], environment)
        new.finish({"status": status}, {}, was_killed=status == -signal.SIGKILL)
    # The script's status stands, even if standard error is a file on a full disk.
    with suppress(OSError):
        _tell(new)
    exit_as(status)


def _package_of(command: Sequence[str]) -> str | None:
    """The one that `-m` names. Raises if there is nothing to run."""
    first = command[0]
    if first.startswith("-m"):
        if not (module := first[2:] or "".join(command[1:2])):
            raise click.UsageError("-m needs the name of a module.")
        return module.partition(".")[0]
    if first.startswith("-"):
        raise click.NoSuchOption(first)
    if not os.path.exists(first):
        raise ValueError(f"There is no script {first}.\nGive a Python file, or -m and a module.")
    return None


def _environment(folder: Path | None, limit: int | None, package: str | None) -> dict[str, str]:
    path, startup = os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))
    place = folder and str(folder.absolute())
    settings = {"folder": place, "limit": limit, "package": package, "python_path": path}
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, path])),
        _script.SETTINGS: json.dumps(settings),
    }


def _tell(new: NewRun) -> None:
    # Not before: NumPy starts threads, which would take the signals that are the child's.
    from ..report._text import closing_text

    if new.analysis and new.is_written:
        click.echo(f"\n{closing_text(new.analysis, new.folder)}", err=True)
    for warning in new.warnings:
        click.echo(warning, err=True)
