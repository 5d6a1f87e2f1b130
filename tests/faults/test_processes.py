"""A process's start, its forks and workers, and its end."""

import contextlib
import signal
import threading

import pytest
import torch

import safeops
from safeops._faults import deferred, pending_faults
from tests.support import fault_of, fields, look_up, pending, run_script


def test_nothing_looks_for_the_cuda_driver_until_a_cuda_tensor_comes():
    """Our copy of the runtime loads the driver at its first call, which the dynamic linker can report."""
    source = """
        import contextlib, ctypes, os, torch
        os.write(2, b"<mark>")
        import safeops
        with safeops.guard(on_fault="defer"), safeops.collect():
            safeops.embedding(torch.tensor([7]), torch.ones(2, 2))
        assert not torch.cuda.is_initialized()
        os.write(2, b"<mark>")
        with contextlib.suppress(OSError):
            ctypes.CDLL("libcuda.so.absent")
    """
    result = run_script(source, LD_DEBUG="libs")
    _, ours, control = result.stderr.split("<mark>")
    assert (result.returncode, "libcuda.so" in ours, "libcuda.so" in control) == (0, False, True)


def test_an_awkward_start():
    """No fork handlers, another library's override, and an interrupt while the guard is first put in place."""
    result = run_script("""
        import os, warnings, multiprocessing.util, torch
        del os.register_at_fork
        import safeops

        original, theirs = torch.library.get_kernel("aten::gather", "CPU"), torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            theirs.impl("gather", lambda keys, *args: original.call_boxed(keys, *args) + 1, "CPU", with_keyset=True)

        impl, calls = torch._ops.OpOverload.py_impl, []
        def interrupted_impl(*args, **kwargs):
            calls.append(impl(*args, **kwargs))
            if len(calls) == 20:
                raise KeyboardInterrupt
            return calls[-1]
        torch._ops.OpOverload.py_impl = interrupted_impl

        table, good, bad = torch.ones(2), torch.tensor([1]), torch.tensor([7])
        for _ in range(2):
            try:
                with safeops.guard():
                    print(table.gather(0, good).item())
                    table.gather(0, bad)
            except (KeyboardInterrupt, IndexError) as error:
                print(type(error).__name__)
    """)
    assert result.stdout.split() == ["KeyboardInterrupt", "2.0", "OutOfBoundsError"], result.stderr


class Lookups(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, item):
        with safeops.guard(on_fault="defer"):  # which ends with a check
            return torch.arange(3)[torch.tensor([(1, 7, 2, 0)[item]])].item()


@contextlib.contextmanager
def every_lock_held():
    """By another thread, which a forked child does not have."""
    held, done = threading.Event(), threading.Event()

    def hold():
        with pending_faults._lock, deferred._lock:
            held.set()
            done.wait()

    threading.Thread(target=hold).start()
    try:
        held.wait()
        yield
    finally:
        done.set()


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_goes_on_after_a_fault_and_has_none_of_its_parents(start_method, device, request):
    if start_method == "spawn" and request.node.callspec.params["device"] == "simulated":
        pytest.skip("a spawned worker has no simulator")
    look_up([9], device, on_fault="defer")
    loader = torch.utils.data.DataLoader(
        Lookups(), None, num_workers=1, multiprocessing_context=start_method, timeout=120
    )
    with every_lock_held():
        batches = iter(loader)
    assert next(batches) == 1
    assert fields(fault_of(next, batches), "op", "value") == ("index", 7)
    assert list(batches) == [2, 0]
    assert fields(pending(), "value", "repeats") == (9, 0)


def test_every_kind_of_ending():
    """Each in a forked child that ends as an interpreter does, which saves importing torch again."""
    result = run_script("""
        import atexit
        last_handlers = []
        atexit.register(lambda: [handler() for handler in last_handlers])

        import ctypes, logging, os, resource, signal, sys, threading, time, torch, safeops
        from safeops._faults import deferred, investigation

        table, good = torch.ones(3), torch.tensor([1])

        def in_daemon(work, is_ready):
            threading.Thread(target=work, daemon=True).start()
            is_ready.wait()

        def parked_in_a_guarded_op(mode, bad_id):
            is_parked = threading.Event()
            logging.getLogger("safeops").addFilter(lambda _: (is_parked.set(), time.sleep(1000)))
            safeops.configure(on_fault=mode)
            in_daemon(lambda: table[torch.tensor([bad_id])], is_parked)

        def busy_in_guarded_ops():
            safeops.gather(table, 0, torch.tensor([6]), on_fault="defer")
            has_begun = threading.Event()
            def work():
                while True:
                    table[good], safeops.gather(table, 0, good, on_fault="defer"), has_begun.set()
            in_daemon(work, has_begun)

        def busy_explaining(look_up):
            has_begun = threading.Event()
            def work():
                while True:
                    try:
                        look_up(table, 0, torch.arange(100_000))
                    except safeops.OutOfBoundsError:
                        has_begun.set()
            for _ in range(4):
                in_daemon(work, has_begun)

        def stuck_explaining(bad_id):
            is_stuck = threading.Event()
            investigation.investigate = lambda *_: (is_stuck.set(), time.sleep(1000))
            in_daemon(lambda: safeops.gather(table, 0, torch.tensor([bad_id]), on_fault="defer"), is_stuck)

        def stuck_while_reading_the_device():
            deferred.PATIENCE_AT_EXIT, file = 0.1, deferred.file
            deferred.file = lambda *args: (deferred._lock.acquire(), file(*args))
            stuck_explaining(9)

        def joined_by_a_later_exit_handler():
            is_exiting = threading.Event()
            def work():
                is_exiting.wait()
                try:
                    safeops.gather(table, 0, torch.tensor([3]), on_fault="defer")
                except safeops.OutOfBoundsError as fault:
                    print(fault, file=sys.stderr)
            (thread := threading.Thread(target=work, daemon=True)).start()
            last_handlers.extend([is_exiting.set, thread.join])

        def aborted_for_another_reason():
            last_handlers.append(ctypes.CDLL("libstdc++.so.6")._ZSt9terminatev)

        def with_a_dead_context():
            safeops.gather(table, 0, torch.tensor([7]), on_fault="defer")
            def wait():
                raise RuntimeError("device-side assert triggered")
            deferred.wait = wait

        guard = safeops.guard()
        guard.__enter__()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for ending in (
            lambda: parked_in_a_guarded_op("raise", 4),
            lambda: parked_in_a_guarded_op("defer", 5),
            busy_in_guarded_ops,
            with_a_dead_context,
            lambda: busy_explaining(safeops.gather),
            lambda: busy_explaining(torch.gather),
            lambda: stuck_explaining(8),
            stuck_while_reading_the_device,
            joined_by_a_later_exit_handler,
            aborted_for_another_reason,
        ):
            if os.fork() == 0:
                signal.alarm(100)
                ending()
                sys.exit()
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        os._exit(0)
    """)
    assert list(map(int, result.stdout.split())) == [0, 1, 1, 1, 0, 0, 1, 1, 0, -signal.SIGABRT], result.stderr
    assert [result.stderr.count(f"[0] is {bad_id},") for bad_id in range(3, 10)] == [1, 0, 1, 1, 1, 1, 1]
