"""The object that each public block returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Generic, TypeVar, cast

from safeops._torch_internals import hidden_from_dynamo

_Value = TypeVar("_Value")
_Function = TypeVar("_Function", bound=Callable[..., Any])

# A generator that nothing holds is closed at once, which would end a block that was entered by hand.
_entered: set[AbstractContextManager[Any]] = set()


class Block(Generic[_Value]):
    """A context manager, and a decorator that opens a block of its own for each call."""

    def __init__(self, make: Callable[..., AbstractContextManager[_Value]], *args: Any) -> None:
        self._make = functools.partial(make, *args)
        self._open: AbstractContextManager[_Value] | None = None

    @hidden_from_dynamo
    def __enter__(self) -> _Value:
        if self._open is not None:
            raise RuntimeError("this safeops block is open already; make a new one for each `with`")
        manager = self._make()
        value = manager.__enter__()
        try:
            self._open = manager
            _entered.add(manager)
        except BaseException as interrupt:
            self.__exit__(type(interrupt), interrupt, interrupt.__traceback__)
            raise
        return value

    @hidden_from_dynamo
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        manager, self._open = self._open, None
        if manager is None:
            raise RuntimeError("this safeops block is not open")
        _entered.discard(manager)
        manager.__exit__(kind, error, trace)

    def __call__(self, function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._make():
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with self._make():
                return await function(*args, **kwargs)

        return cast(_Function, call_async if inspect.iscoroutinefunction(function) else call)
