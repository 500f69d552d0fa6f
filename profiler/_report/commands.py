"""`shoehorn report` and `shoehorn diff`."""

from pathlib import Path

import click

from .._sizes import format_size
from .diff import diff_text
from .files import PAGE, SUMMARY, pending_runs
from .folder import open_recording, open_run, write_page, write_run
from .ownership import check, is_page
from .perfetto import check_trace, write_trace
from .summary import malformed
from .text import LINES, report_text

_RUN = click.Path(exists=True, file_okay=False, path_type=Path)
_lines = click.option(
    "--lines", type=click.IntRange(min=1), default=LINES, metavar="N", help="How many to list."
)


@click.command()
@click.argument("run", type=_RUN)
@_lines
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also write a trace in JSON that Perfetto opens.",
)
def report(run: Path, lines: int, trace: Path | None) -> None:
    """Print a run's peak and the lines that hold it, and write its report.html."""
    analysis, summary = open_run(run)
    check(run / PAGE, is_page)
    if trace:
        check_trace(trace)
    if analysis:
        click.echo(report_text(analysis, lines))
    elif summary and summary["peak_bytes"] is None:
        click.echo("This run has no memory recording, since it had no pool.")
    elif summary:
        click.echo(
            f"Peak: {format_size(summary['peak_bytes'])}. This run has no recording of its blocks."
        )
    if summary:
        write_page(run, analysis, summary)
        for name in malformed(summary):
            click.echo(
                f"{run / SUMMARY}: the page leaves out {name}, which is malformed.", err=True
            )
    elif analysis:
        write_run(run, analysis, {})
    click.echo(f"\nReport: {run / PAGE}")
    if trace:
        write_trace(analysis or open_recording(run), trace)
        click.echo(f"Trace:  {trace}")
    for pending in pending_runs(run):
        click.echo(f"Another run, which was cut short or is still going, is in {pending}")


@click.command()
@click.argument("run_a", type=_RUN)
@click.argument("run_b", type=_RUN)
@_lines
def diff(run_a: Path, run_b: Path, lines: int) -> None:
    """Show what grew and shrank from the peak of one run to that of another, by line."""
    click.echo(diff_text(open_recording(run_a), open_recording(run_b), lines))
