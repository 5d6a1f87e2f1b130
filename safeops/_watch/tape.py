"""Reads what csrc/torch/watch/values.h holds."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops import _torch_internals
from safeops._native import library
from safeops._watch.locations import WatchedLocation

Value = Any  # a library.Value: what one tensor held at one moment. It is complete after the next wait
Cause = tuple[int, int]
_NUMBERS = (math.nan, math.inf, -math.inf)
SOFTMAXES = ("softmax", "log_softmax", "_softmax", "_log_softmax", "softmin")
ADDING_A_MASK = ("baddbmm", "addmm", "scaled_dot_product_attention")
_TAKING_MASKS = (*SOFTMAXES, *ADDING_A_MASK, "cross_entropy_loss")


class WatchedCall(NamedTuple):
    op: str
    kind: str  # "op", "function", "unwritten" or "collective"
    where: WatchedLocation
    node: str | None  # the autograd node that was running
    input_shape: tuple[int, ...]
    sequence_number: int

    @property
    def name(self) -> str:
        """As the user wrote it."""
        return self.where.function or self.op


class Memory(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    storage: int
    begin: int
    end: int

    def is_in(self, tensor: Tensor) -> bool:
        span = _region_of(_torch_internals.local_part(tensor))
        return span is not None and span[0] == self.storage and span[1] <= self.begin < span[2]


class Birth(NamedTuple):
    call: WatchedCall  # if `is_foreign`, the first to read it
    is_foreign: bool
    is_constant: bool  # it was one of the call's arguments
    value: float
    memory: Memory
    count: int  # type: ignore[assignment]
    position: int
    operands: tuple[float | None, ...]
    infinity: Birth | None  # which this NaN was made from
    forward: WatchedCall | None  # whose backward this is
    is_second_derivative: bool

    @property
    def origin(self) -> Birth:
        """The infinity behind a NaN is its cause, unless somebody put it there on purpose."""
        given = self.infinity
        if given is None or given.is_constant:
            return self
        is_mask = given.value < 0 and self.call.op in _TAKING_MASKS and (given.is_foreign or given.call.op == "log")
        return self if is_mask or (given.is_foreign and not given.memory.shape) else given.origin

    @property
    def cause(self) -> Cause:
        """The same for all that one call made, or that one tensor brought."""
        origin = self.origin
        return origin.call.sequence_number, origin.memory.storage if origin.is_foreign else 0


class Found(NamedTuple):
    """One kind of non-finite number in a tensor."""

    value: float | complex
    count: int  # type: ignore[assignment]
    position: int
    birth: Birth
    rival: Birth | None  # of other NaNs that the tensor may hold


def _region_of(tensor: Tensor) -> tuple[int, int, int] | None:
    """Its storage as the tape knows it, and the bytes there at which its elements begin and end."""
    return library.region_of(tensor) if _torch_internals.is_ordinary(tensor) else None


def look(tensor: Tensor, distrusts_host: bool = False) -> Value | None:
    """None if the tensor is known to be finite, or cannot be read."""
    return library.look(_torch_internals.local_part(tensor), distrusts_host)


def memory_of(value: Value) -> Memory:
    return Memory(*value.tensor())


def memory_of_tensor(tensor: Tensor) -> Memory:
    local = _torch_internals.local_part(tensor)
    return Memory(tuple(local.shape), local.dtype, local.device, *(_region_of(local) or (0, 0, 0)))


def found_in(value: Value, may_be_mask: bool = False) -> list[Found]:
    """In order of position, and without the -inf of what may be a mask."""
    found = [
        Found(complex(*parts) if parts else _NUMBERS[kind], count, position, _birth(birth), rival and _birth(rival))
        for kind, count, position, parts, birth, rival in value.records()
        if not (may_be_mask and _NUMBERS[kind] < 0)
    ]
    return sorted(found, key=lambda each: each.position)


def _call(fields: Any) -> WatchedCall:
    op, kind, location, *rest = fields
    return WatchedCall(op, kind, WatchedLocation.from_json(json.loads(location) if location else None), *rest)


def _birth(fields: Any) -> Birth:
    call, is_foreign, is_constant, kind, memory, count, position, operands, infinity, forward, twice = fields
    return Birth(
        _call(call),
        is_foreign,
        is_constant,
        _NUMBERS[kind],
        Memory(*memory),
        count,
        position,
        operands,
        infinity and _birth(infinity),
        forward and _call(forward),
        twice,
    )
