"""The command line: `python -m safeops`, or `safeops`."""

from __future__ import annotations

import argparse
import importlib
import itertools
import sys

from safeops._faults import saving


def _parsers() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    parser = argparse.ArgumentParser(prog="safeops")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="show three common bugs, each caught and explained")
    commands.add_parser("info", help="report the install, and test each device")
    commands.add_parser("build", help="compile the binding for this torch now, if the first import would have to")
    show = commands.add_parser("show", help="print a fault that --save-to or save_to= kept")
    show.add_argument("path", help="the .safeops file")
    show.add_argument(
        "--plot", nargs="?", const="", metavar="IMAGE", help="draw where the bad values lie (default: beside the file)"
    )
    run = commands.add_parser(
        "run",
        help="run a program with PyTorch's own indexing ops checked",
        description="Runs an unchanged program, and its Python child processes, under safeops.guard().",
        usage="safeops run [options] (script.py | -m module | command) [args ...]",
        allow_abbrev=False,
    )
    run.add_argument("--on-fault", choices=("raise", "defer", "warn"), help="when a fault is raised (default: raise)")
    run.add_argument("--finite", choices=("auto", "all", "nan", "off"), help="which values are checked (default: auto)")
    run.add_argument("--watch", action="store_true", help="also name the op that made a NaN, as safeops.watch() does")
    run.add_argument("--save-to", type=_folder, metavar="DIR", help="keep each fault in a file there, with its batch")
    run.add_argument("--eager", action="store_true", help="turn torch.compile off, for the few calls that it hides")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    run.add_argument(
        "script", nargs=argparse.REMAINDER, help="the script, or a command such as pytest, and its arguments"
    )
    return parser, run


def _folder(text: str) -> str | None:
    try:
        return saving.validated(text)
    except ValueError:
        raise argparse.ArgumentTypeError("name a folder") from None


def main() -> None:
    parser, run_parser = _parsers()
    arguments = parser.parse_args()
    if arguments.command == "demo":
        importlib.import_module("safeops._demo").main()
    elif arguments.command == "info":
        sys.exit(importlib.import_module("safeops._info").main())
    elif arguments.command == "show":
        importlib.import_module("safeops._saved.showing").main(arguments.path, arguments.plot)
    elif arguments.command == "build":  # importing the package has done it
        print(importlib.import_module("safeops._info").describe_binding())
    else:
        if not arguments.module and arguments.script in ([], ["--"]):
            run_parser.error("name a script or a command, or a module with -m")
        # From argv itself, because argparse drops a "--" that is the program's own.
        program = _from_dash_m() if arguments.module else _script_and_arguments(arguments.script)
        options = {name: value for name in ("on_fault", "finite", "save_to") if (value := getattr(arguments, name))}
        importlib.import_module("safeops._run").run(program, options, arguments.eager, arguments.watch)


def _from_dash_m() -> list[str]:
    return list(itertools.dropwhile(lambda word: not word.startswith("-m"), sys.argv[2:]))


def _script_and_arguments(rest: list[str]) -> list[str]:
    return rest[1:] if rest[0] == "--" else rest


if __name__ == "__main__":
    main()
