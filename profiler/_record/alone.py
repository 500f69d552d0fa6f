"""Runs one marked test in a pytest of its own, which leaves the first one's files alone.

The child gets the same arguments, so that the test sees the same options. What they say about
output is changed once they are parsed, which covers `addopts` and `PYTEST_ADDOPTS` too.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pytest

from _shoehorn_pytest import ALONE

from ..pool._xla import install_when_jax_starts

_REPORTS, _LOG = "reports.jsonl", "log"
# The parent does these for the whole run: it distributes, debugs, remembers, publishes and cleans.
_SWITCHED_OFF = (
    *("numprocesses", "distload", "looponfail", "usepdb", "trace"),
    *("lf", "stepwise", "stepwise_skip", "stepwise_reset", "cacheclear"),
    *("xmlpath", "pastebin", "clean_alluredir"),
)


def reports_from_alone(item: pytest.Item) -> list[pytest.TestReport]:
    config = item.config
    with tempfile.TemporaryDirectory() as scratch:
        wanted = {
            "path": str(item.path),
            "test": item.nodeid,
            "scratch": scratch,
            "basetemp": _basetemp(config),
            "diverted": _options_of_open_files(config),
        }
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *_arguments(config)],
            cwd=config.invocation_params.dir,
            env=os.environ | _coverage_variables(config) | {ALONE: json.dumps(wanted)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        saved = [json.loads(line) for line in _read(Path(scratch, _REPORTS)).splitlines()]
        if logging := config.pluginmanager.get_plugin("logging-plugin"):
            logging.log_file_handler.stream.write(_read(Path(scratch, _LOG)))
            logging.log_file_handler.flush()
    reports = [config.hook.pytest_report_from_serializable(config=config, data=d) for d in saved]
    for report in reports:
        # JSON has no tuples, which pytest expects of a location and of the reason for a skip.
        report.location, report.nodeid = item.location, item.nodeid
        report.longrepr = (
            tuple(report.longrepr) if isinstance(report.longrepr, list) else report.longrepr
        )
    if not any(report.when == "teardown" for report in reports):
        text = f"The test's own process ended with status {done.returncode}:\n{done.stdout}"
        reports.append(pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call"))
    return reports


def _arguments(config: pytest.Config) -> list[str]:
    arguments = list(map(str, config.invocation_params.args))
    if config.option.debug:
        # pytest opens this file before any plugin can change the option. The last one counts.
        end = arguments.index("--") if "--" in arguments else len(arguments)
        arguments.insert(end, f"--debug={os.devnull}")
    return arguments


def _basetemp(config: pytest.Config) -> str | None:
    """A temporary folder for the child. pytest empties the folder that it is given, and without one
    it deletes earlier runs' folders."""
    factory = getattr(config, "_tmp_path_factory", None)
    return factory and str(factory.mktemp("alone"))


def _options_of_open_files(config: pytest.Config) -> list[str]:
    """The options of any plugin that name a file which this run is writing, such as
    `--report-log`."""
    written = _open_for_writing(os.getpid())
    if hasattr(config, "workerinput"):
        # Under xdist, the controller has them.
        written |= _open_for_writing(os.getppid())
    names = []
    for name, value in vars(config.option).items():
        if isinstance(value, str | Path):
            path = config.invocation_params.dir / os.path.expanduser(os.path.expandvars(value))
            if os.path.isfile(path) and os.path.realpath(path) in written:
                names.append(name)
    return names


def _open_for_writing(process: int) -> set[str]:
    """The files that a process has open only to write. The test may share those that it reads or
    appends to."""
    files = []
    with suppress(psutil.Error):
        files = psutil.Process(process).open_files()
    # Only Linux tells the mode.
    return {os.path.realpath(file.path) for file in files if getattr(file, "mode", "w") == "w"}


def _coverage_variables(config: pytest.Config) -> dict[str, str]:
    """Gives the child its own coverage file. pytest-cov erases its file as it starts, and merges
    files with longer names at its end."""
    controller = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    if not controller:
        return {}
    data_file = controller.cov.get_option("run:data_file")
    return {"COVERAGE_FILE": f"{data_file}.alone-{os.urandom(8).hex()}"}


def _read(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""


def run_alone(config: pytest.Config, wanted: str) -> None:
    install_when_jax_starts()
    config.pluginmanager.register(_Alone(config, **json.loads(wanted)))


class _Alone:
    """The plugin in the child."""

    def __init__(
        self,
        config: pytest.Config,
        *,
        path: str,
        test: str,
        scratch: str,
        basetemp: str | None,
        diverted: list[str],
    ) -> None:
        self._config, self._path, self._test = config, path, test
        self._scratch, self._basetemp, self._diverted = Path(scratch), basetemp, diverted

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        config.args, options = [self._path], vars(config.option)
        for name in self._diverted:
            if given := options.get(name):
                options[name] = type(given)(self._scratch / f"{name}-{Path(given).name}")
        options.update(dict.fromkeys(_SWITCHED_OFF), dist="no", tx=[], pyargs=False)
        options.update(basetemp=self._basetemp, log_file=str(self._scratch / _LOG))
        if coverage := config.pluginmanager.get_plugin("_cov"):
            coverage.options.cov_report.clear()
        for name in ("lfplugin", "nfplugin"):
            config.pluginmanager.set_blocked(name)
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid == self._test][:1]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        with (self._scratch / _REPORTS).open("a", encoding="utf-8") as file:
            print(json.dumps(data, default=repr), file=file)
