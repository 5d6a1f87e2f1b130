"""embedding and embedding_bag, and the ops that their options and their gradients call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from safeops._guard import functional_frames
from safeops._guard.rule import Call, IndexArg, Rule, no_uses, table_of
from safeops._native import library
from safeops._ops.aten import aten_embedding


def _rows(weight: Tensor, ids: Tensor, *_: object, **__: object) -> Iterable[IndexArg]:
    return [IndexArg("input", ids, weight, 0)] if weight.dim() == 2 else []


def _embedding(call: Call, *args: Any) -> Tensor:
    return aten_embedding(*args, finite=call.finite)


def _scan_before_renorm(call: Call, weight: Tensor, ids: Tensor, *_: object) -> None:
    lookup = functional_frames.lookup_under_way()
    ids = functional_frames.ids_as_passed(ids)
    IndexArg("input", ids, weight, 0, wraps=lookup is None).scan(call._replace(op=lookup or call.op))


def _renorm(call: Call, weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> Tensor:
    is_reported_later = functional_frames.lookup_under_way() is not None  # by the lookup that follows
    library.renorm_rows(weight, ids, max_norm, norm_type, call.check(None if is_reported_later else "input"))
    return weight


def _gradient_rows(grad: Tensor, ids: Tensor, rows: int, *_: object, **__: object) -> Iterable[IndexArg]:
    return [IndexArg("input", ids, table_of(rows), 0)]


def _gradient(sparse: bool) -> Rule:
    def stand_in(call: Call, grad: Tensor, ids: Tensor, rows: int, padding_idx: int, by_frequency: bool) -> Tensor:
        for use in _gradient_rows(grad, ids, rows):
            use.scan(call)
        gradient: Tensor = library.embedding_gradient(
            grad, ids, rows, padding_idx, by_frequency, sparse, call.check(None, "grad")
        )
        return gradient

    name = "embedding_sparse_backward" if sparse else "embedding_dense_backward"
    return Rule("embedding", (name,), _gradient_rows, stand_in)


def _bag(
    call: Call,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    scales: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """The three results after the first serve only stock's backward, which will not run."""
    options = (by_frequency, mode, sparse, scales, include_last_offset, padding_idx)
    shape = functional_frames.ids_as_passed(ids).shape
    result = library.reduce_bags(weight, ids, offsets, *options, shape, call.check("input", "weight"))
    return result, ids.new_empty(0), ids.new_empty(0), ids.new_empty(0)


def _inspect_inner_bag(call: Call, weight: Tensor, ids: Tensor, offsets: Tensor, *rest: Any, **_: Tensor) -> None:
    *options, padding_idx = _with_defaults(rest)
    _bag(call, weight.detach(), ids, offsets, *options, None if padding_idx < 0 else padding_idx)  # type: ignore[call-arg]


def _with_defaults(options: tuple[Any, ...]) -> tuple[Any, ...]:
    return options + (False, 0, False, None, False, -1)[len(options) :]


def _inner_bag(call: Call, weight: Tensor, ids: Tensor, offsets: Tensor, *rest: Any, **outputs: Tensor) -> Any:
    """Stock autograd is above this call, and needs all four results from stock's own kernel."""
    _inspect_inner_bag(call, weight, ids, offsets, *rest)
    *options, padding_idx = _with_defaults(rest)
    ids, offsets, padding_row = _sanitized_bags(ids, offsets, len(weight), padding_idx)
    return call.stock(_with_row(weight, padding_row), ids, offsets, *options, padding_row, **outputs)


def _bag_backward(call: Call, grad: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> Any:
    bags, sizes, winners, rows, by_frequency, mode, sparse, scales, padding_idx = (*rest, -1)[:9]
    IndexArg("input", ids, table_of(rows), 0).scan(call)
    ids, offsets, padding_row = _sanitized_bags(ids, offsets, rows, padding_idx)
    options = (by_frequency, mode, sparse, scales, padding_row)
    gradient = call.stock(grad, ids, offsets, bags, sizes, winners, max(rows, padding_row + 1), *options)
    return gradient.narrow_copy(0, 0, rows) if sparse else gradient[:rows]


def _scales_backward(
    call: Call, grad: Tensor, weight: Tensor, ids: Tensor, offsets: Tensor, *rest: Any, **out: Tensor
) -> Any:
    bags, mode, padding_idx = (*rest, -1)[:3]
    ids, offsets, padding_row = _sanitized_bags(ids, offsets, len(weight), padding_idx)
    return call.stock(grad, _with_row(weight, padding_row), ids, offsets, bags, mode, padding_row, **out)


def _sanitized_bags(ids: Tensor, offsets: Tensor, rows: int, padding_idx: int) -> tuple[Tensor, Tensor, int]:
    """Bad ids become the padding row, which stock leaves out. If there is none, it is one past the table."""
    padding_row = rows if padding_idx < 0 else padding_idx
    offsets = offsets.clamp(0, ids.numel())
    offsets[:1] = 0
    return ids.masked_fill((ids < 0) | (ids >= rows), padding_row), offsets.cummax(0).values, padding_row


def _with_row(weight: Tensor, row: int) -> Tensor:
    return weight if row < len(weight) else torch.cat([weight, weight.new_zeros(1, weight.shape[1])])


def _bag_gradient_rows(grad: Tensor, ids: Tensor, *rest: Any) -> Iterable[IndexArg]:
    return _gradient_rows(grad, ids, rest[4])


def _scale_gradient_rows(grad: Tensor, weight: Tensor, ids: Tensor, *_: object, **__: object) -> Iterable[IndexArg]:
    return _rows(weight, ids)


RULES = (
    Rule("embedding", ("embedding",), _rows, _embedding, inspect=_embedding, is_lookup=True),
    Rule("embedding_renorm", ("embedding_renorm_",), no_uses, _renorm, inspect=_scan_before_renorm),
    _gradient(sparse=False),
    _gradient(sparse=True),
    Rule("embedding_bag", ("embedding_bag",), _rows, _bag, inspect=_bag, is_lookup=True),
    Rule(
        "embedding_bag",
        ("_embedding_bag", "_embedding_bag_forward_only"),
        _rows,
        _inner_bag,
        inspect=_inspect_inner_bag,
        is_lookup=True,
    ),
    Rule("embedding_bag", ("_embedding_bag_backward",), _bag_gradient_rows, _bag_backward),
    Rule(
        "embedding_bag",
        ("_embedding_bag_per_sample_weights_backward",),
        _scale_gradient_rows,
        _scales_backward,
        calls_stock=True,
    ),
)
