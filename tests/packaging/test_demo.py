"""The bugs from the field that the demo tells of."""

import math

import pytest

from safeops import _demo
from tests.support import fields, run_python


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        (_demo.unlabelled_pixels, ("embedding", "input", (2, 17, 40), "semseg.class_emb", 14 * 16)),
        (_demo.rare_edge, ("scatter_add", "index", (273, 0), "", 8)),
        (_demo.nan_in_a_row, ("embedding", "weight", (42, 7), "class_emb")),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_one_bad_batch_is_caught_and_training_goes_on(story, expected, device):
    losses, faults = story(device)
    (step, fault), *others = faults.items()
    assert (step, others) == (11, [])
    assert fields(fault, "op", "argument", "position", "module", "count")[: len(expected)] == expected
    assert fault.call_site.filename == _demo.__file__
    assert len(losses) == 19
    assert all(map(math.isfinite, losses))
    assert min(losses[10:]) < min(losses[:10])


def test_the_command():
    result = run_python("-m", "safeops", "demo")
    assert result.returncode == 0, result.stderr
    assert (result.stdout.count("OutOfBoundsError:"), result.stdout.count("NonFiniteError:")) == (2, 1)
    assert result.stdout.count("step 20: loss") == 3
