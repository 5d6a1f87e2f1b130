"""Puts one run's figures into the docs, and leaves those of the sections that did not run."""

from __future__ import annotations

import re
import sys
from pathlib import Path

from benchmarks import tables
from benchmarks.timing import Row

DOCS = Path(__file__).resolve().parent.parent / "docs"


def refusal(report: Row) -> str | None:
    """What is known before the run."""
    if not report["is_standard"]:
        return "the docs hold whole sections as they run by default, so no flag but -s and --rounds may change the run"
    if "ops" in report["sections"] and report["missing_rivals"]:
        return f"these rivals are not installed: {', '.join(report['missing_rivals'])}"
    return None


def publish(report: Row) -> None:
    problems = [*report["failures"], *report["skipped"], *([] if report["is_finished"] else ["it did not finish"])]
    if problems:
        sys.exit(f"nothing was published, since the run is incomplete: {problems[0]}")
    pages = {
        path: update(path.read_text(encoding="utf-8"), report)
        for path, update in [(DOCS / "benchmark-results.md", _with_results), (DOCS / "performance.md", _with_summary)]
    }
    if report["cases"]:
        from benchmarks.plot import save_plot  # matplotlib takes a second to import

        save_plot(report, DOCS / "speed.png")
    for path, text in pages.items():
        path.write_text(text, encoding="utf-8")


def _with_results(page: str, report: Row) -> str:
    introduction, *parts = re.split(r"^## (.*)$", page, flags=re.MULTILINE)
    old, new = dict(zip(parts[::2], parts[1::2], strict=True)), tables.results(report)
    texts = dict.fromkeys(new) | old
    texts |= {title: f"{tables.heading(report)}\n\n{_unpadded(text)}" for title, text in new.items() if text}
    return introduction + "\n".join(f"## {title}\n\n{text.strip()}\n" for title, text in texts.items() if text)


def _with_summary(page: str, report: Row) -> str:
    """A section's new rows take the place of its old ones."""
    table = re.search(rf"^{re.escape(_line(tables.SUMMARY_HEADER))}.*\n((?:\|.*\n)*)", page, re.MULTILINE)
    if table is None:
        sys.exit(f"nothing was published, since performance.md has no table that starts {_line(tables.SUMMARY_HEADER)}")
    lines: dict[str, list[str]] = {}
    for line in table[1].splitlines(keepends=True):
        lines.setdefault(line.split("|")[1].strip(), []).append(line)
    for section in report["sections"]:
        lines[section] = [_line(tables.summary_cells(row)) for row in report["targets"] if row["section"] == section]
    return page[: table.start(1)] + "".join(line for each in lines.values() for line in each) + page[table.end(1) :]


def _line(cells: tuple[str, ...] | list[str]) -> str:
    return _unpadded(f"| {' | '.join(cells)} |\n")


def _unpadded(text: str) -> str:
    """So that one wider cell does not change every line of a table."""
    return re.sub(r"-{4,}", "---", re.sub(r" {2,}", " ", text))
