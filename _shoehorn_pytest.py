"""The pytest plugin. Until a test is marked `memory_limit`, it imports nothing and does nothing.

It lies outside the namespace because pytest rewrites the assertions in a plugin's top-level
modules. If it found none, it would do that to users' own modules called `nets` and `profiler`.
"""

from __future__ import annotations

import os

import pytest

MARK = "memory_limit"
ALONE = "SHOEHORN_TEST_ALONE"
"""Tells a process which one test to run, and where to leave its reports."""


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{MARK}(size): fail if JAX's arrays peak above that size, such as '200MiB'"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if ALONE in os.environ:
        from shoehorn.profiler._record import run_alone

        run_alone(early_config, os.environ.pop(ALONE))


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(item.get_closest_marker(MARK) for item in session.items):
        from shoehorn.profiler._record import Limits

        session.config.pluginmanager.register(Limits())
