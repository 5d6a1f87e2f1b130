"""A long run of random calls. `make soak` starts it, and each failure prints the options that repeat it."""

import argparse
import contextlib
import faulthandler
import gc
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import safeops
from tests.random_calls.cases import NAMES, Case
from tests.random_calls.draw import SCALES
from tests.random_calls.journal import Journal
from tests.random_calls.ways import WAYS
from tests.simulator.device import simulator

MOST_FAILURES = 20
CHUNK = 5000


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.random_calls", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "simulated", "cuda"), default="cpu")
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--name", choices=NAMES, metavar="GENERATOR", help="by default each seed picks one")
    parser.add_argument("--way", choices=WAYS, help="by default each seed picks one, but never inductor")
    parser.add_argument("--scale", choices=SCALES, help="by default each seed picks one")
    parser.add_argument("--log", type=Path, help="notes each chunk of seeds that passes, and skips those that it has")
    return parser.parse_args()


def run_chunk(seeds, options, journal, failures_left):
    words, is_simulated = Counter(), options.device == "simulated"
    for seed in seeds:
        case = Case.of_a_long_run(seed, options.name, options.way, options.scale)
        journal.begin(case)
        # The two simulated devices differ in architecture.
        with simulator().installed(seed % 2) if is_simulated else contextlib.nullcontext():
            try:
                words.update(["passed", *case.run("cpu" if is_simulated else options.device)])
            except AssertionError as error:
                words["failed"] += 1
                print(traceback.format_exc() if options.cases == 1 else error, flush=True)
        if words["failed"] == failures_left:
            break
    return words


def main():
    options, words, start = parse_options(), Counter(), time.process_time()
    print(f"testing {safeops._C.__file__} on {options.device}", flush=True)
    faulthandler.enable()
    gc.freeze()  # or each full collection walks all of torch
    end = options.first + options.cases
    with Journal(options.log, [options.device, options.name, options.way, options.scale]) as journal:
        for first in range(options.first, end, CHUNK):
            seeds = range(first, min(first + CHUNK, end))
            if not (found := journal.words_of(seeds)):
                found = run_chunk(seeds, options, journal, MOST_FAILURES - words["failed"])
                journal.note(seeds, found)
            words.update(found)
            if words["failed"] == MOST_FAILURES:
                break
            print(f"to seed {seeds[-1]:,} in {time.process_time() - start:.0f} s of CPU time", flush=True)
    print(", ".join(f"{word} {count:,}" for word, count in sorted(words.items()) if not word.startswith("fault of")))
    return 1 if words["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
