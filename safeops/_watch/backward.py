"""Probes each gradient that passes from one module's autograd nodes to another's, or to a parameter.

Hooks on modules or tensors would not do: the first kind refuses in-place activations, and the second
is lost when a view is changed in place. So at each module boundary, the nodes made since the last one
are claimed as a segment for the module that was running, and those with an edge out of it are hooked.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from safeops import _torch_internals
from safeops._faults.place import ModuleName
from safeops._torch_internals import own_parameters
from safeops._watch.probes import Prober
from safeops._watch.records import Crossing, ModuleCall, Segment, clock

_Named = Sequence[tuple[str, Tensor]]
_PASSED_ON = "grad_input"


class _Edge(NamedTuple):
    slot: int  # among the gradients that the hook is given
    source: Segment | None
    target: Segment | None  # None: it leaves the model
    name: str


class GradientRecorder:
    """A node's metadata holds its segment, or else, if it is outside the model, a name for each of its outputs."""

    def __init__(self, model: Module, suspect: Callable[[Crossing], None]) -> None:
        self._suspect = suspect
        self._key = object()
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._segments: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._prober = Prober()

    def close(self) -> None:
        for segment in list(self._segments):
            for handle in segment.handles:
                handle.remove()

    def running_call(self) -> ModuleCall | None:
        host = self._running_segment()
        return host.call if host else None

    def note_replica(self, replica: Module, name: ModuleName) -> None:
        for path, module in replica.named_modules(prefix=name.path or ""):
            for own_name, tensor in own_parameters(module):
                self._mark_outside(f"{path}.{own_name}".lstrip("."), tensor)

    def enter(self, call: ModuleCall, module: Module, inputs: _Named) -> None:
        if call.parent:
            self._claim(call.parent, module, inputs)
            return
        self._prober.forget()
        for name, tensor in inputs:
            self._mark_outside(name, tensor)

    def leave(self, call: ModuleCall, module: Module, outputs: _Named, is_outermost: bool) -> None:
        self._claim(call, module, outputs)
        if not is_outermost:
            return
        source = self._running_segment() if call.is_recomputed else None
        for name, tensor in outputs:
            node = tensor.grad_fn
            if node is not None and isinstance(segment := node.metadata.get(self._key), Segment):  # type: ignore[attr-defined]
                edge = _Edge(tensor.output_nr, source, segment, _PASSED_ON if source else f"grad_{name}")
                segment.handles.append(node.register_prehook(functools.partial(self._cross, (edge,))))

    def see_total(self, name: str, gradient: Tensor) -> None:
        """A parameter's whole gradient, which also has what the loss adds directly."""
        self._cross((_Edge(0, None, None, f"{name}.grad"),), (gradient,))

    def _running_segment(self) -> Segment | None:
        """During a checkpoint's recomputation, the segment that holds the checkpoint."""
        node = _torch_internals.running_node()
        owner = None if node is None else node.metadata.get(self._key)
        return owner if isinstance(owner, Segment) else None

    def _mark_outside(self, name: str, tensor: Tensor) -> None:
        node: Any = tensor.grad_fn
        if node is not None and isinstance(names := node.metadata.setdefault(self._key, {}), dict):
            names[tensor.output_nr] = name
            if (base := _torch_internals.node_of_base(tensor)) is not None:
                base.metadata.setdefault(self._key, {})  # an in-place change of the view goes straight to it

    def _claim(self, call: ModuleCall, module: Module, tensors: _Named) -> None:
        key = self._key
        for _, tensor in tensors:
            first: Any = tensor.grad_fn
            if first is None or key in first.metadata:
                continue
            segment = first.metadata[key] = Segment(call)
            self._segments.add(segment)
            unvisited = [first]
            while unvisited:
                node = unvisited.pop()
                segment.operations.append(node.name())
                edges = []
                for slot, (following, number) in enumerate(node.next_functions):
                    if following is None:
                        continue
                    if following.name() == "torch::autograd::AccumulateGrad":
                        edges.append(self._edge_to_leaf(slot, segment, module, following.variable))
                    elif (owner := following.metadata.get(key)) is None:
                        following.metadata[key] = segment
                        unvisited.append(following)
                    elif isinstance(owner, dict):
                        edges.append(
                            _Edge(slot, segment, None, f"{owner[number]}.grad" if number in owner else _PASSED_ON)
                        )
                    elif owner is not segment:
                        edges.append(_Edge(slot, segment, owner, _PASSED_ON))
                if edges:
                    segment.handles.append(node.register_hook(functools.partial(self._cross, edges)))

    def _edge_to_leaf(self, slot: int, segment: Segment, module: Module, leaf: Tensor) -> _Edge:
        call = segment.call
        name = self._names.get(id(leaf))
        if name is None:  # FSDP swaps parameters for a pass, and a lazy module makes them in it
            own_name = next((own_name for own_name, tensor in own_parameters(module) if tensor is leaf), None)
            name = own_name and f"{call.module.path}.{own_name}".lstrip(".")
        if name:
            return _Edge(slot, segment, None, f"{name}.grad")
        # A reentrant checkpoint recomputes from detached inputs, and hands their gradients on itself.
        return _Edge(slot, segment, self._running_segment(), _PASSED_ON)

    def _cross(self, edges: Sequence[_Edge], gradients: Sequence[Tensor | None], *_: object) -> None:
        for edge in edges:
            gradient = gradients[edge.slot]
            if gradient is None or (probe := self._prober.probe(gradient)) is None:
                continue
            crossing = Crossing(edge.source, edge.name, probe, next(clock))
            if edge.target is None:
                self._suspect(crossing)
            elif probe.finding or probe.is_queued:
                edge.target.arrivals.append(crossing)
