"""Inputs at the edges: extreme, empty, misaligned, overlapping, subclassed and huge. The random calls have the rest."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_map_only

import safeops
from tests import grouped
from tests.cases import SIZE, every_case
from tests.ops.test_primitives import unmergeable
from tests.random_calls.draw import Subclass
from tests.support import NAN, assert_equal, fault_of, fields, stock, whole_numbers

EXTREMES = [SIZE, -SIZE - 1, 2**31 - 1, -(2**31), 2**32 + 1, 1 - 2**32, 2**62 + 1, 2**63 - 1, -(2**63), 1 - 2**63]


@every_case
def test_every_op_at_extreme_indices(case, device):
    index, *values = case.inputs(device, requires_grad=True)
    outcomes = []
    for value in EXTREMES:
        index.data.view(-1)[-1] = value
        with safeops.collect() as faults:
            result = case.call(safeops, index, *values)
            outcomes.append((result, *torch.autograd.grad(result.sum(), values)))
        assert fields(faults[0], "value", "lowest", "highest") == (value,) * 3
    if case.op != "check_range":  # whose case multiplies by the index
        torch.testing.assert_close(outcomes[1:], outcomes[:-1], equal_nan=True)  # whichever it was, it moved nothing


@pytest.mark.parametrize("value", [64, -1, 2**32 + 1])
@pytest.mark.parametrize("action", [safeops.index_add, safeops.index_copy])
def test_threads_that_own_rows_at_extreme_indices(action, value, set_threads):
    set_threads(2)
    table, index, source = torch.zeros(64, 16), torch.arange(6000) % 64, torch.ones(6000, 16)
    index[1::64] = value
    with safeops.collect() as faults:
        result = action(table, 0, index, source)
    assert fields(faults[0], "position", "value", "count") == ((1,), value, 94)
    assert result.any(1).tolist() == [row != 1 for row in range(64)]


def test_threads_that_own_rows_skip_the_padding(set_threads):
    set_threads(2)
    table = torch.zeros(64, 16, requires_grad=True)
    safeops.embedding(torch.arange(6400) % 64, table, padding_idx=7).backward(torch.ones(6400, 16))
    assert table.grad[:, 0].tolist() == [100 * (row != 7) for row in range(64)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8], ids=str)
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_every_index_into_an_empty_table_is_a_fault(dtype, is_deterministic, device, request):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    table, source = torch.zeros(0, 8, dtype=dtype, device=device), torch.ones(3, 8, dtype=dtype, device=device)
    rows = torch.tensor([0, -1, 0], device=device)
    grid = rows[:, None].repeat(1, 8)
    calls = [("gather", grid), ("index_select", rows), ("scatter_", grid, source), ("index_add_", rows, source)]
    calls += [("index_fill", rows, 1), ("index_copy", rows, source)]
    calls += [("scatter_reduce", grid, source, reduce) for reduce in ("prod", "amax", "mean")]
    for name, index, *rest in calls:
        with safeops.collect() as faults:
            result = getattr(safeops, name)(table, 0, index, *rest)
        assert fields(faults[0], "value", "count", "valid") == (0, index.numel(), range(0))
        assert not result.any()


def test_bags_of_an_empty_table_with_expanded_columns(device):
    table, ids = torch.zeros(0, 1, device=device).expand(0, 3), torch.tensor([[0]], device=device)
    assert fields(fault_of(safeops.embedding_bag, ids, table), "value", "valid") == (0, range(0))


def test_a_bad_id_is_not_counted_in_the_gradient_of_a_mean(device):
    table = torch.ones(2, 1, device=device, requires_grad=True)
    with safeops.collect():
        safeops.embedding_bag(torch.tensor([[0, 2, -2, 1]], device=device), table, mode="mean").sum().backward()
    assert table.grad.tolist() == [[0.5], [0.5]]


def test_an_id_after_the_last_bag_reaches_no_gradient(device):
    table, scales = (torch.tensor([2, NAN], device=device, requires_grad=True) for _ in range(2))
    ids, options = torch.arange(2, device=device), {"mode": "sum", "include_last_offset": True}
    safeops.embedding_bag(ids, table[:, None], ids, per_sample_weights=scales, **options).sum().backward()
    assert table.grad.tolist() == scales.grad.tolist() == [2, 0]


@pytest.mark.parametrize("position", [(1, 3), (3, 1)])
def test_one_bad_index_among_several_writes_nothing(position, device):
    table = torch.zeros(3, 3, device=device)
    with safeops.collect() as faults:
        safeops.index_put_(table, [torch.tensor([at], device=device) for at in position], table.new_ones(()))
    assert faults[0].value == 3
    assert not table.any()


def test_each_negative_offset_counts(device):
    ids, table = torch.zeros(4, dtype=torch.int64, device=device), torch.ones(1, 2, device=device)
    fault = fault_of(safeops.embedding_bag, ids, table, torch.tensor([0, -(2**63), -1, 2**63 - 1], device=device))
    assert fields(fault, "position", "value", "count") == ((1,), -(2**63), 3)


def test_the_scale_of_a_padding_id_is_not_read(device):
    ids, table = torch.tensor([[0, 1]], device=device), torch.ones(2, 2, device=device)
    fault = fault_of(safeops.embedding_bag, ids, table, mode="sum", per_sample_weights=table[:1] * NAN, padding_idx=0)
    assert fields(fault, "argument", "position", "count") == ("per_sample_weights", (0, 1), 1)


def test_a_nan_that_is_expanded_to_fill_a_row(device):
    source, index = torch.tensor([[1], [NAN]], device=device).expand(2, 5), torch.tensor([0, 2], device=device)
    fault = fault_of(safeops.index_copy, source.new_zeros(3, 5), 0, index, source)
    assert fields(fault, "position", "count") == ((1, 0), 5)


def off_by_a_byte(tensor):
    memory = bytearray(b"\0" + bytes(tensor.contiguous().view(-1).view(torch.uint8).tolist()))
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1, 8, 48])
def test_cpu_tensors_that_are_not_aligned_to_their_elements(width, dtype):
    table, index, source = whole_numbers((9, width), dtype), torch.randint(9, (20,)), whole_numbers((20, width), dtype)
    calls = [
        lambda m, x, i, s: m.embedding(i, x),
        lambda m, x, i, s: m.embedding_bag(i.view(4, 5), x, mode="sum"),
        lambda m, x, i, s: m.index_add_(x, 0, i, s),
        lambda m, x, i, s: m.scatter_reduce_(x, 0, i[:, None].expand_as(s), s, "amax"),
    ]
    for call in calls:
        actual = call(safeops, *map(off_by_a_byte, (table, index, source)))
        aligned = torch.frombuffer(bytearray(actual.view(torch.uint8).numpy()), dtype=dtype).view(actual.shape)
        assert_equal(aligned, call(stock, table.clone(), index, source))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("step", [2**56, 2**59 + 1, 2**60 + 1])
def test_a_dimension_of_size_one_with_a_vast_stride(step, dtype, device, deterministic):
    for width, count in itertools.product([1, 40], [1, 50]):
        table = torch.zeros(width, dtype=dtype, device=device).as_strided((1, width), (2 * step, 1))
        index, source = torch.zeros(count, dtype=torch.int64, device=device), table.new_ones(count, width)
        safeops.index_add_(safeops.index_copy_(table, 0, index, source), 0, index, source)
        assert safeops.embedding(index, table).tolist() == [[1 + count] * width] * count


@pytest.mark.parametrize("name", ["index_add_", "index_copy_"])
def test_a_source_that_overlaps_through_gaps_is_read_before_it_is_written(name, device):
    memory, index = whole_numbers((6, 8), torch.float32, device), torch.arange(6, device=device).roll(1)
    expected = memory.clone()
    getattr(stock, name)(expected[:, :4], 0, index, memory[:, 2:6].clone())
    getattr(safeops, name)(memory[:, :4], 0, index, memory[:, 2:6])
    assert_equal(memory, expected)


def test_an_out_that_overlaps_through_gaps(device):
    index = torch.arange(6, device=device).roll(1)
    for call in (
        lambda m, x, **o: m.index_select(x, 0, index, **o),
        lambda m, x, **o: m.index_add(torch.ones_like(x), 0, index, x, **o),
    ):
        memory = torch.arange(48.0, device=device).view(6, 8)
        expected = call(stock, memory[:, 2:6])
        assert_equal(call(safeops, memory[:, 2:6], out=memory[:, :4]), expected)


def test_an_offender_that_the_call_overwrites_is_still_reported(device):
    def column(*values):
        return torch.tensor(values, device=device)[:, None].repeat(1, 2)[:, 0]

    ids, values = column(9, 0, 1), column(NAN, 1.0, 2.0)
    with safeops.collect() as faults:
        safeops.scatter_(ids, 0, ids[:], 0)
        safeops.scatter_(values, 0, torch.tensor([2, 0, 1], device=device), values[:])
        ids = column(9, 0, 1)
        safeops.gather(torch.zeros(3, dtype=torch.int64, device=device), 0, ids[:], out=ids)
    assert [fields(fault, "argument", "position") for fault in faults] == [
        (name, (0,)) for name in ("index", "src", "index")
    ]


def test_inputs_may_be_one_tensor(device):
    x = torch.tensor([[1, 0], [1, 1]], device=device)
    for call in (lambda m: m.gather(x, 0, x), lambda m: m.scatter_add(x, 1, x, x), lambda m: m.embedding(x, x)):
        assert_equal(call(safeops), call(stock))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16], ids=str)
@pytest.mark.parametrize(("rows", "width", "count"), [(5, 8, 3), (5, 8, 200), (400, 40, 3000)])
def test_a_destination_that_overlaps_itself(rows, width, count, dtype, device, set_threads):
    """Torch leaves the result undefined. Only elements that a valid index reaches may change."""
    set_threads(3)
    index, source = (
        torch.randint(1, rows - 1, (count,), device=device),
        torch.ones(count, width, device=device).to(dtype),
    )
    index[0], grid = rows, index[:, None].expand(-1, width)
    for write in (
        lambda table: safeops.index_add_(table, 0, index, source),
        lambda table: safeops.index_copy_(table, 0, index, source),
        lambda table: safeops.scatter_reduce_(table, 0, grid, source, "amax"),
    ):
        memory = torch.zeros(2 * rows + width + 20, dtype=dtype, device=device)
        with safeops.collect() as faults:
            write(memory.as_strided((rows, width), (2, 1), 10))
        assert faults[0].value == rows
        assert memory.any()
        assert not torch.cat([memory[:12], memory[10 + 2 * (rows - 2) + width :]]).any()


class Wrapper(torch.Tensor):
    """Has no memory of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        wrapper = cls._make_wrapper_subclass(cls, held.shape, held.stride(), dtype=held.dtype, device=held.device)
        wrapper.held = held
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.held, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


