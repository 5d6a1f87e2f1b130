"""Keeps a fault's fields on its way out of a DataLoader worker or a replica of torch's DataParallel.

Torch carries an exception from there as its type and text, in an ExceptionWrapper. Other exceptions are left alone,
and nothing is patched until a process has a fault.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from safeops._torch_internals import ExceptionWrapper


@functools.cache
def carry_fields_of(fault_type: type[BaseException], fields: tuple[str, ...]) -> None:
    wrap, reraise = ExceptionWrapper.__init__, ExceptionWrapper.reraise

    @functools.wraps(wrap)
    def wrap_with_fields(self: Any, exc_info: Any = None, *args: Any, **kwargs: Any) -> None:
        wrap(self, exc_info, *args, **kwargs)
        error = (exc_info or sys.exc_info())[1]
        if isinstance(error, fault_type):
            # Unpickling a fault is what has the other process call this function too.
            self.safeops_fault = fault_type(**{name: getattr(error, name) for name in fields})

    @functools.wraps(reraise)
    def reraise_with_fields(self: Any) -> None:
        try:
            reraise(self)
        except fault_type as error:
            if hasattr(self, "safeops_fault"):
                vars(error).update(vars(self.safeops_fault))
            raise

    ExceptionWrapper.__init__, ExceptionWrapper.reraise = wrap_with_fields, reraise_with_fields
