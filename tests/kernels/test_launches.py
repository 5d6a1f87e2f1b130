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
    ("embedding 2048 ids", "backward"): ((6, 1), (6, 0)),
    ("embedding_bag sum", "backward"): ((15, 1), (15, 0)),
    ("embedding_bag mean", "backward"): ((19, 1), (19, 0)),
    ("embedding_bag max", "forward with gradients"): ((23, 1), (23, 0)),
    ("embedding_bag max", "backward"): ((4, 1), (4, 0)),
    ("embedding_bag sum, 2-D ids", "backward"): ((15, 1), (15, 0)),
    ("embedding_bag sum, per_sample_weights", "backward"): ((25, 1), (25, 0)),
    ("nll_loss", "forward"): ((7, 1), (7, 0)),
    ("nll_loss", "forward with gradients"): ((8, 1), (8, 0)),
    ("cross_entropy", "forward"): ((8, 1), (8, 0)),
    ("cross_entropy", "forward with gradients"): ((9, 1), (9, 0)),
    ("index_fill a tensor", "forward"): ((4, 1), (4, 0)),
    ("index_fill a tensor", "forward with gradients"): ((5, 1), (5, 0)),
    ("index_fill_ a tensor", "forward"): ((5, 1), (5, 0)),
    ("index_put 2 indices", "forward"): ((5, 1), (5, 0)),
    ("index_put 2 indices", "forward with gradients"): ((5, 1), (5, 0)),
    ("index_put_ 2 indices", "forward"): ((5, 1), (4, 0)),
    ("scatter_reduce sum, include_self=False", "forward"): ((7, 1), (7, 0)),
    ("scatter_reduce sum, include_self=False", "forward with gradients"): ((7, 1), (7, 0)),
    ("scatter_reduce_ sum, include_self=False", "forward"): ((8, 1), (8, 0)),
    ("scatter_reduce prod", "forward"): ((6, 1), (6, 0)),
    ("scatter_reduce prod", "forward with gradients"): ((6, 1), (6, 0)),
    ("scatter_reduce prod", "backward"): ((50, 1), (50, 0)),
    ("scatter_reduce_ prod", "forward"): ((6, 1), (5, 0)),
    ("scatter_reduce prod, include_self=False", "forward"): ((10, 1), (10, 0)),
    ("scatter_reduce prod, include_self=False", "forward with gradients"): ((10, 1), (10, 0)),
    ("scatter_reduce prod, include_self=False", "backward"): ((55, 1), (55, 0)),
    ("scatter_reduce_ prod, include_self=False", "forward"): ((11, 1), (11, 0)),
    ("scatter_reduce_ mean, include_self=False", "forward"): ((10, 1), (10, 0)),
    ("scatter_reduce amax", "backward"): ((19, 2), (19, 1)),
    ("scatter_reduce amax, include_self=False", "forward"): ((6, 1), (6, 0)),
    ("scatter_reduce amax, include_self=False", "forward with gradients"): ((6, 1), (6, 0)),
    ("scatter_reduce amax, include_self=False", "backward"): ((21, 2), (21, 1)),
    ("scatter_reduce_ amax, include_self=False", "forward"): ((7, 1), (7, 0)),
    ("scatter_reduce amin", "backward"): ((19, 2), (19, 1)),
    ("scatter_reduce amin, include_self=False", "forward"): ((6, 1), (6, 0)),
    ("scatter_reduce amin, include_self=False", "forward with gradients"): ((6, 1), (6, 0)),
    ("scatter_reduce amin, include_self=False", "backward"): ((21, 2), (21, 1)),
    ("scatter_reduce_ amin, include_self=False", "forward"): ((7, 1), (7, 0)),
    ("torch_scatter.scatter_mul", "forward"): ((6, 1), (6, 0)),
    ("torch_scatter.scatter_mul", "forward with gradients"): ((6, 1), (6, 0)),
    ("torch_scatter.scatter_mul", "backward"): ((49, 1), (49, 0)),
    ("torch_scatter.scatter_max", "forward"): ((16, 1), (16, 0)),
    ("torch_scatter.scatter_max", "forward with gradients"): ((19, 1), (19, 0)),
    ("torch_scatter.scatter_max", "backward"): ((5, 1), (5, 0)),
    ("torch_scatter.scatter_min", "forward"): ((16, 1), (16, 0)),
    ("torch_scatter.scatter_min", "forward with gradients"): ((19, 1), (19, 0)),
    ("torch_scatter.scatter_min", "backward"): ((5, 1), (5, 0)),
    ("torch_scatter.scatter_softmax", "forward"): ((16, 1), (16, 0)),
    ("torch_scatter.scatter_softmax", "forward with gradients"): ((17, 1), (17, 0)),
    ("torch_scatter.scatter_softmax", "backward"): ((15, 3), (15, 0)),
    ("torch_scatter.scatter_log_softmax", "forward"): ((26, 1), (26, 0)),
    ("torch_scatter.scatter_log_softmax", "forward with gradients"): ((27, 1), (27, 0)),
    ("torch_scatter.scatter_log_softmax", "backward"): ((12, 3), (12, 0)),
    ("torch_scatter.scatter_logsumexp", "forward"): ((31, 1), (31, 0)),
    ("torch_scatter.scatter_logsumexp", "forward with gradients"): ((32, 1), (32, 0)),
    ("torch_scatter.scatter_logsumexp", "backward"): ((12, 2), (12, 0)),
    ("torch_scatter.scatter_std", "forward"): ((35, 1), (35, 0)),
    ("torch_scatter.scatter_std", "forward with gradients"): ((35, 1), (35, 0)),
    ("torch_scatter.scatter_std", "backward"): ((19, 3), (19, 0)),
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
