"""One workload in one dtype, built, and turned into verified calls that can be timed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from benchmarks.contenders import OURS, Contender, contender, require_finite
from benchmarks.machine import free_bytes
from benchmarks.plan import Plan, UnavailableError, WrongResultError
from benchmarks.stock import STOCK
from benchmarks.timing import Row, Timed
from benchmarks.verification import Reference, wider
from benchmarks.workloads import WORKLOADS, Inputs, Workload

_GPU_ROTATION = 3
_TABLE_COPIES = 4  # the table, and the gradients that verification holds


def selected(plan: Plan) -> Iterator[tuple[Workload, str]]:
    for dtype in plan.dtypes:
        for workload in WORKLOADS.values():
            was_timed = "integers" in workload.tags and dtype != plan.dtypes[0]
            if plan.wants(workload.op, workload.name) and not was_timed:
                yield workload, dtype


class Case:
    def __init__(self, workload: Workload, dtype: str, plan: Plan, grow: int = 1) -> None:
        self.workload, self.dtype, self.plan = workload, dtype, plan
        self.maker = plan.maker(dtype, grow)
        self.skipped: dict[str, str] = {}  # contender: why
        self._require_memory()
        torch.manual_seed(0)
        with plan.device:  # only while the inputs are made: a default device taxes every call
            self.inputs = workload.build(self.maker)
            # On a GPU, successive calls get other tensors, so that they do not find theirs in its cache.
            spares = [workload.build(self.maker) for _ in range(_GPU_ROTATION - 1 if self._is_on_gpu else 0)]
        self.rotation = [(inputs.values, inputs.index) for inputs in (self.inputs, *spares)]
        self._initial = None if self.inputs.destination is None else self.inputs.destination.clone()
        self._contenders: dict[str, Contender] = {}
        self.output = self._result(self._forward(self._contender("stock")))
        is_differentiable = self.output.is_floating_point() and "check" not in workload.tags
        self.grad = self.maker.normal(*self.output.shape) if is_differentiable and self._initial is None else None

    @property
    def phases(self) -> list[str]:
        return [phase for phase in self.plan.phases if phase == "forward" or self.grad is not None]

    def row(self, phase: str) -> Row:
        workload = self.workload
        tags = set(workload.tags)
        if workload.row_elements and self.maker.width(workload.row_elements) * self.maker.dtype.itemsize < 256:
            tags.add("narrow rows")
        labels = {"op": workload.op, "case": workload.name, "dtype": self.dtype, "phase": phase}
        shapes = {"values": list(self.inputs.values.shape), "index": list(self.inputs.index.shape)}
        return labels | {"group": workload.group, "tags": sorted(tags), "shapes": shapes}

    @contextmanager
    def mode(self) -> Iterator[None]:
        was_on = torch.are_deterministic_algorithms_enabled()
        if "deterministic" not in self.workload.tags or was_on:
            yield
            return
        torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)

    def verified_calls(self, names: Sequence[str], phase: str) -> dict[str, Timed]:
        """A rival that fails is left out, with a note. If we do, the run has failed."""
        prepare = self._forward if phase == "forward" else self._backward
        calls = {"stock": prepare(self._contender("stock"))}
        stock = self.output if phase == "forward" else self._result(calls["stock"])
        reference = Reference(stock, partial(_wider_result, self.inputs, self._initial, self.grad, phase))
        for name in (name for name in names if name not in ("stock", "copy")):
            try:
                timed = prepare(self._contender(name))
                result = self._result(timed)
                if not (self.plan.is_repeat or reference.accepts(result)):
                    raise WrongResultError(f"{name} differs from stock in {phase}")
                del result  # or it would be held beside the next one
                calls[name] = timed
            except Exception as error:
                if name in OURS:
                    raise
                self.skipped[name] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if "copy" in names:
            calls["copy"] = self._copy(phase)
        return calls

    def with_index(self, index: Tensor) -> Callable[[], Tensor]:
        return partial(self._contender("safeops").forward, self.inputs.values, index)

    @property
    def _is_on_gpu(self) -> bool:
        return self.plan.device.type == "cuda"

    def _require_memory(self) -> None:
        copies = _TABLE_COPIES + (2 * _GPU_ROTATION if self._is_on_gpu else 0)
        needed = copies * 4 * self.workload.table_elements // self.maker.shrink
        if needed and needed > free_bytes(self.plan.device):
            raise UnavailableError(f"needs {needed / 2**30:.0f} GiB of free memory")

    def _contender(self, name: str) -> Contender:
        if name not in self._contenders:
            self._contenders[name] = contender(name, self.inputs, self.plan)
        return self._contenders[name]

    def _result(self, timed: Timed) -> Tensor:
        """Of the first call, which is on the first inputs."""
        if self._initial is not None:
            self.inputs.destination.copy_(self._initial)
        with timed.scope():
            result = timed.call()
        return result if self._initial is None else result.clone()

    def _forward(self, who: Contender) -> Timed:
        return Timed(_rotating([partial(who.forward, *pair) for pair in self.rotation]), who.scope)

    def _backward(self, who: Contender) -> Timed:
        def backward(output: Tensor, leaf: Tensor, grad: Tensor) -> Tensor:
            if who.checks_gradient:
                require_finite(grad)
            return torch.autograd.grad(output, leaf, grad, retain_graph=True)[0]

        calls = []
        with who.scope():
            for values, index in self.rotation:
                leaf = values.detach().requires_grad_()
                grad = self.grad.clone() if calls else self.grad
                calls.append(partial(backward, who.forward(leaf, index), leaf, grad))
        return Timed(_rotating(calls), who.scope)

    def _copy(self, phase: str) -> Timed:
        """Reads half of the bytes that the op must read and write, and writes the other half."""
        values, read = self.inputs.values, self.inputs.elements_read
        traffic = self.inputs.index.nbytes + (0 if "check" in self.workload.tags else self.output.nbytes)
        traffic += values.nbytes if phase == "backward" or read is None else read * values.element_size()
        source = torch.ones(max(traffic // 8, 1), device=self.plan.device)
        return Timed(partial(source.clone().copy_, source))


def _wider_result(inputs: Inputs, initial: Tensor | None, grad: Tensor | None, phase: str) -> Tensor:
    dtype = wider(inputs.values.dtype)
    values = inputs.values.to(dtype).requires_grad_(phase == "backward")
    if initial is not None:
        return inputs.run(_Redirected(initial.to(dtype)), values, inputs.index)
    output = inputs.run(STOCK, values, inputs.index)
    return output if phase == "forward" else torch.autograd.grad(output, values, grad.to(dtype))[0]


class _Redirected:
    """Stock's in-place ops, redirected to another destination."""

    def __init__(self, destination: Tensor) -> None:
        self._destination = destination

    def __getattr__(self, op: str) -> Callable[..., Tensor]:
        return lambda _, *arguments: getattr(STOCK, op)(self._destination, *arguments)


def _rotating(calls: list[Callable[[], Tensor]]) -> Callable[[], Tensor]:
    if len(calls) == 1:
        return calls[0]
    turns = itertools.cycle(calls)
    return lambda: next(turns)()
