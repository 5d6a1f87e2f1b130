"""Building, installing, and loading a build beside another torch."""

import importlib.metadata
import re
import runpy
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch

import safeops
from build_support.release.pythons import Python
from build_support.toolkit import ToolkitError, chosen_toolkit, find_toolkit, gencode_flags
from build_support.versions import NEWEST_PYTHON, OLDEST_PYTHON, OLDEST_TORCH, TORCH_RELEASES, numbers
from safeops._loading import diagnosis
from tests.support import ROOT, run_python, run_script

CUDA_PYTHON = ROOT / ".venv-cuda" / "bin" / "python"
INSTALLS_TORCH = r"Successfully installed .*\btorch-\d"  # with -v, also in the isolated build
CUDA_TENSOR = """
    import sys, torch, safeops
    print(safeops.__file__)
    # A real tensor that says it is on a GPU. Its memory is never touched.
    def on_cuda(dtype):
        storage = torch._C._construct_storage_from_data_pointer(4096, torch.device("cuda", 0), 8)
        layout = {"size": (1,), "stride": (1,), "storage_offset": 0, "nbytes": 8, "dtype": dtype}
        return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata({**layout, "device": storage.device}, storage)
    safeops.gather(on_cuda(torch.float64), 0, on_cuda(torch.int64), out=on_cuda(torch.float64))
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A copy of the checkout that was never built. The test runs outside it."""
    monkeypatch.chdir(tmp_path)
    unwanted = shutil.ignore_patterns(".*", "build", "dist", "_lib", "*.so", "*.egg-info", "__pycache__", "shared")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=unwanted)


def with_torch(folder, text):
    (folder / "torch.py").write_text(text)
    return {"PYTHONPATH": str(folder)}


def build_sdist(source, monkeypatch):
    with monkeypatch.context() as inside:
        inside.chdir(source)
        script = "from build_support import backend; backend.build_sdist('..')"
        result = run_script(script, **with_torch(source.parent, "raise SystemExit('the sdist needs no torch')"))
    (source.parent / "torch.py").unlink()
    assert result.returncode == 0, result.stderr
    return source.parent / f"safeops-{safeops.__version__}.tar.gz"


def pip_install(python, *arguments, **environment):
    result = run_python("-m", "pip", "--python", python, "install", "-v", *arguments, PYTHONPATH="", **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    info = run_python("-m", "safeops", "info", python=python, PYTHONPATH="", CUDA_VISIBLE_DEVICES="")
    assert info.returncode == 0, info.stdout + info.stderr
    return result.stdout + result.stderr, info.stdout


def test_architectures():
    toolkit = find_toolkit()
    assert gencode_flags(toolkit.architectures("8.0 9.0+PTX")) == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90,code=sm_90",
        "-gencode=arch=compute_90,code=compute_90",
    ]
    assert toolkit.architectures(None)[-1].endswith("+PTX")
    with pytest.raises(ToolkitError, match=r"cannot build safeops for '3\.5'; choose from"):
        toolkit.architectures("3.5")


def test_the_cuda_switch(monkeypatch):
    monkeypatch.setattr("build_support.toolkit.find_toolkit", lambda: None)
    for value in ("", "0"):
        monkeypatch.setenv("SAFEOPS_CUDA", value)
        assert chosen_toolkit() is None
    for value, message in (("1", "no CUDA toolkit"), ("yes", "must be 0, 1 or unset")):
        monkeypatch.setenv("SAFEOPS_CUDA", value)
        with pytest.raises(ToolkitError, match=message):
            chosen_toolkit()


