"""Applies a scatter out of place, in place or to `out=`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from safeops import _torch_internals
from safeops._faults.errors import NonFiniteError
from safeops._faults.settings import Check
from safeops._ops import destination, kernels, linear, reductions
from safeops._ops.indexing import BY_ELEMENT, Indexing
from safeops._ops.primitive import need_grad, plain_apply, plain_forward

_NONLINEAR = ("product", "max", "min")


class Update(NamedTuple):
    """The arguments of linear.scatter after its first. `action` may also be one of reductions.combine's."""

    index: Tensor  # type: ignore[assignment]
    source: Tensor
    action: str
    alpha: complex
    indexing: Indexing
    check: Check

    def fitted(self) -> Update:
        """Cuts a source that is larger than its index down to it, once overlaps have been ruled out."""
        if self.indexing.batch_dims != BY_ELEMENT or self.source.shape == self.index.shape:
            return self
        return Update(self.index, self.source[tuple([slice(size) for size in self.index.shape])], *self[2:])


def apply(input: Tensor, update: Update, out: Tensor | None) -> Tensor:
    if out is None:
        return _functional(input, update) if input.dim() else _functional(input.unsqueeze(0), update).view(()).clone()
    may_overlap = destination.prepare_out(update.check.op, out, input.shape, input, update.index, update.source)
    if out is input:
        return apply_in_place(out, update)
    if may_overlap or not input.dim() or not destination.is_writable_by_kernel(out, input, update.index, update.source):
        return out.copy_(apply(input, update, None))
    return _mutate(out.copy_(input), *update.fitted(), is_users=False)


def _functional(table: Tensor, update: Update) -> Tensor:
    index, source, action, alpha, indexing, check = update.fitted()
    if action in _NONLINEAR:
        return reductions.combine(table, index, source, action, True, indexing, check)
    return linear.scatter(table, index, source, action, alpha, indexing, check)


def apply_in_place(input: Tensor, update: Update) -> Tensor:
    index, source = update.index, update.source
    if destination.refuse_overlap(update.check.op, input, index, source):
        index, source = destination.apart_from(input, index), destination.apart_from(input, source)
        update = update._replace(index=index, source=source)
    is_linear, can_flatten = update.action not in _NONLINEAR, update.indexing.span == 1 or input.is_contiguous()
    if input.dim() and can_flatten and destination.is_writable_by_kernel(input, index, source):
        if not need_grad((input, source)):
            return _mutate(input, *update.fitted())
        # Autograd may refuse to rewrite a leaf or a view, and would say so only after the write.
        if is_linear and not (input.requires_grad and input.is_leaf) and not _torch_internals.is_view(input):
            return _mutate_with_grad(update[2:], input, index, update.fitted().source)
    # A nonlinear reduction saves its input for backward, so that must not be what is overwritten.
    return input.copy_(apply(input if is_linear else input.clone(), update, None))


def _mutate(
    table: Tensor,
    index: Tensor,
    source: Tensor,
    action: str,
    alpha: complex,
    indexing: Indexing,
    check: Check,
    is_users: bool = True,
) -> Tensor:
    try:
        kernels.scatter_into(table, source, index, action, indexing, check, alpha=alpha, is_users=is_users)
    except NonFiniteError as error:
        if error.argument == "output":  # the one fault that comes after the write
            torch.autograd.graph.increment_version(table)
        raise
    torch.autograd.graph.increment_version(table)
    return table


_mutate_with_grad = plain_apply(linear.scatter, "scatter_in_place", plain_forward(linear.scatter, _mutate))
