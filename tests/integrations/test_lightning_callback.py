"""SafeOpsCallback in a real Lightning Trainer."""

import copy
import functools
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner

from safeops.integrations.lightning import SafeOpsCallback
from tests.integrations.leftovers import assert_everything_is_off
from tests.integrations.lightning_runs import QUIET, Classifier, fit, loader, make_trainer
from tests.support import assert_equal, fault_of, fields, run_script

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:You defined a `validation_step`",
    "ignore:`training_step` returned `None`",
)


@pytest.fixture(autouse=True)
def _nothing_stays_on():
    yield
    assert_everything_is_off()


def assert_same_training(trainer, stock):
    assert_equal(trainer.lightning_module.state_dict(), stock.lightning_module.state_dict())
    for ours, theirs in zip(trainer.optimizers, stock.optimizers, strict=True):
        assert_equal(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert vars(trainer.lightning_module).keys() == vars(stock.lightning_module).keys()


@pytest.mark.parametrize("watch", [False, True])
def test_a_healthy_run_is_stock(watch, capsys):
    callback, options = SafeOpsCallback(watch=watch), {"accumulate_grad_batches": 2, "max_epochs": 2}
    trainer, stock = (fit(Classifier(), (loader(20), loader(8)), *each, **options) for each in ([callback], []))
    assert_same_training(trainer, stock)
    assert trainer.logger.values == stock.logger.values
    assert (callback.faults, "safeops" in capsys.readouterr().err) == ([], False)


def test_a_nan_batch_leaves_batch_norm_and_the_logs_as_they_were(tmp_path, capsys):
    callback = SafeOpsCallback(max_skips=3, watch=True)
    trainer = fit(Classifier(), loader(24, nans=[1, 22], bad_labels=[9]), callback, max_epochs=2)
    stock = fit(Classifier(), loader(24, without=[*range(4), *range(8, 12), *range(20, 24)]), max_epochs=2)
    assert_same_training(trainer, stock)
    assert trainer.logger.values == stock.logger.values
    assert {name: len(values) for name, values in stock.logger.values.items()} == {
        "loss_step": 6,
        "loss_epoch": 2,
        "size": 2,
    }
    assert (callback.bad_samples, callback.skipped_steps) == ({"train": [1, 9, 22]}, 6)
    assert re.findall(r"  train, sample (\d+)", capsys.readouterr().err) == ["1", "9", "22"]
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_equal(
        torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"], stock.lightning_module.state_dict()
    )
    assert pickle.loads(pickle.dumps(callback)).bad_samples == callback.bad_samples


def test_faults_on_each_device(device):
    """A GPU's are read later."""
    callback = SafeOpsCallback(max_skips=2, watch=True)
    trainer = fit(Classifier(torch.optim.SGD), loader(16, nans=[1], bad_labels=[9]), callback, accelerator=device)
    stock = fit(Classifier(torch.optim.SGD), loader(16, without=[*range(4), *range(8, 12)]), accelerator=device)
    assert callback.bad_samples == {"train": [1, 9]}
    torch.testing.assert_close(trainer.model.state_dict(), stock.model.state_dict())


class ReadsGradients(Classifier):
    def on_before_optimizer_step(self, optimizer):
        self.log("norm", sum(parameter.grad.norm() for parameter in self.parameters()))


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_accumulation_drops_the_whole_step(algorithm):
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1, "gradient_clip_algorithm": algorithm}
    callback = SafeOpsCallback(max_skips=4, watch=True)
    trainer = fit(ReadsGradients(), loader(60, nans=[12, 29, 47], bad_labels=[21]), callback, **options)
    stock = fit(ReadsGradients(), loader(60, without=range(12, 48)), **options)
    assert_same_training(trainer, stock)
    assert (callback.bad_samples, callback.skipped_steps, len(callback.faults)) == ({"train": [12, 21, 29, 47]}, 3, 4)
    for name in ("norm", "loss_step"):
        assert trainer.logger.values[name] == stock.logger.values[name]


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_keeps_its_scale(fused):
    def train(batches, *callbacks):
        plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))
        return fit(Classifier(functools.partial(torch.optim.AdamW, fused=fused)), batches, *callbacks, plugins=[plugin])

    trainer = train(loader(12, nans=[5]), SafeOpsCallback(max_skips=1, watch=True))
    assert_same_training(trainer, train(loader(12, without=range(4, 8))))
    assert trainer.precision_plugin.scaler.get_scale() == 4


