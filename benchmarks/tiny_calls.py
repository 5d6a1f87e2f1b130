"""The tiny calls: 64 ids into 100 rows of 16 values, which is all overhead. Stock's process imports this too."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ROWS, WIDTH, COUNT = 100, 16, 64

# `torch.autograd.grad` without its Python, which a model pays once a step, and which would here hide the op's cost.
_run_backward = torch.autograd.Variable._execution_engine.run_backward


@dataclass(frozen=True)
class TinyCall:
    op: str
    arguments: Callable[[SimpleNamespace], tuple[Any, ...]]  # from `tensors()`
    case: str = ""
    keywords: dict[str, Any] = field(default_factory=dict)
    function: str = ""  # its path in safeops, where that is not `op`
    stock_only: Callable[..., Any] | None = None  # an op that the guard covers and safeops lacks
    has_backward: bool = True
    is_guarded: bool = True  # stock's equivalent is one op that the guard covers
    in_place: bool = False

    @property
    def key(self) -> str:
        return f"{self.op} {self.case}".strip()


def tensors(dtype: torch.dtype, device: torch.device, requires_grad: bool) -> SimpleNamespace:
    """The same in every process."""
    generator = torch.Generator().manual_seed(0)

    def values(*shape: int) -> Tensor:
        """No ties in a column, even in bfloat16: stock and torch-scatter split a tie's gradient differently."""
        ranks = torch.rand(shape, generator=generator).argsort(0)
        return (1 + ranks / 128).to(device, dtype).requires_grad_(requires_grad)

    ids = torch.randperm(ROWS, generator=generator)[:COUNT].to(device)  # distinct, so that writes have one result
    return SimpleNamespace(
        table=values(ROWS, WIDTH),
        rows=values(COUNT, WIDTH),
        cells=values(COUNT),
        ids=ids,
        grid=ids[:, None].expand(-1, WIDTH),
        labels=ids % WIDTH,
        offsets=torch.arange(0, COUNT, 8, device=device),
    )


def bind(call: TinyCall, ops: Any, inputs: SimpleNamespace) -> Callable[[], Any]:
    """With gradients it returns the result and them. Without, no Python of the benchmark's runs in a call."""
    function = call.stock_only or operator.attrgetter(call.function or call.op)(ops)
    arguments, keywords = call.arguments(inputs), call.keywords
    leaves = tuple(value for value in arguments if isinstance(value, Tensor) and value.requires_grad)
    if call.op.startswith("nn."):
        function = function.from_pretrained(arguments[0].detach(), freeze=not leaves, **keywords)
        arguments, keywords, leaves = arguments[1:], {}, (function.weight,) if leaves else ()
    if not leaves:
        return partial(function, *arguments, **keywords)
    forward = partial(partial(_on_a_copy, function) if call.in_place else function, *arguments, **keywords)
    grad = None

    def forward_and_backward() -> tuple[Tensor, ...]:
        nonlocal grad
        output = forward()
        if grad is None:
            grad = torch.linspace(1, 2, output.numel()).view(output.shape).to(output)
        return output, *_run_backward((output,), (grad,), False, False, leaves, False, accumulate_grad=False)

    return forward_and_backward


def _on_a_copy(function: Callable[..., Any], leaf: Tensor, *rest: Any, **keywords: Any) -> Tensor:
    destination = leaf.clone()  # autograd lets nothing write to a leaf
    function(destination, *rest, **keywords)
    return destination


