"""nn.DataParallel."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch.nn import Module

from safeops import _nested, _torch_internals, _watch
from safeops._faults import location
from safeops._faults.settings import Finite, OnFault, validated
from safeops._parallel import replicas as running
from safeops._parallel.gather import Device, gather_from
from safeops._parallel.scatter import are_cpus, split_on_cpu, warn_if_out_of_step

_Module = TypeVar("_Module", bound=Module)
_CPU = torch.device("cpu")
# The arguments of the running forward. Not on the module, which several threads may be calling.
_whole_batch: ContextVar[dict[str, Any] | None] = ContextVar("whole_batch", default=None)


class DataParallel(torch.nn.DataParallel[_Module]):
    """A `torch.nn.DataParallel` that says which replica failed, and what that replica was given.

    `on_fault` and `finite` apply to the check of the replicas' outputs.

    Args:
        module: The module to replicate.
        device_ids: The devices. `["cpu"] * n` runs n replicas on the CPU, to reproduce a failure without GPUs.
        output_device: Where the outputs are joined.
        dim: The dimension along which the batch is split.

    Raises:
        ReplicaMismatchError: The outputs differ in structure, dtype, or a size other than that of `dim`.
        NonFiniteError: An output holds a NaN or an infinity.

    Examples:
        >>> safeops.nn.DataParallel(torch.nn.Linear(4, 1), device_ids=["cpu"] * 2)(torch.ones(6, 4)).shape
        torch.Size([6, 1])
    """

    __module__ = "safeops.nn"  # pickles then use the public name

    on_fault: OnFault | None = None
    finite: Finite | None = None

    def __init__(
        self,
        module: _Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
        *,
        on_fault: OnFault | None = None,
        finite: Finite | None = None,
    ) -> None:
        options = validated(on_fault=on_fault, finite=finite)
        if device_ids is not None and are_cpus(device_ids):
            Module.__init__(self)
            self.module, self.dim, self.src_device_obj = module, dim, _CPU
            self.device_ids = [_CPU] * len(device_ids)  # type: ignore[list-item]
            self.output_device = _CPU if output_device is None else output_device  # type: ignore[assignment]
        else:
            super().__init__(module, device_ids, output_device, dim)  # type: ignore[arg-type]
        self.__dict__.update(options)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if len(self.device_ids) < 2:
            return super().forward(*inputs, **kwargs)
        token = _whole_batch.set(_nested.named_arguments(self.module, inputs, kwargs))
        try:
            return super().forward(*inputs, **kwargs)
        finally:
            _whole_batch.reset(token)

    def scatter(self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[Any]) -> Any:
        if len(device_ids) > 1:
            warn_if_out_of_step(_nested.named_arguments(self.module, inputs, kwargs), self.dim)
        if not are_cpus(device_ids):
            return super().scatter(inputs, kwargs, device_ids)
        # As in stock, each is split alone: a short batch leaves a replica with only the keywords.
        args, keywords = (split_on_cpu(part, len(device_ids), self.dim) if part else () for part in (inputs, kwargs))
        missing = len(args) - len(keywords)
        return (*args, *[()] * -missing), (*keywords, *({} for _ in range(missing)))

    def replicate(self, module: _Module, device_ids: Sequence[Any]) -> list[Any]:
        if not are_cpus(device_ids):
            return super().replicate(module, device_ids)
        return [_torch_internals.replicate_in_place(module, number == 0) for number in range(len(device_ids))]

    def parallel_apply(self, replicas: Sequence[_Module], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        origin = location.current_location()
        if origin.module:
            path = ".".join(filter(None, (origin.module.path, "module")))
            origin = origin._replace(module=origin.module._replace(path=path))
        runs: list[Any] = list(map(running.Run, itertools.count(), replicas, self._devices(), itertools.repeat(origin)))
        apply = running.apply_on_cpu if are_cpus(self.device_ids) else super().parallel_apply
        outputs = apply(runs, inputs, kwargs)
        error = running.first_failure(runs, _whole_batch.get() or {})
        if error is None:
            return outputs
        try:
            raise error
        finally:
            del error  # or this frame and the traceback would keep each other

    def gather(self, outputs: Any, output_device: Device) -> Any:
        # A watch reports a non-finite output too, and knows where it was born.
        finite = "off" if _watch.is_watched(self.module) else self.finite
        options = validated(on_fault=self.on_fault, finite=finite)
        return gather_from(outputs, self._devices(), output_device, self.dim, options)

    def _devices(self) -> list[torch.device]:
        kind = self.src_device_obj.type
        return [torch.device(kind, each) if isinstance(each, int) else torch.device(each) for each in self.device_ids]
