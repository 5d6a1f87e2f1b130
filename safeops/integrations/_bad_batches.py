"""The record of a run's bad batches, and its text."""

from __future__ import annotations

from typing import Any, NamedTuple

from safeops._faults.errors import SafeOpsError


class BadBatch(NamedTuple):
    stage: str  # stands for the data set, since two of them may use the same keys
    step: int
    faults: list[SafeOpsError]


class BadBatches:
    """Without those that only repeat known samples, as each later epoch and evaluation does."""

    def __init__(self) -> None:
        self.batches: list[BadBatch] = []
        self.samples: dict[str, list[Any]] = {}
        self._lines: list[str] = []
        self._known: set[tuple[str, str]] = set()  # by repr, since a key need not be hashable

    def add(self, batch: BadBatch) -> bool:
        """Whether it is new."""
        stage, step, faults = batch
        named = [(key, fault) for fault in faults for key in fault.samples]
        lines = [] if named else [f"{stage}, step {step}, no sample is known: {_headline(faults[0])}"]
        for key, fault in named:
            if (stage, repr(key)) not in self._known:
                self._known.add((stage, repr(key)))
                self.samples.setdefault(stage, []).append(key)
                lines.append(f"{stage}, sample {key!r}: {_headline(fault)}")
        if lines:
            self.batches.append(batch)
            self._lines += lines
        return bool(lines)

    def summary(self, skipped_steps: int) -> str:
        batches = "1 bad batch" if len(self.batches) == 1 else f"{len(self.batches):,} bad batches"
        steps = "1 optimizer step" if skipped_steps == 1 else f"{skipped_steps:,} optimizer steps"
        return "\n  ".join([f"safeops: found {batches}" + f", and skipped {steps}" * bool(skipped_steps), *self._lines])


def _headline(fault: SafeOpsError) -> str:
    return str(fault).partition("\n")[0]
