"""Probes each gradient that passes from one module's autograd nodes to another's, or to a parameter.

Hooks on modules or tensors would not do: the first kind refuses in-place activations, and the second
is lost when a view is changed in place. So at each module boundary, the nodes made since the last one
are claimed as a segment for the module that was running, and those with an edge out of it are hooked.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd.function import FunctionCtx
from torch.nn import Module

from safeops import _torch_internals
from safeops._torch_internals import own_parameters
from safeops._watch.probes import Prober
from safeops._watch.records import Crossing, Label, ModuleCall, Segment, clock

_Named = Sequence[tuple[str, Tensor]]
_Gradients = Sequence[Tensor | None]
# A slot among the gradients that a hook is given, the segment that it goes to (None: it leaves the model), and a name.
_Edge = tuple[int, Segment | None, str]
_PASSED_ON = "grad_input"


class GradientRecorder:
    """A node's metadata holds its segment, or else, if it is outside the model, a name for each of its outputs."""

    def __init__(self, parameters: _Named, suspect: Callable[[Crossing], None]) -> None:
        self._suspect = suspect
        self._key = object()
        self._names = {id(parameter): f"{name}.grad" for name, parameter in parameters}
        self._segments: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._prober = Prober()

    def close(self) -> None:
        for segment in list(self._segments):
            for handle in segment.handles:
                handle.remove()

    def running_call(self) -> ModuleCall | None:
        host = self._running_segment()
        return host.call if host else None

    def note_replica(self, replica: Module, label: Label) -> None:
        for path, module in replica.named_modules(prefix=label.path):
            for own_name, tensor in own_parameters(module):
                self._mark_outside(f"{path}.{own_name}".lstrip("."), tensor)

    def begin_pass(self, inputs: _Named) -> None:
        self._prober.forget()
        for name, tensor in inputs:
            self._mark_outside(name, tensor)

    def end_pass(self, call: ModuleCall, outputs: _Named) -> None:
        source = self._running_segment() if call.is_recomputed else None
        for name, tensor in outputs:
            node = tensor.grad_fn
            if node is not None and isinstance(segment := node.metadata.get(self._key), Segment):  # type: ignore[attr-defined]
                edge = (tensor.output_nr, segment, _PASSED_ON if source else f"grad_{name}")
                segment.handles.append(node.register_prehook(functools.partial(self._cross, source, (edge,))))

    def see_parameter(self, name: str, gradient: Tensor | None) -> None:
        """A parameter's whole gradient, which also has what the loss adds directly."""
        if gradient is not None and (probe := self._prober.probe(gradient)) and not probe.has_left:
            self._suspect(Crossing(None, f"{name}.grad", probe, next(clock)))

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

    def claim(self, call: ModuleCall, module: Module, tensors: _Named) -> None:
        key = self._key
        for _, tensor in tensors:
            first: Any = tensor.grad_fn
            if first is None or key in (metadata := first.metadata):
                continue
            segment = metadata[key] = Segment(call)
            self._segments.add(segment)
            segment.operations.append(first.name())
            unvisited = [first]
            while unvisited:
                node = unvisited.pop()
                edges: list[_Edge] = []
                for slot, (following, number) in enumerate(node.next_functions):
                    if following is None:
                        continue
                    if (operation := following.name()) == "torch::autograd::AccumulateGrad":
                        name = self._names.get(id(leaf := following.variable))
                        edges.append((slot, None, name) if name else self._edge_to_leaf(slot, call, module, leaf))
                    elif (owner := (metadata := following.metadata).get(key)) is None:
                        metadata[key] = segment
                        segment.operations.append(operation)
                        unvisited.append(following)
                    elif isinstance(owner, dict):
                        edges.append((slot, None, f"{owner[number]}.grad" if number in owner else _PASSED_ON))
                    elif owner is not segment:
                        edges.append((slot, owner, _PASSED_ON))
                if node is first:
                    if not isinstance(node, FunctionCtx):  # which may write over the gradients that it is given
                        segment.handles.append(node.register_hook(functools.partial(self._after_first, segment, edges)))
                        continue
                    segment.handles.append(first.register_prehook(functools.partial(self._see_totals, segment)))
                if edges:
                    segment.handles.append(node.register_hook(functools.partial(self._cross, segment, edges)))

    def _edge_to_leaf(self, slot: int, call: ModuleCall, module: Module, leaf: Tensor) -> _Edge:
        for name, tensor in own_parameters(module):  # FSDP swaps parameters for a pass
            if tensor is leaf:
                return slot, None, f"{call.module.path}.{name}.grad".lstrip(".")
        # A reentrant checkpoint recomputes from detached inputs, and hands their gradients on itself.
        return slot, self._running_segment(), _PASSED_ON

    def _after_first(self, segment: Segment, edges: Sequence[_Edge], made: _Gradients, given: _Gradients) -> None:
        self._see_totals(segment, given)
        if edges:
            self._cross(segment, edges, made)

    def _see_totals(self, segment: Segment, gradients: _Gradients) -> None:
        if is_grad_enabled():
            segment.has_second_derivative = True
        for gradient in gradients:
            if gradient is not None and (probe := self._prober.probe(gradient)):
                segment.totals.append(Crossing(None, "grad_output", probe, next(clock)))

    def _cross(self, source: Segment | None, edges: Sequence[_Edge], gradients: _Gradients, _: object = None) -> None:
        for slot, target, name in edges:
            gradient = gradients[slot]
            if gradient is None or (probe := self._prober.probe(gradient)) is None:
                continue
            crossing = Crossing(source, name, probe, next(clock))
            if target is None:
                probe.has_left = True
                self._suspect(crossing)
            else:
                target.arrivals.append(crossing)
