"""A KeyboardInterrupt leaves nothing stuck, loses no deferred fault, and hands none to the next call."""

import contextlib
import signal
import threading

import pytest
import torch

import safeops
from tests.interrupts import interruptible, interrupts_everywhere
from tests.support import fault_of, fields, look_up, pending


@contextlib.contextmanager
def interrupted_in_its_wait(sim):
    with interruptible(), pytest.raises(KeyboardInterrupt):  # noqa: PT012
        sim.signal_in_next_wait(signal.SIGINT)
        yield


@pytest.mark.simulator
def test_in_the_wait_of_raise(sim):
    table = torch.ones(3)
    with interrupted_in_its_wait(sim):
        safeops.scatter_(table, 0, torch.tensor([0, 9]), 5.0)
    assert safeops.scatter_(table, 0, torch.tensor([1]), 2.0).tolist() == [1, 2, 1]


@pytest.mark.simulator
@pytest.mark.parametrize("waiter", ["check", "step", "a later op"])
def test_in_the_wait_for_a_deferred_fault(waiter, sim):
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    step = torch.optim.SGD([weight], lr=1).step
    look_up([9], "cpu", on_fault="defer")
    sim.progress()
    with interrupted_in_its_wait(sim):
        {"check": safeops.check, "step": step, "a later op": lambda: look_up([1], "cpu")}[waiter]()
    assert look_up([1], "cpu").tolist() == [[1, 1]]
    assert (*fields(fault_of(step), "value", "repeats"), weight.item()) == (9, 0, 1)


@pytest.mark.simulator
def test_in_the_wait_of_collect(sim):
    with interrupted_in_its_wait(sim), safeops.collect() as interrupted:
        look_up([9], "cpu")
    with safeops.collect() as later:
        look_up([1], "cpu")
    assert ([fault.value for fault in interrupted], later) == ([9], [])
    assert fault_of(look_up, [8], "cpu").value == 8


def ends_on_another_thread(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(30)
    return not thread.is_alive()


def forget_faults():
    with contextlib.suppress(safeops.SafeOpsError):
        safeops.check()


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_anywhere_in_a_guarded_op(mode, device):
    table = torch.ones(3, device=device)
    good, bad = torch.tensor([1], device=device), torch.tensor([7], device=device)
    interrupts = 0

    def both():
        """Only a fault leads the guard into Python."""
        with contextlib.suppress(safeops.SafeOpsError):
            table.gather(0, good), table.gather(0, bad), safeops.check()

    with safeops.guard(on_fault=mode), torch.enable_grad():
        for _ in interrupts_everywhere(both, prepare=forget_faults):
            interrupts += 1
            assert torch.is_grad_enabled()
            assert fault_of(lambda: (table.gather(0, bad), safeops.check())).value == 7
        forget_faults()
    assert (interrupts > 50, (table.requires_grad_() * 2).requires_grad) == (True, True)


@pytest.mark.simulator
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one lands in a closing generator
def test_anywhere_in_an_op_that_notices_a_fault(sim):
    def ring():
        forget_faults()
        look_up([9], "cpu", on_fault="defer")
        sim.progress()

    ids, table, interrupts = torch.tensor([1]), torch.ones(3, 2), 0
    for _ in interrupts_everywhere(lambda: safeops.embedding(ids, table), prepare=ring):
        interrupts += 1
        assert ends_on_another_thread(forget_faults)
        assert safeops.embedding(ids, table).tolist() == [[1, 1]]
    assert interrupts > 50
    assert pending().value == 9
