"""A long run of random calls. `make soak` starts it; `--first SEED --cases 1` repeats a failure."""

import argparse
import contextlib
import sys
import time
import traceback
from collections import Counter

import safeops
from tests.random_calls.compare import NAMES, try_call
from tests.simulator.device import simulator

MOST_FAILURES = 20


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_calls", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "simulated", "cuda"), default="cpu")
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    options = parser.parse_args()
    print(f"testing {safeops._C.__file__} on {options.device}", flush=True)

    words, start, is_simulated = Counter(), time.monotonic(), options.device == "simulated"
    for number, seed in enumerate(range(options.first, options.first + options.cases), 1):
        # The two simulated devices differ in architecture.
        with simulator().installed(seed // len(NAMES) % 2) if is_simulated else contextlib.nullcontext():
            try:
                words.update(["passed", *try_call(seed, "cpu" if is_simulated else options.device)])
            except AssertionError as error:
                words["failed"] += 1
                print(traceback.format_exc() if options.cases == 1 else error, flush=True)
        if words["failed"] == MOST_FAILURES:
            break
        if number % 5000 == 0:
            print(f"{number:,} cases, to seed {seed}, in {time.monotonic() - start:.0f} s", flush=True)
    print(", ".join(f"{word} {count:,}" for word, count in sorted(words.items()) if word not in NAMES))
    return 1 if words["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
