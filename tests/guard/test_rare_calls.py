"""The guarded ops and the corners of their rules that programs seldom reach. `make mutants` shows which those are."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import safeops
from tests.guard.data_calls import aten, by_lengths, by_unsafe_lengths, coo, csr, csr_by_rows
from tests.support import INF, assert_equal, fault_of, fields

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def numbers(like, *shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1, device=like.device).view(shape)


def place_of(fault):
    return fields(fault, "op", "argument", "position", "value")


# The op that is reported, a sparse layout, and a call on a matrix of it: COO is 3 x 2, and CSR is 2 x 3.
SPARSE = {
    "to_coo": ("to_sparse", csr, lambda m: m.to_sparse_coo()),
    "to_bsr": ("to_sparse", csr, lambda m: m.to_sparse_bsr((1, 1))),
    "to_bsc": ("to_sparse", csr, lambda m: m.to_sparse_bsc((1, 1))),
    "softmax": ("softmax", coo, lambda m: torch.sparse.softmax(m, 0)),
    "log_softmax": ("log_softmax", coo, lambda m: torch.sparse.log_softmax(m, 0)),
    "sparse_mask": ("sparse_mask", coo, lambda m: numbers(m, 3, 2).sparse_mask(m)),
    "two sparse": ("mm", coo, lambda m: torch.sparse.mm(m, numbers(m, 2, 2).to_sparse())),
    "reduce": ("mm", csr, lambda m: torch.sparse.mm(m, numbers(m, 3, 2), "sum")),
    "addmm": ("addmm", csr, lambda m: torch.addmm(numbers(m, 2, 2), m, numbers(m, 3, 2))),
    "addmv": ("addmv", csr, lambda m: torch.addmv(numbers(m, 2), m, numbers(m, 3))),
    "bmm": ("bmm", coo, lambda m: torch.bmm(m.unsqueeze(0), numbers(m, 1, 2, 2))),
    "sampled": ("sampled_addmm", csr, lambda m: torch.sparse.sampled_addmm(m, numbers(m, 2, 2), numbers(m, 2, 3))),
}


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_element_with_a_bad_index_becomes_a_zero_at_index_0(name, device):
    if (name, device) == ("reduce", "cuda"):
        pytest.skip("stock has it only on the CPU")
    op, layout, call = SPARSE[name]

    def run(values, indices):
        return call(layout(torch.tensor(values, device=device), torch.tensor(indices, device=device))).to_dense()

    with safeops.guard():
        raised = fault_of(run, [3.0, 5.0], [2, 40])
        with safeops.collect() as faults:
            result = run([3.0, 5.0], [2, 40])
    assert [fields(fault, "op", "position", "value") for fault in (raised, *faults)] == [(op, (1,), 40)] * 2
    torch.testing.assert_close(result, run([3.0, 0.0], [2, 0]))


@pytest.mark.parametrize(("bad", "like"), [([-5, 1, 2], [0, 1, 2]), ([7, 1, 2], [0, 1, 2]), ([0, 1, -3], [0, 1, 2])])
def test_sparse_rows_are_made_to_run_from_the_first_element_to_the_last(bad, like, device):
    x, (bad, like) = torch.tensor([3.0, 5.0], device=device), torch.tensor([bad, like], device=device)
    with safeops.guard(), safeops.collect() as faults:
        result = csr_by_rows(x, bad)
    assert [fault.argument for fault in faults] == ["input.crow_indices()"]
    assert_equal(result, csr_by_rows(x, like))


@pytest.mark.parametrize(
    ("rows", "columns", "expected", "text"),
    [
        ([1, 1, 2], [0, 1], ("crow_indices", (0,), 1), "must run from 0"),
        ([0, 1, 1], [0, 1], ("crow_indices", (2,), 1), "must run from 0"),
        ([0, 1, 70], [0, 1], ("crow_indices", (2,), 70), "outside"),
        ([0, 2, 2], [9, 1], ("col_indices", (0,), 9), "outside"),
    ],
)
def test_each_broken_invariant_is_one_fault(rows, columns, expected, text, device):
    parts = [torch.tensor(part, device=device) for part in (rows, columns, [3.0, 5.0])]
    with safeops.guard(), safeops.collect() as faults:
        torch.sparse_csr_tensor(*parts, (2, 3), check_invariants=True)
    assert [fields(fault, "argument", "position", "value", "repeats") for fault in faults] == [(*expected, 0)]
    assert text in str(faults[0])


def bag_parts(ids):
    """What stock's forward gives its backward for one bag of two ids."""
    return ids.new_tensor([0]), ids.new_tensor([0, 0]), ids.new_tensor([2]), ids.new_tensor([2])


