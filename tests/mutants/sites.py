"""Finds the checks in the source, and gives each a switch that breaks it."""

import re
from typing import NamedTuple

MOST_MUTANTS = 1024

# `mutate` also notes that the mutant would have made a difference, so that only the tests where it does are run.
_SWITCH = f"""
extern "C" {{
__attribute__((weak, visibility("default"))) int safeops_mutant = -1;
__attribute__((weak, visibility("default"))) char safeops_differs[{MOST_MUTANTS}] = {{}};
}}
template <class T, class Broken>
__attribute__((noinline)) T differ(int number, T value, Broken broken) {{
  safeops_differs[number] = 1;
  return number == safeops_mutant ? static_cast<T>(broken) : value;
}}
template <class T, class Broken>
inline T mutate(int number, T value, Broken broken) {{
  return value == static_cast<T>(broken) ? value : differ(number, value, broken);
}}
template <class T>
inline T without_marks(int number, T magnitudes, T marks) {{
  return mutate(number, marks, marks & magnitudes);
}}
"""

# Every call of these is a check. In what it becomes, @ is the call, # the mutant's number, and \1 the first group.
_CALLS = {
    "csrc": {
        r"[\w.]+\.selects": "mutate(#, @, true)",
        r"[\w.]+\.(?:offends|rejects|fails)|overflowed|scan_faulted": "mutate(#, @, false)",
        r"([\w.]+)\.marks": r"without_marks(#, \1.magnitudes, @)",
        r"[\w.]+\.mark": "mutate(#, true, false) ? @ : void()",
        r"require": "[&] { try { @; } catch (const std::runtime_error&) { if (mutate(#, true, false)) throw; } }()",
        r"is_outside": "@.mul(mutate(#, true, false))",
        r"(?:scan::)?require_finite(?:_loss|_if_used|_results)?": "(mutate(#, true, false) ? @ : void())",
        r"(?:runtime::)?raise_if_faulted": "(mutate(#, true, false) ? @ : void())",
    },
}

# The insides of the checks, and those with no name: file, expression, and what each occurrence becomes.
_CONTAINS = "static_cast<uint64_t>(index) < static_cast<uint64_t>(size)"
_EXPRESSIONS = [
    ("csrc/core/checks.h", _CONTAINS, "index < size"),
    ("csrc/core/checks.h", _CONTAINS, "static_cast<uint64_t>(index) <= static_cast<uint64_t>(size)"),
    ("csrc/core/checks.h", _CONTAINS, "static_cast<uint32_t>(index) < static_cast<uint64_t>(size)"),
    ("csrc/core/checks.h", "excuses_skipped & (index == skipped)", "index == skipped"),
    ("csrc/core/checks.h", "index != skipped", "true"),
    ("csrc/core/checks.h", "bits.high", "0"),
    ("csrc/core/checks.h", "finite == Finite::kNan", "true"),
    ("csrc/core/checks.h", "finite == Finite::kNan", "false"),
    ("csrc/core/checks.h", "format.mantissa_bits + 2", "format.mantissa_bits + 1"),
    ("csrc/core/checks.h", "0x7f", "0x80"),
    ("csrc/core/job.h", "raw < 0", "false"),
    ("csrc/core/job.h", "raw > ids", "false"),
    ("csrc/core/job.h", "raw != 0", "false"),
    ("csrc/core/job.h", "raw < offset(bag - 1)", "false"),
    ("csrc/core/layout.cpp", "request.scans_first", "false"),
    ("csrc/core/layout.cpp", "request.dense.numel() == 0", "false"),
    ("csrc/cpu/walk.h", "static_cast<uint64_t>(index) >= plain", "static_cast<uint64_t>(index) > plain"),
    ("csrc/cpu/walk.h", "static_cast<uint64_t>(index) >= plain", "static_cast<uint32_t>(index) >= plain"),
    ("csrc/cpu/walk.h", "rule.contains(rule.skipped)", "false"),
    ("csrc/cpu/bag_sums.cpp", "static_cast<uint64_t>(index) >= plain", "static_cast<uint64_t>(index) > plain"),
    ("csrc/cuda/run.cu", "slot.is_conditional", "false"),
    ("csrc/torch/ops/subscripts.cpp", "flat.defined() ? kFarBelowZero : -1", "-1"),
    ("csrc/torch/ops/subscripts.cpp", "dim > parts[0].dim + 1", "false"),
    ("csrc/torch/ops/losses.cpp", "are_labels(input, target)", "false"),
    (
        "csrc/torch/ops/sparse.cpp",
        "grad.sym_sizes() == ShapeRef(indexing.dense_shape(shape, index.sym_sizes()))",
        "true",
    ),
]

