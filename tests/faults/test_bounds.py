"""Each table stops growing, and no fault goes uncounted. tests/long_run.py measures the bytes."""

import signal
import weakref

import pytest
import torch

import safeops
from safeops._faults import pending_faults
from safeops._native import library
from tests.interrupts import interruptible
from tests.long_run import generated_lookup
from tests.support import fault_of, look_up, pending


def fault_at(sites, device="cpu"):
    for number in sites:
        generated_lookup(number, "defer")(torch.tensor([7], device=device), torch.ones(3, 2, device=device))


def counts_by_file(**options):
    return {site and site.filename: count for site, count in safeops.fault_counts(**options).items()}


def test_pending_faults():
    safeops.configure(on_fault="defer")
    fault_at([*range(1_050), 0, 1_049])
    fault = pending()
    assert (fault.call_site.filename, fault.repeats, len(fault.others)) == ("generated_0.py", 1, 999)
    assert str(fault).endswith("also: 51 more from other call sites, which are too many to list")
    assert sum(safeops.fault_counts().values()) == 1_052


@pytest.mark.parametrize("scope", ["process", "thread"])
def test_collected_faults(scope, device, monkeypatch):
    monkeypatch.setattr(pending_faults, "MOST_HELD_SITES", 3)
    with safeops.collect(scope=scope) as faults:
        fault_at(range(5), device)
    assert [fault.call_site.filename for fault in faults] == [f"generated_{number}.py" for number in range(3)]
    assert ["2 more from other call sites" in str(fault) for fault in faults] == [True, False, False]


def test_counts_and_their_reset(monkeypatch):
    monkeypatch.setattr(pending_faults, "MOST_COUNTED_SITES", 2)
    with safeops.collect():
        fault_at([0, 1, 2, 3, 0])
    assert counts_by_file() == counts_by_file(reset=True) == {"generated_0.py": 2, "generated_1.py": 1, None: 2}
    assert counts_by_file() == {}
    fault_of(fault_at, [3])
    assert counts_by_file() == {"generated_3.py": 1}


def test_a_reset_leaves_a_pending_fault():
    look_up([7], "cpu", on_fault="defer")
    safeops.fault_counts(reset=True)
    assert (pending().value, safeops.fault_counts()) == (7, {})


def test_warned_sites(monkeypatch):
    monkeypatch.setattr(pending_faults, "MOST_WARNED_SITES", 2)
    with pytest.warns(safeops.SafeOpsWarning) as caught, safeops.options(on_fault="warn"):
        fault_at([0, 1, 0, 1, 2, 2, 0])
    assert [each.filename for each in caught] == [f"generated_{number}.py" for number in (0, 1, 2, 0)]


@pytest.mark.slow
def test_described_stacks_and_remembered_launches(sim):
    ids, table, codes = torch.tensor([1]), torch.ones(3, 2), []
    with safeops.options(on_fault="defer"):
        for number in range(16_500):
            function = generated_lookup(number, "defer")
            function(ids, table)
            codes.append(weakref.ref(function.__code__))
    assert 0 < sum(code() is not None for code in codes[:-1]) <= 16_384
    assert library.remembered_contexts() == 16_384


def test_scopes_whose_last_wait_was_interrupted(sim):
    for _ in range(3):
        with interruptible(), pytest.raises(KeyboardInterrupt), safeops.options(on_fault="defer", scope="thread"):  # noqa: PT012
            look_up([1], "cpu")
            sim.signal_in_next_wait(signal.SIGINT)
    safeops.check()
    assert (library.remembered_scopes(), library.remembered_contexts()) == (0, 0)
