"""Explains the faults of the guard's rules on something other than an index: see csrc/torch/guard/checks.h."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

import torch

from safeops._faults.errors import InvalidValueError
from safeops._faults.explain import Shape, as_passed, unravel
from safeops._faults.record import FaultRecord
from safeops._faults.reports import RawFault, explainer


def _invalid(raw: RawFault, name: str, shape: Shape, value: float, complaint: str, things: str) -> FaultRecord:
    total = math.prod(shape)
    note = f"{raw.count:,} of {total:,} {things} {'is' if raw.count == 1 else 'are'} invalid"
    notes = (note,) if total > 1 else ()
    return FaultRecord(InvalidValueError, name, unravel(raw.position, shape), value, raw.count, total, complaint, notes)


@explainer
class BadValues(NamedTuple):
    name: str
    dtype: str
    bits: int  # a float comes as an integer of this many
    shape: Shape
    complaint: str

    def explain(self, raw: RawFault) -> FaultRecord:
        dtype = getattr(torch, self.dtype)
        value: float = bool(raw.index) if dtype is torch.bool else raw.index
        if dtype.is_floating_point:
            integer, real = "qd" if self.bits == 64 else "if"
            (value,) = struct.unpack(real, struct.pack(integer, raw.index))
        return _invalid(raw, self.name, self.shape, value, self.complaint, "values")._replace(dtype=dtype)


@explainer
class BadOffsets(NamedTuple):
    name: str
    shape: Shape
    size: int

    def explain(self, raw: RawFault) -> FaultRecord:
        complaint = "less than the offset before it" if 0 <= raw.index <= self.size else f"outside [0, {self.size}]"
        return _invalid(raw, self.name, self.shape, raw.index, complaint, "offsets")


@explainer
class BadSum(NamedTuple):
    name: str
    shape: Shape
    size_name: str
    size: int

    def explain(self, raw: RawFault) -> FaultRecord:
        record = _invalid(raw, self.name, self.shape, raw.index, f"but {self.size_name} is {self.size}", "sums")
        return record._replace(verb="sums to")


@explainer
class EmptyRows(NamedTuple):
    shape: Shape

    def explain(self, raw: RawFault) -> FaultRecord:
        rows, position = math.prod(self.shape[:-1]), (*unravel(raw.position, self.shape[:-1]), 0)
        note = f"{raw.count:,} of {rows:,} rows {'has' if raw.count == 1 else 'have'} nothing to draw"
        return FaultRecord(
            InvalidValueError, "input", position, 0.0, raw.count, rows, "as is the rest of its row", (note,)
        )


@explainer
class MaskTooLarge(NamedTuple):
    shape: Shape
    axes: str
    available: int

    def explain(self, raw: RawFault) -> FaultRecord:
        position, selected = as_passed(unravel(raw.position, self.shape), self.axes), self.available + raw.count
        note = f"the mask selects {selected:,} elements, and source has {self.available:,}"
        return FaultRecord(
            InvalidValueError, "mask", position, True, raw.count, selected, "but source has run out by then", (note,)
        )
