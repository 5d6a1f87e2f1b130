"""The three primitives that move and sum. Each one's derivative is made of the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeops._faults.settings import Check
from safeops._ops import kernels
from safeops._ops.indexing import Indexing
from safeops._ops.primitive import Grads, Primitive, batch_first
from safeops._ops.sparse import sparse_gradient

# Each class narrows the `*args` of Primitive's methods to its own.
# mypy: disable-error-code="override"


class Gather(Primitive):
    name = "gather"
    schema = "Tensor table, Tensor index, bool sparse_grad"

    def compute(self, table: Tensor, index: Tensor, *rest: Any) -> Tensor:
        indexing, check = rest[-2:]
        out = kernels.new_output(table, indexing.dense_shape(table.shape, index.shape))
        return kernels.gather_into(out, table, index, indexing, check)

    def fake(self, table: Tensor, index: Tensor, *rest: Any) -> Tensor:
        return table.new_empty(rest[-2].dense_shape(table.shape, index.shape))

    def backward(
        self,
        needed: Sequence[bool],
        grad: Tensor,
        shape: torch.Size,
        index: Tensor,
        sparse_grad: bool,
        indexing: Indexing,
        check: Check,
    ) -> Grads:
        if sparse_grad:
            return sparse_gradient(grad, index, shape, indexing, check), None
        return accumulate(grad, index, shape, "sum", indexing, check), None

    def jvp(self, tangents: Sequence[Tensor], shape: torch.Size, index: Tensor, *rest: object) -> Tensor:
        return self(tangents[0], index, *rest)

    def vmap(
        self, size: int, dims: Sequence[int | None], table: Tensor, index: Tensor, *rest: Any
    ) -> tuple[Tensor, int | None]:
        indexing = rest[-2]
        if dims[0] is None and indexing.batch_dims == 0:
            # More indices into one table. Expanding the table would expand its gradient too.
            return self(table, batch_first(index, dims[1], size), *rest), indexing.dim
        return super().vmap(size, dims, table, index, *rest)


class Accumulate(Primitive):
    """Scatters `source` into zeros. With a sum, it is the transpose of Gather."""

    name = "accumulate"
    schema = "Tensor source, Tensor index, SymInt[] shape, str action"

    def compute(
        self, source: Tensor, index: Tensor, shape: Sequence[int], action: str, indexing: Indexing, check: Check
    ) -> Tensor:
        out = kernels.new_output(source, shape).zero_()
        if action == "ordered_sum" and source.dim() > 1 and source.stride(-1) > 1:
            source = source.contiguous()  # rows are read in sorted order, which no cache survives if they are strided
        return kernels.scatter_into(out, source, index, action, indexing, check)

    def fake(self, source: Tensor, index: Tensor, shape: Sequence[int], *_: object) -> Tensor:
        return source.new_empty(shape)

    def backward(
        self,
        needed: Sequence[bool],
        grad: Tensor,
        source_shape: torch.Size,
        index: Tensor,
        shape: Sequence[int],
        action: str,
        indexing: Indexing,
        check: Check,
    ) -> Grads:
        return gather(grad, index, False, indexing, check), None

    def jvp(self, tangents: Sequence[Tensor], source_shape: torch.Size, *rest: object) -> Tensor:
        return self(tangents[0], *rest)

    def vmap(
        self,
        size: int,
        dims: Sequence[int | None],
        source: Tensor,
        index: Tensor,
        shape: Sequence[int],
        action: str,
        indexing: Indexing,
        check: Check,
    ) -> tuple[Tensor, int]:
        source, index = batch_first(source, dims[0], size), batch_first(index, dims[1], size)
        return self(source, index, (size, *shape), action, indexing.batched(), check), 0


class Scatter(Primitive):
    """A copy of `base`, with `alpha * source` assigned or summed into it."""

    name = "scatter"
    schema = "Tensor base, Tensor index, Tensor source, str action, Scalar alpha"

    def compute(
        self, base: Tensor, index: Tensor, source: Tensor, action: str, alpha: complex, indexing: Indexing, check: Check
    ) -> Tensor:
        out = kernels.new_output(base, base.shape).copy_(base)
        return kernels.scatter_into(out, source, index, action, indexing, check, alpha=alpha)

    def fake(self, base: Tensor, *_: object) -> Tensor:
        return base.new_empty(base.shape)

    def backward(
        self,
        needed: Sequence[bool],
        grad: Tensor,
        shape: torch.Size,
        index: Tensor,
        action: str,
        alpha: complex,
        indexing: Indexing,
        check: Check,
    ) -> Grads:
        grad_base = grad_source = None
        if needed[2]:
            grad_source = gather(grad, index, False, indexing, check)
            if alpha != 1:
                grad_source = grad_source * (alpha.conjugate() if isinstance(alpha, complex) else alpha)
        if needed[0] and action == "assign":
            zeros = grad.new_zeros(()).expand(indexing.dense_shape(shape, index.shape))
            grad_base = self(grad, index, zeros, "assign", 1, indexing, check.silent())
        elif needed[0]:
            grad_base = grad
        return grad_base, None, grad_source

    def jvp(self, tangents: Sequence[Tensor], shape: torch.Size, index: Tensor, *rest: object) -> Tensor:
        return self(tangents[0], index, tangents[2], *rest)


gather, accumulate, scatter = Gather(), Accumulate(), Scatter()
