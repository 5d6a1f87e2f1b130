"""Each stock op under the guard: healthy, faulting, and going on past a fault."""

import contextlib
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import safeops
from tests.guarded_calls import SPELLINGS
from tests.support import INF, NAN, assert_equal, fault_of, fields
from tests.witness import IndexWitness

GOOD, BAD = [3, 1, 4, 0], [3, 1, 77, 0]
every_spelling = pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda spelling: spelling.name)
with_gradients = pytest.mark.parametrize(
    "spelling", [spelling for spelling in SPELLINGS if spelling.has_gradient], ids=lambda spelling: spelling.name
)
pytestmark = pytest.mark.filterwarnings("ignore:index_reduce", "ignore:.*performance drop")


def table(device):
    return torch.randn(5, 3, generator=torch.Generator().manual_seed(1)).to(device)


def loss_of(result):
    return (result.nan_to_num(neginf=0) * torch.arange(result.numel(), device=result.device).view(result.shape)).sum()


def outcome(spelling, indices, device, through=lambda call, x, i: call(x, i)):
    x = table(device).requires_grad_(spelling.has_gradient)
    result = through(spelling.call, x, torch.tensor(indices, device=device))
    if not spelling.has_gradient:
        return (result,)
    return result.detach(), torch.autograd.grad(loss_of(result), x)[0].to_dense()


def assert_names_the_offender(fault, spelling):
    assert fields(fault, "op", "argument", "position", "value") == (*spelling[1:4], 77)
    assert (fault.valid, fault.phase) == (range(-5 if spelling.wraps else 0, 5), "forward")
    assert fault.call_site.filename.endswith("guarded_calls.py")


@every_spelling
def test_healthy_calls_give_stocks_results(spelling, device):
    expected = outcome(spelling, GOOD, device)
    with safeops.guard():
        actual = outcome(spelling, GOOD, device)
    assert_equal(actual, expected)
    assert actual[0].stride() == expected[0].stride()
    for options in ({"on_fault": "defer"}, {"finite": "all"}):
        with safeops.guard(**options):
            torch.testing.assert_close(outcome(spelling, GOOD, device), expected)


@every_spelling
@pytest.mark.parametrize("mode", ["grad", "inference", "values"])
def test_a_bad_index_is_named(spelling, mode, device):
    scope = torch.inference_mode() if mode == "inference" else contextlib.nullcontext()
    with safeops.guard(finite="nan" if mode == "values" else "auto"), scope:
        x = table(device).requires_grad_(spelling.has_gradient and mode != "inference")
        assert_names_the_offender(fault_of(spelling.call, x, torch.tensor(BAD, device=device)), spelling)
        spelling.call(x, torch.tensor(GOOD, device=device))


@every_spelling
def test_stock_never_sees_a_survived_index(spelling, device):
    # The guard meets an `out=` call beneath the witness. There stock's CPU kernel would refuse the index itself.
    witness = contextlib.nullcontext() if spelling.name.endswith("-out") else IndexWitness()
    with witness, safeops.guard(), safeops.collect() as faults:
        results = outcome(spelling, BAD, device)
    assert len(faults) == 1
    assert_names_the_offender(faults[0], spelling)
    assert not any(result.isnan().any() for result in results)


@with_gradients
def test_backward_is_safe_after_the_guard_has_ended(spelling, device, stock_sees_no_bad_index):
    x = table(device).requires_grad_()
    with safeops.guard(), safeops.collect() as faults:
        result = spelling.call(x, torch.tensor(BAD, device=device))
    loss_of(result).backward()
    assert len(faults) == 1
    assert x.grad.to_dense().isfinite().all()


@with_gradients
def test_stock_backward_ops_are_covered_where_autograd_saved_the_index(spelling, device):
    """As under checkpointing, and inside transforms and subclasses."""
    if spelling.op == "take_along_dim" or "max_norm" in spelling.name or "module" in spelling.name:
        pytest.skip("stock wraps the index first, or the call cannot be run again")

    def recomputed(call, x, i):
        return checkpoint(call, x, i, use_reentrant=False)

    with safeops.guard(), safeops.collect():
        expected = outcome(spelling, BAD, device)
    with safeops.guard(), safeops.collect() as faults:
        actual = outcome(spelling, BAD, device, recomputed)
    assert fields(faults[0], "op", "value", "phase") == (spelling.op, 77, "forward")
    assert len(faults) == 1
    torch.testing.assert_close(actual, expected)


