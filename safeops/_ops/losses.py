"""nll_loss and cross_entropy: stock's kernels, behind a scan of the labels."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from safeops._faults.settings import Check, Checks, Finite, OnFault, interception
from safeops._faults.tracebacks import short_traceback
from safeops._ops import arguments, scan
from safeops._ops.indexing import Indexing

_NLL_LOSS = Checks("nll_loss", "target", None)
_CROSS_ENTROPY = Checks("cross_entropy", "target", None)


@short_traceback
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`torch.nn.functional.nll_loss`, checking each label and the loss. Past a fault, a bad label is ignored."""

    def loss(labels: Tensor) -> Tensor:
        return F.nll_loss(input, labels, weight, size_average, ignore_index, reduce, reduction)

    return checked_loss(loss, input, target, ignore_index, _NLL_LOSS.under(on_fault, finite))


@short_traceback
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, checking each label and the loss. Past a fault, a bad label is ignored."""

    def loss(labels: Tensor) -> Tensor:
        return F.cross_entropy(input, labels, weight, size_average, ignore_index, reduce, reduction, label_smoothing)

    return checked_loss(loss, input, target, ignore_index, _CROSS_ENTROPY.under(on_fault, finite))


def checked_loss(
    compute: Callable[[Tensor], Tensor], input: Tensor, target: Tensor, ignore_index: int, check: Check
) -> Tensor:
    arguments.require_tensors(check.op, ("input", "target"), input, target)
    has_labels, target = are_labels(input, target), harmless_labels(input, target, ignore_index, check)
    if torch.compiler.is_compiling() or interception.is_on:
        loss = compute(target)
    else:
        with interception.of("forward"):  # or a guard would check it all again
            loss = compute(target)

    # The logits are not read again: -inf there is often a mask, and what matters shows in the loss.
    if check.finite != "off" and target.numel():
        shown = loss.detach()
        if has_labels and loss.dim() == 0:
            shown = torch.where((target != ignore_index).any(), shown, 0)  # the mean of no labels is NaN
        scan.scan_values(shown, check.named(None, "output"))
    return scan.with_checked_gradient(loss, check)


def are_labels(input: Tensor, target: Tensor) -> bool:
    """Stock takes anything else as probabilities, or refuses it before it reads a label."""
    shapes = [(), (1,)] if input.dim() == 1 else [(*input.shape[:1], *input.shape[2:])] if input.dim() else []
    return target.dtype in (torch.int64, torch.uint8) and tuple(target.shape) in shapes


def harmless_labels(input: Tensor, target: Tensor, ignore_index: int, check: Check) -> Tensor:
    """Each bad label is reported, and becomes `ignore_index`."""
    if not are_labels(input, target):
        return target
    indexing = Indexing(0 if input.dim() == 1 else 1, skipped=operator.index(ignore_index))
    return scan.sanitized(target.long(), input.shape[indexing.dim], indexing, check, ignores=True)
