"""What the callbacks of every framework share: the options, the blocks, and the fate of a step."""

from __future__ import annotations

import contextlib
import operator
import sys
import threading
from collections.abc import Iterator
from typing import Any

from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from safeops import _torch_internals, _watch
from safeops._faults import batches, blocks, buffers
from safeops._faults.errors import SafeOpsError, add_note
from safeops._faults.settings import Finite, ScopeName
from safeops._guard import guard, switched_on
from safeops.integrations._bad_batches import BadBatch, BadBatches


class Step:
    """One optimizer step with all its micro-batches, or one batch of an evaluation.

    A bad micro-batch has added to the gradients by the time it is known, so the whole step is dropped.
    """

    def __init__(self, model: Module) -> None:
        self.is_dropped = False
        self._model, self._buffers = model, buffers.Snapshot(model)

    def drop(self) -> None:
        self.is_dropped = True
        self._buffers.restore()

    def zero_gradients(self) -> None:
        """So that later micro-batches and clipping, which still run, meet no NaN."""
        self._model.zero_grad(set_to_none=False)

    def close(self) -> None:
        self._buffers.close()


def withhold_gradients(optimizer: Optimizer, scaler: GradScaler | None) -> None:
    """Makes the coming step do nothing: with zeros in place of None, momentum and weight decay would still act."""
    has_gradients = any(each.grad is not None for group in optimizer.param_groups for each in group["params"])
    if has_gradients and scaler is not None and scaler.is_enabled():  # it must see some, and NaNs would lower its scale
        optimizer.zero_grad(set_to_none=False)
        _torch_internals.restart_scaler_step(scaler)
        scaler.unscale_(optimizer)
    optimizer.zero_grad(set_to_none=True)


class BaseCallback:
    _run: contextlib.ExitStack | None = None
    _step: Step | None = None
    _scope: ScopeName = "process"
    _HELD_BY_A_RUN: tuple[str, ...] = ("_run", "_step")

    def __init__(
        self,
        *,
        max_skips: int | None = 0,
        watch: bool = False,
        finite: Finite | None = None,
        save_to: blocks.Folder = None,
    ) -> None:
        if not isinstance(watch, bool):
            raise TypeError(f"SafeOpsCallback(): argument 'watch' must be True or False, not {type(watch).__name__}")
        guard(finite=finite, save_to=save_to)  # refuses a misspelling here, not when the run begins
        self._max_skips, self._watches = _validated_limit(max_skips), watch
        self._finite, self._save_to = finite, save_to
        self._is_main_rank = True
        self._forget()

    def __getstate__(self) -> dict[str, Any]:
        """A loader's spawned workers get the trainer and its callbacks, if the collate function can reach them."""
        return {name: value for name, value in vars(self).items() if name not in self._HELD_BY_A_RUN}

    @property
    def bad_samples(self) -> dict[str, list[Any]]:
        """For each stage, such as `"train"`, the keys of its bad samples in the order that they were found."""
        return {stage: list(keys) for stage, keys in self._bad.samples.items()}

    @property
    def faults(self) -> list[SafeOpsError]:
        """Those of each bad batch, without batches that only repeat known samples."""
        return [fault for batch in self._bad.batches for fault in batch.faults]

    @property
    def skipped_steps(self) -> int:
        """How many optimizer steps were dropped."""
        return self._skipped_steps

    def _forget(self) -> None:
        self._bad, self._skipped_steps, self._has_summary_due = BadBatches(), 0, False

    def _begin_run(self, is_main_rank: bool, batches_ahead: int = 0, has_replica_threads: bool = False) -> None:
        self._is_main_rank = is_main_rank
        # Runs on other threads, such as a search's trials, must not take each other's faults.
        is_alone = threading.current_thread() is threading.main_thread()
        self._scope = "process" if is_alone or has_replica_threads else "thread"
        with contextlib.ExitStack() as stack:
            stack.callback(self._summarize)
            stack.enter_context(batches.noting(batches_ahead))
            stack.enter_context(switched_on())  # for threads that the model starts, whatever the scope
            stack.enter_context(guard(finite=self._finite, save_to=self._save_to, scope=self._scope))
            if self._watches:
                stack.enter_context(_watch.watch(scope=self._scope))
            stack.callback(self._end_step)
            self._run = stack.pop_all()

    def _end_run(self, error: BaseException | None = None) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    def _current_step(self, model: Module) -> Step:
        if self._step is None:
            self._step = Step(model)
        return self._step

    def _end_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.close()

    def _after_optimizer_step(self) -> None:
        self._skipped_steps += bool(self._step and self._step.is_dropped)
        self._end_step()
        if self._watches:  # a NaN that the step itself made must stop the run before a checkpoint is saved
            blocks.check()

    @contextlib.contextmanager
    def _collecting(self, step: Step, stage: str, number: int, all_ranks: bool) -> Iterator[list[SafeOpsError]]:
        """Drops the step if the block has a fault."""
        faults: list[SafeOpsError] = []
        try:
            with blocks.collect(all_ranks=all_ranks, scope=self._scope) as faults:
                yield faults
        except BaseException as error:
            if faults:  # which may well be why the program failed
                add_note(error, f"safeops: earlier in this batch:\n{faults[0]}")
            if found := faults + [error] * isinstance(error, SafeOpsError):
                self._record(BadBatch(stage, number, found))  # type: ignore[arg-type]
                step.drop()
            raise
        if faults or step.is_dropped:
            step.drop()

    def _record(self, batch: BadBatch) -> bool:
        self._has_summary_due = True
        return self._bad.add(batch)

    def _skip_or_stop(self, *found: BadBatch) -> None:
        """Every rank calls this with the same batches, and so decides alike."""
        news = [batch for batch in found if self._record(batch)]
        for fault in (fault for batch in found for fault in batch.faults):
            if fault.origin and fault.origin.phase == "step":
                add_note(fault, "safeops: SafeOpsCallback cannot skip this, since it is in the weights")
                raise fault
        if found and self._max_skips is not None and len(self._bad.batches) > self._max_skips:
            stage, step, (fault, *others) = (news or found)[-1]
            fault.others += tuple(others)
            limit = f"that is bad batch {len(self._bad.batches):,}, and max_skips is {self._max_skips:,}"
            add_note(fault, f"safeops: SafeOpsCallback stopped the run ({stage}, step {step}): {limit}")
            raise fault
        for stage, step, faults in news:
            self._print(f"safeops: going on past a bad batch ({stage}, step {step}): {faults[0]}")

    def _refuse_to_skip(self, culprit: str) -> None:
        if self._max_skips != 0:
            raise ValueError(
                f"SafeOpsCallback cannot skip a batch with {culprit}, whose update it cannot hold back; "
                "pass max_skips=0 to stop at the first fault"
            )

    def _summarize(self) -> None:
        if self._has_summary_due:
            self._has_summary_due = False
            self._print(self._bad.summary(self._skipped_steps))

    def _print(self, text: str) -> None:
        if self._is_main_rank:
            sys.stderr.write(f"{text}\n")
            sys.stderr.flush()


def _validated_limit(max_skips: Any) -> int | None:
    if max_skips is None:
        return None
    message = f"SafeOpsCallback(): max_skips must be a number of batches, or None for no limit, but is {max_skips!r}"
    if isinstance(max_skips, bool) or not hasattr(max_skips, "__index__"):
        raise TypeError(message)
    if max_skips < 0:
        raise ValueError(message)
    return operator.index(max_skips)
