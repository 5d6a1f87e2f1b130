"""Many threads at once."""

import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import safeops
from safeops._faults import pending_faults
from tests.simulator.device import simulator
from tests.support import fault_of, fields, look_up, pending, stock

THREADS, ROUNDS = 8, 4


def at_once(work):
    """Calls work(thread, round) on every thread together, with Python switching among them as often as it can."""
    barrier, interval = threading.Barrier(THREADS, timeout=60), sys.getswitchinterval()

    def run(thread):
        try:
            for turn in range(ROUNDS):
                barrier.wait()
                work(thread, turn)
        except threading.BrokenBarrierError:
            return barrier
        except BaseException:
            barrier.abort()
            raise

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            assert list(pool.map(run, range(THREADS))) == [None] * THREADS
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(("ops", "block"), [(safeops, safeops.options), (stock, safeops.guard)], ids=["ops", "guard"])
def test_each_gets_its_own_fault(ops, block, device, request):
    def work(thread, turn):
        # Some threads share a stream, and some do not.
        if device == "cuda" and thread % 2:
            torch.cuda.set_stream(torch.cuda.Stream())
        if request.node.callspec.params["device"] == "simulated":
            simulator().use_stream(thread % 4)
        table, ids = torch.ones(3, 2, device=device), torch.ones(thread + 1, dtype=torch.long, device=device)
        assert ops.embedding(ids, table).sum() == 2 * len(ids)
        ids[-1] = value = 100 * (thread + 1) + turn
        fault = fault_of(ops.embedding, ids, table)
        assert fields(fault, "position", "value", "count", "total") == ((thread,), value, 1, thread + 1)
        fault = fault_of(ops.index_fill_, table, 0, ids + 1, 5.0)
        assert (fault.op, fault.value, table.sum()) == ("index_fill", value + 1, 6)

    with block():
        at_once(work)


def test_every_deferred_fault_is_counted(device):
    at_once(lambda thread, turn: look_up([thread + 3], device, on_fault="defer"))
    fault = pending()
    assert (fault.repeats + 1, sum(safeops.fault_counts().values())) == (THREADS * ROUNDS,) * 2


def test_collect_blocks_that_overlap_lose_nothing_and_all_close(device):
    """Blocks are process-wide, so a fault may be listed by another thread's, or outlast them all."""
    found = []

    def work(thread, turn):
        with safeops.collect() as faults:
            look_up([7], device)
        found.extend(faults)

    at_once(work)
    assert fault_of(look_up, [8], device).value == 8
    try:
        safeops.check()
    except safeops.SafeOpsError as fault:
        found.append(fault)
    assert sum(1 + fault.repeats for fault in found) == THREADS * ROUNDS


def test_a_block_that_opens_while_another_closes(monkeypatch):
    other, opener = safeops.collect(), []

    class Overtaken(list):
        def __setitem__(self, where, blocks):
            if not opener:
                opener.append(threading.Thread(target=other.__enter__))
                opener[0].start()
                opener[0].join(0.2)
            super().__setitem__(where, blocks)

    monkeypatch.setattr(pending_faults, "collectors", Overtaken())
    with safeops.collect():
        pass
    opener[0].join()
    assert look_up([7], "cpu").tolist() == [[0, 0]]
    other.__exit__(None, None, None)


@pytest.mark.parametrize("mode", ["defer", "warn"])
@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_a_log_handler_may_wait_for_a_thread_that_faults(mode, monkeypatch):
    outcomes = []

    def wait_for_another_fault(record):
        if record.fault["value"] == 7:
            thread = threading.Thread(target=fault_of, args=(look_up, [8], "cpu"), daemon=True)
            thread.start()
            thread.join(10)
            outcomes.append(thread.is_alive())

    monkeypatch.setattr(logging.getLogger("safeops"), "filters", [wait_for_another_fault])
    look_up([7], "cpu", on_fault=mode)
    assert outcomes == [False]
    if mode == "defer":
        assert pending().value == 7
