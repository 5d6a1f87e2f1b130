"""The reductions behind safeops.torch_scatter, over an index that is broadcast as in that package."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from safeops._faults.settings import Check
from safeops._ops import arguments, destination, linear, reductions, scan
from safeops._ops.indexing import ADDED, Indexing, broadcast, is_outside
from safeops._ops.update import Update, apply, apply_in_place
from safeops._torch_internals import are_plain


class Groups(NamedTuple):
    index: Tensor  # type: ignore[assignment]  # expanded to the shape of `src`
    compact_index: Tensor  # the same, before it was expanded
    shape: list[int]  # of a result
    indexing: Indexing
    check: Check

    @staticmethod
    def of(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, check: Check) -> Groups:
        op = check.op
        arguments.require_tensors(op, ("src", "index", "out"), src, index, src if out is None else out)
        if not src.dim():
            raise IndexError(f"{op}(): src must have at least one dimension")
        dim = arguments.wrap_dim(op, dim, src.dim())
        if index.dtype not in arguments.INDEX_DTYPES:
            raise arguments.index_dtype_error(op, "index", index)

        # A vector lies along `dim`. Any other index gains dimensions at its end.
        before = dim if index.dim() == 1 else 0
        after = max(src.dim() - before - index.dim(), 0)
        compact = index[(None,) * before + (...,) + (None,) * after]
        if compact.dim() != src.dim() or any(
            size not in (1, src.shape[axis]) for axis, size in enumerate(compact.shape)
        ):
            raise RuntimeError(
                f"{op}(): index {list(index.shape)} does not broadcast to src {list(src.shape)} along {dim}"
            )
        expanded, axes = broadcast(compact, src.shape)
        axes = ADDED * before + axes[before : src.dim() - after] + ADDED * after

        shape = list(src.shape)
        if out is not None and out.dim() == src.dim():
            shape[dim] = out.shape[dim]
        elif dim_size is not None:
            shape[dim] = dim_size
        elif out is None:
            shape[dim] = arguments.size_from(index)
        if out is not None and (list(out.shape) != shape or out.dtype != src.dtype):
            raise RuntimeError(
                f"{op}(): out must match src in dtype, and in shape apart from dimension {dim}, but they are "
                f"{out.dtype} {list(out.shape)} and {src.dtype} {list(src.shape)}"
            )
        return Groups(expanded, compact, shape, Indexing(dim, index_axes=axes), check)

    def silent(self) -> Groups:
        """For the passes after the one that checks the arguments."""
        return self._replace(check=self.check.silent())

    def sum(self, src: Tensor, out: Tensor | None = None, action: str = "sum") -> Tensor:
        if out is None:
            return linear.accumulate(src, self.index, self.shape, action, self.indexing, self.check)
        return apply_in_place(out, self._update(src, action))

    def product(self, src: Tensor, out: Tensor | None) -> Tensor:
        update = self._update(src, "product")
        return apply(src.new_ones(self.shape), update, None) if out is None else apply_in_place(out, update)

    def counts(self) -> Tensor:
        return reductions.term_counts(self.index, self.shape, self.indexing, self.check)

    def mean(self, src: Tensor, out: Tensor | None) -> Tensor:
        means = reductions.mean_of(self.sum(src, out, reductions.sum_for_mean(src.dtype)), self.counts())
        return means if out is None else out.copy_(means)

    def limit(self, src: Tensor, action: str, start: Tensor | None = None) -> Tensor:
        """The largest or smallest of each group and of `start`, with no gradient."""
        if start is None:
            start = src.new_full((), reductions.identity(action, src.dtype)).expand(self.shape)
        return apply(start.detach(), self._update(src.detach(), action), None)

    def extreme(self, src: Tensor, action: str, out: Tensor | None, wants_places: bool = True) -> tuple[Tensor, Tensor]:
        """Each group's extreme, and where along `dim` it first is. The gradient goes there alone."""
        limits = self.limit(src, action, out)
        # A group that never gets past where it started keeps `out`, or else 0, and has no place.
        is_unmoved = limits == (reductions.identity(action, src.dtype) if out is None else out)
        result, places = limits, limits
        if wants_places or src.requires_grad or not are_plain(src):
            places = reductions.first_winners(src.detach(), self.index, limits, self.indexing, self.check)
            places = places.masked_fill(is_unmoved, src.shape[self.indexing.dim])
            chosen = linear.gather(src, places, False, Indexing(self.indexing.dim), self.check.silent())
            result = torch.where(limits != limits, limits, chosen)  # nothing equals a NaN
        if out is None:
            return result.masked_fill(is_unmoved, 0), places
        return destination.overwrite(self.check.op, out, torch.where(is_unmoved, out, result), src), places

    def spread(self, table: Tensor, if_bad: float = 0) -> Tensor:
        """Each element's value for its group."""
        values = linear.gather(table, self.index, False, self.indexing, self.check)
        return values.masked_fill(self.is_bad(), if_bad) if if_bad else values

    def is_bad(self) -> Tensor:
        return is_outside(self.compact_index, self.shape[self.indexing.dim])

    def with_checked_gradient(self, tensor: Tensor) -> Tensor:
        return scan.with_checked_gradient(tensor, self.check)

    def checked_output(self, result: Tensor, given: Tensor) -> Tensor:
        """Reports a result that is not finite where what it came from was."""
        if self.check.finite != "off":
            scan.scan_values(result.detach().masked_fill(~given.isfinite(), 0), self.check.named(None, "output"))
        return result

    def _update(self, src: Tensor, action: str) -> Update:
        return Update(self.index, src, action, 1, self.indexing, self.check)
