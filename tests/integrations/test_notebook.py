"""`%load_ext safeops`, in a real IPython shell."""

import os
import subprocess
import sys
import textwrap

import pytest

import safeops
from tests.support import ROOT

IPython = pytest.importorskip("IPython")

BAD_CALL = "torch.nn.functional.embedding(torch.tensor([7]), torch.ones(3, 2))"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # which a shell replaces
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), colors="nocolor")
    shell.run_cell("import torch, safeops", store_history=True)
    yield shell
    shell.run_cell("%unload_ext safeops")
    shell.cleanup()
    InteractiveShell.clear_instance()
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)


def error_of(shell, cell):
    return shell.run_cell(textwrap.dedent(cell), store_history=True).error_in_exec


@pytest.mark.filterwarnings("error::UserWarning")  # as when an op is registered twice
def test_load_reload_and_unload(shell):
    callbacks = list(shell.events.callbacks["post_run_cell"])
    for magic in ("load_ext", "reload_ext"):
        assert error_of(shell, f"%{magic} safeops") is None
        assert type(error_of(shell, BAD_CALL)) is safeops.OutOfBoundsError
    assert error_of(shell, "%unload_ext safeops") is None
    assert type(error_of(shell, BAD_CALL)) is IndexError
    assert (shell.events.callbacks["post_run_cell"], shell.custom_exceptions) == (callbacks, ())


def test_a_call_site_names_its_cell(shell):
    error_of(shell, "def look_up(ids):\n    return safeops.embedding(ids, torch.ones(3, 2))")
    assert "at:   Cell In[2], line 2 in look_up" in str(error_of(shell, "look_up(torch.tensor([7]))"))


def test_a_deferred_fault_fails_its_own_cell(shell, capsys):
    error_of(shell, "%load_ext safeops\nsafeops.enable(on_fault='defer')")
    fault = error_of(shell, f"rows = {BAD_CALL}\nreached = True")
    assert (fault.value, shell.user_ns["reached"], shell.last_execution_succeeded) == (7, True, False)
    shown = capsys.readouterr().out
    assert ("Cell In[3], line 1" in shown, "Error in callback" in shown) == (True, False)
    assert error_of(shell, "safeops.check()") is None

    assert type(error_of(shell, f"{BAD_CALL}\n1 / 0")) is ZeroDivisionError
    assert ("input[0] is 7" in capsys.readouterr().out, sys.last_type) == (True, ZeroDivisionError)
    assert error_of(shell, "safeops.check()") is None


def test_an_earlier_custom_handler_still_runs(shell):
    seen = []
    shell.set_custom_exc((KeyError,), lambda _, kind, *rest, **options: seen.append(kind))
    for cell in ("%load_ext safeops", "{}[0]", BAD_CALL, "%unload_ext safeops", "{}[0]"):
        error_of(shell, cell)
    assert seen == [KeyError, KeyError]


def test_help_and_completion_show_the_options(shell):
    from IPython.core.completer import provisionalcompleter

    assert "on_fault" in shell.object_inspect("safeops.guard")["definition"]
    shell.Completer.use_jedi = False
    with provisionalcompleter():
        line = "safeops.enable(on_f"
        assert "on_fault=" in [each.text for each in shell.Completer.completions(line, len(line))]


def test_debug_opens_in_the_users_frame(tmp_path):
    session = """
        %load_ext safeops
        import torch, safeops
        def stock(mine): return torch.nn.Embedding(3, 2)(torch.tensor([mine]))

        def own(mine): return safeops.embedding(torch.tensor([mine]), torch.ones(3, 2))

        stock(17)
        %debug
        p "first", mine
        q
        %pdb on
        own(18)
        p "second", mine
        q
    """
    result = subprocess.run(
        [sys.executable, "-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor"],
        input=textwrap.dedent(session), capture_output=True, text=True, timeout=300, check=False,
        env={**os.environ, "PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path)},
    )  # fmt: skip
    assert "('first', 17)" in result.stdout, result.stdout + result.stderr
    assert "('second', 18)" in result.stdout, result.stdout + result.stderr
