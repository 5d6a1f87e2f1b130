#!/usr/bin/env python3
"""Fails unless a release's tag names the version of this checkout."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from build_support.versions import version


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tag", help="such as v0.1.0")
    tag = parser.parse_args().tag
    if tag != f"v{version()}":
        sys.exit(f"error: the tag is {tag}, but safeops/__init__.py has the version {version()}. Tag it v{version()}")


if __name__ == "__main__":
    main()
