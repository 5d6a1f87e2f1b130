"""Checks stock calls anywhere in the process. docs/guard.md says what that covers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from safeops._faults import batches, blocks
from safeops._guard import switch, workers


def guard(*, save_to: blocks.Folder = None, **options: str | None) -> contextlib._GeneratorContextManager[None]:
    """Checks stock torch's indexing ops during a `with` block, on every thread. Ends with `check()`.

    It takes `on_fault`, `finite` and `save_to`, as `safeops.options` does.
    """
    blocks.options(save_to=save_to, **options)  # refuses a misspelling here, not on entry
    return _guard(options, save_to)


@contextlib.contextmanager
def _guard(options: dict[str, str | None], save_to: blocks.Folder) -> Iterator[None]:
    holder = object()
    with batches.noting(), blocks.options(save_to=save_to, **options):
        try:
            workers.inherit()
            switch.switch_on(holder)
            yield
        finally:
            switch.switch_off(holder)