def _reads() -> Iterator[TinyCall]:
    yield TinyCall("embedding", lambda t: (t.ids, t.table))
    yield TinyCall("nn.Embedding", lambda t: (t.table, t.ids))
    for mode in ("sum", "mean", "max"):
        yield TinyCall("embedding_bag", lambda t: (t.ids, t.table, t.offsets), mode, {"mode": mode})
    yield TinyCall("nn.EmbeddingBag", lambda t: (t.table, t.ids, t.offsets))
    yield TinyCall("gather", lambda t: (t.table, 0, t.grid))
    yield TinyCall("gather", lambda t: (t.rows, 1, t.labels[:, None]), "1 of each row")
    yield TinyCall("index_select", lambda t: (t.table, 0, t.ids))
    yield TinyCall("take_along_dim", lambda t: (t.rows, t.labels[:, None], 1))
    yield TinyCall("one_hot", lambda t: (t.labels, WIDTH), has_backward=False)
    yield TinyCall("nll_loss", lambda t: (t.rows, t.labels))
    yield TinyCall("cross_entropy", lambda t: (t.rows, t.labels))
    yield TinyCall("check_finite", lambda t: (t.rows,), has_backward=False, is_guarded=False)
    yield TinyCall("check_range", lambda t: (t.ids, 0, ROWS), has_backward=False, is_guarded=False)


def _writes() -> Iterator[TinyCall]:
    for op, case, arguments in [
        ("scatter", "", lambda t: (t.table, 0, t.grid, t.rows)),
        ("scatter_add", "", lambda t: (t.table, 0, t.grid, t.rows)),
        ("scatter_reduce", "amax", lambda t: (t.table, 0, t.grid, t.rows, "amax")),
        ("scatter_reduce", "mean", lambda t: (t.table, 0, t.grid, t.rows, "mean")),
        ("index_add", "", lambda t: (t.table, 0, t.ids, t.rows)),
        ("index_copy", "", lambda t: (t.table, 0, t.ids, t.rows)),
        ("index_fill", "", lambda t: (t.table, 0, t.ids, 2.0)),
        ("index_put", "rows", lambda t: (t.table, (t.ids,), t.rows)),
        ("index_put", "2 indices, accumulate", lambda t: (t.table, (t.ids, t.labels), t.cells, True)),
    ]:
        yield TinyCall(op, arguments, case)
        yield TinyCall(f"{op}_", arguments, case, in_place=True)


def _by_group() -> Iterator[TinyCall]:
    """The others have no equivalent in stock: `scatter_max`, for one, also returns positions."""
    names = [(f"scatter_{name}", {}) for name in ("sum", "add", "mul", "mean", "softmax")]
    for name, keywords in [*names, ("scatter", {"reduce": "max"}), ("scatter", {"reduce": "min"})]:
        yield TinyCall(
            "torch_scatter",
            lambda t: (t.rows, t.labels, 0),
            " ".join([name, *keywords.values()]),
            {"dim_size": WIDTH, **keywords},
            function=f"torch_scatter.{name}",
            is_guarded=False,
        )


def _under_the_guard_alone() -> Iterator[TinyCall]:
    yield TinyCall("index", lambda t: (t.table, t.ids), "x[i]", stock_only=operator.getitem)
    yield TinyCall("index", lambda t: (t.table, t.ids, t.rows), "x[i] = v", stock_only=operator.setitem, in_place=True)
    yield TinyCall("take", lambda t: (t.table, t.ids), stock_only=torch.take)
    yield TinyCall("put", lambda t: (t.table, t.ids, t.cells), stock_only=torch.put)
    yield TinyCall("index_reduce", lambda t: (t.table, 0, t.ids, t.rows, "amax"), stock_only=torch.index_reduce)
    yield TinyCall("masked_scatter", lambda t: (t.rows, t.grid < 50, t.table), stock_only=torch.masked_scatter)
    yield TinyCall(
        "binary_cross_entropy",
        lambda t: ((t.cells / 2).detach().requires_grad_(t.cells.requires_grad), (t.ids % 2).to(t.cells.dtype)),
        stock_only=F.binary_cross_entropy,
    )
    yield TinyCall(
        "multinomial",
        lambda t: (F.one_hot(t.labels[0], WIDTH).to(t.cells.dtype), 1),  # one possible draw, so results compare
        stock_only=torch.multinomial,
        has_backward=False,
    )


TINY_CALLS = {call.key: call for calls in (_reads, _writes, _by_group, _under_the_guard_alone) for call in calls()}
