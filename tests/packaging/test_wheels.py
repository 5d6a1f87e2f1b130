"""scripts/build_wheels.py. `make test-wheel` builds and verifies a real wheel."""

import runpy
import sys
import sysconfig
import zipfile

import pytest
import torch

from build_support import package
from build_support.release import verify
from build_support.release.cache import cached, from_conda_forge
from build_support.release.process import ReleaseError, run
from build_support.release.pythons import Python
from build_support.release.toolkits import get_toolkit
from build_support.release.tools import Tools
from build_support.toolkit import find_toolkit
from build_support.versions import torch_releases
from safeops import _C
from safeops._loading.installation import KERNELS
from tests.support import ROOT, run_python, run_script

SCRIPT = ROOT / "scripts" / "build_wheels.py"
NAME = "safeops-0.1.0+cu128-cp311-cp311-manylinux_2_28_x86_64.whl"
THIS_PYTHON = sysconfig.get_python_version()
TORCHES = ["2.12.0", "2.12.1", "2.13.0+cpu"]
BINDINGS = [f"safeops/_lib/torch{minor}/_C.cpython-311-x86_64-linux-gnu.so" for minor in ("2.12", "2.13")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--cuda cpu cu128", "'cu128' is not a CUDA version"),
        ("--cuda cpu 11.8", "CUDA 11.8 is too old"),
        ("--cuda cpu 12.7", "CUDA 12.7 is not installed, and getting it from conda-forge takes micromamba"),
        ("--cuda cpu --python 3.9", "Python 3.9 is too old"),
        ("--cuda cpu --python no-such-python", "asking no-such-python for its version failed"),
        ("--cuda cpu --torch 2.9.1", "torch 2.9.1 will not do"),
    ],
)
def test_what_cannot_be_had_is_known_before_any_build(arguments, message, tmp_path):
    folders = ["--cache", tmp_path, "--output", tmp_path]
    result = run_python(SCRIPT, *arguments.split(), *folders, PATH=str(tmp_path), MAMBA_EXE="")
    assert result.returncode == 2
    assert message in result.stderr
    assert "building" not in result.stdout


@pytest.mark.network  # for auditwheel, where it is not installed
def test_a_failed_build_is_in_the_table_and_leaves_no_wheel(tmp_path):
    arguments = ["--cuda", "cpu", "--torch", "installed", "--output", tmp_path]
    result = run_python(SCRIPT, *arguments, PIP_NO_INDEX="1", PIP_FIND_LINKS=str(tmp_path))
    assert result.returncode == 1
    assert "FAILED: the build failed" in result.stdout
    assert "setuptools" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_an_installed_toolkit_is_preferred(tmp_path):
    assert get_toolkit(find_toolkit().release, None, tmp_path) == find_toolkit()
    assert list(tmp_path.iterdir()) == []


def test_a_download_that_broke_off_is_done_again_and_then_kept(tmp_path):
    folder = tmp_path / "toolkit"

    def fill(name, then):
        folder.mkdir()
        (folder / name).touch()
        run("filling", then)

    with pytest.raises(ReleaseError, match="filling failed"):
        cached(folder, "it", lambda: fill("half", "false"))
    for name in ("whole", "again"):
        cached(folder, "it", lambda name=name: fill(name, "true"))
    assert [path.name for path in folder.glob("[a-z]*")] == ["whole"]


def test_a_micromamba_that_is_only_a_shell_function(tmp_path, monkeypatch):
    program = tmp_path / "elsewhere"
    program.write_text('#!/bin/sh\n/bin/mkdir "$4" && echo "$@" > "$4/asked"')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("MAMBA_EXE", str(program))
    folder = from_conda_forge(tmp_path / "python", "Python", "python=3.12")
    assert (folder / "asked").read_text().endswith("conda-forge python=3.12\n")


