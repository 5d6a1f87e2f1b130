"""Optimizer steps and gradient scalers."""

from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

# The one that runs the hooks around each `step`. functools.wraps leaves its code alone.
_STEP_WRAPPER: CodeType = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def running_steps(frame: FrameType | None) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The arguments of each optimizer step on this stack, as its hooks left them."""
    while frame is not None:
        if frame.f_code is _STEP_WRAPPER:
            yield frame.f_locals["args"], frame.f_locals["kwargs"]
        frame = frame.f_back


def restart_scaler_step(scaler: Any) -> None:
    """Makes a GradScaler forget what it has unscaled. Both `update()` and a new step may follow."""
    if not scaler.is_enabled():
        return
    for state in scaler._per_optimizer_states.values():
        state["stage"] = torch.amp.grad_scaler.OptState.READY
    # update() wants at least one verdict on overflow; a step that never ran has none.
    verdict = torch.zeros((), dtype=torch.float32, device="cpu")  # which it moves to the scale's device
    scaler._per_optimizer_states[None]["found_inf_per_device"] = {verdict.device: verdict}
