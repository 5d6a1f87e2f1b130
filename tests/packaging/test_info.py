"""`safeops info`, and what each kind of broken installation says."""

import shutil
from pathlib import Path

import pytest
import torch

import safeops
from safeops import _info, _loading
from safeops._loading import diagnosis, installation
from safeops._self_test import self_test
from tests.packaging.stand_in import TORCH
from tests.support import run_python, run_script

KERNELS, MANIFEST = "safeops/_lib/libsafeops.so", "safeops/_lib/manifest.json"
FOR_PYTHON_39 = '{"source": "", "bindings": {"torch2.11/_C.cpython-39-x86_64-linux-gnu.so": {"": "2.11.0"}}}'
BROKEN = {
    "never built": ({"setup.py": ""}, "build it first with `pip install -e .` or `make build`"),
    "no extension": ({}, "has no compiled extension in"),
    "another Python": ({KERNELS: installation.KERNELS, MANIFEST: FOR_PYTHON_39}, "was built for another Python"),
    "damaged": ({KERNELS: "junk", MANIFEST: FOR_PYTHON_39}, "file too short\nThe file may be damaged"),
    "damaged manifest": ({KERNELS: installation.KERNELS, MANIFEST: "junk"}, "(char 0)\nThe file may be damaged"),
    "old torch": ({"torch.py": TORCH.format("2.9.1+cu128", "")}, "needs torch 2.11 or later, and this is 2.9.1+cu128"),
    "no torch": ({"torch.py": "raise ModuleNotFoundError(name='torch')"}, "needs torch, which is not installed"),
    "not torch": ({"torch.py": ""}, "torch.py is not PyTorch. Move it away"),
    "broken torch": ({"torch.py": "raise OSError('no libcudnn')"}, "needs torch, which does not import (no libcudnn)"),
}


@pytest.fixture
def unbuilt(tmp_path, monkeypatch):
    shutil.copytree(Path(safeops.__file__).parent, tmp_path / "safeops", ignore=shutil.ignore_patterns("_lib"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("files", "advice"), BROKEN.values(), ids=BROKEN)
def test_a_broken_installation_says_what_to_do(files, advice, unbuilt, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (unbuilt / "safeops" / "_lib").mkdir()
    for name, content in {"torch.py": TORCH.format("2.11.0a0+git", ""), **files}.items():
        (unbuilt / name).write_bytes(content.read_bytes() if isinstance(content, Path) else content.encode())
    imported = run_script("try: import safeops\nexcept ImportError as error: print(error)")
    assert advice in imported.stdout
    for command in ("info", "build"):
        info = run_python("-m", "safeops", command)
        assert (info.returncode, info.stderr) == (1, "")
        assert f"{safeops.__version__} in {unbuilt}" in info.stdout
        assert "DOES NOT LOAD" in info.stdout
        assert advice in info.stdout


def test_the_folder_that_an_uninstalled_torch_left_behind(unbuilt):
    (unbuilt / "torch" / "lib").mkdir(parents=True)
    info = run_python("-S", "-m", "safeops", "info", PYTHONPATH="")  # without site-packages, whose torch would win
    assert (info.returncode, info.stderr) == (1, "")
    assert f"{unbuilt / 'torch'} is not PyTorch" in info.stdout


def test_the_console_script_describes_a_tree_that_was_never_built(unbuilt):
    script = unbuilt / "bin" / "safeops"
    script.parent.mkdir()
    script.write_text("from safeops.__main__ import main")
    info = run_python(script, "info", PYTHONPATH=str(unbuilt))
    assert info.returncode == 1
    assert f"torch      {torch.__version__}" in info.stdout
    assert "build it first" in info.stdout


def test_another_programs_info_command_gets_the_import_error(unbuilt):
    (unbuilt / "torch.py").write_text(TORCH.format("2.9.1", ""))
    (unbuilt / "mysafeops").mkdir()
    (unbuilt / "mysafeops" / "__init__.py").write_text("import safeops")
    for arguments in (["-m", "mysafeops", "info"], ["mysafeops/__init__.py", "info"], ["-m", "safeops", "demo"]):
        result = run_python(*arguments, PYTHONPATH=str(unbuilt))
        assert (result.stdout, "ImportError: safeops needs torch" in result.stderr) == ("", True)


@pytest.mark.parametrize(
    ("complaint", "cause"),
    [
        ("libstdc++.so.6: version `GLIBCXX_3.4.30' not found", "newer C or C++ library"),
        ("libsafeops.so: wrong ELF class", "for another kind of machine"),
    ],
)
def test_the_loaders_complaint_is_kept_and_explained(complaint, cause):
    message = diagnosis.why_not_loaded(OSError(complaint))
    assert complaint in message
    assert cause in message


def test_info(capsys):
    assert _info.main() == 0
    report = capsys.readouterr().out
    for fact in (torch.__version__, safeops._C.CUDA_ARCHITECTURES, safeops._C.instruction_set()):
        assert fact in report
    assert f"binding    {safeops._C.__file__}\n           {_loading.binding().why}\n" in report
    assert report.count("self-test passed") == 1 + torch.cuda.device_count()


def test_the_self_test_passes_and_leaves_no_setting_behind(device):
    self_test(device)
    with pytest.raises(safeops.OutOfBoundsError):
        safeops.one_hot(torch.tensor([2], device=device), 2)


@pytest.mark.parametrize(
    ("op", "broken", "complaint"),
    [
        ("gather", lambda *arguments: torch.gather(*arguments) + 1, "gather differs"),
        ("embedding", lambda ids, table: table[ids % len(table)], "raised no OutOfBoundsError"),
    ],
)
def test_info_fails_on_a_broken_kernel(op, broken, complaint, monkeypatch, capsys):
    monkeypatch.setattr(safeops, op, broken)
    assert _info.main() == 1
    assert complaint in capsys.readouterr().out


@pytest.mark.simulator
def test_a_build_that_does_not_fit_the_gpu_or_its_driver():
    # In a new process, since a device's channel is opened only once.
    result = run_script("""
        import torch, safeops
        from tests.simulator.device import simulator

        NO_KERNEL_IMAGE, UNSUPPORTED_PTX = 209, 222
        with simulator().installed(device=1) as sim:
            for driver, status in (0, 0), (11080, 0), (99000, NO_KERNEL_IMAGE), (99000, UNSUPPORTED_PTX), (99000, 0):
                sim._c.sim_install_driver(driver, status)
                try:
                    print(safeops.gather(torch.arange(3), 0, torch.tensor([2])).item())
                except RuntimeError as error:
                    print(error)
    """)
    assert result.returncode == 0, result.stderr
    no_driver, old_driver, no_code, new_ptx, mended = result.stdout.splitlines()
    assert "there is no NVIDIA driver" in no_driver
    assert f"uses CUDA {safeops._C.CUDA_VERSION}" in old_driver
    assert "supports only CUDA 11.8. Update the driver" in old_driver
    assert "no code for cuda:1 (compute capability 9.0)" in no_code
    assert "TORCH_CUDA_ARCH_LIST=9.0" in no_code
    assert "cannot compile its PTX" in new_ptx
    assert mended == "2"
