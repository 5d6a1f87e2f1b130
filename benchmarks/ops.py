"""The ops and tiny calls alone, against stock, in float32. Takes the flags of `python -m benchmarks`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    from benchmarks.cli import main

    main(section=["ops", "tiny"], contender=["stock", "safeops"], dtype=["float32"])