def test_a_scaler_with_a_bad_batch_that_returns_no_loss():
    class Careful(Classifier):
        def training_step(self, batch):
            return loss if (loss := self.loss(batch)).isfinite() else None

    plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))
    callback = SafeOpsCallback(max_skips=3, finite="nan")
    trainer = fit(Careful(), loader(24, nans=[0, 4, 13]), callback, plugins=[plugin], accumulate_grad_batches=2)
    assert callback.skipped_steps == 2
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {1}


def test_what_later_hooks_log_of_a_bad_batch_is_taken_back():
    class LogsLate(Classifier):
        def on_train_batch_end(self, outputs, *_):
            self.log("late", outputs["loss"], on_epoch=True)

        def on_validation_batch_end(self, outputs, batch, *_):
            self.log("late_mean", batch[0].mean())

    trainer = fit(LogsLate(), (loader(12, nans=[5]),) * 2, SafeOpsCallback(max_skips=2, watch=True))
    stock = fit(LogsLate(), (loader(12, without=range(4, 8)),) * 2)
    assert_same_training(trainer, stock)
    assert trainer.logger.values == stock.logger.values
    assert {"late_step", "late_epoch", "late_mean"} <= trainer.logger.values.keys()


def test_it_refuses_to_skip_under_deepspeed():
    class DeepSpeedLike(lightning.pytorch.strategies.SingleDeviceStrategy):
        pass

    with pytest.raises(ValueError, match="cannot skip a batch with DeepSpeed"):
        fit(Classifier(), loader(4), SafeOpsCallback(max_skips=1), strategy=DeepSpeedLike())


def test_an_optimizer_that_calls_its_closure_again():
    optimizer = functools.partial(torch.optim.LBFGS, max_iter=3)
    trainer = fit(Classifier(optimizer), loader(12, bad_labels=[5]), SafeOpsCallback(max_skips=1))
    stock = fit(Classifier(optimizer), loader(12, without=range(4, 8)))
    assert_equal(trainer.lightning_module.state_dict(), stock.lightning_module.state_dict())


class TwoOptimizers(Classifier):
    def __init__(self, is_wrapped=True, rate=0.1):
        super().__init__()
        self.automatic_optimization, self.is_wrapped, self.rate = False, is_wrapped, rate

    def training_step(self, batch):
        for optimizer in self.optimizers(use_pl_optimizer=self.is_wrapped):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters(), self.rate) for part in (self.net[:2], self.net[2])]


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_manual_optimization(is_wrapped):
    callback = SafeOpsCallback(max_skips=2, watch=True)
    trainer = fit(TwoOptimizers(is_wrapped), loader(16, nans=[5], bad_labels=[8]), callback)
    assert_same_training(trainer, fit(TwoOptimizers(is_wrapped), loader(16, without=range(4, 12))))
    assert callback.bad_samples == {"train": [5, 8]}


@pytest.mark.parametrize(
    "make",
    [lambda: TwoOptimizers(rate=torch.inf), lambda: Classifier(lambda each, lr: torch.optim.AdamW(each, torch.inf))],
)
def test_a_nan_that_the_step_makes_is_never_skipped(make):
    assert fault_of(fit, make(), loader(8), SafeOpsCallback(max_skips=None, watch=True)).origin.phase == "step"


@pytest.mark.parametrize(
    ("max_skips", "sample", "without"), [(0, 5, range(4, 20)), (1, 13, [4, 5, 6, 7, *range(12, 20)])]
)
def test_it_stops_past_the_limit_with_the_model_intact(max_skips, sample, without):
    model = Classifier()
    fault = fault_of(fit, model, loader(20, bad_labels=[5, 13]), SafeOpsCallback(max_skips=max_skips))
    assert fields(fault, "op", "samples") == ("cross_entropy", (sample,))
    assert_equal(model.state_dict(), fit(Classifier(), loader(20, without=without)).model.state_dict())


def test_validation_leaves_a_bad_batch_out():
    callback, bad = (
        SafeOpsCallback(max_skips=3, watch=True),
        [loader(12, nans=[1], bad_labels=[9]), loader(8, bad_labels=[5])],
    )
    trainer = fit(Classifier(), (loader(8), bad), callback, max_epochs=2)
    clean = [loader(12, without=[0, 1, 2, 3, 8, 9, 10, 11]), loader(8, without=range(4, 8))]
    assert trainer.logger.values == fit(Classifier(), (loader(8), clean), max_epochs=2).logger.values
    assert len(trainer.logger.values["val_loss/dataloader_idx_1"]) == 2
    assert callback.bad_samples == {"validation": [1, 9], "validation/1": [5]}


