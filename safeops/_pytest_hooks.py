"""What `pytest --safeops` does. pytest_safeops.py registers this module, and nothing else imports it."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Any

import pytest

from safeops import _guard
from safeops._faults import batches, blocks
from safeops._faults.errors import SafeOpsError, add_note
from safeops._guard import stock_errors

_Wrapper = Generator[None, Any, Any]


def pytest_report_header() -> str:
    return "safeops: each test runs under the guard"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> _Wrapper:
    """A module may leave a fault as it is imported, which is not its first test's."""
    report = yield
    if (fault := _deferred_fault()) and not report.failed:
        report.outcome, report.longrepr = "failed", f"{type(fault).__name__}: {fault}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> _Wrapper:
    with contextlib.ExitStack() as stack:
        if item.get_closest_marker("no_safeops") is None:
            for part in (batches.noting(), stock_errors.quoting(), _guard.switched_on()):
                stack.enter_context(part)
        return (yield)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup() -> _Wrapper:
    __tracebackhide__ = True
    return (yield from _ending_with_check())


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call() -> _Wrapper:
    __tracebackhide__ = True
    return (yield from _ending_with_check())


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown() -> _Wrapper:
    __tracebackhide__ = True
    return (yield from _ending_with_check())


def _ending_with_check() -> _Wrapper:
    """Also for a test that has opted out, whose fault would otherwise fail the next."""
    __tracebackhide__ = True
    try:
        result = yield
    except pytest.skip.Exception:
        if fault := _deferred_fault():
            raise fault from None
        raise
    except (Exception, pytest.fail.Exception) as error:
        if fault := _deferred_fault():
            add_note(error, f"safeops: the test also had a deferred fault:\n{type(fault).__name__}: {fault}")
        raise
    if fault := _deferred_fault():
        raise fault
    return result


def _deferred_fault() -> SafeOpsError | None:
    try:
        blocks.check_the_process()
    except SafeOpsError as fault:
        return fault.with_traceback(None)
    return None
