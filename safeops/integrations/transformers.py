"""Checks a run of the transformers `Trainer`.

A `TrainerCallback` is not given the trainer, cannot change a loss, and hears of neither an exception nor the start of
an evaluation. So this one finds its trainer on the stack, and wraps some methods of that one instance.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import nested_truncate

from safeops.integrations._bad_batches import BadBatch
from safeops.integrations._callback import BaseCallback, Step, withhold_gradients

__all__ = ["SafeOpsCallback"]

_Method = Callable[..., Any]
# The steps from which the Trainer averages "loss" and "train_loss". Adding one leaves a step out of the average.
_LOSS_BASELINES = ("_globalstep_last_logged", "_initial_global_step")


class SafeOpsCallback(BaseCallback, TrainerCallback):
    """Guards training, evaluation and prediction, and stops at a bad batch or skips it on every rank.

    Under gradient accumulation, a bad batch drops its whole optimizer step. The bad samples are printed when the run
    ends, and kept in `bad_samples`. `finite` and `save_to` are the options of `safeops.configure`.

    Args:
        max_skips: How many bad batches to skip, or None for no limit.
        watch: Whether a NaN or an infinity makes a batch bad too, as under `safeops.watch`.

    Raises:
        SafeOpsError: On every rank, for the first bad batch after `max_skips`.

    Examples:
        >>> import transformers
        >>> from safeops.integrations.transformers import SafeOpsCallback
        >>> trainer = transformers.Trainer(torch.nn.Linear(4, 1), callbacks=[SafeOpsCallback(max_skips=10)])
    """

    _stage: str | None = None  # of the evaluation that is running
    _is_predicting = False
    _step_loss: Tensor | float = 0.0  # what the Trainer has been given so far
    _was_step_dropped = False

    def on_init_end(self, *_: Any, **__: Any) -> None:
        self._attach()

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        trainer = self._attach()
        if trainer.is_deepspeed_enabled:
            self._refuse_to_skip("DeepSpeed")
        if "lomo" in args.optim or "layerwise" in args.optim:
            self._refuse_to_skip(f"optim={getattr(args.optim, 'value', args.optim)!r}")
        self._end_run()
        self._forget()
        self._step_loss, self._was_step_dropped = 0.0, False
        self._begin_run(state.is_world_process_zero, batches_ahead=args.gradient_accumulation_steps)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._was_step_dropped = bool(self._step and self._step.is_dropped)
        if self._was_step_dropped:
            trainer = self._attach()
            optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # beneath accelerate's
            withhold_gradients(optimizer, trainer.accelerator.scaler)
            for name in _LOSS_BASELINES:
                setattr(trainer, name, getattr(trainer, name, 0) + 1)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._step_loss = 0.0
        self._after_optimizer_step()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._end_run()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if not self._is_attached(_calling_trainer()):
            warnings.warn(
                "SafeOpsCallback was added too late to check this evaluation; pass it as Trainer(callbacks=[...])",
                stacklevel=2,
            )
            self._attach()

    def _is_attached(self, trainer: Trainer) -> bool:
        return self in vars(trainer).get("_safeops_callbacks", ())

    def _attach(self) -> Any:
        trainer = _calling_trainer()
        if not self._is_attached(trainer):
            vars(trainer).setdefault("_safeops_callbacks", []).append(self)
            self._wrap(trainer, "training_step", self._training_step)
            self._wrap(trainer, "evaluation_loop", self._evaluation_loop)
            self._wrap(trainer, "prediction_step", self._prediction_step)
            self._wrap(trainer, "predict", self._predict)
            self._wrap(trainer, "log", self._log)
            # After `add_callback`, `train` is already running by now.
            for name in ("train", "_run_epoch", "training_step"):
                if hasattr(trainer, name):
                    self._wrap(trainer, name, self._ending_the_run_on_error)
        return trainer

    def _wrap(self, trainer: Trainer, name: str, wrapper: _Method) -> None:
        method = getattr(trainer, name)

        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self not in trainer.callback_handler.callbacks:  # it was removed
                return method(*args, **kwargs)
            return wrapper(trainer, method, *args, **kwargs)

        setattr(trainer, name, wrapped)

    def _ending_the_run_on_error(self, _: Any, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            self._end_run(error)
            raise

    def _training_step(self, trainer: Any, method: _Method, /, model: Module, *args: Any, **kwargs: Any) -> Any:
        step, number = self._current_step(model), trainer.state.global_step + 1
        with self._collecting(step, "train", number, trainer.args.world_size > 1) as faults:
            loss = method(model, *args, **kwargs)
        if step.is_dropped:
            step.zero_gradients()
            loss = torch.zeros_like(loss) - self._step_loss  # takes back the step's earlier micro-batches
        if faults:
            self._skip_or_stop(BadBatch("train", number, faults))
        self._step_loss = self._step_loss + loss.nan_to_num(0, 0, 0)
        return loss

    def _log(self, _: Any, method: _Method, /, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self._was_step_dropped:
            logs.pop("grad_norm", None)
        return method(logs, *args, **kwargs)

    def _predict(self, _: Any, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        self._is_predicting = True
        try:
            return method(*args, **kwargs)
        finally:
            self._is_predicting = False

    def _evaluation_loop(self, trainer: Any, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if self._run is None:
                self._begin_run(trainer.is_world_process_zero())
                stack.push(lambda _, error, __: self._end_run(error))
            stack.callback(setattr, self, "_stage", self._stage)
            self._stage = kwargs.get("metric_key_prefix", "eval")
            return method(*args, **kwargs)

    def _prediction_step(
        self, trainer: Any, method: _Method, /, model: Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._stage is None:
            return method(model, inputs, *args, **kwargs)
        number, is_shared = trainer.state.global_step, trainer.args.world_size > 1
        with contextlib.closing(Step(model)) as step, self._collecting(step, self._stage, number, is_shared) as faults:
            outputs = method(model, inputs, *args, **kwargs)
        if not faults:
            return outputs
        self._skip_or_stop(BadBatch(self._stage, number, faults))
        _, logits, labels = outputs
        if self._is_predicting:  # each prediction must stay beside its sample
            return None, logits, labels
        if "inputs" in trainer.args.include_for_metrics:  # the loop reads them next
            inputs[getattr(trainer.model, "main_input_name", "input_ids")] = None
        if trainer.args.batch_eval_metrics and trainer.accelerator.gradient_state.end_of_dataloader:
            # Only a call for the last batch asks `compute_metrics` for its result.
            return None, *(None if each is None else nested_truncate(each, 0) for each in (logits, labels))
        return None, None, None


def _calling_trainer() -> Trainer:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(owner := frame.f_locals.get("self"), Trainer):
            return owner
        frame = frame.f_back
    raise RuntimeError("SafeOpsCallback must be called by a transformers.Trainer")
