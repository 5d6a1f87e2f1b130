"""What other threads can do while one is in the middle of something: a wait for the device, a block, or exit."""

import _thread
import contextvars
import queue

import pytest
import torch

import safeops
from safeops._faults import deferred
from tests.faults.test_threads import ROUNDS, THREADS, at_once
from tests.support import look_up, on_another_thread, pending, run_script


def test_blocks_come_and_go_while_others_run_backward(device):
    """Each of the others must get its own fault and its own gradient, whatever is open around it."""
    blocks = [safeops.guard, safeops.watch, safeops.options, safeops.collect]
    listed = []

    def work(thread, turn):
        if thread % 2:
            for scope in ("process", "thread") * 3:
                with blocks[(thread // 2 + turn) % 4](scope=scope) as faults:
                    look_up([1], device)
                listed.extend(faults or ())
            return
        table = torch.ones(3, 2, device=device, requires_grad=True)
        with safeops.collect(scope="thread") as faults:
            for _ in range(3):
                safeops.embedding(torch.tensor([1, 10 + thread], device=device), table).sum().backward()
        assert [(fault.value, fault.repeats) for fault in faults] == [(10 + thread, 2)]
        assert table.grad.tolist() == [[0, 0], [3, 3], [0, 0]]

    at_once(work)
    assert (listed, sum(safeops.fault_counts().values())) == ([], 3 * ROUNDS * THREADS // 2)


def test_a_worker_that_outlasts_its_request_does_not_fail_the_next(sim, monkeypatch):
    """It launches after the block's last wait, as the thread of a cancelled task may."""
    settle = deferred.settle

    def settle_then_launch():
        monkeypatch.undo()
        settle()
        on_another_thread(lambda: context.run(look_up, [9], "cpu"))

    with safeops.options(on_fault="defer", scope="thread"):
        context = contextvars.copy_context()
        monkeypatch.setattr(deferred, "settle", settle_then_launch)
    with safeops.options(on_fault="defer", scope="thread"):
        look_up([1], "cpu")
    assert pending().value == 9


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_a_thread_with_no_python_frames(mode, device):
    """Only C runs on it: `extend` pulls on a `map` of a builtin."""
    table, ids, done = torch.ones(3, device=device), torch.tensor([7], device=device), queue.SimpleQueue()
    with safeops.guard(on_fault=mode), safeops.watch(), safeops.collect() as faults:
        _thread.start_new_thread([].extend, (map(done.put, map(torch.gather, [table], [0], [ids])),))
        assert done.get(timeout=60).tolist() == [0]
    assert [(fault.value, fault.call_site) for fault in faults] == [(7, None)]
    assert safeops.fault_counts() == {None: 1}


@pytest.mark.simulator
def test_others_go_on_while_a_watch_waits_for_the_device():
    """The wait runs a signal handler in Python, which holds it up. A fork keeps the GIL, so that could deadlock."""
    result = run_script("""
        import ctypes, os, signal, threading, torch, safeops
        from safeops._native import library
        from tests.simulator.device import simulator

        signal.alarm(60)
        is_waiting, may_end = threading.Event(), threading.Event()
        handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: (is_waiting.set(), may_end.wait(), None)[-1])
        ctypes.CDLL(None).signal(signal.SIGUSR1, handler)
        try:
            with simulator().installed() as sim, safeops.watch():
                x = torch.tensor([-1.0], requires_grad=True)
                root = x.sqrt()
                sim.signal_in_next_wait(signal.SIGUSR1)
                (waiter := threading.Thread(target=library.settle_tape)).start()
                is_waiting.wait()
                library.take_last_tested(0)
                if os.fork() == 0:
                    signal.alarm(60)
                    os._exit(0 if library.settle_tape() else 1)
                print(os.wait()[1])
                may_end.set()
                waiter.join()
                root.sum().backward()
        except safeops.NonFiniteError as fault:
            print(fault.origin.op)
    """)
    assert (result.returncode, result.stdout.split()) == (0, ["0", "sqrt"]), result.stderr


def test_a_fork_inside_others_blocks_and_an_exit_beside_daemons():
    """Each child starts beside threads that are in blocks, and ends with a fault pending and daemons in safeops."""
    result = run_script("""
        import gc, os, resource, signal, sys, threading, time, torch, safeops

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        table, good, bad = torch.ones(3), torch.tensor([1]), torch.tensor([7])

        def repeat(work):
            has_begun = threading.Event()
            def loop():
                while True:
                    work(), has_begun.set()
            threading.Thread(target=loop, daemon=True).start()
            has_begun.wait()

        def in_block(block):
            with block(scope="thread"):
                safeops.gather(table, 0, good), time.sleep(0.001)

        def clean_block():  # explaining a fault calls torch's own ops, in which any daemon may abort at exit
            with safeops.collect(scope="thread"):
                safeops.check_range(good, 0, 3)

        def fault_in_block():
            with safeops.collect(scope="thread"):
                safeops.check_range(bad, 0, 3)

        for block in (safeops.watch, safeops.collect):
            repeat(lambda block=block: in_block(block))
        repeat(fault_in_block)
        gc.freeze()  # or each child spends seconds on it at exit
        for _ in range(3):
            if os.fork() == 0:
                signal.alarm(100)
                safeops.gather(table, 0, torch.tensor([8]), on_fault="defer")
                repeat(lambda: safeops.check_range(good, 0, 3))
                repeat(clean_block)
                sys.exit()
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        os._exit(0)
    """)
    assert result.stdout.split() == ["1"] * 3, result.stderr
    assert result.stderr.count("[0] is 8,") == 3
