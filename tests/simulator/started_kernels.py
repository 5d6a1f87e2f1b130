"""A pytest plugin that ends a run by naming the kernels that its tests started in the simulator."""

import contextlib

import pytest

from tests.simulator.device import Simulator, simulator

_started = set()
_profiled = Simulator.profiled


@contextlib.contextmanager
def _noted(self):
    with _profiled(self) as profile:
        yield profile
    _started.update(profile.kernels)


@pytest.fixture(autouse=True)
def _note_kernels(monkeypatch):
    monkeypatch.setattr(Simulator, "profiled", _noted)  # a test's own profile ends this one
    with simulator().profiled():
        yield


def pytest_terminal_summary(terminalreporter):
    terminalreporter.line(f"kernels: {' '.join(sorted(_started))}")
