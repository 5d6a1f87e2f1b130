"""What TorchScript compiles in place of each function, whose keyword-only options it cannot take.

A twin has torch-scatter's signature and calls the same op. TorchScript reads its source, and finds `op` in its closure.
"""

# mypy: disable-error-code=no-any-return

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_Function = Callable[..., Any]


def _scatter_by_name(op: Any) -> _Function:
    def twin(
        src: Tensor,
        index: Tensor,
        dim: int = -1,
        out: Tensor | None = None,
        dim_size: int | None = None,
        reduce: str = "sum",
    ) -> Tensor:
        return op(src, index, dim, dim_size, reduce) if out is None else op(src, index, dim, dim_size, reduce, out=out)

    return twin


def _scatter(op: Any) -> _Function:
    def twin(
        src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
    ) -> Tensor:
        return op(src, index, dim, dim_size) if out is None else op(src, index, dim, dim_size, out=out)

    return twin


def _scatter_with_places(op: Any) -> _Function:
    def twin(
        src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
    ) -> tuple[Tensor, Tensor]:
        return op(src, index, dim, dim_size) if out is None else op(src, index, dim, dim_size, out=out)

    return twin


def _softmax(op: Any) -> _Function:
    def twin(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
        return op(src, index, dim, dim_size)

    return twin


def _log_softmax(op: Any) -> _Function:
    def twin(src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None) -> Tensor:
        return op(src, index, dim, dim_size, eps)

    return twin


def _logsumexp(op: Any) -> _Function:
    def twin(
        src: Tensor,
        index: Tensor,
        dim: int = -1,
        out: Tensor | None = None,
        dim_size: int | None = None,
        eps: float = 1e-12,
    ) -> Tensor:
        return op(src, index, dim, dim_size, eps) if out is None else op(src, index, dim, dim_size, eps, out=out)

    return twin


def _std(op: Any) -> _Function:
    def twin(
        src: Tensor,
        index: Tensor,
        dim: int = -1,
        out: Tensor | None = None,
        dim_size: int | None = None,
        unbiased: bool = True,
    ) -> Tensor:
        return (
            op(src, index, dim, dim_size, unbiased) if out is None else op(src, index, dim, dim_size, unbiased, out=out)
        )

    return twin


def _coo_by_name(op: Any) -> _Function:
    def twin(
        src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
    ) -> Tensor:
        return op(src, index, dim_size, reduce) if out is None else op(src, index, dim_size, reduce, out=out)

    return twin


def _coo(op: Any) -> _Function:
    def twin(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
        return op(src, index, dim_size) if out is None else op(src, index, dim_size, out=out)

    return twin


def _coo_with_places(op: Any) -> _Function:
    def twin(
        src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
    ) -> tuple[Tensor, Tensor]:
        return op(src, index, dim_size) if out is None else op(src, index, dim_size, out=out)

    return twin


def _gather_coo(op: Any) -> _Function:
    def twin(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
        return op(src, index) if out is None else op(src, index, out=out)

    return twin


def _csr_by_name(op: Any) -> _Function:
    def twin(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
        return op(src, indptr, reduce) if out is None else op(src, indptr, reduce, out=out)

    return twin


def _csr(op: Any) -> _Function:
    def twin(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
        return op(src, indptr) if out is None else op(src, indptr, out=out)

    return twin


def _csr_with_places(op: Any) -> _Function:
    def twin(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return op(src, indptr) if out is None else op(src, indptr, out=out)

    return twin


def _gather_csr(op: Any) -> _Function:
    def twin(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
        return op(src, indptr, None) if out is None else op(src, indptr, None, out=out)

    return twin


_MAKERS = {
    "scatter": _scatter_by_name,
    **dict.fromkeys(("scatter_sum", "scatter_add", "scatter_mul", "scatter_mean"), _scatter),
    **dict.fromkeys(("scatter_min", "scatter_max"), _scatter_with_places),
    "scatter_softmax": _softmax,
    "scatter_log_softmax": _log_softmax,
    "scatter_logsumexp": _logsumexp,
    "scatter_std": _std,
    "segment_coo": _coo_by_name,
    **dict.fromkeys(("segment_sum_coo", "segment_add_coo", "segment_mean_coo"), _coo),
    **dict.fromkeys(("segment_min_coo", "segment_max_coo"), _coo_with_places),
    "gather_coo": _gather_coo,
    "segment_csr": _csr_by_name,
    **dict.fromkeys(("segment_sum_csr", "segment_add_csr", "segment_mean_csr"), _csr),
    **dict.fromkeys(("segment_min_csr", "segment_max_csr"), _csr_with_places),
    "gather_csr": _gather_csr,
}


def make_scriptable(function: Any) -> None:
    name = function.__name__
    twin = _MAKERS[name](getattr(torch.ops.safeops, f"grouped_{name}" if name.startswith("scatter") else name))
    twin.__name__ = name
    function.__prepare_scriptable__ = lambda: twin
