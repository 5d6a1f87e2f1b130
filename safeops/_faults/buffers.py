"""Puts a model's buffers back after a bad batch, whose forward pass has written to them by the time it is known."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from safeops import _torch_internals
from safeops._faults import evidence


class _Saved(NamedTuple):
    buffer: Tensor
    alias: Tensor  # keeps the buffer's shape and memory, should it be resized or given new `data`
    values: Tensor


class Snapshot:
    """The buffers of a model as they are now. Taking it does not wait for a GPU.

    Use it in a `with` block, or call `close` when it is no longer needed.
    """

    def __init__(self, model: Module) -> None:
        self._tables = [(module, dict(_torch_internals.buffer_table(module).items())) for module in model.modules()]
        self._saved: dict[int, _Saved] = {}
        self._hooks: list[RemovableHandle] = []
        for module, table in self._tables:
            self._save(module)
            if any(each is not None and is_lazy(each) for each in table.values()):
                # torch's own hook comes first, and gives them their initial values
                self._hooks.append(module.register_forward_pre_hook(self._save))

    def restore(self) -> None:
        """In place, since a CUDA graph or another module may hold a buffer's address."""
        for module, table in self._tables:
            _restore_names(module, table)
        for saved in self._saved.values():
            _restore_values(saved)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _save(self, module: Module, _: object = None) -> None:
        for _, buffer in _torch_internals.own_buffers(module):
            if id(buffer) not in self._saved:
                alias = buffer.data  # with its own version counter, so a graph that saved the buffer stays usable
                self._saved[id(buffer)] = _Saved(buffer, alias, _stored(alias).clone())


def _stored(tensor: Tensor) -> Tensor:
    return evidence.unexpanded(tensor) if _torch_internals.is_ordinary(tensor) else tensor


def _restore_values(saved: _Saved) -> None:
    buffer, alias, values = saved
    with torch.inference_mode(buffer.is_inference()), torch.no_grad():
        if _torch_internals.is_ordinary(buffer):
            _stored(alias).copy_(values)
            buffer.data = alias
        else:
            buffer.copy_(values)


def _restore_names(module: Module, before: dict[str, Tensor | None]) -> None:
    table = _torch_internals.buffer_table(module)
    now = dict(table.items())
    for name in now.keys() - before.keys():
        delattr(module, name)
    for name, buffer in before.items():
        if name not in now or (now[name] is not buffer and not _is_grown_cache(module, name, buffer, now[name])):
            table[name] = buffer


def _is_grown_cache(module: Module, name: str, old: Tensor | None, new: Tensor | None) -> bool:
    """Such as a rotary table. Its module keeps the length in a plain attribute, and would read past the old one."""
    if old is None or new is None or _torch_internals.is_persistent(module, name):
        return False
    return not is_lazy(old) and old.shape != new.shape and _torch_internals.is_ordinary(new) and not new.isnan().any()
