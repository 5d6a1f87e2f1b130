"""The recipes that need a training framework. Those in docs/recipes.md itself run with the other docs."""

import pytest
import torch

from tests.support import NAN, assert_equal, fields

pytestmark = pytest.mark.slow


def test_lightning():
    from examples.with_lightning import fit

    good = [(1, 0.5), (2, 1.0), (6, 0.0), (7, 2.0)]
    model = fit([*good[:2], (99, 0.0), (3, 1.0), (4, NAN), (5, 0.0), *good[2:]])
    assert [fields(fault, "op", "module", "argument") for fault in model.skipped] == [
        ("embedding", "net.0", "input"),
        ("watch", "", "targets"),
    ]
    assert_equal(model.state_dict(), fit(good).state_dict())
    assert not torch.equal(model.net[1].bias, fit(good[:2]).net[1].bias)


def test_the_transformers_trainer():
    from examples.with_trainer import train

    trainer = train([[1, 2, 3], [4, 50, 6], [7, 8, 9]])
    assert [fields(fault, "module", "value") for fault in trainer.skipped] == [("transformer.wte", 50)]
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {2}
    assert train([[4, 50, 6]]).optimizer.state == {}


def test_the_transformers_trainer_with_a_scaler(monkeypatch):
    from examples import with_trainer

    class Scaled(with_trainer.SkippingTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.accelerator.scaler = torch.amp.GradScaler(self.args.device.type, init_scale=4)

    monkeypatch.setattr(with_trainer, "SkippingTrainer", Scaled)
    trainer = with_trainer.train([[1, 2, 3], [4, 50, 6], [7, 8, 9]])
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {2}
    assert trainer.accelerator.scaler.get_scale() == 2
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
