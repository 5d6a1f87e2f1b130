"""Each CUDA fast path against plain loops or stock on the CPU. The simulator also proves which path ran."""

import contextlib

import pytest
import torch

import safeops
from tests.gpu_check.sweep import read_thresholds
from tests.simulator.device import simulator
from tests.support import INF, NAN, assert_equal, fault_of, fields, misaligned, padded, stock

ROWS = 4500  # enough for the search for a hot row


@pytest.fixture
def runs(request, device):
    """`with runs(kernel, ...)` fails unless the simulator starts those. It yields a profile, or None."""

    @contextlib.contextmanager
    def runs(*kernels, without=()):
        if request.node.callspec.params["device"] != "simulated":
            yield None
            return
        with simulator().profiled() as profile:
            yield profile
        assert set(kernels) <= set(profile.kernels)
        assert not set(without) & set(profile.kernels)

    return runs


def hot_targets(nodes=300, rows=ROWS, hot=7):
    return torch.randint(nodes, (rows,)).masked_fill(torch.rand(rows) < 0.5, hot)


def sparse_ones(*shape):
    """Any sum of them is exact in bfloat16, since no column has more than 200."""
    return (torch.rand(shape) < 100 / shape[0]) * torch.randint(2, shape).mul(2).sub(1).double()


def wide(index, width):
    return index[:, None].expand(-1, width)


def on(device, *tensors):
    return [tensor.to(device) for tensor in tensors]


SHAPES = [
    (torch.float32, 1),
    (torch.float32, 3),
    (torch.float32, 8),
    (torch.float32, 100),
    (torch.bfloat16, 8),
    (torch.float16, 12),
    (torch.float64, 2),
    (torch.int32, 33),
    (torch.int64, 1),
]


@pytest.mark.parametrize(("dtype", "width"), [*SHAPES, (torch.bfloat16, 3), (torch.complex64, 3)], ids=str)
def test_a_sum_with_a_hot_row(dtype, width, device, runs):
    index, source, base = hot_targets(), sparse_ones(ROWS, width), torch.randint(9, (300, width)).double()
    with runs("atomic_add_kernel") as profile:
        actual = safeops.index_add(base.to(device, dtype), 0, index.to(device), source.to(device, dtype), alpha=2)
    assert_equal(actual.cpu(), stock.index_add(base, 0, index, source, alpha=2).to(dtype))
    per_word = 2 if dtype.itemsize == 2 and width % 2 else 1
    assert profile is None or profile.atomics_on_the_busiest_address <= 48 * per_word  # one for each warp, not 2,250


@pytest.mark.parametrize(("dtype", "width"), SHAPES, ids=str)
@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_an_extreme_with_a_hot_row(reduce, dtype, width, device, runs):
    index, base = wide(hot_targets(), width), torch.randint(-50, 50, (300, width)).to(dtype)
    # Ever better terms, so that reading the destination first saves little.
    source = (torch.randn(ROWS, width) * 9 + torch.linspace(-200, 200, ROWS)[:, None]).to(dtype)
    source = source if reduce == "amax" else -source
    with runs("atomic_swap_kernel", without=["keys_kernel"]) as profile:
        actual = safeops.scatter_reduce(
            base.to(device), 0, wide(index[:, 0].to(device), width), source.to(device), reduce
        )
    assert_equal(actual.cpu(), stock.scatter_reduce(base, 0, index, source, reduce))
    assert profile is None or profile.atomics < source.numel() / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_nan_wins_an_extreme_from_either_side(reduce, dtype, device, runs):
    index, source, base = hot_targets(), torch.randn(ROWS, 4).to(dtype), torch.randn(300, 4).to(dtype)
    source[(index == 7).nonzero()[900], 0] = source[(index != 7).nonzero()[5], 1] = NAN
    source[:, 2] = -INF if reduce == "amax" else INF
    base[7, 3], base[8, 3] = NAN, -torch.tensor(NAN)
    with runs("atomic_swap_kernel"):
        actual = safeops.scatter_reduce(
            base.to(device), 0, wide(index.to(device), 4), source.to(device), reduce, finite="off"
        )
    assert_equal(actual.cpu(), stock.scatter_reduce(base, 0, wide(index, 4), source, reduce))


SWAPPED = [
    *[(reduce, dtype) for reduce in ("amax", "amin", "prod") for dtype in (torch.float32, torch.bfloat16, torch.int64)],
    *[(reduce, dtype) for reduce in ("amax", "prod", "sum") for dtype in (torch.bool, torch.int8, torch.int16)],
    ("prod", torch.float64),
    ("prod", torch.complex64),
]


