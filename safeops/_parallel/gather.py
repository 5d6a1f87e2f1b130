"""Joins the outputs of replicas, and says which one does not fit."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops import _nested, _torch_internals
from safeops._faults import explain, location, pending_faults, ranks
from safeops._faults.errors import ReplicaMismatchError, SafeOpsError
from safeops._faults.fault import show_line
from safeops._faults.record import FaultRecord, Site
from safeops._faults.reports import RawFault, as_operands, explainer
from safeops._faults.settings import CheckConfig, Finite, OnFault, validated
from safeops._native import library
from safeops._parallel.describe import describe

Device = int | str | torch.device
_Column = tuple[str, Sequence[Tensor]]  # a path, and the tensor that each replica has there


def gather(
    outputs: Any, target_device: Device, dim: int = 0, *, on_fault: OnFault | None = None, finite: Finite | None = None
) -> Any:
    """Joins the outputs of replicas, as `torch.nn.parallel.gather` does, and checks that they match and are finite.

    Args:
        outputs: One output for each replica: a tensor, or containers of tensors.
        target_device: The device of the result, which may be the CPU.
        dim: The dimension to join along.

    Raises:
        ReplicaMismatchError: The outputs differ in structure, dtype, or a size other than that of `dim`.
        NonFiniteError: An output holds a NaN or an infinity.

    Examples:
        >>> safeops.parallel.gather([torch.zeros(1), torch.ones(2)], "cpu").tolist()
        [0.0, 1.0, 1.0]
    """
    return gather_from(outputs, None, target_device, dim, validated(on_fault=on_fault, finite=finite))


def gather_from(
    outputs: Any, devices: Sequence[torch.device] | None, target: Device, dim: int, options: dict[str, str]
) -> Any:
    """`devices` are the replicas', for one that returns no tensor to tell by."""
    outputs = list(outputs)
    if not outputs:
        raise IndexError("parallel.gather(): expected the output of at least one replica")
    joiner = _Joiner(outputs, devices, target, dim)
    joined = joiner.join(outputs, "output")
    if options.get("finite", library.finite) != "off":  # last, since a mismatch outranks it
        for path, tensors in joiner.columns:
            for replica, tensor in enumerate(tensors):
                _scan(tensor, path, replica, options)
    return joined


