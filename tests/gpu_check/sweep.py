"""Times other values of the CUDA kernels' thresholds."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable

from tests.gpu_check import ROOT, Result

# For each threshold of csrc/cuda/tuning.h: other values, and the benchmark's cases that they bear on.
SWEEPS = {
    "blocks_per_multiprocessor": ((6, 48), "50257x768.*Zipf|1Mx16, 131072 uniform|gather 2048"),
    "narrow_iterator_units": ((0,), "gather 2048|400000x25"),
    "unaligned_gather_alignment": ((0, 2), "400000x25"),
    "hot_search_rows": ((2**40,), "scatter_add sum, .* x (1|8|64), (unsorted|hot node)$"),
    "hot_samples": ((2, 33), "scatter_add sum, .* x (8|64), (unsorted|hot node)$"),
    "hot_blocks_per_multiprocessor": ((2, 24), "scatter_add sum, .* x (8|64), (unsorted|hot node)$"),
    "last_writer_keys_per_row": ((0,), "permutation, deterministic"),
    "ranked_rows": ((0, 4096), "50257x768.*Zipf|151x64"),
    "long_run": ((8, 128), "50257x768.*Zipf|151x64"),
    "sorted_threads": ((32768, 524288), "50257x768.*Zipf|1Mx16, 131072 Zipf|151x64"),
    "shortest_chunk": ((4, 32), "50257x768.*Zipf|1Mx16, 131072 Zipf"),
    "later_chunk": ((16, 128), "50257x768.*Zipf|1Mx16, 131072 Zipf|151x64"),
    "bag_threads": ((0, 524288), "4096 bags"),
}


def sweep(names: list[str], earlier: list[Result], benchmark: Callable[..., Result]) -> Result:
    """Changes one threshold at a time. Each figure is a geometric mean of speeds over the default's."""

    def time_cases(patterns: list[str], tuning: str) -> tuple[Result, list[Result]]:
        flags = ["--section=ops", "--contender=stock", "--on-fault=defer", *(f"--name={text}" for text in patterns)]
        outcome = benchmark(*flags, SAFEOPS_CUDA_TUNING=tuning)
        return outcome, outcome["report"]["cases"] if outcome["report"] else []

    defaults, results = read_thresholds(), list(earlier)
    done = {(result["name"], result["value"]) for result in earlier}
    changes = [(name, value) for name in names for value in SWEEPS[name][0] if (name, value) not in done]
    outcome, usual = time_cases([SWEEPS[name][1] for name, _ in changes], "") if changes else ({"status": "passed"}, [])
    for name, value in changes:
        if outcome["status"] != "passed":
            break
        outcome, rows = time_cases([SWEEPS[name][1]], f"{name}={value}")
        if outcome["status"] == "passed":
            before = matching(usual, SWEEPS[name][1])
            gains = {describe(row): seconds(old) / seconds(row) for old, row in zip(before, rows, strict=True)}
            mean = statistics.geometric_mean(gains.values())
            results.append({"name": name, "default": defaults[name][0], "value": value, "mean": mean, "cases": gains})
    lines = [*map(_summary, results), *([] if outcome["status"] == "passed" else [outcome["output"][-1500:]])]
    return {"status": outcome["status"], "output": "\n".join(lines), "results": results}


def _summary(result: Result) -> str:
    spread = f"{min(result['cases'].values()):.2f}x to {max(result['cases'].values()):.2f}x"
    return f"{result['name']} {result['default']} -> {result['value']}: {result['mean']:.2f}x ({spread})"


def read_thresholds() -> dict[str, tuple[int, ...]]:
    """The default, the lowest and the highest value of each."""
    found = re.findall(r"X\((\w+), (\d+), (\d+), (\d+)\)", (ROOT / "csrc" / "cuda" / "tuning.h").read_text())
    return {name: tuple(map(int, values)) for name, *values in found}


def matching(rows: list[Result], pattern: str) -> list[Result]:
    return [row for row in rows if re.search(pattern, f"{row['op']} {row['case']}", re.IGNORECASE)]


def describe(row: Result) -> str:
    return f"{row['op']} {row['case']}, {row['dtype']}, {row['phase']}"


def seconds(row: Result) -> float:
    return row.get("kernel_seconds", row["seconds"])["safeops"]
