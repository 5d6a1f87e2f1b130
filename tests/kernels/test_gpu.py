"""What only a real GPU can show. scripts/gpu-check runs these."""

import signal
import threading

import pytest
import torch
import torch.nn.functional as F

import safeops
from safeops import torch_scatter
from tests.cases import every_case, spoilt
from tests.interrupts import interruptible
from tests.support import assert_equal, fault_of, fields, look_up, on_another_thread, pending, run_script, stock

pytestmark = pytest.mark.gpu
HALF_A_SECOND = 10**9  # in clock cycles


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_kernels_run_on_the_current_stream(mode):
    table, ids = torch.arange(6.0, device="cuda").view(3, 2), torch.tensor([99], device="cuda")
    look_up([0], "cuda", on_fault=mode)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(HALF_A_SECOND)
        ids.fill_(2)  # on any other stream, the lookup would still see 99
        assert safeops.embedding(ids, table, on_fault=mode).tolist() == [[4, 5]]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    assert fault_of(look_up, [7], "cuda:1").device == torch.device("cuda:1")
    assert torch.cuda.current_device() == 0


@every_case
def test_a_cpu_index_is_treated_as_stock_treats_it(case):
    index, *values = case.inputs("cuda")
    try:
        expected = case.stock(index.cpu(), *values)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="same device"):
            case.call(safeops, index.cpu(), *values)
    else:
        torch.testing.assert_close(case.call(safeops, index.cpu(), *values), expected)


@pytest.mark.parametrize("mode", ["defer", "warn"])
def test_the_profiler_sees_no_wait_copy_or_memset(mode):
    table, ids = torch.ones(3, 8, device="cuda"), torch.tensor([1], device="cuda")
    safeops.embedding(ids, table, on_fault=mode)
    torch.cuda.synchronize()
    with torch.profiler.profile() as profile, torch.profiler.record_function("calls"):
        for _ in range(5):
            safeops.embedding(ids, table, on_fault=mode)
    events = profile.events()
    span = next(event.time_range for event in events if event.name == "calls")
    inside = [event.name.lower() for event in events if span.start <= event.time_range.start <= span.end]
    assert sum("gather_kernel" in event.name for event in events) == 5
    assert [name for name in inside if any(word in name for word in ("synchronize", "memcpy", "memset"))] == []


def test_defer_returns_while_the_stream_is_busy():
    table, batches = (
        torch.ones(3, 2, device="cuda"),
        [torch.tensor([0] * n + [7], device="cuda") for n in range(1, 200)],
    )
    look_up([0], "cuda", on_fault="defer")
    torch.cuda._sleep(4 * HALF_A_SECOND)
    for ids in batches:
        safeops.embedding(ids, table, on_fault="defer")
    assert not torch.cuda.current_stream().query()
    assert fields(pending(), "position", "repeats") == ((1,), len(batches) - 1)


def test_a_check_waits_for_our_launches_alone():
    """In a process of its own, since one captured graph makes every later wait the whole device's."""
    result = run_script(f"""
        import safeops, torch
        from tests.support import pending
        table, bad = torch.ones(3, 2, device="cuda"), torch.tensor([7], device="cuda")
        ours, other = torch.cuda.Stream(), torch.cuda.Stream()
        safeops.embedding(bad - 7, table, on_fault="defer"), torch.cuda._sleep(1)  # loading a kernel may wait
        torch.cuda.synchronize()
        with torch.cuda.stream(ours):
            torch.cuda._sleep({HALF_A_SECOND})
            safeops.embedding(bad, table, on_fault="defer")
        for stream in (ours, other):
            with torch.cuda.stream(stream):
                torch.cuda._sleep({10 * HALF_A_SECOND})
        print(pending().value, ours.query(), other.query())
    """)
    assert result.stdout == "7 False False\n", result.stderr


def test_thousands_in_flight_on_several_streams():
    table, good, bad = (
        torch.ones(3, 2, device="cuda"),
        torch.tensor([1], device="cuda"),
        torch.tensor([1, 7], device="cuda"),
    )
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()
    for launch in range(5000):
        with torch.cuda.stream(streams[launch % 4]):
            safeops.embedding(bad if launch % 501 == 500 else good, table, on_fault="defer")
    assert fields(pending(), "position", "value", "count", "repeats") == ((1,), 7, 1, 8)


