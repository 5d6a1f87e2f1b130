"""Makes a fault that nobody asked about fail the process, and keeps a daemon thread from aborting it."""

from __future__ import annotations

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import traceback

from safeops._faults import deferred, pending_faults, scopes
from safeops._native import library


def install() -> None:
    atexit.register(_fail_if_pending)
    multiprocessing.util.register_after_fork(deferred, _watch_forked_child)


def _print_pending() -> bool:
    try:
        with deferred.ahead_of_daemons():
            deferred.settle()
    except (Exception, KeyboardInterrupt):  # such as a dead CUDA context; what is already known must still come out
        traceback.print_exc()
    error = pending_faults.take_pending(*scopes.owners())
    if error:
        print(
            f"safeops: a deferred fault was never raised\n{type(error).__name__}: {error}", file=sys.stderr, flush=True
        )
    return error is not None


def _fail_if_pending() -> None:
    library.park_threads_that_python_ends()
    pending_faults.is_closed = True
    library.forget_deferral()
    if _print_pending():
        library.fail_after_exit_handlers()


def _watch_forked_child(_: object) -> None:
    """A process that multiprocessing forked ends by os._exit, after its finalizers but not atexit."""

    def fail_if_pending() -> None:
        if _print_pending():
            sys.stdout.flush()
            os._exit(1)

    multiprocessing.util.Finalize(None, fail_if_pending, exitpriority=-sys.maxsize)
