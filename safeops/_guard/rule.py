"""What the guard knows about one stock op."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops._faults.settings import CheckConfig
from safeops._native import library
from safeops._ops.aten import INDEX_DTYPES


class Call(NamedTuple):
    """One intercepted call."""

    op: str  # as the user knows it
    stock: Callable[..., Any]  # the kernel that was overridden
    is_in_place: bool
    on_fault: Any
    finite: Any

    def check(self, index_name: str | None, value_name: str | None = None) -> CheckConfig:
        return CheckConfig(self.op, index_name, value_name, self.on_fault, self.finite)


class IndexArg(NamedTuple):
    """An index that selects along one dimension of a table."""

    name: str
    index: Tensor  # type: ignore[assignment]
    table: Tensor
    dim: int | None  # None: the table is taken as flat
    wraps: bool = False
    ignored: int | None = None

    @property
    def size(self) -> int:
        return self.table.numel() if self.dim is None else (self.table.shape or (1,))[self.dim]

    @property
    def is_unread(self) -> bool:
        """Stock lets any index pass when there is nothing to move."""
        return not self.index.numel() or (not self.table.numel() and self.size > 0)

    def scan(self, call: Call) -> None:
        if self.index.dtype in INDEX_DTYPES:  # stock refuses the rest by itself
            dim = (self.dim or 0) % max(self.table.dim(), 1)
            library.scan_index(self.index, self.size, dim, self.wraps, self.ignored, call.check(self.name))


def table_of(size: int) -> Tensor:
    """For an op that is given only the size."""
    return torch.empty((), device="cpu").expand(size)


def no_uses(*_: object, **__: object) -> Iterable[IndexArg]:
    return ()


class Rule(NamedTuple):
    """Each callable takes the arguments of the aten op; all but `uses` take a Call before them.

    With the default options the guard scans `uses`, or calls `inspect`, and then lets stock compute:
    results are stock's, bit for bit. With any other options `stand_in` computes, since it can go on
    past a fault, never waits, and sees the values.
    """

    op: str
    aten_names: tuple[str, ...]  # every overload of each is covered
    uses: Callable[..., Iterable[IndexArg]]
    stand_in: Callable[..., Any]
    inspect: Callable[..., object] | None = None
    calls_stock: bool = False  # `stand_in` hands stock sanitized arguments, and `out=` with them
    always_stands_in: bool = False  # it is exact, and no slower than a scan
    stock_hides_faults: bool = False  # the ops that it calls are given a valid index whatever it was given
    is_lookup: bool = False  # `finite="auto"` checks its values