def of_volume(backward):
    return lambda i: backward(numbers(i, 1, 1, 1, 1, 2), numbers(i, 1, 1, 2, 2, 2), i.view(1, 1, 1, 1, 2))


# The op that is reported, and a call that takes two indices below 3.
INNER = {
    "_embedding_bag": ("embedding_bag", lambda i: aten._embedding_bag(numbers(i, 3, 2), i, i.new_tensor([0]))),
    "_embedding_bag_forward_only": (
        "embedding_bag",
        lambda i: aten._embedding_bag_forward_only(numbers(i, 3, 2), i, i.new_tensor([0])),
    ),
    "_embedding_bag_backward": (
        "embedding_bag",
        lambda i: aten._embedding_bag_backward(numbers(i, 1, 2), i, *bag_parts(i), 3, False, 0, False, None),
    ),
    "embedding_dense_backward": (
        "embedding",
        lambda i: aten.embedding_dense_backward(numbers(i, 2, 2), i, 3, -1, False),
    ),
    "_gather_sparse_backward": ("gather", lambda i: aten._gather_sparse_backward(numbers(i, 3), 0, i, numbers(i, 2))),
    "nll_loss2d_forward": (
        "nll_loss",
        lambda i: aten.nll_loss2d_forward(numbers(i, 1, 3, 1, 2), i.view(1, 1, 2), None, 1, -100),
    ),
    "nll_loss2d_backward": (
        "nll_loss",
        lambda i: aten.nll_loss2d_backward(
            numbers(i), numbers(i, 1, 3, 1, 2), i.view(1, 1, 2), None, 1, -100, numbers(i)
        ),
    ),
    "take_along_dim with no dim": ("take_along_dim", lambda i: torch.take_along_dim(numbers(i, 3, 1), i)),
    "adaptive_max_pool3d_backward": ("adaptive_max_pool3d", of_volume(aten.adaptive_max_pool3d_backward)),
    "fractional_max_pool3d_backward": (
        "fractional_max_pool3d",
        of_volume(lambda g, x, i: aten.fractional_max_pool3d_backward(g, x, [1, 1, 1], [1, 1, 2], i)),
    ),
}


@pytest.mark.parametrize("name", INNER)
def test_an_inner_op_that_is_called_by_itself(name, device):
    op, call = INNER[name]
    good, bad = torch.tensor([[2, 0], [2, 40]], device=device)
    with safeops.guard():
        call(good)
        raised = fault_of(call, bad)
        with safeops.collect() as faults:
            call(bad)
    assert [fields(fault, "op", "value") for fault in (raised, *faults)] == [(op, 40)] * 2


def test_the_gradient_of_the_scale_of_a_bad_id(device):
    ids = torch.tensor([2, 40], device=device)
    arguments = numbers(ids, 1, 2), numbers(ids, 3, 2), ids, *bag_parts(ids)[:2], 0
    with safeops.guard():
        assert fault_of(aten._embedding_bag_per_sample_weights_backward, *arguments).value == 40
        with safeops.collect():
            assert aten._embedding_bag_per_sample_weights_backward(*arguments).tolist() == [1 * 5 + 2 * 6, 0]


@pytest.mark.parametrize(("bad", "like"), [([1, 2], [0, 2]), ([0, 400], [0, 3]), ([0, 2, 1], [0, 2, 2])])
def test_stocks_bag_kernel_gets_offsets_in_order(bad, like, device):
    ids, (bad, like) = torch.tensor([2, 0, 1], device=device), torch.tensor([bad, like], device=device)
    with safeops.guard(), safeops.collect() as faults:
        sums = aten._embedding_bag(numbers(ids, 3, 2), ids, bad)[0]
    assert [fault.argument for fault in faults] == ["offsets"]
    assert_equal(sums, F.embedding_bag(ids, numbers(ids, 3, 2), like, mode="sum"))


def test_a_maximum_does_not_hide_a_bad_value_in_a_bag(device):
    table, ids = torch.tensor([[1.0], [-INF]], device=device), torch.tensor([[0, 1]], device=device)
    with safeops.guard():
        assert place_of(fault_of(F.embedding_bag, ids, table, mode="max")) == ("embedding_bag", "weight", (1, 0), -INF)


