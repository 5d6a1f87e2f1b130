"""The `scatter*` functions of the torch-scatter package, checked: `from safeops.torch_scatter import scatter`.

Signatures, broadcasting and the values of empty groups are that package's. With neither `out` nor
`dim_size`, the result's size depends on the index, so the call waits for the device.
"""

from __future__ import annotations

import torch
from torch import Tensor

from safeops._faults.settings import Checks, Finite, OnFault
from safeops._faults.tracebacks import short_traceback
from safeops._ops.groups import Groups
from safeops._ops.reductions import at_least_float32

__all__ = [
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
]

_CHECKS = {name: Checks(name, "index", "src") for name in __all__}


@short_traceback
def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Reduces `src` by group: "sum" or "add", "mul", "mean", "min" or "max"."""
    if reduce not in ("sum", "add", "mul", "mean", "min", "max"):
        raise ValueError(f"scatter(): reduce must be sum, add, mul, mean, min or max, but is {reduce!r}")
    groups = Groups.of(src, index, dim, out, dim_size, _CHECKS["scatter"].under(on_fault, finite))
    if reduce in ("min", "max"):
        return groups.extreme(src, reduce, out, wants_places=False)[0]
    if reduce == "mul":
        return groups.product(src, out)
    return groups.mean(src, out) if reduce == "mean" else groups.sum(src, out)


@short_traceback
def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The sum of each group."""
    return Groups.of(src, index, dim, out, dim_size, _CHECKS["scatter_sum"].under(on_fault, finite)).sum(src, out)


@short_traceback
def scatter_add(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The same as `scatter_sum`."""
    return Groups.of(src, index, dim, out, dim_size, _CHECKS["scatter_add"].under(on_fault, finite)).sum(src, out)


@short_traceback
def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The product of each group. An empty group gives 1."""
    return Groups.of(src, index, dim, out, dim_size, _CHECKS["scatter_mul"].under(on_fault, finite)).product(src, out)


@short_traceback
def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The mean of each group, rounded down for integers. An empty group gives 0."""
    return Groups.of(src, index, dim, out, dim_size, _CHECKS["scatter_mean"].under(on_fault, finite)).mean(src, out)


@short_traceback
def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> tuple[Tensor, Tensor]:
    """The least of each group and its place. An empty group gives 0, and `src.size(dim)`."""
    return Groups.of(src, index, dim, out, dim_size, _CHECKS["scatter_min"].under(on_fault, finite)).extreme(
        src, "min", out
    )


@short_traceback
def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> tuple[Tensor, Tensor]:
    """The greatest of each group and its place. An empty group gives 0, and `src.size(dim)`."""
    return Groups.of(src, index, dim, out, dim_size, _CHECKS["scatter_max"].under(on_fault, finite)).extreme(
        src, "max", out
    )


@short_traceback
def scatter_softmax(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The softmax of each group."""
    groups = Groups.of(src, index, dim, None, dim_size, _CHECKS["scatter_softmax"].under(on_fault, finite))
    exponentials = _centred(src, groups)[0].exp()
    groups = groups.silent()
    return (exponentials / groups.spread(groups.sum(exponentials), if_bad=torch.inf)).to(src.dtype)


@short_traceback
def scatter_log_softmax(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    eps: float = 1e-12,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The logarithm of the softmax of each group."""
    groups = Groups.of(src, index, dim, None, dim_size, _CHECKS["scatter_log_softmax"].under(on_fault, finite))
    centred = _centred(src, groups)[0]
    groups = groups.silent()
    result = centred - (groups.spread(groups.sum(centred.exp()), if_bad=1) + eps).log()
    return groups.checked_output(result.to(src.dtype), given=centred)


@short_traceback
def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The logarithm of the sum of each group's exponentials, and of `out`'s. An empty group gives 0."""
    groups = Groups.of(src, index, dim, out, dim_size, _CHECKS["scatter_logsumexp"].under(on_fault, finite))
    centred, largest = _centred(src, groups)
    is_empty = largest == -torch.inf
    sums = groups.silent().sum(centred.masked_fill(src == -torch.inf, -torch.inf).exp())
    if out is not None:
        sums = sums + (out - largest.masked_fill(is_empty, 0)).masked_fill(is_empty, 0).exp()
    result = ((sums.masked_fill(is_empty, 1) + eps).log() + largest).masked_fill(is_empty, 0)
    result = groups.checked_output(result.to(src.dtype), given=largest if out is None else largest + out)
    return result if out is None else out.copy_(result)


@short_traceback
def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The standard deviation of each group. `out` is added to the sums of squares, and is left holding them."""
    groups = Groups.of(src, index, dim, out, dim_size, _CHECKS["scatter_std"].under(on_fault, finite))
    wide, counts = at_least_float32(src), groups.counts().clamp(min=1)
    dtype, counts = src.dtype if src.is_floating_point() else wide.dtype, counts.to(wide.dtype)
    means = groups.sum(wide) / counts
    groups = groups.silent()
    squares = groups.sum((wide - groups.spread(means)).masked_fill(groups.is_bad(), 0).square())
    if out is not None:
        squares = squares + out
        out.copy_(squares)
    degrees = (counts - 1).clamp(min=1) if unbiased else counts
    is_flat = squares == 0  # where the root's gradient would be NaN
    deviations = (squares.masked_fill(is_flat, 1) / (degrees + 1e-6)).sqrt().masked_fill(is_flat, 0)
    return groups.checked_output(deviations.to(dtype), given=means)


def _centred(src: Tensor, groups: Groups) -> tuple[Tensor, Tensor]:
    """`src` less the largest of its group, in float32 or wider, and those. This pass checks the arguments."""
    if not src.is_floating_point():
        raise ValueError(f"{groups.check.op}(): needs floating point data, but got {src.dtype}")
    largest = groups.limit(src, "max")
    centred = at_least_float32(groups.with_checked_gradient(src)) - groups.silent().spread(largest)
    return centred.masked_fill(groups.is_bad(), 0), largest
