"""The kernels that do the work of several ops, against stock in float64 and against the steps that a tracer takes."""

import pytest
import torch
import torch.nn.functional as F

import safeops
from safeops import torch_scatter as ours
from tests.support import FLOATS, INF, NAN, assert_equal, fault_of, fields, pending, transposed, whole_numbers


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "index_shape", "dim"),
    [((9000,), (9000,), 0), ((9000, 8), (9000,), 0), ((3, 700, 20), (700,), 1), ((5, 300, 2), (5, 300, 2), 1)],
)
@pytest.mark.parametrize("name", ["max", "min"])
def test_extremes_and_their_first_places(name, shape, index_shape, dim, dtype, device, set_threads):
    set_threads(3)
    src = whole_numbers(shape, dtype, device).requires_grad_()
    index = torch.randint(50, index_shape, device=device) * 2
    values, places = getattr(ours, f"scatter_{name}")(src, index, dim, dim_size=100)
    wide = index if index.dim() > 1 else index.view(-1, *[1] * (len(shape) - dim - 1)).expand(shape)
    expected = torch.zeros_like(values).scatter_reduce(dim, wide, src, f"a{name}", include_self=False)
    steps = torch.arange(shape[dim], device=device).view(-1, *[1] * (len(shape) - dim - 1))
    winners = torch.where(src == expected.gather(dim, wide), steps, shape[dim])
    assert_equal(
        (values, places), (expected, torch.full_like(places, shape[dim]).scatter_reduce(dim, wide, winners, "amin"))
    )
    assert_equal(torch.autograd.grad(values.sum(), src)[0], (places.gather(dim, wide) == steps).to(dtype))


@pytest.mark.parametrize("reduce", ["prod", "amax"])
def test_gradients_through_a_lazily_negated_index(reduce, device):
    index, source = torch._neg_view(torch.tensor([0, -1], device=device)), torch.tensor([2.0, 3.0], device=device)
    result = safeops.scatter_reduce(torch.ones_like(source), 0, index, source.requires_grad_(), reduce)
    assert torch.autograd.grad(result.sum(), source)[0].tolist() == [1, 1]


def test_a_nan_wins_and_has_no_place(device):
    src, index = torch.tensor([1, NAN, 2, -INF, INF], device=device), torch.tensor([0, 0, 0, 1, 2], device=device)
    values, places = ours.scatter_max(src, index, finite="off")
    assert_equal((values, places), (src.new_tensor([NAN, 0, INF]), index.new_tensor([5, 5, 4])))


