"""How an index addresses a tensor, and how a kernel's flat report maps back to the arguments.

The terms are those of Note [One problem for every op] in csrc/core/problem.h.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from safeops import _native
from safeops._faults.channel import RawFault
from safeops._faults.errors import NonFiniteError, OutOfBoundsError
from safeops._faults.fault import Finding, subscript

BY_ELEMENT: int = _native.library.BY_ELEMENT


class Indexing(NamedTuple):
    dim: int
    # BY_ELEMENT, as in gather. Or else the index picks whole slices, as in index_select, and has
    # this many leading dimensions in common with the table: vmap adds them.
    batch_dims: int = BY_ELEMENT
    skipped: int = -1  # a valid index that moves nothing
    # Dimensions that an op added to its caller's tensors, which a report leaves out again.
    # Bit k stands for dimension -1 - k, so that vmap does not shift them.
    added_to_index: int = 0
    added_to_table: int = 0
    added_to_dense: int = 0

    def dense_shape(self, table_shape: Sequence[int], index_shape: Sequence[int]) -> Sequence[int]:
        if self.batch_dims == BY_ELEMENT:
            return index_shape
        shape = list(table_shape)  # slicing a torch.Size is slow
        shape[self.dim : self.dim + 1] = index_shape[self.batch_dims :] if self.batch_dims else index_shape
        return shape

    def split(self, position: tuple[int, ...], index_rank: int, index: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A dense position's place in the index, and in the table if the index there is `index`."""
        if self.batch_dims == BY_ELEMENT:
            return position, (*position[: self.dim], index, *position[self.dim + 1 :])
        end = self.dim + index_rank - self.batch_dims
        in_index = position[: self.batch_dims] + position[self.dim : end]
        return in_index, (*position[: self.dim], index, *position[end:])

    def batched(self) -> Indexing:
        """The same, after every tensor gains a leading dimension."""
        batch_dims = self.batch_dims if self.batch_dims == BY_ELEMENT else self.batch_dims + 1
        return self._replace(dim=self.dim + 1, batch_dims=batch_dims)


class Launch(NamedTuple):
    """What it takes to explain a fault once the tensors are gone."""

    indexing: Indexing
    reads_table: bool
    index_name: str | None
    value_name: str | None
    dtype: torch.dtype
    table_shape: tuple[int, ...]
    index_shape: tuple[int, ...]
    index_strides: tuple[int, ...]

    def explain(self, raw: RawFault) -> Finding:
        # The kernel counts an empty dimension as 1, so that it still sees every index.
        space = [max(size, 1) for size in self.indexing.dense_shape(self.table_shape, self.index_shape)]
        if raw.offence == _native.library.BAD_INDEX:
            return self._bad_index(raw, space)
        value = torch.frombuffer(bytearray(raw.value), dtype=self.dtype, count=1).item()
        if raw.offence == _native.library.BAD_VALUE:
            return self._bad_value(raw, space, value)
        total = math.prod(self.table_shape)
        notes = (f"{raw.count:,} of {total:,} results became non-finite as the terms were combined, in {self.dtype}",)
        position = _as_passed(unravel(raw.position, self.table_shape), self.indexing.added_to_table)
        return Finding(NonFiniteError, "output", position, value, raw.count, total, "", notes)

    def _bad_index(self, raw: RawFault, space: list[int]) -> Finding:
        position, _ = self.indexing.split(unravel(raw.position, space), len(self.index_shape), raw.index)
        added = self.indexing.added_to_index
        position, shape, strides = (
            _as_passed(axes, added) for axes in (position, self.index_shape, self.index_strides)
        )
        total = math.prod(shape)
        count = raw.count * total // math.prod(space)
        dim, size = self.indexing.dim, self.table_shape[self.indexing.dim]

        summary = f"{count:,} of {total:,} indices {'is' if count == 1 else 'are'} out of range"
        stored = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)
        if stored != total:
            summary += f" ({count * stored // total:,} of {stored:,} before the index was expanded)"
        if count > 1:
            summary += (
                f", all of them {raw.index}" if raw.lowest == raw.highest else f", from {raw.lowest} to {raw.highest}"
            )
        notes = [summary]
        if self.index_name == "index":  # the ops that take a `dim`; in stock's words, which people search for
            notes.append(f"index {raw.index} is out of bounds for dimension {dim} with size {size}")
        return Finding(
            OutOfBoundsError, self.index_name or "index", position, raw.index, count, total, f"outside [0, {size})",
            tuple(notes), range(size), dim, raw.lowest, raw.highest,
        )  # fmt: skip

    def _bad_value(self, raw: RawFault, space: list[int], value: float | complex) -> Finding:
        indexing, position = self.indexing, unravel(raw.position, space)
        in_index, in_table = indexing.split(position, len(self.index_shape), raw.index)
        total = math.prod(space)
        notes = [f"{raw.count:,} of {total:,} values read {'is' if raw.count == 1 else 'are'} not finite"]
        if self.index_name:
            verb = "was selected" if self.reads_table else "is sent on"
            in_index = _as_passed(in_index, indexing.added_to_index)
            notes.append(f"it {verb} by {subscript(self.index_name, in_index)}, which is {raw.index}")
        if self.reads_table:
            position = _as_passed(in_table, indexing.added_to_table)
        else:
            position = _as_passed(position, indexing.added_to_dense)
        return Finding(NonFiniteError, self.value_name or "", position, value, raw.count, total, "", tuple(notes))


def _as_passed(axes: tuple[int, ...], added: int) -> tuple[int, ...]:
    return tuple(value for axis, value in enumerate(axes) if not added >> (len(axes) - 1 - axis) & 1)


def unravel(flat: int, shape: Sequence[int]) -> tuple[int, ...]:
    position = []
    for size in reversed(shape):
        flat, coordinate = divmod(flat, size)
        position.append(coordinate)
    return tuple(reversed(position))
