"""Sparse gradients. Stock's sparse kernels trust their indices, so none that is bad may get in."""

from __future__ import annotations

import torch
from torch import Tensor

from safeops._faults.settings import Check
from safeops._ops import kernels
from safeops._ops.indexing import BY_ELEMENT, Indexing, is_outside
from safeops._torch_internals import are_plain


def sparse_gradient(grad: Tensor, index: Tensor, shape: torch.Size, indexing: Indexing, check: Check) -> Tensor:
    """The gradient of a gather, or of a lookup of rows. A bad index gives a zero entry at index 0."""
    by_element = indexing.batch_dims == BY_ELEMENT
    if not by_element and (indexing.dim, indexing.span, len(shape)) != (0, 1, 2):
        raise RuntimeError(f"{check.op}(): a sparse gradient needs a lookup of the rows of one matrix")
    if grad.shape != tuple(indexing.dense_shape(shape, index.shape)):
        raise RuntimeError(f"{check.op}(): the index has changed its shape since forward, to {list(index.shape)}")
    if check.value_name and are_plain(grad, index):
        kernels.scatter_into(grad.new_empty(()).expand(shape), grad.detach(), index, "scan", indexing, check)

    ids = index.reshape(-1).long()
    values = grad.reshape(-1) if by_element else grad.reshape(ids.numel(), shape[1])
    if shape[indexing.dim] == 0:  # there is no index 0 either
        ids, values = ids[:0], values[:0]
    elif indexing.skipped >= 0:
        is_kept = ids != indexing.skipped
        ids, values = ids[is_kept], values[is_kept]
    is_bad = is_outside(ids, shape[indexing.dim])
    ids = ids.masked_fill(is_bad, 0)
    values = values.masked_fill(is_bad if by_element else is_bad[:, None], 0)

    coordinates = [ids]
    if by_element:
        axes = [torch.arange(size, device=index.device) for size in index.shape]
        coordinates = [axis.reshape(-1)[: ids.numel()] for axis in torch.meshgrid(axes, indexing="ij")]
        coordinates[indexing.dim] = ids
    return torch.sparse_coo_tensor(torch.stack(coordinates), values, shape, check_invariants=False)
