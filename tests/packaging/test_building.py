"""What a build compiles, and what it leaves in the package. These build a stand-in."""

import json
import re
import subprocess

import pytest

from build_support import package
from build_support.binding import NAME
from build_support.torches import Torch
from tests.packaging import stand_in
from tests.support import run_script

HERE = Torch.installed()
OTHERS = [HERE._replace(version=version, release=version[::-1]) for version in ("3.1.1+cpu", "3.1.0", "3.0.0")]
OPS, GUARD, WATCH, PYTHON = UNITS = [
    f"the binding to torch {HERE.version} ({unit})" for unit in ("ops", "guard", "watch", "python")
]


@pytest.fixture
def root(tmp_path, monkeypatch):
    root = tmp_path / "with a space"
    stand_in.write_sources(root / "csrc")
    stand_in.write_package(root / "safeops")
    monkeypatch.chdir(root)
    return root


@pytest.fixture
def build(root, capfd):
    """Returns what was compiled."""

    def run(*torches):
        package.build(root / package.FOLDER, list(torches or [HERE]), None, [], root)
        return sorted(re.findall(r"\] compiling (.+)", capfd.readouterr().out))

    return run


def bindings(root):
    listed = json.loads((root / package.FOLDER / package.MANIFEST).read_text())["bindings"]
    assert {root / package.FOLDER / name for name in listed} == set(root.glob("safeops/**/_C.*"))
    return {name.removesuffix(f"/{NAME}"): list(releases.values()) for name, releases in listed.items()}


def test_the_loader_takes_what_was_built_and_can_build_it_again(root, build):
    script = "import safeops; print(safeops._C.ANSWER, safeops._loading.binding().why.split()[0])"
    settings = {"PYTHONPATH": "", "SAFEOPS_CACHE_DIR": str(root / "cache")}
    build(OTHERS[0])
    assert run_script(script, **settings).stdout == "42 built\n"
    build()
    assert run_script(script, **settings).stdout == "42 installed\n"


def test_only_what_changed_is_compiled_again(root, build):
    assert build() == ["core/answer.cpp", "cuda/absent.cpp", "runtime/build_info.cpp", *sorted(UNITS)]
    assert build() == []
    (root / "csrc/core/answer.h").touch()
    assert build() == ["core/answer.cpp", OPS]
    (root / "csrc/torch/python/more.cpp").touch()
    assert build() == [PYTHON]
    assert len(build(OTHERS[0])) == len(UNITS)
    assert build() == []


def test_the_releases_of_a_minor_version_share_a_binding(root, build):
    assert sum("the binding" in title for title in build(*OTHERS)) == 2 * len(UNITS)
    assert bindings(root) == {"torch3.0": ["3.0.0"], "torch3.1": ["3.1.0", "3.1.1"]}


def test_another_torchs_binding_stays_until_its_source_changes(root, build):
    build(OTHERS[0])
    build(OTHERS[2])
    assert list(bindings(root)) == ["torch3.0", "torch3.1"]
    (root / "csrc/core/answer.h").write_text(stand_in.SOURCES["core/answer.h"] + "int more();\n")
    build(OTHERS[2])
    assert list(bindings(root)) == ["torch3.0"]


def test_a_failed_build_shows_the_error_and_installs_nothing(root, build, capfd):
    (root / "csrc/torch/launch.cpp").write_text("#error a slip")
    with pytest.raises(subprocess.CalledProcessError):
        build()
    assert "error: #error a slip" in capfd.readouterr().out
    assert not (root / package.FOLDER).exists()
