"""An in-place op touches only what its index names."""

import ctypes
import mmap

import pytest
import torch
import torch.multiprocessing

import safeops
from safeops import torch_scatter
from tests.support import NAN, assert_equal, fault_of, fields, run_script, stock, whole_numbers

SIDE = 2048
ROWS = [9, 3, 9, 60, 3, 9]


def wide(index, like):
    return index[:, None].expand_as(like)


def reduction(reduce, include_self):
    return lambda m, x, i, s: m.scatter_reduce_(x, 0, wide(i, s), s, reduce, include_self=include_self)


def by_group(name, reduce):
    def call(m, x, i, s):
        if m is safeops:
            return torch_scatter.scatter(s, i, 0, out=x, reduce=name)
        x.scatter_reduce_(0, wide(i, s), s, reduce)
        return x.div_(i.bincount(minlength=len(x)).clamp(min=1)[:, None]) if name == "mean" else x

    return call


CALLS = {
    **{
        f"{reduce}-{include_self}": reduction(reduce, include_self)
        for reduce in ("sum", "prod", "mean", "amax", "amin")
        for include_self in (True, False)
    },
    **{f"out-{name}": by_group(name, reduce) for name, reduce in [("mean", "sum"), ("max", "amax"), ("mul", "prod")]},
    "scatter number": lambda m, x, i, s: m.scatter_(x, 0, wide(i, s), 1.5),
    "index_add": lambda m, x, i, s: m.index_add_(x, 0, i, s),
    "index_add negated": lambda m, x, i, s: m.index_add_(x, 0, i, torch._neg_view(s)),
    "index_copy": lambda m, x, i, s: m.index_copy_(x, 0, i[1:4], s[1:4]),
    "index_fill number": lambda m, x, i, s: m.index_fill_(x, 0, i, 1.5),
    "index_fill tensor": lambda m, x, i, s: m.index_fill_(x, 0, i, s[0, 0]),
    "index_put": lambda m, x, i, s: m.index_put_(x, (i[1:4], i[:3]), s[1:4, 0]),
    "index_put accumulate": lambda m, x, i, s: m.index_put_(x, (i[:, None], i), s[:, :6], True),
}
LAYOUTS = {"plain": lambda square: square[:, :64], "transposed": lambda square: square[:64].T}


def tensors(layout, square):
    """A table in `square`, an index, and a source. Few of its pages hold the 64 rows that the index can name."""
    table = LAYOUTS[layout](square)
    table[:64] = whole_numbers((64, 64), square.dtype)
    return table, torch.tensor(ROWS, device=square.device), whole_numbers((len(ROWS), 64), square.dtype, square.device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CALLS)
def test_against_stock(name, layout, dtype, device):
    table, index, source = tensors(layout, torch.ones(256, 256, dtype=dtype, device=device))
    expected = CALLS[name](stock, table.double(), index, source.double()).to(dtype)
    assert CALLS[name](safeops, table, index, source) is table
    assert_equal(table, expected)


@pytest.mark.parametrize("bad", ["index", "value"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CALLS)
def test_a_raised_fault_leaves_the_table_as_it_was(name, layout, bad, device):
    table, index, source = tensors(layout, torch.ones(256, 256, device=device))
    if bad == "index" or "number" in name:
        index[3] = 256
    else:
        source[:2, 0] = NAN
    before = table.clone()
    fault = fault_of(CALLS[name], safeops, table, index, source)
    assert isinstance(fault, safeops.OutOfBoundsError) == (index[3] == 256)
    assert_equal(table, before)


def protect(address, size, access):
    return ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access)


def assert_ends_at(last_line, run):
    done = run_script(f"from {run.__module__} import {run.__name__} as run; run()")
    assert done.stdout.splitlines()[-1] == last_line, done.stderr
    assert done.returncode < 0  # so the pages were guarded


def run_on_guarded_pages():
    """Any access to a page that holds none of the first 64 rows ends the process."""
    for layout, view in LAYOUTS.items():
        square = torch.frombuffer(mmap.mmap(-1, SIDE * SIDE * 64), dtype=torch.float32).view(SIDE * 4, SIDE * 4)
        assert protect(square.data_ptr(), square.nbytes, 0) == 0
        for row in square[:64]:
            assert protect(row.data_ptr(), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE) == 0
        table, index, source = tensors(layout, square)
        for name, call in CALLS.items():
            for mode in ("raise", "defer"):
                print(layout, name, mode, flush=True)
                with safeops.options(on_fault=mode):
                    call(safeops, table, index, source)
        with safeops.guard(on_fault="defer"):
            view(square)[index, index] = source[:, 0]
            view(square).put_(index, source[:, 0])
            view(square).index_reduce_(0, index, source, "mean", include_self=False)
            assert view(square)[index, index].shape == view(square).take(index).shape
    print("reading all of it", flush=True)
    table.sum()