def wheel_of(folder, name=NAME, more=(), less=()):
    files = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("safeops/**/*.py")} | {"pytest_safeops.py"}
    files |= {f"safeops/_lib/{path.relative_to(ROOT)}" for path in package.binding_sources()}
    files |= {"safeops/py.typed", "safeops/_lib/libsafeops.so", "safeops/_lib/manifest.json", *BINDINGS}
    with zipfile.ZipFile(folder / name, "w") as archive:
        for file in (files | set(more)) - set(less):
            archive.writestr(file, "")
    return folder / name


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ({"name": NAME.replace("manylinux_2_28", "linux")}, "is not tagged"),
        ({"name": NAME.replace("+cu128", "+cpu")}, "is not tagged"),
        ({"more": ["safeops.libs/libcuda-1a2b.so.1"]}, "no other library"),
        ({"less": ["safeops/_lib/libsafeops.so"]}, "must hold our kernels"),
        ({"less": BINDINGS[:1]}, "a binding for each of torch 2.12, 2.13"),
        ({"less": ["safeops/_lib/csrc/core/checks.h"]}, "lacks safeops/_lib/csrc/core/checks.h"),
        ({"less": ["safeops/_ops/gather.py"]}, "lacks safeops/_ops/gather.py"),
        ({"less": ["pytest_safeops.py"]}, "lacks pytest_safeops.py"),
    ],
)
def test_a_flawed_wheel_is_refused(flaw, message, tmp_path):
    verify.check_file(wheel_of(tmp_path), "cu128", TORCHES)
    with pytest.raises(ReleaseError, match=message):
        verify.check_file(wheel_of(tmp_path, **flaw), "cu128", TORCHES)


def test_a_large_wheel_is_refused(tmp_path):
    with zipfile.ZipFile(wheel_of(tmp_path), "a") as archive:
        archive.writestr("safeops/ballast", bytes(30_000_000))
    with pytest.raises(ReleaseError, match="the limit is 30"):
        verify.check_file(tmp_path / NAME, "cu128", TORCHES)


@pytest.mark.network  # for cuobjdump, where it is not installed
def test_the_embedded_architectures_are_those_of_the_build(tmp_path):
    embedded = verify.embedded_architectures(KERNELS, Tools.get(tmp_path))
    assert sorted(embedded) == sorted(_C.CUDA_ARCHITECTURES.split()) != []


def test_a_clean_environment_has_torch_and_nothing_of_ours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = Python.at(sys.executable)
    script = "import importlib.util as u; print(*(bool(u.find_spec(n)) for n in 'torch sympy safeops pytest'.split()))"
    assert (
        run_script(script, python=base.clean_environment(tmp_path), PYTHONPATH="").stdout == "True True False False\n"
    )
    assert torch.__version__.startswith(base.torch)


@pytest.mark.parametrize(
    ("arguments", "matrix"),
    [
        ("", [f"{THIS_PYTHON}:2.{minor}" for minor in (11, 12, 13, 14)] + ["3.10:2.11", "3.13:2.14"]),
        ("--torch 2.12 2.14.0", [f"{THIS_PYTHON}:2.12", f"{THIS_PYTHON}:2.14.0"]),
        ("--wheel safeops-0.1.0+cu130-cp312-cp312.whl", ["3.12:2.11", "3.12:2.12", "3.12:2.13", "3.12:2.14"]),
    ],
)
def test_what_compat_runs_on(arguments, matrix, tmp_path, monkeypatch):
    (tmp_path / "safeops-0.1.0+cu130-cp312-cp312.whl").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["compat.py", *arguments.split()])
    monkeypatch.setattr("sys.path", list(sys.path))
    assert runpy.run_path(str(ROOT / "scripts" / "compat.py"))["parse_arguments"]().matrix == matrix


def test_a_minor_version_stands_for_its_releases():
    assert [torch_releases(name) for name in ("2.12", "2.12.0", "2.1")] == [["2.12.0", "2.12.1"], ["2.12.0"], ["2.1"]]
