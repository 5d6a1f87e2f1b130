"""Every guarded op under torch.compile: stock's results, and eager code's faults."""

import pytest
import torch

import safeops
from tests.guard import test_data_ops as data
from tests.guard.data_calls import DATA_CALLS
from tests.guard.test_guard_ops import BAD, GOOD, outcome
from tests.guarded_calls import SPELLINGS
from tests.support import fault_of

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce", "ignore:.*performance drop")
# Inductor takes seconds for each graph. The checks are in the graph before it gets there.
every_backend = pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])


def graph_breaks():
    return sum(torch._dynamo.utils.counters["graph_break"].values())


def assert_like_eager_code(run, call, good, bad, backend, like=None, **options):
    """`run` takes the data, and what to call. Past the fault it gives what stock does for `like`, or as eager code."""
    torch.compiler.reset()
    compiled, breaks = torch.compile(call, backend=backend, **options), [graph_breaks()]
    try:
        expected = run(good, compiled)
    except Exception as error:
        pytest.skip(f"stock cannot compile it: {type(error).__name__}")
    breaks.append(graph_breaks())
    promised = like and run(like, compiled)
    torch.compiler.reset()
    with safeops.guard():
        torch.testing.assert_close(run(good, compiled), expected)
        assert graph_breaks() - breaks[1] == breaks[1] - breaks[0]
        assert fault_of(run, bad, compiled).to_dict() == fault_of(run, bad, call).to_dict()
        outcomes = []
        for function in (compiled, call):
            with safeops.collect() as faults:
                results = run(bad, function)
            outcomes.append((results, [fault.to_dict() for fault in faults]))
    torch.testing.assert_close(outcomes[0][0], promised or outcomes[1][0])
    assert outcomes[0][1] == outcomes[1][1]


@every_backend
@pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda spelling: spelling.name)
def test_every_spelling(spelling, backend, device):
    def run(indices, function):
        return outcome(spelling._replace(call=function), indices, device)

    assert_like_eager_code(run, spelling.call, GOOD, BAD, backend)


@pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda spelling: spelling.name)
def test_every_spelling_with_dynamic_shapes_and_no_gradient(spelling):
    def run(indices, function):
        with torch.inference_mode():
            return outcome(spelling._replace(call=function, has_gradient=False), indices, "cpu")

    assert_like_eager_code(run, spelling.call, GOOD, BAD, "aot_eager", dynamic=True)


@every_backend
@pytest.mark.parametrize("case", DATA_CALLS, ids=lambda case: case.name)
def test_the_other_ops(case, backend, device):
    def run(values, function):
        return data.run(case._replace(call=function), values, device)

    assert_like_eager_code(run, case.call, case.good, case.bad, backend, case.like)


@every_backend
def test_outs_that_are_resized_with_dynamic_shapes(backend):
    def unpack(factors, pivots):
        return torch.ops.aten.lu_unpack.out(factors, pivots, **{name: torch.empty(0) for name in "PLU"})

    torch.compiler.reset()
    factors, (bad, like) = torch.randn(2, 3, 3), torch.tensor([[[9, 3, 3]] * 2, [[1, 3, 3]] * 2], dtype=torch.int32)
    with safeops.guard(), safeops.collect() as faults:
        results = torch.compile(unpack, backend=backend, dynamic=True)(factors, bad)
    torch.testing.assert_close(results, tuple(torch.lu_unpack(factors, like)))
    assert [(fault.op, fault.value) for fault in faults] == [("lu_unpack", 9)]


def test_the_gradient_of_a_bags_weights_with_dynamic_shapes():
    def backward(x, ids, zeros):
        return torch.ops.aten._embedding_bag_per_sample_weights_backward(x[:1], x, ids, zeros[:1], zeros, 0)

    torch.compiler.reset()
    x = torch.randn(5, 3)
    with safeops.guard(), safeops.collect() as faults:
        grads = torch.compile(backward, backend="aot_eager", dynamic=True)(
            x, torch.tensor([1, 7]), torch.tensor([0, 0])
        )
    torch.testing.assert_close(grads, torch.stack([x[0] @ x[1], torch.zeros(())]))
    assert [(fault.op, fault.value) for fault in faults] == [("embedding_bag", 7)]