class _Joiner:
    def __init__(self, outputs: list[Any], devices: Sequence[torch.device] | None, target: Device, dim: int) -> None:
        self._outputs, self._devices, self._target, self._dim = outputs, devices, target, dim
        self.columns: list[_Column] = []

    def join(self, values: Sequence[Any], path: str) -> Any:
        self._require_alike(values, path)
        first = values[0]
        if isinstance(first, Tensor):
            self.columns.append((path, values))
            return self._concatenate(values)
        if first is None or isinstance(first, str):
            return first
        if isinstance(first, dict):
            pairs = ((key, self.join([value[key] for value in values], path + _nested.key_step(key))) for key in first)
            return type(first)(pairs)
        if not isinstance(first, Iterable):
            raise TypeError(
                f"parallel.gather(): {path} is of type {type(first).__name__}, which cannot be joined; "
                "return tensors, None, or containers of those"
            )
        rows = [list(value) for value in values]
        self._require_alike(rows, path)
        is_named = _nested.is_namedtuple(first)
        steps = [step for step, _ in _nested.parts(first if is_named else rows[0])]
        joined = [self.join(column, path + step) for step, column in zip(steps, zip(*rows, strict=True), strict=True)]
        kind: Any = type(first)
        return kind._make(joined) if is_named else kind(iter(joined))

    def _concatenate(self, tensors: Sequence[Tensor]) -> Tensor:
        if not any(tensor.is_cpu for tensor in tensors):
            return torch.nn.parallel.gather(tensors, self._target, self._dim)  # type: ignore[arg-type,no-any-return]
        if self._dim == 0 and tensors[0].dim() == 0:
            # In stock's words, which people filter by.
            warnings.warn(
                "Was asked to gather along dimension 0, but all input tensors were scalars; "
                "will instead unsqueeze and return a vector.",
                stacklevel=2,
            )
            tensors = [tensor.view(1) for tensor in tensors]
        return torch.cat([tensor.to("cpu" if self._target == -1 else self._target) for tensor in tensors], self._dim)

    def _form(self, value: object) -> object:
        """What must be the same in every replica."""
        if isinstance(value, Tensor):
            joined = self._dim + value.dim() if self._dim < 0 else self._dim
            return value.dtype, tuple(None if dim == joined else size for dim, size in enumerate(value.shape))
        if isinstance(value, dict):
            return frozenset(value)
        if isinstance(value, str):
            return value
        return len(value) if isinstance(value, (list, tuple)) else type(value)

    def _require_alike(self, values: Sequence[Any], path: str) -> None:
        forms = [self._form(value) for value in values]
        usual, count = Counter(forms).most_common(1)[0]  # the odd one out may be replica 0
        if count < len(values):
            odd = [replica for replica, form in enumerate(forms) if form != usual]
            raise self._mismatch(values, path, odd, forms.index(usual))

    def _mismatch(self, values: Sequence[Any], path: str, odd: list[int], usual: int) -> SafeOpsError:
        replica, rank = odd[0], ranks.own_rank()
        value, other, device = values[replica], values[usual], self._device(values, replica)
        where = (f" on {device}" if device else "") + ("" if rank is None else f" of rank {rank}")
        here = location.current_location()
        lines = [
            f"parallel.gather: {path} differs in replica {replica}{where}: {describe(value)}, "
            f"but {describe(other)} in replica {usual}"
        ]
        if here.line:
            lines.append(f"  at:   {show_line(here.line)}")
        lines.append(f"  note: {len(odd)} of {len(values)} replicas {'differs' if len(odd) == 1 else 'differ'}")
        hints = _hints(value, other, self._dim)
        site = Site("parallel.gather", path, "forward", here, device or torch.device("cpu"))
        error = ReplicaMismatchError(
            "\n".join(lines + [f"  help: {hint}" for hint in hints]),
            op=site.op, argument=path, replica=replica, count=len(odd), total=len(values), device=device, rank=rank,
            phase=site.phase, module=here.module and here.module.path, call_site=site.call_site, hints=hints,
        )  # fmt: skip
        return pending_faults.about_to_raise(error)

    def _device(self, values: Sequence[Any], replica: int) -> torch.device | None:
        tensors = _nested.tensors_in([values[replica], self._outputs[replica]], "")
        return next((tensor.device for _, tensor in tensors), self._devices[replica] if self._devices else None)


def _hints(value: object, other: object, dim: int) -> tuple[str, ...]:
    if not (isinstance(value, Tensor) and isinstance(other, Tensor)) or value.dtype != other.dtype:
        return ()
    if value.dim() == other.dim():
        return (f"sizes may differ only in dimension {dim}; pad the others to a size that every replica knows",)
    if 1 in (value.numel(), other.numel()):
        return ("look for a squeeze(), or a special case, that only this replica's part of the batch meets",)
    return ()


@explainer
class _ReplicaScan(NamedTuple):
    scan: explain.ValueScan
    replica: int

    def explain(self, raw: RawFault) -> FaultRecord:
        return self.scan.explain(raw).in_replica(self.replica)


def _scan(tensor: Tensor, path: str, replica: int, options: dict[str, str]) -> None:
    if (stored := _torch_internals.stored_values(tensor)) and library.has_memory(stored[0]):
        values, name = stored[0], path + stored[1]
        scan = _ReplicaScan(explain.ValueScan(name, explain.dtype_name(values.dtype), values.shape), replica)
        library.scan_values(values, CheckConfig("parallel.gather", None, name, **options), as_operands(scan))
