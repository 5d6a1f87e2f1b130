"""Makes a gather or a scatter safe with element-wise ops, which Inductor fuses with it.

Past a fault each does what safeops' own op does: a bad index reads zeros, writes nothing, and has no gradient.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops._compile.bounds import is_known_to_be_within, is_known_to_be_zero

_READS = ("embedding", "gather", "index_select", "take_along_dim", "take", "index", "one_hot")
_BY_SLICE = ("embedding", "index_select", "index_add", "index_copy", "index_fill", "index_reduce")
_WRITES = ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill", "index_reduce")
_PUTS = ("put", "index_put")
# masked_fill has no kernel for the narrow floats or the wide unsigned integers.
_CAN_BE_FILLED = (
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128,
)  # fmt: skip
PACKETS = (*_READS, *(name + suffix for name in (*_WRITES, *_PUTS) for suffix in ("", "_")))


class _Index(NamedTuple):
    tensor: Tensor
    dim: int | None  # None: the table is taken as flat
    size: Any
    wraps: bool = False

    def is_bad(self) -> Tensor:
        """Without the dimensions that the index was expanded along."""
        stored = self._stored().long()  # beside int32, a size of 2^31 or more would wrap
        return stored.lt(-self.size if self.wraps else 0) | stored.ge(self.size)

    def replaced(self, is_bad: Tensor, by: Any) -> Tensor:
        """It stays expanded, which stock's kernels have a fast path for."""
        stored = self._stored()
        replaced = torch.where(
            is_bad, by, torch.where(stored < 0, stored + self.size, stored) if self.wraps else stored
        )
        return replaced.expand(torch.broadcast_shapes(replaced.shape, self.tensor.shape))

    def _stored(self) -> Tensor:
        stored = self.tensor
        for dim, stride in enumerate(self.tensor.stride()):
            stored = stored.narrow(dim, 0, 1) if is_known_to_be_zero(stride) else stored
        return stored


class Move(NamedTuple):
    op: str  # with no underscore for in place
    in_place: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    at: int  # where among the arguments the index is
    indices: list[_Index]
    masked_dims: tuple[int, ...] = ()

    @property
    def has_masks(self) -> bool:
        return bool(self.masked_dims)

    @property
    def is_sum(self) -> bool:
        accumulates = self.op == "index_put" and any(self.args[3:4]) and not self.has_masks
        return accumulates or self.op in ("scatter_add", "index_add")

    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in self.args)

    def is_known_to_be_safe(self) -> bool:
        return any(is_known_to_be_zero(index.tensor.numel()) for index in self.indices) or all(
            is_known_to_be_within(index.tensor, -index.size if index.wraps else 0, index.size) for index in self.indices
        )

    def can_be_masked(self) -> bool:
        table = self.args[0]
        has_elements = table.dim() > 0 and not is_known_to_be_zero(table.numel())
        return self.op == "one_hot" or (has_elements and table.dtype in _CAN_BE_FILLED)

    def run_masked(self, aten: Any) -> Tensor:
        if self.op == "one_hot":
            labels, classes = self.args
            return (labels.unsqueeze(-1) == torch.arange(classes, device=labels.device)).long()  # type: ignore[no-any-return]
        is_bad = [index.is_bad() for index in self.indices]
        any_bad = functools.reduce(operator.or_, (each.to(self.args[0].device) for each in is_bad))
        safe = [index.replaced(its_own, 0) for index, its_own in zip(self.indices, is_bad, strict=True)]
        if self.op in _READS:
            result: Tensor = aten(*self._with(safe), **self.kwargs)
            return result.masked_fill_(self._along_dense(any_bad), 0)
        if not self.is_sum:
            return self._write_with_a_spare_slice(aten, safe, any_bad)
        args, source_at = self._with(safe), self.at + 1
        if self.op == "scatter_add" and args[source_at].dim():  # the source may be larger than the index
            args[source_at] = args[source_at][tuple(map(slice, safe[0].shape))]
        args[source_at] = args[source_at].to(any_bad.device).masked_fill(self._along_dense(any_bad), 0)
        return aten(*args, **self.kwargs)  # type: ignore[no-any-return]

    def _write_with_a_spare_slice(self, aten: Any, safe: list[Tensor], any_bad: Tensor) -> Tensor:
        """Bad indices write there, and it is then cut off."""
        table, first = self.args[0], self.indices[0]
        dim, whole = (0, table.reshape(-1)) if first.dim is None else (first.dim, table)
        args = self._with([first.replaced(any_bad.to(first.tensor.device), first.size), *safe[1:]])
        args[0] = torch.cat([whole, torch.zeros_like(whole.narrow(dim, 0, 1))], dim)
        result = aten(*args, **self.kwargs).narrow(dim, 0, first.size).reshape(table.shape)
        if self.in_place:
            return table.copy_(result)  # type: ignore[no-any-return]
        keeps_strides = self.op in (*_PUTS, "index_fill")
        return (torch.empty_like(table) if keeps_strides else table.new_empty(table.shape)).copy_(result)

    def _with(self, tensors: list[Tensor]) -> list[Any]:
        args, replacements = list(self.args), iter(tensors)
        if isinstance(given := args[self.at], Tensor):
            args[self.at] = tensors[0]
        else:
            args[self.at] = [index if index is None or _is_mask(index) else next(replacements) for index in given]
        return args

    def _along_dense(self, is_bad: Tensor) -> Tensor:
        """Shaped to broadcast with what is read, or with the source."""
        rank, dims = self.args[0].dim(), sorted([*(index.dim or 0 for index in self.indices), *self.masked_dims])
        if self.op in ("index", "index_put"):
            are_adjacent = dims[-1] - dims[0] == len(dims) - 1
            return is_bad[(..., *[None] * (rank - (dims[-1] + 1 if are_adjacent else len(dims))))]
        if self.op in _BY_SLICE:
            return is_bad[(..., *[None] * (rank - dims[0] - 1))]
        if self.op == "take_along_dim" and self.indices[0].dim is None:
            return is_bad.expand(self.indices[0].tensor.shape).reshape(-1)
        return is_bad


def describe(packet: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Move | None:
    if packet not in PACKETS:
        return None
    op, table = packet.removesuffix("_"), args[0]
    move = functools.partial(Move, op, packet != op, args, kwargs)
    if op == "one_hot":  # stock finds the number of classes from the data, which breaks the graph
        return move(0, [_Index(table, None, args[1])] if len(args) > 1 and args[1] != -1 else [])
    if op in ("index", "index_put"):
        masked_dims: list[int] = []
        indices, dim = [], 0
        for index in args[1]:
            spanned = index.dim() if index is not None and _is_mask(index) else 1
            if index is not None and _is_mask(index):
                masked_dims += range(dim, dim + spanned)
            elif index is not None:
                indices.append(_Index(index, dim, table.shape[dim], wraps=True))
            dim += spanned
        return move(1, indices, tuple(masked_dims))
    if op in ("take", "put") or (op == "take_along_dim" and (len(args) < 3 or args[2] is None)):
        return move(1, [_Index(args[1], None, table.numel(), wraps=op != "take_along_dim")])
    at, dim = (1, 0) if op == "embedding" else (1, args[2]) if op == "take_along_dim" else (2, args[1])
    shape = table.shape or (1,)
    return move(at, [_Index(args[at], dim % len(shape), shape[dim], wraps=op in ("take_along_dim", "index_fill"))])


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)
