"""Makes a model's embeddings checked in place, by changing only the class of each."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from safeops import nn
from safeops._faults.blocks import adopted
from safeops._faults.settings import Finite, OnFault
from safeops._native import library
from safeops._ops import gather
from safeops._ops.aten import aten_embedding, subscript
from safeops._ops.embedding import embedding, embedding_bag

_Model = TypeVar("_Model", bound=Module)

_OURS: dict[type, type] = {torch.nn.Embedding: nn.Embedding, torch.nn.EmbeddingBag: nn.EmbeddingBag}
# Pickled modules hold this attribute, and name `_new_checked`.
_OPTIONS_GIVEN = "_safeops_converted"


def convert(model: _Model, *, on_fault: OnFault | None = None, finite: Finite | None = None) -> _Model:
    """Checks every `nn.Embedding` and `nn.EmbeddingBag` of `model`, subclasses too, and returns it.

    Each stays the same object, with its parameters and hooks. A warning names any that cannot be checked.
    """
    options = adopted(on_fault=on_fault, finite=finite)
    unchecked = []
    for name, module in _named_modules("convert", model):
        if reason := _why_unchecked(module):
            unchecked.append(f"  {name or 'the model'} ({type(module).__name__}): {reason}")
        elif _OPTIONS_GIVEN in vars(module):
            vars(module).update(_attributes(module, options))
        elif isinstance(module, tuple(_OURS)) and not isinstance(module, tuple(_OURS.values())):
            _set_class(module, _checked_class(_own_class(module)))
            vars(module).update(_attributes(module, options))
    if unchecked:
        lines = "\n".join(unchecked)
        warnings.warn(f"safeops.convert left these unchecked; safeops.guard() reaches them:\n{lines}", stacklevel=2)
    return model


def revert(model: _Model) -> _Model:
    """Undoes `convert`, and returns `model`. Modules that were built from `safeops.nn` stay as they are."""
    originals = {checked: original for original, checked in _OURS.items()}
    for name, module in _named_modules("revert", model):
        if _OPTIONS_GIVEN not in vars(module):
            continue
        checked = _own_class(module)
        if original := originals.get(checked) or vars(checked).get("_safeops_original"):
            _set_class(module, original)
            for attribute in vars(module).pop(_OPTIONS_GIVEN):
                vars(module).pop(attribute, None)
        else:
            warnings.warn(f"safeops.revert left {name} checked: its class has been replaced since", stacklevel=2)
    return model


def _named_modules(function: str, model: Module) -> list[tuple[str, Module]]:
    if not isinstance(model, Module):
        raise TypeError(f"{function}() takes a torch.nn.Module, not {type(model).__name__}")
    return list(model.named_modules())


def _attributes(module: Module, options: dict[str, str]) -> dict[str, Any]:
    """A subclass may use the options' names for something of its own."""
    prefix = "" if isinstance(module, tuple(_OURS.values())) else "_safeops_"
    named = {prefix + name: value for name, value in options.items()}
    return {**named, _OPTIONS_GIVEN: tuple({*vars(module).get(_OPTIONS_GIVEN, ()), *named})}


def _why_unchecked(module: Module) -> str | None:
    if isinstance(module, tuple(_OURS)):
        is_ours = isinstance(module, tuple(_OURS.values())) or _OPTIONS_GIVEN in vars(module)
        return "its forward was replaced on the instance" if "forward" in vars(module) and not is_ours else None
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript" if getattr(module, "original_name", "") in ("Embedding", "EmbeddingBag") else None
    has_table = hasattr(module, "num_embeddings") or "weight" in dict(module.named_parameters(recurse=False))
    return "it is not an nn.Embedding" if "Embedding" in type(module).__name__ and has_table else None


def _own_class(module: Module) -> type:
    """A parametrized module has a class to itself, which must stay on top."""
    return type(module).__bases__[0] if parametrize.is_parametrized(module) else type(module)


def _set_class(module: Module, cls: type) -> None:
    if parametrize.is_parametrized(module):  # a new class, since copies of the module share the old one
        cls = type(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls


@functools.cache
def _checked_class(original: Any) -> type:
    if original in _OURS:
        return _OURS[original]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _CheckedLookups(self, self._safeops_on_fault, self._safeops_finite):
            return original.forward(self, *args, **kwargs)

    # Not functools.wraps: TorchScript would follow that to the original, and compile it unchecked.
    forward.__signature__ = inspect.signature(original.forward)  # type: ignore[attr-defined]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_checked, (original,), self.__getstate__()

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "__module__": original.__module__,
        "_safeops_original": original,
        "_safeops_on_fault": None,
        "_safeops_finite": None,
    }
    return type(original.__name__, (original,), members)


def _new_checked(original: type) -> object:
    return object.__new__(_checked_class(original))


class _CheckedLookups(TorchFunctionMode):
    """On while a subclass's own forward runs, which may look rows up in any of these ways."""

    def __init__(self, module: Module, on_fault: OnFault | None, finite: Finite | None) -> None:
        super().__init__()
        self.module, self.on_fault, self.finite = module, on_fault, finite

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if lookup := _checked_lookup(func):
            return lookup(*args, **kwargs, on_fault=self.on_fault, finite=self.finite)
        if (select := _checked_selection(func)) and args and _is_dense(args[0]):
            # Anything but the table itself may be a mask, as under the guard.
            finite = self.finite or library.finite
            is_table = args[0] is next(self.module.parameters(recurse=False), None)
            finite = "off" if finite == "auto" and not is_table else finite
            return select(*args, **kwargs, on_fault=self.on_fault, finite=finite)
        return func(*args, **kwargs)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def _checked_lookup(func: Callable[..., Any]) -> Callable[..., Tensor] | None:
    if func is F.embedding:
        return embedding
    if func is F.embedding_bag:
        return embedding_bag
    return aten_embedding if func is torch.embedding else None


def _checked_selection(func: Callable[..., Any]) -> Callable[..., Tensor] | None:
    if func is torch.index_select or func is Tensor.index_select:
        return gather.index_select
    if func is torch.gather or func is Tensor.gather:
        return gather.gather
    return subscript if func is Tensor.__getitem__ else None
