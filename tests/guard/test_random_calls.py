"""The first seeds of the random calls under the guard, and that they reach all that it guards."""

import contextlib

import pytest
import torch

import safeops
from safeops._native import library
from tests.random_calls.cases import GUARDED, Case

# How many seeds it takes to reach all the ops of a generator that has many.
MANY_KINDS = {f"guarded_{name}": 300 for name in ("sparse_values", "sparse_pattern", "pool_backward", "grouped_mm")}


def words_of(name, seeds, device="cpu", way="eager"):
    return {word for seed in seeds for word in Case(name, seed, way, "small").run(device)}


@pytest.mark.parametrize("name", GUARDED)
def test_random_calls(name, device):
    if device == "cuda":
        pytest.skip("the generators follow what stock takes and refuses on the CPU")
    assert {"clean", "faulted"} <= words_of(name, range(40), device) | words_of(name, range(40, 45), device, "watched")


@pytest.mark.parametrize("name", ["guarded_assign", "guarded_multi_margin_loss", "scatter_softmax"])
def test_compiled(name):
    assert "in one graph" in words_of(name, range(3), way="aot_eager")


@pytest.mark.parametrize("name", ["guarded_one_hot", "guarded_gather"])
def test_a_bad_index_that_reaches_stock_fails_its_case(name, monkeypatch):
    seeds = [seed for seed in range(40) if "faulted" in words_of(name, [seed])]
    assert seeds
    monkeypatch.setattr(safeops, "guard", lambda **_: contextlib.nullcontext())
    for seed in seeds:
        with pytest.raises(AssertionError):
            words_of(name, [seed])


def test_every_guarded_overload_has_a_generator():
    """A new rule fails this until some generator calls each of its overloads, and gives its op a fault."""
    guarded = library.guarded_overloads()
    missing = {each["name"] for each in guarded} | {f"fault of {each['op']}" for each in guarded}
    config = torch.profiler._ExperimentalConfig(capture_overload_names=True)
    for name in GUARDED:
        with torch.autograd.profiler.profile(use_kineto=True, experimental_config=config) as profile:
            missing -= words_of(name, range(MANY_KINDS.get(name, 60)))
        missing -= {f"{event.name()}.{event.overload_name()}".rstrip(".") for event in profile.kineto_results.events()}
    assert not missing
