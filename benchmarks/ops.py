"""Checks each op's results, then times it beside stock's: `python benchmarks/ops.py`."""

from __future__ import annotations

import argparse
import json
import platform
import re
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from timing import median_seconds
from torch import Tensor
from workloads import GROUPS, STOCK, Workload

import safeops

Row = dict[str, Any]


def verify(workload: Workload, grad: Tensor | None) -> None:
    """Ours must be about as close to the float64 result as stock is, forward and backward."""

    def results(ops: Any, dtype: torch.dtype) -> list[Tensor]:
        values = workload.values.detach().to(dtype).requires_grad_(grad is not None)
        output = workload.run(ops, values)
        return [output.detach(), *([] if grad is None else torch.autograd.grad(output, values, grad.to(dtype)))]

    dtype = workload.values.dtype
    widest, eps = (torch.float64, torch.finfo(dtype).eps) if dtype.is_floating_point else (dtype, 0)
    for ours, stock, exact in zip(results(safeops, dtype), results(STOCK, dtype), results(STOCK, widest), strict=True):
        allowed = 4 * (stock - exact).abs().max() + eps * exact.abs().max()
        if ours.shape != stock.shape or not (ours - exact).abs().max() <= allowed:
            raise SystemExit(f"{workload.op}, {workload.name}: wrong result")


def time_workload(workload: Workload, rounds: int) -> Iterator[Row]:
    values, contenders = workload.values, {"stock": STOCK, "safeops": safeops}
    output = workload.run(STOCK, values)
    grad = torch.randn_like(output) if output.is_floating_point() and output is not values else None
    verify(workload, grad)
    phases = {"forward": {name: partial(workload.run, ops, values) for name, ops in contenders.items()}}
    if grad is not None:
        leaf = values.detach().requires_grad_()
        phases["backward"] = {
            name: partial(torch.autograd.grad, workload.run(ops, leaf), leaf, grad, retain_graph=True)
            for name, ops in contenders.items()
        }
    for phase, functions in phases.items():
        seconds = median_seconds(functions, values.device, rounds)
        speedup = seconds["stock"] / seconds["safeops"]
        yield {"op": workload.op, "case": workload.name, "phase": phase, "seconds": seconds, "speedup": speedup}


def time_group(cases: Iterator[Workload], ops: list[str] | None, device: torch.device, rounds: int) -> Iterator[Row]:
    print(f"{'op':<16}{'case':<38}{'phase':<10}{'stock ms':>10}{'ours ms':>10}{'speed':>8}")
    while workload := next_on(device, cases):
        for row in time_workload(workload, rounds) if not ops or workload.op in ops else ():
            stock, ours = (1e3 * seconds for seconds in row["seconds"].values())
            label = f"{row['op']:<16}{row['case']:<38}{row['phase']:<10}"
            print(f"{label}{stock:>10.3f}{ours:>10.3f}{row['speedup']:>7.2f}x", flush=True)
            yield row


def time_tiny_calls(device: torch.device, dtype: torch.dtype, rounds: int) -> Iterator[Row]:
    """64 ids x 16 floats, which is all overhead, under the default `finite`."""
    ids = torch.randint(100, (64,), device=device)
    for has_grad in (False, True):
        table = torch.randn(100, 16, dtype=dtype, device=device, requires_grad=has_grad)
        for mode in ("raise", "defer", "warn"):
            functions = {"stock": partial(F.embedding, ids, table), "safeops": partial(safeops.embedding, ids, table)}
            with safeops.options(on_fault=mode):
                torch.testing.assert_close(functions["safeops"](), functions["stock"](), rtol=0, atol=0)
                seconds = median_seconds(functions, ids.device, 10 * rounds)
            yield {"mode": mode, "grad": has_grad, "seconds": seconds, "cost": seconds["safeops"] / seconds["stock"]}


def next_on(device: torch.device, cases: Iterator[Workload]) -> Workload | None:
    with device:  # only while the inputs are made: a default device taxes every call
        return next(cases, None)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--op", action="append", choices=sorted(vars(STOCK)), help="only this op; may be repeated")
    parser.add_argument("--on-fault", default="raise", choices=["raise", "defer", "warn"])
    parser.add_argument(
        "--quick", action="store_true", help="small sizes: tries the benchmark, measures nothing useful"
    )
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device, dtype = torch.device(arguments.device), getattr(torch, arguments.dtype)
    rounds, shrink = (1, 16) if arguments.quick else (21, 1)
    torch.manual_seed(0)
    report: dict[str, Any] = {"hardware": hardware(device), "torch": torch.__version__, "dtype": arguments.dtype}
    print(", ".join(f"{name} {value}" for name, value in report.items()), flush=True)

    report |= {"on_fault": arguments.on_fault, "quick": arguments.quick, "cases": [], "geometric_means": {}}
    for group, workloads in GROUPS.items():
        print(f'\n{group}: all checks on (finite="all", on_fault="{arguments.on_fault}"), median wall time')
        with safeops.options(finite="all", on_fault=arguments.on_fault):
            rows = list(time_group(workloads(dtype, shrink), arguments.op, device, rounds))
        if rows:
            report["cases"] += rows
            report["geometric_means"][group] = statistics.geometric_mean(row["speedup"] for row in rows)
            print(f"geometric mean: {report['geometric_means'][group]:.2f}x stock's speed")

    print(
        f"\nTiny call (embedding, 64 ids x 16)\n{'mode':<8}{'gradients':<11}{'stock us':>10}{'ours us':>10}{'time':>8}"
    )
    tiny = list(time_tiny_calls(device, dtype, rounds))
    for row in tiny:
        stock, ours = (1e6 * seconds for seconds in row["seconds"].values())
        print(f"{row['mode']:<8}{'yes' if row['grad'] else 'no':<11}{stock:>10.1f}{ours:>10.1f}{row['cost']:>7.2f}x")
    if arguments.json:
        report["tiny"] = tiny
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
