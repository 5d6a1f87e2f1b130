"""Checks stock calls anywhere in the process. docs/guard.md says what that covers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from safeops._faults import blocks
from safeops._guard import switch, workers


def guard(**options: str | None) -> contextlib._GeneratorContextManager[None]:
    """Checks stock torch's indexing ops during a `with` block, on every thread. Ends with `check()`.

    It takes `on_fault` and `finite`, as `safeops.options` does.
    """
    blocks.options(**options)  # refuses a misspelling here, not on entry
    return _guard(options)


@contextlib.contextmanager
def _guard(options: dict[str, str | None]) -> Iterator[None]:
    holder = object()
    with blocks.options(**options):
        try:
            workers.inherit()
            switch.switch_on(holder)
            yield
        finally:
            switch.switch_off(holder)