# Mutants that no test here can catch: file, a pattern in the line followed by the change, and why.
_EXCUSED = [
    ("csrc/cpu/bags.cpp", r"selects\(ahead", "it only guards a prefetch"),
    ("csrc/torch/jobs.cpp", "on one device", "the simulator has no second kind of tensor; a GPU runs its test"),
    ("csrc/cuda/atomic_add.cu", r"selects\(index", "it matters only if the index changes while the kernel runs"),
    ("csrc/cuda/hot_row.cuh", r"selects\(index", "a bad row takes no term, and an empty total is not written"),
]


class Mutant(NamedTuple):
    file: str
    line: int
    code: str  # the line
    change: str

    def __str__(self):
        return f"{self.file}:{self.line}: {self.change}"

    @property
    def excuse(self):
        text = f"{self.code} {self.change}"
        return next((why for file, part, why in _EXCUSED if file == self.file and re.search(part, text)), None)


class Patcher:
    """An `edit` for build_support.instrumented.copy_project, which lists the mutants that it makes."""

    def __init__(self):
        self.mutants = []

    def __call__(self, file, content):
        if file == "tests/simulator/build.py":
            return content.replace(b"plan.run()", b"plan.run(MODULE.name)")  # none of its test programs
        if not file.startswith(tuple(_CALLS)):
            return content
        text = content.decode()
        # Innermost first, so that the switches nest.
        edits = sorted([*_calls(file, text), *_expressions(file, text)], key=lambda edit: edit[1] - edit[0])
        before, after = [""] * (len(text) + 1), [""] * (len(text) + 1)
        for start, end, change, replacement in edits:
            line = text.count("\n", 0, start)
            opening, closing = replacement.replace("#", str(len(self.mutants))).split("@")
            self.mutants.append(Mutant(file, line + 1, text.splitlines()[line].strip(), change))
            before[start], after[end] = opening + before[start], after[end] + closing
        text = "".join(after[at] + before[at] + text[at : at + 1] for at in range(len(text) + 1))
        return (
            text.replace("#pragma once", "#pragma once" + _SWITCH) if file == "csrc/core/bytes.h" else text
        ).encode()


def _calls(file, text):
    patterns = next(patterns for folder, patterns in _CALLS.items() if file.startswith(folder))
    for pattern, replacement in patterns.items():
        for match in re.finditer(rf"(?<![\w.])(?<!bool )(?<!void )(?<!Tensor )(?:{pattern})\(", text):
            end, depth = match.end(), 1
            while depth:
                depth, end = depth + {"(": 1, ")": -1}.get(text[end], 0), end + 1
            call = " ".join(text[match.start() : end].split())
            yield match.start(), end, f"without {call[:90]}", match.expand(replacement)


def _expressions(file, text):
    for expression, broken in [row[1:] for row in _EXPRESSIONS if row[0] == file]:
        replacement = f"mutate(#, @, {broken})"
        starts = [match.start() for match in re.finditer(re.escape(expression), text)]
        if not starts:
            raise SystemExit(f"{file} no longer has `{expression}`: update {__file__}")
        for start in starts:
            yield start, start + len(expression), f"{expression} -> {broken}", replacement
