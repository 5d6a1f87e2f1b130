"""Each device-side assertion in torch has a verdict in device_asserts.json, which scripts/device_asserts.py extends."""

import importlib.util
import json
import runpy
import subprocess
import types
from pathlib import Path

import pytest
import torch

from build_support.toolkit import find_toolkit
from safeops._native import library
from tests.support import ROOT, run_python

SCRIPT = ROOT / "scripts" / "device_asserts.py"
script = types.SimpleNamespace(**runpy.run_path(str(SCRIPT)))
GROUPS = json.loads(script.STORED.read_text())["groups"]

HEADER = """
#include <cassert>
template <class T> __device__ void check(T id) { assert(id >= 0); }
"""
# The header's assertion comes between this file's, and one text is in both, so the order of literals cannot pair them.
SOURCE = """
#include <cstdio>
#include "planted.cuh"
template <class T> __global__ void look_up(const T* ids, int rows, const char* message) {
  assert(ids[0] < rows && "planted");
  check(ids[1]);
  if (ids[2]) printf("no assertion\\n");
  assert(ids[3] != 7);
  T id = ids[4];
  assert(id >= 0);
  if (ids[5]) __assert_fail(message, __FILE__, __LINE__, __func__);
}
template __global__ void look_up(const int*, int, const char*);
template __global__ void look_up(const long*, int, const char*);
"""
PLANTED = {
    ("aten/planted.cu", 'ids[0] < rows && "planted"'),
    ("aten/planted.cu", "ids[3] != 7"),
    ("aten/planted.cu", "id >= 0"),
    ("aten/planted.cu", script.RUN_TIME_TEXT),
    ("aten/planted.cuh", "id >= 0"),
}


@pytest.fixture(scope="module", params=["-rdc=false", "-rdc=true"])
def planted(request, tmp_path_factory):
    """Compressed and for two architectures, as torch's are. Its NVSHMEM kernels are relocatable."""
    if not (toolkit := find_toolkit()) or not importlib.util.find_spec("elftools"):
        pytest.skip("needs a CUDA toolkit and pyelftools")
    folder = tmp_path_factory.mktemp("planted") / "aten"
    folder.mkdir()
    (folder / "planted.cuh").write_text(HEADER)
    (folder / "planted.cu").write_text(SOURCE)
    flags = [request.param, "-Xfatbin=-compress-all", *(f"-gencode=arch=compute_{n},code=sm_{n}" for n in (80, 90))]
    subprocess.run([toolkit.nvcc, "-fatbin", *flags, folder / "planted.cu", "-o", folder / "planted"], check=True)
    return folder / "planted"


def test_each_assertion_has_one_verdict():
    assert script.listed(GROUPS) - script.judged(GROUPS) == set()
    assert len(script.listed(GROUPS)) == sum(len(group["assertions"]) for group in GROUPS)
    for group in GROUPS:
        assert set(group) <= {"file", "assertions", *script.VERDICTS}, group
        assert "excused" not in group or not group.keys() & {"guarded", "not guarded"}, group


def test_reasons_are_sentences():
    for reason in (group[verdict] for group in GROUPS for verdict in ("excused", "not guarded") if verdict in group):
        assert (reason[0].isupper(), reason[-1], len(reason.split()) > 5) == (True, ".", True), reason


def test_the_guard_covers_each_op_that_a_verdict_names():
    named = {op for group in GROUPS for op in group.get("guarded", "").split()}
    assert "gather" in named
    assert named - set(library.GUARDED_OPS) == set()


def test_planted_assertions_are_found_with_their_files(planted):
    assert script.extract([planted]) == PLANTED


def test_a_new_assertion_fails_until_it_has_a_verdict(planted, tmp_path):
    stored, new = tmp_path / "list.json", ("aten/planted.cu", "ids[3] != 7")
    old = sorted(PLANTED - {new} | {("aten/gone.cu", "false")})
    groups = [{"file": file, "assertions": [text], "guarded": "gather"} for file, text in old]
    stored.write_text(json.dumps({"groups": groups}))
    for label, flags in (("new", ["--update"]), ("unjudged", [])):
        result = run_python(SCRIPT, planted, "--list", stored, *flags)
        assert result.returncode == 1
        assert result.stdout.splitlines() == [
            f"{label:8} aten/planted.cu: ids[3] != 7",
            "absent   aten/gone.cu: false",
            "5 assertions, 1 without a verdict",
        ]
    (added,) = (group for group in json.loads(stored.read_text())["groups"] if group not in groups)
    stored.write_text(json.dumps({"groups": [*groups, {**added, "excused": "No data reaches it."}]}))
    assert run_python(SCRIPT, planted, "--list", stored).returncode == 0


def test_a_cpu_build_is_refused(tmp_path):
    result = run_python(SCRIPT, *([tmp_path] if torch.version.cuda else []))
    assert result.returncode == 1
    assert "is not a CUDA build of torch" in result.stderr


@pytest.mark.slow
def test_a_cuda_torch_has_no_assertion_without_a_verdict():
    """The installed one, or else the one that `make test-all` sets up."""
    folders = [Path(torch.__file__).parent] if torch.version.cuda else [*ROOT.glob(".venv-cuda/lib/*/*/torch")]
    if not folders:
        pytest.skip("needs a CUDA build of torch")
    found = script.extract(script.libraries(folders[0]))
    assert any("ScatterGatherKernel" in file for file, _ in found)
    assert found - script.judged(GROUPS) == set(), f"run {SCRIPT.name} {folders[0]} --update, and judge these"
