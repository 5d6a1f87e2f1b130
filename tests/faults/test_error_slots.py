"""The CUDA error buffer, where only the simulator can count calls and hold faults back."""

import concurrent.futures
import gc
import tracemalloc

import pytest
import torch

import safeops
from safeops._native import library
from tests.cases import every_case
from tests.simulator.device import WAITS_AND_COPIES
from tests.support import fault_of, fields, look_up, next_line, on_another_thread, pending, run_script

pytestmark = pytest.mark.simulator
TABLE = torch.ones(3, 2)


def calls_during(sim, function, *names):
    before = sim.counts(*names)
    function()
    return {name: count - before[name] for name, count in sim.counts(*names).items() if count != before[name]}


@every_case
@pytest.mark.parametrize("mode", ["defer", "warn"])
def test_a_clean_call_adds_no_wait_copy_or_memset(case, mode, sim):
    inputs = case.inputs("cpu", requires_grad=True)

    def step():
        case.call(safeops, *inputs, on_fault=mode, finite="all").sum().backward()

    assert calls_during(sim, step, "cudaLaunchKernelEx")
    assert calls_during(sim, step, *WAITS_AND_COPIES) == {}


def test_raise_is_one_launch_and_one_wait(sim):
    table = torch.ones(3, 2, requires_grad=True)
    counted = ("cudaLaunchKernelEx", *WAITS_AND_COPIES)
    assert calls_during(sim, lambda: look_up([1], "cpu"), *counted) == {
        "cudaLaunchKernelEx": 1,
        "cudaStreamSynchronize": 1,
    }
    assert calls_during(sim, safeops.embedding(torch.tensor([1]), table).sum().backward, *WAITS_AND_COPIES) == {}


@every_case
@pytest.mark.parametrize("finite", ["auto", "nan", "all", "off"])
def test_raise_waits_once_for_each_call(case, finite, sim):
    inputs, calls = case.inputs("cpu", requires_grad=True), 2 if case.name == "check_finite" and finite != "off" else 1
    waits = calls_during(sim, lambda: case.call(safeops, *inputs, finite=finite), *WAITS_AND_COPIES)
    assert waits == {"cudaStreamSynchronize": calls}


