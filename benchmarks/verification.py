"""Results are checked before they are timed."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

_PIECE = 1 << 18  # small enough that the temporaries stay in the cache


class Reference:
    """Accepts what is within rounding of stock's result, or about as close as stock's to one in a wider dtype."""

    def __init__(self, stock: Tensor, compute_wider: Callable[[], Tensor]) -> None:
        self._stock = stock
        self._wider = functools.cache(compute_wider)

    def accepts(self, result: Tensor) -> bool:
        stock = self._stock
        if (result.shape, result.dtype) != (stock.shape, stock.dtype):
            return False
        if not stock.is_floating_point():
            return torch.equal(result, stock)
        distance = _distance(result, stock)
        if distance == 0 or distance <= self._rounding:
            return True
        return _distance(result, self._wider()) <= 4 * self._stock_error + self._rounding

    @functools.cached_property
    def _rounding(self) -> float:
        lowest, highest = self._stock.aminmax()
        return torch.finfo(self._stock.dtype).eps * max(-lowest.item(), highest.item())

    @functools.cached_property
    def _stock_error(self) -> float:
        return _distance(self._stock, self._wider())


def wider(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float32 else torch.float32


def _distance(left: Tensor, right: Tensor) -> float:
    """The largest difference, or NaN."""
    piece = _PIECE if left.is_cpu else _PIECE << 8
    pairs = zip(left.reshape(-1).split(piece), right.reshape(-1).split(piece), strict=True)
    return torch.stack([(ours - theirs).abs_().max() for ours, theirs in pairs]).max().item()
