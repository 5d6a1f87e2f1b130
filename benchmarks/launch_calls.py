"""The calls whose launches are counted, each with what stock queues for it on CUDA.

Stock is torch 2.13.0, and for `torch_scatter` that package's 2.1.2. A word is a launch, and so is a whole CUB call.
docs/benchmarks.md says where each list comes from.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import safeops

STOCK_VERSIONS = "torch 2.13.0 and torch-scatter 2.1.2"
# A column of this table exceeds 64 KiB. A smaller CPU tensor is filled or copied with no ATen op to count.
ROWS, WIDTH, COUNT = 16_500, 8, 2048
MANY = 4096  # stock sorts an embedding's ids when there are more than 3072


@dataclass(frozen=True)
class LaunchCall:
    op: str  # its path in safeops
    case: str
    arguments: Callable[[SimpleNamespace], tuple[Any, ...]]  # from `tensors()`
    stock_forward: str
    stock_backward: str | None = None  # to every floating input; None if that is not counted
    keywords: dict[str, Any] = field(default_factory=dict)
    size_waits: int = 0  # the output's size depends on the data, so stock's forward waits too

    @property
    def key(self) -> str:
        return f"{self.op} {self.case}".strip()

    def bind(self, inputs: SimpleNamespace) -> tuple[Callable[[], Tensor], list[Tensor]]:
        """The call, and its inputs that require a gradient."""
        function, arguments = operator.attrgetter(self.op)(safeops), self.arguments(inputs)
        keywords = {name: value(inputs) if callable(value) else value for name, value in self.keywords.items()}

        def call() -> Tensor:
            result = function(*arguments, **keywords)
            return result[0] if isinstance(result, tuple) else result

        return call, [x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor) and x.requires_grad]


def tensors(requires_grad: bool) -> SimpleNamespace:
    generator = torch.Generator().manual_seed(0)

    def values(*shape: int) -> Tensor:
        return (0.5 + torch.rand(shape, generator=generator)).requires_grad_(requires_grad)

    many_ids = torch.randint(ROWS, (MANY,), generator=generator)
    ids = many_ids[:COUNT]
    sorted_ids = ids.sort().values
    return SimpleNamespace(
        table=values(ROWS, WIDTH),
        rows=values(COUNT, WIDTH),
        cells=values(COUNT),
        number=values(),
        complex_table=torch.zeros(ROWS, WIDTH, dtype=torch.complex128),
        complex_rows=torch.ones(COUNT, WIDTH, dtype=torch.complex128),
        ids=ids,
        many_ids=many_ids,
        sorted_ids=sorted_ids,
        pointers=torch.searchsorted(sorted_ids, torch.arange(ROWS + 1)),
        grid=ids[:, None].expand(-1, WIDTH),
        labels=ids % WIDTH,
        offsets=torch.arange(0, COUNT, 8),
    )


# embedding_backward_cuda_kernel, and the sort before it
_SORTED_GRADIENT = (
    "arange sort fill unique_by_key krn_partials_per_segment exclusive_sum compute_num_of_partial_segments "
    "krn_partial_segment_offset compute_grad_weight sum_and_scatter"
)


def _lookups() -> Iterator[LaunchCall]:
    yield LaunchCall("embedding", f"{COUNT} ids", lambda t: (t.ids, t.table), "gather", "fill backward_feature")
    yield LaunchCall("embedding", f"{MANY} ids", lambda t: (t.many_ids, t.table), "gather", _SORTED_GRADIENT)
    for mode, backward in [("sum", _SORTED_GRADIENT), ("mean", _SORTED_GRADIENT), ("max", "fill accumulate_max")]:
        keywords = {"mode": mode}
        yield LaunchCall("embedding_bag", mode, lambda t: (t.ids, t.table, t.offsets), "bags", backward, keywords)
    yield LaunchCall(
        "embedding_bag",
        "sum, 2-D ids",
        lambda t: (t.ids.view(-1, 8), t.table),
        "arange bags",
        _SORTED_GRADIENT,
        {"mode": "sum"},
    )
    yield LaunchCall(
        "embedding_bag",
        "sum, per_sample_weights",
        lambda t: (t.ids, t.table, t.offsets),
        "bags",
        f"{_SORTED_GRADIENT} per_sample_weights_backward",
        {"mode": "sum", "per_sample_weights": lambda t: t.cells},
    )
    yield LaunchCall("gather", "", lambda t: (t.table, 0, t.grid), "gather", "fill scatter_add")
    yield LaunchCall("index_select", "", lambda t: (t.table, 0, t.ids), "gather", "fill index_add")
    yield LaunchCall("take_along_dim", "", lambda t: (t.table, t.ids[:, None], 0), "remainder gather", "fill scatter")
    yield LaunchCall("one_hot", "", lambda t: (t.labels, WIDTH), "fill scatter")
    yield LaunchCall("one_hot", "no num_classes", lambda t: (t.labels,), "max fill scatter", size_waits=1)
    yield LaunchCall("nll_loss", "", lambda t: (t.rows, t.labels), "nll_loss", "fill nll_loss")
    backward = "fill nll_loss log_softmax"
    yield LaunchCall("cross_entropy", "", lambda t: (t.rows, t.labels), "log_softmax nll_loss", backward)
    yield LaunchCall(
        "cross_entropy",
        "label_smoothing",
        lambda t: (t.rows, t.labels),
        "log_softmax nll_loss sum neg eq masked_fill sum not sum div mul mul add",
        "mul mul div copy masked_fill neg fill nll_loss add log_softmax",
        {"label_smoothing": 0.1},
    )
    yield LaunchCall("check_finite", "", lambda t: (t.rows,), "abs ne eq mul all")
    yield LaunchCall("check_range", "", lambda t: (t.ids, 0, ROWS), "min le max lt")


def _write(
    op: str,
    case: str,
    arguments: Callable[[SimpleNamespace], tuple[Any, ...]],
    forward: str,
    backward: str,
    **keywords: Any,
) -> Iterator[LaunchCall]:
    copies = "copy copy" if op == "scatter_reduce" else "copy"  # it copies its input, and then its helper does
    yield LaunchCall(op, case, arguments, f"{copies} {forward}", backward, keywords)
    yield LaunchCall(f"{op}_", case, arguments, forward, None, keywords)


def _reductions() -> Iterator[LaunchCall]:
    extreme = "gather eq copy eq copy copy scatter_add div eq mul gather eq mul"
    product = (
        "eq copy masked_fill copy copy scatter_reduce mul div eq fill copy copy scatter_add gather eq and "
        "copy masked_fill copy copy scatter_reduce copy masked_fill mul gather div mul gather where"
    )
    mean = "fill fill copy scatter_add eq masked_fill div gather gather div"
    for reduce, after, backward in [
        ("sum", "", "gather"),
        ("prod", "", product),
        ("mean", " fill fill scatter_add eq masked_fill div", mean),
        ("amax", "", extreme),
        ("amin", "", extreme),
    ]:

        def arguments(t: SimpleNamespace, reduce: str = reduce) -> tuple[Any, ...]:
            return t.table, 0, t.grid, t.rows, reduce

        forward = f"scatter_reduce{after}"
        yield from _write("scatter_reduce", reduce, arguments, forward, backward)
        backward = backward.replace("scatter_reduce", "scatter scatter_reduce") + " copy scatter"
        case = f"{reduce}, include_self=False"
        yield from _write("scatter_reduce", case, arguments, f"scatter {forward}", backward, include_self=False)


def _writes() -> Iterator[LaunchCall]:
    wrap = "max lt assert min ge assert remainder mul"  # of each index, in index_put_with_sort_kernel
    sort = "div arange sort indexing_backward"
    put = "fill copy index_put index"
    for op, case, arguments, forward, backward in [
        ("scatter", "", lambda t: (t.table, 0, t.grid, t.rows), "scatter", "copy scatter gather"),
        ("scatter", "a number", lambda t: (t.table, 0, t.grid, 2.0), "scatter", "copy scatter"),
        ("scatter_add", "", lambda t: (t.table, 0, t.grid, t.rows), "scatter_add", "gather"),
        ("index_add", "", lambda t: (t.table, 0, t.ids, t.rows), "index_add", "gather"),
        ("index_copy", "", lambda t: (t.table, 0, t.ids, t.rows), "index_copy", "copy index_fill gather"),
        ("index_fill", "a number", lambda t: (t.table, 0, t.ids, 2.0), "index_fill", "copy index_fill"),
        (
            "index_fill",
            "a tensor",
            lambda t: (t.table, 0, t.ids, t.number),
            "index_fill",
            "copy index_fill sort unique gather sum",
        ),
        ("index_put", "rows", lambda t: (t.table, (t.ids,), t.rows), "index_put", put),
        ("index_put", "2 indices", lambda t: (t.table, (t.ids, t.labels), t.cells), "index_put", put),
        ("index_put", "rows, accumulate", lambda t: (t.table, (t.ids,), t.rows, True), f"{wrap} {sort}", "index"),
        (
            "index_put",
            "2 indices, accumulate",
            lambda t: (t.table, (t.ids, t.labels), t.cells, True),
            f"{wrap} {wrap} add {sort}",
            "index",
        ),
    ]:
        yield from _write(op, case, arguments, forward, backward)
    yield LaunchCall(
        "scatter_", "add a number", lambda t: (t.table, 0, t.grid, 2.0), "scatter", None, {"reduce": "add"}
    )
    yield LaunchCall(
        "index_put_", "2 indices, transposed", lambda t: (t.table.T, (t.labels, t.ids), t.cells), "index_put"
    )
    yield LaunchCall("index_add_", "complex128", lambda t: (t.complex_table, 0, t.ids, t.complex_rows), "index_add")


_EXTREME = "fill fill scatter eq masked_fill scatter_arg"
_EXTREME_BACKWARD = "fill fill scatter"  # the first is a gradient of zeros for the positions


def _by_group() -> Iterator[LaunchCall]:
    def by_index(t: SimpleNamespace) -> tuple[Any, ...]:
        return t.rows, t.ids, 0

    centre = f"{_EXTREME} gather sub"
    uncentre = f"neg fill scatter_add {_EXTREME_BACKWARD} add"  # the maximum is not detached
    for name, forward, backward in [
        ("sum", "fill scatter_add", "gather"),
        ("mul", "fill scatter", "mul gather div isnan masked_fill"),
        ("mean", "fill scatter_add fill fill scatter_add lt masked_fill div", "div gather"),
        ("max", _EXTREME, _EXTREME_BACKWARD),
        ("min", _EXTREME, _EXTREME_BACKWARD),
        (
            "softmax",
            f"{centre} exp fill scatter_add gather div",
            f"div div neg mul div fill scatter_add gather add mul {uncentre}",
        ),
        (
            "log_softmax",
            f"{centre} exp fill scatter_add add log gather sub",
            f"neg fill scatter_add div gather mul add {uncentre}",
        ),
        (
            "logsumexp",
            "fill fill scatter scatter_arg gather sub isnan masked_fill exp fill scatter_add add log add nan_to_num",
            "abs ne eq mul mul div gather mul copy masked_fill neg fill scatter_add add fill fill scatter add",
        ),
        (
            "std",
            "fill fill scatter_add fill scatter_add clamp div gather sub mul fill scatter_add sub clamp add div sqrt",
            "mul div div gather mul mul add neg fill scatter_add div gather add",
        ),
    ]:
        yield LaunchCall(f"torch_scatter.scatter_{name}", "", by_index, forward, backward, {"dim_size": ROWS})
    yield LaunchCall("torch_scatter.scatter_sum", "no dim_size", by_index, "max fill scatter_add", size_waits=1)
    yield LaunchCall("torch_scatter.scatter_sum", "out=", by_index, "scatter_add", keywords={"out": lambda t: t.table})


def _segments() -> Iterator[LaunchCall]:
    for reduce, forward, backward in [
        ("sum", "segment_csr", "gather_csr"),
        ("mean", "segment_csr", "gather_csr sub copy gather_csr div"),
        ("max", "fill segment_csr", _EXTREME_BACKWARD),
    ]:
        keywords = {"reduce": reduce}
        yield LaunchCall(
            "torch_scatter.segment_csr", reduce, lambda t: (t.rows, t.pointers), forward, backward, keywords
        )
    for reduce, forward, backward in [
        ("sum", "fill fill segment_coo", "gather_coo"),
        ("mean", "fill fill fill segment_coo segment_coo lt masked_fill div", "gather_coo gather_coo div"),
        ("max", "fill fill fill segment_coo eq masked_fill segment_coo_arg", _EXTREME_BACKWARD),
    ]:
        keywords = {"reduce": reduce, "dim_size": ROWS}
        yield LaunchCall(
            "torch_scatter.segment_coo", reduce, lambda t: (t.rows, t.sorted_ids), forward, backward, keywords
        )
    yield LaunchCall(
        "torch_scatter.gather_csr", "", lambda t: (t.table, t.pointers), "gather_csr", "segment_csr", size_waits=1
    )
    yield LaunchCall(
        "torch_scatter.gather_coo", "", lambda t: (t.table, t.sorted_ids), "gather_coo", "fill segment_coo"
    )


LAUNCH_CALLS = {call.key: call for calls in (_lookups, _writes, _reductions, _by_group, _segments) for call in calls()}
