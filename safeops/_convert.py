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
from safeops._ops.exporters import in_onnx_export, refuse_to_script
from safeops._parallel.scatter import are_cpus

_Model = TypeVar("_Model", bound=Module)

_OURS: dict[type, type] = {torch.nn.Embedding: nn.Embedding, torch.nn.EmbeddingBag: nn.EmbeddingBag}
_STOCK: dict[type, type] = {ours: stock for stock, ours in _OURS.items()} | {nn.DataParallel: torch.nn.DataParallel}
# Pickled modules hold this attribute, and name `_new_checked`.
_OPTIONS_GIVEN = "_safeops_converted"


def convert(model: _Model, *, on_fault: OnFault | None = None, finite: Finite | None = None) -> _Model:
    """Makes every `nn.Embedding` and `nn.EmbeddingBag` of a model checked, in place, and returns the model.

    Each stays the same object, with its parameters and hooks. Subclasses are checked, and so are peft's adapters on
    them, even those that are added later. A warning names any embedding that cannot be checked.

    Args:
        model: The model to change.

    Raises:
        TypeError: `model` is not a module.

    Examples:
        >>> model = safeops.convert(torch.nn.Sequential(torch.nn.Embedding(10, 4)))
        >>> isinstance(model[0], safeops.nn.Embedding)
        True
    """
    options = adopted(on_fault=on_fault, finite=finite)
    unchecked = []
    in_adapters: set[Module] = set()  # such as DoRA's layers, which run inside the adapter's checked forward
    for name, module in _named_modules("convert", model):
        if reason := _why_unchecked(module):
            if module not in in_adapters:
                unchecked.append(f"  {name or 'the model'} ({type(module).__name__}): {reason}")
        elif _OPTIONS_GIVEN in vars(module):
            vars(module).update(_attributes(module, options))
        elif isinstance(_table_of(module), tuple(_OURS)) and not isinstance(module, tuple(_OURS.values())):
            _check(module, options)
        if _is_adapter(module) and _OPTIONS_GIVEN in vars(module):
            in_adapters.update(module.modules())
    _check_later_adapters()
    if unchecked:
        lines = "\n".join(unchecked)
        warnings.warn(f"safeops.convert left these unchecked; safeops.guard() reaches them:\n{lines}", stacklevel=2)
    return model


def revert(model: _Model, *, all_modules: bool = False) -> _Model:
    """Undoes `convert`, in place, and returns the model. A warning names any module that stays checked.

    Args:
        model: The model to change.
        all_modules: Also turns the modules that were built from `safeops.nn` into torch's, so that the model can be
            scripted, quantized, or loaded without safeops.

    Raises:
        TypeError: `model` is not a module.

    Examples:
        >>> model = safeops.revert(torch.nn.Sequential(safeops.nn.Embedding(10, 4)), all_modules=True)
        >>> type(model[0]) is torch.nn.Embedding
        True
    """
    for name, module in _named_modules("revert", model):
        checked, is_converted = _own_class(module), _OPTIONS_GIVEN in vars(module)
        if not (is_converted or (all_modules and isinstance(module, tuple(_STOCK)))):
            continue
        original = _STOCK.get(checked) or vars(checked).get("_safeops_original")
        if original is None:
            reason = "its class has been replaced since" if is_converted else "its class derives from safeops.nn's"
            warnings.warn(f"safeops.revert left {name or 'the model'} checked: {reason}", stacklevel=2)
            continue
        _set_class(module, original)
        for attribute in vars(module).pop(_OPTIONS_GIVEN, ("on_fault", "finite")):
            vars(module).pop(attribute, None)
        if isinstance(module, torch.nn.DataParallel) and are_cpus(module.device_ids):
            module.device_ids = []  # torch's has no CPU replicas, and with no devices it just calls its module
    return model


def _named_modules(function: str, model: Module) -> list[tuple[str, Module]]:
    if not isinstance(model, Module):
        raise TypeError(f"{function}() takes a torch.nn.Module, not {type(model).__name__}")
    return list(model.named_modules())


def _check(module: Module, options: dict[str, str]) -> None:
    _set_class(module, _checked_class(_own_class(module)))
    vars(module).update(_attributes(module, options))


def _is_adapter(module: Module) -> bool:
    """One of peft's. On an embedding it looks the same ids up in a table of its own."""
    return hasattr(type(module), "get_base_layer")


def _table_of(module: Any) -> Any:
    return module.get_base_layer() if _is_adapter(module) else module


@functools.cache
def _check_later_adapters() -> None:
    """Or a bad id that a converted embedding has survived would end the process in its adapter."""

    def check_adapter(parent: Module, name: str, child: Module | None) -> None:
        is_wrapping = name == "base_layer" and _is_adapter(parent) and _OPTIONS_GIVEN not in vars(parent)
        if is_wrapping and _OPTIONS_GIVEN in getattr(child, "__dict__", ()):
            _check(parent, {})

    torch.nn.modules.module.register_module_module_registration_hook(check_adapter)


def _options_of(module: Module) -> tuple[OnFault | None, Finite | None]:
    """An adapter follows its embedding."""
    table = _table_of(module)
    if isinstance(table, (nn.Embedding, nn.EmbeddingBag)):
        return table.on_fault, table.finite
    owner: Any = table if hasattr(table, "_safeops_original") else module
    return owner._safeops_on_fault, owner._safeops_finite


def _attributes(module: Module, options: dict[str, str]) -> dict[str, Any]:
    """A subclass may use the options' names for something of its own."""
    prefix = "" if isinstance(module, tuple(_OURS.values())) else "_safeops_"
    named = {prefix + name: value for name, value in options.items()}
    return {**named, _OPTIONS_GIVEN: tuple({*vars(module).get(_OPTIONS_GIVEN, ()), *named})}


def _why_unchecked(module: Module) -> str | None:
    if isinstance(_table_of(module), tuple(_OURS)):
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
        if in_onnx_export():
            return original.forward(self, *args, **kwargs)
        with _CheckedLookups(self, *_options_of(self)):
            return original.forward(self, *args, **kwargs)

    # Not functools.wraps: TorchScript would follow that to the original, and compile it unchecked.
    forward.__signature__ = inspect.signature(original.forward)  # type: ignore[attr-defined]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_checked, (original,), self.__getstate__()

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": refuse_to_script,
        "__module__": original.__module__,
        "_safeops_original": original,
        "_safeops_on_fault": None,
        "_safeops_finite": None,
    }
    return type(original.__name__, (original,), members)


def _new_checked(original: type) -> object:
    return object.__new__(_checked_class(original))


class _CheckedLookups(TorchFunctionMode):
    """On while a subclass's or an adapter's own forward runs, which may look rows up in any of these ways."""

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
