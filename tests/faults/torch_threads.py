"""Real ops from many threads, for a build with ThreadSanitizer: `python -m tests.faults.torch_threads CASE`."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F

import safeops
from safeops import torch_scatter
from tests.support import fault_of

THREADS, ROUNDS = 8, 12
BAD_ID = 1000
SHARED_TABLE = torch.zeros(64, 48)


def train(table, ids):
    """Its ops let go of the GIL, and are long enough to overlap."""
    rows = F.embedding(ids, table) + safeops.embedding(ids, table)
    rows = rows + torch_scatter.scatter_mean(rows, ids, 0, dim_size=len(table))[ids]
    rows = rows.index_add(0, ids, rows).gather(0, ids[:, None].expand_as(rows))
    F.cross_entropy(rows, ids % rows.shape[1]).backward()


def fault_in_a_block(table, ids, turn):
    with safeops.guard(scope="thread"), safeops.collect(scope="thread") as faults:
        train(table, ids)
        table[ids.new_tensor([0, BAD_ID + turn])].sum().backward()
    assert [fault.value for fault in faults] == [BAD_ID + turn], faults


def nan_in_a_watch(table, ids, turn):
    with safeops.collect(scope="thread") as faults, safeops.watch(scope="thread"):
        train(table, ids)
        (table.square().neg() - 1).sqrt().sum().backward()
    assert {fault.origin.op for fault in faults} == {"sqrt"}, faults


def blocks_for_the_process(table, ids, turn):
    """Another thread's block may decide the mode, so the fault is kept by a block of this thread's."""
    watch = safeops.watch() if turn % 3 else contextlib.nullcontext()
    with safeops.guard(on_fault=("raise", "defer")[turn % 2]), watch:
        train(table, ids)
        with safeops.collect(scope="thread") as faults:
            table[ids + BAD_ID]
    assert [fault.value for fault in faults] == [BAD_ID], faults


def steps_in_a_watch(table, ids, turn):
    optimizer = torch.optim.SGD([table], lr=0.1)
    with safeops.watch(scope="thread"):
        train(table, ids)
        optimizer.step()
    safeops.fault_counts(reset=turn % 2 == 0)


def deferred_fault(table, ids, turn):
    with safeops.options(on_fault="defer", scope="thread"):
        safeops.embedding(ids + BAD_ID, table).sum().backward()
        assert fault_of(safeops.check).value == BAD_ID


def raised_fault(table, ids, turn):
    with safeops.guard(on_fault="raise", scope="thread"):
        train(table, ids)
        assert fault_of(F.embedding, ids + BAD_ID + turn, table).value == BAD_ID + turn


def no_block(table, ids, turn):
    for _ in range(3):
        train(table, ids)


def planted_race(table, ids, turn):
    for _ in range(20):
        safeops.index_add_(SHARED_TABLE, 0, ids, table.detach()[ids])


def crowd(*roles):
    def play(thread):
        for turn in range(ROUNDS):
            roles[thread % len(roles)](torch.randn(64, 48, requires_grad=True), torch.arange(400) % 64, turn)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(play, range(THREADS)))


CASES = {
    "own_blocks": lambda: crowd(fault_in_a_block, nan_in_a_watch, steps_in_a_watch, no_block),
    "faults": lambda: crowd(deferred_fault, raised_fault, fault_in_a_block, nan_in_a_watch),
    "shared_blocks": lambda: crowd(blocks_for_the_process, no_block),
    "planted_race": lambda: crowd(planted_race),
}

if __name__ == "__main__":
    torch.set_num_threads(1)  # the sanitizer cannot see how OpenMP orders its threads
    with safeops.guard():  # the first one must come before the threads
        pass
    CASES[sys.argv[1]]()
