#!/usr/bin/env python3
"""Lists the device-side assertions of a CUDA build of torch that tests/guard/device_asserts.json does not have yet.

    pip install --no-deps --target build/torch-cuda torch==2.14.1
    python scripts/device_asserts.py build/torch-cuda/torch --update

It needs no GPU, takes a few minutes and 1 GB of temporary space, and exits with 1 while an assertion has no verdict.
It reads the code for sm_90 only, and cannot see a bare trap or a kernel that torch compiles at run time.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

STORED = Path(__file__).resolve().parent.parent / "tests" / "guard" / "device_asserts.json"
ARCHITECTURE = "sm_90"
VERDICTS = ("guarded", "excused", "not guarded")
RUN_TIME_TEXT = "(a text given at run time)"
SOURCE_FILE = re.compile(r"\S+\.(cu|cuh|h|hpp|cpp|inl)")

Assertion = tuple[str, str]  # the source file and the text


def libraries(path: Path) -> list[Path]:
    """The binaries with device code in a torch folder, or the one binary that was named."""
    if path.is_file():
        return [path]
    if not (path / "lib" / "libtorch_cuda.so").is_file():
        sys.exit(f"{path} is not a CUDA build of torch: it has no lib/libtorch_cuda.so. See --help for how to get one.")
    return sorted([*path.glob("lib/libtorch_cuda*.so"), *path.glob("lib/libtorch_nvshmem.so")])


def run(tool: str, *arguments: str | Path, cwd: Path | None = None) -> str:
    folders = [str(folder) for path in sys.path for folder in Path(path).glob("nvidia/cu*/bin")]
    found = shutil.which(tool, path=os.pathsep.join([*folders, *os.get_exec_path(), "/usr/local/cuda/bin"]))
    if not found:
        sys.exit(f"{tool} is missing: pip install nvidia-cuda-{tool}")
    result = subprocess.run([found, *arguments], cwd=cwd, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{tool} failed: {result.stderr.strip()}")
    return result.stdout


def string_literals(cubin: Path) -> dict[str, str]:
    """By the operands that stand for them: a symbol in relocatable code, and otherwise a place in constant bank 4."""
    from elftools.elf.elffile import ELFFile  # here, so that the stored list can be read without it

    with cubin.open("rb") as file:
        section: Any = ELFFile(file).get_section_by_name
        data, symbols, bank = section(".nv.global.init").data(), section(".symtab"), section(".rela.nv.constant4")
        operands = {f"32@lo({symbol.name})": symbol for symbol in symbols.iter_symbols()}
        for address in bank.iter_relocations() if bank else ():
            operands[f"c[0x4][{address['r_offset']:#x}]"] = symbols.get_symbol(address["r_info_sym"])
    return {
        operand: data[symbol["st_value"] :][: symbol["st_size"] - 1].decode(errors="replace")
        for operand, symbol in operands.items()
        if symbol.name.startswith("$str")
    }


def assertions_in(cubin: Path, literals: dict[str, str]) -> Iterator[Assertion]:
    """A cubin holds each literal once, so only the instructions before a call show which text goes with which file."""
    for before_call in run("nvdisasm", "--print-code", "--no-dataflow", cubin).split("CALL.ABS")[:-1]:
        operands = re.findall(r"c\[0x4\]\[\w+\]|32@lo\(\S+\)", before_call)
        loaded = {literals[operand] for operand in operands if operand in literals}
        files = set(filter(SOURCE_FILE.fullmatch, loaded))
        for file in files:
            name = re.sub(r"^.*?/(?=(aten|c10|torch|third_party)/)", "", os.path.normpath(file))
            yield from ((name, text) for text in loaded - files or [RUN_TIME_TEXT])


def extract(binaries: Iterable[Path]) -> set[Assertion]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for binary in binaries:
            run("cuobjdump", "--extract-elf", ARCHITECTURE, binary.resolve(), cwd=folder)
        found: set[Assertion] = set()
        seen = set()
        # Disassembly is slow, and many cubins have the same few literals from headers. The smallest stands for all.
        for cubin in sorted(folder.iterdir(), key=lambda path: (path.stat().st_size, path)):
            if b"__assertfail" in cubin.read_bytes():
                literals = string_literals(cubin)
                if (texts := frozenset(literals.values())) not in seen:
                    seen.add(texts)
                    found.update(assertions_in(cubin, literals))
        return found


def listed(groups: Iterable[dict[str, Any]]) -> set[Assertion]:
    return {(group["file"], text) for group in groups for text in group["assertions"]}


def judged(groups: Iterable[dict[str, Any]]) -> set[Assertion]:
    return listed(group for group in groups if any(group.get(verdict) for verdict in VERDICTS))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("torch", nargs="?", type=Path, help="a torch folder or a libtorch_cuda.so (default: the installed torch)")
    add("--all", action="store_true", help="also print the assertions that have a verdict")
    add("--update", action="store_true", help="add the new ones to the list; those of other releases stay")
    add("--list", type=Path, default=STORED, metavar="FILE", help="another list than the stored one")
    arguments = parser.parse_args()
    path = arguments.torch
    if path is None:
        if not (spec := importlib.util.find_spec("torch")) or not spec.origin:
            parser.error("torch is not installed, so name a torch folder")
        path = Path(spec.origin).parent
    found = extract(libraries(path))
    if not found:
        sys.exit(f"found no assertion in the {ARCHITECTURE} code of {path}")

    stored = json.loads(arguments.list.read_text()) if arguments.list.exists() else {"groups": []}
    known, done = listed(stored["groups"]), judged(stored["groups"])
    rows = {"new": found - known, "unjudged": (found & known) - done, "absent": known - found}
    if arguments.all:
        rows["judged"] = found & done
    for label, assertions in rows.items():
        for file, text in sorted(assertions):
            print(f"{label:8} {file}: {text}")
    print(f"{len(found)} assertions, {len(found - done)} without a verdict")
    if arguments.update:
        for file in {file for file, _ in rows["new"]}:
            stored["groups"].append({"file": file, "assertions": sorted(t for f, t in rows["new"] if f == file)})
        stored["groups"].sort(key=lambda group: group["file"])
        arguments.list.write_text(json.dumps(stored, indent=2) + "\n")
    return int(bool(found - done))


if __name__ == "__main__":
    sys.exit(main())
