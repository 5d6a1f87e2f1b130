"""Every dtype and layout against stock, on values that sum exactly."""

import pytest
import torch

import safeops
from tests.support import DTYPES, assert_equal, misaligned, padded, stock, strided, transposed, whole_numbers


def negated(tensor):
    return tensor if tensor.dtype == torch.bool else torch._neg_view(-tensor)


def conjugated(tensor):
    return tensor.conj().resolve_conj().conj()


LAYOUTS = [torch.clone, transposed, strided, padded, misaligned, negated, conjugated]


def compare_every_op(shape, dim, count, dtype, device, layout=torch.clone, index_dtype=torch.int64):
    """`count` indices along `dim`, by slice, by element and expanded.

    Stock computes on the CPU: on CUDA it lacks some of these dtypes, and its 16-bit atomics overrun an odd tensor.
    """
    size = shape[dim]
    dense_shape = (*shape[:dim], count, *shape[dim + 1 :])
    table, source = whole_numbers(shape, dtype, device), whole_numbers(dense_shape, dtype, device)
    rows = layout(torch.randint(size, (count,), dtype=index_dtype, device=device))
    grid = layout(torch.randint(size, dense_shape, dtype=index_dtype, device=device))
    expanded = rows.view([count if axis == dim else 1 for axis in range(len(shape))]).expand(dense_shape)
    unique = layout(torch.rand(shape, device=device).argsort(dim).narrow(dim, 0, min(size, count)).to(index_dtype))

    calls = [("index_select", rows), ("index_add", rows, layout(source))]
    calls += [("gather", index) for index in (grid, expanded)]
    calls += [("scatter_add", index, layout(source)) for index in (grid, expanded)]
    calls += [("scatter", unique, layout(source)), ("scatter", expanded, 1), ("scatter", grid, 1)]
    if not dtype.is_complex:
        calls += [
            ("scatter_reduce", grid, layout(source), "amax"),
            ("scatter_reduce", expanded, layout(source), "amin"),
        ]
    if index_dtype == torch.int64:
        slices = torch.randperm(size, device=device)[:count]
        calls += [("index_copy", layout(slices), layout(source).narrow(dim, 0, len(slices)))]
    for name, index, *rest in calls:
        plain = [value.cpu().clone() if isinstance(value, torch.Tensor) else value for value in rest]
        expected = getattr(stock, name)(table.cpu(), dim, index.cpu().long().clone(), *plain).to(device)
        actual = getattr(safeops, name)(layout(table), dim, index, *rest)
        assert_equal(actual, expected)
        assert actual.is_contiguous()
        out = layout(torch.ones_like(expected))
        assert getattr(safeops, name)(layout(table), dim, index, *rest, out=out) is out
        assert_equal(out, expected)
        if rest:
            assert_equal(getattr(safeops, name + "_")(layout(table), dim, index, *rest), expected)
    if len(shape) == 2 and dim == 0:
        expected = stock.embedding(grid.cpu().clone(), table.cpu()).to(device)
        assert_equal(safeops.embedding(grid, layout(table)), expected)
    if len(shape) == 2 and dim == 0 and dtype.is_floating_point:
        offsets = torch.tensor([0, 1, 1, count // 2], device=device)
        for mode in ("sum", "max"):
            expected = stock.embedding_bag(rows.cpu().clone(), table.cpu().double(), offsets.cpu(), mode=mode)
            expected = expected.to(device, dtype)
            assert_equal(safeops.embedding_bag(rows, layout(table), layout(offsets), mode=mode), expected)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_and_layouts(dtype, layout, device):
    compare_every_op((5, 16), 0, 7, dtype, device, layout)
    compare_every_op((2, 4, 3), 1, 5, dtype, device, layout, torch.int32)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 8, 12, 31, 32, 33, 100, 1030, 4200])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
