"""Runs the manual's examples, and holds it to the output that they really give.

A page's `python` blocks run in order, in one namespace. A `text` block must be in the output of the `python` block
before it, and a `console` block in that of its own command. In either, `...` stands for any text.
"""

import doctest
import importlib
import inspect
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

import safeops
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NOT_RUN = ("sh", "dockerfile", "cpp")
CALLBACKS = [f"safeops.integrations.{name}.SafeOpsCallback" for name in ("lightning", "transformers")]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def public_names(module=safeops):
    for name in module.__all__:
        value = getattr(module, name)
        yield from public_names(value) if inspect.ismodule(value) else [f"{module.__name__}.{name}"]


def assert_shown(shown, output):
    assert doctest.OutputChecker().check_output(f"...{shown.strip()}...", output, doctest.ELLIPSIS), output


def skip_without_frameworks(code):
    for name in re.findall(r"safeops\.integrations\.(\w+)", code):
        pytest.importorskip(name)


@pytest.fixture
def fresh_program(tmp_path, monkeypatch):
    """Examples write files, turn the guard on, and take torch-scatter's name."""

    def take_torch_scatter():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "torch_scatter"}

    monkeypatch.chdir(tmp_path)
    real = take_torch_scatter()
    yield
    take_torch_scatter()
    sys.modules.update(real)
    safeops.disable()


@each_page
def test_a_pages_examples(page, fresh_program, capsys):
    namespace, output = {"__name__": "example"}, ""
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            skip_without_frameworks(code)
            exec(compile(code, "example.py", "exec"), namespace)
            output = "".join(capsys.readouterr())
        elif language == "text":
            assert_shown(code, output)
        else:
            assert language in ("console", *NOT_RUN)


def test_the_commands_give_what_is_shown(monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = [code for page in PAGES for language, code in BLOCK.findall(page.read_text()) if language == "console"]
    shown = [each.split("\n", 1) for code in blocks for each in re.split(r"^\$ ", code, flags=re.MULTILINE)[1:]]
    results = {}
    assert shown
    for command, output in shown:
        if command not in results:
            program, *arguments = shlex.split(command)
            assert program == "python"
            results[command] = run_python(*arguments, CUDA_VISIBLE_DEVICES="")
        assert_shown(output, results[command].stdout + results[command].stderr)


@each_page
def test_a_pages_links(page):
    """`make docs` checks the anchors too."""
    links = re.findall(r"\]\(([\w/.-]+)[#)]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", [*public_names(), *CALLBACKS])
def test_a_docstrings_example(name, fresh_program):
    skip_without_frameworks(name)
    module, _, attribute = name.rpartition(".")
    value = getattr(importlib.import_module(module), attribute)
    example = doctest.DocTestParser().get_doctest(value.__doc__, {"torch": torch, "safeops": safeops}, name, None, 0)
    result = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example)
    assert result.failed == 0
    assert result.attempted or value in (safeops.CallSite, safeops.Origin)


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    assert sorted(re.findall(r"^::: (\S+)", text, re.MULTILINE)) == sorted([*public_names(), *CALLBACKS])


def test_the_contributors_page_names_real_files():
    paths = re.findall(r"`((?:csrc|safeops|tests)/[\w/.]*)`", (ROOT / "docs" / "architecture.md").read_text())
    assert paths
    roots = ROOT, Path(safeops.__file__).parents[1]  # which differ when an installed wheel is tested
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