def test_what_a_survived_fault_gives(device):
    x, i = torch.tensor([1.0, 2.0], device=device, requires_grad=True), torch.tensor([1, 9], device=device)
    with safeops.guard(), safeops.collect() as faults:
        read, written = x[i], x.detach().put(i, x.new_tensor([5, 6]))
        read.sum().backward()
    assert (read.tolist(), written.tolist(), x.grad.tolist(), i.tolist()) == ([2, 0], [1, 5], [0, 1], [1, 9])
    assert [fault.op for fault in faults] == ["index", "put"]


def test_a_raised_fault_leaves_the_destination_alone(device):
    x = table(device)
    with safeops.guard():
        fault_of(x.index_fill_, 0, torch.tensor(BAD, device=device), 0)
        fault_of(F.embedding, torch.tensor([0, -1], device=device), x, max_norm=0.01)
    assert_equal(x, table(device))


@pytest.mark.parametrize("transform", ["grad", "vmap", "jvp"])
@pytest.mark.parametrize("op", ["embedding", "gather", "nll_loss", "index"])
def test_inside_transforms(op, transform, device):
    call = next(spelling.call for spelling in SPELLINGS if spelling.op == op)

    def run(indices):
        x, i = table(device), torch.tensor(indices, device=device)
        if transform == "grad":
            return torch.func.grad(lambda x: loss_of(call(x, i)))(x)
        if transform == "jvp":
            return torch.func.jvp(lambda x: call(x, i), (x,), (x,))
        return torch.func.vmap(call, (None, 0))(x, i[None])

    expected = run(GOOD)
    with safeops.guard():
        assert_equal(run(GOOD), expected)
        assert fault_of(run, BAD).value == 77
        with safeops.collect() as faults:
            torch.testing.assert_close(run(GOOD), expected)
            run(BAD)
    assert {fault.value for fault in faults} == {77}


@pytest.mark.parametrize("on_fault", ["raise", "defer"])
def test_indices_that_stock_never_reads_are_no_fault(on_fault, device):
    x, far, none = table(device), torch.tensor([77], device=device), torch.zeros(0, dtype=torch.long, device=device)
    calls = [
        lambda: x[far, none],
        lambda: x[far, torch.zeros(3, dtype=torch.bool, device=device)],
        lambda: x.gather(0, none),
        lambda: x[:0].index_select(0, none),
        lambda: F.cross_entropy(x, torch.full((5,), -100, device=device)),
        lambda: x.index_put((x > 0,), x[0, 0]),
    ]
    expected = [call() for call in calls]
    with safeops.guard(on_fault=on_fault):
        assert_equal([call() for call in calls], expected)


@pytest.mark.parametrize("on_fault", ["raise", "defer"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: x.gather(2, i[:, None]),
        lambda x, i: x.gather(0, i),
        lambda x, i: x.index_select(0, i.float()),
        lambda x, i: x.scatter_add(0, i[:, None], x.double()),
        lambda x, i: x[i, i[:3] * 0],
        lambda x, i: x[i, i * 0, i * 0],
        lambda x, i: x.index_put((i,), x),
        lambda x, i: x.index_reduce(0, i, x[:4], "sum"),
        lambda x, i: x.put(i, x),
        lambda x, i: x.take(i.int()),
        lambda x, i: F.embedding(i, x[0]),
        lambda x, i: F.cross_entropy(x, i),
        lambda x, i: F.one_hot(x),
        lambda x, i: torch.multinomial(i, 1),
        lambda x, i: x.masked_scatter(x, x),
        lambda x, i: x.requires_grad_().index_fill_(0, i, 0),
        lambda x, i: torch.gather(x.requires_grad_(), 0, i[:, None], out=x.new_empty(0)),
    ],
)
def test_wrong_arguments_get_stocks_own_error(call, on_fault, device):
    def error():
        with pytest.raises((RuntimeError, IndexError, ValueError)) as caught:
            call(table(device), torch.tensor(GOOD, device=device))
        return type(caught.value), str(caught.value)

    expected = error()
    with safeops.guard(on_fault=on_fault):
        assert error() == expected


