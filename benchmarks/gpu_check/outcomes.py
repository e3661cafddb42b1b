"""A pytest plugin that writes each outcome as it comes, so a part that is cut short has them."""

import json
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results", type=Path, help="a file that gets a line of JSON for each test")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers pass theirs on
        config.pluginmanager.register(_Writer(config.getoption("results")))


class _Writer:
    def __init__(self, path: Path) -> None:
        self._path = path

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write(report)

    def _write(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        line = {"test": report.nodeid, "outcome": report.outcome}
        if report.failed:
            text = report.longreprtext.strip() or "no message"
            crash = getattr(report.longrepr, "reprcrash", None)
            line["reason"] = crash.message if crash else text.splitlines()[-1]
        with self._path.open("a") as file:
            print(json.dumps(line), file=file)
