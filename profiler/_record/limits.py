"""Fails a test that peaks above its `memory_limit` mark.

The pool must be installed before JAX starts, and marks are known only once the tests have been
imported. If importing them has started JAX, each marked test runs in a process of its own.

Where there can be no pool, a marked test runs all the same, and counts as skipped if it passes.
"""

import gc
import tempfile
import time
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path

import pytest

from _shoehorn_pytest import MARK

from .. import _jax
from .._errors import UnsupportedError
from .._report import LINES, Analysis, moment_text
from .._sizes import format_size, parse_size
from ..pool._xla import check_pool_is_possible, install_when_jax_starts, is_installed
from .alone import reports_from_alone
from .new_run import start_recording
from .recorder import Recorder, open_recorder


class Limits:
    def __init__(self) -> None:
        has_started, can_have_pool = _jax.backends_have_started(), not _lack_of_pool()
        self._is_too_late = can_have_pool and has_started and not is_installed()
        if can_have_pool and not has_started:
            install_when_jax_starts(is_optional=True)
        self._folder, self._files, self._recording = Path(), ExitStack(), ExitStack()
        self._recorder: Recorder

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if not (self._is_too_late and item.get_closest_marker(MARK)):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in reports_from_alone(item):
            item.ihook.pytest_runtest_logreport(report=report)
        # The test before this one left up the fixtures that the two might have shared.
        item.session._setupstate.teardown_exact(nextitem)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        """Starts to record before the fixtures run, so that their arrays have their lines."""
        if item.get_closest_marker(MARK) and not _lack_of_pool():
            run = Path(self._files.enter_context(tempfile.TemporaryDirectory()))
            self._folder = start_recording(run)
            self._files.push(self._recording)
            self._recorder = self._recording.enter_context(open_recorder(self._folder))
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if not (mark := item.get_closest_marker(MARK)):
            return (yield)
        limit = _limit_of(mark)
        # What earlier tests left in cycles isn't this one's.
        gc.collect()
        start = time.perf_counter_ns()
        yield
        self._recording.close()
        if lack := _lack_of_pool():
            pytest.skip(f"It passed, but its peak is unknown. {lack}")
        if stopped := self._recorder.stopped:
            cause = f"its recording in {self._folder} stops early: {stopped}"
            pytest.fail(f"The test's peak is unknown, since {cause}.", pytrace=False)
        analysis = Analysis.of(self._folder)
        if (peak := analysis.peak_since(start)) and peak.live_bytes > limit:
            over = f"{format_size(peak.live_bytes)}, over its {MARK} of {format_size(limit)}"
            lines = moment_text(analysis, "Peak", peak, LINES)
            pytest.fail(f"The test peaked at {over}.\n\n{lines}", pytrace=False)
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        self._files.close()
        return (yield)

    def pytest_unconfigure(self) -> None:
        self._files.close()


def _lack_of_pool() -> str | None:
    try:
        check_pool_is_possible(MARK)
    except UnsupportedError as error:
        return str(error)
    return None


def _limit_of(mark: pytest.Mark) -> int:
    try:
        (size,) = *mark.args, *mark.kwargs.values()
    except ValueError:
        message = f'{MARK} takes one size, as in @pytest.mark.{MARK}("200MiB").'
    else:
        try:
            return parse_size(size, MARK)
        except (ValueError, TypeError) as error:
            message = str(error)
    pytest.fail(message, pytrace=False)
