"""Reads the kernels' machine code. `python -m tests.kernels.machine_code` prints the table of docs/kernels.md."""

import argparse
import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

THREADS = 256  # kThreads
REGISTERS_PER_MULTIPROCESSOR = 65536
THREADS_PER_MULTIPROCESSOR = 2048  # on sm_80 and sm_90


@functools.cache
def cuobjdump(what, architecture, library):
    folders = [str(folder) for path in sys.path for folder in Path(path).glob("nvidia/cu*/bin")]
    path = os.pathsep.join([*folders, os.environ["PATH"], "/usr/local/cuda/bin"])
    command = [shutil.which("cuobjdump", path=path) or "cuobjdump", what, "-arch", f"sm_{architecture}", library]
    return subprocess.run(command, capture_output=True, text=True, check=True, env={**os.environ, "PATH": path}).stdout


class Instruction(NamedTuple):
    name: str
    target: int | None  # of a branch, as a number in the kernel
    may_go_on: bool


class Kernel(NamedTuple):
    code: list[Instruction]
    registers: int

    @property
    def names(self):
        return [instruction.name for instruction in self.code]

    @property
    def occupancy(self):
        """As far as registers limit it. A thread's are allotted in eights."""
        blocks = REGISTERS_PER_MULTIPROCESSOR // (THREADS * -(-self.registers // 8) * 8)
        return min(blocks * THREADS / THREADS_PER_MULTIPROCESSOR, 1)

    def hot_loop(self, work):
        """The size of the smallest loop that does the most `work`, and of its shortest pass that does as much."""
        is_work = [bool(re.match(work, name)) for name in self.names]
        loops = [(at.target, end) for end, at in enumerate(self.code) if at.target is not None and at.target <= end]
        passes = [(self._shortest_pass(is_work, begin, end), end + 1 - begin) for begin, end in loops]
        (done, length), size = min(passes, key=lambda each: (each[0][0], each[1]))
        assert done < 0, f"no loop has {work}"
        return size, length

    def _shortest_pass(self, is_work, begin, end):
        """Minus the work and the length of the best way from `begin` to `end` that never branches back."""
        best = {begin: (0, 0)}
        for number in range(begin, end + 1):
            if number not in best:
                continue
            cost, at = (best[number][0] - is_work[number], best[number][1] + 1), self.code[number]
            if number == end:
                return cost
            for following in (number + 1 if at.may_go_on else None, at.target):
                if following is not None and following > number:
                    best[following] = min(cost, best.get(following, cost))
        return 0, 0


def _parse(section):
    code = []
    for predicate, name, operands in re.findall(r"\*/\s+(@!?U?P\d+\s+)?([A-Z][\w.]+)([^;]*);", section):
        is_branch = name.startswith("BRA")
        target = int(operands.split("0x")[-1], 16) // 16 if is_branch else None
        is_jump = name in ("BRA", "EXIT") and not predicate and "P" not in operands
        code.append(Instruction(name, target, not is_jump))
    return code


@functools.cache
def _all_kernels(architecture, library):
    registers = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", cuobjdump("-res-usage", architecture, library)))
    sections = [
        section.split(None, 1) for section in cuobjdump("-sass", architecture, library).split("Function : ")[1:]
    ]
    return [(name, Kernel(_parse(text), int(registers[name]))) for name, text in sections]


def find_kernels(architecture, library, pattern):
    """Those whose mangled name matches."""
    found = [kernel for name, kernel in _all_kernels(architecture, library) if re.search(pattern, name)]
    assert found, f"no kernel matches {pattern}"
    return found


class HotLoop(NamedTuple):
    kernel: str  # a pattern in its mangled name
    work: str  # the instructions that a pass must not skip
    elements: int  # for each pass


_MOVES = r"LDG|STG"
_WIDE_MOVES = r"(LDG|STG)\.E\.128"
_WIDE_ADDS = r"LDG\.E\.128|REDG?\.E\.ADD\.F"
HOT_LOOPS = {
    "Gather by element, float32, rank 1 or 2": HotLoop("narrow_gather_kernelIjE", _MOVES, 4),
    "Gather by element, float32, any rank": HotLoop(r"\dgather_kernelIjE", _MOVES, 4),
    "Gather of rows, float32, rank 1 or 2": HotLoop("narrow_gather_kernel.*Bits", _MOVES, 16),
    "Gather of rows, float32, any rank": HotLoop(r"\dgather_kernel.*Bits", _MOVES, 16),
    "Gather of unaligned rows, 16 bits": HotLoop("unaligned_gather_kernelItE", r"LDG\.E\.U16|STG\.E\.128", 16),
    "Assignment of rows, float32": HotLoop(r"\dassign_kernel.*Bits", _WIDE_MOVES, 16),
    "Atomic sum of rows, float32": HotLoop("atomic_add_kernelIfLi4E", _WIDE_ADDS, 16),
    "Atomic sum of rows, float16": HotLoop("atomic_add_kernel.*HalfELi8E", _WIDE_ADDS, 32),
    "Atomic sum by element, float16": HotLoop("atomic_add_kernel.*HalfELi1E", r"REDG?\.E\.ADD\.F", 4),
    "Maximum of rows, float32": HotLoop("atomic_swap_kernelIfLi2E", r"LDG?\.E\.64", 8),
    "Sorted sum, float32": HotLoop("reduce_level_kernelIfLi4E.*CombiningE0ELb1E", _WIDE_MOVES, 16),
    "Sorted sum, bfloat16": HotLoop("reduce_level_kernel.*BFloat16ELi8E.*CombiningE0ELb1E", _WIDE_MOVES, 32),
    "Ranked sum, float32": HotLoop("sum_runs_kernelIfLi4E", r"FFMA", 16),
    "Ranked sum, bfloat16": HotLoop("sum_runs_kernel.*BFloat16ELi8E", r"FFMA", 32),
    "Bag sum, float32": HotLoop(r"\dbag_kernelIfLi4ELb1E", r"LDG\.E\.128", 16),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="90")
    parser.add_argument("library", nargs="?", help="by default, the installed kernels")
    arguments = parser.parse_args()
    if arguments.library is None:
        from safeops._loading.installation import KERNELS

        arguments.library = KERNELS
    print("| Hot loop | Shortest pass, an element | Whole loop, an element | Kernel | Registers | Occupancy |")
    print("|---|---|---|---|---|---|")
    for title, loop in HOT_LOOPS.items():
        kernel = find_kernels(arguments.architecture, arguments.library, loop.kernel)[0]
        size, length = kernel.hot_loop(loop.work)
        figures = f"{length / loop.elements:.0f} | {size / loop.elements:.0f} | {len(kernel.code):,}"
        print(f"| {title} | {figures} | {kernel.registers} | {kernel.occupancy:.0%} |")


if __name__ == "__main__":
    main()
