"""A pytest plugin that writes each test's result at once. pytest's own reports come only at the
end, which a killed run never reaches."""

from pathlib import Path
from typing import Any

import pytest

from robusttrain.rundir.files import append_line


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--fates", type=Path, help="a JSON-lines file for each test's fate")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to their controller
        config.pluginmanager.register(_Recorder(config.getoption("--fates")))


class _Recorder:
    """The last line about a test wins: a failed tear-down overrides a pass."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self._write(item.nodeid, "not run")

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        for name in ids:
            self._write(name, "not run")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._note(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._note(report)

    def _note(self, report: Any) -> None:
        if hasattr(report, "wasxfail") and report.skipped:
            text = f"expected to fail: {report.wasxfail}"
        elif report.skipped:
            text = report.longrepr[2].removeprefix("Skipped: ")
        else:
            text = report.longreprtext
        self._write(report.nodeid, report.outcome, text)

    def _write(self, name: str, fate: str, text: str = "") -> None:
        append_line(self.file, {"test": name, "fate": fate, "text": text})
