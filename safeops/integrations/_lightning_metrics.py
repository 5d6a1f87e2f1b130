"""Takes back what a bad batch gave to Lightning's `self.log` and to torchmetrics. It holds our private uses of both."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

_State = dict[str, Any]


class MetricsSnapshot:
    def __init__(self, trainer: Any, model: Module) -> None:
        results = trainer._results or {}  # a Metric for each logged name, whose state is replaced and never written to
        self._logged = {name: dict(result.metric_state) for name, result in results.items()}
        self._metrics = [
            (metric, metric.update_count, {name: _copy(value) for name, value in metric.metric_state.items()})
            for metric in model.modules()
            if isinstance(metric, Metric)
        ]
        self._trainer = trainer

    def restore(self) -> None:
        for name, result in (self._trainer._results or {}).items():
            # A new name stays, since every rank must reduce the same ones.
            defaults = {key: value.to(getattr(result, key)) for key, value in result._defaults.items()}
            _load(result, self._logged.get(name, defaults))
        for metric, update_count, state in self._metrics:
            if metric.update_count != update_count:
                _load(metric, state)


def is_forward_only(trainer: Any) -> bool:
    """As in the epoch that `StochasticWeightAveraging` adds, to compute batch-norm statistics."""
    return bool(trainer.fit_loop._skip_backward)


def _copy(value: Tensor | list[Any]) -> Tensor | list[Any]:
    return value.clone() if isinstance(value, Tensor) else list(value)


def _load(metric: Metric, state: _State) -> None:
    for name, value in state.items():
        setattr(metric, name, _copy(value))
    metric._forward_cache = metric._computed = None  # or the loggers would get a value for this step
