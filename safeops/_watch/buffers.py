"""Finds the buffers that a pass has poisoned. No optimizer guards them, and they are saved with the model."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from torch.nn import Module

from safeops._faults.location import shown_path
from safeops._native import library
from safeops._torch_internals import local_part, own_buffers
from safeops._watch import tape
from safeops._watch.records import Sink, Suspect
from safeops._watch.tape import Cause, Found, Value


class _Tracked(NamedTuple):
    module: weakref.ref[Module]
    prefix: str  # of its buffers' names
    placeholders: set[Cause]  # what they held before they were watched


class BufferRecorder:
    def __init__(self) -> None:
        self._modules: dict[int, _Tracked] = {}
        self._first_looks: list[tuple[Value, set[Cause]]] = []  # with the placeholders that each will add to
        self._named: dict[str | None, Set[Cause]] = {}

    def knows(self, module: Module) -> bool:
        known = self._modules.get(id(module))
        return known is not None and known.module() is module

    def track(self, outermost: Module) -> None:
        """Before it runs."""
        for path, module in outermost.named_modules():
            known = self._modules.get(id(module))
            if known and known.module() is module:
                placeholders = known.placeholders
            else:
                placeholders = set()
                looks = filter(None, (tape.look(buffer) for _, buffer in own_buffers(module)))
                self._first_looks += [(value, placeholders) for value in looks]
            shown = shown_path(path)
            self._modules[id(module)] = _Tracked(weakref.ref(module), shown and f"{shown}.", placeholders)

    def keep_only(self, models: Sequence[Module]) -> None:
        kept = {id(module) for model in models for module in model.modules()}
        self._modules = {key: known for key, known in list(self._modules.items()) if key in kept}

    def written(self) -> Iterator[tuple[str, Module, Value]]:
        """Those that may not be finite, each with its name and its module."""
        for key, (reference, prefix, _) in list(self._modules.items()):
            if (module := reference()) is None:
                self._modules.pop(key, None)
                continue
            for name, buffer in own_buffers(module):
                if value := library.look_if_written(local_part(buffer)):
                    yield prefix + name, module, value

    def poisoned(self, suspects: Sequence[Suspect], harmful: Set[Cause]) -> list[tuple[Suspect, Found]]:
        """After a wait. Each is named once for each cause. `harmful` has the causes that did harm elsewhere."""
        looks, self._first_looks = self._first_looks, []
        self._first_looks += [look for look in looks if not look[0].is_resolved()]  # another thread's
        for value, causes in looks:
            causes.update(found.birth.cause for found in tape.found_in(value))
        tracked = list(self._modules.values()) if suspects else []
        placeholders = set().union(*(each.placeholders for each in tracked))
        # One that has been put back may be poisoned anew by the same tensor, as in the next epoch.
        self._named = {each.name: self._named[each.name] for each in suspects if each.name in self._named}
        poisoned = []
        for suspect in suspects:
            held = [found for found in suspect.harm() if found.birth.cause not in placeholders]
            bad = [found for found in held if found.birth.cause in harmful or _is_poison(found, suspect)]
            if news := [found for found in bad if found.birth.cause not in self._named.get(suspect.name, ())]:
                self._named[suspect.name] = {found.birth.cause for found in bad}
                poisoned.append((suspect, news[0]))
        return poisoned


def _is_poison(found: Found, suspect: Suspect) -> bool:
    """Modules also keep masks, caches, and the infinity that a running minimum starts from."""
    origin = found.birth.origin
    if suspect.sink is Sink.CACHE or origin.is_constant or origin.call.kind == "unwritten":
        return False
    if math.isnan(found.birth.value):
        return not origin.is_foreign or bool(origin.memory.shape)  # or else it is `torch.tensor(nan)`
    return found.birth.value > 0 and not origin.is_foreign