def test_samples_for_pooling_a_volume(device):
    def pool(samples):
        samples = torch.tensor([[samples]], device=device)
        return F.fractional_max_pool3d(numbers(samples, 1, 1, 7, 7, 7), 2, output_size=3, _random_samples=samples)

    with safeops.guard(), safeops.collect() as faults:
        result = pool([0.5, INF, 0.75])
    assert list(map(place_of, faults)) == [("fractional_max_pool3d", "_random_samples", (0, 0, 1), INF)]
    assert_equal(result, pool([0.5, 0.0, 0.75]))


def scaled_groups(offsets, op):
    first, second = (numbers(offsets, *shape).to(torch.float8_e4m3fn) for shape in ((16, 16), (2, 16, 16)))
    scales = numbers(offsets, 16), numbers(offsets, 2, 16)
    if op == "_scaled_grouped_mm":
        return aten._scaled_grouped_mm(first, second.mT, *scales, offsets)
    return aten._scaled_grouped_mm_v2(first, second.mT, [scales[0]], [1], [0], [scales[1]], [1], [0], offsets)


@pytest.mark.parametrize("op", ["_scaled_grouped_mm", "_scaled_grouped_mm_v2"])
def test_scaled_groups_are_checked_before_stock_finds_that_it_has_no_kernel(op, device):
    if not hasattr(aten, op):
        pytest.skip("this torch lacks the op")
    with safeops.guard():
        fault = fault_of(scaled_groups, torch.tensor([16, 32], dtype=torch.int32, device=device), op)
    assert place_of(fault) == ("_scaled_grouped_mm", "offs", (1,), 32)


def test_an_offset_past_the_end_is_not_reported_again_for_its_alignment(sim):
    x = torch.ones(16, 16, dtype=torch.bfloat16)
    with safeops.guard(), safeops.collect() as faults:
        torch._grouped_mm(x, x, torch.tensor([19, 16], dtype=torch.int32))
    assert [fields(fault, "value", "count", "repeats") for fault in faults] == [(19, 1, 0)]


def test_an_offset_after_one_past_the_end_is_no_offender(device):
    offsets = torch.tensor([0, 400, 3, 4], device=device)
    with safeops.guard():
        fault = fault_of(torch.segment_reduce, numbers(offsets, 4), "sum", offsets=offsets)
    assert fields(fault, "position", "count") == ((1,), 1)


def test_lengths_whose_sum_wraps_round_to_the_right_one(device):
    lengths = torch.tensor([2**63 - 2, 2**63 - 2, 8], device=device)
    with safeops.guard():
        assert fields(fault_of(by_lengths, numbers(lengths, 4), lengths), "position", "value") == ((0,), 2**63 - 2)


def test_unsafe_lengths_may_fall_short(device):
    lengths = torch.tensor([1, 2], device=device)
    with safeops.guard():
        assert by_unsafe_lengths(numbers(lengths, 4), lengths).tolist() == [1, 5]


def test_what_follows_the_end_of_a_list_of_labels_is_refused_only_on_the_cpu(device):
    scores, labels = torch.zeros(1, 3, device=device), torch.tensor([[2, -1, 40]], device=device)
    with safeops.guard(), safeops.collect() as faults:
        F.multilabel_margin_loss(scores, labels)
    assert [fault.value for fault in faults] == [40] * (device == "cpu")


@pytest.mark.parametrize("on_fault", ["raise", "defer"])
def test_more_indices_that_stock_never_reads(on_fault, device):
    far, pivots = torch.tensor([77], device=device), torch.tensor([9, 9], dtype=torch.int32, device=device)
    no_columns, square = numbers(far, 3, 0), numbers(far, 2, 2)
    calls = [
        lambda: no_columns.index_fill(0, far, 1),
        lambda: no_columns.index_copy(0, far, no_columns[:1]),
        lambda: no_columns[far],
        lambda: torch.lu_unpack(square, pivots, unpack_pivots=False)[1:],
    ]
    expected = [call() for call in calls]
    with safeops.guard(on_fault=on_fault):
        assert_equal([call() for call in calls], expected)


def test_a_bad_id_in_a_batch_of_tables_gives_zeros_and_one_fault(device):
    ids = torch.tensor([[0, 4], [4, 1]], device=device)
    with safeops.guard(), safeops.collect() as faults:
        rows = torch.func.vmap(F.embedding)(ids, numbers(ids, 2, 4, 1))
    assert rows.flatten().tolist() == [1, 0, 0, 6]
    assert [fields(fault, "value", "count", "repeats") for fault in faults] == [(4, 2, 0)]


