"""Opens a run's folder, and writes its summary and its page."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .analysis import Analysis
from .files import LABELS, PAGE, RECORDING, SUMMARY
from .ownership import is_page, is_summary, replace
from .page import render
from .summary import read_summary, summarise, summary_text


def write_run(
    folder: Path,
    analysis: Analysis,
    notes: Mapping[str, Any],
    peak_bytes: int | None = None,
    title: str | None = None,
) -> None:
    summary = summarise(analysis, notes, peak_bytes)
    replace(folder / SUMMARY, [summary_text(summary)], is_summary)
    write_page(folder, None if summary["peak_bytes"] is None else analysis, summary, title)


def write_page(
    folder: Path, analysis: Analysis | None, summary: Mapping[str, Any], title: str | None = None
) -> None:
    replace(folder / PAGE, [render(title or folder.absolute().name, analysis, summary)], is_page)


def open_run(folder: Path) -> tuple[Analysis | None, dict[str, Any] | None]:
    """Returns the run's recording and its summary. At most one of them is None."""
    # The summary comes second, since a run that is still going may write one meanwhile.
    analysis, summary = _open_recording(folder), folder / SUMMARY
    return analysis, read_summary(summary) if summary.is_file() else None


def open_recording(folder: Path) -> Analysis:
    if not (analysis := _open_recording(folder)):
        raise ValueError(f"{folder} has a summary, but no recording.\nRecord that run again.")
    return analysis


def _open_recording(folder: Path) -> Analysis | None:
    if (folder / RECORDING / LABELS).is_file():
        return Analysis.of(folder / RECORDING)
    if not (folder / SUMMARY).is_file():
        raise ValueError(
            f"{folder} holds no run.\nName the folder that was given to --out, or to profile()."
        )
    return None
