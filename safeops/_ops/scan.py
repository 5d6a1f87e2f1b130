"""The checks alone: check_finite and check_range, and the scans that go in front of stock ops."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeops._faults.settings import Check, Checks, Finite, OnFault
from safeops._faults.tracebacks import short_traceback
from safeops._ops import arguments, kernels
from safeops._ops.indexing import Indexing
from safeops._ops.primitive import Grads, Primitive, batch_first

# mypy: disable-error-code="override"

_CHECK_FINITE = Checks("check_finite", None, "input")
_CHECK_RANGE = Checks("check_range", "input", None)
_WHOLE = Indexing(dim=0)
_NARROW_INTEGERS = {
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16), torch.int32),
    torch.uint32: torch.int64,
}
_INT64_MAX = 2**63 - 1


@short_traceback
def check_finite(
    t: Tensor, name: str = "input", *, on_fault: OnFault | None = None, finite: Finite | None = None
) -> Tensor:
    """Returns `t`. A NaN or an infinity in it is a fault, whose `argument` is `name`."""
    check = _CHECK_FINITE.under(on_fault, finite)
    values, name = t, name or "input"
    if isinstance(t, Tensor) and t.layout is torch.sparse_coo:
        values, name = t.coalesce().values(), f"{name}.coalesce().values()"
    elif isinstance(t, Tensor) and t.layout is not torch.strided:
        values, name = t.values(), f"{name}.values()"
    arguments.require_tensors("check_finite", ("t",), values)
    scan_values(values, check.named(None, name))
    return t


@short_traceback
def check_range(
    t: Tensor,
    low: int,
    high: int,
    name: str = "input",
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Returns `t`, a tensor of integers. One outside `range(low, high)` is a fault, whose `argument` is `name`."""
    check = _CHECK_RANGE.under(on_fault, finite)
    arguments.require_tensors("check_range", ("t",), t)
    if t.dtype not in arguments.INDEX_DTYPES and t.dtype not in _NARROW_INTEGERS:
        raise TypeError(f"check_range(): expected integers that fit int64, but got {t.dtype}")
    low, high = (bound if isinstance(bound, (int, torch.SymInt)) else operator.index(bound) for bound in (low, high))
    if not (-_INT64_MAX - 1 <= low <= high <= _INT64_MAX and high - low <= _INT64_MAX):
        raise ValueError(f"check_range(): expected low <= high, less than 2**63 apart, but got {low} and {high}")
    _scan_range(
        t.to(_NARROW_INTEGERS.get(t.dtype, t.dtype)), low, high - low, _WHOLE, check.named(name or "input", None)
    )
    return t


def scan_values(values: Tensor, check: Check) -> None:
    if check.value_name and check.finite != "off":
        _scan_values(values.detach(), _WHOLE, check)


def sanitized(index: Tensor, size: int, indexing: Indexing, check: Check, ignores: bool = False) -> Tensor:
    """An int64 copy that is harmless: each bad index is reported, and becomes `indexing.skipped`."""
    return _sanitize(index, size, ignores, indexing, check)


def with_checked_gradient(result: Tensor, check: Check) -> Tensor:
    """For a result that stock computed: under `finite="all"`, the gradient that reaches it is checked."""
    return _check_gradient(result, _WHOLE, check) if check.finite == "all" and result.requires_grad else result


class _Scan(Primitive):
    """Its result is empty: the check is the point."""

    def fake(self, tensor: Tensor, *_: object) -> Tensor:
        return tensor.new_empty(0, dtype=torch.bool)

    def vmap(self, size: int, dims: Sequence[int | None], tensor: Tensor, *rest: Any) -> tuple[Tensor, int | None]:
        return self(batch_first(tensor, dims[0], size), *rest), None


class _ScanValues(_Scan):
    name = "scan_finite"
    schema = "Tensor values"

    def compute(self, values: Tensor, indexing: Indexing, check: Check) -> Tensor:
        kernels.scan_values(values, check)
        return self.fake(values)


class _ScanRange(_Scan):
    name = "scan_range"
    schema = "Tensor index, SymInt low, SymInt size"

    def compute(self, index: Tensor, low: int, size: int, indexing: Indexing, check: Check) -> Tensor:
        kernels.scan_indices(index, None, low, size, False, indexing, check)
        return self.fake(index)


class _Sanitize(Primitive):
    name = "sanitize"
    schema = "Tensor index, SymInt size, bool ignores"

    def compute(self, index: Tensor, size: int, ignores: bool, indexing: Indexing, check: Check) -> Tensor:
        copy = self.fake(index)
        kernels.scan_indices(index, copy, 0, size, ignores, indexing, check)
        return copy

    def fake(self, index: Tensor, *_: object) -> Tensor:
        return index.new_empty(index.shape, dtype=torch.int64)


class _CheckGradient(Primitive):
    name = "check_gradient"
    schema = "Tensor result"

    def compute(self, result: Tensor, *_: object) -> Tensor:
        return result.clone()

    fake = compute

    def backward(
        self, needed: Sequence[bool], grad: Tensor, shape: torch.Size, indexing: Indexing, check: Check
    ) -> Grads:
        scan_values(grad, check)
        return (grad,)

    def jvp(self, tangents: Sequence[Tensor], *_: object) -> Tensor:
        return tangents[0].clone()


_scan_values, _scan_range, _sanitize, _check_gradient = _ScanValues(), _ScanRange(), _Sanitize(), _CheckGradient()
