"""A clean call runs no Python of ours, and yet a deferred fault names the right line and module."""

import gc
import sys
import weakref
from pathlib import Path

import pytest
import torch

import safeops
from tests.cases import every_case
from tests.support import fault_of, fields, pending

PACKAGE = str(Path(safeops.__file__).parent)


@every_case
@pytest.mark.parametrize("mode", ["raise", "defer", "warn"])
def test_a_clean_call_runs_only_its_public_function(case, mode, device):
    inputs, called = case.inputs(device, requires_grad=True), []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            called.append(frame.f_code.co_name)

    for _ in range(2):  # the first call describes its call site
        called.clear()
        sys.setprofile(note)
        try:
            case.call(safeops, *inputs, on_fault=mode, finite="all").sum().backward()
        finally:
            sys.setprofile(None)
    assert called == (["check_finite", "gather"] if case.name == "check_finite" else [called[0]])
    assert called[0] in case.name or called[0] == case.op


class Pair(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.first, self.second = (safeops.nn.Embedding(3, 2, device=device, on_fault="defer") for _ in range(2))

    def forward(self, name, value):
        table = getattr(self, name)
        return table(torch.tensor([value], device=table.weight.device))


def blamed(model, name):
    for value in (0, 9):  # from one line, so that the second call finds the first one's stack
        model(name, value)
    return pending()


def test_instances_that_share_their_code(device):
    model = Pair(device)
    assert [blamed(model, name).module for name in ("first", "second", "first")] == ["first", "second", "first"]


def test_a_module_that_moved_or_grew(device):
    model, faults = Pair(device), []
    for name in ("first", "second", "second"):
        faults.append(blamed(model, name))
        if name == "first":
            model.first, model.second = model.second, model.first
        else:
            model.second.num_embeddings, model.second.weight.data = 5, torch.ones(5, 2, device=device)
    assert [fault.module for fault in faults] == ["first", "second", "second"]
    assert ["Embedding(5, 2" in str(fault) for fault in faults] == [False, False, True]


def test_modules_are_not_kept_and_their_addresses_are_not_trusted(device):
    for number in range(20):
        model = Pair(device)
        model.first.extra_repr = lambda number=number: f"number {number}"
        assert f"(number {number})" in str(blamed(model, "first"))
        reference = weakref.ref(model.first)
        del model
        gc.collect(0)
        assert reference() is None


def test_code_that_is_made_and_freed(device):
    names = {"safeops": safeops, "ids": torch.tensor([9], device=device), "table": torch.ones(3, 2, device=device)}
    for number in range(20):
        exec(compile("safeops.embedding(ids, table, on_fault='defer')", f"cell{number}.py", "exec"), names)
        assert pending().call_site == (f"cell{number}.py", 1)


@pytest.mark.parametrize("name", ['a "quoted" \\ name', "two\nlines\0", "名前", "\udcff", "Move"])
@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_a_name_stays_text(name, mode, device, caplog):
    caplog.set_level("CRITICAL", "safeops")  # xdist cannot send a captured surrogate

    def call():
        safeops.check_range(torch.tensor([0, 9], device=device), 0, 3, name, on_fault=mode)
        safeops.check()

    assert fields(fault_of(call), "argument", "position") == (name, (1,))