def signs(*shape):
    """Any product of them is exact."""
    return torch.randint(2, shape) * 2 - 1


@pytest.mark.parametrize(("reduce", "dtype"), SWAPPED, ids=str)
@pytest.mark.parametrize(("rows", "width"), [(40, 3), (6, 300), (ROWS, 1)])
def test_reductions_with_no_atomic_of_their_own_take_one_launch(reduce, dtype, rows, width, device, runs):
    index = wide(hot_targets(9, rows), width)
    source = (signs(rows, width) if reduce == "prod" else torch.randint(-99, 99, (rows, width))).to(dtype)
    base = torch.randint(4, (9, width)).to(dtype)
    with runs() as profile:
        actual = safeops.scatter_reduce(
            base.to(device), 0, wide(index[:, 0].to(device), width), source.to(device), reduce
        )
    assert_equal(actual.cpu(), stock.scatter_reduce(base, 0, index, source, reduce))
    assert profile is None or profile.kernels == ["atomic_swap_kernel"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [300, ROWS], ids=["swapped", "held in registers"])
def test_a_product_that_overflows(rows, dtype, device):
    source, base = torch.ones(rows, 3, dtype=dtype), torch.ones(9, 3, dtype=dtype)
    source[:] = torch.tensor([2, 1, 2])
    base[7, 0] = INF  # not this call's doing
    index = wide(torch.full((rows,), 7, device=device), 3)
    fault = fault_of(safeops.scatter_reduce, base.to(device), 0, index, source.to(device), "prod")
    assert fields(fault, "argument", "position", "value", "count") == ("output", (7, 2), INF, 1)


def test_a_hot_rows_product_is_not_rounded_before_it_meets_the_destination(device):
    source, base = torch.ones(ROWS, dtype=torch.float16), torch.tensor([0, 2**-12], dtype=torch.float16)
    source[:2] = 512  # neighbours, and so in one warp
    actual = safeops.scatter_reduce(base.to(device), 0, *on(device, torch.ones(ROWS).long(), source), "prod")
    assert actual.tolist() == [0, 64]


def test_a_complex_sum_overflows_once_for_both_parts(device, runs):
    source = torch.tensor([2e38, 2e38j, 1 + 2j]).repeat(200)
    index = torch.tensor([2, 2, 1]).repeat(200)
    with runs("atomic_add_kernel"), safeops.collect() as faults:
        actual = safeops.index_add(torch.zeros(3, dtype=torch.complex64, device=device), 0, *on(device, index, source))
    assert actual.tolist() == [0, 200 + 400j, complex(INF, INF)]
    assert fields(*faults, "argument", "position", "count") == ("output", (2,), 1)


