"""The private torch APIs behind `watch`, DataParallel and DTensor support."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch._utils
from torch import Tensor
from torch.nn import Module

from safeops import _torch_internals

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
ExceptionWrapper: Any = torch._utils.ExceptionWrapper


def is_dtensor(value: object) -> bool:
    # Without importing it, which takes a second: nobody holds one until it is imported.
    return type(value) not in PLAIN_TYPES and isinstance(
        value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    )


def stored_values(tensor: Tensor) -> tuple[Tensor, str] | None:
    """The dense memory behind a tensor, and the expression that gives it. None if it has none to read."""
    if torch._C._are_functorch_transforms_active() or torch._C._functorch.is_legacy_batchedtensor(tensor):
        return None
    suffix = ""
    if tensor.layout is not torch.strided or type(tensor) not in PLAIN_TYPES or tensor.is_nested:
        if is_dtensor(tensor):
            tensor, suffix = tensor._local_tensor, ".to_local()"  # type: ignore[attr-defined]
        elif tensor.is_sparse:
            tensor, suffix = tensor.detach()._values(), "._values()"
        elif tensor.is_mkldnn:
            return None
        elif tensor.is_nested or tensor.layout is not torch.strided:
            tensor, suffix = tensor.detach().values(), ".values()"
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
        tensor = tensor.detach().as_subclass(Tensor)
    # FSDP frees a parameter's storage between uses.
    if not (tensor.is_cpu or tensor.is_cuda) or tensor._is_zerotensor() or not tensor.untyped_storage().nbytes():
        return None
    return tensor, suffix


def version(tensor: Tensor) -> int | None:
    """Grows with each in-place change. None for an inference tensor, which keeps no count."""
    return None if tensor.is_inference() else tensor._version


def hidden_from_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Selective checkpointing, for one, needs both of its runs to make the same calls."""
    return torch._C._DisableTorchDispatch() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def running_node() -> Any:
    """The autograd node whose backward this thread is in, or None."""
    return torch._C._current_autograd_node()


def node_of_base(view: Tensor) -> Any:
    return None if view._base is None else view._base.grad_fn


def is_replica(module: Module) -> bool:
    return "_former_parameters" in module.__dict__


def own_parameters(module: Module) -> Iterator[tuple[str, Tensor]]:
    """Also those of a replica, which hides them from `parameters()`."""
    parameters = module.__dict__.get("_former_parameters") or module._parameters
    return ((name, tensor) for name, tensor in parameters.items() if tensor is not None)


def own_buffers(module: Module) -> Iterator[tuple[str, Tensor]]:
    return ((name, tensor) for name, tensor in module._buffers.items() if tensor is not None)


def replicate_in_place(network: Module, shares_buffers: bool) -> Module:
    """One replica as `torch.nn.parallel.replicate` makes them, but on the network's own device."""
    copies = {module: module._replicate_for_data_parallel() for module in network.modules()}
    tensors: dict[Tensor | None, Tensor] = {tensor: tensor.view_as(tensor) for tensor in network.parameters()}
    tensors.update({tensor: tensor if shares_buffers else tensor.clone() for tensor in network.buffers()})
    for module, copy in copies.items():
        copy._modules = {name: copies.get(child) for name, child in _torch_internals.children(module).items()}
        copy._buffers = {name: tensors.get(tensor) for name, tensor in module._buffers.items()}
        copy._parameters = {name: None for name, tensor in module._parameters.items() if tensor is None}
        copy._former_parameters = {name: tensors[tensor] for name, tensor in own_parameters(module)}
        for name, tensor in copy._former_parameters.items():
            setattr(copy, name, tensor)
    return copies[network]  # type: ignore[no-any-return]
