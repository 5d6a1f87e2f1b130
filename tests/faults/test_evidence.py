"""The facts of a fault, and the hints that are built on them."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import safeops
from tests.faults.reported_cases import CASES, CAUSES, classify, mask, pick
from tests.support import NAN, fault_of, fields, transposed


def guarded_fault(program, device, **options):
    with torch.device(device):
        return fault_of(safeops.guard(**options)(program))


@pytest.mark.parametrize("on_fault", ["raise", "defer"])
def test_no_hint_is_wrong_and_most_cases_get_one(on_fault, device):
    hints = {story: guarded_fault(program, device, on_fault=on_fault).hints for story, (_, program) in CASES.items()}
    right = {story for story, (cause, _) in CASES.items() if re.search(CAUSES[cause], " ".join(hints[story]))}
    assert {story: hints[story] for story in CASES if hints[story] and story not in right} == {}
    assert len(CASES) >= 60
    assert len(right) >= 0.7 * len(CASES) or on_fault == "defer"  # where a GPU's index is gone by then


@pytest.mark.parametrize("layout", [torch.clone, transposed, lambda index: index[:, :1].expand(-1, 50)])
@pytest.mark.parametrize("ops", [safeops, torch])
def test_positions_and_the_valid_extremes(ops, layout, device):
    index = layout(torch.randint(-3, 14, (9, 30)).to(device))
    is_bad = (index < 0) | (index >= 10)
    fault = guarded_fault(lambda: ops.gather(torch.zeros(9, 10), 1, index), device)
    assert fault.positions == tuple(map(tuple, is_bad.nonzero()[:32].tolist()))
    assert fields(fault, "lowest_valid", "highest_valid") == (index[~is_bad].min(), index[~is_bad].max())


def test_what_is_ignored_is_neither_valid_nor_bad(device):
    fault = guarded_fault(lambda: classify([-100, 4, 9, 2, 9, 7], 5), device)
    assert fields(fault, "positions", "lowest_valid", "highest_valid") == (((2,), (4,), (5,)), 2, 4)
    assert "the commonest bad value is 9 (2 times)" in str(fault)
    assert fields(guarded_fault(lambda: classify([-100, 9], 5), device), "lowest_valid", "highest_valid") == (
        None,
        None,
    )


def test_inside_compiled_code(device):
    compiled = torch.compile(lambda index: torch.zeros(5)[index], backend="aot_eager", fullgraph=True)
    fault = guarded_fault(lambda: compiled(torch.tensor([1, 7, -2, 8])), device)
    assert fields(fault, "positions", "lowest_valid", "highest_valid") == (((1,), (3,)), -2, 1)


def test_non_finite_values(device):
    values = torch.tensor([[1, NAN], [torch.inf, 2]], device=device)
    assert fault_of(safeops.check_finite, values).positions == ((0, 1), (1, 0))
    assert fault_of(safeops.index_select, values, 0, torch.tensor([1], device=device)).positions == ((1, 0),)


FACTS = {
    "whole rows are bad: 2 of the 3 rows": lambda: pick([[9, 9], [1, 2], [9, 7]], 5),
    "only at row ends, in 2 of the 3 rows": lambda: pick([[1, 9, 9], [1, 2, 3], [0, 0, 9]], 5),
    "only at row starts, in 2 of the 2 rows": lambda: pick([[9, 9, 1], [9, 2, 3]], 5),
    "all in column 1, in 3 of the 3 rows": lambda: pick([[1, 9, 1], [1, 9, 3], [0, 9, 0]], 5),
    "within rows 4 to 8 and columns 6 to 9 of 16 x 16": lambda: classify(mask(0, 1, patch=7), 2),
}


@pytest.mark.parametrize("fact", FACTS)
def test_each_fact_is_stated_only_where_it_holds(fact, device):
    assert [other for other, program in FACTS.items() if fact in str(guarded_fault(program, device))] == [fact]


def test_a_deferred_fault_never_reads_an_index_that_was_overwritten(device):
    ids = torch.tensor([1, 7, 2], device=device)
    with safeops.collect() as faults:
        safeops.embedding(ids, torch.ones(3, 2, device=device))
        ids.copy_(torch.tensor([0, 7, 0]))
    assert fields(faults[0], "positions", "lowest_valid") in [(((1,),), 1), (((1,),), None)]


def test_a_mode_sees_nothing_of_the_search():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen, ids, table = [], torch.tensor([1, 7]), torch.ones(3, 2)
    with safeops.guard(), Recorder():
        fault = fault_of(F.embedding, ids, table)
    assert (fault.highest_valid, len(seen) <= 1) == (1, True)
