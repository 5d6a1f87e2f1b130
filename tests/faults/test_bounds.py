"""Each table stops growing, and no fault goes uncounted. tests/long_run.py measures the bytes."""

import contextvars
import gc
import signal
import sys
import weakref

import pytest
import torch

import safeops
from safeops._faults import pending_faults, scopes
from safeops._native import library
from tests.interrupts import interruptible
from tests.long_run import bytes_in_use, generated_lookup
from tests.support import fault_of, fields, look_up, pending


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


def captured_at(site, ids, sim):
    table = torch.ones(3, 2)
    return sim.capture(lambda: (table, generated_lookup(site, "defer")(ids, table)))


def test_captured_launches(sim):
    library.reset_slots(slots=4, contexts=3)  # only the first has a slot of its own
    ids = torch.tensor([1, 7])
    replays = [captured_at(site, ids, sim) for site in range(8)]
    assert library.remembered_contexts() == 3
    for site, expected in [
        (0, ("embedding", ("generated_0.py", 1), (1,))),
        (1, ("a checked op", None, None)),
        (6, ("embedding", ("generated_6.py", 1), (1,))),
    ]:
        with safeops.collect(scope="thread") as faults:
            replays[site]()
        assert [fields(fault, "op", "call_site", "position") for fault in faults] == [expected]


def test_a_forgotten_launch_in_a_shared_slot_blames_no_other_line(sim):
    library.reset_slots(slots=3, contexts=2)
    safeops.configure(on_fault="defer")
    for site, id in enumerate([7, 0, 0]):
        generated_lookup(site, "defer")(torch.tensor([id]), torch.ones(3, 2))
    assert fields(pending(), "op", "call_site") == ("a checked op", None)


def relay(count, context):
    """Each task starts the next from inside its block, and ends first. Returns the last, whose block is open."""
    earlier = None
    for _ in range(count):
        context, block = context.copy(), safeops.options(finite="nan", scope="thread")
        context.run(block.__enter__)
        if earlier:
            earlier[0].run(earlier[1].__exit__, None, None, None)
        earlier = context, block
    return earlier


def test_a_scope_keeps_no_closed_one_around_it():
    def scopes_alive():
        gc.collect()
        return sum(type(each) is scopes.Scope for each in gc.get_objects())

    before = scopes_alive()
    with safeops.options(on_fault="warn", scope="thread"):
        context, block = relay(50, contextvars.copy_context())
        options, alive = context.run(safeops.get_options), scopes_alive() - before
        context.run(block.__exit__, None, None, None)
    assert (options["on_fault"], options["finite"], alive) == ("warn", "nan", 2)


def test_nor_does_the_runtime():
    """Kept, these would take over 20 MB, and more stack to free than a thread has."""
    before, last = bytes_in_use(), None
    for number in range(200_000):
        scope = library.Scope(last, 1 << 40 | number, 0, number)
        scope.set_open(True)
        if last:
            last.set_open(False)
            library.release_slots(1 << 40 | number - 1)
        last = scope
    grown = bytes_in_use() - before
    last.set_open(False)
    library.release_slots(1 << 40 | number)
    assert grown < 2 << 20


def test_scopes_whose_last_wait_was_interrupted(sim):
    for _ in range(3):
        with interruptible(), pytest.raises(KeyboardInterrupt), safeops.options(on_fault="defer", scope="thread"):  # noqa: PT012
            look_up([1], "cpu")
            sim.signal_in_next_wait(signal.SIGINT)
    safeops.check()
    assert (library.remembered_scopes(), library.remembered_contexts()) == (0, 0)


def test_what_a_watch_notes_of_a_modules_buffers_goes_with_the_module():
    def objects_after(modules):
        for _ in range(modules):
            module = torch.nn.Identity().eval()
            module.register_buffer("mask", torch.full((2,), -torch.inf))
            module(torch.ones(2))
        safeops.check()
        gc.collect()
        return sys.getallocatedblocks()

    with safeops.watch():
        assert -objects_after(200) + objects_after(1000) < 500