def test_the_rest_of_the_table_is_not_even_read():
    assert_ends_at("reading all of it", run_on_guarded_pages)


def run_with_gradients_on_read_only_pages():
    """A gradient needs a copy of the table, but a write to any row past the first 64 ends the process."""
    table = torch.frombuffer(mmap.mmap(-1, SIDE * 64 * 4), dtype=torch.float32).view(SIDE, 64)
    assert protect(table[64:].data_ptr(), table[64:].nbytes, mmap.PROT_READ) == 0
    index, source = torch.tensor(ROWS), whole_numbers((len(ROWS), 64), torch.float32).requires_grad_()
    for name, call in CALLS.items():
        print(name, flush=True)
        call(safeops, table.detach(), index, source)
    with safeops.guard(on_fault="defer"):
        table.detach().scatter_reduce_(0, wide(index, source), source, "amax").sum().backward()
        table.detach().index_reduce_(0, index, source, "mean", include_self=False).sum().backward()
    print("writing all of it", flush=True)
    table.zero_()


def test_the_rest_of_the_table_is_not_written_when_a_gradient_flows():
    assert_ends_at("writing all of it", run_with_gradients_on_read_only_pages)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "out-mean"])
def test_gradients_through_a_write_to_a_view(name, device):
    def gradients(module):
        torch.manual_seed(0)
        base, source = (torch.randn(rows, 64).to(device).requires_grad_() for rows in (80, len(ROWS)))
        whole = base.clone()
        CALLS[name](module, whole[8:72], torch.tensor(ROWS, device=device), source)
        return torch.autograd.grad(whole, (base, source), torch.randn(80, 64).to(device), materialize_grads=True)

    torch.testing.assert_close(gradients(safeops), gradients(stock))


def count_up(table, worker, start):
    torch.set_num_threads(1)
    rows = torch.arange(worker, len(table), 2).repeat(16)
    ones = table.new_ones(len(rows), table.shape[1])
    start.wait()
    for step in range(1, 9):
        safeops.index_add_(table, 0, rows, ones)
        with safeops.guard(on_fault="defer"):
            table.index_add_(0, rows, ones.neg())
        safeops.scatter_reduce_(table, 0, wide(rows, ones), ones * step, "mean", include_self=False)
        safeops.scatter_reduce_(table, 0, wide(rows, ones), ones * step * 2, "amax")
        assert table[worker::2].eq(step * 2).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_on_shared_memory_keep_each_others_rows(dtype):
    context = torch.multiprocessing.get_context("fork")
    table, start = torch.zeros(4096, 16, dtype=dtype).share_memory_(), context.Barrier(2)
    workers = [context.Process(target=count_up, args=(table, worker, start)) for worker in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert table.unique().tolist() == [16]


def test_faults_in_a_table_that_cannot_be_flattened(device):
    table = torch.zeros(40, 3, 50, dtype=torch.float16, device=device).permute(2, 0, 1)
    rows, columns = torch.tensor([[7], [-1]], device=device), torch.tensor([4, 39, 4], device=device)
    table[49, 39, 2] = NAN
    with safeops.guard(on_fault="defer", finite="all"):
        assert fields(fault_of(lambda: (table[rows, columns], safeops.check())), "position", "count") == (
            (49, 39, 2),
            1,
        )
    big = table.new_full((2, 3, 3), 40000)
    overflow = fault_of(safeops.index_put_, table, (rows, columns), big, True)
    assert fields(overflow, "argument", "position", "count") == ("output", (7, 4, 0), 6)


def test_integer_means_round_down(device):
    for dtype in (torch.int8, torch.int32, torch.int64):
        table, index = torch.zeros(3, dtype=dtype, device=device), torch.tensor([0, 0, 2, 2], device=device)
        source = torch.tensor([-3, 0, 3, 0], dtype=dtype, device=device)
        assert safeops.scatter_reduce_(table, 0, index, source, "mean", include_self=False).tolist() == [-2, 0, 1]
    source = torch.tensor([200, 1, 3, 0], dtype=torch.uint8, device=device)
    assert torch_scatter.scatter_mean(source, index).tolist() == [100, 0, 1]
