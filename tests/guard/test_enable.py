"""The guard without a `with` statement, and the options in force."""

import gc
import inspect

import pytest
import torch

import safeops
from tests.support import fault_of, on_another_thread

DEFAULTS = {"on_fault": "raise", "finite": "auto", "save_to": False}


def bad_call():
    return torch.ones(3)[torch.tensor([5])]


def assert_is_stock():
    with pytest.raises(IndexError) as caught:
        bad_call()
    assert (type(caught.value), safeops.get_options()) == (IndexError, DEFAULTS)


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    safeops.disable()


def test_enable_and_disable():
    safeops.disable()
    safeops.enable(finite="nan")
    assert on_another_thread(lambda: fault_of(bad_call)).value == 5
    safeops.enable(on_fault="defer")
    assert (bad_call().item(), safeops.get_options()) == (0, {**DEFAULTS, "on_fault": "defer"})
    assert fault_of(safeops.disable).value == 5
    assert_is_stock()


def test_a_refused_option_changes_nothing():
    with pytest.raises(ValueError, match="finite cannot be 'none'"):
        safeops.enable(finite="none")
    assert_is_stock()


def test_blocks_and_enable_leave_each_other_on():
    with safeops.guard():
        safeops.enable()
    fault_of(bad_call)
    with safeops.guard():
        safeops.disable()
        fault_of(bad_call)
    assert_is_stock()


def test_a_block_that_is_entered_by_hand_stays_open(monkeypatch):
    from safeops._faults import entering

    monkeypatch.setattr(entering, "_entered", set())
    safeops.guard().__enter__()
    gc.collect()
    assert fault_of(bad_call).value == 5
    entering._entered.pop().__exit__(None, None, None)
    assert_is_stock()


def test_a_block_as_a_decorator_and_used_twice():
    block = safeops.guard()
    guarded = block(bad_call)
    assert [fault_of(guarded).value for _ in range(2)] == [5, 5]
    with block, pytest.raises(RuntimeError, match="open already"):
        block.__enter__()
    assert_is_stock()


def test_get_options_gives_what_configure_takes(tmp_path):
    before = safeops.get_options()
    safeops.configure(finite="off", save_to=tmp_path)
    with safeops.options(on_fault="warn"):
        assert safeops.get_options() == {"on_fault": "warn", "finite": "off", "save_to": str(tmp_path)}
    safeops.configure(**before)
    assert safeops.get_options() == DEFAULTS


@pytest.mark.parametrize("function", [safeops.configure, safeops.options, safeops.guard, safeops.enable])
def test_each_option_is_a_parameter(function):
    assert list(inspect.signature(function).parameters)[:3] == list(safeops.get_options())
