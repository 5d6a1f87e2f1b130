"""save_to writes one whole file for each reported fault, and load and show read it."""

import errno
import os
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import safeops
from safeops._faults import saving
from safeops._saved import showing
from tests.support import NAN, ROOT, assert_equal, fault_of, fields, look_up, run_python


def label_maps():
    labels = torch.arange(4 * 12 * 12).view(4, 12, 12) % 3
    labels[3, 5:7, 2:4] = 255
    return TensorDataset(torch.zeros(4, 3, 12, 12), labels)


def segment(folder, device="cpu"):
    with safeops.guard(save_to=folder):
        for scores, labels in DataLoader(label_maps(), 2):
            F.cross_entropy(scores.to(device), labels.to(device))


def test_a_fault_comes_back_whole(tmp_path, device):
    fault = fault_of(segment, folder := tmp_path / "new" / "fólder $1", device)
    assert [str(path) for path in folder.iterdir()] == [fault.saved_to]
    assert str(fault).endswith(f"\n  file: {fault.saved_to}")
    loaded = safeops.load(fault.saved_to)
    assert (type(loaded), loaded.samples, loaded.shapes) == (type(fault), (3,), {"input": (2, 3, 12, 12)})
    assert {name: getattr(loaded, name) for name in vars(fault)} == vars(fault)
    assert_equal(dict(loaded.tensors), {"target": label_maps()[2:][1]})
    assert_equal(dict(loaded.batch), dict(zip(("batch[0]", "batch[1]"), label_maps()[2:], strict=True)))


def test_the_stored_file_opens():
    fault = safeops.load(ROOT / "tests" / "stored" / "fault.safeops")
    assert fields(fault, "op", "position", "valid", "samples") == ("cross_entropy", (1, 5, 2), range(3), (3,))
    assert_equal(fault.tensors["target"], label_maps()[2:][1])


def test_one_file_for_each_report_in_every_mode(tmp_path, device):
    def twice():
        return [look_up([7], device) for _ in range(2)]

    x = torch.tensor([-1.0], device=device, requires_grad=True)
    with safeops.options(save_to=tmp_path):
        with safeops.collect() as faults:
            twice()
            with safeops.watch():
                x.log().backward()
        faults.append(fault_of(safeops.options(on_fault="defer")(twice)))
        with pytest.warns(safeops.SafeOpsWarning) as caught, safeops.options(on_fault="warn"):
            twice()
        faults.append(caught[0].message.fault)
        with safeops.options(save_to=False):
            assert fault_of(twice).saved_to is None
    assert fault_of(twice).saved_to is None
    assert sorted(map(str, tmp_path.iterdir())) == sorted(fault.saved_to for fault in faults)
    assert [safeops.load(fault.saved_to).origin for fault in faults] == [fault.origin for fault in faults]


def test_a_large_argument_is_cut_down_around_the_offender(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(saving, "MOST_ARGUMENT_BYTES", 4000)
    table = torch.rand(50_000, 8)
    table[40_000, 3] = NAN
    with safeops.options(save_to=tmp_path):
        loaded = safeops.load(fault_of(safeops.embedding, torch.tensor([40_000]), table).saved_to)
    part, (first, _) = loaded.tensors["weight"], loaded.tensors_start
    assert_equal(part, table[first : first + len(part)])
    assert (part.isnan().any(), os.path.getsize(loaded.saved_to) < 8000) == (True, True)
    showing.main(loaded.saved_to, None)
    assert "weight[39998:40003, 0:8], with * on each offender" in capsys.readouterr().out


def fill_the_disk(contents, file):
    file.write(b"PK")
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("why", ["No space left", "Not a directory", "holds 2 of them"])
def test_a_folder_that_takes_no_more_gives_a_warning_and_the_fault(why, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(saving, "MOST_FILES", 2)
    for name in ("a", "b")[: 1 + ("holds" in why)]:
        (tmp_path / f"{name}.safeops").touch()
    if "space" in why:
        monkeypatch.setattr(torch, "save", fill_the_disk)
    before = set(tmp_path.iterdir())
    with safeops.options(save_to=tmp_path / "a.safeops" / "below" if "directory" in why else tmp_path):
        with pytest.warns(RuntimeWarning, match=why):
            assert fault_of(look_up, [7], "cpu").saved_to is None
        saving._warned_of.clear()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert fault_of(look_up, [7], "cpu").value == 7
    assert (set(tmp_path.iterdir()), why in capsys.readouterr().err) == (before, True)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_other_files_are_refused_and_none_runs_code(tmp_path):
    whole, path = (ROOT / "tests" / "stored" / "fault.safeops").read_bytes(), tmp_path / "file"
    for data in (b"", b"text", whole[:100], whole[:-30], whole.replace(b"\xff" + bytes(7), bytes(8))):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="is not a fault that safeops saved"):
            safeops.load(path)
    for contents, text in [
        (torch.ones(2), "is not a fault"),
        ({"safeops_fault_format": 1}, "damaged"),
        ({"safeops_fault_format": 1, "fault": Trap(tmp_path / "ran")}, "is not a fault"),
        ({"safeops_fault_format": 2}, "has format 2, and this safeops reads up to 1"),
    ]:
        torch.save(contents, path)
        with pytest.raises(ValueError, match=text):
            safeops.load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("folder", ["", True, 3])
def test_what_is_no_folder_is_refused(folder):
    with pytest.raises(ValueError, match="save_to cannot be"):
        safeops.guard(save_to=folder)


def test_run_and_show(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch\n"
        "labels = torch.zeros(1, 40, 40, dtype=torch.long)\n"
        "labels[0, :20, :10] = 255\n"
        "torch.nn.functional.cross_entropy(torch.zeros(1, 2, 40, 40), labels)\n"
    )
    result = run_python("-m", "safeops", "run", "--save-to", tmp_path / "faults", script)
    (path,) = (tmp_path / "faults").iterdir()
    assert f"file: {path}" in result.stderr
    shown = run_python("-m", "safeops", "show", path, "--plot")
    assert ("target[0, 0, 0] is 255" in shown.stdout, shown.stdout.count("255*")) == (True, 15), shown.stderr
    red, green, _ = torch.tensor(pytest.importorskip("matplotlib.image").imread(path.with_suffix(".png")))[
        ..., :3
    ].unbind(-1)
    rows, columns = ((red > 0.9) & (green < 0.1)).nonzero().unbind(1)
    assert (rows.max() - rows.min()) / (columns.max() - columns.min()) == pytest.approx(2, rel=0.05)
    with pytest.raises(SystemExit, match="is not a fault"):
        showing.main(str(script), None)
