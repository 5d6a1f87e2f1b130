"""Keeps a fault's fields on its way out of a DataLoader worker or a replica of torch's DataParallel.

Torch carries an exception from there as its type and text, in an ExceptionWrapper. Other exceptions are left alone.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from safeops._faults.errors import SafeOpsError
from safeops._torch_internals import ExceptionWrapper


def install() -> None:
    wrap, reraise = ExceptionWrapper.__init__, ExceptionWrapper.reraise

    @functools.wraps(wrap)
    def wrap_with_fields(self: Any, exc_info: Any = None, *args: Any, **kwargs: Any) -> None:
        wrap(self, exc_info, *args, **kwargs)
        error = (exc_info or sys.exc_info())[1]
        if isinstance(error, SafeOpsError):
            self.safeops_fields = {name: getattr(error, name) for name in SafeOpsError.__annotations__}

    @functools.wraps(reraise)
    def reraise_with_fields(self: Any) -> None:
        try:
            reraise(self)
        except SafeOpsError as error:
            error.__dict__.update(getattr(self, "safeops_fields", {}))
            raise

    ExceptionWrapper.__init__, ExceptionWrapper.reraise = wrap_with_fields, reraise_with_fields
