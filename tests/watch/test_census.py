"""The census of a tensor agrees with stock's own questions, whatever its dtype and layout."""

import math

import pytest
import torch

import safeops
from safeops._native import library
from safeops._watch import tape
from tests.support import FLOATS, INF, NAN, misaligned, padded, strided, transposed


def census_of(tensor):
    with safeops.watch():
        value = tape.look(tensor)
        library.settle_tape()
        return {str(found.value): (found.count, found.position) for found in tape.found_in(value)} if value else {}


@pytest.mark.parametrize(
    "layout", [torch.clone, transposed, strided, padded, misaligned, lambda x: x.expand(2, *x.shape)]
)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e5m2])
def test_counts_and_first_positions(dtype, layout, device):
    for shape, planted in [((1,), 1), ((5, 3), 0), ((5, 3), 4), ((7, 33, 41), 9), ((7, 33, 41), 5000)]:
        values = torch.randn(shape)
        places = torch.randperm(math.prod(shape))[:planted]
        values.view(-1)[places] = torch.tensor([NAN, INF, -INF])[torch.randint(3, places.shape)]
        flat = layout(values).flatten()
        kinds = {"nan": flat.isnan(), "inf": flat.isposinf(), "-inf": flat.isneginf()}
        expected = {name: (int(at.sum()), int(at.nonzero()[0])) for name, at in kinds.items() if at.any()}
        assert census_of(layout(values.to(device, dtype))) == expected


@pytest.mark.parametrize("dtype", FLOATS)
def test_operands_are_those_of_the_first_new_nan(dtype, device):
    base, exponent = torch.full((60, 70), 2.0), torch.full((70,), 2)
    base[3, 4], base[41, 9], base[50, 9], exponent = NAN, -3, -5, exponent.index_fill(0, torch.tensor(9), 1) / 2
    weight = torch.ones((), device=device, requires_grad=True)
    base, exponent = transposed(base).to(device, dtype), exponent.to(device)
    with safeops.collect() as faults, safeops.watch():
        (base.pow(exponent)[10:] * weight).sum().backward()
    assert [(fault.position, fault.origin.operands) for fault in faults] == [((41, 9), (-3.0, 0.5))]
