"""Each target against what a run measured."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterator

from benchmarks import few_rows, launches
from benchmarks.limits import GROWTH
from benchmarks.timing import Row, device_seconds
from benchmarks.workloads import FUSED

# Linear, with room for a working set that no longer fits the cache.
_MOST_GROWTH = 1.5 * GROWTH
# A call that costs the table's size grows a hundredfold. One that does not may still miss the TLB more often.
_MOST_GROWTH_WITH_THE_TABLE = 10
# A tiny call's host time over stock's: the most for the geometric mean, and for the worst op.
_TINY_COSTS = {"raise": (1.0, 1.5), "defer": (1.2, 1.8)}
# The same for stock's ops under the guard, for the geometric mean only.
_GUARDED_TINY_COSTS = {"idle": 1.05, "raise": 1.1, "defer": 1.3}


def speedup(row: Row) -> float:
    return row.get("kernel_speedup", row["speedup"])


def with_huge_pages(rows: list[Row]) -> list[Row]:
    """The same rows as the process with huge pages timed them."""
    return [row | row["huge_pages"] for row in rows if "huge_pages" in row]


def family_means(rows: list[Row]) -> list[float]:
    """A family is one op, over its shapes, dtypes and phases."""
    families = dict.fromkeys(row["op"] for row in rows)
    return [statistics.geometric_mean(speedup(row) for row in rows if row["op"] == op) for op in families]


def geometric_means(rows: list[Row]) -> dict[str, float]:
    """For each group, with its families weighted equally."""
    groups = dict.fromkeys(row["group"] for row in rows)
    return {
        group: statistics.geometric_mean(family_means([row for row in rows if row["group"] == group]))
        for group in groups
    }


def judge(report: Row) -> list[Row]:
    """A target with no rows in this run is left out."""
    cases, on_gpu = report["cases"], report["device"].startswith("cuda")
    sections = {
        "ops": [
            *_mean_verdicts(cases, on_gpu),
            *_beside_huge_pages(_speed_verdicts, cases, on_gpu),
            *_few_rows_verdicts([row for row in cases if row["group"] == few_rows.GROUP]),
        ],
        "reused": _beside_huge_pages(_reused_verdicts, report["reused"], on_gpu),
        "launches": _launch_verdicts(report["launches"]),
        "tiny": _tiny_verdicts(report["tiny"]),
    }
    verdicts = [(section, verdict) for section, each in sections.items() for verdict in each]
    return [{"section": section} | verdict for section, verdict in (*verdicts, *_other_verdicts(report)) if verdict]


def _mean_verdicts(rows: list[Row], on_gpu: bool) -> Iterator[Row | None]:
    """Huge pages for stock take away much of our gain, so that figure has a goal of its own."""
    for name, groups in [("workloads from models", ["core"]), ("with every other op", ["core", "family"])]:
        chosen = [row for row in rows if row["group"] in groups]
        for suffix, each, goal in [
            ("", chosen, 1.5 if on_gpu else 3),
            (", when stock has huge pages", with_huge_pages(chosen), 2.3),
        ]:
            yield _verdict(f"Mean over families, {name}{suffix}", family_means(each), goal, statistics.geometric_mean)


def _beside_huge_pages(
    verdicts: Callable[[list[Row], bool], Iterator[Row | None]], rows: list[Row], on_gpu: bool
) -> Iterator[Row]:
    repeats = {each["target"]: each["measured"] for each in verdicts(with_huge_pages(rows), on_gpu) if each}
    for verdict in filter(None, verdicts(rows, on_gpu)):
        yield verdict | ({"with_huge_pages": repeats[verdict["target"]]} if verdict["target"] in repeats else {})


def _speed_verdicts(cases: list[Row], on_gpu: bool) -> Iterator[Row | None]:
    def tagged(*tags: str, **labels: str) -> list[Row]:
        rows = (row for row in cases if row["group"] != "in-place" and set(tags) <= set(row["tags"]))
        return [row for row in rows if labels.items() <= row.items()]

    def mean(name: str, rows: list[Row], cpu: float, gpu: float) -> Row | None:
        return _verdict(name, [*map(speedup, rows)], gpu if on_gpu else cpu, statistics.geometric_mean)

    yield _verdict("Worst case, workloads from models", [*map(speedup, tagged(group="core"))], 0.95, min)
    yield _verdict("Worst case, any op", [*map(speedup, cases)], 0.95, min)

    gradients = tagged("embedding", phase="backward")
    yield (verdict := mean("Embedding backward", gradients, 3, 1.5))
    if on_gpu and verdict and not verdict["met"] and all("copy" in row["seconds"] for row in gradients):
        costs = [1 / _speed_over(row, "copy") for row in gradients]
        name = "Time of embedding backward over a fill plus a read"
        yield _verdict(name, costs, 1.15, statistics.geometric_mean, at_most=True)
    if on_gpu:
        hot = tagged("graph sum", "hot node", phase="forward")
        yield mean("Graph sums and means with a hot node, forward", hot, 3, 3)
    else:
        yield mean("Graph sums and means", tagged("graph sum"), 2, 2)
        means = tagged("mean", dtype="bfloat16", phase="backward")
        yield _verdict("bfloat16 mean, backward, worst", [*map(speedup, means)], 1.5, min)
    yield mean("Graph max", tagged("graph max"), 5, 1.5)
    yield mean("Gather with an expanded index", tagged("expanded"), 5, 1.5)
    for phase in ("forward", "backward"):
        yield mean(f"Rows under 256 bytes, {phase}", tagged("narrow rows", phase=phase), 1.2, 2)
        yield mean(f"Bags, {phase}", tagged("bags", phase=phase), 1 if phase == "forward" else 1.2, 2)
    if not on_gpu:
        yield _against_rivals("Bags, forward, over FBGEMM", tagged("bags", phase="forward"), ["fbgemm"], 1)
        for function, phase in itertools.product(FUSED, ("forward", "backward")):
            name = f"{function}, {phase}, over the faster of torch-scatter and PyG"
            yield _against_rivals(name, tagged(function, phase=phase), ["torch-scatter", "pyg"], 3)
    for name, tag in [("nll_loss", "nll_loss"), ("The log-probability gather", "log-probabilities")]:
        # By wall time on a GPU too: their kernels move so little that the host's share decides.
        yield _verdict(f"{name}, worst", [row["speedup"] for row in tagged(tag)], 0.95, min)


def _against_rivals(name: str, rows: list[Row], rivals: list[str], goal: float) -> Row | None:
    """Over the rows that all of them ran."""
    speeds = [_speed_over(row, *rivals) for row in rows if set(rivals) <= set(row["seconds"])]
    return _verdict(name, speeds, goal, statistics.geometric_mean)


def _reused_verdicts(rows: list[Row], on_gpu: bool) -> Iterator[Row | None]:
    yield _against_rivals("Wide rows into reused memory, over a copy", rows, ["copy"], 0.85)


def _few_rows_verdicts(rows: list[Row]) -> Iterator[Row | None]:
    name = f"Time to write {few_rows.COUNT} rows in place, into {few_rows.TABLE_GROWTH} times the table, worst"
    yield _verdict(name, [row["growth"] for row in rows], _MOST_GROWTH_WITH_THE_TABLE, max, at_most=True)
    yield _memory_verdict(f"Peak memory to write {few_rows.COUNT} rows in place, over its allowance, worst", rows)


def _launch_verdicts(rows: list[Row]) -> Iterator[Row | None]:
    for mode, most_waits in launches.ALLOWED_WAITS.items():
        extra = [launches.queued(row[mode]) - len(row["stock"]) for row in rows]
        waits = [row[mode]["waits"] - row["size_waits"] for row in rows]
        for name, counts, most in [
            (f'Launches and memsets beyond stock\'s in "{mode}", worst', extra, launches.EXTRA_LAUNCHES),
            (f'Waits in "{mode}", other than for a size, worst', waits, most_waits),
        ]:
            if verdict := _verdict(name, counts, most, max, at_most=True):
                yield verdict | {"is_count": True}


def _other_verdicts(report: Row) -> Iterator[tuple[str, Row | None]]:
    """Each with its section."""
    speeds = [row["speedups"]["defer"] for row in report["steps"]]
    yield "steps", _verdict('Whole step in "defer", worst', speeds, 1, min)
    for step, variant, most in [
        ("distilgpt2", "guard", 1.02),
        ("distilgpt2", "watch", 1.1),
        ("distilgpt2", "watch(model)", 1.1),
        ("launch-bound", "watch", 1.3),
        ("launch-bound", "watch(model)", 1.3),
    ]:
        costs = [1 / row["speedups"][variant] for row in report[step.replace("-", "_")]]
        yield step, _verdict(f"Time of a {step} step under {variant}", costs, most, max, at_most=True)
    for section in ("generation", "compiled", "loaders"):
        for row in report[section]:
            name = f'Time of {row["workload"]} under the guard in "{row["mode"]}"'
            yield section, _verdict(name, row["cost_of_each_start"], 1.02, statistics.median, at_most=True)
    growths = [row["growth"]["safeops"] for row in report["scaling"]]
    yield "scaling", _verdict(f"Time at {GROWTH} times the size, worst", growths, _MOST_GROWTH, max, at_most=True)
    costs = [row["cost"] for row in report["faults"]]
    yield "faults", _verdict("Time with every index bad, worst", costs, 2, max, at_most=True)
    yield "memory", _memory_verdict("Peak memory over its allowance, worst", report["memory"])


def _memory_verdict(name: str, rows: list[Row]) -> Row | None:
    return _verdict(name, [row["peak_bytes"]["safeops"] / row["allowed_bytes"] for row in rows], 1, max, at_most=True)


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


def _speed_over(row: Row, *rivals: str) -> float:
    """Ours over the fastest of them."""
    seconds = device_seconds(row)
    return min(seconds[name] for name in rivals) / seconds["safeops"]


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
