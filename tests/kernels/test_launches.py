"""No op queues more on a GPU than stock's count plus one, or waits more than its mode allows.

`python -m benchmarks -s launches -k NAME` names the launches of a call.
"""

import pytest
import torch

import safeops
from benchmarks.launch_calls import LAUNCH_CALLS, ROWS, tensors
from benchmarks.launches import count, count_call, queued
from tests.support import STOCK_NAMES

pytestmark = pytest.mark.simulator

# (call, phase): (launches and memsets, waits) in "raise", and then in "defer"
KNOWN_MISSES = {
    # torch-scatter divides the product by each term, which gives a zero a gradient of 0. Ours gives the true one.
    ("torch_scatter.scatter_mul", "backward"): ((18, 1), (18, 0)),
    # Stock's own chain of ops, between a check of the labels and one of the loss.
    ("cross_entropy label_smoothing", "forward"): ((15, 1), (15, 0)),
    ("cross_entropy label_smoothing", "forward with gradients"): ((15, 1), (15, 0)),
    # The number is put in a tensor, which is then scanned as any source is.
    ("scatter_ add a number", "forward"): ((3, 1), (2, 0)),
    # No atomic is 16 bytes wide on every card, so the terms are sorted.
    ("index_add_ complex128", "forward"): ((6, 1), (5, 0)),
}


@pytest.mark.parametrize("key", LAUNCH_CALLS)
def test_launches_and_waits(key):
    misses, launched = {}, {}
    for row in count_call(LAUNCH_CALLS[key]):
        raising, deferring = ((queued(row[mode]), row[mode]["waits"]) for mode in ("raise", "defer"))
        most_launches, size_waits = len(row["stock"]) + 1, row["size_waits"]
        assert min(raising[0], deferring[0]) > 0
        if max(raising[0], deferring[0]) > most_launches or raising[1] > 1 + size_waits or deferring[1] > size_waits:
            misses[key, row["phase"]] = raising, deferring
            launched[row["phase"]] = {"stock": row["stock"], "ours": row["raise"]["launches"]}
    assert misses == {name: counts for name, counts in KNOWN_MISSES.items() if name[0] == key}, launched


def test_every_op_is_counted():
    ops = {call.op for call in LAUNCH_CALLS.values()}
    assert ops >= {*STOCK_NAMES, "check_finite", "check_range"}
    assert {key for key, _ in KNOWN_MISSES} <= set(LAUNCH_CALLS)


@pytest.mark.parametrize(
    ("call", "launches", "waits"),
    [
        (lambda x: torch.empty(3), [], 0),
        (lambda x: x.T.unsqueeze(0)[0, 1:].expand(2, -1, -1).detach().to(x.dtype), [], 0),
        (lambda x: x.T.reshape(-1), ["copy_"], 0),
        (lambda x: x.new_zeros(3), ["zero_"], 0),
        (lambda x: x.double() * 2, ["copy_", "mul"], 0),
        (lambda x: x.masked_fill(x > 0, 1), ["gt", "copy_", "masked_fill_"], 0),
        (lambda x: torch.where(x > 0, x, 0), ["gt", "scalar_tensor", "where"], 0),
        (lambda x: x.sum().item(), ["sum"], 1),
        (lambda x: x.nonzero(), ["nonzero"], 1),
    ],
)
def test_aten_ops_are_counted_as_a_gpu_runs_them(call, launches, waits, sim):
    values = torch.ones(3, 4)
    counted, _ = count(lambda: call(values))
    assert counted == {"launches": [f"aten::{name}" for name in launches], "memsets": 0, "waits": waits}


def test_a_fill_inside_our_own_op_is_counted(sim):
    inputs = tensors(requires_grad=False)
    counted, _ = count(lambda: safeops.torch_scatter.scatter_sum(inputs.rows, inputs.ids, 0, dim_size=ROWS))
    assert (queued(counted), counted["waits"]) == (2, 1)


def test_the_copy_memset_and_waits_of_reading_a_fault_are_counted(sim):
    table, ids = torch.ones(3, 4), torch.tensor([3])

    def call():
        with pytest.raises(safeops.OutOfBoundsError):
            safeops.index_select(table, 0, ids)

    counted, _ = count(call)
    assert "memcpy" in counted["launches"]
    assert counted["memsets"] == 1
    assert counted["waits"] > 1
