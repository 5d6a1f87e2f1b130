"""A report as Markdown, which is also what the terminal shows."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from benchmarks import few_rows, launches
from benchmarks.contenders import CONTENDERS
from benchmarks.launch_calls import STOCK_VERSIONS
from benchmarks.limits import GROWTH
from benchmarks.targets import geometric_means, speedup, with_huge_pages
from benchmarks.timing import Row, device_seconds
from benchmarks.tiny import DEPTH, GUARD_MODES, OWN_MODES

_GROUP_TITLES = {
    "core": "Workloads from models",
    "family": "The other ops",
    "by group": "More functions of torch-scatter",
    "in-place": "In-place ops",
    few_rows.GROUP: f"In-place writes of {few_rows.COUNT} rows",
}
_LABELS = ("Op", "Case", "Dtype", "Phase")
SUMMARY_HEADER = ("Section", "Figure", "Measured", "With huge pages", "Cases")
_TARGET_HEADER = (*SUMMARY_HEADER, "Goal", "Verdict", "Cases that reach it")


def markdown(report: Row) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def heading(report: Row) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    quick = " A quick run: the sizes are small, and the figures mean nothing." if report["quick"] else ""
    shapes = "" if report["shapes_seed"] is None else f" Sizes are perturbed with `--shapes {report['shapes_seed']}`."
    return f'{report["hardware"]}; {versions}. `on_fault="{report["on_fault"]}"`.{quick}{shapes}'


def results(report: Row) -> dict[str, str | None]:
    """Every title in order, with its tables if they were measured."""
    cases, reused = (_with_true_shapes(report, key) for key in ("cases", "reused"))
    parts: list[tuple[str, list[Row], Callable[[list[Row]], str]]] = [
        *(
            (title, [row for row in cases if row["group"] == group], _few_rows if group == few_rows.GROUP else _group)
            for group, title in _GROUP_TITLES.items()
        ),
        ("Wide rows into reused memory", reused, _speeds),
        ("CUDA launches, counted in the simulator", report["launches"], _launches),
        (f"At {GROWTH} times the size", report["scaling"], _scaling),
        ("With every index bad", report["faults"], _faults),
        ("Peak memory", report["memory"], _memory),
        ("Tiny calls: 64 ids x 16", report["tiny"], _tiny),
        ("Whole training steps", report["steps"], _steps),
        ("A distilgpt2 training step", report["distilgpt2"], _steps),
        ("A training step that is bound by launches", report["launch_bound"], _steps),
        ("Token-by-token generation under the guard", report["generation"], _guarded),
        ("A compiled GPT-2 training step under the guard", report["compiled"], _guarded),
        ("Data loaders under the guard", report["loaders"], _guarded),
    ]
    return {title: render(rows) if rows else None for title, rows, render in parts}


def summary_cells(row: Row) -> list[str]:
    """What a target measured, without its goal."""
    low, high = (_figure(row, end, ".2f") for end in row["range"])
    return [
        row["section"],
        row["target"],
        _figure(row, row["measured"], ".3f"),
        _figure(row, row["with_huge_pages"], ".3f") if "with_huge_pages" in row else "",
        f"{row['cases']}, from {low} to {high}" if row["cases"] > 1 else "1",
    ]


def _target_cells(row: Row) -> list[str]:
    sign, bound = ("≤", row["at_most"]) if "at_most" in row else ("≥", row["at_least"])
    verdict = "met" if row["met"] else "**missed**"
    return [*summary_cells(row), f"{sign} {_figure(row, bound, 'g')}", verdict, str(row["cases_met"])]


def _figure(row: Row, value: float, digits: str) -> str:
    return str(value) if row.get("is_count") else f"{value:{digits}}x"


def _blocks(report: Row) -> Iterator[str]:
    yield heading(report)
    yield (
        "Times are medians, and ± is half the range between the quartiles. "
        "A speed is stock's time over that contender's, so higher is better."
    )
    yield from (f"## {title}\n\n{text}" for title, text in results(report).items() if text)
    if report["targets"]:
        yield f"## Targets\n\n{_targets(report['targets'])}"
    for title, lines in [("Not measured", report["skipped"]), ("Failed", report["failures"])]:
        if lines:
            yield f"## {title}\n\n" + "\n".join(f"- {line}" for line in lines)


def _with_true_shapes(report: Row, key: str) -> list[Row]:
    """A case is named after its usual sizes."""
    if report["shapes_seed"] is None:
        return report[key]

    def shapes(row: Row) -> str:
        return ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in row["shapes"].items())

    return [row | {"case": f"{row['case']} (here {shapes(row)})"} for row in report[key]]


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


def _group(rows: list[Row]) -> str:
    means = [mean for each in (rows, with_huge_pages(rows)) for mean in geometric_means(each).values()]
    repeated = f", and **{means[1]:.2f}x** when stock has huge pages" if len(means) > 1 else ""
    left_out = "".join(
        f"\n- `{row['op']}` {row['case']}, {row['dtype']}, {row['phase']}: {name}: {why}"
        for row in rows
        for name, why in row["skipped"].items()
    )
    text = f"Geometric mean, with each op weighted equally: **{means[0]:.2f}x**{repeated}.\n\n{_speeds(rows)}"
    return f"{text}\n\nThese rivals were left out:\n{left_out}" if left_out else text


def _speeds(rows: list[Row], more: dict[str, Callable[[Row], str]] | None = None) -> str:
    """`more` has further columns."""
    on_gpu, is_repeated, more = "kernel_seconds" in rows[0], "huge_pages" in rows[0], more or {}
    others = [name for name in list(CONTENDERS)[2:] if any(name in row["seconds"] for row in rows)]

    def wall(row: Row) -> list[str]:
        return [_time(row, "stock", ""), _time(row, "safeops", ""), f"{row['speedup']:.2f}x"]

    def cells(row: Row) -> list[str]:
        seconds = device_seconds(row)
        ours = [_time(row, "stock"), _time(row, "safeops"), f"**{speedup(row):.2f}x**"]
        again = wall(row) if on_gpu else wall(row["huge_pages"]) if is_repeated else []
        rivals = [f"{seconds['stock'] / seconds[name]:.2f}x" if name in seconds else "" for name in others]
        return [*_labels(row), *ours, *again, *rivals, *(cell(row) for cell in more.values())]

    suffixes = [", kernel", ", wall"] if on_gpu else ["", ", huge pages"] if is_repeated else [""]
    header = [name + suffix for suffix in suffixes for name in ("Stock", "Ours", "Speed")]
    return _table([*_LABELS, *header, *others, *more], map(cells, rows))


def _few_rows(rows: list[Row]) -> str:
    more = {
        "Our time grows": lambda row: f"{row['growth']:.1f}x",
        "Stock's memory": lambda row: _mebibytes(row["peak_bytes"]["stock"]),
        "Our memory": lambda row: _mebibytes(row["peak_bytes"]["safeops"]),
    }
    note = f"Growth is from a table with 1/{few_rows.TABLE_GROWTH} of the rows, and memory is the call's peak."
    return f"{note}\n\n{_speeds(rows, more)}"


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"


def _launches(rows: list[Row]) -> str:
    modes = list(launches.ALLOWED_WAITS)

    def counts(row: Row, mode: str) -> str:
        text = f"{len(row[mode]['launches'])} / {row[mode]['memsets']} / {row[mode]['waits']}"
        return text if launches.is_within_limits(row, mode) else f"**{text}**"

    def cells(row: Row) -> list[str]:
        labels = [f"`{row['op']}`", row["case"], row["phase"], str(len(row["stock"]))]
        names = " ".join(name.removesuffix("_kernel") for name in row["raise"]["launches"])
        return [*labels, *(counts(row, mode) for mode in modes), names]

    note = f"Counted in the simulator, and not on a GPU. Stock's are for {STOCK_VERSIONS}, from profiles and source. "
    note += "Ours are launches / memsets / waits, in bold where they miss a target."
    header = ["Op", "Case", "Phase", "Stock", *(f'`"{mode}"`' for mode in modes), 'Our launches in `"raise"`']
    return f"{note}\n\n{_table(header, map(cells, rows))}"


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
        return [*_labels(row), *map(_mebibytes, sizes)]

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
    note = "A figure over several cases is their geometric mean, unless it says worst. "
    note += "In a mean over families a case is one op. "
    note += "For generation, the compiled step and loaders a case is one start of the processes, "
    note += "and the figure is their median."
    return f"{note}\n\n{_table(_TARGET_HEADER, map(_target_cells, rows))}"
