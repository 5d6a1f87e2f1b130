"""What the stack says about a watched op. The runtime asks once for each stack."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from safeops import _torch_internals
from safeops._faults import location
from safeops._faults.location import Location

# Their functions are written in Python, and are one op to whoever calls them.
_COMPOSITES = ("torch.nn.functional", "torch.functional", "torch.nn.utils.clip_grad", "torch.distributions.")
_NOWHERE = Location(None, None, None)


class WatchedLocation(NamedTuple):
    location: Location = _NOWHERE
    function: str | None = None  # of torch's, which the op is a part of
    replica: int | None = None
    is_called_back: bool = False  # in backward: by a hook, or by a Function's own code
    is_scaling: bool = False  # by a GradScaler
    is_loading: bool = False  # a state dict

    @classmethod
    def from_json(cls, fields: list[Any] | None) -> WatchedLocation:
        return cls(Location.from_json(fields[0]), *fields[1:]) if fields else cls()


@_torch_internals.hidden_from_dynamo
def locate(_: bytes) -> tuple[str, list[str] | None, bool]:
    """Answers as `locate` in safeops/_faults/host.py does."""
    frames = list(_frames(sys._getframe(1)))
    inside = frames[: next((at for at, frame in enumerate(frames) if not location.is_internal(frame)), len(frames))]
    functions = [frame.f_code.co_name for frame in inside if _is_composite(frame)]
    functions += ["div"] * (not functions and any(frame.f_code.co_name == "__rdiv__" for frame in inside))  # `1 / x`
    where = WatchedLocation(
        location.current_location(),
        functions[-1].removesuffix("_") if functions else None,
        location.replica.number,
        len(inside) < len(frames) and not any(frame.f_code is _torch_internals.ENGINE_CALL for frame in inside),
        any(frame.f_globals is vars(torch.amp.grad_scaler) for frame in inside),
        any(frame.f_code is torch.nn.Module.load_state_dict.__code__ for frame in frames),
    )
    return json.dumps(where), location.module_attributes(), location.replica.origin is None


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_composite(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    is_public = name[0].isalpha() and name != "forward"
    return is_public and str(frame.f_globals.get("__name__")).startswith(_COMPOSITES)
