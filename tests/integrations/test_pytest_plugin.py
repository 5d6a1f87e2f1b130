"""`pytest --safeops`, in a pytest of its own that finds the plugin through the entry point in pyproject.toml."""

import re
import textwrap

import pytest

from tests.support import ROOT, run_python

SUITE = """
    import unittest

    import pytest
    import torch

    import safeops

    def look_up(id):
        return torch.nn.Embedding(3, 2)(torch.tensor([id]))

    def defer():
        safeops.gather(torch.ones(3), 0, torch.tensor([9]), on_fault="defer")

    @pytest.fixture
    def faulty_setup():
        defer()

    @pytest.fixture
    def faulty_teardown():
        yield
        defer()

    def test_guarded():
        look_up(7)

    def test_deferred():
        defer()

    def test_deferred_and_failing():
        defer()
        assert "its own" == "failure"

    def test_deferred_and_skipped():
        defer()
        pytest.skip()

    def test_setup(faulty_setup):
        pass

    def test_teardown(faulty_teardown):
        pass

    def test_innocent():
        safeops.check()

    @pytest.mark.no_safeops
    def test_opted_out():
        with pytest.raises(IndexError) as caught:
            look_up(7)
        assert type(caught.value) is IndexError

    def test_stocks_message():
        with pytest.raises(IndexError, match="^index out of range in self") as caught:
            look_up(7)
        assert caught.value.value == 7

    class Case(unittest.TestCase):
        def test_unittest_message(self):
            with self.assertRaisesRegex(IndexError, "Target 5 is out of bounds"):
                torch.nn.functional.cross_entropy(torch.ones(1, 3), torch.tensor([5]))

        def test_unittest_deferred(self):
            defer()
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Runs Python in a project beside which safeops is installed, as far as its metadata goes."""
    entry = re.search(r'\[project\.entry-points\.pytest11\]\n(\w+) = "(\w+)"', (ROOT / "pyproject.toml").read_text())
    metadata = tmp_path / "site" / "safeops-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: safeops\nVersion: 0\n")
    (metadata / "RECORD").write_text("safeops/__init__.py,,\npytest_safeops.py,,\n")
    (metadata / "entry_points.txt").write_text("[pytest11]\n{} = {}\n".format(*entry.groups()))
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -rA --strict-markers\n")
    monkeypatch.chdir(tmp_path)
    for name in ("PYTEST_ADDOPTS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, **files):
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        return run_python(*arguments, PYTHONPATH=f"{ROOT}:{metadata.parent}")

    return run


def outcomes(result):
    found = re.findall(r"^(PASSED|FAILED|ERROR) \S*?test_(\w+)(?:\.py)?(?: |$)", result.stdout, re.MULTILINE)
    return {name: outcome for outcome, name in found}


def test_each_test_answers_for_its_own_faults(project):
    at_import = "import torch, safeops; safeops.gather(torch.ones(3), 0, torch.tensor([9]), on_fault='defer')"
    arguments = ["-m", "pytest", "--safeops", "--continue-on-collection-errors"]
    result = project(*arguments, test_suite=SUITE, test_at_import=at_import)
    failed = ["guarded", "deferred", "deferred_and_failing", "deferred_and_skipped", "unittest_deferred"]
    assert outcomes(result) == {
        **dict.fromkeys(["innocent", "opted_out", "stocks_message", "unittest_message"], "PASSED"),
        **dict.fromkeys(failed, "FAILED"),
        **dict.fromkeys(["setup", "teardown", "at_import"], "ERROR"),
    }, result.stdout + result.stderr
    assert "embedding: input[0] is 7, outside [0, 3)" in result.stdout
    assert result.stdout.count("the test also had a deferred fault") >= 1
    assert "never raised" not in result.stderr


def test_without_the_flag_it_imports_nothing(project):
    source = """
        import sys, pytest

        @pytest.mark.no_safeops
        def test_modules():
            assert sys.modules.keys() & {"pytest_safeops", "safeops", "torch"} == {"pytest_safeops"}
    """
    result = project("-m", "pytest", test_light=source)
    assert (result.returncode, outcomes(result)) == (0, {"modules": "PASSED"}), result.stdout + result.stderr


def test_a_program_that_has_imported_safeops_gets_no_warning(project):
    main = "import safeops, pytest; raise SystemExit(pytest.main(['-Werror::pytest.PytestWarning', '--safeops']))"
    result = project("-c", main, test_nothing="def test_it(): pass")
    assert (result.returncode, "rewritten" in result.stdout) == (0, False), result.stdout + result.stderr


def test_safeops_run_pytest(project):
    result = project("-m", "safeops", "run", "pytest", "-k", "guarded or message", test_suite=SUITE)
    assert outcomes(result) == {"guarded": "FAILED", "stocks_message": "PASSED", "unittest_message": "PASSED"}
    assert (result.returncode, "embedding: input[0] is 7" in result.stdout) == (1, True)
