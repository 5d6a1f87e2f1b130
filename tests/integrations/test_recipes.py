"""The examples that need a training framework. The manual's own run in tests/packaging/test_docs.py."""

import re
import runpy

import pytest

from tests.support import ROOT, run_script


@pytest.mark.parametrize("name", ["with_lightning", "with_trainer"])
def test_the_example_lists_its_bad_samples(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert sorted(re.findall(r"^  train, sample (\d+): ", capsys.readouterr().err, re.MULTILINE)) == ["23", "7"]


def test_no_framework_is_needed_until_its_callback_is_imported():
    result = run_script("""
        import sys
        absent = "transformers accelerate peft lightning pytorch_lightning torchmetrics onnx onnxscript".split()
        sys.modules.update(dict.fromkeys(absent))
        import torch, safeops, safeops.integrations
        safeops.revert(safeops.convert(torch.nn.Embedding(2, 2)), all_modules=True)
        for name in ("transformers", "lightning"):
            try:
                __import__(f"safeops.integrations.{name}")
            except ModuleNotFoundError as error:
                print(error.name.partition(".")[0])
    """)
    assert result.stdout.split() == ["transformers", "lightning"], result.stderr
