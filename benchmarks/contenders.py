"""Who runs a workload, and how. Rivals are imported only when they are asked for."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import safeops
from benchmarks.plan import Plan
from benchmarks.stock import STOCK
from benchmarks.timing import Scope
from benchmarks.workloads import FUSED, Inputs, Workload

CONTENDERS = {
    "stock": "stock PyTorch",
    "safeops": 'ours with every check on (finite="all")',
    "huge-pages": "stock and safeops again, in a process with THP_MEM_ALLOC_ENABLE=1; on a CPU, in every dtype",
    "deferred": 'ours in "defer"; by default only on a GPU, where it gives our kernel time',
    "finite-off": 'ours with finite="off"; unless named, only on one case of each kind',
    "hand-checked": "stock with min, max and isfinite around it; unless named, on those same cases",
    "compile": "stock under torch.compile; unless named, on those same cases",
    "torch-scatter": "the torch-scatter package, where installed",
    "pyg": "PyTorch Geometric's softmax and scatter, where installed",
    "fbgemm": "FBGEMM's bags with its bounds check, where installed",
    "stock-again": "stock a second time, whose distance from 1x is the noise; only if named",
    "copy": "a plain copy with the same traffic, into memory already touched",
}
RIVAL_MODULES = {"torch-scatter": "torch_scatter", "pyg": "torch_geometric", "fbgemm": "fbgemm_gpu"}
OURS = ("safeops", "deferred", "finite-off")


@dataclass(frozen=True)
class Contender:
    forward: Callable[[Tensor, Tensor], Tensor]  # (values, index)
    scope: Scope = nullcontext
    checks_gradient: bool = False


def is_installed(rival: str) -> bool:
    return importlib.util.find_spec(RIVAL_MODULES[rival]) is not None


def names_for(workload: Workload, dtype: str, plan: Plan) -> list[str]:
    """Those that take turns in this process."""
    tags = workload.tags

    def on_samples(name: str) -> bool:
        return "check" not in tags and (name in plan.contenders or "sample" in tags)

    is_fused = not tags.isdisjoint(FUSED)
    applies = {
        "huge-pages": False,
        "stock-again": "stock-again" in plan.contenders,
        "deferred": plan.on_fault == "raise" and (plan.device.type == "cuda" or "deferred" in plan.contenders),
        "finite-off": on_samples("finite-off"),
        "hand-checked": on_samples("hand-checked"),
        "compile": on_samples("compile")
        and workload.group != "in-place"
        and ("compile" in plan.contenders or not plan.quick),
        "torch-scatter": "graph" in tags
        and workload.op in ("scatter_add", "scatter_reduce", "torch_scatter")
        and is_installed("torch-scatter"),
        "pyg": is_fused and is_installed("pyg"),
        "fbgemm": "bags" in tags and dtype == "float32" and is_installed("fbgemm"),
    }
    by_default = CONTENDERS if dtype == plan.dtypes[0] else ["copy"]
    wanted = {"stock", "safeops", "deferred", *(plan.contenders or by_default)}
    if plan.is_repeat:  # only those that a target is judged against
        wanted &= {"stock", "safeops", "fbgemm", *(("torch-scatter", "pyg") if is_fused else ())}
    return [name for name in CONTENDERS if name in wanted and applies.get(name, True)]


def contender(name: str, inputs: Inputs, plan: Plan) -> Contender:
    if name in OURS:
        on_fault = "defer" if name == "deferred" else plan.on_fault
        options = partial(safeops.options, on_fault=on_fault, finite="off" if name == "finite-off" else "all")
        return Contender(partial(inputs.run, safeops), options)
    if name == "hand-checked":
        return Contender(partial(_hand_checked, inputs), checks_gradient=True)
    if name == "compile":
        return Contender(_compiled(inputs))
    rivals = {"torch-scatter": _torch_scatter, "pyg": _pyg, "fbgemm": partial(_fbgemm, inputs)}
    return Contender(partial(inputs.run, rivals[name]() if name in rivals else STOCK))


def require_finite(values: Tensor) -> None:
    if values.is_floating_point() and not values.isfinite().all():
        raise FloatingPointError("not finite")


def _hand_checked(inputs: Inputs, values: Tensor, index: Tensor) -> Tensor:
    """Looks at the values that move: a lookup's output, or else the source."""
    if index.min() < 0 or index.max() >= inputs.limit:
        raise IndexError("out of range")
    output = inputs.run(STOCK, values, index)
    require_finite((values if inputs.elements_read is None else output).detach())
    return output


def _compiled(inputs: Inputs) -> Callable[[Tensor, Tensor], Tensor]:
    from torch._functorch import config

    config.donated_buffer = False  # or a backward pass could not be repeated
    torch.compiler.reset()  # past its limit of recompilations, a function silently runs eagerly
    run = inputs.run
    return torch.compile(lambda values, index: run(STOCK, values, index), fullgraph=True, dynamic=False)


@functools.cache
def _torch_scatter() -> SimpleNamespace:
    import torch_scatter

    def reduce(zeros: Tensor, dim: int, index: Tensor, src: Tensor, how: str = "sum", **_: Any) -> Tensor:
        return torch_scatter.scatter(src, index, dim, dim_size=zeros.shape[dim], reduce=how.removeprefix("a"))

    return SimpleNamespace(scatter_add=reduce, scatter_reduce=reduce, torch_scatter=torch_scatter)


@functools.cache
def _pyg() -> SimpleNamespace:
    """Its maximum comes without positions, so there it does less than the others."""
    from torch_geometric.utils import scatter, softmax

    functions = SimpleNamespace(
        scatter_softmax=lambda src, index, dim, dim_size: softmax(src, index, num_nodes=dim_size, dim=dim),
        scatter_mean=partial(scatter, reduce="mean"),
        scatter_max=lambda *arguments, dim_size: (scatter(*arguments, dim_size, "max"), None),
    )
    return SimpleNamespace(torch_scatter=functions)


def _fbgemm(inputs: Inputs) -> SimpleNamespace:
    """The dense-gradient module, since the others fuse an optimizer step into backward."""
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import DenseTableBatchedEmbeddingBagsCodegen

    device, (bags, length) = inputs.values.device, inputs.index.shape
    module = DenseTableBatchedEmbeddingBagsCodegen([tuple(inputs.values.shape)], use_cpu=device.type == "cpu")
    del module.weights
    offsets = torch.arange(bags + 1, device=device) * length
    rows, warnings = torch.tensor([inputs.limit], device=device), torch.zeros(1, dtype=torch.int64, device=device)

    def embedding_bag(index: Tensor, table: Tensor, mode: str) -> Tensor:
        torch.ops.fbgemm.bounds_check_indices(rows, index.view(-1), offsets, int(BoundsCheckMode.WARNING), warnings)
        module.weights = table.view(-1)
        return module(index.view(-1), offsets)

    return SimpleNamespace(embedding_bag=embedding_bag)
