"""The CPU kernels that only large or particular shapes reach, against float64, on several threads."""

import pytest
import torch
import torch.nn.functional as F

import safeops
from tests.support import INF, NAN, assert_equal, fault_of, fields, padded, run_script, whole_numbers

EDGES = 40_000
ORDERS = {
    "uniform": lambda rows: torch.randint(rows, (EDGES,)),
    "sorted": lambda rows: torch.randint(rows, (EDGES,)).sort().values,
    "hot": lambda rows: torch.randint(rows, (EDGES,)).masked_fill(torch.rand(EDGES) < 0.5, rows // 3),
    "last row only": lambda rows: torch.full((EDGES,), rows - 1),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
# In 16 bits, the first two go through a float32 copy and the last two through a sort.
@pytest.mark.parametrize(("rows", "width"), [(3, 8), (2048, 37), (70_000, 16), (700_000, 1)])
def test_reductions_with_skewed_targets(rows, width, dtype, order, set_threads):
    index = ORDERS[order](rows)[:, None].expand(-1, width)
    table, source = whole_numbers((rows, width), dtype), whole_numbers((EDGES, width), dtype)
    for threads in (1, 3):
        set_threads(threads)
        for reduce in ("sum", "amax"):
            expected = table.double().scatter_reduce(0, index, source.double(), reduce).to(dtype)
            assert_equal(safeops.scatter_reduce(table, 0, index, source, reduce), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [500, 90_000])
def test_sums_do_not_depend_on_the_threads(rows, dtype, set_threads):
    index, source = ORDERS["hot"](rows), torch.randn(EDGES, 24).to(dtype)
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(safeops.index_add(source.new_zeros(rows, 24), 0, index, source))
    assert_equal(results[1:], results[:-1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [500, 90_000])
def test_faults_deep_in_a_threaded_sum(rows, dtype, set_threads):
    set_threads(3)
    index, source, table = ORDERS["hot"](rows), torch.ones(EDGES, 19, dtype=dtype), torch.zeros(rows, 19, dtype=dtype)
    table[2, 2], index[index == 7] = NAN, 8
    index[[30_001, 39_999]], source[[30_001, 39_999], 17] = 7, torch.finfo(dtype).max
    source[:, :17] = source[:, 18:] = source[:30_001] = source[30_002:39_999] = 0

    def report():
        return fields(fault_of(safeops.index_add, table, 0, index, source), "argument", "position", "count")

    assert report() == ("output", (7, 17), 1)
    source[20_000, 18] = -INF
    assert report() == ("source", (20_000, 18), 1)
    index[[25_000, 39_000]] = torch.tensor([rows, -3])
    assert report() == ("index", (25_000,), 2)


@pytest.mark.parametrize("layout", [torch.clone, padded, lambda table: table.t().contiguous().t()])
@pytest.mark.parametrize("shape", [(700, 100), (5, 20_000), (1, 70_000)])
def test_16_bit_sums_along_each_row(shape, layout, set_threads):
    set_threads(3)
    index, source = torch.randint(shape[1], shape), whole_numbers(shape, torch.bfloat16)
    table = layout(whole_numbers(shape, torch.bfloat16))
    table[0, 0], index[index == 0] = torch.tensor(0x7FA5, dtype=torch.int16).view(torch.bfloat16), 1
    expected = table.double().scatter_add(1, index, source.double()).bfloat16()
    assert_equal(safeops.scatter_add_(table, 1, index, source), expected)
    assert table[0, 0].view(torch.int16) == 0x7FA5  # a NaN that no term reached


@pytest.mark.parametrize("length", [7, 8, 9, 64, 67])
def test_an_unusual_index_at_each_place_of_a_cache_line(length):
    table, values = torch.randn(40), whole_numbers((length,), torch.float32)
    for place in range(length):
        index = torch.randint(40, (length,))
        index[place] = -3
        expected = torch.zeros(40).index_put_((index,), values, accumulate=True)
        assert_equal(safeops.index_put_(torch.zeros(40), (index,), values, accumulate=True), expected)
        is_good = index >= 0
        with safeops.collect() as faults:
            assert_equal(safeops.gather(table, 0, index), table[index] * is_good)
            expected = torch.zeros(40).index_add_(0, index[is_good], values[is_good])
            assert_equal(safeops.scatter_add(torch.zeros(40), 0, index, values), expected)
        assert [(fault.position, fault.count) for fault in faults] == [((place,), 1)] * 2


# Past the second-level cache, threads share out the columns of a transposed table, and the elements of a vector.
LARGE_TABLES = {
    "transposed": lambda: whole_numbers((37, 20_000), torch.float32).T,
    "strided": lambda: whole_numbers((20_000, 74), torch.float32)[:, ::2],
    "column": lambda: whole_numbers((700_000, 1), torch.float32),
}


@pytest.mark.parametrize("reduce", [None, "sum", "prod", "amin"])
@pytest.mark.parametrize("layout", LARGE_TABLES)
def test_few_writes_into_a_large_table_on_several_threads(layout, reduce, set_threads):
    set_threads(3)
    table = LARGE_TABLES[layout]()
    rows, width = table.shape
    ids = torch.randperm(rows)[: 6000 // width].repeat(2)
    index, source = ids[:, None].expand(-1, width), whole_numbers((len(ids), width), torch.float32)

    def write(table):
        if reduce:
            return safeops.scatter_reduce_(table, 0, index, source, reduce)
        return safeops.scatter_(table, 0, index, source)

    expected = table.double()
    if reduce:
        expected.scatter_reduce_(0, index, source.double(), reduce)
    else:
        expected[ids[len(ids) // 2 :]] = source[len(ids) // 2 :].double()
    assert_equal(write(table), expected.float())
    source[-2, -1] = NAN
    with safeops.collect() as faults:
        write(table)
    assert [(fault.position, fault.count) for fault in faults] == [((len(ids) - 2, width - 1), 1)]
    source[-2, -1], ids[[5, -1]] = 0, rows
    with safeops.collect() as faults:
        write(table)
    assert [(fault.position, fault.count) for fault in faults] == [((5, 0), 2 * width)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [8, 16, 25, 48, 100, 120, 256, 272])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_bags_summed_in_registers(width, dtype, is_scaled, set_threads):
    set_threads(2)
    table, ids = whole_numbers((300, width), dtype), torch.randint(300, (3000,), dtype=torch.int32)
    offsets = torch.cat([torch.zeros(2), torch.randint(3001, (200,)).sort().values]).int()
    scales = whole_numbers((3000,), dtype) if is_scaled else None
    options = {"mode": "sum" if is_scaled else "mean", "padding_idx": 5}
    wide_scales = scales.double() if is_scaled else None
    expected = F.embedding_bag(ids, table.double(), offsets, per_sample_weights=wide_scales, **options)
    torch.testing.assert_close(
        safeops.embedding_bag(ids, table, offsets, per_sample_weights=scales, **options), expected.to(dtype)
    )
    ids[-1] = 2**31 - 1
    fault = fault_of(safeops.embedding_bag, ids, table, offsets, per_sample_weights=scales, **options)
    assert fault.position == (2999,)


@pytest.mark.parametrize("width", [257, 320, 1055])
@pytest.mark.parametrize("column", [0, 200, -1])
def test_wide_rows_are_gathered_one_step_late(width, column, set_threads):
    set_threads(3)
    table, ids = torch.randn(50, width).bfloat16(), torch.randint(49, (900,))
    assert_equal(safeops.embedding(ids, table), table[ids])
    table[49, column], ids[-1] = NAN, 49
    assert fault_of(safeops.embedding, ids, table).position == (49, column % width)
    ids[::7] = -1
    with safeops.collect():
        assert_equal(safeops.embedding(ids, table), table[ids].masked_fill(ids[:, None] < 0, 0))


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_of_a_maximum_with_ties(dtype, include_self, device):
    index = torch.randint(40, (300, 1), device=device).expand(-1, 6)
    table, source = whole_numbers((50, 6), dtype, device), whole_numbers((300, 6), dtype, device)
    table[3, 1], table[45, 0], grad = NAN, -INF, whole_numbers((50, 6), dtype, device)

    def gradients(scatter_reduce, dtype, device):
        leaves = [tensor.to(device, dtype).requires_grad_() for tensor in (table.clone(), source.clone())]
        result = scatter_reduce(leaves[0], 0, index.to(device), leaves[1], "amax", include_self=include_self)
        return result, *torch.autograd.grad(result, leaves, grad.to(device, dtype))

    expected = [tensor.to(device, dtype) for tensor in gradients(torch.scatter_reduce, torch.float64, "cpu")]
    for finite in ("auto", "all"):
        with safeops.options(finite=finite):
            actual = list(gradients(safeops.scatter_reduce, dtype, device))
        torch.testing.assert_close(actual, expected, equal_nan=True)


def test_processes_that_update_different_rows_lose_nothing():
    """As in Hogwild training. These sizes go through a second table, a float32 copy, or both."""
    result = run_script("""
        import os, torch, safeops

        torch.set_num_threads(1)
        for dtype in (torch.float32, torch.bfloat16):
            for terms in (4096, 65536):
                table = torch.zeros(4096, 16, dtype=dtype).share_memory_()
                child = os.fork()
                order = torch.randperm(terms)
                rows = order % 2048 * 2 + (child > 0)
                source = (order < 2048).to(dtype)[:, None].repeat(1, 16)  # each call adds 1 to each of its rows
                for _ in range(200):
                    safeops.index_add_(table, 0, rows, source)
                if child == 0:
                    os._exit(0)
                os.waitpid(child, 0)
                print(table.unique().tolist())
    """)
    assert result.stdout.split() == ["[200.0]"] * 4, result.stderr
