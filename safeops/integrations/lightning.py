"""Checks a run of Lightning's `Trainer`, from the package `lightning` or `pytorch_lightning`."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from safeops import _torch_internals
from safeops._faults import ranks
from safeops._faults.errors import SafeOpsError
from safeops.integrations._bad_batches import BadBatch
from safeops.integrations._callback import BaseCallback, Step, withhold_gradients

if TYPE_CHECKING or importlib.util.find_spec("lightning") or not importlib.util.find_spec("pytorch_lightning"):
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

from safeops.integrations._lightning_metrics import MetricsSnapshot

__all__ = ["SafeOpsCallback"]


class SafeOpsCallback(BaseCallback, Callback):
    """Guards `fit`, `validate`, `test` and `predict`, and stops at a bad batch or skips it on every rank.

    Under gradient accumulation, a bad batch drops its whole optimizer step. The bad samples are printed when the run
    ends, and kept in `bad_samples`. `finite` and `save_to` are the options of `safeops.configure`.

    Args:
        max_skips: How many bad batches to skip, or None for no limit.
        watch: Whether a NaN or an infinity makes a batch bad too, as under `safeops.watch`.

    Raises:
        SafeOpsError: On every rank, for the first bad batch after `max_skips`.

    Examples:
        >>> import lightning
        >>> from safeops.integrations.lightning import SafeOpsCallback
        >>> trainer = lightning.Trainer(callbacks=[SafeOpsCallback(max_skips=10, watch=True)])
    """

    _block: contextlib.ExitStack | None = None  # the collect block, from one hook to another
    _batch: BadBatch  # whose faults that block fills in
    _metrics: MetricsSnapshot
    _unshared: list[BadBatch]
    _has_stepped = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_run()
        if stage == "fit":
            if "deepspeed" in type(trainer.strategy).__name__.lower():
                self._refuse_to_skip("DeepSpeed")
            self._forget()
        self._unshared = []
        self._begin_run(trainer.is_global_zero)  # before the loaders start to fetch

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_run()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        block, self._block = self._block, None
        try:
            if block is not None:
                block.__exit__(type(exception), exception, exception.__traceback__)
        finally:
            self._end_run(exception)

    def _end_run(self, error: BaseException | None = None) -> None:
        for name in ("_batch", "_metrics"):  # a launcher may pickle the callback for the next run
            vars(self).pop(name, None)
        super()._end_run(error)

    def _open_block(self, pl_module: Any, stage: str, number: int, all_ranks: bool) -> None:
        self._block = contextlib.ExitStack()
        if stage == "train":
            step = self._current_step(pl_module)
        else:
            step = self._block.enter_context(contextlib.closing(Step(pl_module)))
        faults = self._block.enter_context(self._collecting(step, stage, number, all_ranks))
        self._batch = BadBatch(stage, number, faults)

    def _close_block(self) -> list[SafeOpsError]:
        block, self._block = self._block, None
        if block is None:
            return []
        block.close()
        return self._batch.faults

    def _restore_metrics_after(self, pl_module: Any, hook: str) -> None:
        """The module's hook runs after every callback's, and any of them may log the batch's outputs."""
        method, metrics = getattr(pl_module, hook), self._metrics

        def then_restore(*args: Any, **kwargs: Any) -> None:
            method(*args, **kwargs)
            metrics.restore()

        self._replace_once(pl_module, hook, then_restore)

    def _replace_once(self, pl_module: Any, name: str, replacement: Callable[..., None]) -> None:
        attributes, undo = vars(pl_module), contextlib.ExitStack()
        if name in attributes:
            undo.callback(attributes.__setitem__, name, attributes[name])
        else:
            undo.callback(attributes.pop, name)

        def once(*args: Any, **kwargs: Any) -> None:
            undo.close()
            replacement(*args, **kwargs)

        attributes[name] = once
        if self._run is not None:  # an exception may come first
            self._run.push(undo)

    # Training

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None and not pl_module.automatic_optimization:
            for optimizer in trainer.optimizers:  # a module may step these behind Lightning's back
                hook = functools.partial(self._before_plain_step, trainer, pl_module)
                self._run.enter_context(optimizer.register_step_pre_hook(hook))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._metrics, self._has_stepped = MetricsSnapshot(trainer, pl_module), False
        self._open_block(pl_module, "train", trainer.global_step + 1, trainer.world_size > 1)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if not self._is_dropped_at_step(trainer, pl_module):
            return
        withhold = functools.partial(withhold_gradients, optimizer, _scaler_of(trainer))
        if not pl_module.automatic_optimization:
            withhold()
            return

        # The module's own hook comes next and may read the gradients. Clipping is the last thing before the update.
        self._replace_once(pl_module, "configure_gradient_clipping", lambda *_, **__: withhold())

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if self._end_trained_batch(trainer, pl_module):
            self._restore_metrics_after(pl_module, "on_train_batch_end")

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._block is not None:  # the module ended the epoch in the middle of a batch
            self._end_trained_batch(trainer, pl_module)

    def _end_trained_batch(self, trainer: Any, pl_module: Any) -> bool:
        """Whether its step is dropped."""
        if is_dropped := self._judge_training(pl_module):
            self._metrics.restore()
            if (scaler := _scaler_of(trainer)) is not None and pl_module.automatic_optimization:
                _torch_internals.restart_scaler_step(scaler)  # with no loss, Lightning leaves it half way
        if self._has_stepped:
            self._after_optimizer_step()
        return is_dropped

    def _before_plain_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer, *_: Any) -> None:
        if self._block is not None and self._is_dropped_at_step(trainer, pl_module):
            optimizer.zero_grad(set_to_none=True)

    def _is_dropped_at_step(self, trainer: Any, pl_module: Any) -> bool:
        was_open, self._has_stepped = self._block is not None, True
        is_dropped = self._judge_training(pl_module)
        if was_open and not pl_module.automatic_optimization:  # more passes and steps may follow in this batch
            self._open_block(pl_module, "train", self._batch.step, trainer.world_size > 1)
        return is_dropped

    def _judge_training(self, pl_module: Any) -> bool:
        """Whether the step is dropped."""
        faults, step = self._close_block(), self._step
        if step is None or not step.is_dropped:
            return False
        step.zero_gradients()
        if faults:
            self._skip_or_stop(self._batch)
        return True

    # Evaluation. Ranks may have different numbers of batches, so they meet only at its end.

    def _begin_evaluated_batch(
        self, stage: str, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._metrics = MetricsSnapshot(trainer, pl_module)
        stage = f"{stage}/{dataloader_idx}" if dataloader_idx else stage
        self._open_block(pl_module, stage, trainer.global_step, all_ranks=False)

    def _end_evaluated_batch(self, hook: str, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if self._judge_evaluated():
            self._restore_metrics_after(pl_module, hook)
        if trainer.world_size == 1:
            self._end_evaluation(trainer, pl_module)

    def _end_evaluation(self, trainer: Any, pl_module: Any) -> None:
        self._judge_evaluated()  # the module may have ended the epoch in the middle of a batch
        found, self._unshared = self._unshared, []
        self._skip_or_stop(*(ranks.of_every_rank(found, None) if trainer.world_size > 1 else found))

    def _judge_evaluated(self) -> bool:
        """Whether a batch was running, and is bad."""
        if not self._close_block():
            return False
        self._metrics.restore()
        self._unshared.append(self._batch)
        return True

    on_validation_batch_start = functools.partialmethod(_begin_evaluated_batch, "validation")
    on_validation_batch_end = functools.partialmethod(_end_evaluated_batch, "on_validation_batch_end")
    on_test_batch_start = functools.partialmethod(_begin_evaluated_batch, "test")
    on_test_batch_end = functools.partialmethod(_end_evaluated_batch, "on_test_batch_end")
    on_predict_batch_start = functools.partialmethod(_begin_evaluated_batch, "predict")
    on_predict_batch_end = functools.partialmethod(_end_evaluated_batch, "on_predict_batch_end")
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_evaluation


def _scaler_of(trainer: Any) -> GradScaler | None:
    return getattr(trainer.precision_plugin, "scaler", None)
