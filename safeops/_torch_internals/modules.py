"""Modules and their replicas."""

from types import CodeType
from typing import Any

import torch
from torch.nn.parameter import is_lazy

MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
# What torch.compile and torch.export call the module that they wrap.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_export_root")


def children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def parameter_shapes(module: torch.nn.Module) -> list[torch.Size]:
    return [parameter.shape for parameter in module._parameters.values() if type(parameter) is torch.nn.Parameter]


def own_parameters(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Also those of a replica, which hides them from `parameters()`."""
    return _with_values(module.__dict__.get("_former_parameters") or module._parameters)


def own_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return _with_values(module._buffers)


def buffer_table(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's own, so a write to it runs no hook. A TorchScript module's has only `items` and subscripts."""
    return module._buffers


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def _with_values(tensors: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    """A lazy module that has never run has none."""
    if not tensors:
        return []
    return [pair for pair in tensors.items() if pair[1] is not None and not is_lazy(pair[1])]


def is_replica(module: torch.nn.Module) -> bool:
    return "_former_parameters" in module.__dict__


def replicate_in_place(network: torch.nn.Module, shares_buffers: bool) -> torch.nn.Module:
    """One replica as `torch.nn.parallel.replicate` makes them, but on the network's own device."""
    copies = {module: module._replicate_for_data_parallel() for module in network.modules()}
    tensors: dict[torch.Tensor | None, torch.Tensor] = {
        tensor: tensor.view_as(tensor) for tensor in network.parameters()
    }
    tensors.update({tensor: tensor if shares_buffers else tensor.clone() for tensor in network.buffers()})
    for module, copy in copies.items():
        copy._modules = {name: copies.get(child) for name, child in children(module).items()}
        copy._buffers = {name: tensors.get(tensor) for name, tensor in module._buffers.items()}
        copy._parameters = {name: None for name, tensor in module._parameters.items() if tensor is None}
        copy._former_parameters = {name: tensors[tensor] for name, tensor in own_parameters(module)}
        for name, tensor in copy._former_parameters.items():
            setattr(copy, name, tensor)
    return copies[network]  # type: ignore[no-any-return]