@pytest.mark.parametrize("reduce", ["sum", "prod", "amax"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16, torch.uint8], ids=str)
@pytest.mark.parametrize("view", [slice(1, 7), slice(2, 9), slice(1, 11, 2), slice(1, 2)], ids=str)
def test_a_narrow_reduction_changes_no_bit_outside_its_tensor(view, dtype, reduce, device):
    # As a 16-bit float this is a NaN with a payload, which adding anything would change.
    memory = torch.full((12,), -3, dtype=torch.int16, device=device).view(dtype)
    table = memory[view].fill_(2)
    expected, index = memory.cpu().clone(), torch.arange(len(table)).repeat(2)
    source = torch.full(index.shape, 3, dtype=dtype)
    expected[view] = {"sum": 8, "prod": 18, "amax": 3}[reduce]
    safeops.scatter_reduce_(table, 0, *on(device, index, source), reduce)
    assert_equal(memory.cpu().view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("half", [0, 1])
def test_a_lone_16_bit_sum_keeps_every_number_beside_it(half, dtype, device):
    numbers = torch.arange(-(2**15), 2**15, 32 if dtype == torch.float16 else 16).short().view(dtype)
    numbers = numbers[~numbers.isnan()]  # both zeros, both infinities and subnormals remain
    table = numbers[:, None].repeat(1, 2)
    table[:, half] = 1
    index, ones = torch.arange(half, table.numel(), 2), torch.ones_like(numbers)
    actual = safeops.scatter_add_(table.to(device).view(-1), 0, *on(device, index, ones)).cpu().view(-1, 2)
    assert_equal(actual[:, half], ones * 2)
    assert_equal(actual[:, 1 - half].view(torch.int16), numbers.view(torch.int16))


@pytest.mark.parametrize("reduce", ["sum", "amax"])
@pytest.mark.parametrize("layout", ["an index for each element", "along columns", "in batches"])
def test_a_hot_row_in_other_layouts(layout, reduce, device):
    base, dim, index = {
        "an index for each element": (torch.zeros(300, 3), 0, hot_targets(rows=3 * ROWS).view(-1, 3)),
        "along columns": (torch.zeros(2, 300), 1, hot_targets().expand(2, -1)),
        "in batches": (torch.zeros(2, 300, 2), 1, hot_targets()[None, :, None].expand(2, -1, 2)),
    }[layout]
    source = torch.randint(-99, 99, index.shape).float()
    actual = safeops.scatter_reduce(base.to(device), dim, *on(device, index, source), reduce)
    assert_equal(actual.cpu(), stock.scatter_reduce(base, dim, index, source, reduce))


@pytest.mark.parametrize("reduce", ["sum", "amax"])
def test_faults_around_a_hot_row(reduce, device):
    index, source, base = hot_targets(), torch.ones(ROWS, 6), torch.zeros(300, 6)

    def scatter(index, source):
        return safeops.scatter_reduce(base.to(device), 0, wide(index.to(device), 6), source.to(device), reduce)

    first, second = (index == 7).nonzero()[[1000, 2000], 0].tolist()
    spoilt = source.clone()
    spoilt[first, 5], spoilt[second, 0] = INF, NAN
    assert fields(fault_of(scatter, index, spoilt), "position", "value", "count") == ((first, 5), INF, 2)

    # The most frequent index is the bad one, and its low half names a real row.
    is_bad = index == 7
    with safeops.collect() as faults:
        actual = scatter(index.masked_fill(is_bad, 2**32 + 8), source)
    assert_equal(actual.cpu(), stock.scatter_reduce(base, 0, wide(index[~is_bad], 6), source[~is_bad], reduce))
    expected = ((is_bad.nonzero()[0].item(), 0), 2**32 + 8, 6 * is_bad.sum().item())
    assert [fields(fault, "position", "value", "count") for fault in faults] == [expected]


@pytest.mark.parametrize("addend", [15.0, 4000.0], ids=["held in registers", "huge"])
def test_a_hot_row_that_overflows(addend, sim):
    source = torch.zeros(2 * ROWS, 8).half()
    source[:, [2, 5]] = addend
    fault = fault_of(safeops.index_add, torch.zeros(9, 8).half(), 0, torch.full((2 * ROWS,), 7), source)
    assert fields(fault, "argument", "position", "value", "count") == ("output", (7, 2), INF, 2)


def test_huge_addends_of_a_hot_row_meet_the_table_one_at_a_time(device):
    source = torch.zeros(ROWS, 4, device=device)
    source[:2] = 2.0**127  # whose own sum is infinite
    result = safeops.index_add(-source[:1], 0, torch.zeros(ROWS, dtype=torch.int64, device=device), source)
    assert_equal(result, source[:1])


def test_a_hot_row_keeps_the_sign_of_zero(sim):
    zeros = torch.full((ROWS, 4), -0.0)
    assert safeops.index_add(zeros[:300], 0, hot_targets(), zeros).signbit().all()


UNALIGNED = [(torch.float32, 5), (torch.float32, 25), (torch.bfloat16, 9), (torch.bfloat16, 50), (torch.uint8, 18)]


@pytest.mark.parametrize(("dtype", "width"), UNALIGNED, ids=str)
@pytest.mark.parametrize("layout", [torch.clone, padded, misaligned], ids=lambda layout: layout.__name__)
def test_unaligned_rows_are_stitched(dtype, width, layout, device, runs):
    table = torch.randint(200, (3, 50, width)).to(dtype)
    is_stitched = not (dtype == torch.uint8 and layout is misaligned)  # single bytes are not
    for count in (1, 2, 3, 7, 801):
        index = torch.randint(50, (count,))
        with runs("unaligned_gather_kernel") if is_stitched else runs(without=["unaligned_gather_kernel"]):
            actual = safeops.index_select(layout(table.to(device)), 1, index.to(device))
        assert_equal(actual.cpu(), table[:, index])


@pytest.mark.parametrize(("dtype", "width"), UNALIGNED[:4], ids=str)
def test_faults_in_stitched_rows(dtype, width, device, runs):
    table, index = torch.randn(50, width).to(dtype), torch.randint(49, (2001,))
    index[[3, 4, 1500, 2000]] = torch.tensor([50, -9, 2**40, 51])
    with runs("unaligned_gather_kernel"), safeops.collect() as faults:
        actual = safeops.embedding(*on(device, index, table))
    is_good = (index >= 0) & (index < 50)
    assert_equal(actual.cpu(), table[index * is_good] * is_good[:, None])
    assert fields(*faults, "position", "value", "count", "lowest", "highest") == ((3,), 50, 4, -9, 2**40)

    table[49, [0, -1]] = INF
    fault = fault_of(safeops.embedding, *on(device, index.masked_fill(~is_good, 49), table))
    assert fields(fault, "position", "value", "count") == ((49, 0), INF, 8)


@pytest.mark.parametrize(("width", "dtype"), [(1, torch.float32), (3, torch.uint8), (24, torch.float32)], ids=str)
@pytest.mark.parametrize(("rows", "kernel"), [(200, "last_writer_kernel"), (9000, "assign_last_kernel")])
def test_the_last_duplicate_wins_in_deterministic_mode(rows, kernel, width, dtype, device, runs, deterministic):
    index, source = torch.randint(199, (1500,)), torch.randint(1, 200, (1500, width)).to(dtype)
    index[0], index[-1] = 199, rows  # row 0 is the only one for its destination, and the last goes nowhere
    expected = torch.zeros(rows, width, dtype=dtype)
    for target, values in zip(index[:-1].tolist(), source, strict=False):
        expected[target] = values
    with runs(kernel), safeops.collect() as faults:
        actual = safeops.scatter(
            torch.zeros_like(expected, device=device), 0, wide(index.to(device), width), source.to(device)
        )
    assert_equal(actual.cpu(), expected)
    assert fields(*faults, "position", "count") == ((1499, 0), width)


def test_a_value_that_loses_is_still_checked(device, runs, deterministic):
    base, index, source = on(device, torch.zeros(2), torch.tensor([1, 1, 0]), torch.tensor([INF, 2, 3]))
    with runs("last_writer_kernel"):
        assert fields(fault_of(safeops.scatter_, base, 0, index, source), "position", "count") == ((0,), 1)
    assert base.tolist() == [0, 0]


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 4), (torch.bfloat16, 16), (torch.float32, 3)], ids=str)
@pytest.mark.parametrize("ids", ["distinct", "hot", "one", "runs of a chunk", "runs of every length"])
@pytest.mark.parametrize(
    ("count", "kernels"),
    [(3072, ["rank_kernel", "sum_runs_kernel"]), (3073, ["keys_kernel", *["reduce_level_kernel"] * 4])],
    ids=["ranked", "sorted"],
)
def test_embedding_gradients(count, kernels, ids, dtype, width, device, runs):
    index = {
        "distinct": torch.randperm(3100)[:count],
        "hot": hot_targets(3100, count),
        "one": torch.full((count,), 2),
        "runs of a chunk": torch.arange(count) // 8,
        "runs of every length": torch.arange(80).repeat_interleave(torch.arange(80))[torch.randperm(count)],
    }[ids]
    table, grad = torch.zeros(3100, width, dtype=dtype, device=device, requires_grad=True), sparse_ones(count, width)
    output = safeops.embedding(index.to(device), table, padding_idx=5)
    with runs() as profile:
        output.backward(grad.to(device, dtype))
    expected = torch.zeros(3100, width).double().index_add_(0, index, grad).index_fill_(0, torch.tensor(5), 0)
    assert_equal(table.grad.cpu(), expected.to(dtype))
    assert profile is None or profile.kernels == kernels