@every_case
@pytest.mark.parametrize("wrap", [lambda t: t.as_subclass(Subclass), Wrapper], ids=["subclass", "wrapper"])
def test_tensor_subclasses(case, wrap, device):
    inputs = case.inputs(device)
    wrapped = [wrap(tensor) for tensor in inputs]
    result = case.call(safeops, *wrapped)
    assert type(result) is type(wrapped[0])
    torch.testing.assert_close(getattr(result, "held", result).as_subclass(torch.Tensor), case.stock(*inputs))
    inputs[0].view(-1)[-1] = 99
    assert fields(fault_of(case.call, safeops, *wrapped), "argument", "value") == (case.index_name, 99)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_meta_table_takes_real_ids(mode):
    bags = safeops.embedding_bag(torch.tensor([[0]]), torch.zeros(2, 3, device="meta"), mode=mode)
    assert (bags.shape, bags.is_meta) == ((1, 3), True)


def test_a_lazily_negated_index_is_checked_by_its_value(device):
    table, index = torch.arange(3.0, device=device), torch._neg_view(torch.tensor([-2, 1], device=device))
    assert safeops.gather(table, 0, index[:1]).tolist() == [2]
    assert fields(fault_of(safeops.gather, table, 0, index), "position", "value") == ((1,), -1)


