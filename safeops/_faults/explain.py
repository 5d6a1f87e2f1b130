"""Maps a kernel's flat report back to the caller's arguments, once the tensors may be gone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from safeops._faults.errors import InvalidValueError, NonFiniteError, OutOfBoundsError
from safeops._faults.fault import subscript
from safeops._faults.indexing import ADDED, BROADCAST, BY_ELEMENT, FILLED, OWN, Indexing
from safeops._faults.record import FaultRecord
from safeops._faults.reports import RawFault, explainer
from safeops._native import library

Shape = tuple[int, ...]


@explainer
class IndexLayout(NamedTuple):
    name: str | None
    shape: Shape
    strides: Shape

    def record(
        self, raw: RawFault, position: Shape, visited: int, axes: str, valid: range, dim: int | None
    ) -> FaultRecord:
        """`visited` is the number of positions that the kernel visited, each index among them equally often."""
        shape = as_passed(self.shape, axes, broadcast=1)
        total = math.prod(shape)
        count = raw.count * total // visited
        summary = f"{count:,} of {total:,} indices {'is' if count == 1 else 'are'} out of range"
        strides = as_passed(self.strides, axes)
        stored = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)
        if stored != total:
            summary += f" ({count * stored // total:,} of {stored:,} before the index was expanded)"
        if count > 1:
            is_uniform = raw.lowest == raw.highest
            summary += f", all of them {raw.index}" if is_uniform else f", from {raw.lowest} to {raw.highest}"
        notes = [summary]
        if self.name == "index" and dim is not None:  # in stock's words, which people search for
            notes.append(f"index {raw.index} is out of bounds for dimension {dim} with size {valid.stop}")
        return FaultRecord(
            OutOfBoundsError, self.name or "index", as_passed(position, axes), raw.index, count, total,
            f"outside [{valid.start}, {valid.stop})", tuple(notes), valid, dim, raw.lowest, raw.highest, shape=shape,
        )  # fmt: skip


@explainer
class Move(NamedTuple):
    """A gather or a scatter."""

    indexing: Indexing
    reads_table: bool
    index: IndexLayout  # type: ignore[assignment]
    value_name: str | None
    dtype: str
    table_shape: Shape
    steps: Shape = ()  # if given, an index counts steps through memory, and each indexed dimension takes this many

    def explain(self, raw: RawFault) -> FaultRecord:
        indexing = self.indexing
        if raw.kind not in (library.BAD_INDEX, library.BAD_VALUE):
            return _overflow(raw, self.dtype, self.table_shape, indexing.table_axes)

        # The kernel counts an empty dimension as 1, so that it still sees every index.
        space = [max(size, 1) for size in indexing.dense_shape(self.table_shape, self.index.shape)]
        position, visited = unravel(raw.position, space), math.prod(space)
        dim, by_element = indexing.dim, indexing.batch_dims == BY_ELEMENT
        end = dim + (1 if by_element else len(self.index.shape) - indexing.batch_dims)
        in_index = position if by_element else position[: indexing.batch_dims] + position[dim:end]
        indexed_shape = self.table_shape[dim : dim + indexing.span]
        size = math.prod(indexed_shape)
        if raw.kind == library.BAD_INDEX:
            valid = range(-size if indexing.wraps else 0, size)
            return self.index.record(raw, in_index, visited, indexing.index_axes, valid, dim)

        notes = []
        if self.index.name:
            source = subscript(self.index.name, as_passed(in_index, indexing.index_axes))
            notes.append(f"it {'was selected' if self.reads_table else 'is sent on'} by {source}, which is {raw.index}")
        if self.reads_table:
            selected = _from_steps(raw.index, self.steps) if self.steps else unravel(raw.index % size, indexed_shape)
            position = (*position[:dim], *selected, *position[end:])
        position = as_passed(position, indexing.table_axes if self.reads_table else indexing.dense_axes)
        if FILLED in indexing.dense_axes and not self.reads_table:
            return _non_finite(raw._replace(count=1), self.dtype, self.value_name, position, 1)
        return _non_finite(raw, self.dtype, self.value_name, position, visited, *notes)


@explainer
class Bag(NamedTuple):
    lookup: Move
    offset_count: int
    out_shape: Shape

    def explain(self, raw: RawFault) -> FaultRecord:
        dtype, ids_shape = self.lookup.dtype, self.lookup.index.shape
        if raw.kind in (library.BAD_INDEX, library.BAD_VALUE):
            return self.lookup.explain(raw)
        ids = math.prod(ids_shape)
        if raw.kind == library.BAD_SCALE:
            return _non_finite(raw, dtype, "per_sample_weights", unravel(raw.position, ids_shape), ids)
        if raw.kind != library.BAD_OFFSET:
            return _overflow(raw, dtype, self.out_shape, "")
        complaint = f"past the {ids:,} ids" if raw.index > ids else f"less than offsets[{raw.position - 1}]"
        if raw.position == 0:
            complaint = "but the first bag must start at 0"
        return _bad_offset(raw, "offsets", (self.offset_count,), complaint)


@explainer
class BagGradient(NamedTuple):
    read: Move  # of each id's bag from the gradient
    summed: Move

    def explain(self, raw: RawFault) -> FaultRecord:
        return (self.read if raw.kind == library.BAD_VALUE else self.summed).explain(raw)


@explainer
class IndexScan(NamedTuple):
    index: IndexLayout  # type: ignore[assignment]
    low: int
    size: int
    wrap: int
    dim: int | None
    ignore_index: int | None

    def explain(self, raw: RawFault) -> FaultRecord:
        shape, valid = self.index.shape, range(self.low - self.wrap, self.low + self.size)
        record = self.index.record(raw, unravel(raw.position, shape), math.prod(shape), "", valid, self.dim)
        return record._replace(ignore_index=self.ignore_index)


@explainer
class ValueScan(NamedTuple):
    name: str | None
    dtype: str
    shape: Shape

    def explain(self, raw: RawFault) -> FaultRecord:
        return _non_finite(raw, self.dtype, self.name, unravel(raw.position, self.shape), math.prod(self.shape))


@explainer
class OneValue(NamedTuple):
    """The kernel says only that it offends."""

    scan: ValueScan

    def explain(self, raw: RawFault) -> FaultRecord:
        return self.scan.explain(raw._replace(position=0, count=1))


@explainer
class Loss(NamedTuple):
    labels: IndexScan
    output: ValueScan

    def explain(self, raw: RawFault) -> FaultRecord:
        return (self.labels if raw.kind == library.BAD_INDEX else self.output).explain(raw)


@explainer
class Segments(NamedTuple):
    indptr_shape: Shape
    length: int
    source: ValueScan  # this and the next are None if the launch read only the pointer
    output: ValueScan

    def explain(self, raw: RawFault) -> FaultRecord:
        if raw.kind == library.BAD_VALUE:
            return self.source.explain(raw)
        if raw.kind != library.BAD_OFFSET:
            return _overflow(raw, self.output.dtype, self.output.shape, "")
        if not 0 <= raw.index <= self.length:
            return _bad_offset(raw, "indptr", self.indptr_shape, f"outside [0, {self.length}]")
        before = subscript("indptr", unravel(raw.position - 1, self.indptr_shape))
        return _bad_offset(raw, "indptr", self.indptr_shape, f"less than {before}")


@explainer
class Subscripted(NamedTuple):
    """The indices of `x[i, :, j]`, visited together."""

    parts: tuple[IndexScan, ...]  # None for a slice, which cannot offend
    shape: Shape  # that they broadcast to, followed by one dimension for each slice
    slices: int
    values: Move  # None unless the launch scanned them

    def explain(self, raw: RawFault) -> FaultRecord:
        if raw.kind == library.BAD_VALUE:
            return self.values.explain(raw)
        part: IndexScan = self.parts[raw.kind - library.BAD_INDEX]
        own_shape, end = part.index.shape, len(self.shape) - self.slices
        position = 0
        for coordinate, size in zip(
            unravel(raw.position, self.shape)[end - len(own_shape) : end], own_shape, strict=True
        ):
            position = position * size + coordinate % size
        count = raw.count * math.prod(own_shape) // math.prod(self.shape)
        return part.explain(raw._replace(position=position, count=count))


def _bad_offset(raw: RawFault, name: str, shape: Shape, complaint: str) -> FaultRecord:
    total = math.prod(shape)
    note = f"{raw.count:,} of {total:,} offsets {'is' if raw.count == 1 else 'are'} invalid"
    return FaultRecord(
        InvalidValueError, name, unravel(raw.position, shape), raw.index, raw.count, total, complaint, (note,)
    )


def _from_steps(taken: int, steps: Shape) -> Shape:
    position = [0] * len(steps)
    for dim in sorted(range(len(steps)), key=steps.__getitem__, reverse=True):
        if steps[dim]:
            position[dim], taken = divmod(taken, steps[dim])
    return tuple(position)


def _non_finite(raw: RawFault, dtype: str, name: str | None, position: Shape, total: int, *notes: str) -> FaultRecord:
    summary = f"{raw.count:,} of {total:,} values read {'is' if raw.count == 1 else 'are'} not finite"
    value = _value(raw, dtype)
    return FaultRecord(
        NonFiniteError,
        name or "",
        position,
        value,
        raw.count,
        total,
        "",
        (summary, *notes),
        dtype=getattr(torch, dtype),
    )


def _overflow(raw: RawFault, dtype: str, shape: Shape, axes: str) -> FaultRecord:
    total, position = math.prod(shape), as_passed(unravel(raw.position, shape), axes)
    note = f"{raw.count:,} of {total:,} results became non-finite as the terms were combined, in torch.{dtype}"
    return FaultRecord(
        NonFiniteError,
        "output",
        position,
        _value(raw, dtype),
        raw.count,
        total,
        "",
        (note,),
        dtype=getattr(torch, dtype),
    )


def _value(raw: RawFault, dtype: str) -> float | complex:
    return torch.frombuffer(bytearray(raw.value), dtype=getattr(torch, dtype), count=1).item()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_passed(values: Shape, axes: str, broadcast: int = 0) -> Shape:
    labelled = zip(values, axes.rjust(len(values), OWN), strict=True)
    return tuple(broadcast if axis == BROADCAST else value for value, axis in labelled if axis not in (ADDED, FILLED))


def unravel(flat: int, shape: Sequence[int]) -> Shape:
    position = []
    for size in reversed(shape):
        flat, coordinate = divmod(flat, size)
        position.append(coordinate)
    return tuple(reversed(position))
