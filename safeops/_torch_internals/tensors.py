"""Tensors, the transforms that wrap them, and the memory behind them."""

import sys
from typing import Any

import torch
import torch._subclasses.functional_tensor

no_torch_function = torch._C.DisableTorchFunction


def without_transforms(tensor: torch.Tensor) -> torch.Tensor:
    return torch.func.debug_unwrap(tensor)


PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def is_ordinary(value: object) -> bool:
    """A dense tensor that no transform wraps, and of no subclass but those that tracers stand in for it."""
    kinds = (*PLAIN_TYPES, torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor)
    if not isinstance(value, torch.Tensor) or type(value) not in kinds:
        return False
    return value.layout is torch.strided and not value.is_nested and without_transforms(value) is value


def stored_values(tensor: torch.Tensor) -> tuple[torch.Tensor, str] | None:
    """The dense tensor that holds its values, and the expression that gives that. It may yet lack memory."""
    suffix = ""
    if tensor.layout is not torch.strided or type(tensor) not in PLAIN_TYPES or tensor.is_nested:
        if is_dtensor(tensor):
            tensor, suffix = local_part(tensor), ".to_local()"
        elif tensor.is_sparse:
            tensor, suffix = tensor.detach()._values(), "._values()"
        elif tensor.is_mkldnn:
            return None
        elif tensor.is_nested or tensor.layout is not torch.strided:
            tensor, suffix = tensor.detach().values(), ".values()"
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        tensor = tensor.detach().as_subclass(torch.Tensor)
    return (tensor, suffix) if tensor.is_cpu or tensor.is_cuda else None


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def version(tensor: torch.Tensor) -> int | None:
    """Grows with each in-place change. None for an inference tensor, which keeps no count."""
    return None if tensor.is_inference() else tensor._version


def is_dtensor(value: object) -> bool:
    # Without importing it, which takes a second: nobody holds one until it is imported.
    return type(value) not in PLAIN_TYPES and isinstance(
        value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    )


def is_sharded(tensor: Any, dim: int) -> bool:
    return is_dtensor(tensor) and any(placement.is_shard(dim % tensor.dim()) for placement in tensor.placements)


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local
