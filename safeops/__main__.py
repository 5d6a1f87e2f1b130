"""The command line: `python -m safeops demo`."""

import argparse

from safeops import _demo


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m safeops")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train two small models, feed them bad batches, and carry on")
    parser.parse_args()
    _demo.main()


if __name__ == "__main__":
    main()
