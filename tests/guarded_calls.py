"""Every way to spell an op that the guard covers. Each takes a (5, 3) table and four indices below 5."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

EACH_LOSS = torch.nn.CrossEntropyLoss(reduction="none")


class Spelling(NamedTuple):
    name: str
    op: str
    argument: str
    position: tuple  # of index number 2, in that argument
    call: object
    wraps: bool = False
    has_gradient: bool = True


def wide(i):
    return i[:, None].expand(-1, 3)


def terms(x):
    return x[:4] * 2 + 1


def into(function):
    def call(x, i):
        out = x.new_empty(0)
        assert function(x, i, out) is out
        return out

    return call


def in_place(function):
    def call(x, i):
        table = x.clone()
        assert function(table, i, x) is table
        return table

    return call


def assigned(key, value):
    def call(x, i):
        table = x.clone()
        table[key(i)] = value(x)
        return table

    return call


def module(kind, **options):
    def call(x, i):
        layer = kind(5, 3, device=x.device, **options)
        return torch.func.functional_call(layer, {"weight": x}, (i.view(2, 2),))

    return call


def starts(i):
    return i.new_tensor([0, 1])


def scores(x):
    return x.t()[[0, 1, 2, 0]]


def _spellings():
    def add(op, argument, position, wraps=False, **calls):
        for name, call in calls.items():
            is_plain = not name.startswith(("out", "no_grad"))
            call = into(call) if name.startswith("out") else in_place(call) if name.startswith("in_place") else call
            yield Spelling(f"{op}-{name}", op, argument, position, call, wraps, is_plain)

    yield from add(
        "embedding", "input", (2,),
        function=lambda x, i: F.embedding(i, x),
        aten=lambda x, i: torch.embedding(x, i),
        padded=lambda x, i: F.embedding(i, x, padding_idx=1, scale_grad_by_freq=True),
        sparse=lambda x, i: F.embedding(i, x, sparse=True),
        max_norm=lambda x, i: F.embedding(i, x.clone(), max_norm=0.5),
        out=lambda x, i, out: torch.ops.aten.embedding.out(x, i, out=out),
    )  # fmt: skip
    yield from add("embedding", "input", (1, 0), module=module(torch.nn.Embedding))
    yield from add(
        "embedding_renorm", "input", (2,), True, no_grad=lambda x, i: torch.embedding_renorm_(x.clone(), i, 0.5, 2)
    )
    yield from add(
        "embedding_bag", "input", (2,),
        mean=lambda x, i: F.embedding_bag(i, x, starts(i)),
        max=lambda x, i: F.embedding_bag(i, x, starts(i), mode="max"),
        sparse=lambda x, i: F.embedding_bag(i, x, starts(i), mode="sum", sparse=True),
        scaled=lambda x, i: F.embedding_bag(i, x, starts(i), mode="sum", per_sample_weights=x[:4, 0], padding_idx=1),
        max_norm=lambda x, i: F.embedding_bag(i, x.clone(), starts(i), max_norm=0.5),
        aten=lambda x, i: torch.embedding_bag(x, i, starts(i))[0],
    )  # fmt: skip
    yield from add(
        "embedding_bag", "input", (1, 0),
        module=module(torch.nn.EmbeddingBag),
        module_with_max_norm=lambda x, i: module(torch.nn.EmbeddingBag, max_norm=0.5)(x.clone(), i),
    )  # fmt: skip
    yield from add("one_hot", "input", (2,), no_grad=lambda x, i: F.one_hot(i, 5))
    yield from add(
        "cross_entropy", "target", (2,),
        function=lambda x, i: F.cross_entropy(scores(x), i),
        smoothed=lambda x, i: F.cross_entropy(scores(x), i, x[:, 0].detach().abs(), label_smoothing=0.1),
        module=lambda x, i: EACH_LOSS(scores(x), i),
    )  # fmt: skip
    yield from add(
        "cross_entropy", "target", (0, 1, 0),
        image=lambda x, i: F.cross_entropy(scores(x).t().reshape(1, 5, 2, 2), i.view(1, 2, 2)),
    )  # fmt: skip
    yield from add(
        "nll_loss", "target", (2,),
        function=lambda x, i: F.nll_loss(scores(x), i),
        inner=lambda x, i: torch.ops.aten.nll_loss(scores(x), i),
    )  # fmt: skip
    yield from add(
        "nll_loss", "target", (0, 2), sequence=lambda x, i: F.nll_loss(scores(x).t()[None], i[None], reduction="sum")
    )
    yield from add(
        "gather", "index", (2, 0),
        function=lambda x, i: torch.gather(x, 0, wide(i)),
        method=lambda x, i: x.gather(-2, wide(i).contiguous()),
        sparse=lambda x, i: x.gather(0, wide(i), sparse_grad=True),
        out=lambda x, i, out: torch.gather(x, 0, wide(i), out=out),
    )  # fmt: skip
    yield from add(
        "index_select", "index", (2,),
        function=lambda x, i: torch.index_select(x, 0, i),
        method=lambda x, i: x.t().index_select(-1, i.int()),
        out=lambda x, i, out: torch.index_select(x, 0, i, out=out),
    )  # fmt: skip
    yield from add(
        "take_along_dim", "indices", (2, 0), True,
        function=lambda x, i: torch.take_along_dim(x, i[:, None], 0),
        out=lambda x, i, out: torch.take_along_dim(x, i[:, None], 0, out=out),
    )  # fmt: skip
    yield from add(
        "scatter", "index", (2, 0),
        function=lambda x, i: torch.scatter(x, 0, wide(i), terms(x)),
        value=lambda x, i: x.scatter(0, wide(i), -torch.inf),
        no_grad_reduce=lambda x, i: x.scatter(0, wide(i), 2.0, reduce="multiply"),
        in_place=lambda table, i, x: table.scatter_(0, wide(i), terms(x)),
        in_place_value=lambda table, i, x: table.scatter_(0, wide(i), 1),
        out=lambda x, i, out: torch.scatter(x, 0, wide(i), terms(x), out=out),
    )  # fmt: skip
    yield from add(
        "scatter_add", "index", (2, 0),
        function=lambda x, i: torch.scatter_add(x, 0, wide(i), terms(x)),
        in_place=lambda table, i, x: table.scatter_add_(0, wide(i), terms(x)),
        out=lambda x, i, out: torch.scatter_add(x, 0, wide(i), terms(x), out=out),
    )  # fmt: skip
    yield from add(
        "scatter_reduce", "index", (2, 0),
        function=lambda x, i: torch.scatter_reduce(x, 0, wide(i), terms(x), "mean"),
        in_place=lambda table, i, x: table.scatter_reduce_(0, wide(i), terms(x), "amax", include_self=False),
        out=lambda x, i, out: torch.scatter_reduce(x, 0, wide(i), terms(x), "prod", out=out),
    )  # fmt: skip
    yield from add(
        "index_add", "index", (2,),
        function=lambda x, i: torch.index_add(x, 0, i, terms(x), alpha=2),
        in_place=lambda table, i, x: table.index_add_(0, i, terms(x)),
        out=lambda x, i, out: torch.index_add(x, 0, i, terms(x), out=out),
    )  # fmt: skip
    yield from add(
        "index_copy", "index", (2,),
        function=lambda x, i: torch.index_copy(x, 0, i, terms(x)),
        in_place=lambda table, i, x: table.index_copy_(0, i, terms(x)),
        out=lambda x, i, out: torch.index_copy(x, 0, i, terms(x), out=out),
    )  # fmt: skip
    yield from add(
        "index_fill", "index", (2,), True,
        function=lambda x, i: torch.index_fill(x, 0, i, 7),
        tensor=lambda x, i: x.index_fill(0, i, x[0, 0]),
        in_place=lambda table, i, x: table.index_fill_(0, i, 7),
    )  # fmt: skip
    yield from add(
        "index_reduce", "index", (2,),
        function=lambda x, i: torch.index_reduce(x, 0, i, terms(x), "prod"),
        columns=lambda x, i: x.t().index_reduce(1, i, terms(x).t(), "amin"),
        in_place=lambda table, i, x: table.index_reduce_(0, i, terms(x), "mean", include_self=False),
        out=lambda x, i, out: torch.index_reduce(x, 0, i, terms(x), "amax", out=out),
    )  # fmt: skip
    yield from add(
        "take", "index", (1, 0), True,
        function=lambda x, i: torch.take(x[:, :1], i.view(2, 2)),
        out=lambda x, i, out: torch.take(x[:, 1], i.view(2, 2), out=out),
    )  # fmt: skip
    yield from add(
        "put", "index", (2,), True,
        function=lambda x, i: x[:, :1].put(i, x[:2, :2], accumulate=True),
        no_grad=lambda x, i: x[:, :1].clone().put_(i, x[:4, 2]),
    )  # fmt: skip
    yield from add(
        "index", "indices[0]", (2,), True,
        rows=lambda x, i: x[i],
        list=lambda x, i: x[i.tolist()],
        pairs=lambda x, i: x[i, i.new_tensor([0, -1, 1, 2])],
        beside_a_mask=lambda x, i: x[i, torch.tensor([False, True, False], device=x.device)],
        on_the_cpu=lambda x, i: x[i.cpu()],
    )  # fmt: skip
    yield from add("index", "indices[1]", (2,), True, columns=lambda x, i: x.t()[:, i])
    yield from add(
        "index", "indices[3]", (2,), True,
        apart=lambda x, i: torch.stack([x.t(), -x.t()])[None].repeat(2, 1, 1, 1)[:, i.new_tensor([[1], [0]]), :, i],
    )  # fmt: skip
    yield from add(
        "index_put", "indices[0]", (2,), True,
        rows=assigned(lambda i: i, terms),
        scalar=assigned(lambda i: i, lambda x: -torch.inf),
        pairs=assigned(lambda i: (i, i.new_tensor([0, -1, 1, 2])), lambda x: x[:4, 0]),
        function=lambda x, i: torch.index_put(x, (i,), terms(x), accumulate=True),
        in_place=lambda table, i, x: table.index_put_((i,), x[0]),
    )  # fmt: skip
    yield from add(
        "index_put", "indices[1]", (2,), True,
        columns=lambda x, i: assigned(lambda i: (slice(None), i), lambda x: x[:, :4])(x.t(), i),
    )  # fmt: skip


SPELLINGS = list(_spellings())