@pytest.mark.parametrize("rows", [40, 100_000], ids=["counted in an array", "counted in a hash table"])
@pytest.mark.parametrize("width", [1, 8, 12])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_means(rows, width, dtype, device, set_threads):
    set_threads(3)
    index = torch.randint(20, (3000,), device=device) * (rows // 20)
    src = whole_numbers((len(index), width), dtype, device)
    exact = torch.complex128 if dtype.is_complex else torch.float64
    counts = index.bincount(minlength=rows).clamp(min=1)[:, None]
    expected = (src.new_zeros(rows, width, dtype=exact).index_add_(0, index, src.to(exact)) / counts).to(dtype)
    torch.testing.assert_close(ours.scatter_mean(src, index, 0, dim_size=rows), expected)
    tracked = ours.scatter_mean(src.requires_grad_(), index, 0, dim_size=rows)
    torch.testing.assert_close(tracked, expected)
    grad = torch.autograd.grad(tracked, src, torch.ones_like(tracked))[0]
    torch.testing.assert_close(grad, (1 / counts[index]).expand_as(src).to(dtype))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("width", [1, 4, 21])
@pytest.mark.parametrize("layout", [torch.clone, transposed])
def test_softmaxes_and_a_bad_index(name, width, layout, device):
    src = layout(torch.randn(41, width, device=device) * 10).requires_grad_()
    index = torch.cat([torch.arange(4).repeat(10), torch.tensor([4])]).to(device)
    src.data[-1] = NAN
    result = getattr(ours, f"scatter_{name}")(src, index, 0, dim_size=4, on_fault="defer")
    expected = getattr(torch, name)(src[:-1].double().view(10, 4, width), 0).view(-1, width)
    if name != "logsumexp":
        expected = F.pad(expected, (0, 0, 0, 1))
    torch.testing.assert_close(result, expected.float())
    weights = torch.randn_like(result)
    for create_graph in (False, True):
        actual = torch.autograd.grad(result, src, weights, retain_graph=True, create_graph=create_graph)
        torch.testing.assert_close(actual, torch.autograd.grad(expected, src, weights.double(), retain_graph=True))
    assert pending().position == (40,)


def test_logsumexp_keeps_out_where_no_term_goes(device):
    src, index = torch.tensor([-1.0, -50], device=device), torch.tensor([0, 0], device=device)
    out = torch.tensor([-10.0, -10], device=device)
    assert ours.scatter_logsumexp(src, index, out=out) is out
    assert out.tolist() == pytest.approx([torch.tensor([-1.0, -50, -10]).logsumexp(0).item(), -10])


SUBSCRIPTS = {
    "two": lambda i: (i, i[:, None]),
    "after a slice": lambda i: (slice(None), i, i[0]),
    "around a slice": lambda i: (i[:, None], slice(None), i),
    "around two slices": lambda i: (i, slice(None), slice(None), i),
    "four": lambda i: (i, i.int(), i[:, None], i[1:2]),
    "five": lambda i: (i, i, i, i, i[:, None]),
    "beside a mask": lambda i: (torch.arange(4, device=i.device) != 2, i),
}


@pytest.mark.parametrize("name", SUBSCRIPTS)
@pytest.mark.parametrize("layout", [torch.clone, transposed])
def test_several_subscripts(name, layout, device):
    table = layout(torch.randn(4, 5, 6, 4, 4, device=device))
    good, bad = (SUBSCRIPTS[name](torch.tensor(index, device=device)) for index in ([-4, 1, 3], [-4, 9, 9]))
    expected, written = table[good], table.clone()
    written[good] = expected + 1
    with safeops.guard():  # which scans each index alone
        alone = fault_of(table.__getitem__, bad)
    with safeops.guard(on_fault="defer", finite="all"):
        assert_equal(table[good], expected)
        table[good] = expected + 1
        assert_equal(table, written)
        table[bad]
        together = pending()
    names = "argument", "position", "value", "count", "total", "valid", "dim"
    assert fields(together, *names) == fields(alone, *names)


@pytest.mark.parametrize("layout", [torch.clone, transposed])
@pytest.mark.parametrize(
    "shapes", [[(70_000,), (70_000,)], [(90, 1), (700,)], [(900, 1), (64,)], [(300, 7), (300, 7)]], ids=str
)
def test_long_subscripts_on_several_threads(shapes, layout, set_threads):
    set_threads(3)
    table = layout(torch.zeros(1000, 900))
    rows, columns = (layout(torch.randint(-900, 900, shape)) for shape in shapes)
    expected = table.index_put((rows, columns), torch.tensor(1.0), True)
    assert_equal(safeops.index_put_(table, (rows.int(), columns), torch.tensor(1.0), True), expected)
    last = (-1,) * columns.dim()
    columns[last] = 900
    fault = fault_of(safeops.index_put_, table, (rows, columns), torch.tensor(1.0))
    assert fields(fault, "argument", "position", "count") == ("indices[1]", tuple(n - 1 for n in columns.shape), 1)


MEMORY_ORDERS = {
    "reversed": lambda memory: memory.view(8, 6, 5).permute(2, 1, 0),
    "rotated": lambda memory: memory.view(6, 8, 5).permute(2, 0, 1),
    "with gaps": lambda memory: memory.as_strided((5, 6, 4), (2, 40, 10), 1),
    "one wide": lambda memory: memory.as_strided((5, 1, 4), (3, 7, 45), 2),
}


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("dims", [(0, 1), (1, 2), (0, 2), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("order", MEMORY_ORDERS)
def test_subscripts_written_in_any_order_of_memory(order, dims, accumulate, has_gradient, device):
    view, memory = MEMORY_ORDERS[order], whole_numbers((240,), torch.float32, device)
    parts = [torch.tensor(part, device=device) for part in ([4, -5, 2], [0, -1, 0], [3, 0, -3])]
    subscript = tuple(parts[dim] if dim in dims else slice(None) for dim in range(3))
    indices = [parts[dim] if dim in dims else None for dim in range(dims[-1] + 1)]
    values = whole_numbers(view(memory)[subscript].shape, torch.float32, device).requires_grad_(has_gradient)
    expected, written = memory.clone(), memory.clone()
    torch.ops.aten.index_put_(view(expected), indices, values, accumulate)
    with safeops.guard(on_fault="defer", finite="all"):
        torch.ops.aten.index_put_(view(written), indices, values, accumulate)
    assert_equal(written, expected)
    if has_gradient:
        assert_equal(*(torch.autograd.grad(each @ memory, values)[0] for each in (written, expected)))


@pytest.mark.parametrize("order", MEMORY_ORDERS)
def test_faults_of_subscripts_in_any_order_of_memory(order, device):
    memory = torch.zeros(240, device=device)
    table, values = MEMORY_ORDERS[order](memory), torch.full((3,), 3e38, device=device)
    rows, middle, columns = (torch.tensor(part, device=device) for part in ([1, 4, 4], [0, 0, 0], [2, 3, 3]))
    fault = fault_of(safeops.index_put_, table, (rows + 1, middle, columns), values)
    assert fields(fault, "argument", "position", "value", "count") == ("indices[0]", (1,), 5, 2)
    assert not memory.any()
    fault = fault_of(safeops.index_put_, table, (rows, middle, columns), values, True)
    assert fields(fault, "argument", "position") == ("output", (4, 0, 3))
    memory.zero_()
    with safeops.collect():
        safeops.index_put_(table, (rows + 1, middle, columns), values)
    assert (table.nonzero().tolist(), memory.count_nonzero()) == ([[2, 0, 2]], 1)


def test_values_are_scanned_with_the_subscripts(device):
    table, index = torch.zeros(5, 5, 8, device=device), torch.tensor([1, 2, 4], device=device)
    values = torch.ones(3, 1, 8, device=device)
    values[2, 0, 5] = INF
    fault = fault_of(safeops.index_put_, table, (index[:, None], index), values)
    assert fields(fault, "argument", "position", "value") == ("values", (2, 0, 5), INF)
    assert not table.any()


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(7, 5), (9000, 3), (2, 5, 3), (2, 4, 70, 70), (2, 3, 2, 2, 2)], ids=str)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_losses(is_weighted, shape, reduction, device):
    layout = torch.clone if len(shape) == 4 else transposed  # stock's backward takes no other images
    logits = layout(torch.randn(shape, dtype=torch.float64, device=device)).requires_grad_()
    labels = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
    options = {"weight": logits.new_empty(shape[1]).uniform_(1, 2) if is_weighted else None, "ignore_index": 1}
    labels.view(-1)[0] = 0
    for name in ("nll_loss", "cross_entropy"):
        losses = [getattr(m, name)(logits, labels, reduction=reduction, **options) for m in (safeops, F)]
        torch.testing.assert_close(*losses)
        torch.testing.assert_close(*(torch.autograd.grad(loss.sin().sum(), logits) for loss in losses))
    labels.view(-1)[-1] = -7
    fault = fault_of(safeops.nll_loss, logits, labels, reduction=reduction, **options)
    assert fields(fault, "position", "value", "count") == (tuple(size - 1 for size in labels.shape), -7, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("weights", [None, "narrow", "float32"])
@pytest.mark.parametrize("name", ["nll_loss", "cross_entropy"])
def test_losses_under_autocast(name, weights, dtype, device):
    """Stock sums in float32 there. The sum is past the range of float16, and bfloat16 would round it."""
    logits = (torch.randn(3000, 5, device=device) * 50 - 100).to(dtype).requires_grad_()
    labels = torch.randint(5, (3000,), device=device)
    weight = weights and torch.arange(1, 6, device=device).to(dtype if weights == "narrow" else torch.float32)
    with torch.autocast(device, dtype):
        losses = [getattr(m, name)(logits, labels, weight, reduction="sum") for m in (safeops, F)]
        fault = fault_of(getattr(safeops, name), logits, labels.index_fill(0, labels.new_tensor([7]), 5), weight)
    assert losses[0].dtype == torch.float32
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in losses))
    assert fields(fault, "position", "value") == ((7,), 5)


