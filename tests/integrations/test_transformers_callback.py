"""SafeOpsCallback in a real transformers Trainer."""

import copy
import re
import weakref

import pytest
import torch
import transformers
from torch import nn

import safeops
from safeops._faults import batches
from safeops._guard import switch
from safeops.integrations.transformers import SafeOpsCallback
from tests.integrations.leftovers import assert_everything_is_off
from tests.integrations.trainer_runs import (
    fine_tune_with_three_corrupt_samples,
    language_model,
    logged,
    make_trainer,
    sentences,
)
from tests.support import NAN, assert_equal, fault_of, fields


class Regressor(nn.Module):
    main_input_name = "features"

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def forward(self, features, labels):
        predictions = self.net(features).squeeze(1)
        return {"loss": nn.functional.mse_loss(predictions, labels), "predictions": predictions}


def measurements(count, nans=()):
    values = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    values[list(nans), 1] = NAN
    return [{"features": row[:3], "labels": row[3]} for row in values]


@pytest.fixture(autouse=True)
def _nothing_stays_on():
    yield
    assert_everything_is_off()


def test_lora_with_accumulation_checkpointing_and_clipping(tmp_path, capsys):
    fine_tune_with_three_corrupt_samples(tmp_path, ranks=1)
    summary = capsys.readouterr().err.partition("safeops: found 3 bad batches, and skipped 3 optimizer steps\n")[2]
    listed = dict(re.findall(r"  train, sample (\d+): (\w+): ", summary))
    assert listed == {"17": "embedding", "256": "cross_entropy", "499": "embedding"}


def test_the_same_run_where_faults_are_read_later(tmp_path, sim):
    fine_tune_with_three_corrupt_samples(tmp_path, ranks=1, tolerance=1e-6)  # its kernels sum in another order


