"""Keeps our own frames out of a fault's traceback, so that it ends near the user's line."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from safeops._faults.errors import SafeOpsError

_F = TypeVar("_F", bound=Callable[..., Any])


def short_traceback(function: _F) -> _F:
    def op(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except SafeOpsError as fault:
            raise fault.with_traceback(None)

    # Code of its own gives the frame the op's name, and Dynamo a cache for each op.
    op.__code__ = op.__code__.replace(co_name=function.__name__)
    return cast(_F, functools.wraps(function)(op))