@pytest.mark.parametrize("op", [safeops.embedding, safeops.embedding_bag])
@pytest.mark.parametrize("finite", ["auto", "nan"])
def test_max_norm_waits_once(op, finite, sim):
    def call():
        op(torch.tensor([[0, 1]]), torch.ones(3, 2), max_norm=1.0, finite=finite)

    assert calls_during(sim, call, *WAITS_AND_COPIES) == {"cudaStreamSynchronize": 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("bad", [0, 1])
def test_no_launch_writes_after_an_earlier_one_faulted(dtype, accumulate, bad, sim):
    table, indices = torch.zeros(3, 3, dtype=dtype), [torch.tensor([0, 1]), torch.tensor([2, 1])]
    indices[bad][1] = 7
    fault = fault_of(safeops.index_put_, table, indices, torch.ones(2, dtype=dtype), accumulate)
    assert (*fields(fault, "argument", "repeats"), table.any(), table._version) == (f"indices[{bad}]", 0, False, 0)


def test_a_fault_comes_before_a_later_refusal_of_the_same_call(sim):
    indices = torch.tensor([0, 7]), torch.tensor([0, 1])
    assert fault_of(safeops.index_put, torch.zeros(3, 3), indices, torch.ones(5)).value == 7
    assert look_up([1], "cpu").tolist() == [[1, 1]]


def test_a_step_waits_once_and_only_for_deferred_checks(sim):
    step = torch.optim.SGD([torch.ones(1, requires_grad=True)]).step
    for device in (0, 1):
        with sim.installed(device):
            look_up([1], "cpu", on_fault="warn")
    assert calls_during(sim, step, *WAITS_AND_COPIES) == {}
    for _ in range(3):
        look_up([1], "cpu", on_fault="defer")
    assert sum(calls_during(sim, step, *WAITS_AND_COPIES).values()) == 2  # one for each device
    assert calls_during(sim, step, *WAITS_AND_COPIES) == {}


def test_a_step_waits_for_the_whole_device_only_once_it_has_a_graph():
    result = run_script("""
        import safeops, torch
        from tests.simulator.device import simulator
        from tests.support import fault_of, look_up
        step, ids = torch.optim.SGD([torch.ones(1, requires_grad=True)]).step, torch.tensor([8])
        with simulator().installed() as sim:
            for stream, index in ((1, 0), (2, 7), (2, 0), (0, 0)):
                sim.use_stream(stream)
                look_up([index], "cpu", on_fault="defer")
            sim.use_stream(3)
            print(fault_of(step).value, sim.counts("cudaDeviceSynchronize"))
            with safeops.watch():
                torch.ones(1).exp()
            print(sim.counts("cudaDeviceSynchronize"))
            sim.use_stream(0)
            sim.capture(lambda table=torch.ones(3, 2): (table, safeops.embedding(ids, table)))()
            print(fault_of(step).value, sim.counts("cudaDeviceSynchronize")["cudaDeviceSynchronize"] > 0)
    """)
    assert result.stdout == "7 {'cudaDeviceSynchronize': 0}\n{'cudaDeviceSynchronize': 0}\n8 True\n", result.stderr


def test_a_later_op_logs_a_fault_once_its_flag_is_set(sim, caplog):
    look_up([9], "cpu", on_fault="defer")
    look_up([1], "cpu", on_fault="defer")
    assert not caplog.records
    sim.progress()
    look_up([1], "cpu", on_fault="defer")
    assert [record.fault["value"] for record in caplog.records] == [9]
    assert pending().value == 9


def test_thousands_in_flight_on_several_streams_and_threads(sim):
    def work(stream):
        sim.use_stream(stream)
        for length in range(1, 700):
            ids = torch.zeros(length % 50 + 1, dtype=torch.long)
            ids[-1] = 100 + stream if length % 300 == 10 * stream else 0
            safeops.embedding(ids, TABLE, on_fault="defer") if stream < 3 else safeops.gather(
                TABLE[0], 0, ids, on_fault="defer"
            )

    def run_all():
        for stream in (1, 2, 3):
            on_another_thread(lambda stream=stream: work(stream))

    assert calls_during(sim, run_all, *WAITS_AND_COPIES) == {}
    first = pending()
    described = [fields(fault, "op", "position", "value", "repeats") for fault in (first, *first.others)]
    assert described == [("embedding", (10,), 101, 5), ("gather", (30,), 103, 2)]


def test_both_devices_are_drained(sim):
    for device in (0, 1):
        with sim.installed(device):
            look_up([5 + device], "cpu", on_fault="defer")
    assert fields(pending(), "value", "repeats") == (5, 1)


def test_more_sites_than_slots(sim):
    library.reset_slots(slots=4)
    look_up([0], "cpu", on_fault="defer")  # takes the one slot that is not shared
    look_up([4], "cpu", on_fault="warn")
    site = next_line()
    safeops.embedding(torch.tensor([5]), TABLE, on_fault="defer")
    safeops.embedding(torch.tensor([6]), TABLE, on_fault="defer")
    with pytest.warns(safeops.SafeOpsWarning, match="is 4,"):
        assert fields(pending(), "value", "call_site", "repeats") == (5, site, 1)


def test_a_fault_whose_context_was_dropped_is_still_raised(sim):
    library.reset_slots(contexts=4)
    site = next_line()
    safeops.gather(TABLE[0], 0, torch.tensor([9]), on_fault="defer")
    for length in range(1, 6):
        look_up([0] * length, "cpu", on_fault="defer")
    assert fields(pending(), "op", "call_site", "position") == ("gather", site, None)


def test_bookkeeping_is_bounded(sim):
    library.reset_slots(contexts=50)
    ids = torch.zeros(3000, dtype=torch.long)

    def memory_after(lengths):
        for length in lengths:
            safeops.embedding(ids[:length], TABLE, on_fault="defer")
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert (
            -memory_after(range(1, 500)) + memory_after(range(500, 3000)) < 20_000
        )  # unbounded, it is over a megabyte
    finally:
        tracemalloc.stop()
    assert library.remembered_contexts() == 50


def test_a_failed_launch_leaves_no_fault_for_the_next_call(sim):
    sim.fail_launch_after(1)  # the scan faults, and then the write cannot start
    with pytest.raises(RuntimeError, match="planted launch failure"):
        safeops.scatter_(torch.ones(3), 0, torch.tensor([9]), 1.0)
    assert look_up([1], "cpu").tolist() == [[1, 1]]


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_a_bad_replay_names_the_capture(mode, sim):
    ids, sites = torch.tensor([0, 1]), []

    def body():
        sites.append(next_line())
        return safeops.embedding(ids, TABLE, on_fault=mode)

    replay = sim.capture(body)
    for _ in range(2):
        for batch in ([1, 2], [2, 7], [0, 0], [8, 8]):
            ids.copy_(torch.tensor(batch))
            assert replay()[:, 0].tolist() == [float(value < 3) for value in batch]
        assert fields(pending(), "call_site", "position", "value", "count", "repeats") == (sites[0], (1,), 7, 1, 1)


def test_replays_reach_optimizers_and_collect(sim):
    ids = torch.tensor([7])
    replay = sim.capture(lambda: safeops.embedding(ids, TABLE))
    for _ in range(2):
        replay()
        with pytest.raises(safeops.OutOfBoundsError):
            torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    replay()
    with safeops.collect() as faults:
        ids += 1
        replay()
    assert ([fault.value for fault in faults], pending().value) == ([8], 7)


def test_nothing_waits_during_a_capture(sim):
    look_up([9], "cpu", on_fault="defer")
    sim.progress()
    ids, step = torch.tensor([1]), torch.optim.SGD([torch.ones(1, requires_grad=True)]).step
    sim.capture(lambda: (safeops.embedding(ids, TABLE), step()))
    assert pending().value == 9


def beside_a_capture(sim, function):
    """Runs it on a thread and a stream that are not the capture's."""

    def work():
        sim.use_stream(1)
        return function()

    return sim.capture(lambda: on_another_thread(work))()


def test_raise_works_beside_another_threads_capture(sim):
    assert beside_a_capture(sim, lambda: look_up([1], "cpu")).tolist() == [[1, 1]]
    assert beside_a_capture(sim, lambda: fault_of(look_up, [7], "cpu")).value == 7


def test_a_wait_that_fails_loses_nothing(sim):
    step = torch.optim.SGD([torch.ones(1, requires_grad=True)]).step
    ids = torch.tensor([1])
    sim.capture(lambda: safeops.embedding(ids, TABLE))  # from now on, a wait is for the whole device
    look_up([9], "cpu", on_fault="defer")
    sim.progress()
    assert beside_a_capture(sim, lambda: look_up([1], "cpu")).tolist() == [[1, 1]]  # its poll fails in silence
    with pytest.raises(RuntimeError, match="wait during a capture"):
        beside_a_capture(sim, safeops.check)
    assert fault_of(step).value == 9


def test_a_step_does_not_pass_another_threads_wait(sim, monkeypatch):
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    step, drain, steps = torch.optim.SGD([weight], lr=1).step, library.drain, []

    def drain_slowly(*args):
        if not steps:
            steps.append(pool.submit(step))
            concurrent.futures.wait(steps, timeout=0.2)
        return drain(*args)

    look_up([9], "cpu", on_fault="defer")
    monkeypatch.setattr(library, "drain", drain_slowly)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, safeops.collect():
        pass
    assert (fault_of(steps[0].result).value, weight.item()) == (9, 1)


def test_a_forked_child_never_touches_the_parents_buffer():
    result = run_script("""
        import os, safeops, torch
        from tests.simulator.device import simulator
        with simulator().installed() as sim:
            safeops.embedding(torch.tensor([4]), torch.ones(3, 2), on_fault="warn")
            sim.progress()
            if os.fork() == 0:
                os._exit(safeops._C.is_any_device_flagged())
            print(os.wait()[1], safeops._C.is_any_device_flagged())
    """)
    assert result.stdout == "0 True\n"


def test_a_fault_in_flight_at_exit_fails_the_process():
    result = run_script("""
        import safeops, torch
        from tests.simulator.device import simulator
        installed = simulator().installed()
        installed.__enter__()
        safeops.embedding(torch.tensor([4]), torch.ones(3, 2), on_fault="defer")
    """)
    assert result.returncode == 1
    assert "input[0] is 4," in result.stderr