@pytest.mark.parametrize(("method", "stage"), [("validate", "validation"), ("test", "test")])
def test_evaluation_alone(method, stage):
    def evaluate(batches, *callbacks):
        return getattr(make_trainer(*callbacks), method)(Classifier(), batches, verbose=False)

    callback = SafeOpsCallback(max_skips=1)
    assert evaluate(loader(12, bad_labels=[5]), callback) == evaluate(loader(12, without=range(4, 8)))
    assert callback.bad_samples == {stage: [5]}
    assert fault_of(evaluate, loader(12, bad_labels=[5]), SafeOpsCallback()).samples == (5,)


def test_predictions_stay_beside_their_samples():
    callback = SafeOpsCallback(max_skips=1, watch=True)
    assert_equal(*(make_trainer(*each).predict(Classifier(), loader(12, nans=[5])) for each in ([callback], [])))
    assert callback.bad_samples == {"predict": [5]}


def test_a_module_may_end_the_epoch_early_or_return_no_loss():
    class Impatient(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            return loss if batch_idx else None

    callback = SafeOpsCallback(max_skips=1)
    fit(Impatient(), loader(16, bad_labels=[1]), callback, max_epochs=2)
    assert (callback.bad_samples, callback.skipped_steps) == ({"train": [1]}, 2)


def test_an_error_after_a_fault_shows_that_fault():
    class Failing(Classifier):
        def on_after_backward(self):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as caught:
        fit(Failing(), loader(4, bad_labels=[1]), SafeOpsCallback(watch=True))
    assert "target[1] is 3" in caught.value.__notes__[0]


@pytest.mark.slow
@pytest.mark.parametrize("absent", [[], ["lightning"]])
def test_the_package_pytorch_lightning(absent):
    result = run_script(f"""
        import sys
        sys.modules.update(dict.fromkeys({absent}))
        import pytorch_lightning, torch
        from safeops.integrations.lightning import SafeOpsCallback

        class Model(pytorch_lightning.LightningModule):
            def predict_step(self, ids):
                return torch.ones(3)[ids]

        callback = SafeOpsCallback(max_skips=1)
        trainer = pytorch_lightning.Trainer(callbacks=[callback], logger=False, **{QUIET})
        trainer.predict(Model(), torch.utils.data.DataLoader([0, 1, 3, 2], batch_size=2))
        print(callback.bad_samples)
    """)
    assert result.stdout == "{'predict': [2]}\n", result.stderr


@pytest.mark.parametrize("is_on_main_thread", [False, True])
def test_runs_on_two_threads_keep_their_own_faults(is_on_main_thread):
    together = threading.Barrier(2, timeout=60)

    class InStep(Classifier):
        def training_step(self, batch):
            together.wait()
            loss = self.loss(batch)
            together.wait()
            return loss

    def run(**corrupt):
        callback = SafeOpsCallback(max_skips=None, watch=True)
        fit(InStep(), loader(24, **corrupt), callback)
        return callback.bad_samples, callback.skipped_steps

    with ThreadPoolExecutor(2) as pool:
        other = pool.submit(run, bad_labels=[1, 9], nans=[17])
        corrupt = {"bad_labels": [5, 13], "nans": [21]}
        own = run(**corrupt) if is_on_main_thread else pool.submit(run, **corrupt).result()
    assert (other.result(), own) == (({"train": [1, 9, 17]}, 3), ({"train": [5, 13, 21]}, 3))


def test_weight_averaging_gets_the_statistics_of_the_good_batches():
    def train(data, *callbacks):
        averaging = StochasticWeightAveraging(0.1, swa_epoch_start=1, annealing_epochs=1)
        return fit(Classifier(), data, *callbacks, averaging, max_epochs=2).lightning_module.state_dict()

    callback = SafeOpsCallback(max_skips=1, watch=True)
    assert_equal(train(loader(16, nans=[5]), callback), train(loader(16, without=range(4, 8))))


def test_a_search_for_the_learning_rate_that_fails_leaves_nothing_on(tmp_path):
    model, trainer = Classifier(), make_trainer(SafeOpsCallback(), default_root_dir=tmp_path)
    assert fault_of(lambda: Tuner(trainer).lr_find(model, loader(16, bad_labels=[9]), update_attr=False)).value == 3
    assert "on_exception" not in vars(trainer.strategy)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_run_can_be_copied_just_after_a_bad_batch(clone):
    callback, copies = SafeOpsCallback(max_skips=1), []

    class Copying(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            copies.append(clone((module, callback, trainer.strategy.on_exception)))

    model = Classifier()
    model.training_step = model.loss  # a logged metric keeps its graph, which cannot be copied
    fit(model, loader(8, bad_labels=[5]), callback, Copying())
    module, its_callback, _ = copies[-1]
    assert (module.on_train_batch_end.__self__, its_callback.bad_samples) == (module, {"train": [5]})
