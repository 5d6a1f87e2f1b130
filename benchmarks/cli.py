"""Verifies safeops' results, then times it beside stock PyTorch and its rivals."""

from __future__ import annotations

import argparse
import importlib.util
import json
import re
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import guarded, launches, limits, machine, publishing, speed, steps, tables, targets, tiny
from benchmarks.contenders import CONTENDERS, RIVAL_MODULES, is_installed
from benchmarks.plan import Plan, Task, UnavailableError, WrongResultError
from benchmarks.timing import Row
from benchmarks.tiny_calls import TINY_CALLS
from benchmarks.workers import Workers, use_device
from benchmarks.workloads import WORKLOADS

# name: (its key in the report, its tasks, what it measures)
SECTIONS = {
    "ops": ("cases", speed.ops, "every op beside its rivals, and in-place writes of 64 rows into a large table"),
    "reused": ("reused", speed.reused_output, "wide rows into reused memory, beside a plain copy"),
    "launches": ("launches", launches.launches, "launches, memsets and waits on a GPU, counted in the simulator"),
    "scaling": ("scaling", limits.scaling, "ten times the usual size"),
    "faults": ("faults", limits.bad_indices, "every index bad, beside the clean time"),
    "memory": ("memory", limits.memory, "peak memory beside stock's"),
    "tiny": ("tiny", tiny.tiny_calls, "host time of every op on tiny inputs, in each mode and under the guard"),
    "steps": ("steps", steps.small_models, "training steps of a GPT, a GCN and a DLRM, in float32"),
    "distilgpt2": ("distilgpt2", steps.distilgpt2, "a step under guard, watch and detect_anomaly; needs transformers"),
    "launch-bound": ("launch_bound", steps.launch_bound, "the same for a step of about 5 ms, made of tiny ops"),
    "generation": ("generation", guarded.generation, "a tiny GPT decoding token by token, under the guard"),
    "loaders": ("loaders", guarded.loaders, "DataLoaders in batches of 32, whose samples the guard notes"),
    "compiled": (
        "compiled",
        guarded.compiled_step,
        "a GPT-2 step compiled by Inductor (aot_eager with --quick), under the guard; needs transformers",
    ),
}


def main(**defaults: list[str]) -> None:
    """`defaults` are for repeatable flags that were not given."""
    parser = _parser()
    arguments = parser.parse_args()
    for flag, values in defaults.items():
        setattr(arguments, flag, getattr(arguments, flag) or values)
    plan = _plan(arguments, parser)
    sections = [name for name in SECTIONS if name in (arguments.section or SECTIONS)]
    report = _loaded(arguments.load, parser) if arguments.load else _empty_report(plan, sections)
    if arguments.publish and (why := publishing.refusal(report)):
        parser.error(f"cannot publish: {why}")
    if not arguments.load:
        with closing(Workers(plan.device)) as workers:
            tasks = [(name, task) for name in sections for task in SECTIONS[name][1](plan, workers)]
            if not tasks:
                parser.error("the filters leave nothing to measure; --list shows the cases")
            if arguments.list:
                return print("\n".join(f"{section}: {task.label}" for section, task in tasks))
            use_device(plan.device)
            try:
                _run(tasks, report, workers, arguments.json)
                report["is_finished"] = True
            except KeyboardInterrupt:
                report["failures"].append("interrupted")
    _conclude(report, arguments.json)
    text = tables.markdown(report)
    print(text, end="")
    if arguments.markdown:
        arguments.markdown.write_text(text, encoding="utf-8")
    if arguments.plot and report["cases"]:
        from benchmarks.plot import save_plot  # matplotlib takes a second to import

        save_plot(report, arguments.plot)
    if arguments.publish:
        publishing.publish(report)
    if report["failures"]:
        sys.exit(1)


def _loaded(path: Path, parser: argparse.ArgumentParser) -> Row:
    try:
        report = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read a report from {path}: {error}")
    if not isinstance(report, dict) or not report.keys() >= _empty_report(Plan()).keys():
        parser.error(f"{path} was not written by --json of this version")
    return report


def _run(tasks: list[tuple[str, Task]], report: Row, workers: Workers, json_path: Path | None) -> None:
    with tqdm(tasks, unit="case", disable=None, leave=False, dynamic_ncols=True) as progress:
        for number, (section, task) in enumerate(progress):
            label = f"{section}: {task.label}"
            progress.set_postfix_str(label)
            try:
                rows = task.run()
            except (UnavailableError, torch.OutOfMemoryError) as error:
                report["skipped"].append(f"{label}: {str(error).splitlines()[0]}")
            except WrongResultError as error:
                report["failures"].append(f"{label}: {error}")
            else:
                report[SECTIONS[section][0]] += rows
                progress.write(label + "".join(map(_speeds, rows)), sys.stderr)
            _conclude(report, json_path)  # after each, in case time runs out
            if section not in dict(tasks[number + 1 :]):
                workers.close()


def _speeds(row: Row) -> str:
    repeated = f" ({row['huge_pages']['speedup']:.2f}x with huge pages)" if "huge_pages" in row else ""
    return f", {row['phase']} {targets.speedup(row):.2f}x{repeated}" if "speedup" in row else ""