def summed_in_order(base, index, source):
    return safeops.index_put(base, (index,), source, accumulate=True)


@pytest.mark.parametrize("count", [20, 1001], ids=["a short run", "a long one"])
def test_a_ranked_sum_is_kept_in_float32(count, device, runs):
    source = torch.ones(count, 8, dtype=torch.bfloat16, device=device)
    source[0] = 256  # in bfloat16, adding 1 to this does nothing
    with runs("sum_runs_kernel"):
        actual = summed_in_order(torch.zeros_like(source[:2]), torch.ones(count, device=device).long(), source)
    assert_equal(actual.cpu(), torch.tensor([[0], [255 + count]]).expand(2, 8).bfloat16())


def test_a_ranked_sum_rounds_alike_at_any_alignment_and_grid(sim):
    index, source, base = hot_targets(30, 700), torch.randn(700, 76), torch.zeros(30, 76)
    expected = summed_in_order(base, index, source)
    torch.testing.assert_close(expected.double(), base.double().index_add(0, index, source.double()), rtol=0, atol=1e-4)
    with sim.tuned(blocks_per_multiprocessor=5):
        assert_equal(summed_in_order(base, index, misaligned(source)), expected)


@pytest.mark.parametrize("row", [7, 8], ids=["in a long run", "in a short one"])
def test_faults_in_a_ranked_sum(row, device, runs):
    index, source, base = torch.arange(9).repeat(30), torch.ones(270, 40), torch.zeros(9, 40)
    index[index < 4] = 7
    first, second = (index == row).nonzero()[[11, 29], 0].tolist()

    def fault_with(index, source):
        with runs("sum_runs_kernel"):
            return fault_of(summed_in_order, *on(device, base, index, source))

    bad, spoilt, huge = index.clone(), source.clone(), source.clone()
    bad[first], bad[second] = 2**32 + 1, -10
    assert fields(fault_with(bad, source), "position", "value", "count") == ((first,), 2**32 + 1, 2)
    spoilt[first, 38], spoilt[second, 0] = INF, NAN
    assert fields(fault_with(index, spoilt), "position", "value", "count") == ((first, 38), INF, 2)
    huge[[first, second], 33:35] = 3e38
    assert fields(fault_with(index, huge), "argument", "position", "count") == ("output", (row, 33), 2)


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("layout", ["a vector", "along rows", "along columns", "transposed", "an expanded index"])
def test_gathers_of_low_rank_use_32_bits(layout, dtype, index_dtype, device, runs):
    table, index = torch.randint(200, (70, 71)).to(dtype), torch.randint(70, (69, 67), dtype=index_dtype)
    table, dim, index = {
        "a vector": (table[:, 3], 0, index.view(-1)),
        "along rows": (table, 1, index),
        "along columns": (table, 0, index),
        "transposed": (table.t(), 1, index.t()),
        "an expanded index": (table, 1, index[:1].expand(69, -1)),
    }[layout]
    with runs("narrow_gather_kernel"):
        actual = safeops.gather(table.to(device), dim, index.to(device))
    assert_equal(actual.cpu(), stock.gather(table, dim, index.long()))


