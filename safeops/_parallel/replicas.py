"""Runs replicas, and brings a failure back whole, with what that replica was given."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from safeops import _nested
from safeops._faults import location
from safeops._faults.errors import SafeOpsError, add_note
from safeops._parallel.describe import MOST_KEYS, describe

_MOST_PARTS = 8  # of one container, in a note


class Run:
    """One replica's call. It keeps an exception from torch, which would pass on only its type and text."""

    def __init__(self, number: int, module: Module, device: torch.device, origin: location.Location) -> None:
        self.number, self.module, self.device, self._origin = number, module, device, origin
        self._caller, self._context = threading.get_ident(), contextvars.copy_context()  # with the caller's scope
        self.error: Exception | None = None
        self.arguments: dict[str, Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outer = location.replica.number, location.replica.origin  # a lone replica runs on the caller's thread
        location.replica.number = self.number
        if threading.get_ident() != self._caller:
            location.replica.origin = self._origin
        try:
            return self._context.run(self.module, *args, **kwargs)
        except Exception as error:
            self.error, self.arguments = error, _nested.named_arguments(self.module, args, kwargs)
            return None
        finally:
            location.replica.number, location.replica.origin = outer


def apply_on_cpu(runs: Sequence[Run], inputs: Sequence[Any], kwargs: Sequence[dict[str, Any]] | None) -> list[Any]:
    """`torch.nn.parallel.parallel_apply` for the CPU: a thread for each replica, in the caller's modes."""
    outputs: list[Any] = [None] * len(runs)
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def work(number: int) -> None:
        args = inputs[number] if isinstance(inputs[number], (list, tuple)) else (inputs[number],)
        with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad), torch.autocast("cpu", *autocast):
            outputs[number] = runs[number](*args, **(kwargs[number] if kwargs else {}))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(len(runs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return outputs


def first_failure(runs: Sequence[Run], whole: dict[str, Any]) -> Exception | None:
    """The exception of the first replica that failed. `whole` holds the arguments before the split."""
    failures = [(run, run.error) for run in runs if run.error is not None]
    if not failures:
        return None
    for run, error in failures:
        run.error = None  # its traceback holds the run, and a cycle would keep the batch's memory
        if isinstance(error, SafeOpsError):
            error.replica = run.number
    (run, error), *others = failures
    lines = [f"In replica {run.number} of {len(runs)}, on {run.device}, which was given:"]
    before = dict(_outline(whole))
    for path, text in _outline(run.arguments):
        change = "not split" if before.get(path) == text else f"{before.get(path)} before the split"
        lines.append(f"  {path}: {text} ({change})" if path in before else f"  {path}: {text}")
    for other, its_error in others:
        headline = str(its_error).partition("\n")[0]
        lines.append(f"Replica {other.number}, on {other.device}, failed too: {type(its_error).__name__}: {headline}")
    if isinstance(error, SafeOpsError):
        error.others += tuple(other for _, other in others if isinstance(other, SafeOpsError))
    add_note(error, "\n".join(lines))
    return error


def _outline(arguments: dict[str, Any]) -> list[tuple[str, str]]:
    lines = []
    for path, value in arguments.items():
        parts = _nested.parts(value) if isinstance(value, (tuple, list, dict)) else []
        has_tensors = bool(parts) and bool(_nested.tensors_in(value, ""))
        if not (isinstance(value, dict) and 0 < len(parts) <= MOST_KEYS):
            lines.append((path, describe(value)))
        if isinstance(value, dict) or has_tensors:
            shown = parts[: MOST_KEYS if isinstance(value, dict) else _MOST_PARTS]
            lines += _outline({path + step: part for step, part in shown})
    return lines
