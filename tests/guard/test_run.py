"""`python -m safeops run`. Each launch imports torch twice, so each test asks several things."""

import json
import os
import sys
import textwrap

import pytest

from safeops import _run
from tests.support import ROOT, run_python

BAD_CALL = "torch.ones(3)[torch.tensor([5])]"


@pytest.fixture
def script(tmp_path):
    def write(source, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return tmp_path / name

    return write


def test_the_program_sees_nothing_of_it(script, tmp_path):
    script("import sys; sys.customized = True", "sitecustomize.py")
    path = script("""
        import json, sys
        print(json.dumps([__name__, sys.argv, sys.path[0], "torch" in sys.modules, sys.customized, sys.flags.optimize]))
        sys.exit(7)
    """)
    arguments = ["--eager", "-m", "x", "--", "a b"]
    environment = {"PYTHONPATH": f"{ROOT}:{tmp_path}"}
    result = run_python("-O", "-m", "safeops", "run", "--finite=nan", path, *arguments, **environment)
    assert result.returncode == 7, result.stderr
    assert json.loads(result.stdout) == ["__main__", [str(path), *arguments], str(tmp_path), False, True, 1]


def test_a_fault_ends_it_at_the_programs_line(script, tmp_path):
    script(f"import sys, torch\nprint(sys.argv[1:])\n{BAD_CALL}\n")
    result = run_python("-um", "safeops", "run", "-mtrain", "-m", "--help", PYTHONPATH=f"{ROOT}:{tmp_path}")
    assert (result.returncode, result.stdout) == (1, "['-m', '--help']\n")
    assert "safeops.OutOfBoundsError: index: indices[0][0] is 5, outside [-3, 3), on cpu" in result.stderr
    assert "train.py:3 in <module>" in result.stderr


def test_children_options_and_eager(script):
    path = script(f"""
        import safeops, multiprocessing, subprocess, sys, torch

        def fault():
            {BAD_CALL}

        if __name__ == "__main__":
            child = subprocess.run([sys.executable, "-c", "import torch; {BAD_CALL}"])
            forked = multiprocessing.get_context("fork").Process(target=fault)
            forked.start()
            forked.join()
            print(child.returncode, forked.exitcode)
            print(torch.compile(lambda x, i: x[i] + 1, fullgraph=True)(torch.ones(3), torch.tensor([5])).item())
    """)
    result = run_python("-m", "safeops", "run", "--on-fault", "defer", "--eager", path)
    assert (result.returncode, result.stdout.split()) == (1, ["1", "1", "1.0"]), result.stderr
    assert result.stderr.count("a deferred fault was never raised") == 3


@pytest.mark.slow
def test_under_torchrun_with_a_row_sharded_table(script):
    path = script("""
        import torch, torch.distributed as dist
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

        mesh = init_device_mesh("cpu", (2,))
        table = distribute_tensor(torch.arange(8.0)[:, None], mesh, [Shard(0)])

        def look_up(*ids):
            ids = distribute_tensor(torch.tensor(ids), mesh, [Replicate()])
            return torch.nn.functional.embedding(ids, table).full_tensor().flatten().tolist()

        assert look_up(1, 7) == [1, 7]
        try:
            look_up(7, 8)
        except IndexError as fault:
            print(f"{fault.rank}:{fault.position[0]}:{fault.valid.stop} ", end="")
        dist.destroy_process_group()
    """)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = run_python(*launcher, *loopback, "-m", "safeops", "run", path, GLOO_SOCKET_IFNAME="lo")
    assert (result.returncode, sorted(result.stdout.split())) == (0, ["0:1:8", "1:1:8"]), result.stderr


def test_it_needs_a_program():
    result = run_python("-m", "safeops", "run", "--eager")
    assert (result.returncode, "name a script" in result.stderr) == (2, True)


def test_an_empty_folder_name_is_refused():
    result = run_python("-m", "safeops", "run", "--save-to", "", "train.py")
    assert (result.returncode, "--save-to: name a folder" in result.stderr) == (2, True)


def test_a_command_on_the_path(script, tmp_path, monkeypatch):
    script(f'#!/bin/sh\necho "$1"\nexec "{sys.executable}" -c "import torch; {BAD_CALL}"\n', "train").chmod(0o755)
    (tmp_path / "project" / "train").mkdir(parents=True)  # a folder of the same name is no program
    monkeypatch.chdir(tmp_path / "project")
    result = run_python("-m", "safeops", "run", "train", "--help", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert (result.returncode, result.stdout, "OutOfBoundsError" in result.stderr) == (1, "--help\n", True)


def test_what_counts_as_a_command(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script("#!/bin/sh\n", "launch.sh").chmod(0o755)
    script("#!/usr/bin/env python3\n", "tool").chmod(0o755)
    script("print()", "pytest")
    assert [_run._executable(name) for name in ("launch.sh", "tool", "pytest", "missing.py", "-m")] == [
        str(tmp_path / "launch.sh"), None, None, None, None,
    ]  # fmt: skip
    with pytest.raises(SystemExit, match="pytets is neither a file here nor a command on PATH"):
        _run._executable("pytets")
