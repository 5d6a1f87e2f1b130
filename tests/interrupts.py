"""Ways to press Ctrl-C at a chosen moment."""

import contextlib
import itertools
import logging
import signal
import sys


@contextlib.contextmanager
def interruptible():
    """A test runner that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def interrupts_everywhere(function, prepare):
    """Runs it again and again, interrupted at each point where Python looks for signals, and yields the exception.

    Those are the start of a Python function and the return of a C function. The exception keeps its
    frames alive, as the last one in a notebook does.
    """
    logger = logging.getLogger("safeops")
    for point in itertools.count():
        points = itertools.count()

        def interrupt(frame, event, _, point=point, points=points):
            if event in ("call", "c_return") and next(points) == point:
                raise KeyboardInterrupt

        prepare()
        try:
            logger.disabled = True  # an interrupt there can leave a handler's lock taken, whoever logs
            sys.setprofile(interrupt)
            function()
        except KeyboardInterrupt as error:
            yield error
        else:
            if next(points) <= point:
                return
        finally:
            sys.setprofile(None)
            logger.disabled = False