@every_case
@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_cuda_graphs(case, mode):
    index, *values = case.inputs("cuda")
    good, (bad, position) = index.clone(), spoilt(index)
    expected, graph = case.stock(index, *values), torch.cuda.CUDAGraph()
    site = fault_of(case.call, safeops, bad, *values).call_site
    with torch.cuda.graph(graph):
        output = case.call(safeops, index, *values, on_fault=mode)
    for batch in (good, bad, bad + 100, good):
        index.copy_(batch)
        graph.replay()
    assert fields(pending(), "call_site", "position", "value", "count", "repeats") == (site, position, 99, 1, 1)
    torch.testing.assert_close(output, expected)


def test_the_first_call_may_be_inside_a_capture():
    result = run_script("""
        import safeops, torch
        table, ids, graph = torch.ones(3, 2, device="cuda"), torch.tensor([7], device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            safeops.embedding(ids, table)
        graph.replay()
        safeops.check()
    """)
    assert "OutOfBoundsError: embedding: input[0] is 7" in result.stderr or "first warm up" in result.stderr


def test_reduce_overhead():
    torch.compiler.reset()
    module = safeops.nn.Embedding(5, 8, device="cuda")

    def loss(ids):
        return module(ids).square().sum()

    compiled, ids = torch.compile(loss, mode="reduce-overhead", fullgraph=True), torch.tensor([1, 4, 1], device="cuda")
    expected = torch.autograd.grad(stock.embedding(ids, module.weight).square().sum(), module.weight)[0]
    for _ in range(4):
        module.zero_grad()
        compiled(ids).backward()
        torch.testing.assert_close(module.weight.grad, expected)
    module.zero_grad()
    compiled(ids + 1).backward()
    assert fields(pending(), "position", "call_site") == ((1,), (__file__, loss.__code__.co_firstlineno + 1))


def test_the_guard_under_reduce_overhead():
    torch.compiler.reset()
    table, good = torch.randn(5, 5, device="cuda"), torch.tensor([1, 4, 1], device="cuda")

    def loss(ids):
        return F.cross_entropy(F.embedding(ids, table), good)

    compiled, expected = torch.compile(loss, mode="reduce-overhead", fullgraph=True), loss(good)
    with safeops.guard():
        for _ in range(4):  # it warms up, captures, and then replays
            torch.testing.assert_close(compiled(good), expected)
        assert compiled(good + 1).isfinite()
        assert fields(pending(), "op", "position", "value") == ("embedding", (1,), 5)


# Each takes 5 x 3 floats and four integers, of which the third may be bad.
CAPTURED = {
    "index": lambda x, i: x[i, i % 3],
    "index_add": lambda x, i: x.index_add(0, i, x[:4]),
    "cross_entropy": lambda x, i: F.cross_entropy(x.t()[:1].expand(4, 5), i),
    "repeat_interleave": lambda x, i: x[:4].repeat_interleave(i, 0, output_size=7),
    "segment_sum_csr": torch_scatter.segment_sum_csr,
    "segment_max_csr": lambda x, i: torch_scatter.segment_max_csr(x, i)[0],
}


@pytest.mark.parametrize("op", CAPTURED)
def test_the_guard_and_segments_in_a_cuda_graph(op):
    x, (good, bad) = torch.randn(5, 3, device="cuda"), torch.tensor([[0, 1, 2, 4], [0, 1, -9, 4]], device="cuda")
    index, expected, graph = good.clone(), CAPTURED[op](x.cpu(), good.cpu()), torch.cuda.CUDAGraph()
    with safeops.guard():
        with safeops.options(on_fault="defer"):
            CAPTURED[op](x, index)  # loads its kernels
        with torch.cuda.graph(graph):
            output = CAPTURED[op](x, index)
    for batch in (bad, good):
        index.copy_(batch)
        graph.replay()
    assert fields(pending(), "op", "position", "value") == (op, (2,), -9)
    torch.testing.assert_close(output.cpu(), expected)


