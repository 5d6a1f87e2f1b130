"""Random calls with planted offenders, against a plain NumPy reference: results, and every field."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import safeops
from tests.support import FLOATS, INF, NAN, misaligned, padded, strided, transposed, whole_numbers

seeded = settings(
    max_examples=50, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered")
sizes = st.sampled_from([1, 2, 3, 8])


class Maker:
    """Draws tensors, in any layout, with a few offenders or none."""

    def __init__(self, data, device):
        self.draw, self.device = data.draw, device
        torch.manual_seed(self.draw(st.integers(0, 1000)))
        self.dtype = self.draw(st.sampled_from(FLOATS))

    def shape(self, least=1, most=3):
        return self.draw(st.lists(sizes, min_size=least, max_size=most))

    def values(self, shape, offenders=(NAN, INF, -INF)):
        return self._finish(whole_numbers(shape, self.dtype), offenders)

    def indices(self, shape, size, dtypes=(torch.int64,)):
        index = torch.randint(size, shape, dtype=self.draw(st.sampled_from(dtypes)))
        return self._finish(index, [size, -size - 1, -size, -1, -100, 255, torch.iinfo(index.dtype).min])

    def _finish(self, tensor, offenders):
        for _ in range(self.draw(st.sampled_from([0, 0, 1, 3])) if offenders else 0):
            tensor.view(-1)[self.draw(st.integers(0, tensor.numel() - 1))] = self.draw(st.sampled_from(offenders))
        return self.draw(st.sampled_from([torch.clone, transposed, strided, padded, misaligned]))(
            tensor.to(self.device)
        )


def array(tensor):
    return (tensor.double() if tensor.is_floating_point() else tensor).cpu().numpy().copy()


def index_fault(name, index, valid, dim, ignored=None):
    bad = [(at, int(value)) for at, value in np.ndenumerate(index) if int(value) not in valid and value != ignored]
    values = [value for _, value in bad]
    return bad and fault(
        safeops.OutOfBoundsError, name, bad, index.size, valid=valid, dim=dim, lowest=min(values), highest=max(values)
    )


def value_fault(name, read, total):
    bad = [(at, float(value)) for at, value in read if not np.isfinite(value)]
    return bad and fault(safeops.NonFiniteError, name, bad, total)


def fault(kind, name, bad, total, **more):
    found = {"__class__": kind, "argument": name, "position": bad[0][0], "value": bad[0][1], "count": len(bad)}
    return {"total": total, "valid": None, "dim": None, "lowest": None, "highest": None, "repeats": 0, **found, **more}


def compare(function, op, expected, expected_fault, is_exact=True, is_deterministic=True):
    torch.use_deterministic_algorithms(is_deterministic, warn_only=True)
    try:
        with safeops.collect() as faults:
            actual = function()
    finally:
        torch.use_deterministic_algorithms(False)
    if expected is not None:
        tolerances = {} if not is_exact else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(
            actual.cpu(), torch.as_tensor(expected).to(actual.dtype), equal_nan=True, **tolerances
        )
    assert bool(faults) == bool(expected_fault)
    if faults:
        wanted = {**expected_fault, "op": op, "phase": "forward", "device": actual.device}
        assert {name: repr(getattr(faults[0], name)) for name in wanted} == {
            name: repr(v) for name, v in wanted.items()
        }


def replace(old, new):
    return new


# op: (its index picks slices, negatives wrap, the names of its index and values, how it combines old and new)
MOVES = {
    "gather": (False, False, "index", "input", None),
    "take_along_dim": (False, True, "indices", "input", None),
    "index_select": (True, False, "index", "input", None),
    "scatter": (False, False, "index", "src", replace),
    "scatter_add": (False, False, "index", "src", np.add),
    "scatter_reduce amax": (False, False, "index", "src", np.maximum),
    "scatter_reduce amin": (False, False, "index", "src", np.minimum),
    "scatter_reduce prod": (False, False, "index", "src", np.multiply),
    "index_add": (True, False, "index", "source", np.add),
    "index_copy": (True, False, "index", "source", replace),
    "index_fill": (True, True, "index", None, lambda old, new: 7),
}


@pytest.mark.parametrize("name", MOVES)
@seeded
@given(data=st.data())
def test_moves(name, data, device):
    make, draw = Maker(data, device), data.draw
    op, *reduce = name.split()
    by_slice, wraps, index_name, value_name, combine = MOVES[name]
    shape = make.shape()
    dim = draw(st.integers(0, len(shape) - 1))
    dense_shape = [size if by_slice or wraps else draw(st.integers(1, size)) for size in shape]
    dense_shape[dim] = draw(st.sampled_from([1, 2, 5] if reduce == ["prod"] else [1, 2, 5, 40]))
    stored_shape = [dense_shape[dim]] if by_slice else [draw(st.sampled_from([1, size])) for size in dense_shape]
    dtypes = [torch.int64] if wraps or op == "index_copy" else [torch.int32, torch.int64]
    index = make.indices(stored_shape, shape[dim], dtypes)
    index = index if by_slice else index.expand(dense_shape)
    table, source = make.values(shape), make.values(dense_shape)

    ids, old, new = array(index), array(table), array(source)
    expected, valid, read = old.copy() if combine else np.zeros_like(new), range(-wraps * shape[dim], shape[dim]), []
    for at in np.ndindex(new.shape):
        chosen = int(ids[at[dim]] if by_slice else ids[at])
        if chosen in valid:
            in_table = (*at[:dim], chosen % shape[dim], *at[dim + 1 :])
            read.append((at, new[at]) if combine else (in_table, old[in_table]))
            if combine:
                expected[in_table] = combine(expected[in_table], new[at])
            else:
                expected[at] = old[in_table]
    wanted = index_fault(index_name, ids, valid, dim) or (value_name and value_fault(value_name, read, new.size))

    function = getattr(safeops, op + "_" if combine and draw(st.booleans()) else op)
    args = (table, index, dim) if op == "take_along_dim" else (table, dim, index)
    args += (*([source if value_name else 7] if combine else []), *reduce)
    compare(lambda: function(*args), op, expected, wanted, is_deterministic=combine is replace or draw(st.booleans()))


@seeded
@given(data=st.data())
def test_index_put(data, device):
    make, draw = Maker(data, device), data.draw
    shape, index_shape, accumulate = make.shape(), make.shape(most=2), draw(st.booleans())
    indices = [make.indices(index_shape, size) for size in shape[: draw(st.integers(1, len(shape)))]]
    table, values = make.values(shape), make.values(index_shape + shape[len(indices) :])

    ids, expected, new, read = [array(index) for index in indices], array(table), array(values), []
    for at in np.ndindex(new.shape):
        chosen = [int(index[at[: len(index_shape)]]) for index in ids]
        if all(-size <= value < size for value, size in zip(chosen, shape, strict=False)):
            target = (*chosen, *at[len(index_shape) :])
            expected[target] = new[at] + (expected[target] if accumulate else 0)
            read.append((at, new[at]))
    found = [
        index_fault(f"indices[{dim}]", index, range(-shape[dim], shape[dim]), dim) for dim, index in enumerate(ids)
    ]
    wanted = next(filter(None, [*found, value_fault("values", read, new.size)]), None)
    function = draw(st.sampled_from([safeops.index_put, safeops.index_put_]))
    compare(lambda: function(table, indices, values, accumulate), "index_put", expected, wanted)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@seeded
@given(data=st.data())
def test_embedding_bag(mode, data, device):
    make, draw = Maker(data, device), data.draw
    rows, width, count = draw(sizes), draw(sizes), draw(st.integers(1, 12))
    table, ids = make.values((rows, width)), make.indices((count,), rows, [torch.int32, torch.int64])
    scales = make.values((count,)) if mode == "sum" and draw(st.booleans()) else None
    padding, has_last = draw(st.sampled_from([None, 0])), draw(st.booleans())
    starts = [0, *sorted(draw(st.lists(st.integers(0, count), max_size=4)))]
    offsets = [*starts, count] if has_last else starts.copy()
    if draw(st.integers(0, 4)) == 0:
        offsets[draw(st.integers(0, len(offsets) - 1))] = draw(st.sampled_from([-1, count + 1, -(2**40)]))

    old, chosen, factors = array(table), array(ids), np.ones(count) if scales is None else array(scales)
    members = [at for at in range(count) if 0 <= chosen[at] < rows and chosen[at] != padding]
    expected = np.zeros((len(starts), width))
    for bag, (begin, end) in enumerate(zip(starts, [*starts[1:], count], strict=True)):
        if terms := [old[chosen[at]] * factors[at] for at in members if begin <= at < end]:
            expected[bag] = getattr(np, mode)(terms, axis=0)
    bad = [((at,), o) for at, o in enumerate(offsets) if not 0 <= o <= count or (o < offsets[at - 1] if at else o != 0)]
    read = [((int(chosen[at]), column), old[chosen[at], column]) for at in members for column in range(width)]
    wanted = (
        (bad and fault(safeops.InvalidValueError, "offsets", bad, len(offsets)))
        or index_fault("input", chosen, range(rows), 0)
        or value_fault("weight", read, count * width)
        or value_fault("per_sample_weights", [((at,), factors[at]) for at in members], count)
    )
    options = {"mode": mode, "per_sample_weights": scales, "include_last_offset": has_last, "padding_idx": padding}
    offsets = torch.tensor(offsets, device=device)
    compare(
        lambda: safeops.embedding_bag(ids, table, offsets, **options),
        "embedding_bag",
        None if bad else expected,
        wanted,
        False,
    )


@pytest.mark.parametrize("op", ["nll_loss", "cross_entropy"])
@seeded
@given(data=st.data())
def test_losses(op, data, device):
    make, draw = Maker(data, device), data.draw
    make.dtype = torch.float64
    shape, ignored = make.shape(2, 4), draw(st.sampled_from([-100, 255, 0]))
    scores, target = (
        make.values(shape, [NAN] if op == "nll_loss" else []),
        make.indices([shape[0], *shape[2:]], shape[1]),
    )

    logs, labels = array(scores), array(target)
    if op == "cross_entropy":
        logs -= np.log(np.exp(logs).sum(1, keepdims=True))
    expected = np.zeros(labels.shape)
    for at, label in np.ndenumerate(labels):
        if 0 <= label < shape[1] and label != ignored:
            expected[at] = -logs[(at[0], label, *at[1:])]
    wanted = index_fault("target", labels, range(shape[1]), 1, ignored)
    wanted = wanted or value_fault("output", np.ndenumerate(expected), expected.size)
    compare(
        lambda: getattr(safeops, op)(scores, target, ignore_index=ignored, reduction="none"),
        op,
        expected,
        wanted,
        False,
    )


@seeded
@given(data=st.data())
def test_one_hot_and_the_checks_alone(data, device):
    make, draw = Maker(data, device), data.draw
    shape, low = make.shape(most=4), draw(st.sampled_from([-100, 0, 1]))
    full = [draw(st.sampled_from([1, 3])) if size == 1 else size for size in shape]
    index, values = make.indices(shape, 4).expand(full), make.values(shape).expand(full)
    ids, numbers = array(index), array(values)
    expected = ids[..., None] == np.arange(4)
    compare(lambda: safeops.one_hot(index, 4), "one_hot", expected, index_fault("input", ids, range(4), len(shape)))
    compare(
        lambda: safeops.check_range(index, low, 4, "ids"),
        "check_range",
        ids,
        index_fault("ids", ids, range(low, 4), None),
    )
    wanted = value_fault("x", np.ndenumerate(numbers), numbers.size)
    compare(lambda: safeops.check_finite(values, name="x"), "check_finite", numbers, wanted)


@pytest.mark.parametrize("name", safeops.torch_scatter.__all__)
@settings(seeded, max_examples=15)
@given(data=st.data())
def test_torch_scatter_faults(name, data, device):
    make = Maker(data, device)
    shape = make.shape()
    dim = data.draw(st.integers(0, len(shape) - 1))
    src, index = make.values(shape), make.indices((shape[dim],), 3)
    ids = array(index)
    read = [(at, value) for at, value in np.ndenumerate(array(src)) if 0 <= ids[at[dim]] < 3]
    wanted = index_fault("index", ids, range(3), dim) or value_fault("src", read, src.numel())
    function = getattr(safeops.torch_scatter, name)
    compare(lambda: function(src, index, dim, dim_size=3)[0], name, None, wanted)
