"""A call on a GPU waits once, at its end. These are the calls that must wait sooner."""

import contextlib

import pytest
import torch

import safeops
from safeops._native import library
from safeops.torch_scatter import scatter_max, scatter_std
from tests.cases import every_case, spoilt
from tests.simulator.device import simulator
from tests.support import fault_of, fields

GOOD, BAD = torch.tensor([0, 0]), torch.tensor([0, 9])


def deviation_with_a_hook(hook, index, values=(1.0, 2.0)):
    """The hook runs once, after the launches that check the index and before the one that checks the result."""
    hooks = [hook]

    def pack(tensor):
        while hooks:
            hooks.pop()()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return scatter_std(torch.tensor(values, dtype=torch.float16, requires_grad=True), index, dim_size=1)


def test_an_op_in_a_hook_does_not_run_after_the_outer_ops_fault(sim):
    table = torch.zeros(2)
    fault = fault_of(deviation_with_a_hook, lambda: safeops.index_fill_(table, 0, GOOD, 1, on_fault="defer"), BAD)
    assert fields(fault, "op", "value") == ("scatter_std", 9)
    assert not table.any()


def test_a_hook_that_changes_the_stream_loses_no_fault(sim):
    try:
        fault = fault_of(deviation_with_a_hook, lambda: sim.use_stream(1), GOOD, (6e4, -6e4))
    finally:
        sim.use_stream(0)
    assert fields(fault, "op", "argument") == ("scatter_std", "output")


def test_a_block_that_a_hook_opens_does_not_collect_an_earlier_fault(sim):
    library.reset_slots(slots=3)  # the shared ones, so the block gets none
    with contextlib.ExitStack() as blocks:
        fault = fault_of(deviation_with_a_hook, lambda: blocks.enter_context(safeops.collect(scope="thread")), BAD)
    assert fault.value == 9


@pytest.mark.simulator
@every_case
def test_a_block_with_no_slot_goes_on_past_a_fault_as_the_cpu_does(case):
    index, *values = case.inputs("cpu")

    def outcome():
        with safeops.collect(scope="thread") as faults:
            result = case.call(safeops, spoilt(index)[0], *values)
        return result, [fields(fault, "op", "position", "value") for fault in faults]

    expected, expected_faults = outcome()
    library.reset_slots(slots=3)
    with simulator().installed():
        result, faults = outcome()
    assert faults == expected_faults != []
    torch.testing.assert_close(result, expected, equal_nan=True)


def test_a_block_with_no_slot_makes_the_write_that_follows_a_fault(sim):
    library.reset_slots(slots=3)
    out = torch.zeros(1)
    with safeops.collect(scope="thread") as faults:
        scatter_max(torch.tensor([1.0, 2.0]), BAD, out=out)
    assert (out.item(), [fault.value for fault in faults]) == (1, [9])


def test_a_raised_fault_leaves_the_history_of_a_destination_alone(device):
    out = torch.zeros(1, device=device, requires_grad=True).clone()
    before = out.grad_fn, out._version
    fault_of(safeops.scatter_reduce_, out, 0, BAD.to(device), torch.ones(2, device=device), "amax")
    assert (out.grad_fn, out._version) == before
