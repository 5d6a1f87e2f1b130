"""The options of the lookups, the ops inside them, and their backward ops. Stock gets only the good ids."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import safeops
from tests.random_calls.calls import LONG
from tests.random_calls.data.call import WIDE_FLOATS, DataCall, aten, constant, is_outside, packed, sizes
from tests.random_calls.draw import given
from tests.random_calls.faults import index_fault


def _draw_ids(draw, wraps=False):
    """A table, a vector of ids, which of them are good, and the fault."""
    draw.restrict(WIDE_FLOATS)
    count, rows, width = sizes(draw, 3, 9)
    ids, valid = draw.indices([count], rows, wraps=wraps), range(-rows * wraps, rows)
    is_good = ~is_outside(ids, rows, valid.start)
    return draw.reals([rows, width]), ids, is_good, index_fault("input", ids.array, valid, 0)


def embedding_options(draw):
    table, ids, is_good, found = _draw_ids(draw)
    options = {"max_norm": draw.choice([None, 1.5]), "norm_type": draw.choice([1.0, 2.0])}
    options |= {"scale_grad_by_freq": draw.chance(0.5), "padding_idx": draw.choice([None, 0, -1])}
    good = constant(is_good.nonzero()[0])

    def function(m, w, i, **o):
        return m.embedding(i, w.clone(), **options, **o)

    def past(w, i):
        return w.new_zeros(len(i), w.shape[1]).index_copy(0, good(w), function(F, w, i[good(w)]))

    return DataCall("embedding", partial(function, F), [table, ids], found, {}, past, True, partial(function, safeops))


def embedding_renorm(draw):
    table, ids, is_good, found = _draw_ids(draw, wraps=True)
    good = constant(is_good.nonzero()[0])

    def function(w, i):
        return torch.embedding_renorm_(w.clone(), i, 1.5, 2)

    return DataCall("embedding_renorm", function, [table, ids], found, past=lambda w, i: function(w, i[good(w)]))


def embedding_backward(draw):
    table, ids, is_good, found = _draw_ids(draw)
    (rows, width), is_sparse, good = table.shape, draw.chance(0.4), constant(is_good.nonzero()[0])
    op = aten.embedding_sparse_backward if is_sparse else aten.embedding_dense_backward
    options = rows, draw.choice([-1, 0]), not is_sparse and draw.chance(0.5)

    def function(grad, i):
        grad = packed(grad) if is_sparse else grad
        return op.default(grad, i, *options).to_dense()

    def past(grad, i):
        return function(grad[good(i)], i[good(i)])

    return DataCall("embedding", function, [draw.reals([len(is_good), width]), ids], found, past=past)


def gather_backward(draw):
    draw.restrict(WIDE_FLOATS)
    shape = sizes(draw, draw.randint(1, 3))
    dim = draw.randrange(len(shape))
    index = draw.indices([*shape[:dim], draw.randint(1, 5), *shape[dim + 1 :]], shape[dim], LONG)
    grad, is_bad = draw.reals(index.shape), is_outside(index, shape[dim])

    def function(x, i, grad):
        return aten._gather_sparse_backward(x, dim, i.contiguous(), grad).to_dense()

    found, safe = index_fault("index", index.array, range(shape[dim]), dim), index.array * ~is_bad
    return DataCall("gather", function, [draw.reals(shape), index, grad], found, {1: safe, 2: grad.array * ~is_bad})


def _draw_starts(draw, ids, is_good):
    """The offsets of some bags, and what they become without the bad ids."""
    starts = np.sort([0, *draw.numpy.integers(0, len(is_good) + 1, draw.randint(0, 4))])
    return given(starts, ids.dtype), np.append(0, is_good.cumsum())[starts]


def bags(draw):
    table, ids, is_good, found = _draw_ids(draw)
    (starts, kept_starts), good = _draw_starts(draw, ids, is_good), constant(is_good.nonzero()[0])
    mode, is_inner = draw.randrange(3), draw.is_guarded and draw.chance(0.7)
    name = draw.choice(["embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"])
    options = {"mode": ("sum", "mean", "max")[mode], "max_norm": draw.choice([None, 1.5])}
    options["sparse"] = mode < 2 and options["max_norm"] is None and draw.chance(0.3)

    def function(m, w, i, starts, **o):
        if is_inner:
            return getattr(aten, name).default(w, i.contiguous(), starts.contiguous(), False, mode)[0]
        return m.embedding_bag(i, w.clone() if options["max_norm"] else w, starts, **options, **o)

    def past(w, i, starts):
        return function(F, w, i[good(w)], starts)

    has_gradient, own = not (is_inner and name.endswith("only")), partial(function, safeops)
    arguments = [table, ids, starts]
    return DataCall("embedding_bag", partial(function, F), arguments, found, {2: kept_starts}, past, has_gradient, own)


def bags_backward(draw):
    table, ids, is_good, found = _draw_ids(draw)
    starts, (rows, width), keeps = _draw_starts(draw, ids, is_good)[0], table.shape, constant(is_good)
    numbers = given(np.searchsorted(starts.array, np.arange(len(is_good)), "right") - 1, ids.dtype)
    is_of_scales, is_sparse = draw.chance(0.4), draw.chance(0.3)

    def function(grad, i, w, starts, numbers, scales):
        i, starts, numbers = i.contiguous(), starts.contiguous(), numbers.contiguous()
        if is_of_scales:
            return aten._embedding_bag_per_sample_weights_backward(grad, w, i, starts, numbers, 0)
        unused = torch.zeros_like(starts)
        options = rows, False, 0, is_sparse, scales.contiguous()
        return aten._embedding_bag_backward(grad, i, starts, numbers, unused, unused, *options).to_dense()

    def past(*tensors):
        return function(*tensors) * (keeps(tensors[0]) if is_of_scales else 1)

    scales = draw.reals(ids.shape)
    arguments = [draw.reals([*starts.shape, width]), ids, table, starts, numbers, scales]
    safe = {1: ids.array * is_good, 5: scales.array * is_good}
    return DataCall("embedding_bag", function, arguments, found, safe, past)


OWN_CALLS = {"embedding_options": embedding_options, "embedding_bag_options": bags}
CALLS = {
    **OWN_CALLS,
    "embedding_renorm": embedding_renorm,
    "embedding_backward": embedding_backward,
    "gather_backward": gather_backward,
    "embedding_bag_backward": bags_backward,
}
