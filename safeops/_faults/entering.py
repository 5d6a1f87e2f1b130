"""The object that each public block returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager, aclosing, closing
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

        # A block that stayed open at a `yield` would cover the consumer, who may resume it on another thread.
        @functools.wraps(function)
        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with closing(function(*args, **kwargs)) as generator:
                resume, given = generator.send, None
                while True:
                    with self._make():
                        try:
                            item = resume(given)
                        except StopIteration as end:
                            return end.value
                    try:
                        resume, given = generator.send, (yield item)
                    except GeneratorExit:
                        raise
                    except BaseException as error:
                        resume, given = generator.throw, error

        @functools.wraps(function)
        async def generate_async(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            async with aclosing(function(*args, **kwargs)) as generator:
                resume, given = generator.asend, None
                while True:
                    with self._make():
                        try:
                            item = await resume(given)
                        except StopAsyncIteration:
                            return
                    try:
                        resume, given = generator.asend, (yield item)
                    except GeneratorExit:
                        raise
                    except BaseException as error:
                        resume, given = generator.athrow, error

        if inspect.isgeneratorfunction(function):
            return cast(_Function, generate)
        if inspect.isasyncgenfunction(function):
            return cast(_Function, generate_async)
        return cast(_Function, call_async if inspect.iscoroutinefunction(function) else call)