@pytest.mark.parametrize("on_fault", ["raise", "defer"])
@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_sparse_or_quantized_table_always_raises(on_fault, device):
    dense, good, bad = torch.eye(3, device=device), *torch.tensor([[1], [3]], device=device)
    sparse, quantized = dense.to_sparse(), torch.quantize_per_tensor(dense, 1.0, 0, torch.quint8)
    calls = [
        lambda i: sparse.index_select(0, i).to_dense(),
        lambda i: sparse.index_select(0, -1 - i).to_dense(),  # it wraps, as no dense one does
        lambda i: quantized.index_select(0, i).dequantize(),
        lambda i: quantized.clone().index_put_((i,), torch.tensor(2.0, device=device)).dequantize(),
    ]
    expected = [call(good) for call in calls]
    with safeops.guard(on_fault=on_fault):
        assert_equal([call(good) for call in calls], expected)
        assert [fault_of(call, bad).value for call in calls] == [3, -4, 3, 3]


def test_meta_tensors_go_to_stock():
    with safeops.guard():
        assert torch.ones(3, device="meta")[torch.tensor([9], device="meta")].shape == (1,)


def test_values_are_checked_in_lookups_alone_by_default(device):
    x, i = table(device), torch.tensor([0, 4], device=device)
    x[4, 1] = NAN
    with safeops.guard():
        assert x[i].isnan().sum() == x.index_select(0, i).isnan().sum() == 1
        assert F.embedding(i[:1], x).isfinite().all()
        for lookup in (lambda: F.embedding(i, x), lambda: F.embedding_bag(i[None], x)):
            assert fields(fault_of(lookup), "argument", "position") == ("weight", (4, 1))
    with safeops.guard(finite="off"):
        assert F.embedding(i, x).isnan().sum() == 1
    with safeops.guard(finite="nan"):
        assert fields(fault_of(lambda: x.t()[:, i]), "op", "argument", "position") == ("index", "input", (1, 4))
        assert fields(fault_of(x.put, torch.arange(15, device=device), x), "argument", "position") == ("source", (4, 1))


def test_gradients_are_checked_on_request(device):
    x = table(device).requires_grad_()
    with safeops.guard(finite="all"):
        result = x[torch.tensor([2], device=device)]
        fault = fault_of(result.backward, torch.tensor([[0, INF, 0]], device=device))
    assert fields(fault, "op", "argument", "position", "phase") == ("index", "grad", (0, 1), "backward")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("value", [-0.5, INF, NAN])
def test_multinomial(value, dtype, device):
    weights = torch.tensor([[-0.0, 3.0, 0.0], [0.0, 2.0, value]], dtype=dtype, device=device)
    with safeops.guard(finite="off"):
        fault = fault_of(torch.multinomial, weights, 1)
        with safeops.collect() as faults:
            assert weights.multinomial(4, replacement=True).tolist() == [[1] * 4] * 2
    assert type(fault) is safeops.InvalidValueError
    for report in (fault, *faults):
        assert (report.position, repr(report.value), report.count, report.total) == ((1, 2), repr(value), 1, 6)


def test_multinomial_with_nothing_to_draw(device):
    weights = torch.tensor([[1.0, 0.0], [0.0, 0.0]], device=device)
    with safeops.guard():
        assert fields(fault_of(torch.multinomial, weights, 1), "position", "count", "total") == ((1, 0), 1, 2)
        with safeops.collect() as faults:
            drawn = torch.multinomial(weights, 64, True, out=torch.empty(0, dtype=torch.long, device=device))
    assert (len(faults), drawn[0].max(), set(drawn[1].tolist())) == (1, 0, {0, 1})