def test_what_is_past_a_limit_is_refused_before_any_work(device):
    table, ids = torch.zeros(1, 1, device=device), torch.zeros((), dtype=torch.int64, device=device).expand(2**40 + 1)
    values, by_group = table[0].expand(len(ids)), safeops.torch_scatter
    for call in (
        lambda: safeops.check_finite(values),
        lambda: safeops.check_range(ids, 0, 1),
        lambda: safeops.index_add_(table[0], 0, ids, values),
        lambda: safeops.index_fill(table, 0, ids, 1),
        lambda: safeops.index_put_(table[0], (ids,), table.new_ones(()), True),
        lambda: safeops.embedding_bag(ids, table, ids[:1]),
        lambda: safeops.scatter_reduce(table[0], 0, ids, values, "mean"),
        lambda: safeops.scatter_reduce(table[0], 0, ids, values, "amax", include_self=False),
        *(lambda name=name: getattr(by_group, name)(values, ids, dim_size=1) for name in grouped.NAMES),
        lambda: by_group.segment_coo(values, ids, dim_size=1),
        lambda: by_group.segment_csr(values, ids[:2]),
    ):
        with pytest.raises(RuntimeError, match=r"at most 2\^40"):
            call()
    with pytest.raises(RuntimeError, match="at most 25 dimensions"):
        safeops.check_finite(unmergeable(table.new_zeros, 26))
    assert not table.any()


