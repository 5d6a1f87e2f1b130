"""Every op's speed over stock's, as one picture."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from benchmarks import few_rows
from benchmarks.targets import speedup, with_huge_pages
from benchmarks.timing import Row

_STYLES = {"float32": ("o", "#0072b2"), "bfloat16": ("D", "#d55e00"), "float16": ("s", "#009e73")}


def save_plot(report: Row, path: Path) -> None:
    rows = [row for row in report["cases"] if row["group"] != few_rows.GROUP] or report["cases"]
    lines = {label: line for line, label in enumerate(dict.fromkeys(map(_label, rows)))}
    figure = Figure(figsize=(11, 1.4 + 0.19 * len(lines)), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, phase in zip(panels, ("forward", "backward"), strict=True):
        for dtype, (marker, color) in _STYLES.items():
            if points := [row for row in rows if (row["dtype"], row["phase"]) == (dtype, phase)]:
                heights = [lines[_label(row)] for row in points]
                panel.scatter([*map(speedup, points)], heights, 18, color, marker=marker, label=dtype, zorder=3)
            if repeats := with_huge_pages(points):
                heights, label = [lines[_label(row)] for row in repeats], f"{dtype}, stock with huge pages"
                style = {"marker": marker, "facecolors": "none", "edgecolors": color, "linewidths": 0.7}
                panel.scatter([*map(speedup, repeats)], heights, 18, label=label, zorder=3, **style)
        panel.axvline(1, color="black", linewidth=1)
        panel.set_xscale("log", base=2)
        panel.xaxis.set(major_formatter=FuncFormatter(lambda x, _: f"{x:.2g}x" if x < 1 else f"{x:g}x"))
        panel.xaxis.set(minor_formatter=NullFormatter())
        panel.set(title=phase.capitalize(), xlabel="Speed over stock's, all checks on")
        panel.grid(color="#e4e4e4")
    panels[0].set_yticks(range(len(lines)), list(lines), fontsize=8)
    panels[0].set_ylim(len(lines), -1)
    handles = {
        label: handle for panel in panels for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, loc="outside lower right", ncols=4, fontsize=9)
    quick = " (quick run: the figures mean nothing)" if report["quick"] else ""
    figure.suptitle(f"{report['hardware']}; torch {report['torch']}{quick}", fontsize=10)
    figure.savefig(path, dpi=110)


def _label(row: Row) -> str:
    return f"{row['op']}: {row['case']}"
