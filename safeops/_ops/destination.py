"""Rules for the tensors that an op writes: `out=`, and the first argument of an in-place form."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from safeops import _torch_internals
from safeops._ops.arguments import require_tensors
from safeops._ops.primitive import need_grad
from safeops._torch_internals import are_plain


def is_writable_by_kernel(destination: Tensor, *inputs: Tensor) -> bool:
    """If not, the op computes out of place and lets `copy_` apply torch's rules for the write."""
    return (
        are_plain(destination, *inputs)
        and not (destination.is_conj() or destination.is_neg())
        and (not destination.is_inference() or torch.is_inference_mode_enabled())
    )


def prepare_out(op: str, out: Tensor, shape: Sequence[int], like: Tensor, *unshared: Tensor) -> bool:
    """Validates and resizes `out`, which takes the dtype of `like`. Returns what `refuse_overlap` does."""
    require_tensors(op, ("input", "out"), like, out)
    if out.dtype != like.dtype:
        raise RuntimeError(f"{op}(): Expected out tensor to have dtype {like.dtype}, but got {out.dtype} instead")
    if need_grad((out, like, *unshared)):
        raise RuntimeError(
            f"{op}(): functions with out=... arguments don't support automatic differentiation, but one of the "
            "arguments requires grad."
        )
    if out.shape != tuple(shape):
        refuse_overlap(op, out, *unshared)  # before the resize changes an input
        if out.numel():
            warnings.warn(
                f"An output with one or more elements was resized since it had shape {list(out.shape)}, which does "
                f"not match the required output shape {list(shape)}.",
                stacklevel=5,
            )
        out.resize_(shape)
    return refuse_overlap(op, out, *unshared)


def overwrite(op: str, destination: Tensor, result: Tensor, *unshared: Tensor) -> Tensor:
    """The in-place form of an op that computed its result out of place."""
    refuse_overlap(op, destination, *unshared)
    return destination.copy_(result)


def refuse_overlap(op: str, destination: Tensor, *inputs: Tensor) -> bool:
    """Refuses the overlaps that stock does: those that the strides make certain.

    Returns whether an input may overlap all the same. A kernel must not be given both: it would
    overwrite the offenders that it has yet to count.
    """
    if not are_plain(destination, *inputs) or destination.numel() == 0:
        return False
    strides = destination.stride()
    if 0 in strides and any(size > 1 and not stride for size, stride in zip(destination.shape, strides, strict=True)):
        raise RuntimeError(
            f"{op}(): unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )
    may_overlap = False
    for tensor in inputs:
        if _torch_internals.shares_storage(tensor, destination) and tensor.numel():
            first, second = _addresses(tensor), _addresses(destination)
            if first.stop <= second.start or second.stop <= first.start:
                continue
            if tensor is destination or (_is_dense(tensor) and _is_dense(destination)):
                raise RuntimeError(
                    f"{op}(): unsupported operation: some elements of the input tensor and the written-to tensor "
                    "refer to a single memory location. Please clone() the tensor before performing the operation."
                )
            may_overlap = True
    return may_overlap


def apart_from(destination: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, copied if it shares the destination's storage. What was expanded stays so."""
    if not _torch_internals.shares_storage(tensor, destination):
        return tensor
    if need_grad((tensor,)):  # each element has a gradient of its own
        return tensor.clone()
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].clone().expand(tensor.shape)


def _addresses(tensor: Tensor) -> range:
    """From the first byte to the last, gaps included."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill their addresses, once each."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
