"""The first seeds of the random calls. `make soak` tries many more."""

import pytest

from tests.random_calls.compare import NAMES, try_call

CASES_OF_EACH = 60


@pytest.mark.parametrize("name", NAMES)
def test_random_calls(name, device):
    seeds = range(NAMES.index(name), CASES_OF_EACH * len(NAMES), len(NAMES))
    assert {name, "clean", "faulted"} <= {word for seed in seeds for word in try_call(seed, device)}