@pytest.mark.parametrize("on_fault", ["raise", "defer"])
def test_multinomial_draws_as_stock_does(on_fault, device):
    def draws():
        torch.manual_seed(3)
        return [torch.rand(9, 4, device=device).t().multinomial(3, replacement) for replacement in (False, True)]

    expected = draws()
    with safeops.guard(on_fault=on_fault):
        assert_equal(draws(), expected)


@pytest.mark.parametrize("argument", ["input", "target"])
@pytest.mark.parametrize("value", [1.0000001192092896, -1.0, NAN])
def test_binary_cross_entropy(argument, value, device):
    given = {"input": torch.tensor([0.5, 0.25, 1.0], device=device), "target": torch.ones(3, device=device)}
    expected = F.binary_cross_entropy(**given, reduction="none") * torch.tensor([1, 0, 1], device=device)
    given[argument][1] = value
    given["input"].requires_grad_()
    with safeops.guard():
        fault = fault_of(torch.nn.BCELoss(), **given)
        with safeops.collect() as faults:
            losses = F.binary_cross_entropy(**given, reduction="none")
            losses.sum().backward()
    assert (fault.argument, fault.position, repr(fault.value), len(faults)) == (argument, (1,), repr(value), 1)
    assert_equal(losses.detach(), expected)
    assert given["input"].grad[:2].tolist() == [-2, 0]


def test_masked_scatter(device):
    x, mask = torch.zeros(3, 2, device=device), torch.tensor([[True], [False], [True]], device=device)
    source = torch.arange(1.0, 5.0, device=device)
    with safeops.guard():
        assert x.masked_scatter(mask, source).tolist() == [[1, 2], [0, 0], [3, 4]]
        fault = fault_of(x.masked_scatter_, mask, source[:3])
        assert not x.any()
        with safeops.collect() as faults:
            assert x.masked_scatter_(mask, source[:3]).tolist() == [[1, 2], [0, 0], [3, 0]]
    for report in (fault, *faults):
        assert fields(report, "argument", "position", "value", "count", "total") == ("mask", (2, 0), True, 1, 4)
    assert "selects 4 elements, and source has 3" in str(fault)


def test_a_bag_input_is_reported_in_the_shape_that_was_passed(device):
    ids, x = torch.tensor([[0, 1], [77, 2]], device=device), table(device)
    with safeops.guard():
        assert fault_of(lambda: F.embedding_bag(ids, x)).position == (1, 0)
        flat, offsets = ids.view(-1), ids.new_tensor([0, 3])
        assert fault_of(F.embedding_bag, flat, x, offsets).position == (2,)


@pytest.mark.parametrize("value", [-INF, NAN])
def test_a_scalar_through_a_mask_is_no_fault(value, device):
    x = torch.arange(3.0, device=device)
    with safeops.guard(finite="all"):
        x[x > 1] = value
    assert repr(x.tolist()) == repr([0.0, 1.0, value])


def test_what_stock_hides_inside_transforms(device):
    tables, ids = torch.arange(8.0, device=device).view(2, 4, 1), torch.tensor([[0, 4], [1, 1]], device=device)
    scores = torch.zeros(2, 4, device=device)
    calls = {
        "embedding": lambda: torch.func.vmap(F.embedding)(ids, tables),
        "one_hot": lambda: torch.func.vmap(lambda row: F.one_hot(row, 4))(ids),
        "cross_entropy": lambda: torch.func.grad(F.cross_entropy)(scores, ids[0]),
        "take_along_dim": lambda: torch.func.grad(lambda x: x.take_along_dim(ids, 1).sum())(scores),
    }
    with safeops.guard():
        assert [fields(fault_of(call), "op", "value") for call in calls.values()] == [(op, 4) for op in calls]
        with safeops.collect() as faults:
            rows, *_ = [call() for call in calls.values()]
    assert rows.flatten().tolist() == [0, 0, 5, 5]
    assert [fault.op for fault in faults] == list(calls)


