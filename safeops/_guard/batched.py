"""The two ops whose vmap rules turn a bad index into a valid one, before any other kernel sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safeops import _torch_internals
from safeops._guard.rule import Call, IndexArg, table_of
from safeops._native import library


def scan_unwrapped(use: IndexArg, call: Call) -> bool:
    """False if the index has no real memory to scan."""
    index = _torch_internals.without_transforms(use.index)
    if _torch_internals.is_traced() or not _torch_internals.is_real(index):
        return False
    with _torch_internals.outside_transforms(), _torch_internals.hidden_from_dispatch_modes():
        use._replace(index=index).scan(call)
    return True


def _scan(op: str, stock: Callable[..., Any], ids: Tensor, size: int) -> bool:
    with _torch_internals.outside_transforms():
        table = table_of(size)
    return scan_unwrapped(IndexArg("input", ids, table, 0), Call(op, stock, False, library.on_fault, "off"))


def _embedding(stock: Callable[..., Any], keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Stock joins a batch of tables into one, where an id past the end is a row of the next."""
    weight, ids, *options = args
    is_stacked = _torch_internals.is_batched(weight) and weight.dim() == 2 and weight.shape[0] > 0
    if not is_stacked or not _scan("embedding", stock, ids, weight.shape[0]):
        return stock(*args)
    is_bad = (ids < 0) | (ids >= weight.shape[0])
    return stock(weight, ids.masked_fill(is_bad, 0), *options).masked_fill(is_bad.unsqueeze(-1), 0)


def _one_hot(stock: Callable[..., Any], keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Stock compares with each class, so a bad one gives zeros."""
    if len(args) > 1 and args[1] > 0:
        _scan("one_hot", stock, args[0], args[1])
    return stock(*args)


HANDLERS = {torch.ops.aten.embedding.default: _embedding, torch.ops.aten.one_hot.default: _one_hot}