def test_faults_in_a_gather_of_low_rank(device, runs):
    table, index = torch.rand(50, 9), torch.randint(8, (50, 301))
    bad = index.clone()
    bad[3, 7], bad[49, 300] = 2**32 + 1, -1  # the low half of the first is valid
    with runs("narrow_gather_kernel"), safeops.collect() as faults:
        actual = safeops.gather(table.to(device), 1, bad.to(device))
    assert_equal(actual.cpu(), stock.gather(table, 1, index) * (bad == index))
    assert fields(*faults, "position", "count", "lowest", "highest") == ((3, 7), 2, -1, 2**32 + 1)
    table[49, 8], index[49, 300] = INF, 8
    assert fields(fault_of(safeops.gather, table.to(device), 1, index.to(device)), "position", "count") == ((49, 8), 1)


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 1), (torch.float32, 20), (torch.bfloat16, 16)], ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_lanes_share_long_bags(mode, dtype, width, device, runs):
    lengths = torch.tensor([0, 1, 3, 700, 0, 64, 129, 5] * 5)
    table, index = torch.randint(-9, 9, (99, width)).double(), torch.randint(99, (lengths.sum(),))
    options = {"offsets": lengths.cumsum(0) - lengths, "mode": mode, "padding_idx": 4}
    if mode == "weighted":
        options |= {"mode": "sum", "per_sample_weights": torch.randint(3, index.shape).double()}
    expected = stock.embedding_bag(index, table, **options).to(dtype)
    for name, value in options.items():
        if isinstance(value, torch.Tensor):
            options[name] = value.to(device, dtype if value.is_floating_point() else None)
    with runs("bag_kernel") as profile:
        actual = safeops.embedding_bag(index.to(device), table.to(device, dtype), **options)
    torch.testing.assert_close(actual.cpu(), expected)
    assert profile is None or profile.blocks[profile.kernels.index("bag_kernel")] > 1  # unshared, one would do