def test_int32_ids_into_more_than_2_to_the_31_rows(device):
    rows = 2**32 + 1  # which is 1 in 32 bits
    table = torch.tensor([[2.0, 3.0]], device=device).expand(rows, 2)
    ids, scales = torch.tensor([[1, 2**31 - 1]], dtype=torch.int32, device=device), table[:1].clone().requires_grad_()
    safeops.embedding_bag(ids, table, mode="sum", per_sample_weights=scales, padding_idx=rows - 1).sum().backward()
    assert scales.grad.tolist() == [[5, 5]]


def test_positions_and_counts_past_32_bits():
    index = torch.tensor([0, 0, 7])[:, None].expand(3, 2**31 + 1)
    table = torch.empty(1, 2**31 + 1, dtype=torch.uint8)  # never touched
    fault = fault_of(safeops.scatter_, table, 0, index, 1)
    assert fields(fault, "position", "count", "total") == ((2, 0), 2**31 + 1, 3 * (2**31 + 1))


def test_a_float_table_past_2_to_the_31_elements(device):
    rows, width = 2**21 + 3, 1024
    table = torch.empty(rows, width, dtype=torch.float16, device=device)  # only a few pages are touched
    index, source = torch.tensor([rows - 1, 2], device=device), table.new_ones(2, width)
    safeops.index_add_(safeops.index_copy_(table, 0, index, source), 0, index, source)
    assert_equal(safeops.embedding_bag(index[None], table, mode="sum"), 4 * source[:1])
    source[0, 5] = table[-1, 5] = 60_000
    fault = fault_of(safeops.index_add_, table, 0, index, source)
    assert fields(fault, "argument", "position") == ("output", (rows - 1, 5))
    assert fields(fault_of(safeops.embedding, index, table), "argument", "position") == ("weight", (rows - 1, 5))


@pytest.mark.slow
def test_a_walk_past_2_to_the_31_elements():
    count = 2**31 + 5
    table, index = torch.tensor([1, 2], dtype=torch.uint8), torch.tensor([0, 1, 9])[:, None].expand(3, count // 3 + 1)
    with safeops.collect() as faults:
        result = safeops.take_along_dim(table[:, None], index, 0)
    assert [(row.min(), row.max()) for row in result] == [(1, 1), (2, 2), (0, 0)]
    assert fields(faults[0], "position", "count") == ((2, 0), count // 3 + 1)
    values = torch.zeros(count, dtype=torch.float8_e5m2)
    values[-2] = NAN
    assert fields(fault_of(safeops.check_finite, values), "position", "count") == ((count - 2,), 1)