def _conclude(report: Row, json_path: Path | None) -> None:
    report["geometric_means"] = targets.geometric_means(report["cases"])
    report["geometric_means_with_huge_pages"] = targets.geometric_means(targets.with_huge_pages(report["cases"]))
    report["targets"] = targets.judge(report)
    if json_path:
        json_path.write_text(json.dumps(report, indent=2) + "\n")


def _empty_report(plan: Plan, sections: Sequence[str] = ()) -> Row:
    return {
        "hardware": machine.hardware(plan.device),
        "device": str(plan.device),
        "torch": str(torch.__version__),
        "versions": machine.versions(),
        "dtype": ", ".join(plan.dtypes),
        "on_fault": plan.on_fault,
        "quick": plan.quick,
        "shapes_seed": plan.shapes_seed,
        "sections": list(sections),
        "is_standard": plan == Plan(fixed_rounds=plan.fixed_rounds),
        "missing_rivals": [name for name in RIVAL_MODULES if not is_installed(name)],
        "is_finished": False,
        **{key: [] for key, _, _ in SECTIONS.values()},
        "skipped": [],
        "failures": [],
    }


def _parser() -> argparse.ArgumentParser:
    epilog = "\n".join(
        [
            "sections:",
            *(f"  {name:<15}{about}" for name, (_, _, about) in SECTIONS.items()),
            "\ncontenders (stock and safeops always run; unless named, the rivals run in the first dtype only):",
            *(f"  {name:<15}{about}" for name, about in CONTENDERS.items()),
            "\nexample: python -m benchmarks -s ops -c stock -k 'sum.*hot' --dtype float32",
        ]
    )
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    filters = parser.add_argument_group("filters; each may be repeated, and by default everything runs")
    ops = sorted({workload.op for workload in (*WORKLOADS.values(), *TINY_CALLS.values())})
    filters.add_argument("-s", "--section", action="append", choices=SECTIONS, metavar="NAME", help="see below")
    filters.add_argument("-c", "--contender", action="append", choices=CONTENDERS, metavar="NAME", help="see below")
    filters.add_argument("--op", action="append", choices=ops, metavar="OP", help="an op, with its in-place form")
    filters.add_argument("-k", "--name", action="append", metavar="REGEX", help='searched for in "op case"')
    filters.add_argument(
        "--dtype",
        action="append",
        choices=["float32", "bfloat16", "float16"],
        metavar="DTYPE",
        help="float32 and bfloat16; or float16",
    )
    filters.add_argument("--phase", action="append", choices=["forward", "backward"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--on-fault", default="raise", choices=["raise", "defer", "warn"])
    parser.add_argument("--rounds", type=int, help="samples of each contender; by default each section chooses")
    parser.add_argument("--quick", action="store_true", help="small sizes: tries the benchmark, measures nothing")
    parser.add_argument("--shapes", type=int, metavar="SEED", help="change each size of the large cases by up to 30%%")
    parser.add_argument("--list", action="store_true", help="name what would run, and stop")
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    parser.add_argument("--markdown", type=Path, help="write the tables to this file")
    parser.add_argument("--plot", type=Path, help="draw the ops section to this .png or .svg file")
    parser.add_argument("--publish", action="store_true", help="rewrite these sections' figures under docs/")
    parser.add_argument(
        "--load", type=Path, metavar="JSON", help="take the figures of an earlier --json; measure nothing"
    )
    return parser


def _plan(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> Plan:
    """Refuses now whatever would otherwise fail after minutes of measuring."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", arguments.device):
        parser.error(f"--device must be cpu, cuda or cuda:N, not {arguments.device!r}")
    device = torch.device(arguments.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        parser.error(f"torch sees no device {device}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for pattern in arguments.name or ():
        try:
            re.compile(pattern)
        except re.error as error:
            parser.error(f"--name {pattern!r} is no regular expression: {error}")
    for path in filter(None, (arguments.json, arguments.markdown, arguments.plot)):
        if not path.parent.is_dir() or path.is_dir():
            parser.error(f"cannot write a file at {path}")
    if arguments.plot and arguments.plot.suffix not in (".png", ".svg"):
        parser.error("--plot must end in .png or .svg")
    if arguments.plot and "ops" not in (arguments.section or SECTIONS):
        parser.error("--plot draws the ops section, which is not selected")
    if (arguments.plot or arguments.publish) and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot and --publish need matplotlib")
    publishes_ops = arguments.publish and not arguments.load and "ops" in (arguments.section or SECTIONS)
    for name, module in RIVAL_MODULES.items():
        if name in (arguments.contender or ()) or (publishes_ops and is_installed(name)):
            try:
                importlib.import_module(module)
            except (ImportError, OSError) as error:  # the second from a build for another torch
                parser.error(f"the contender {name} cannot be imported: {error}")
    return Plan(
        device,
        tuple(dict.fromkeys(arguments.dtype or Plan.dtypes)),
        tuple(dict.fromkeys(arguments.phase or Plan.phases)),
        tuple(arguments.op or ()),
        tuple(arguments.name or ()),
        tuple(arguments.contender or ()),
        arguments.on_fault,
        arguments.quick,
        arguments.rounds,
        arguments.shapes,
    )