def test_beside_a_gpu_a_missing_toolkit_is_no_silent_cpu_build(monkeypatch):
    monkeypatch.setattr("build_support.toolkit.find_toolkit", lambda: None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.delenv("SAFEOPS_CUDA", raising=False)
    with pytest.raises(SystemExit, match="sees a GPU, but no CUDA toolkit"):
        runpy.run_path(str(ROOT / "setup.py"))


def test_the_build_refuses_an_old_torch_rather_than_replace_it(tmp_path):
    result = run_python(ROOT / "setup.py", "--version", **with_torch(tmp_path, "__version__ = '2.9.1+cu128'"))
    assert result.returncode == 1
    assert "torch 2.9.1+cu128 is too old. Upgrade it first" in result.stderr


def test_every_place_names_the_same_versions():
    project = (ROOT / "pyproject.toml").read_text()
    assert f'dependencies = ["torch>={OLDEST_TORCH}", "ninja"]' in project
    assert TORCH_RELEASES[0] == f"{OLDEST_TORCH}.0"
    assert ", ".join(TORCH_RELEASES) in (ROOT / "docs" / "installing.md").read_text()
    assert numbers(OLDEST_TORCH) == diagnosis.OLDEST_TORCH
    assert f'requires-python = ">={OLDEST_PYTHON}"' in project
    claimed = re.findall(r"Python :: (3\.\d+)", project)
    assert (claimed[0], claimed[-1]) == (OLDEST_PYTHON, NEWEST_PYTHON)
    assert f"\n## {safeops.__version__}" in (ROOT / "CHANGELOG.md").read_text()


def test_the_sdist_holds_all_that_a_build_and_the_tests_need(source, monkeypatch):
    folders = ("csrc", "build_support", "safeops", "tests", "examples", "benchmarks", "scripts", "docs")
    needed = {path for folder in folders for path in (source / folder).rglob("*.*")}
    needed |= {source / name for name in ("setup.py", "pyproject.toml", "pytest_safeops.py", "README.md", "LICENSE")}
    (source / "safeops" / "_lib").mkdir()
    (source / "safeops" / "_lib" / "manifest.json").touch()
    with tarfile.open(build_sdist(source, monkeypatch)) as archive:
        held = {source / name.partition("/")[2] for name in archive.getnames()}
        metadata = archive.extractfile(f"safeops-{safeops.__version__}/PKG-INFO").read().decode()
    assert needed - held == set()
    assert source / "safeops" / "_lib" / "manifest.json" not in held
    assert "License-Expression: MIT" in metadata


def test_the_wheel_script_labels_a_build_from_the_sdist(source, tmp_path, monkeypatch):
    (source / "PKG-INFO").touch()
    monkeypatch.chdir(source)
    script = f"from build_support.release import wheels; print(wheels._settings(wheels.Path({str(tmp_path)!r}), 'cpu'))"
    (tmp_path / "extra.cfg").write_text(run_script(script).stdout)
    run_python("setup.py", "egg_info", SAFEOPS_CUDA="0", DIST_EXTRA_CONFIG=str(tmp_path / "extra.cfg"))
    assert f"Version: {safeops.__version__}+cpu\n" in (tmp_path / "safeops.egg-info" / "PKG-INFO").read_text()


def test_the_widest_instruction_set_is_the_one_that_torch_finds():
    found = torch.backends.cpu.get_cpu_capability().lower()
    assert safeops._C.instruction_set() == (found if found.startswith("avx") else "baseline")


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_narrower_instruction_sets(capability):
    chosen = "row_widths or in_registers or wide_rows"
    chosen += " or 16_bit or agrees_with_isfinite" if capability == "default" else ""
    tests = ["-k", chosen, "--devices=cpu", ROOT / "tests"]
    script = "import sys, pytest, safeops; print(safeops._C.instruction_set()); sys.exit(pytest.main(sys.argv[1:]))"
    result = run_python("-c", script, *tests, ATEN_CPU_CAPABILITY=capability)
    assert result.returncode == 0, result.stdout
    has_avx2 = capability == "avx2" and safeops._C.instruction_set() != "baseline"
    assert result.stdout.split()[0] == ("avx2" if has_avx2 else "baseline")


@pytest.mark.slow
def test_this_build_under_a_cuda_torch():
    result = run_python("-m", "tests.under_cuda_torch", python=CUDA_PYTHON)
    assert result.stdout.strip() == "all held", result.stderr


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("way", ["folder", "editable", "sdist", "git"])
def test_pip_installs_beside_the_users_torch(way, source, tmp_path, monkeypatch):
    arguments, expected = [source], f"{safeops.__version__}+cpu"
    if way == "editable":
        arguments = ["--editable", source]
    elif way == "sdist":
        arguments, expected = [build_sdist(source, monkeypatch)], safeops.__version__
    elif way == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Copy"]):
            subprocess.run(["git", "-C", source, *command], check=True, capture_output=True)
        arguments = [f"git+{source.as_uri()}"]
    python = Python.at(sys.executable).clean_environment(tmp_path)
    log, info = pip_install(python, *arguments, SAFEOPS_CUDA="0", CXXFLAGS="-O0")
    assert "building for the CPU only" in log
    assert not re.search(INSTALLS_TORCH, log)
    assert re.search(rf"Successfully installed ninja-\S+ safeops-{re.escape(expected)}\n", log)
    assert "installed with safeops" in info
    assert f"{torch.__version__}, " in info
    assert str(source if way == "editable" else tmp_path / "venv") in info.splitlines()[0]


@pytest.mark.slow
@pytest.mark.network
def test_pip_installs_where_there_is_no_torch_yet(source, tmp_path):
    run_python("-m", "venv", "--without-pip", tmp_path / "venv").check_returncode()
    pin = tmp_path / "constraints.txt"  # the torch that pip has in its cache
    pin.write_text(f"torch=={importlib.metadata.version('torch').partition('+')[0]}")
    settings = {"PIP_CONSTRAINT": str(pin), "PIP_BUILD_CONSTRAINT": str(pin), "SAFEOPS_CUDA": "0", "CXXFLAGS": "-O0"}
    log, info = pip_install(tmp_path / "venv" / "bin" / "python", "--no-compile", source, **settings)
    assert re.search(INSTALLS_TORCH, log)
    assert f"{safeops.__version__}+cpu in" in info


@pytest.mark.slow
@pytest.mark.network
def test_a_cpu_build_refuses_a_cuda_tensor(source, tmp_path):
    python = Python.at(CUDA_PYTHON).clean_environment(tmp_path)
    pip_install(python, source, SAFEOPS_CUDA="0", CXXFLAGS="-O0")
    refused = run_script(CUDA_TENSOR, python=python, PYTHONPATH="")
    assert refused.stdout.startswith(str(tmp_path / "venv"))
    assert "built for the CPU only. Install a CUDA wheel" in refused.stderr