def test_going_on_where_stock_autograd_saved_the_bad_data(device):
    x = torch.tensor([0.5, NAN, 0.5], device=device, requires_grad=True)
    everywhere = torch.ones(3, dtype=torch.bool, device=device)
    with safeops.guard(), safeops.collect() as faults, torch.autograd.graph.save_on_cpu():
        loss = F.binary_cross_entropy(x, everywhere.float(), reduction="sum")
        (loss + x.new_zeros(3).masked_scatter(everywhere, x[:1]).sum()).backward()
        x.take_along_dim(torch.tensor([7], device=device), 0)
    assert x.grad.tolist() == [-1, 0, -2]
    assert [fault.op for fault in faults] == ["binary_cross_entropy", "masked_scatter", "take_along_dim"]


def selectively_checkpointed(function, *args):
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    return checkpoint(function, *args, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("way", ["plain", "checkpoint", "selective", "reentrant", "func"])
def test_a_bad_pair_gives_its_target_no_gradient(way, device):
    """Elsewhere it is minus the logit of the input, even where that is infinite or the incoming gradient is NaN."""
    input = torch.tensor([0.2, 1.5, NAN, 0.2, 0.0, 0.2], device=device)
    target = torch.tensor([0.5, 0.5, 0.5, 7.0, 0.0, 0.5], device=device, requires_grad=True)
    incoming = torch.tensor([1, 1, 1, 1, 1, NAN], device=device)
    loss = functools.partial(F.binary_cross_entropy, input, reduction="none")
    run = {
        "plain": loss,
        "checkpoint": functools.partial(checkpoint, loss, use_reentrant=False),
        "selective": functools.partial(selectively_checkpointed, loss),
        "reentrant": functools.partial(checkpoint, loss, use_reentrant=True),
    }
    with safeops.guard(), safeops.collect() as faults:
        if way == "func":
            (target.grad,) = torch.func.vjp(loss, target.detach())[1](incoming)
        else:
            run[way](target).backward(incoming)
    assert {fault.op for fault in faults} == {"binary_cross_entropy"}
    torch.testing.assert_close(target.grad, input.new_tensor([math.log(4), 0, 0, 0, INF, NAN]), equal_nan=True)


def test_a_guess_at_the_shape_of_the_ids_never_changes_the_bags(device):
    ids, x = torch.tensor([[0, 1], [4, 2]], device=device), table(device)
    with safeops.guard(on_fault="defer"):
        sums = F.embedding_bag(ids.view(-1), x, ids.new_tensor([0, 3]), mode="sum")
    torch.testing.assert_close(sums, torch.stack([x[0] + x[1] + x[4], x[2]]))


def test_a_composite_op_on_a_conjugated_or_negated_view(device):
    z = torch.tensor([[1 + 2j, 3 + 4j]], device=device)
    scores = torch.complex(z.real, z.imag.new_tensor([NAN, 1])).conj().imag
    labels = torch._neg_view(torch.tensor([100], device=device))
    with safeops.guard(finite="nan"), safeops.collect() as faults:
        taken = z.conj().take_along_dim(torch.tensor([[1, 2]], device=device), 1)
        F.nll_loss(scores, torch.tensor([0], device=device))
        F.cross_entropy(z.conj().imag, torch.tensor([2], device=device))
    assert taken.tolist() == [[3 - 4j, 0]]
    expected = [("take_along_dim", "indices"), ("nll_loss", "output"), ("cross_entropy", "target")]
    assert [fields(fault, "op", "argument") for fault in faults] == expected
    with safeops.guard():
        assert F.cross_entropy(z.real, labels, reduction="sum") == 0  # the label is -100, which is ignored


def test_the_gradient_of_a_bags_weights_reports_past_a_fault(device):
    ids, zeros = torch.tensor([[1, 7], [0, 0]], device=device)
    x = table(device)
    with safeops.guard(), safeops.collect() as faults:
        grads = torch.ops.aten._embedding_bag_per_sample_weights_backward(x[:1], x, ids, zeros[:1], zeros, 0)
    torch.testing.assert_close(grads, torch.stack([x[0] @ x[1], x.new_zeros(())]))
    assert [fields(fault, "op", "position", "value") for fault in faults] == [("embedding_bag", (1,), 7)]
