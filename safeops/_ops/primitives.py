"""The fake and vmap rules of the primitives: see Note [Primitives] in csrc/torch/primitive.h.

A rule takes the op's arguments, of which the tensors come first and the spec last.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.fx
from torch import Tensor

from safeops._faults.indexing import Indexing

_Dims = Sequence[int | None]
_Batched = tuple[Tensor, int | None]  # a result and its batch dimension

_library = torch.library.Library("safeops", "FRAGMENT")


def _indexing_in(spec: str) -> Indexing:
    return Indexing(**json.loads(spec)[0])


def _gathered(table: Tensor, index: Tensor, *rest: Any) -> Tensor:
    return table.new_empty(_indexing_in(rest[-1]).dense_shape(table.shape, index.shape))


def _accumulated(source: Tensor, index: Tensor, shape: Sequence[int], *_: object) -> Tensor:
    return source.new_empty(shape)


def _like_the_base(base: Tensor, *_: object) -> Tensor:
    return base.new_empty(base.shape)


def _bags(table: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    include_last_offset = rest[3]
    return table.new_empty(offsets.numel() - int(include_last_offset), table.shape[1])


def _like_the_groups(src: Tensor, index: Tensor, size: int, *rest: Any) -> Tensor:
    shape = list(src.shape)
    shape[_indexing_in(rest[-1]).dim] = size
    return src.new_empty(shape, dtype=torch.promote_types(src.dtype, torch.float32))


def _segment_numbers(indptr: Tensor, length: int, *_: object) -> Tensor:
    return indptr.new_empty((*indptr.shape[:-1], length), dtype=torch.int64)


def _segment_sums(src: Tensor, indptr: Tensor, *_: object) -> Tensor:
    return src.new_empty((torch.sym_max(indptr.numel() - 1, 0), *src.shape[1:]))


def _repeated_rows(src: Tensor, indptr: Tensor, length: int, *_: object) -> Tensor:
    return src.new_empty((length, *src.shape[1:]))


def _no_result(tensor: Tensor, *_: object) -> Tensor:
    return tensor.new_empty(0, dtype=torch.bool)


def _sanitized(index: Tensor, *_: object) -> Tensor:
    return index.new_empty(index.shape, dtype=torch.int64)


def _cloned(tensor: Tensor, *_: object) -> Tensor:
    return tensor.clone()


def _batch_first(size: int, dims: _Dims, args: Sequence[Any]) -> list[Any]:
    """Every tensor with its batch dimension in front, expanded if it has none."""
    return [
        (arg.expand(size, *arg.shape) if dim is None else arg.movedim(dim, 0)) if isinstance(arg, Tensor) else arg
        for arg, dim in zip(args, dims, strict=True)
    ]


def _vmap_all(op: Any, size: int, dims: _Dims, *args: Any) -> _Batched:
    *arguments, spec = _batch_first(size, dims, args)
    indexing, check = json.loads(spec)
    return op(*arguments, json.dumps([Indexing(**indexing).batched()._asdict(), check])), 0


def _vmap_gather(op: Any, size: int, dims: _Dims, table: Tensor, index: Tensor, *rest: Any) -> _Batched:
    indexing = _indexing_in(rest[-1])
    if dims[0] is None and indexing.batch_dims == 0:
        # More indices into one table. Expanding the table would expand its gradient too.
        return op(table, *_batch_first(size, dims[1:2], [index]), *rest), indexing.dim
    return _vmap_all(op, size, dims, table, index, *rest)


def _vmap_accumulate(
    op: Any, size: int, dims: _Dims, source: Tensor, index: Tensor, shape: Sequence[int], *rest: Any
) -> _Batched:
    return _vmap_all(op, size, dims, source, index, (size, *shape), *rest)


def _vmap_loop(op: Any, size: int, dims: _Dims, *args: Any) -> _Batched:
    """As stock does for bags."""
    stacks = _batch_first(size, dims, args)
    samples = ([arg[sample] if isinstance(arg, Tensor) else arg for arg in stacks] for sample in range(size))
    return torch.stack([op(*sample) for sample in samples]), 0


def _vmap_scan(op: Any, size: int, dims: _Dims, *args: Any) -> _Batched:
    return op(*_batch_first(size, dims, args)), None


_RULES: dict[str, tuple[Callable[..., Tensor], Callable[..., _Batched]]] = {
    "gather": (_gathered, _vmap_gather),
    "embedding": (_gathered, _vmap_gather),
    "accumulate": (_accumulated, _vmap_accumulate),
    "scatter": (_like_the_base, _vmap_all),
    "combine": (_like_the_base, _vmap_all),
    "embedding_bag": (_bags, _vmap_loop),
    "bag_numbers": (_sanitized, _vmap_loop),
    "divide": (_like_the_base, _vmap_all),
    "softmax": (_like_the_base, _vmap_all),
    "logsumexp": (_like_the_groups, _vmap_all),
    "segment_numbers": (_segment_numbers, _vmap_all),
    "sum_segments": (_segment_sums, _vmap_loop),
    "repeat_rows": (_repeated_rows, _vmap_loop),
    "scan_finite": (_no_result, _vmap_scan),
    "scan_range": (_no_result, _vmap_scan),
    "sanitize": (_sanitized, _vmap_all),
    "check_gradient": (_cloned, _vmap_all),
}


def _fake(name: str, rule: Callable[..., Tensor], *args: Any) -> Tensor:
    # One meta tensor among real ones also leads here, and the result would be memory that nothing wrote.
    devices = [arg.device for arg in args if isinstance(arg, Tensor)]
    if not args[0].is_meta and len(set(devices)) > 1:
        raise RuntimeError(f"{name}(): Expected all tensors to be on the same device, but they are on {devices}")
    return rule(*args)


def _vmap(op: Any, rule: Callable[..., _Batched], info: Any, dims: _Dims, *args: Any) -> _Batched:
    return rule(op, info.batch_size, dims, *args)


def register_rules() -> None:
    for name, (fake, vmap) in _RULES.items():
        op = getattr(torch.ops.safeops, name).default
        torch.library.register_fake(op, functools.partial(_fake, name, fake), lib=_library)
        torch.library.register_vmap(op, functools.partial(_vmap, op, vmap), lib=_library)
        torch.fx.node.has_side_effect(op)  # a check counts even if its result goes unused
