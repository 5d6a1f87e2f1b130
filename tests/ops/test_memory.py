"""Nothing is retained from call to call, and running out of memory does no harm. long_run.py measures bytes."""

import contextlib
import gc
import logging
import re
import resource
import sys
import weakref
from pathlib import Path

import pytest
import torch

import safeops
from tests.long_run import MODES, growth
from tests.simulator.device import simulator
from tests.support import fault_of, look_up, pending

CALLS = 100


@pytest.fixture
def _no_log(monkeypatch):
    monkeypatch.setattr(logging.getLogger("safeops"), "disabled", True)  # pytest would keep every record


@pytest.mark.usefixtures("_no_log")
@pytest.mark.parametrize("is_bad", [True, False], ids=["faults", "clean"])
@pytest.mark.parametrize("mode", MODES)
def test_no_objects_are_retained(mode, is_bad, device, request):
    pass_time = simulator().progress if request.node.callspec.params["device"] == "simulated" else lambda: None
    retained = growth(mode, device, is_bad, CALLS, lambda: len(gc.get_objects()), pass_time)
    assert retained < CALLS / 10  # one object for each call of one op would be twice this


@pytest.mark.parametrize("ids", [[0, 1], [0, 7]], ids=["clean", "fault"])
@pytest.mark.usefixtures("deterministic")  # for a workspace
def test_the_ops_give_back_every_reference(ids, device):
    """A reference that C++ does not release keeps its tensor for good."""
    ids, offsets = torch.tensor(ids, device=device), torch.tensor([0], device=device)
    table, rows, scales = (torch.zeros(shape, device=device) for shape in [(3, 2), (2, 2), (2,)])
    tensors = ids, offsets, table, rows, scales
    before = [(tensor._use_count(), sys.getrefcount(tensor)) for tensor in tensors]
    with safeops.collect():
        safeops.index_select(table, 0, ids, out=rows)
        safeops.index_add_(table, 0, ids, rows)
        safeops.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=scales)
        safeops.nll_loss(rows, ids)
        safeops.check_finite(table)
    with pytest.raises(RuntimeError, match="safeops: "):
        safeops.check_finite(scales[:1].expand(2**41))
    assert [(tensor._use_count(), sys.getrefcount(tensor)) for tensor in tensors] == before


@pytest.mark.parametrize("raiser", ["op", "guard", "check", "block", "step"])
def test_a_caught_fault_lets_go_of_the_batch_without_the_collector(raiser, device):
    step, references = torch.optim.SGD([torch.ones(1, requires_grad=True)]).step, []

    def train():
        batch = torch.tensor([7], device=device)
        references.append(weakref.ref(batch))
        if raiser == "guard":
            with safeops.guard():
                batch[batch]
        with safeops.options() if raiser == "block" else contextlib.nullcontext():
            safeops.gather(batch, 0, batch, on_fault="raise" if raiser == "op" else "defer")
        {"check": safeops.check, "step": step}[raiser]()

    gc.disable()
    try:
        with contextlib.suppress(safeops.OutOfBoundsError):
            train()
            pytest.fail("no fault")
        assert references[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("scope", ["process", "thread"])
@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("block", [safeops.options, safeops.guard, safeops.watch], ids=lambda block: block.__name__)
def test_a_fault_that_leaves_a_block_holds_no_tensor_once_it_is_handled(block, mode, scope, device):
    references = []

    def serve():
        request = torch.tensor([7], device=device)
        references.append(weakref.ref(request))
        with block(scope=scope):
            safeops.gather(request, 0, request, on_fault=mode)

    def is_freed():
        with contextlib.suppress(safeops.OutOfBoundsError):
            serve()
            pytest.fail("no fault")
        return references[-1]() is None

    is_freed()  # torch's lazy imports keep their callers' frames in cycles
    gc.disable()
    try:
        assert is_freed()
    finally:
        gc.enable()


@contextlib.contextmanager
def little_memory_left(device):
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.0)
        ballast = []
        try:
            # A live tensor keeps its whole segment in the cache, and the limit does not apply to what is free there.
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    ballast.append(torch.empty(32 << 20, dtype=torch.uint8, device=device))
            yield
        finally:
            ballast.clear()
            torch.cuda.set_per_process_memory_fraction(1.0)
        return
    limits = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (32 << 20), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def runs_out_as_stock_does(call, device):
    with little_memory_left(device):
        with pytest.raises(RuntimeError, match="memory") as stocks:
            torch.empty(1 << 28, dtype=torch.uint8, device=device)
        with pytest.raises(RuntimeError) as ours:
            call()
    wordings = [re.split(r"(?<=to allocate) \d", str(caught.value))[0] for caught in (ours, stocks)]
    assert (ours.type, wordings[0]) == (stocks.type, wordings[1])


@pytest.fixture
def table(device, set_threads):
    set_threads(2)
    torch.ones(1 << 20).neg_()  # a pool that cannot start its threads ends the process, in stock too
    torch.cuda.empty_cache()  # or the table would be cut from a larger cached block, and keep the rest
    return torch.zeros(1 << 24, 2, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("lacking", ["output", "float32 copy", "sort on each thread"])
@pytest.mark.usefixtures("deterministic")  # for a workspace
def test_running_out_of_memory(lacking, mode, table, device):
    ids, ones = torch.ones((), dtype=torch.long, device=device).expand(1 << 24), table.new_ones(()).expand(1 << 24, 2)
    call = {
        "output": lambda: safeops.embedding(ids.expand(4, -1), table, on_fault=mode),
        "float32 copy": lambda: safeops.index_add_(table, 0, ids, ones, on_fault=mode),
        "sort on each thread": lambda: safeops.index_add_(table[:, 0], 0, ids, ones[:, 0], on_fault=mode),
    }[lacking]
    look_up([9], device, on_fault="defer")
    runs_out_as_stock_does(call, device)
    assert table[1].tolist() == [0, 0]
    assert look_up([1], device).tolist() == [[1, 1]]
    assert fault_of(look_up, [8], device).value == 8
    assert pending().value == 9


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("lacking", ["output", "scan"])
def test_running_out_of_memory_under_the_guard(lacking, mode, table, device):
    """A scan that finds no room must not leave the call to stock, which would write before it failed."""
    ids, mask = torch.ones((), dtype=torch.long, device=device), torch.ones((), dtype=torch.bool, device=device)
    call = {
        "output": lambda: table.index_select(0, ids.expand(1 << 26)),
        "scan": lambda: table.masked_scatter_(mask.expand_as(table), table.new_ones(4)),
    }[lacking]
    with safeops.guard(on_fault=mode):
        runs_out_as_stock_does(call, device)
        assert table[1].tolist() == [0, 0]
        with safeops.collect() as faults:
            table[:1].index_select(0, ids.expand(1))
    assert [fault.value for fault in faults] == [1]


@pytest.mark.parametrize("ops", [torch, safeops], ids=["stock's op", "ours"])
def test_running_out_of_memory_under_watch(ops, table, device):
    ids, weight = torch.ones((), dtype=torch.long, device=device), torch.ones(1, device=device, requires_grad=True)
    with safeops.collect() as faults, safeops.watch():
        earlier = weight.neg().log()
        runs_out_as_stock_does(lambda: ops.index_select(table, 0, ids.expand(1 << 26)), device)
        earlier.backward()
        weight.neg().acosh().backward()
    assert [fault.origin.op for fault in faults] == ["log", "acosh"]
