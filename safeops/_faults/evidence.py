"""Plain facts about a fault's offenders, read from the argument while the call still has it."""

from __future__ import annotations

import cmath
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from safeops._faults.errors import NonFiniteError
from safeops._faults.record import FaultRecord, Pattern

MOST_POSITIONS = 32
_MOST_ELEMENTS = 1 << 24  # of an argument that is read, without those that expanding it added
_MOST_TO_SORT = 1 << 16
_SMALLEST_IMAGE = 8


class Arguments(NamedTuple):
    """The tensors of a call that has just faulted."""

    offending: Tensor | None
    other_shapes: dict[str, tuple[int, ...]]


def arguments_of(record: FaultRecord, calls: Sequence[Sequence[tuple[str, Tensor]]]) -> Arguments:
    """A schema may call the argument something else, so it is known by holding the value at the position."""
    for call in map(dict, calls):
        for name in sorted(call, key=lambda name: name != record.argument):
            tensor = call[name].detach()
            if record.shape and tensor.shape != record.shape:  # a compiled graph has it as the kernel took it
                size = math.prod(record.shape)
                tensor = tensor if tensor.numel() == size else unexpanded(tensor)
                tensor = tensor.reshape(record.shape) if tensor.numel() == size else call[name].detach()
            if _holds(tensor, record):
                return Arguments(tensor, _shapes({other: call[other] for other in call if other != name}))
    return Arguments(None, _shapes(dict(calls[0])) if calls else {})


def _holds(tensor: Tensor, record: FaultRecord) -> bool:
    position, value = record.position, record.value
    if record.argument == "output" or record.verb != "is" or tensor.dim() != len(position):
        return False
    if any(at >= size for at, size in zip(position, tensor.shape, strict=True)):
        return False
    if record.valid is not None and (tensor.is_floating_point() or tensor.numel() != record.total):
        return False
    held = tensor[position].item()
    return held == value or (cmath.isnan(held) and cmath.isnan(value))


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def unexpanded(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def readable(tensor: Tensor) -> Tensor:
    """On the host, in a dtype that every comparison takes."""
    if tensor.is_floating_point():
        return tensor.to("cpu", tensor.dtype if tensor.element_size() > 1 else torch.float32)
    return tensor.cpu() if tensor.is_complex() else tensor.to("cpu", torch.int64)


def offenders_in(values: Tensor, valid: range | None, ignore_index: int | None, value: complex) -> Tensor:
    """Those that are out of range, or else those like `value`."""
    if valid is not None:
        is_outside = (values < valid.start) | (values >= valid.stop)
        return is_outside if ignore_index is None else is_outside & (values != ignore_index)
    return values.isnan() if cmath.isnan(value) else values == value


def read_offenders(record: FaultRecord, argument: Tensor) -> tuple[Tensor, Tensor] | None:
    """The argument's values, unexpanded and readable, and which of them are the offenders.

    None if it is too large, or they are not the ones that the kernel counted: it may have read a part, or some twice.
    """
    if (stored := unexpanded(argument)).numel() > _MOST_ELEMENTS:
        return None
    values = readable(stored)
    is_bad = offenders_in(values, record.valid, record.ignore_index, record.value)
    for candidate in (is_bad, *([~values.isfinite()] if record.kind is NonFiniteError else [])):
        if int(candidate.sum()) * argument.numel() == record.count * values.numel():
            return values, candidate
    return None


def with_facts(record: FaultRecord, argument: Tensor) -> FaultRecord:
    if record.count == record.total == argument.numel() and argument.numel() > _MOST_TO_SORT:
        return record._replace(positions=_first_positions(torch.tensor(True), argument.shape))
    if (read := read_offenders(record, argument)) is None:
        return record
    values, is_bad = read
    if (positions := _first_positions(is_bad, argument.shape))[0] != record.position:
        return record
    layout, pattern = _layout(is_bad.squeeze())
    record, notes, times = record._replace(positions=positions), [], argument.numel() // values.numel()
    if record.valid is not None:
        is_valid = ~is_bad if record.ignore_index is None else ~is_bad & (values != record.ignore_index)
        if (valid := values.masked_select(is_valid)).numel():
            lowest, highest = map(int, valid.aminmax())
            record = record._replace(lowest_valid=lowest, highest_valid=highest)
            extent = f"are all {lowest}" if lowest == highest else f"run from {lowest} to {highest}"
            notes.append(f"the valid ones {extent}" if len(valid) * times > 1 else f"the valid one is {lowest}")
        notes += _commonest(values.masked_select(is_bad), times) if record.lowest != record.highest else []
    return record._replace(notes=(*record.notes, *notes, *layout), pattern=pattern)


def _first_positions(is_bad: Tensor, shape: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    if not shape:
        return ((),)
    is_bad, inner = is_bad.expand(shape), 1
    for dim in reversed(range(len(shape))):
        if not is_bad.stride(dim):  # each of its elements is as bad as the next
            is_bad = is_bad.narrow(dim, 0, min(shape[dim], -(-MOST_POSITIONS // inner)))
            inner *= is_bad.shape[dim]
    return tuple(tuple(row) for row in is_bad.nonzero_static(size=MOST_POSITIONS).tolist() if row[0] >= 0)


def _commonest(offenders: Tensor, times: int) -> list[str]:
    if len(offenders) > _MOST_TO_SORT:
        return []
    values, counts = offenders.unique(return_counts=True)
    order = counts.argsort(descending=True, stable=True)[:3].tolist()
    repeated = [f"{int(values[at])} ({int(counts[at]) * times:,} times)" for at in order if counts[at] > 1]
    return [f"the commonest bad {'value is' if len(repeated) == 1 else 'values are'} {', '.join(repeated)}"] * bool(
        repeated
    )


def _layout(is_bad: Tensor) -> tuple[list[str], Pattern]:
    """`is_bad` has no dimension of size 1, and its last runs along a row."""
    if is_bad.dim() < 2 or is_bad.all():
        return [], Pattern.NONE
    rows = is_bad.flatten(0, -2)
    bad_rows, columns = rows.any(1), rows.any(0).nonzero().flatten().tolist()
    count = int(bad_rows.sum())
    in_rows = f"{count:,} of the {len(rows):,} rows"
    if torch.equal(rows.all(1), bad_rows):
        notes, pattern = [f"whole rows are bad: {in_rows}, and nothing in the others"], Pattern.WHOLE_ROWS
    elif len(columns) == 1 and count > 2:
        notes, pattern = [f"they are all in column {columns[0]}, in {in_rows}"], Pattern.ONE_COLUMN
    elif (rows[:, 1:] >= rows[:, :-1]).all():
        notes, pattern = [f"they lie only at row ends, in {in_rows}"], Pattern.ROW_ENDS
    elif (rows[:, 1:] <= rows[:, :-1]).all():
        notes, pattern = [f"they lie only at row starts, in {in_rows}"], Pattern.ROW_STARTS
    else:
        notes, pattern = [], Pattern.NONE
    if int(rows.sum()) == 1:  # the position has said it all
        return [], Pattern.NONE
    if min(is_bad.shape[-2:]) >= _SMALLEST_IMAGE and (is_bad.dim() > 2 or not notes):
        lines = is_bad.any(-1).reshape(-1, is_bad.shape[-2]).any(0).nonzero().flatten().tolist()
        notes.append(
            f"they lie within rows {lines[0]} to {lines[-1]} and columns {columns[0]} to {columns[-1]} "
            f"of {is_bad.shape[-2]} x {is_bad.shape[-1]}"
        )
    return notes, pattern