def test_row_widths(width, dtype, device):
    # Four rows, so that each tensor ends on a whole word: narrow atomics touch all of theirs.
    compare_every_op((4, width), 0, 4, dtype, device)


@pytest.mark.parametrize("shape", [(6,), (3, 4), (1, 1, 1), (2, 3, 2, 3), (2,) * 9], ids=str)
def test_every_dim_of_every_rank(shape, device):
    for dim in range(len(shape)):
        compare_every_op(shape, dim, 3, torch.float32, device, transposed)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int16], ids=str)
def test_deterministic_mode(dtype, device, deterministic):
    compare_every_op((7, 8), 0, 75, dtype, device)
    compare_every_op((3, 7), 1, 75, dtype, device, transposed)


@pytest.mark.parametrize("threads", [1, 3, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_sizes_that_use_threads(threads, dtype, set_threads):
    set_threads(threads)
    for shape, dim, count in [((900, 64), 0, 5000), ((300, 400), 1, 500), ((9000,), 0, 90_000), ((5, 999, 3), 1, 9000)]:
        compare_every_op(shape, dim, count, dtype, "cpu")
    compare_every_op((200_000, 4), 0, 3000, dtype, "cpu")  # far more rows than indices


def test_a_grid_that_strides(device):
    compare_every_op((4000, 3), 0, 12_000, torch.float32, device)


def test_the_last_duplicate_wins_whatever_the_threads(set_threads):
    index, source = torch.randint(50, (4000, 1)).expand(-1, 64), torch.randn(4000, 64)
    expected = torch.zeros(50, 64)
    for row, values in zip(index[:, 0], source, strict=True):
        expected[row] = values
    for threads in (1, 4):
        set_threads(threads)
        assert_equal(safeops.scatter(torch.zeros(50, 64), 0, index, source), expected)


def test_expanded_values(device):
    table, index = torch.randn(1, 8, device=device).expand(5, 8), torch.tensor([4, 0, 4], device=device)
    source = torch.tensor(2.0, device=device).expand(3, 8)
    assert_equal(safeops.embedding(index, table), stock.embedding(index, table))
    torch.testing.assert_close(safeops.index_add(table, 0, index, source), stock.index_add(table, 0, index, source))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint64], ids=str)
def test_dtypes_that_stock_only_moves(dtype, device):
    table, ids = torch.arange(12.0, device=device).view(3, 4), torch.tensor([2, 0], device=device)
    assert_equal(safeops.embedding(ids, table.to(dtype)).float(), table.to(dtype).float()[ids])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex_half(device):
    table, index = whole_numbers((3, 4), torch.complex64, device), torch.tensor([2, 0, 2], device=device)
    actual = safeops.index_add(table.chalf(), 0, index, table.chalf(), alpha=1j)
    assert_equal(actual.cfloat(), stock.index_add(table, 0, index, table, alpha=1j))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_converts_and_rounds_as_in_stock(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    for addends in (torch.zeros_like(every), every.roll(1), every.roll(1031), every[torch.randperm(2**16)]):
        actual = safeops.index_add(every.view(-1, 64), 0, torch.arange(1024), addends.view(-1, 64), finite="off")
        assert_equal(actual.flatten(), every + addends)


def test_offsets_past_32_bits(device):
    rows, width = (1 << 22) + 3, 1024  # over 2^32 bytes, of which only a few pages are touched
    table = torch.empty(rows, width, dtype=torch.uint8, device=device)
    index = torch.tensor([rows - 1, 2, 1 << 21], device=device)
    values = torch.randint(100, (3, width), dtype=torch.uint8, device=device)
    safeops.scatter_(table, 0, index[:, None].expand(-1, width), values)
    safeops.index_add_(table, 0, index, values)
    assert_equal(table[index], 2 * values)
    assert_equal(safeops.embedding(index.int(), table), 2 * values)
    assert_equal(safeops.gather(table.view(-1), 0, index * width + 5), 2 * values[:, 5])
