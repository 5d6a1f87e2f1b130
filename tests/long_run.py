"""Shows that memory stays flat in each mode: over 100,000 faults in a row, a million clean calls, and a million calls
from 100,000 call sites.

Run it as `python -m tests.long_run`. The garbage collector is off, as it is in many training loops.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import resource
import sys
import warnings
from pathlib import Path

import torch

import safeops
from tests.simulator.device import simulator

MODES = {
    "raise": safeops.options,
    "defer": lambda: safeops.options(on_fault="defer"),
    "warn": lambda: safeops.options(on_fault="warn"),
    "collect": safeops.collect,
    "guard": safeops.guard,
    "watch": safeops.watch,
}
MOST_GROWTH = 1 << 20  # bytes: a leak of one pointer for each clean call would be seven times this

CALLS_PER_SITE = 10  # of which the last is bad
SITES_TO_FILL_TABLES = 40_000  # the largest holds 16,384, and is emptied when it is full


def calls(mode, device, is_bad):
    """Between them they reach every raw op, and pass most kinds of optional tensor."""
    ids, offsets = torch.tensor([0, 7 if is_bad else 1], device=device), torch.tensor([0], device=device)
    table, rows, scales = (torch.zeros(shape, device=device) for shape in [(3, 2), (2, 2), (2,)])
    values = scales / (0 if is_bad else 1)
    if mode == "guard":
        return [lambda: table[ids], lambda: table.index_add_(0, ids, rows)]
    if mode == "watch":
        module, divisor = torch.nn.ReLU().eval(), 0 if is_bad else 1
        return [lambda: (module(scales / divisor), safeops.check())]
    return [
        lambda: safeops.embedding(ids, table),
        lambda: safeops.index_add_(table, 0, ids, rows, alpha=2),
        lambda: safeops.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=scales),
        lambda: safeops.check_range(ids, 0, 3),
        lambda: safeops.check_finite(values),
    ]


def growth(mode, device, is_bad, count, measure, pass_time=lambda: None):
    """What `measure()` gains over `count` calls, once a tenth as many have filled the caches."""

    def call(times):
        for number, function in enumerate(itertools.islice(functions, times)):
            with contextlib.suppress(safeops.SafeOpsError):
                function()
            if number % 10 == 9:
                pass_time()

    functions, measures = itertools.cycle(calls(mode, device, is_bad)), []
    faults_before, warm_up = sum(safeops.fault_counts().values()), max(count // 10, 20)
    gc.disable()
    try:
        with contextlib.suppress(safeops.SafeOpsError), warnings.catch_warnings():
            warnings.simplefilter("ignore", safeops.SafeOpsWarning)
            with MODES[mode]():
                for times in (warm_up, count):
                    call(times)
                    measures.append(measure())
    finally:
        gc.enable()
    assert sum(safeops.fault_counts().values()) - faults_before == is_bad * (warm_up + count)
    return measures[1] - measures[0]


def generated_lookup(number, mode):
    """A function in a file of its own, as a code generator makes them."""
    names = {"safeops": safeops}
    bodies = {"guard": "table[ids]", "watch": "(table.log(), safeops.embedding(ids, table))"}
    body = bodies.get(mode, "safeops.embedding(ids, table)")
    return eval(compile(f"lambda ids, table: {body}", f"generated_{number}.py", "eval"), names)


def growth_over_sites(mode, device, sites, measure, pass_time=lambda: None):
    """What `measure()` gains over that many new call sites, once others have filled the tables."""
    good, bad = torch.tensor([1], device=device), torch.tensor([7], device=device)
    table, numbers, measures = torch.zeros(3, 2, device=device), itertools.count(), []
    safeops.fault_counts(reset=True)
    gc.disable()
    try:
        with contextlib.suppress(safeops.SafeOpsError), warnings.catch_warnings():
            warnings.simplefilter("ignore", safeops.SafeOpsWarning)
            with MODES[mode]():
                for count in (SITES_TO_FILL_TABLES, sites):
                    for number in itertools.islice(numbers, count):
                        look_up = generated_lookup(number, mode)
                        with contextlib.suppress(safeops.SafeOpsError):
                            for ids in [good] * (CALLS_PER_SITE - 1) + [bad]:
                                look_up(ids, table)
                        pass_time()
                    measures.append(measure())
    finally:
        gc.enable()
    assert sum(safeops.fault_counts().values()) == SITES_TO_FILL_TABLES + sites
    return measures[1] - measures[0]


def bytes_in_use():
    """Anonymous, and in torch's hands on the GPU. The system may drop a library's pages, which would hide a leak."""
    _, resident, of_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - of_files) * resource.getpagesize() + torch.cuda.memory_allocated()


def main():
    parser = argparse.ArgumentParser("python -m tests.long_run", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "simulated", "cuda"], default="cpu")
    parser.add_argument("--mode", action="append", choices=MODES, help="by default, each")
    parser.add_argument("--faults", type=int, default=100_000)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--sites", type=int, default=100_000, help="a run with a count of 0 is left out")
    arguments = parser.parse_args()
    device, pass_time, is_flat = arguments.device, lambda: None, True
    with contextlib.ExitStack() as stack:
        if device == "simulated":
            device, pass_time = "cpu", stack.enter_context(simulator().installed()).progress
        for mode in arguments.mode or MODES:
            for what, count, run in [
                ("faults", arguments.faults, functools.partial(growth, mode, device, True)),
                ("clean calls", arguments.calls, functools.partial(growth, mode, device, False)),
                ("call sites", arguments.sites, functools.partial(growth_over_sites, mode, device)),
            ]:
                if count:
                    grown = run(count, bytes_in_use, pass_time)
                    is_flat &= grown <= MOST_GROWTH
                    print(f"{mode:8}{count:>10,} {what:12}{grown // 1024:+6} KiB", flush=True)
    print("flat" if is_flat else f"not flat: a run grew by more than {MOST_GROWTH // 1024} KiB")
    return 0 if is_flat else 1


if __name__ == "__main__":
    sys.exit(main())