def test_a_recomputation_does_not_repeat_the_fault(device):
    x, lengths = torch.ones(4, device=device, requires_grad=True), torch.tensor([1, 30], device=device)
    with safeops.guard(), safeops.collect() as faults:
        checkpoint(by_lengths, x, lengths, use_reentrant=False).sum().backward()
    assert [fields(fault, "phase", "repeats") for fault in faults] == [("forward", 0)]


def test_a_raised_fault_does_not_resize_out(device):
    index, out = torch.tensor([0, 40], device=device), torch.empty(0, device=device)
    with safeops.guard(finite="nan"):
        assert fault_of(torch.take, numbers(index, 3), index, out=out).value == 40
    assert out.shape == (0,)


def test_a_sparse_gradient_of_no_elements_reads_no_index(device):
    index = torch.tensor([[40]], device=device)
    arguments = numbers(index, 3, 0), 0, index, numbers(index, 1, 1)
    with safeops.guard(), safeops.collect() as faults:
        gradient = aten._gather_sparse_backward(*arguments)
    assert faults == []
    assert_equal(gradient._indices(), aten._gather_sparse_backward(*arguments)._indices())


def test_more_subscripts_than_our_op_takes_go_to_stock(device):
    x, index = torch.arange(2.0, device=device).view([1] * 63 + [2]), torch.tensor([1], device=device)
    with safeops.guard(on_fault="defer"):
        assert aten.index(x, [None] * 63 + [index]).item() == 1
        assert fault_of(aten.index, x, [None] * 63 + [index + 1]).value == 2


def test_an_output_size_of_the_wrong_length_always_raises(device):
    places = torch.tensor([[[40]]], device=device)
    with safeops.guard(), safeops.collect():
        assert fault_of(aten.max_unpool2d, numbers(places, 1, 1, 1), places, [4]).value == 40


def test_transcripts_are_checked_before_cudnn_gets_them(device):
    targets = torch.tensor([1, 40], dtype=torch.int32)
    with safeops.guard():
        fault = fault_of(aten._cudnn_ctc_loss, torch.zeros(5, 1, 4, device=device), targets, [5], [2], 0, True, False)
    assert place_of(fault) == ("ctc_loss", "targets", (1,), 40)


def test_rows_past_the_end_do_not_stop_the_other_invariants_from_being_checked(device):
    parts = [torch.tensor(part, device=device) for part in ([0, 2, 70], [1, 0], [3.0, 5.0])]
    with safeops.guard(), safeops.collect() as faults:
        torch.sparse_csr_tensor(*parts, (2, 3), check_invariants=True)
    assert sum(1 + fault.repeats for fault in faults) == 2


@pytest.fixture
def mesh():
    """This process is the first of two ranks, and there is no second."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield dist.device_mesh.init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


@pytest.mark.parametrize("op", ["embedding", "gather"])
def test_an_index_into_a_sharded_table_is_checked_against_all_of_it(op, mesh):
    """Stock would mask it on every rank, and give zeros."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    def look_up(row):
        table = DTensor.from_local(torch.ones(2, 1), mesh, [Shard(0)])
        index = DTensor.from_local(torch.tensor([[row]]), mesh, [Replicate()])
        return F.embedding(index, table) if op == "embedding" else table.gather(0, index)

    with safeops.guard():
        look_up(3)
        assert fields(fault_of(look_up, 4), "op", "value", "valid") == (op, 4, range(4))


def test_a_lookup_whose_arguments_we_refuse_is_still_scanned(device):
    table, ids = torch.ones(3, 2, device=device), torch.tensor([1], device=device)
    table.untyped_storage().resize_(8)  # which leaves row 0
    with safeops.guard(), safeops.collect():
        assert fault_of(F.embedding, ids + 39, table).value == 40


def test_a_negated_index_is_checked_by_its_value(device):
    index = torch._neg_view(torch.tensor([-1, -7], device=device))
    with safeops.guard():
        fault = fault_of(torch.take_along_dim, numbers(index, 3), index, 0)
    assert place_of(fault) == ("take_along_dim", "indices", (1,), 7)


def test_the_gradient_of_a_bags_scales_reads_no_id_of_an_empty_row():
    ids, zero = torch.tensor([7]), torch.tensor([0])
    with safeops.guard(on_fault="defer"):
        gradient = aten._embedding_bag_per_sample_weights_backward(
            torch.ones(1, 0), torch.ones(2, 0), ids, zero, zero, 0
        )
    assert gradient.tolist() == [0]
