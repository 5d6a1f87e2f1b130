"""What is particular to reductions, bags, losses, index_put and the checks alone."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import safeops
from tests.support import INF, NAN, assert_equal, fault_of, fields, stock, whole_numbers


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("include_self", [False, True])
def test_ties_and_zeros_share_the_gradient_as_in_stock(reduce, include_self, device):
    values = [whole_numbers(shape, torch.float64, device).requires_grad_() for shape in ((9, 6), (16, 6))]
    grad = torch.randn(9, 6, dtype=torch.float64, device=device)
    for index in (torch.randint(8, (16, 6), device=device), torch.randint(8, (16, 1), device=device).expand(-1, 6)):
        outputs = [
            ops.scatter_reduce(values[0], 0, index, values[1], reduce, include_self=include_self)
            for ops in (safeops, stock)
        ]
        torch.testing.assert_close(*[(output, torch.autograd.grad(output, values, grad)) for output in outputs])


def test_second_derivatives_of_a_product_with_zeros(device):
    base = torch.tensor([2.0, 3.0, 0.0], dtype=torch.float64, device=device, requires_grad=True)
    source = torch.tensor([0.0, 5, 0, 0, 0, 4], dtype=torch.float64, device=device, requires_grad=True)
    index = torch.tensor([0, 0, 1, 1, 2, 2], device=device)
    assert gradgradcheck(lambda *values: safeops.scatter_reduce(values[0], 0, index, values[1], "prod"), (base, source))


def test_a_maximum_into_minus_infinity_is_no_fault_but_a_losing_one_in_src_is(device):
    table, index = (
        torch.full((2, 32), -INF, device=device),
        torch.zeros(2, 1, dtype=torch.long, device=device).expand(2, 32),
    )
    source = torch.ones(2, 32, device=device)
    assert safeops.scatter_reduce(table, 0, index, source, "amax")[:, 0].tolist() == [1, -INF]
    source[1, 9] = -INF
    assert fault_of(safeops.scatter_reduce, table, 0, index, source, "amax").position == (1, 9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_groups_larger_than_16_bits_can_count(dtype, device):
    source = torch.full((70_000,), 2.0**-4, device=device, dtype=dtype)
    index, grouped = torch.zeros(70_000, dtype=torch.long, device=device), safeops.torch_scatter
    means = (
        safeops.scatter_reduce(source[:1], 0, index, source, "mean", include_self=False),
        grouped.scatter_mean(source, index),
    )
    assert [mean.item() for mean in means] == pytest.approx([2.0**-4] * 2, rel=1e-2)
    assert grouped.scatter_softmax(source, index).double().sum().item() == pytest.approx(1, rel=1e-2)
    assert grouped.scatter_std(source, index).item() == 0


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bag_saves_no_more_than_stock(mode, device):
    table, ids = torch.randn(3, 2, device=device), torch.tensor([[0, 1], [2, 1]], device=device)
    gradients = []
    for ops in (safeops, stock):
        leaf = table.clone().requires_grad_()
        outputs = [ops.embedding_bag(ids, leaf, max_norm=1.0, mode=mode).relu_() for _ in range(2)]
        gradients.append(torch.autograd.grad(sum(outputs).sum(), leaf))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_a_table_with_no_columns(mode, device):
    """By hand, because stock takes this in some runs and refuses it in others."""
    table, ids = torch.zeros(3, 0, device=device, requires_grad=True), torch.tensor([[0, 1], [2, 0]], device=device)
    output = safeops.embedding_bag(ids, table, mode=mode)
    assert (output.shape, torch.autograd.grad(output.sum(), table)[0].shape) == ((2, 0), (3, 0))
    assert fault_of(safeops.embedding_bag, ids + 1, table, mode=mode).position == (1, 0)


def test_a_bag_with_max_norm_checks_before_it_writes(device):
    table, ids = torch.tensor([[9.0], [NAN], [INF]], device=device), torch.arange(3, device=device)
    assert fault_of(safeops.embedding_bag, ids[:1], table, ids[1:], max_norm=1.0).argument == "offsets"
    assert table[0] == 9
    with safeops.collect() as faults:
        safeops.embedding_bag(ids[None, :2], table, max_norm=1.0, padding_idx=1)
        safeops.embedding_bag(ids[None, 2:], table, max_norm=1.0)
    assert fields(faults[0], "position", "value") == ((2, 0), INF)


def test_a_nan_that_nothing_reads_reaches_no_gradient(device):
    values = torch.tensor([1, 2, NAN], device=device, requires_grad=True)
    scales, ids = torch.ones(1, 3, device=device, requires_grad=True), torch.arange(3, device=device)
    bags = safeops.embedding_bag(ids[None], values[:, None], mode="sum", per_sample_weights=scales, padding_idx=2)
    assert torch.autograd.grad(bags, scales)[0].tolist() == [[1, 2, 0]]
    for function in (safeops.torch_scatter.scatter_mul, safeops.torch_scatter.scatter_std):
        with safeops.collect():
            assert torch.autograd.grad(function(values, ids // 2 * 9, dim_size=1), values)[0][2] == 0


def test_overflows_in_composite_scatters(device):
    grouped, index = safeops.torch_scatter, torch.zeros(2, dtype=torch.long, device=device)
    wide = torch.tensor([6e4, -6e4], device=device)
    assert fault_of(grouped.scatter_log_softmax, wide.half(), index).argument == "output"
    assert grouped.scatter_logsumexp(wide * 0, index, out=wide[:1].clone()).tolist() == [6e4]


def test_index_copy_promotes_under_the_cpus_autocast():
    inputs = torch.ones(2).bfloat16(), 0, torch.tensor([1]), torch.zeros(1)
    with torch.autocast("cpu"):
        assert_equal(safeops.index_copy(*inputs), stock.index_copy(*inputs))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_check_finite_takes_sparse_tensors(device):
    dense = torch.tensor([[0, 1], [INF, 0]], device=device)
    assert "grad.coalesce().values()[1] is inf" in str(fault_of(safeops.check_finite, dense.to_sparse(), "grad"))
    assert "grad.values()[1] is inf" in str(fault_of(safeops.check_finite, dense.to_sparse_csr(), "grad"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "max"},
        {"mode": "sum", "sparse": True, "padding_idx": 1},
        {"max_norm": 1.0, "include_last_offset": True},
    ],
    ids=str,
)
def test_embedding_bag_trains_as_stock(options, device):
    theirs = torch.nn.EmbeddingBag(6, 4, device=device, dtype=torch.float64, **options)
    ours = safeops.nn.EmbeddingBag.from_pretrained(theirs.weight.detach().clone(), freeze=False, **options)
    theirs.load_state_dict(ours.state_dict())
    for inputs in ([torch.randint(6, (9,)), torch.tensor([0, 2, 2, 9])], [torch.randint(6, (3, 5))]):
        outputs = [module(*[tensor.to(device) for tensor in inputs]) for module in (ours, theirs)]
        sum(output.sin().sum() for output in outputs).backward()
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)


def test_embedding_bag_scales_gradients_by_frequency(device):
    table, ids = torch.ones(3, 1, device=device, requires_grad=True), torch.tensor([[2, 2], [2, 0]], device=device)
    output = safeops.embedding_bag(ids, table, mode="sum", scale_grad_by_freq=True)
    output.backward(torch.tensor([[3.0], [6.0]], device=device))
    assert table.grad.flatten().tolist() == [6, 0, 4]


@pytest.mark.parametrize(
    ("offsets", "position", "words"),
    [([0, 4, 2], 2, "is 2, less than offsets[1]"), ([1, 2], 0, "must start at 0"), ([0, 7], 1, "past the 6 ids")],
)
def test_bad_offsets(offsets, position, words, device, stock_sees_no_bad_index):
    ids, table = torch.arange(6, device=device), torch.ones(9, 2, device=device, requires_grad=True)
    offsets = torch.tensor(offsets, device=device)
    fault = fault_of(safeops.embedding_bag, ids, table, offsets)
    assert type(fault) is safeops.InvalidValueError
    assert fields(fault, "argument", "position", "count") == ("offsets", (position,), 1)
    assert words in str(fault)
    with safeops.collect():
        safeops.embedding_bag(ids, table, offsets).sum().backward()
    assert table.grad.isfinite().all()


def test_bags_name_positions_in_two_dimensions_and_overflows(device):
    table = torch.full((3, 8), 40_000.0, device=device).half()
    ids = torch.tensor([[0, 1], [2, 3]], device=device)
    assert fault_of(safeops.embedding_bag, ids, table).position == (1, 1)
    assert fault_of(safeops.embedding_bag, ids, table, max_norm=1.0).position == (1, 1)
    assert (safeops.embedding_bag(ids % 3, table) == 40_000).all()  # the mean's sum is kept in float32
    fault = fault_of(safeops.embedding_bag, ids % 3, table, mode="sum", padding_idx=1)
    assert fields(fault, "argument", "position", "count") == ("output", (1, 0), 8)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_past_a_fault_a_bad_label_is_ignored(reduction, device, stock_sees_no_bad_index):
    scores, weight = torch.randn(4, 3, device=device, requires_grad=True), torch.rand(3, device=device)
    target = torch.tensor([0, 3, -100, 2], device=device)
    options = {"weight": weight, "reduction": reduction, "label_smoothing": 0.2}
    with safeops.collect() as faults:
        losses = [safeops.cross_entropy(scores, target, **options)]
    losses.append(stock.cross_entropy(scores, target.masked_fill(target == 3, -100), **options))
    assert_equal(*[(loss, torch.autograd.grad(loss.sum(), scores)) for loss in losses])
    assert [fields(fault, "position", "count") for fault in faults] == [((1,), 1)]


@pytest.mark.parametrize("name", ["nll_loss", "cross_entropy"])
@pytest.mark.parametrize("legacy", [{"size_average": False}, {"size_average": True}, {"reduce": False}], ids=str)
def test_the_deprecated_arguments_of_a_loss(name, legacy):
    scores, labels = torch.randn(3, 4), torch.tensor([0, 3, 1])
    with pytest.warns(UserWarning, match="deprecated"):
        ours = getattr(safeops, name)(scores, labels, **legacy)
    with pytest.warns(UserWarning, match="deprecated"):
        torch.testing.assert_close(ours, getattr(stock, name)(scores, labels, **legacy))


def test_a_loss_is_checked_but_not_its_logits(device):
    scores = torch.tensor([[0, -INF], [0, 0]], device=device)
    labels = torch.tensor([[0, 1], [1, 1], [-100, -100]], device=device)
    assert safeops.cross_entropy(scores, labels[0]).isfinite()
    assert fields(fault_of(safeops.cross_entropy, scores, labels[1]), "argument", "position", "value") == (
        "output",
        (),
        INF,
    )
    assert safeops.cross_entropy(scores, labels[2]).isnan()
    assert fault_of(safeops.cross_entropy, scores * NAN, torch.full_like(scores, 0.5)).argument == "output"


@pytest.mark.parametrize(
    "name", ["cross_entropy", "embedding_bag", "scatter_reduce", "scatter_max", "scatter_softmax", "index_put"]
)
def test_finite_all_checks_the_gradient(name, device):
    values, index = torch.ones(2, 2, device=device, requires_grad=True), torch.eye(2, dtype=torch.long, device=device)
    calls = {
        "cross_entropy": lambda: safeops.cross_entropy(values, index[0]),
        "embedding_bag": lambda: safeops.embedding_bag(index, values),
        "scatter_reduce": lambda: safeops.scatter_reduce(values, 0, index, values, "amax"),
        "scatter_max": lambda: safeops.torch_scatter.scatter_max(values, index)[0],
        "scatter_softmax": lambda: safeops.torch_scatter.scatter_softmax(values, index),
        "index_put": lambda: safeops.index_put(values, (index[0], index[1]), values[0]),
    }
    with safeops.options(finite="all"):
        output = calls[name]()
    fault = fault_of(output.backward, torch.full_like(output, NAN))
    assert fields(fault, "op", "phase", "argument") == (name, "backward", "grad")


def test_index_put_names_the_tensor_by_its_dimension_and_changes_nothing(device):
    grid = torch.zeros(2, 3, 8, device=device)
    mask, cells = torch.tensor([[1, 0, 0], [0, 1, 0]], device=device).bool(), torch.tensor([3, 8])  # on the CPU
    fault = fault_of(safeops.index_put_, grid, (mask, cells), torch.tensor(1.0))
    assert fields(fault, "argument", "position", "valid", "device") == ("indices[2]", (1,), range(-8, 8), grid.device)
    assert not grid.any()


def test_positions_in_tensors_that_were_broadcast_or_flattened(device):
    table, index = torch.zeros(2, 3, device=device), torch.tensor([[0], [2]], device=device)
    row = torch.tensor([[0, 0, NAN]], device=device)
    assert fault_of(safeops.take_along_dim, row, index, 1).position == (0, 2)
    assert fault_of(safeops.take_along_dim, torch.cat([table, row]), index * 4).position == (2, 2)
    assert fields(fault_of(safeops.take_along_dim, table, index[1:] + 1, 1), "position", "count", "total") == (
        (0, 0),
        1,
        1,
    )
    assert fault_of(safeops.index_put, table, (index[:, 0] // 2,), row[0]).position == (2,)
    assert fault_of(safeops.index_put, table, (index[0],), row).position == (0, 2)
    assert fault_of(safeops.index_put, table, (table == 0,), row[0, 2]).position == ()
    assert fault_of(safeops.index_fill, table, 1, index[0], row[0, 2]).argument == "value"
    overflow = fault_of(safeops.index_put, table + 3e38, (index[1] // 2, index[1]), table[0, 0] + 3e38, True)
    assert fields(overflow, "argument", "position") == ("output", (1, 2))


def test_index_fill_counts_a_repeated_index_once(device):
    table, value = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in ((3, 2), ())
    )
    index = torch.tensor([0, 0, -3, 2], device=device)
    assert gradcheck(lambda table, value: safeops.index_fill(table, 0, index, value), (table, value))


@pytest.mark.parametrize("mode", ["raise", "defer", "warn"])
def test_the_checks_alone_in_every_mode(mode, device):
    values = torch.tensor([1, NAN], device=device, requires_grad=True)
    assert safeops.check_finite(values, finite="off", on_fault=mode) is values
    for call in (
        lambda: safeops.check_finite(values, "loss"),
        lambda: safeops.check_range(values.isnan(), 0, 1, "loss"),
    ):
        expectation = (
            pytest.warns(safeops.SafeOpsWarning, match=r"loss\[1\]")
            if mode == "warn"
            else pytest.raises(safeops.SafeOpsError, match=r"loss\[1\]")
        )
        with expectation, safeops.options(on_fault=mode):
            call()


@pytest.mark.parametrize("threads", [1, 3])
def test_large_scans_report_in_row_major_order(threads, device, set_threads):
    set_threads(threads)
    for values in (torch.zeros(401, 300, device=device), torch.zeros(300, 401, device=device).t()):
        values[400, 0] = values[7, 299] = values[8, 1] = INF
        assert fields(fault_of(safeops.check_finite, values), "position", "count") == ((7, 299), 3)
        assert fields(fault_of(safeops.check_range, (values > 0).byte(), 0, 1), "position", "count") == ((7, 299), 3)


def test_the_checks_alone_survive_compile(device):
    @torch.compile(fullgraph=True)
    def function(values):
        return safeops.check_finite(values.log(), "logs") + 1

    assert fields(fault_of(function, torch.tensor([1.0, 0], device=device)), "argument", "position") == ("logs", (1,))


def test_check_range_refuses_what_it_cannot_check():
    with pytest.raises(TypeError, match="expected integers"):
        safeops.check_range(torch.ones(1), 0, 2)
    with pytest.raises(ValueError, match="low <= high"):
        safeops.check_range(torch.ones(1).long(), 2, 0)
