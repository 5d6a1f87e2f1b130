"""A watch beside threads that step, check or run backward."""

import os
import signal
import threading

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import safeops
from safeops._faults import deferred
from tests.support import fault_of, on_another_thread


def optimizer_after_backward(x):
    weight = torch.nn.Parameter(torch.ones_like(x))
    (x.sqrt() * weight).sum().backward()
    return torch.optim.SGD([weight], lr=0.5), weight


@pytest.mark.parametrize("register", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook])
def test_a_watch_that_opens_while_torch_goes_through_the_hooks_of_a_step(register):
    optimizer, weight = optimizer_after_backward(torch.tensor([4.0]))

    def watch_briefly():
        with safeops.watch(scope="thread"):
            pass

    with register(lambda *_: on_another_thread(watch_briefly)), register(lambda *_: None):
        optimizer.step()
    assert weight.item() == 0


def test_a_step_stops_though_another_threads_check_has_taken_its_fault(device, monkeypatch):
    settle, taken = deferred.settle, []

    def settle_second():
        monkeypatch.undo()
        taken.append(on_another_thread(lambda: fault_of(safeops.check)))
        return settle()

    with safeops.watch():
        optimizer, weight = optimizer_after_backward(torch.tensor([-1.0, 4.0], device=device))
        monkeypatch.setattr(deferred, "settle", settle_second)
        fault = fault_of(optimizer.step)
    assert [each.origin.op for each in (*taken, fault)] == ["sqrt", "sqrt"]
    assert (weight.tolist(), weight.grad) == ([1, 1], None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forks_while_another_thread_is_in_backward():
    """Before each node, the engine takes torch's lock on the callbacks. About one fork in a hundred finds it held."""
    is_done, loss = threading.Event(), torch.ones(1, requires_grad=True)
    for _ in range(3000):
        loss = loss.view(1)

    def differentiate():
        while not is_done.is_set():
            loss.backward(retain_graph=True)

    def has_ended(child):
        waiter = threading.Thread(target=os.waitpid, args=(child, 0))
        waiter.start()
        waiter.join(60)
        if is_stuck := waiter.is_alive():
            os.kill(child, signal.SIGKILL)
        return not is_stuck

    with safeops.watch(scope="thread"):
        thread = threading.Thread(target=differentiate)
        thread.start()
        try:
            assert all(has_ended(os.fork() or os._exit(0)) for _ in range(1000))
        finally:
            is_done.set()
            thread.join()
