"""The plugin behind `pytest --safeops`. pytest loads it for every project, so without the flag it imports nothing."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.getgroup("safeops").addoption(
        "--safeops", action="store_true", help="run each test under safeops.guard(), and fail it for a deferred fault"
    )


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line("markers", "no_safeops: under --safeops, run this test without the guard")
    if config.getoption("safeops"):
        from safeops import _pytest_hooks

        config.pluginmanager.register(_pytest_hooks, "safeops-hooks")