@pytest.mark.parametrize("count", [4, 9000], ids=["one block", "several"])
def test_a_sum_of_finite_losses_that_overflows(count, device):
    scores, labels = torch.full((count, 2), -2e38, device=device), torch.zeros(count, dtype=torch.long, device=device)
    assert fields(fault_of(safeops.nll_loss, scores, labels, reduction="sum"), "argument", "position") == ("output", ())
    assert safeops.nll_loss(scores, labels, ignore_index=0).isnan()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [50, 6000], ids=["ranked", "sorted"])
@pytest.mark.parametrize("width", [1, 16, 20])
@pytest.mark.parametrize("mode", ["sum", "scaled", "max"])
def test_the_gradient_of_bags(mode, width, count, dtype, device, set_threads):
    set_threads(3)
    ids, offsets = torch.randint(900, (count,), device=device), torch.randint(count, (40,), device=device).sort().values
    offsets[0], ids[::7] = 0, 5
    table, grad = whole_numbers((900, width), dtype, device), whole_numbers((40, width), dtype, device)
    grads = []
    for module, wide in ((safeops, dtype), (F, torch.float64)):
        leaves = [table.to(wide, copy=True).requires_grad_()]
        leaves += [(ids % 3).to(wide).requires_grad_()] * (mode == "scaled")
        options = {"per_sample_weights": leaves[1]} if mode == "scaled" else {"mode": mode}
        result = module.embedding_bag(ids, leaves[0], offsets, padding_idx=5, **{"mode": "sum", **options})
        grads.append([value.to(dtype) for value in (result, *torch.autograd.grad(result, leaves, grad.to(wide)))])
    assert_equal(*grads)


