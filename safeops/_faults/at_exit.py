"""Makes a fault that nobody asked about fail the process."""

from __future__ import annotations

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import traceback

from safeops import _native
from safeops._faults import ledger
from safeops._faults.blocks import settle
from safeops._faults.channel import channel


def install() -> None:
    atexit.register(_fail_if_pending)
    multiprocessing.util.register_after_fork(channel, _watch_forked_child)


def _print_pending() -> bool:
    try:
        settle()
    except (Exception, KeyboardInterrupt):  # such as a dead CUDA context; what is already known must still come out
        traceback.print_exc()
    error = ledger.take_pending()
    if error:
        print(
            f"safeops: a deferred fault was never raised\n{type(error).__name__}: {error}", file=sys.stderr, flush=True
        )
    return error is not None


def _fail_if_pending() -> None:
    ledger.is_closed = True
    if _print_pending():
        _native.library.fail_after_exit_handlers()


def _watch_forked_child(_: object) -> None:
    """A process that multiprocessing forked ends by os._exit, after its finalizers but not atexit."""

    def fail_if_pending() -> None:
        if _print_pending():
            sys.stdout.flush()
            os._exit(1)

    multiprocessing.util.Finalize(None, fail_if_pending, exitpriority=-sys.maxsize)
