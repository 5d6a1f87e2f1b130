"""A forked child has only the thread that forked, and none of its parent's CUDA state."""

import os
from collections.abc import Callable


def in_forked_child(reset: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):  # a platform without it cannot fork
        os.register_at_fork(after_in_child=reset)