@pytest.mark.parametrize("watch", [False, True])
def test_bad_steps_are_skipped_on_each_device(watch, tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() > 1:
        pytest.skip("the Trainer would make each batch larger")
    callback, arguments = SafeOpsCallback(max_skips=2, watch=watch), {"use_cpu": device == "cpu", "optim": "sgd"}
    dataset = sentences(8, bad_ids=[1], bad_labels=[4])
    ours = make_trainer(tmp_path, language_model(), dataset, callback, **arguments)
    ours.train()
    stock = make_trainer(tmp_path, language_model(), dataset, order=[2, 3, 6, 7], **arguments)
    stock.train()
    assert (callback.bad_samples, callback.skipped_steps, ours.model.device.type) == ({"train": [1, 4]}, 2, device)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


@pytest.mark.parametrize("watch", [False, True])
def test_a_healthy_run_is_stock(watch, tmp_path, capsys):
    callback, arguments = SafeOpsCallback(watch=watch), {"gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
    ours, stock = (
        make_trainer(tmp_path, language_model(), sentences(10), *each, **arguments) for each in ([callback], [])
    )
    assert ours.train().training_loss == stock.train().training_loss
    for name in ("loss", "grad_norm", "eval_loss"):
        assert logged(ours, name) == logged(stock, name) != {}
    assert_equal(ours.model.state_dict(), stock.model.state_dict())
    assert (callback.faults, callback.bad_samples, "safeops" in capsys.readouterr().err) == ([], {}, False)


@pytest.mark.parametrize("is_added_later", [False, True])
def test_it_stops_at_the_first_fault_by_default(is_added_later, tmp_path):
    trainer = make_trainer(
        tmp_path, language_model(), sentences(8, bad_labels=[5]), *[SafeOpsCallback] * (not is_added_later)
    )
    if is_added_later:
        trainer.add_callback(SafeOpsCallback())
    for _ in range(2):  # the sample is no excuse for being known
        trainer.model.load_state_dict(language_model().state_dict())
        trainer.optimizer = trainer.lr_scheduler = None
        fault = fault_of(trainer.train)
        assert fields(fault, "op", "value", "samples") == ("cross_entropy", -1, (5,))
        assert "(train, step 3): that is bad batch 1, and max_skips is 0" in fault.__notes__[-1]
    stock = make_trainer(tmp_path, language_model(), sentences(8)[:4])
    stock.train()
    torch.testing.assert_close(trainer.model.state_dict(), stock.model.state_dict())


def test_the_limit_does_not_count_a_known_sample_again(tmp_path, capsys):
    dataset, callback = sentences(8, bad_ids=[2, 3, 7]), SafeOpsCallback(max_skips=2)
    make_trainer(tmp_path, language_model(), dataset, callback, num_train_epochs=3).train()
    assert (callback.bad_samples, callback.skipped_steps, len(callback.faults)) == ({"train": [2, 3, 7]}, 6, 2)
    capsys.readouterr()
    assert fault_of(make_trainer(tmp_path, language_model(), dataset, SafeOpsCallback(max_skips=1)).train).samples == (
        7,
    )
    assert re.findall(r"  train, sample (\d+)", capsys.readouterr().err) == ["2", "3", "7"]


def test_a_dropped_step_logs_no_loss_and_no_gradient_norm(tmp_path):
    dataset = sentences(8, bad_ids=[3])
    each, pairs = (
        make_trainer(tmp_path, language_model(), dataset, SafeOpsCallback(max_skips=None), logging_steps=n)
        for n in (1, 2)
    )
    each.train(), pairs.train()
    assert (list(logged(each, "loss")), list(logged(pairs, "grad_norm"))) == ([1, 3, 4], [4])
    assert logged(pairs, "loss")[2] == logged(each, "loss")[1]


def test_a_run_with_workers_resumes_from_its_checkpoint(tmp_path):
    def train(**options):
        callback, arguments = SafeOpsCallback(max_skips=2), {"save_strategy": "steps", "save_steps": 2}
        trainer = make_trainer(tmp_path, language_model(), dataset, callback, dataloader_num_workers=1, **arguments)
        trainer.train(**options)
        return trainer, callback.bad_samples

    dataset = sentences(10, bad_ids=[2, 7])
    (whole, all_samples), (resumed, later_samples) = (
        train(),
        train(resume_from_checkpoint=str(tmp_path / "checkpoint-2")),
    )
    assert (all_samples, later_samples) == ({"train": [2, 7]}, {"train": [7]})
    assert_equal(resumed.model.state_dict(), whole.model.state_dict())
    assert logged(resumed, "loss") == logged(whole, "loss")


@pytest.mark.slow
def test_a_compiled_model_under_autocast(tmp_path):
    def train(dataset, *callbacks):
        trainer = make_trainer(
            tmp_path, language_model(), dataset, *callbacks, torch_compile_backend="aot_eager", bf16=True
        )
        return trainer.train().training_loss

    dataset, callback = sentences(8, bad_ids=[2], bad_labels=[5]), SafeOpsCallback(max_skips=2)
    assert train(dataset, callback) == pytest.approx(train(dataset[:2] + dataset[6:]), rel=1e-3)
    assert callback.bad_samples == {"train": [2, 5]}


def test_samples_are_named_under_a_long_accumulation(tmp_path):
    callback, count = SafeOpsCallback(max_skips=1), batches.MOST_BATCHES + 8
    dataset = sentences(2 * count + 2, bad_ids=[1])
    make_trainer(tmp_path, language_model(), dataset, callback, gradient_accumulation_steps=count).train()
    assert callback.bad_samples == {"train": [1]}


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_nan_batch_leaves_nothing_behind(optim, is_scaled, tmp_path):
    def train(dataset, *callbacks):
        trainer = make_trainer(tmp_path, Regressor(), dataset, *callbacks, gradient_accumulation_steps=3, optim=optim)
        if is_scaled:  # as fp16=True does on a GPU
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4)
            trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(
                trainer.optimizer.optimizer
            )
        return trainer, trainer.train().training_loss

    dataset, callback = measurements(30, nans=[6, 15, 23]), SafeOpsCallback(max_skips=3, watch=True)
    (trainer, loss), (stock, stock_loss) = train(dataset, callback), train(dataset[:6] + dataset[24:])
    assert (callback.bad_samples, len(callback.faults)) == ({"train": [6, 15, 23]}, 3)
    assert_equal(trainer.model.state_dict(), stock.model.state_dict())
    assert_equal(trainer.optimizer.state_dict()["state"], stock.optimizer.state_dict()["state"])
    assert loss == pytest.approx(stock_loss, rel=1e-5)
    assert not is_scaled or trainer.accelerator.scaler.get_scale() == 4


def test_a_nan_that_the_step_makes_is_never_skipped_or_saved(tmp_path):
    callback = SafeOpsCallback(max_skips=None, watch=True)
    trainer = make_trainer(
        tmp_path,
        Regressor(),
        measurements(4),
        callback,
        learning_rate=float("inf"),
        save_strategy="steps",
        save_steps=1,
    )
    assert fault_of(trainer.train).origin.phase == "step"
    assert list(tmp_path.glob("checkpoint-*")) == []


def count_rows(prediction):
    inputs = prediction.inputs
    assert len(prediction.predictions) == len(prediction.label_ids) == len(inputs)
    return {"rows": len(inputs), "sum": int(inputs.sum())}


def test_evaluation_leaves_a_bad_batch_out(tmp_path, capsys):
    dataset, callback = sentences(8, bad_ids=[2], bad_labels=[7]), SafeOpsCallback(max_skips=2)
    arguments = {"compute_metrics": count_rows, "include_for_metrics": ["inputs"]}
    metrics = make_trainer(tmp_path, language_model(), dataset, callback, **arguments).evaluate()
    expected = make_trainer(tmp_path, language_model(), dataset[:2] + dataset[4:6], **arguments).evaluate()
    names = ("eval_loss", "eval_rows", "eval_sum")
    assert [metrics[name] for name in names] == [expected[name] for name in names]
    assert callback.bad_samples == {"eval": [2, 7]}
    assert "safeops: found 2 bad batches\n  eval, sample 2: embedding" in capsys.readouterr().err
    assert fault_of(make_trainer(tmp_path, language_model(), dataset, SafeOpsCallback()).evaluate).samples == (2,)


def test_metrics_by_the_batch_survive_a_bad_last_one(tmp_path):
    rows = []

    def count(prediction, compute_result):
        rows.append(len(prediction.label_ids))
        return {"rows": sum(rows)} if compute_result else None

    arguments = {"compute_metrics": count, "batch_eval_metrics": True}
    trainer = make_trainer(
        tmp_path, language_model(), sentences(6, bad_ids=[5]), SafeOpsCallback(max_skips=1), **arguments
    )
    assert trainer.evaluate()["eval_rows"] == 4


def test_evaluation_during_training_keeps_its_data_sets_apart(tmp_path):
    callback = SafeOpsCallback(max_skips=3)
    trainer = make_trainer(
        tmp_path, language_model(), sentences(4, bad_ids=[1]), callback, eval_strategy="steps", eval_steps=1
    )
    trainer.eval_dataset = {"news": sentences(4, bad_labels=[1]), "code": sentences(4, bad_ids=[2])}
    trainer.train()
    assert callback.bad_samples == {"train": [1], "eval_news": [1], "eval_code": [2]}


def test_predictions_stay_beside_their_samples(tmp_path):
    callback = SafeOpsCallback(max_skips=1)
    actual = make_trainer(tmp_path, language_model(), [], callback).predict(sentences(6, bad_ids=[2]))
    expected = make_trainer(tmp_path, language_model(), []).predict(sentences(6))
    assert callback.bad_samples == {"test": [2]}
    assert_equal(actual.predictions[[0, 1, 3, 4, 5]], expected.predictions[[0, 1, 3, 4, 5]])


def test_an_evaluation_that_it_came_too_late_for_gets_a_warning(tmp_path):
    trainer = make_trainer(tmp_path, language_model(), sentences(4))
    trainer.add_callback(SafeOpsCallback())
    with pytest.warns(UserWarning, match="too late to check this evaluation"):
        trainer.evaluate()
    assert fault_of(trainer.evaluate, sentences(4, bad_ids=[1])).samples == (1,)


def test_a_removed_callback_does_nothing(tmp_path):
    trainer = make_trainer(tmp_path, language_model(), sentences(4, bad_ids=[1]), SafeOpsCallback(max_skips=1))
    trainer.remove_callback(SafeOpsCallback)
    for run in (trainer.train, trainer.evaluate):
        with pytest.raises(IndexError) as caught:
            run()
        assert not isinstance(caught.value, safeops.SafeOpsError)


def test_an_interrupt_turns_everything_off(tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    trainer = make_trainer(tmp_path, language_model(), sentences(4), Interrupt())
    trainer.add_callback(SafeOpsCallback(watch=True))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert not switch.is_on()


def test_an_error_after_a_fault_shows_that_fault(tmp_path):
    model, callback = language_model(), SafeOpsCallback(max_skips=1)
    model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        make_trainer(tmp_path, model, sentences(2, bad_ids=[1]), callback).train()
    assert "input[1, 2] is 57" in caught.value.__notes__[0]
    assert callback.bad_samples == {"train": [1]}


def test_a_batch_with_no_keys_is_listed_by_its_step(tmp_path, capsys):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(sentences(6, bad_ids=[3]))

    make_trainer(tmp_path, language_model(), Stream(), SafeOpsCallback(max_skips=1), max_steps=3).train()
    assert "  train, step 2, no sample is known: embedding: input[1, 2] is 57" in capsys.readouterr().err


def test_the_guards_options_are_passed_on(tmp_path):
    model, callback = language_model(), SafeOpsCallback(finite="nan", save_to=tmp_path / "faults")
    model.lm_head.weight.data[3] = NAN
    fault = fault_of(make_trainer(tmp_path, model, sentences(2), callback).train)
    assert fields(safeops.load(fault.saved_to), "op") == ("cross_entropy",)


def test_it_refuses_to_skip_where_backward_updates_the_weights(tmp_path):
    trainer = make_trainer(tmp_path, language_model(), sentences(2), SafeOpsCallback(max_skips=1))
    trainer.create_optimizer()
    trainer.args.optim = transformers.training_args.OptimizerNames.GALORE_ADAMW_LAYERWISE
    with pytest.raises(ValueError, match="cannot skip a batch with optim='galore_adamw_layerwise'"):
        trainer.train()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_skips": -1}, ValueError, "max_skips must be a number of batches"),
        ({"max_skips": 0.01}, TypeError, "or None for no limit, but is 0.01"),
        ({"max_skips": True}, TypeError, "max_skips"),
        ({"watch": nn.ReLU()}, TypeError, "must be True or False, not ReLU"),
        ({"finite": "NaN"}, ValueError, "finite cannot be 'NaN'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        SafeOpsCallback(**options)


def test_a_later_callback_may_read_the_gradients_of_a_dropped_step(tmp_path):
    norms = []

    class Norms(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            norms.append(model.lm_head.weight.grad.norm().item())

    trainer = make_trainer(tmp_path, language_model(), sentences(4, bad_ids=[2]), SafeOpsCallback(max_skips=1), Norms())
    stock = make_trainer(tmp_path, language_model(), sentences(4), order=[0, 1])
    trainer.train()
    stock.train()
    assert [norm > 0 for norm in norms] == [True, False]
    assert_equal(trainer.model.state_dict(), stock.model.state_dict())


def test_a_copy_of_the_trainer_trains_its_own_model(tmp_path):
    callback = SafeOpsCallback(max_skips=1)
    original = make_trainer(tmp_path, language_model(), sentences(4, bad_ids=[2]), callback)
    trainer = copy.deepcopy(original)
    trainer.train()
    assert (trainer.pop_callback(SafeOpsCallback).bad_samples, callback.bad_samples) == ({"train": [2]}, {})
    assert_equal(original.model.state_dict(), language_model().state_dict())


def test_metrics_by_the_batch_free_each_batchs_logits(tmp_path):
    model, logits, alive = language_model(), [], []
    model.register_forward_pre_hook(lambda *_: alive.append(sum(each() is not None for each in logits)))

    def note(prediction, compute_result):
        logits.append(weakref.ref(prediction.predictions))
        return {}

    make_trainer(
        tmp_path, model, sentences(6), SafeOpsCallback(), compute_metrics=note, batch_eval_metrics=True
    ).evaluate()
    assert (len(logits), alive) == (3, [0, 0, 0])
