"""A child of multiprocessing inherits an open guard, however it is started. Each child here costs an import."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import safeops
from safeops._guard import switch
from safeops._native import library
from tests.support import fault_of, fields, run_script

initialized = []  # in a worker


def state():
    return switch.is_on(), library.on_fault, library.finite


class StateThenFault(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, number):
        return torch.ones(3)[torch.tensor([0, 7])] if number else (*state(), initialized)


def initialize(worker):
    initialized.append(worker)


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_keeps_the_guard_and_the_options_that_it_started_under(start_method):
    loader = DataLoader(
        StateThenFault(),
        batch_size=None,
        num_workers=1,
        collate_fn=tuple,
        timeout=120,
        worker_init_fn=initialize,
        multiprocessing_context=start_method,
        persistent_workers=True,
    )

    def epoch(batches):
        assert next(batches) == (True, "defer", "nan", [0])
        fault = fault_of(next, batches)
        assert fields(fault, "op", "position", "value", "valid") == ("index", (1,), 7, range(-3, 3))

    with safeops.guard(on_fault="defer"), safeops.options(finite="nan"):
        epoch(iter(loader))
    epoch(iter(loader))


def test_only_a_child_that_starts_inside_the_block_is_guarded():
    result = run_script("""
        import multiprocessing, os, safeops
        from concurrent.futures import ProcessPoolExecutor

        def has_safeops(start_method):
            with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
                return pool.submit(eval, "'safeops' in __import__('sys').modules").result()

        assert not has_safeops("forkserver")  # which starts the server
        environment, start_method = dict(os.environ), multiprocessing.get_start_method(allow_none=True)
        with safeops.guard():
            assert has_safeops("forkserver")
            assert (dict(os.environ), multiprocessing.get_start_method(allow_none=True)) == (environment, start_method)
        assert not has_safeops("forkserver")
        assert not has_safeops("spawn")
    """)
    assert result.returncode == 0, result.stderr


def in_a_spawned_child(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def test_a_child_passes_the_guard_on():
    with safeops.guard(finite="all"):
        assert in_a_spawned_child(in_a_spawned_child, state) == (True, "raise", "all")
