"""What a checked module does in the exporters that cannot hold a check: ONNX and TorchScript."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch.compiler import is_exporting
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.jit.frontend import NotSupportedError

from safeops._torch_internals import constant_when_traced


@constant_when_traced  # Dynamo's own answer is always False
def in_onnx_export() -> bool:
    """Torch's own test costs as much as a small lookup, so it comes only once some tracer is running."""
    return (is_exporting() or is_tracing()) and torch.onnx.is_in_onnx_export()


class NotScriptableError(NotSupportedError):
    """TorchScript's error for code that it cannot compile, but with no line of source to point at."""

    def __init__(self, message: str) -> None:
        self.msg = message

    def __str__(self) -> str:
        return str(self.msg)


def refuse_to_script(module: torch.nn.Module) -> NoReturn:
    raise NotScriptableError(
        f"torch.jit.script cannot compile this {type(module).__name__}, because safeops checks it. "
        "Call safeops.revert(model, all_modules=True) first, which gives the model torch's own modules"
    )