def test_a_bad_gradient_of_a_bag_is_placed_in_that_gradient(device):
    table, ids = torch.ones(9, 4, device=device, requires_grad=True), torch.tensor([1, 2, 8], device=device)
    result = safeops.embedding_bag(ids, table, ids.new_tensor([0, 1, 1]), mode="sum", finite="all")
    grad = torch.ones_like(result)
    grad[1] = NAN  # of an empty bag, so it reaches nothing
    assert torch.autograd.grad(result, table, grad, retain_graph=True)[0].isfinite().all()
    grad[2, 3] = INF
    fault = fault_of(torch.autograd.grad, result, table, grad)
    assert fields(fault, "phase", "argument", "position", "count") == ("backward", "grad", (2, 3), 2)


@pytest.mark.parametrize("name", ["index_fill", "index_fill_"])
def test_a_repeated_index_counts_once_in_a_fill(name, device):
    value, index = torch.tensor(1.0, device=device, requires_grad=True), torch.tensor([1, 1, 1], device=device)
    squares = getattr(safeops, name)(torch.zeros(3, device=device), 0, index, value).square().sum()
    assert torch.autograd.grad(squares, value, retain_graph=True)[0] == 2
    assert torch.autograd.grad(torch.autograd.grad(squares, value, create_graph=True), value)[0] == 2
    fault = fault_of(getattr(safeops, name), torch.zeros(3, device=device), 0, index, value * NAN)
    assert fields(fault, "argument", "position", "count", "total") == ("value", (), 1, 1)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_a_result_may_be_changed_in_place(name, device):
    src = torch.randn(3, device=device, requires_grad=True)
    result = getattr(ours, f"scatter_{name}")(src, torch.zeros(3, dtype=torch.long, device=device)).mul_(3)
    expected = getattr(torch, name)(src, 0).view(-1) * 3
    torch.testing.assert_close(torch.autograd.grad(result[0], src), torch.autograd.grad(expected[0], src))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.float32])
def test_a_masked_fill_takes_any_dtype(dtype, device):
    table, mask = torch.zeros(3, device=device).to(dtype), torch.tensor([True, False, True], device=device)
    assert safeops.index_put_(table, (mask,), torch.tensor(2, device=device).to(dtype)).float().tolist() == [2, 0, 2]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_the_other_choices_by_mask_take_wide_unsigned_integers(dtype, device):
    most = torch.iinfo(dtype).max
    table, value = torch.tensor([1, 2], dtype=dtype, device=device), torch.tensor(most, dtype=dtype, device=device)
    index = torch.tensor([0, 1], device=device)
    assert safeops.index_put(table, (index == 1,), value).tolist() == [1, most]
    assert safeops.index_fill(table[0], 0, index[:1], value).item() == most
    assert safeops.torch_scatter.gather_csr(value[None], index, out=table).tolist() == [most, 2]
