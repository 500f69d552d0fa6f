"""`shoehorn run`."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from .._record import NewRun
from .._report import KILLED, note
from .._sizes import parse_process_budget, parse_size
from ..pool._bindings import check_pool
from . import script
from .child import exit_as, run_child


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Click would take the script after a bare `--budget` for its size."""
        place = 0
        while place < len(args) and args[place].startswith("--"):
            following = "".join(args[place + 1 : place + 2])
            if args[place] == "--budget" and (following[:1] in "-" or os.path.exists(following)):
                args[place] = "--budget="
            place += 2 if args[place] in ("--budget", "--limit", "--out") else 1
        return super().parse_args(ctx, args)


@click.command(
    cls=_Command,
    context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True},
)
@click.option(
    "--budget",
    metavar="[SIZE]",
    help="Limit the pool to this, and fit each program into what other arrays leave of it. "
    "Without a size, into what the device has free.",
)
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
def run(
    budget: str | None, limit: str | None, out: Path, force: bool, command: tuple[str, ...]
) -> None:
    """Run an unchanged script on the pool, and report where its memory went."""
    limits = [] if limit is None else [parse_size(limit, "limit")]
    limits += [parse_process_budget(budget)] if budget else []
    limit_bytes = min(limits, default=None)
    package = _package_of(command)
    check_pool("shoehorn run")
    with NewRun(out, may_replace=force) as new:
        if new.recording:
            with suppress(OSError):
                note(new.recording, command=command, limit=limit if budget is None else None)
        environment = _environment(
            new.recording, limit=limit_bytes, fits=budget is not None, package=package
        )
        status = run_child([sys.executable, *command], environment)
        new.finish({"status": status}, {}, was_killed=status == KILLED)
    # The script's status stands, even if standard error is a file on a full disk.
    with suppress(OSError):
        _print_summary(new)
    exit_as(status)


def _package_of(command: Sequence[str]) -> str | None:
    """The package that `-m` names, if any. Raises if there is nothing to run."""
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


def _environment(folder: Path | None, **settings: Any) -> dict[str, str]:
    path, startup = os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))
    place = folder and str(folder.absolute())
    settings |= {"folder": place, "python_path": path}
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, path])),
        script.SETTINGS: json.dumps(settings),
    }


def _print_summary(new: NewRun) -> None:
    # Imported late: NumPy starts threads, which would take signals that are meant for the child.
    from .._report import closing_text

    if new.analysis and new.is_written:
        click.echo(f"\n{closing_text(new.analysis, new.folder)}", err=True)
    for warning in new.warnings:
        click.echo(warning, err=True)
