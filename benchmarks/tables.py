"""A report as Markdown, which is also what the terminal shows."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.contenders import CONTENDERS
from benchmarks.limits import GROWTH
from benchmarks.targets import geometric_means, speedup
from benchmarks.timing import Row, device_seconds
from benchmarks.tiny import DEPTH, GUARD_MODES, OWN_MODES

_GROUP_TITLES = {"core": "Workloads from models", "family": "The other ops", "in-place": "In-place ops"}
_LABELS = ("Op", "Case", "Dtype", "Phase")


def markdown(report: Row) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def heading(report: Row) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    quick = " A quick run: the sizes are small, and the figures mean nothing." if report["quick"] else ""
    return f'{report["hardware"]}; {versions}. `on_fault="{report["on_fault"]}"`.{quick}'


def _blocks(report: Row) -> Iterator[str]:
    yield heading(report)
    yield (
        "Times are medians, and ± is half the range between the quartiles. "
        "A speed is stock's time over that contender's, so higher is better."
    )
    for group, mean in report["geometric_means"].items():
        yield f"## {_GROUP_TITLES[group]}\n\nGeometric mean: **{mean:.2f}x**."
        yield _speeds([row for row in report["cases"] if row["group"] == group])
    for key, title, render in [
        ("small_pages", "Without huge pages", _small_pages),
        ("reused", "Wide rows into reused memory", _speeds),
        ("scaling", f"At {GROWTH} times the size", _scaling),
        ("faults", "With every index bad", _faults),
        ("memory", "Peak memory", _memory),
        ("tiny", "Tiny calls: 64 ids x 16", _tiny),
        ("steps", "Whole training steps", _steps),
        ("distilgpt2", "A distilgpt2 training step", _steps),
        ("launch_bound", "A training step that is bound by launches", _steps),
        ("generation", "Token-by-token generation under the guard", _guarded),
        ("compiled", "A compiled GPT-2 training step under the guard", _guarded),
        ("loaders", "Data loaders under the guard", _guarded),
        ("targets", "Targets", _targets),
    ]:
        if report[key]:
            yield f"## {title}\n\n{render(report[key])}"
    left_out = [
        f"{row['op']} {row['case']}, {row['dtype']}, {row['phase']}: {name}: {why}"
        for row in report["cases"]
        for name, why in row["skipped"].items()
    ]
    for title, lines in [("Not measured", report["skipped"] + left_out), ("Failed", report["failures"])]:
        if lines:
            yield f"## {title}\n\n" + "\n".join(f"- {line}" for line in lines)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _time(row: Row, name: str, prefix: str | None = None) -> str:
    if prefix is None:
        prefix = "kernel_" if "kernel_seconds" in row else ""
    seconds, (low, high) = row[f"{prefix}seconds"][name], row[f"{prefix}quartiles"][name]
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:.3g} {unit} ±{(high - low) / 2 / seconds:.0%}"


def _labels(row: Row) -> list[str]:
    return [f"`{row['op']}`", row["case"], row["dtype"], row["phase"]]


def _speeds(rows: list[Row]) -> str:
    on_gpu = "kernel_seconds" in rows[0]
    others = [name for name in list(CONTENDERS)[2:] if any(name in row["seconds"] for row in rows)]

    def cells(row: Row) -> list[str]:
        seconds = device_seconds(row)
        ours = [_time(row, "stock"), _time(row, "safeops"), f"**{speedup(row):.2f}x**"]
        wall = [_time(row, "stock", ""), _time(row, "safeops", ""), f"{row['speedup']:.2f}x"] if on_gpu else []
        rivals = [f"{seconds['stock'] / seconds[name]:.2f}x" if name in seconds else "" for name in others]
        return [*_labels(row), *ours, *wall, *rivals]

    times = ["Stock", "Ours", "Speed"]
    header = [f"{name}, {clock}" for clock in ("kernel", "wall") for name in times] if on_gpu else times
    return _table([*_LABELS, *header, *others], map(cells, rows))


def _small_pages(rows: list[Row]) -> str:
    means = "; ".join(f"{_GROUP_TITLES[group].lower()} **{x:.2f}x**" for group, x in geometric_means(rows).items())
    return f"With `SAFEOPS_HUGE_PAGES=0`. Geometric means: {means}.\n\n{_speeds(rows)}"


def _scaling(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        growths = [f"{row['growth'][name]:.1f}x" for name in ("safeops", "stock")]
        return [*_labels(row), _time(row, "safeops"), _time(row, "safeops, large"), *growths]

    return _table([*_LABELS, "Usual", "Large", "Our time grows", "Stock's grows"], map(cells, rows))


def _faults(rows: list[Row]) -> str:
    cells = ([*_labels(row), _time(row, "clean"), _time(row, "all bad"), f"{row['cost']:.2f}x"] for row in rows)
    return _table([*_LABELS, "Clean", "All bad", "Time"], cells)


def _memory(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        sizes = (row["peak_bytes"]["stock"], row["peak_bytes"]["safeops"], row["allowed_bytes"])
        return [*_labels(row), *(f"{size / 2**20:.1f} MiB" for size in sizes)]

    return _table([*_LABELS, "Stock", "Ours", "Allowed"], map(cells, rows))


def _tiny(rows: list[Row]) -> str:
    modes = [mode for mode in (*OWN_MODES, *GUARD_MODES) if any(row["mode"] == mode for row in rows)]
    calls: dict[tuple[str, ...], dict[str, Row]] = {}
    for row in rows:
        calls.setdefault((f"`{row['op']}`", row["case"], "yes" if row["grad"] else "no"), {})[row["mode"]] = row

    def cells(labels: tuple[str, ...], by_mode: dict[str, Row]) -> list[str]:
        stock = next(iter(by_mode.values()))["least_seconds"]["stock"]
        costs = [f"{by_mode[mode]['cost']:.2f}x" if mode in by_mode else "" for mode in modes]
        return [*labels, f"{stock * 1e6:.3g} µs", *costs]

    def overall(mode: str) -> list[str]:
        own = [row for row in rows if row["mode"] == mode]
        groups = [[row["cost"] for row in own if row["grad"] in grads] for grads in ([False, True], [False], [True])]
        worst = max(own, key=lambda row: row["cost"])
        name = f"`{worst['op']}` {worst['case']}".strip() + (", with backward" if worst["grad"] else "")
        means = [f"{statistics.geometric_mean(costs):.2f}x" if costs else "" for costs in groups]
        return [mode, *means, f"{worst['cost']:.2f}x", name]

    return "\n\n".join(
        [
            f"Host time over stock's, {DEPTH} frames deep, so lower is better. Each time is the least of its samples.",
            _table(["Op", "Case", "Backward", "Stock", *modes], (cells(*call) for call in calls.items())),
            _table(["Mode", "Geometric mean", "Forward", "With backward", "Worst", "Worst call"], map(overall, modes)),
        ]
    )


def _steps(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        others = [f"{_time(row, name)} ({speed:.3f}x)" for name, speed in row["speedups"].items()]
        return [row["model"], _time(row, "stock"), *others]

    return _table(["Model", "Stock", *rows[0]["speedups"]], map(cells, rows))


def _guarded(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        costs = row["cost_of_each_start"]
        spread = f"{len(costs)}, from {min(costs):.3f}x to {max(costs):.3f}x"
        return [
            row["workload"],
            row["mode"],
            _time(row, "stock"),
            _time(row, "guard"),
            f"**{row['cost']:.3f}x**",
            spread,
        ]

    note = "Time over stock's in the same round, so lower is better: the median of each start of both processes, "
    note += "and then the median of those."
    if "backend" in rows[0]:
        note += f" The backend is `{rows[0]['backend']}`."
    return f"{note}\n\n{_table(['Workload', 'Mode', 'Stock', 'Guard', 'Time', 'Starts'], map(cells, rows))}"


def _targets(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        goal = f"≤ {row['at_most']:g}x" if "at_most" in row else f"≥ {row['at_least']:g}x"
        cases = f"{row['cases_met']} of {row['cases']}, from {row['range'][0]:.2f}x to {row['range'][1]:.2f}x"
        return [row["target"], goal, f"{row['measured']:.3f}x", "met" if row["met"] else "**missed**", cases]

    header = ["Target", "Goal", "Measured", "Verdict", "Cases that reach the goal"]
    note = "A figure over several cases is their geometric mean, unless it says worst. "
    note += "In-place ops count in tiny calls only. "
    note += "For generation, the compiled step and loaders a case is one start of the processes, "
    note += "and the figure is their median."
    return f"{note}\n\n{_table(header, map(cells, rows))}"
