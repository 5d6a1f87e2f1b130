"""The first seeds of the random calls of safeops' own ops. `make soak` tries many more."""

import pytest

from tests.random_calls.cases import OWN, PROGRAM, Case

CASES_OF_EACH = 60
SEED_STEP = 26  # a constant, so that a new generator leaves the others' calls as they are


@pytest.mark.parametrize("name", [*OWN, PROGRAM])
def test_random_calls(name, device):
    first = [*OWN, PROGRAM].index(name)
    seeds = range(first, first + CASES_OF_EACH * SEED_STEP, SEED_STEP)
    assert {"clean", "faulted"} <= {word for seed in seeds for word in Case(name, seed).run(device)}


@pytest.mark.parametrize("name", ["index_select", "index_copy", "scatter_add", "scatter_reduce_amax", "torch_scatter"])
def test_random_calls_on_a_table_past_the_cache(name):
    assert "clean" in {word for seed in range(6) for word in Case(name, seed, scale="uncached").run("cpu")}


def test_a_gradient_of_so_many_terms_that_their_order_shows():
    assert "stock" in Case("embedding_bag_mean", 532775, scale="large").run("cpu")


@pytest.mark.parametrize(
    ("name", "seed", "way"),
    [
        ("index_fill_tensor", 340422, "eager"),
        ("take_along_dim", 140552, "eager"),
        ("guarded_binary_cross_entropy", 21356, "eager"),
        ("guarded_max_unpool", 339434, "eager"),
        ("guarded_index_fill", 494022, "watched"),
        ("guarded_multinomial", 521, "aot_eager"),
        ("index_put", 14, "inductor"),
    ],
)
def test_rare_cases_of_long_runs(name, seed, way):
    assert {"clean", "faulted"} & set(Case(name, seed, way, "small").run("cpu"))
