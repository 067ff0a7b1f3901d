"""A pytest plugin that keeps a missing dependency from silently skipping tests.

With ``--require-module NAME``, the module must import, and a skip whose reason
contains NAME is a failure.
"""

import re
from importlib import import_module

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--require-module",
        action="append",
        default=[],
        metavar="NAME",
        help="fail if NAME does not import, or if a test is skipped because of it",
    )


def pytest_sessionstart(session):
    for name in session.config.getoption("--require-module"):
        try:
            import_module(name)
        except ImportError as error:
            raise pytest.UsageError(f"--require-module={name}: {error}") from error


def _fail_forbidden_skip(report, config):
    if report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        for name in config.getoption("--require-module"):
            if re.search(rf"\b{re.escape(name)}\b", reason):
                report.outcome = "failed"
                report.longrepr = f"--require-module={name} forbids: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_forbidden_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_forbidden_skip((yield), collector.config)
