"""The guarded ops that are no gather or scatter. Each takes floats `x`, and data that may be bad.

`like` is data on which stock gives what the guard promises past the fault. Where there is none, `past` computes that.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.support import NAN

aten = torch.ops.aten


class DataCall(NamedTuple):
    name: str
    call: object
    shape: tuple  # of `x`
    good: list
    bad: list
    fault: tuple  # op, argument, position, value
    like: list | None = None
    past: object = None
    dtype: torch.dtype | None = None
    has_gradient: bool = True
    is_trusted_by_stock: bool = False  # on `bad` it goes out of bounds or on in silence, so no test may run it


def repeated(x, repeats):
    return x.repeat_interleave(repeats, 0, output_size=6)


def by_offsets(x, offsets):
    return torch.segment_reduce(x, "sum", offsets=offsets)


def by_lengths(x, lengths):
    return torch.segment_reduce(x, "sum", lengths=lengths)


def by_unsafe_lengths(x, lengths):
    return torch.segment_reduce(x, "sum", lengths=lengths, unsafe=True)


def grouped(x, offsets):
    return torch._grouped_mm(x, torch.arange(128.0, device=x.device).view(2, 8, 8), offsets)


def unpooled(dims):
    def call(x, places):
        unpool = getattr(F, f"max_unpool{dims}d")
        return unpool(x, places.view(x.shape), 2)

    return call


def without_the_second(call, good):
    return lambda x: call(x * x.new_tensor([1, 0]), torch.tensor(good, device=x.device))


def ctc(x, targets):
    return F.ctc_loss(x.log_softmax(-1), targets, (5, 5), (2, 1), blank=1, reduction="none")


def ctc_joined(x, targets):
    lengths = torch.tensor([[5, 5], [2, 1]])
    return F.ctc_loss(x.log_softmax(-1), targets, *lengths, blank=1, reduction="none")


def margin(x, target):
    return F.multi_margin_loss(x, target, margin=3.0, reduction="none")


def label_lists(x, target):
    return F.multilabel_margin_loss(x, target, reduction="none")


def drawn(draw):
    def call(x, parameters):
        torch.manual_seed(5)
        return draw(x, parameters)

    return call


def pool_gradient(backward):
    return lambda x, places: backward(x, x.new_ones(1, 1, 2, 4), places.view(x.shape))


max_pool = pool_gradient(lambda g, x, i: aten.max_pool2d_with_indices_backward(g, x, 2, 2, 0, 1, False, i))
adaptive_pool = pool_gradient(aten.adaptive_max_pool2d_backward)
fractional_pool = pool_gradient(lambda g, x, i: aten.fractional_max_pool2d_backward(g, x, [1, 1], [1, 2], i))


def max_pool_3d(x, places):
    return aten.max_pool3d_with_indices_backward(x, x.new_ones(1, 1, 2, 2, 4), 2, 2, 0, 1, False, places.view(x.shape))


def fractional(x, samples):
    return F.fractional_max_pool2d(x, 2, output_size=3, _random_samples=samples.view(1, 1, 2))


def solved(x, pivots):
    return torch.linalg.lu_solve(x + 4 * torch.eye(3, device=x.device), pivots, x)


def unpacked(x, pivots):
    return torch.lu_unpack(x, pivots)[0]


def coo(x, rows):
    return torch.sparse_coo_tensor(torch.stack([rows, rows.new_tensor([1, 0])]), x, (3, 2), check_invariants=False)


def csr(x, columns):
    return torch.sparse_csr_tensor(columns.new_tensor([0, 1, 2]), columns, x, (2, 3), check_invariants=False)


def csr_by_rows(x, starts):
    matrix = torch.sparse_csr_tensor(starts, starts.new_tensor([1, 2]), x, (2, 3), check_invariants=False)
    return matrix @ torch.arange(6.0, device=x.device).view(3, 2)


def checked_csr(x, columns):
    return torch.sparse_csr_tensor(columns.new_tensor([0, 2]), columns, x, (1, 3), check_invariants=True).values()


def asserted(x, condition):
    torch._assert_async(condition, "no tokens are left")
    return x + 1


def _sparse(name, op, argument, call):
    past = without_the_second(call, [2, 0])
    return DataCall(
        name,
        call,
        (2,),
        [2, 0],
        [2, 40],
        (op, argument, (1,), 40),
        past=past,
        has_gradient=False,
        is_trusted_by_stock=True,
    )


def _pool(op, call, shape=(1, 1, 1, 2)):
    fault = (op, "indices", (0,) * (len(shape) - 1) + (1,), 400)
    past = without_the_second(call, [1, 2])
    return DataCall(
        f"{op}-backward", call, shape, [1, 2], [1, 400], fault, past=past, has_gradient=False, is_trusted_by_stock=True
    )


def _unpool(dims):
    shape, call = (1,) * (dims + 1) + (2,), unpooled(dims)
    fault = (f"max_unpool{max(dims, 2)}d", "indices", (0,) * (dims + 1) + (1,) + (0,) * (dims == 1), 400)
    return DataCall(f"max_unpool{dims}d", call, shape, [1, 2], [1, 400], fault, past=without_the_second(call, [1, 2]))


def _sampler(name, argument, value, draw):
    fault = (name.partition("-")[0], argument, (1,), value)
    good = [0.5, 0.5, 1.0]
    return DataCall(name, drawn(draw), (3,), good, [0.5, value, 1.0], fault, [0.5, 0.0, 1.0], None, None, False)


def _probabilities(argument, pair):
    def call(x, data):
        return F.binary_cross_entropy(*pair(x.sigmoid(), data), reduction="none")

    def past(x):
        return call(x, x.new_tensor([0.5, 0.25])) * x.new_tensor([1, 0])

    fault = ("binary_cross_entropy", argument, (1,), 1.5)
    name = f"binary_cross_entropy-{argument}"  # with a bad input, `x` is the target
    return DataCall(name, call, (2,), [0.5, 0.25], [0.5, 1.5], fault, past=past)


def _dense(x):
    return torch.arange(6.0, device=x.device)


DATA_CALLS = [
    DataCall(
        "repeats-too-many", repeated, (3, 2), [2, 3, 1], [2, 5, 1],
        ("repeat_interleave", "repeats", (), 8), [2, 4, 0],
    ),
    DataCall(
        "repeats-too-few", repeated, (3, 2), [2, 3, 1], [2, 1, 1],
        ("repeat_interleave", "repeats", (), 4), [2, 1, 3],
    ),
    DataCall(
        "repeats-negative", repeated, (3, 2), [2, 3, 1], [5, -2, 1],
        ("repeat_interleave", "repeats", (1,), -2), [5, 0, 1],
    ),
    DataCall(
        "repeats-unsized", lambda x, repeats: x.repeat_interleave(repeats), (3,), [2, 3, 1], [5, -2, 1],
        ("repeat_interleave", "repeats", (1,), -2), [5, 0, 1],
    ),
    DataCall(
        "offsets-beyond", by_offsets, (4,), [0, 2, 4], [0, 2, 400],
        ("segment_reduce", "offsets", (2,), 400), [0, 2, 4], is_trusted_by_stock=True,
    ),
    DataCall(
        "offsets-falling", by_offsets, (4,), [0, 1, 3, 4], [0, 3, 1, 4],
        ("segment_reduce", "offsets", (2,), 1), [0, 3, 3, 4], is_trusted_by_stock=True,
    ),
    DataCall("lengths-sum", by_lengths, (4, 2), [1, 3], [1, 30], ("segment_reduce", "lengths", (), 31), [1, 3]),
    DataCall(
        "lengths-negative", by_unsafe_lengths, (4,), [1, 3], [-1, 4],
        ("segment_reduce", "lengths", (0,), -1), [0, 4], is_trusted_by_stock=True,
    ),
    DataCall(
        "groups", grouped, (16, 8), [8, 16], [8, 24], ("_grouped_mm", "offs", (1,), 24), [8, 16], dtype=torch.int32,
        is_trusted_by_stock=True,
    ),
    *map(_unpool, (1, 2, 3)),
    DataCall(
        "ctc", ctc, (5, 2, 4), [[0, 3], [2, -9]], [[0, 4], [2, -9]],
        ("ctc_loss", "targets", (0, 1), 4), [[0, 1], [2, 0]], is_trusted_by_stock=True,
    ),
    DataCall(
        "ctc-joined", ctc_joined, (5, 2, 4), [0, 3, 2], [0, 3, -1],
        ("ctc_loss", "targets", (2,), -1), [0, 3, 1], is_trusted_by_stock=True,
    ),
    DataCall(
        "multi_margin", margin, (2, 3), [2, 0], [2, 3], ("multi_margin_loss", "target", (1,), 3),
        past=lambda x: margin(x, torch.tensor([2, 0], device=x.device)) * x.new_tensor([1, 0]),
    ),
    DataCall(
        "multilabel", label_lists, (2, 3), [[2, 0, -1], [1, -1, 0]], [[2, 7, 0], [1, -1, 0]],
        ("multilabel_margin_loss", "target", (0, 1), 7), [[2, -1, 0], [1, -1, 0]],
    ),
    _probabilities("input", lambda other, data: (data, other)),
    _probabilities("target", lambda other, data: (other, data)),
    _sampler("multinomial-negative", "input", -2.0, lambda x, weights: torch.multinomial(weights, 20, True)),
    _sampler("bernoulli", "input", 1.5, lambda x, p: torch.bernoulli(p)),
    _sampler("bernoulli-in-place", "p", NAN, lambda x, p: x.clone().bernoulli_(p)),
    _sampler("bernoulli-out", "input", -0.5, lambda x, p: torch.bernoulli(p, out=x.new_empty(0))),
    _sampler("poisson", "input", -2.0, lambda x, rates: torch.poisson(rates)),
    _sampler("normal", "std", -2.0, torch.normal),
    _sampler("normal-one-mean", "std", NAN, lambda x, std: torch.normal(3.0, std)),
    _pool("max_pool2d", max_pool),
    _pool("max_pool3d", max_pool_3d, (1, 1, 1, 1, 2)),
    _pool("adaptive_max_pool2d", adaptive_pool),
    _pool("fractional_max_pool2d", fractional_pool),
    DataCall(
        "fractional-samples", fractional, (1, 1, 7, 7), [0.5, 0.75], [0.5, NAN],
        ("fractional_max_pool2d", "_random_samples", (0, 0, 1), NAN), [0.5, 0.0], is_trusted_by_stock=True,
    ),
    DataCall(
        "lu_solve", solved, (3, 3), [2, 3, 3], [2, 0, 3],
        ("lu_solve", "pivots", (1,), 0), [2, 2, 3], dtype=torch.int32,
    ),
    DataCall(
        "lu_unpack", unpacked, (3, 3), [2, 3, 3], [2, 4, 3], ("lu_unpack", "pivots", (1,), 4), [2, 2, 3],
        dtype=torch.int32, has_gradient=False,
    ),
    _sparse("coo-to_dense", "to_dense", "input._indices()[0]", lambda x, i: coo(x, i).to_dense()),
    _sparse("coo-mm", "addmm", "mat1._indices()[0]", lambda x, i: torch.sparse.mm(coo(x, i), _dense(x).view(2, 3))),
    _sparse("coo-to_csr", "to_sparse", "input._indices()[0]", lambda x, i: coo(x, i).to_sparse_csr().to_dense()),
    _sparse("csr-to_csc", "to_sparse", "input.col_indices()", lambda x, i: csr(x, i).to_sparse_csc().to_dense()),
    _sparse("csr-to_dense", "to_dense", "input.col_indices()", lambda x, i: csr(x, i).to_dense()),
    _sparse("csr-mm", "mm", "input.col_indices()", lambda x, i: csr(x, i) @ _dense(x).view(3, 2)),
    _sparse("csr-mv", "mv", "input.col_indices()", lambda x, i: csr(x, i) @ _dense(x)[:3]),
    DataCall(
        "csr-rows", csr_by_rows, (2,), [0, 1, 2], [0, 70, 2], ("mm", "input.crow_indices()", (1,), 70), [0, 2, 2],
        has_gradient=False, is_trusted_by_stock=True,
    ),
    DataCall(
        "csr-invariants", checked_csr, (2,), [0, 2], [2, 1], ("sparse_compressed_tensor", "col_indices", (1,), 1),
        [0, 2], has_gradient=False,
    ),
    DataCall("_assert_async", asserted, (2,), [True], [False], ("_assert_async", "input", (0,), False), [True]),
]  # fmt: skip
