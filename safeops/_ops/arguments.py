"""Stock's rules for arguments, with its exception types and the phrases that people search for."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from safeops._torch_internals import PLAIN_TYPES, is_dtensor

INDEX_DTYPES = (torch.int64, torch.int32)


def require_tensors(op: str, names: tuple[str, ...], *tensors: Tensor) -> None:
    """They must be dense, and on the device of the first."""
    first = tensors[0]
    device = getattr(first, "device", None)
    for tensor in tensors:
        if not (type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and tensor.device == device):
            break
    else:
        return
    for name, tensor in zip(names, tensors, strict=True):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}(): argument '{name}' must be Tensor, not {type(tensor).__name__}")
        if is_dtensor(tensor):
            raise NotImplementedError(
                f"{op}(): '{name}' is a DTensor, and this op would see only one rank's part of it. Pass "
                "its to_local() or full_tensor(), or use torch's op"
            )
        if tensor.layout is not torch.strided:
            raise NotImplementedError(f"{op}(): safeops takes dense tensors, but '{name}' has layout {tensor.layout}")
        if tensor.device != first.device and not first.is_meta:
            raise RuntimeError(
                f"{op}(): Expected all tensors to be on the same device, but '{name}' is on {tensor.device} and "
                f"'{names[0]}' is on {first.device}"
            )


def wrap_dim(op: str, dim: int, rank: int) -> int:
    if type(dim) is not int and (isinstance(dim, bool) or not hasattr(dim, "__index__")):
        raise TypeError(f"{op}(): argument 'dim' must be int, not {type(dim).__name__}")
    dim = operator.index(dim)
    rank = rank or 1
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return dim + rank if dim < 0 else dim


def index_dtype_error(op: str, name: str, index: Tensor) -> RuntimeError:
    return RuntimeError(f"{op}(): Expected dtype int32 or int64 for {name}, but got {index.dtype}")


def require_vector_index(op: str, index: Tensor) -> None:
    if index.dim() > 1:
        raise IndexError(f"{op}(): Index is supposed to be a vector, but has shape {list(index.shape)}")
    if index.dtype not in INDEX_DTYPES:
        raise index_dtype_error(op, "index", index)


def element_index_error(op: str, index: Tensor, name: str, other: Tensor, free_dim: int | None) -> RuntimeError | None:
    """Why a gather's or scatter's index does not fit `other`. Stock forgives an empty index all of it."""
    if index.dtype not in INDEX_DTYPES:
        return index_dtype_error(op, "index", index)
    index_shape, shape = index.shape or (1,), other.shape or (1,)
    if len(index_shape) != len(shape):
        return RuntimeError(
            f"{op}(): Index tensor must have the same number of dimensions as {name} tensor, but their shapes are "
            f"{list(index.shape)} and {list(other.shape)}"
        )
    for dim in range(len(shape)):
        if dim != free_dim and index_shape[dim] > shape[dim]:
            return RuntimeError(
                f"{op}(): Size does not match at dimension {dim}: index {list(index.shape)} must be no larger than "
                f"{name} {list(other.shape)}" + ("" if free_dim is None else f" apart from dimension {free_dim}")
            )
    return None


def as_scalar(op: str, name: str, value: object) -> complex:
    """A Python number from whatever stock takes as a Scalar."""
    if isinstance(value, (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)):
        return value  # type: ignore[return-value]
    is_zero_dim = getattr(value, "ndim", None) == 0 and not getattr(value, "requires_grad", False)
    if not is_zero_dim:  # a tensor, or one of NumPy's numbers
        raise TypeError(f"{op}(): argument '{name}' must be Number, not {type(value).__name__}")
    return value.item()  # type: ignore[attr-defined,no-any-return]


def size_from(index: Tensor) -> int:
    """The size that the largest index needs. It waits for the device, as stock does."""
    return torch.sym_max(index.max().item() + 1, 0) if index.numel() else 0


def promote_under_autocast(device_type: str, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Autocast widens the mixed float operands of some ops; which ones depends on the device."""
    eligible = (torch.float16, torch.bfloat16, torch.float32)
    is_on = first.device.type == device_type and torch.is_autocast_enabled(device_type)
    if is_on and first.dtype in eligible and second.dtype in eligible:
        return first.float(), second.float()
    return first, second
