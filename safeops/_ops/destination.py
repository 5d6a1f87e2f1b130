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


def prepare_out(op: str, out: Tensor, shape: Sequence[int], like: Tensor, *unshared: Tensor) -> None:
    """Validates and resizes `out`, which takes the dtype of `like` and may not overlap `unshared`."""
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
    refuse_overlap(op, out, *unshared)


def overwrite(op: str, destination: Tensor, result: Tensor, *unshared: Tensor) -> Tensor:
    """The in-place form of an op that computed its result out of place."""
    refuse_overlap(op, destination, *unshared)
    return destination.copy_(result)


def refuse_overlap(op: str, destination: Tensor, *inputs: Tensor) -> None:
    """Refuses the overlaps that stock does: those that the strides make certain."""
    if not are_plain(destination, *inputs) or destination.numel() == 0:
        return
    strides = destination.stride()
    if 0 in strides and any(size > 1 and not stride for size, stride in zip(destination.shape, strides, strict=True)):
        raise RuntimeError(
            f"{op}(): unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )
    for tensor in inputs:
        if _torch_internals.shares_storage(tensor, destination):
            first, second = _dense_bytes(tensor), _dense_bytes(destination)
            if tensor is destination or max(first.start, second.start) < min(first.stop, second.stop):
                raise RuntimeError(
                    f"{op}(): unsupported operation: some elements of the input tensor and the written-to tensor "
                    "refer to a single memory location. Please clone() the tensor before performing the operation."
                )


def _dense_bytes(tensor: Tensor) -> range:
    """The addresses that a tensor fills without a gap, or none if it has gaps."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return range(0)
        expected *= size
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