def test_faults_in_shared_bags(device):
    table, index = torch.ones(99, 8, device=device), torch.randint(98, (7, 300), device=device)
    weights, bad = torch.ones(7, 300, device=device), index.clone()
    bad[2, 5:290], bad[6, -1] = 99, -3
    fault = fault_of(safeops.embedding_bag, bad, table)
    assert fields(fault, "position", "count", "lowest", "highest") == ((2, 5), 286, -3, 99)
    weights[3, 13] = weights[5, 299] = INF
    fault = fault_of(safeops.embedding_bag, index, table, mode="sum", per_sample_weights=weights)
    assert fields(fault, "argument", "position", "count") == ("per_sample_weights", (3, 13), 2)
    table[98, 6], index[1, 77], index[4, 200] = INF, 98, 98
    assert fields(fault_of(safeops.embedding_bag, index, table), "position", "count") == ((98, 6), 2)


@pytest.mark.parametrize("op", ["gather", "embedding", "index_add", "embedding_bag"])
def test_all_bad_indices_take_a_few_atomics_for_each_block(op, sim):
    index, table = torch.randperm(20_000) + 5, torch.ones(5, 5)
    call = {
        "gather": lambda: safeops.gather(table[0], 0, index),
        "embedding": lambda: safeops.embedding(index, table),
        "index_add": lambda: safeops.index_add(table, 0, index, torch.ones(20_000, 5)),
        "embedding_bag": lambda: safeops.embedding_bag(index, table, torch.arange(0, 20_000, 20)),
    }[op]
    with sim.profiled() as profile:
        fault = fault_of(call)
    assert fields(fault, "position", "value", "count", "lowest", "highest") == ((0,), index[0], 20_000, 5, 20_004)
    assert profile.atomics_on_the_busiest_address == sum(profile.blocks) > 1  # the count, once a block
    assert profile.atomics < 8 * sum(profile.blocks)


THRESHOLDS = read_thresholds()


@pytest.mark.parametrize("end", [1, 2], ids=["lowest", "highest"])
@pytest.mark.parametrize("name", THRESHOLDS)
def test_results_hold_at_both_ends_of_a_threshold(name, end, sim):
    index, base = hot_targets(40, 600), torch.zeros(40, 5)
    source, table = torch.randint(-9, 9, (600, 5)).float(), torch.randint(9, (40, 5)).float()
    with sim.tuned(**{name: THRESHOLDS[name][end]}):
        assert_equal(safeops.embedding(index, table), table[index])
        assert_equal(safeops.embedding_bag(index.view(4, -1), table, mode="sum"), table[index].view(4, -1, 5).sum(1))
        for reduce in ("sum", "amax", "amin"):
            arguments = base, 0, wide(index, 5), source, reduce
            assert_equal(safeops.scatter_reduce(*arguments), stock.scatter_reduce(*arguments))
    for path in ({}, {"ranked_rows": 0}):
        with sim.tuned(**{**path, name: THRESHOLDS[name][end]}):
            (grad,) = torch.autograd.grad(safeops.embedding(index, table.requires_grad_()), table, source)
        assert_equal(grad, stock.index_add(base, 0, index, source))


def test_both_dividers_find_the_same_offsets(sim):
    table = torch.randn(7, 11, 3, 13).permute(3, 1, 0, 2)
    index = torch.randint(11, (13, 29, 7, 3))
    for units in (0, 2**31 - 1):
        with sim.tuned(narrow_iterator_units=units):
            assert_equal(safeops.gather(table, 1, index), stock.gather(table, 1, index))


def test_a_stride_past_32_bits(device):
    table = torch.empty(2, 2**32 + 8, dtype=torch.uint8, device=device)[:, :3]  # only two pages are touched
    table.copy_(torch.tensor([[1, 2, 3], [4, 5, 6]]))
    assert safeops.gather(table, 1, torch.tensor([[2, 0], [1, 2]], device=device)).tolist() == [[3, 1], [5, 6]]


@pytest.mark.parametrize("dim", [0, 1])
def test_an_offset_past_32_bits_from_strides_that_fit(dim, device):
    table = torch.empty(3, 2**31 + 8, dtype=torch.uint8, device=device)[:, :3]
    values, index = torch.arange(1, 10, dtype=torch.uint8).view(3, 3), torch.tensor([[2, 0], [1, 2], [2, 1]])
    assert_equal(safeops.gather(table.copy_(values), dim, index.to(device)).cpu(), values.gather(dim, index))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"hot_sample": 3}, "the thresholds are blocks_per_multiprocessor, "),
        ({"later_chunk": 2}, "from 4 to 1024"),
        ({"later_chunk": "8x"}, "whole number"),
        ({"bag_threads": ""}, "whole number"),
    ],
)
def test_a_wrong_threshold_is_refused(changes, complaint, sim):
    with pytest.raises(ValueError, match=complaint), sim.tuned(**changes):
        pass
