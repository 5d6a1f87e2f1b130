"""Each target against what a run measured."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator

from benchmarks.limits import GROWTH
from benchmarks.timing import Row, device_seconds

# Linear, with room for a working set that no longer fits the cache.
_MOST_GROWTH = 1.5 * GROWTH
# A tiny call's host time over stock's: the most for the geometric mean, and for the worst op.
_TINY_COSTS = {"raise": (1.0, 1.5), "defer": (1.2, 1.8)}
# The same for stock's ops under the guard, for the geometric mean only.
_GUARDED_TINY_COSTS = {"idle": 1.05, "raise": 1.1, "defer": 1.3}


def speedup(row: Row) -> float:
    return row.get("kernel_speedup", row["speedup"])


def geometric_means(rows: list[Row]) -> dict[str, float]:
    groups = dict.fromkeys(row["group"] for row in rows)
    return {group: statistics.geometric_mean(speedup(row) for row in rows if row["group"] == group) for group in groups}


def judge(report: Row) -> list[Row]:
    """A target with no rows in this run is left out."""
    return [verdict for verdict in _verdicts(report) if verdict]


def _verdicts(report: Row) -> Iterator[Row | None]:
    on_gpu = report["device"].startswith("cuda")
    rows = [row for row in report["cases"] if row["group"] != "in-place"]

    def speeds(*tags: str, where: Callable[[Row], bool] = lambda row: True) -> list[float]:
        return [speedup(row) for row in rows if set(tags) <= set(row["tags"]) and where(row)]

    def mean(name: str, values: list[float], cpu: float, gpu: float) -> Row | None:
        return _verdict(name, values, gpu if on_gpu else cpu, statistics.geometric_mean)

    core = speeds(where=lambda row: row["group"] == "core")
    yield mean("Geometric mean, workloads from models", core, 2.5, 1.5)
    yield mean("Geometric mean, with every other op", speeds(), 2.5, 1.5)
    yield _verdict("Worst case, workloads from models", core, 0.95, min)
    yield _verdict("Worst case, with every other op", speeds(), 0.95, min)

    gradients = [row for row in rows if "embedding" in row["tags"] and row["phase"] == "backward"]
    verdict = mean("Embedding backward", [speedup(row) for row in gradients], 3, 1.5)
    if on_gpu and verdict and not verdict["met"] and all("copy" in row["seconds"] for row in gradients):
        costs = [1 / _share_of_copy(row) for row in gradients]
        name = f"Embedding backward is {verdict['measured']:.2f}x stock: time over a fill plus a read"
        verdict = _verdict(name, costs, 1.15, statistics.geometric_mean, at_most=True)
    yield verdict
    if on_gpu:
        hot = speeds("graph sum", "hot node", where=lambda row: row["phase"] == "forward")
        yield _verdict("Graph sums and means with a hot node, forward", hot, 3, statistics.geometric_mean)
    else:
        yield _verdict("Graph sums and means", speeds("graph sum"), 2, statistics.geometric_mean)
    yield mean("Graph max", speeds("graph max"), 5, 1.5)
    yield mean("Gather with an expanded index", speeds("expanded"), 5, 1.5)
    for phase in ("forward", "backward"):
        for name, tag in [("Rows under 256 bytes", "narrow rows"), ("Bags", "bags")]:
            yield mean(f"{name}, {phase}", speeds(tag, where=lambda row, phase=phase: row["phase"] == phase), 1.2, 2)
    yield mean("Wide rows into reused memory, over a copy", [*map(_share_of_copy, report["reused"])], 0.8, 0.85)

    for name, tag in [("nll_loss", "nll_loss"), ("The log-probability gather", "log-probabilities")]:
        # By wall time on a GPU too: their kernels move so little that the host's share decides.
        yield _verdict(f"{name}, worst", [row["speedup"] for row in rows if tag in row["tags"]], 0.95, min)
    yield from _tiny_verdicts(report["tiny"])

    yield _verdict('Whole step in "defer", worst', [row["speedups"]["defer"] for row in report["steps"]], 1, min)
    for step, variant, most in [
        ("distilgpt2", "guard", 1.02),
        ("distilgpt2", "watch", 1.1),
        ("distilgpt2", "watch(model)", 1.1),
        ("launch-bound", "watch", 1.3),
        ("launch-bound", "watch(model)", 1.3),
    ]:
        costs = [1 / row["speedups"][variant] for row in report[step.replace("-", "_")]]
        yield _verdict(f"Time of a {step} step under {variant}", costs, most, max, at_most=True)
    for row in (*report["generation"], *report["compiled"], *report["loaders"]):
        name = f'Time of {row["workload"]} under the guard in "{row["mode"]}"'
        yield _verdict(name, row["cost_of_each_start"], 1.02, statistics.median, at_most=True)
    growths = [row["growth"]["safeops"] for row in report["scaling"]]
    yield _verdict(f"Time at {GROWTH} times the size, worst", growths, _MOST_GROWTH, max, at_most=True)
    yield _verdict("Time with every index bad, worst", [row["cost"] for row in report["faults"]], 2, max, at_most=True)
    shares = [row["peak_bytes"]["safeops"] / row["allowed_bytes"] for row in report["memory"]]
    yield _verdict("Peak memory over its allowance, worst", shares, 1, max, at_most=True)


def _tiny_verdicts(rows: list[Row]) -> Iterator[Row | None]:
    def costs(mode: str) -> list[float]:
        return [row["cost"] for row in rows if row["mode"] == mode]

    for mode, (mean, worst) in _TINY_COSTS.items():
        name = f'Time of tiny calls in "{mode}"'
        yield _verdict(name, costs(mode), mean, statistics.geometric_mean, at_most=True)
        yield _verdict(f"{name}, worst", costs(mode), worst, max, at_most=True)
    for mode, mean in _GUARDED_TINY_COSTS.items():
        name = "tiny calls under the idle guard" if mode == "idle" else f'guarded tiny calls in "{mode}"'
        yield _verdict(f"Time of {name}", costs(f"guard {mode}"), mean, statistics.geometric_mean, at_most=True)


def _share_of_copy(row: Row) -> float:
    return device_seconds(row)["copy"] / device_seconds(row)["safeops"]


def _verdict(
    name: str, values: list[float], bound: float, combine: Callable[[list[float]], float], at_most: bool = False
) -> Row | None:
    if not values:
        return None

    def holds(value: float) -> bool:
        return value <= bound if at_most else value >= bound

    return {
        "target": name,
        "at_most" if at_most else "at_least": bound,
        "measured": combine(values),
        "met": holds(combine(values)),
        "range": [min(values), max(values)],
        "cases": len(values),
        "cases_met": sum(map(holds, values)),
    }
