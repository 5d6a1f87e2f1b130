"""Finds the checks in the source, and gives each a switch that breaks it."""

import re
from pathlib import Path
from typing import NamedTuple

from tests.mutants import checks
from tests.mutants.excuses import EXCUSES

MOST_MUTANTS = 1024
GUARD = "csrc/torch/guard"


class Mutant(NamedTuple):
    file: str
    line: int  # 0 for a guarded op
    code: str  # the line, or the op's name
    change: str

    @classmethod
    def of_guarded_op(cls, name):
        return cls(GUARD, 0, f"aten::{name}", f"without the rule for aten::{name}")

    def __str__(self):
        return f"{self.file}:{self.line}: {self.change}" if self.line else self.name

    @property
    def name(self):
        """It outlasts an edit elsewhere in the file, but several may share it."""
        return f"{self.file}: {self.change}"

    def matches(self, file, pattern):
        return file == self.file and re.search(pattern, f"{self.code} {self.change}") is not None

    @property
    def excuse(self):
        return next((why for file, pattern, why in EXCUSES if self.matches(file, pattern)), None)


class Edit(NamedTuple):
    start: int
    end: int
    change: str | None  # None if it makes no mutant by itself
    replacement: str
    entry: tuple  # of checks.py: its folder or file, and its pattern or expression


class Patcher:
    """An `edit` for build_support.instrumented.copy_project, which lists the mutants that it makes."""

    def __init__(self):
        self.mutants = []
        self._used = set()

    def __call__(self, file, content):
        if file == "tests/simulator/build.py":
            return content.replace(b"plan.run()", b"plan.run(MODULE.name)")  # none of its test programs
        if not file.startswith("csrc/"):
            return content
        text = content.decode()
        # Innermost first, so that the switches nest.
        edits = sorted([*_calls(file, text), *_expressions(file, text)], key=lambda edit: edit.end - edit.start)
        before, after = [""] * (len(text) + 1), [""] * (len(text) + 1)
        for start, end, change, replacement, entry in edits:
            self._used.add(entry)
            line = text.count("\n", 0, start)
            opening, closing = replacement.replace("#", str(len(self.mutants))).split("@")
            if change:
                self.mutants.append(Mutant(file, line + 1, text.splitlines()[line].strip(), change))
            before[start], after[end] = opening + before[start], after[end] + closing
        text = "".join(after[at] + before[at] + text[at : at + 1] for at in range(len(text) + 1))
        if file == "csrc/core/bytes.h":
            switches = Path(__file__).with_name("switches.h").read_text().replace("MOST_MUTANTS", str(MOST_MUTANTS))
            text = text.replace("#pragma once", f"#pragma once\n{switches}")
        return text.encode()

    def stale_entries(self):
        """What no longer matches the source. Left so, a check that was renamed would lose its mutants unnoticed."""
        entries = [checks.STEP[:2]]
        for table in (checks.CALLS, checks.FIRST_ARGUMENTS, checks.VALUES, checks.TENSORS):
            entries += [(where, key) for where, rows in table.items() for key in dict(rows)]
        stale = [f"checks.py has `{key}` for {where}" for where, key in entries if (where, key) not in self._used]
        return stale + [
            f"excuses.py has `{pattern}` for {file}"
            for file, pattern, _ in EXCUSES
            if file != GUARD and not any(mutant.matches(file, pattern) for mutant in self.mutants)
        ]


def _calls(file, text):
    # Strings and comments are blanked, since they may hold a name, a comma or a bracket.
    code = re.sub(r'"(?:\\.|[^"\\\n])*"|//.*', lambda match: "_" * len(match[0]), text)

    def matches(table):
        rows = [(folder, *row) for folder, rows in table.items() if file.startswith(folder) for row in rows.items()]
        for folder, pattern, replacement in rows:
            is_no_definition = "" if pattern.startswith(r"\.") else r"(?<![\w.:])(?<!bool )(?<!void )(?<!Tensor )"
            for match in re.finditer(rf"{is_no_definition}(?:{pattern})\(", code):
                yield match, match.expand(replacement), (folder, pattern)

    def without(start, end):
        return f"without {' '.join(text[start:end].split())[:110]}"

    for match, replacement, entry in matches(checks.CALLS):
        start, end = match.start(), _next(code, match.end(), ")") + 1
        yield Edit(start, end, without(start, end), replacement, entry)
    for match, replacement, entry in matches(checks.FIRST_ARGUMENTS):
        start, end = match.end(), _next(code, match.end(), ",", ")")
        is_conjunction = _next(code, start, "||", ",", ")") == end
        while start < end:
            stop = _next(code, start, "&&", ",", ")") if is_conjunction else end
            yield Edit(start, stop, f"{without(start, stop)} in {match[0].strip('.(')}", replacement, entry)
            start = stop + len("&&")


def _next(code, at, *tokens):
    """The place of the first of these tokens that is in no further brackets."""
    depth = 0
    while depth or not code.startswith(tokens, at):
        depth, at = depth + (code[at] in "({[") - (code[at] in ")}]"), at + 1
    return at


def _expressions(file, text):
    for table, template in ((checks.VALUES, "mutate(#, @, {})"), (checks.TENSORS, "(is_thrown(#) ? ({}) : (@))")):
        for expression, broken in table.get(file, []):
            for start, end in _places(text, expression):
                change = f"{' '.join(text[start:end].split())} -> {broken}"
                yield Edit(start, end, change, template.format(broken), (file, expression))
    if file == checks.STEP[0]:
        yield from (Edit(*place, None, checks.STEP[2], checks.STEP[:2]) for place in _places(text, checks.STEP[1]))


def _places(text, expression):
    parts = re.fullmatch(r"(.*)\[\[(.*)]](.*)", expression)
    parts = parts.groups() if parts else ("", expression, "")
    pattern = "{}({}){}".format(*(r"\s+".join(map(re.escape, part.split(" "))) for part in parts))
    return [match.span(1) for match in re.finditer(pattern, text)]