def test_watch_does_not_wait_and_follows_the_current_stream():
    x, stream = torch.tensor([4.0, -4.0], device="cuda", requires_grad=True), torch.cuda.Stream()
    with safeops.watch():
        x.abs().sqrt().sum().backward()  # loading a kernel may wait
    torch.cuda.synchronize()
    with safeops.collect() as faults, safeops.watch(), torch.cuda.stream(stream):
        torch.cuda._sleep(4 * HALF_A_SECOND)
        loss = x.sqrt().sum()
        assert not stream.query()
        loss.backward()
    assert [fields(fault.origin, "op", "operands") for fault in faults] == [("sqrt", (-4.0,))]


def test_a_saved_fault_opens_where_there_is_no_gpu(tmp_path):
    with safeops.options(save_to=tmp_path):
        path = fault_of(look_up, [1, 7], "cuda").saved_to
    script = f"import safeops; fault = safeops.load({path!r}); print(fault.device, fault.tensors['input'].tolist())"
    result = run_script(script, CUDA_VISIBLE_DEVICES="")
    assert result.stdout == "cuda:0 [1, 7]\n", result.stderr


def test_autocast_promotes_scatter_add():
    inputs = torch.ones(3, device="cuda").half(), 0, torch.tensor([1], device="cuda"), torch.ones(1, device="cuda")
    with torch.autocast("cuda"):
        assert_equal(safeops.scatter_add(*inputs), stock.scatter_add(*inputs))


def test_running_out_of_memory_raises_torchs_error():
    ids = torch.zeros((), dtype=torch.long, device="cuda").expand(2**30)
    with pytest.raises(torch.OutOfMemoryError):
        safeops.embedding(ids, torch.ones(1, 512, device="cuda"))
    assert look_up([1], "cuda").tolist() == [[1, 1]]


def test_a_hundred_million_bad_indices():
    ids = torch.arange(100_000_000, device="cuda")
    fault = fault_of(safeops.gather, torch.ones(3, device="cuda"), 0, ids)
    assert fields(fault, "position", "count", "lowest", "highest") == ((3,), 99_999_997, 3, 99_999_999)


def test_importing_does_not_start_cuda():
    """Torch's own flag would not show what our copy of the runtime did, so this asks the driver."""
    result = run_script("""
        import ctypes, torch

        def is_driver_started():
            return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0

        before = is_driver_started()
        import safeops
        with safeops.guard(on_fault="defer"):
            torch.ones(2)[torch.tensor([1])]
        print(is_driver_started() == before, torch.cuda.is_initialized())
        torch.cuda.init()
        print(is_driver_started())
    """)
    assert result.stdout == "True False\nTrue\n", result.stderr


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_no_context_is_made_on_a_device_that_is_not_used():
    result = run_script("""
        import torch
        from tests.support import look_up, on_another_thread, pending

        on_another_thread(lambda: look_up([7], "cuda:1", on_fault="defer"))
        print(on_another_thread(pending).device, [torch._C._cuda_hasPrimaryContext(device) for device in (0, 1)])
    """)
    assert result.stdout == "cuda:1 [False, True]\n", result.stderr


def test_raise_works_beside_another_threads_capture():
    table, bad = torch.ones(3, device="cuda"), torch.tensor([7], device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def scan():
        with torch.cuda.stream(stream):
            return fault_of(safeops.check_range, bad, 0, 3).value

    torch.cuda.synchronize()
    assert scan() == 7
    with torch.cuda.graph(graph):
        doubled = table * 2
        assert on_another_thread(scan) == 7
    graph.replay()
    assert doubled.tolist() == [2, 2, 2]


@interruptible()
def test_an_interrupt_during_a_real_wait():
    table, bad = torch.ones(3, 2, device="cuda"), torch.tensor([7], device="cuda")
    for mode in ("raise", "defer"):
        look_up([0], "cuda", on_fault=mode)
        torch.cuda._sleep(4 * HALF_A_SECOND)
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt), safeops.options(on_fault=mode):
            safeops.embedding(bad, table)
        assert look_up([1], "cuda").tolist() == [[1, 1]]
    assert fields(pending(), "value", "repeats") == (7, 0)
