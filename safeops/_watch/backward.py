"""Notes each gradient that passes from one module's autograd nodes to another's, or to a parameter.

Hooks on modules or tensors would not do: the first kind refuses in-place activations, and the second
is lost when a view is changed in place. So at each module boundary, the nodes made since the last one
are claimed as a segment for the module that was running, and those with an edge out of it are hooked.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from safeops import _torch_internals
from safeops._torch_internals import own_parameters
from safeops._watch.records import Label, ModuleCall, Side, Sink, clock

if TYPE_CHECKING:
    from safeops._watch.model import WatchedModel


class Segment:
    """The autograd nodes that one module's own code made, between two module boundaries."""

    __slots__ = ("__weakref__", "call", "handles")

    def __init__(self, call: ModuleCall) -> None:
        self.call = call
        self.handles: list[RemovableHandle] = []


_Named = Sequence[tuple[str, Tensor]]
_Gradients = Sequence[Tensor | None]
# A slot among the gradients that a hook is given, the segment that it goes to (None: it leaves the model), and a name.
_Edge = tuple[int, Segment | None, str]
_PASSED_ON = "grad_input"


class GradientRecorder:
    """A node's metadata holds its segment, or else, if it is outside the model, a name for each of its outputs."""

    def __init__(self, watched: WatchedModel) -> None:
        self._watched = watched
        self._key = object()
        self._names = {id(parameter): f"{name}.grad" for name, parameter in watched.model.named_parameters()}
        self._segments: weakref.WeakSet[Segment] = weakref.WeakSet()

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
        for name, tensor in inputs:
            self._mark_outside(name, tensor)

    def end_pass(self, call: ModuleCall, outputs: _Named) -> None:
        source = self._running_segment() if call.is_recomputed else None
        for name, tensor in outputs:
            node = tensor.grad_fn
            if node is not None and isinstance(segment := node.metadata.get(self._key), Segment):  # type: ignore[attr-defined]
                edge = (tensor.output_nr, segment, _PASSED_ON if source else f"grad_{name}")
                giver = (source.call, Side.GRADIENT_MADE) if source else (call, Side.GRADIENT_OF_LOSS)
                segment.handles.append(node.register_prehook(functools.partial(self._cross, *giver, (edge,))))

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
            unvisited = [first]
            while unvisited:
                node = unvisited.pop()
                edges: list[_Edge] = []
                for slot, (following, number) in enumerate(node.next_functions):
                    if following is None:
                        continue
                    if following.name() == "torch::autograd::AccumulateGrad":
                        name = self._names.get(id(leaf := following.variable))
                        edges.append((slot, None, name) if name else self._edge_to_leaf(slot, call, module, leaf))
                    elif (owner := (metadata := following.metadata).get(key)) is None:
                        metadata[key] = segment
                        unvisited.append(following)
                    elif isinstance(owner, dict):
                        edges.append((slot, None, f"{owner[number]}.grad" if number in owner else _PASSED_ON))
                    elif owner is not segment:
                        edges.append((slot, owner, _PASSED_ON))
                if node is first:
                    if not isinstance(node, FunctionCtx):  # which may write over the gradients that it is given
                        segment.handles.append(node.register_hook(functools.partial(self._after_first, call, edges)))
                        continue
                    segment.handles.append(first.register_prehook(functools.partial(self._see_totals, call)))
                if edges:
                    cross = functools.partial(self._cross, call, Side.GRADIENT_MADE, edges)
                    segment.handles.append(node.register_hook(cross))

    def _edge_to_leaf(self, slot: int, call: ModuleCall, module: Module, leaf: Tensor) -> _Edge:
        for name, tensor in own_parameters(module):  # FSDP swaps parameters for a pass
            if tensor is leaf:
                return slot, None, f"{call.module.path}.{name}.grad".lstrip(".")
        # A reentrant checkpoint recomputes from detached inputs, and hands their gradients on itself.
        return slot, self._running_segment(), _PASSED_ON

    def _after_first(self, call: ModuleCall, edges: Sequence[_Edge], made: _Gradients, given: _Gradients) -> None:
        self._see_totals(call, given)
        self._cross(call, Side.GRADIENT_MADE, edges, made)

    def _see_totals(self, call: ModuleCall, gradients: _Gradients) -> None:
        named = [("grad_output", gradient) for gradient in gradients if gradient is not None]
        self._watched.sight(call, Side.GRADIENT_GIVEN, named, next(clock))

    def _cross(
        self, call: ModuleCall, side: Side, edges: Sequence[_Edge], gradients: _Gradients, _: object = None
    ) -> None:
        for slot, target, name in edges:
            if (gradient := gradients[slot]) is not None:
                sightings = self._watched.sight(call, side, [(name, gradient)], next(clock))
                if sightings and target is None:
                    self._watched.suspect(Sink.GRADIENT, sightings)
