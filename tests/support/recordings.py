"""Asks a run's recording about the lines of a test, which end in comments such as `# wide`."""

import json
import linecache
import resource
from contextlib import contextmanager

from click.testing import CliRunner

from shoehorn.profiler._commands import main
from shoehorn.profiler._report.analysis import Analysis
from shoehorn.profiler._report.format import line_of

MIB = 1 << 20


def opened(run):
    return Analysis.of(run / "recording")


def shoehorn(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert isinstance(result.exception, SystemExit | None), result.exc_info
    return result


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def files_of(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@contextmanager
def full_disk(free_bytes):
    """A limit on the size of files stands for it."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (free_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def mark_of(label):
    frame = line_of(label.stack)
    return frame and linecache.getline(frame.path, frame.line).partition("  # ")[2].strip()


def marked(holdings, mark):
    return [held for held in holdings if mark_of(held.label) == mark]


def bytes_at(holdings, mark):
    return sum(held.size for held in marked(holdings, mark))


def label_of(analysis, address):
    """Of the latest block that started there."""
    block = (analysis.blocks.events["address"] == address).nonzero()[0][-1]
    (part,) = analysis.tags[analysis.tag_numbers[block]].parts
    return part.label


def all_labels(analysis):
    return [part.label for tag in analysis.tags for part in tag.parts]


def buffer_labels(analysis):
    """Also of the buffers that are dead when their block is at its fullest."""
    requests = (tag.request for tag in analysis.tags if tag.request)
    return [buffer.label for request in requests for buffer in request.buffers]
