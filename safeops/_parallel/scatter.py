"""Splits a batch among replicas, and warns of the arguments that will be out of step."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from safeops import _nested
from safeops._faults import location, ranks
from safeops._faults.errors import SafeOpsWarning
from safeops._parallel.describe import describe, is_array
from safeops._parallel.gather import Device

_shown_warnings: dict[Any, Any] = {}  # kept by the warnings module


def scatter(inputs: Any, target_gpus: Sequence[Device], dim: int = 0) -> Any:
    """Splits a batch among devices, as `torch.nn.parallel.scatter` does.

    It gives a `SafeOpsWarning` for lists, arrays and tensors that will not be split in step with the batch.

    Args:
        inputs: A tensor, or containers of tensors.
        target_gpus: The devices, or `["cpu"] * n`.
        dim: The dimension to split.

    Raises:
        ValueError: Some of the devices are GPUs and some are the CPU.

    Examples:
        >>> safeops.parallel.scatter(torch.arange(4), ["cpu"] * 2)
        (tensor([0, 1]), tensor([2, 3]))
    """
    if len(target_gpus) > 1:
        warn_if_out_of_step({f"inputs{step}": part for step, part in _split_parts(inputs)}, dim)
    if are_cpus(target_gpus):
        return split_on_cpu(inputs, len(target_gpus), dim)
    return torch.nn.parallel.scatter(inputs, target_gpus, dim)  # type: ignore[arg-type]


def are_cpus(devices: Sequence[Device]) -> bool:
    on_cpu = [not isinstance(device, int) and torch.device(device).type == "cpu" for device in devices]
    if any(on_cpu) and not all(on_cpu):
        raise ValueError(f"replicas must be all on GPUs or all on the CPU, but the devices are {list(devices)}")
    return any(on_cpu)


def split_on_cpu(value: Any, count: int, dim: int) -> Sequence[Any]:
    """What stock would hand to `count` GPUs."""
    if isinstance(value, Tensor):
        return tuple(chunk.to("cpu", copy=True) for chunk in value.chunk(count, dim))
    if not _split_parts(value):
        return [value] * count
    parts = value.items() if isinstance(value, dict) else value
    shares = zip(*[split_on_cpu(part, count, dim) for part in parts], strict=False)
    if _nested.is_namedtuple(value):
        return [type(value)(*share) for share in shares]
    kind = type(value) if isinstance(value, dict) else list if isinstance(value, list) else tuple
    return [kind(share) for share in shares]


def _split_parts(value: object) -> list[tuple[str, Any]]:
    """Stock looks for tensors in these containers only."""
    return _nested.parts(value) if isinstance(value, (tuple, list, dict)) else []


def _walk(path: str, value: object) -> Iterator[tuple[str, Any]]:
    yield path, value
    for step, part in _split_parts(value):
        if not isinstance(part, (int, float, str)):
            yield from _walk(path + step, part)


def warn_if_out_of_step(arguments: dict[str, Any], dim: int) -> None:
    values = {path: part for name, value in arguments.items() for path, part in _walk(name, value)}
    sizes = {
        path: value.size(dim)
        for path, value in values.items()
        if isinstance(value, Tensor) and -value.dim() <= dim < value.dim()
    }
    if not sizes:
        return
    # The tensors of a list may be one for each sample, and would outvote the batch.
    voters = [size for path, size in sizes.items() if path in arguments] or list(sizes.values())
    batch = Counter(voters).most_common(1)[0][0]
    explained: tuple[str, ...] = ()
    for path, value in values.items():
        if batch < 2 or _length(value) != batch or path.startswith(explained):
            continue
        inner = [size for inner_path, size in sizes.items() if inner_path.startswith(path + "[")]
        if inner and set(inner) == {batch}:
            continue  # several batched tensors, as many as the samples by chance
        explained += (path + "[",)
        if inner:
            _warn(
                f"{path} ({describe(value)}) is as long as the batch, but every replica gets a piece of each of its "
                "tensors instead of its own items\n  help: stack or pad them into one tensor"
            )
        elif not any(_is_positions(values[other], batch) for other in sizes):
            _warn(
                f"{path} ({describe(value)}) is as long as the batch, but only tensors are split: every replica gets "
                f"all of it\n  help: also pass positions=torch.arange({batch}), which is split, and pick the "
                "replica's items by it"
            )
    odd = [f"{path} has {size}" for path, size in sizes.items() if size != batch and not path.startswith(explained)]
    if odd:
        usual = next(path for path, size in sizes.items() if size == batch)
        _warn(
            f"batch sizes disagree in dimension {dim}: {usual} has {batch}, but {', '.join(odd)}. Each is split by its "
            "own size\n  help: expand a tensor that all samples share to the batch, or make it a buffer of the module"
        )


def _length(value: Any) -> int | None:
    if is_array(value):
        return int(value.shape[0])
    return len(value) if isinstance(value, (list, tuple)) and not _nested.is_namedtuple(value) else None


def _is_positions(tensor: Tensor, batch: int) -> bool:
    is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)
    return is_integer and tensor.numel() == batch and tensor.flatten().tolist() == list(range(batch))


def _warn(text: str) -> None:
    line, rank = location.nearest_line(), ranks.own_rank()
    prefix = "parallel.scatter" if rank is None else f"parallel.scatter, on rank {rank}"
    filename, lineno = (line.filename, line.lineno) if line else ("safeops", 0)
    warnings.warn_explicit(f"{prefix}: {text}", SafeOpsWarning, filename, lineno, registry=_shown_warnings)
