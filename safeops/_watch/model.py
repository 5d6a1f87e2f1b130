"""What `watch(model)` has seen at the boundaries of its modules."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.nn import Module

from safeops._faults.location import shown_path
from safeops._watch import tape
from safeops._watch.backward import GradientRecorder
from safeops._watch.forward import ForwardRecorder
from safeops._watch.records import Label, ModuleCall, Side, Sighting, Sink

if TYPE_CHECKING:
    from safeops._watch.session import Session


class Hook:
    """A copy or a pickle of the model gets one that does nothing."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not is_compiling() and self._function and not is_tracing():
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


def labels_of(model: Module) -> dict[Module, Label]:
    return {
        module: Label(shown_path(path), weakref.ref(module), type(model).__name__)
        for path, module in model.named_modules()
    }


class WatchedModel:
    def __init__(self, model: Module, session: Session) -> None:
        self.model, self.session = model, session
        self.labels = labels_of(model)
        self.label = self.labels[model]
        self.sightings: list[Sighting] = []
        self.last_pass = -1  # as the backward passes that had ended by then
        self._gradients = GradientRecorder(self)
        self.forward = ForwardRecorder(self, self._gradients)

    def close(self) -> None:
        self._gradients.close()

    def begin_pass(self) -> None:
        self.session.begin_pass()
        self.last_pass = self.session.backward_passes

    def sight(self, call: ModuleCall, side: Side, tensors: Sequence[tuple[str, Tensor]], time: int) -> list[Sighting]:
        is_from_outside = side is Side.PARAMETER or (side is Side.INPUT and call.parent is None)
        sightings = []
        for name, tensor in tensors:
            if value := tape.look(tensor, distrusts_host=is_from_outside):
                sightings.append(Sighting(time, side, call, name, value))
        self.sightings += sightings
        return sightings

    def suspect(self, sink: Sink, sightings: list[Sighting]) -> None:
        for sighting in sightings:
            self.session.suspect(sink, sighting.value, name=sighting.name, models=(self.label,))
