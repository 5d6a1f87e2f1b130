"""Building, and loading a build beside another torch."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from build_support.extension import chosen_toolkit
from build_support.toolkit import ToolkitError, find_toolkit, gencode_flags
from tests.support import ROOT, run_python, run_script

CUDA_PYTHON = ROOT / ".venv-cuda" / "bin" / "python"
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
    monkeypatch.setattr("build_support.extension.find_toolkit", lambda: None)
    for value in ("", "0"):
        monkeypatch.setenv("SAFEOPS_CUDA", value)
        assert chosen_toolkit() is None
    for value, message in (("1", "no CUDA toolkit"), ("yes", "must be 0, 1 or unset")):
        monkeypatch.setenv("SAFEOPS_CUDA", value)
        with pytest.raises(ToolkitError, match=message):
            chosen_toolkit()


def test_a_tree_that_was_never_built(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "safeops", tmp_path / "safeops", ignore=shutil.ignore_patterns("*.so"))
    monkeypatch.chdir(tmp_path)
    assert "build it first" in run_script("import safeops").stderr


def test_the_baseline_instruction_set():
    tests = ["-k", "row_widths or 16_bit or agrees_with_isfinite", "--devices=cpu", ROOT / "tests"]
    script = "import sys, pytest, safeops; print(safeops._C.instruction_set()); sys.exit(pytest.main(sys.argv[1:]))"
    result = run_python("-c", script, *tests, ATEN_CPU_CAPABILITY="default")
    assert (result.returncode, result.stdout.split()[0]) == (0, "baseline"), result.stdout


@pytest.mark.slow
def test_this_build_under_a_cuda_torch():
    result = run_python("-m", "tests.under_cuda_torch", python=CUDA_PYTHON)
    assert result.stdout.strip() == "all held", result.stderr


@pytest.mark.slow
def test_pip_builds_for_the_cpu_and_says_so(tmp_path, monkeypatch):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAFEOPS_CUDA", "0")
    command = [sys.executable, "-m", "pip", "wheel", "-v", "--no-deps", source]
    built = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    assert built.returncode == 0, built.stdout
    assert "building for the CPU only" in built.stdout
    assert "Collecting torch" not in built.stdout
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    assert (tmp_path / "safeops" / "py.typed").exists()
    assert run_python("-m", "safeops", "demo").returncode == 0
    refused = run_script(CUDA_TENSOR, python=CUDA_PYTHON)
    assert refused.stdout.startswith(str(tmp_path))
    assert "built for the CPU only" in refused.stderr
