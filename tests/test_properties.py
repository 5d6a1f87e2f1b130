"""Random calls with planted offenders, against a plain NumPy reference: results, and every field."""

import numpy as np
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import safeops
from tests.support import INF, NAN, assert_equal, whole_numbers
from tests.test_layouts import misaligned, padded, strided, transposed

seeded = settings(
    max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)

# op: (its index picks slices, the name of the values that it reads, how it combines old and new)
OPS = {
    "gather": (False, "input", None),
    "index_select": (True, "input", None),
    "scatter": (False, "src", lambda old, new: new),
    "scatter_add": (False, "src", np.add),
    "index_add": (True, "source", np.add),
}


def reference(op, table, dim, index, source):
    """The result past any fault, and the fields of the fault."""
    by_slice, value_name, combine = OPS[op]
    result = table.copy() if combine else np.zeros_like(source)
    valid = range(table.shape[dim])
    read = []
    for position in np.ndindex(source.shape):
        chosen = int(index[position[dim]] if by_slice else index[position])
        if chosen not in valid:
            continue
        in_table = (*position[:dim], chosen, *position[dim + 1 :])
        read.append((position, source[position]) if combine else (in_table, table[in_table]))
        if combine:
            with np.errstate(invalid="ignore"):
                result[in_table] = combine(result[in_table], source[position])
        else:
            result[position] = table[in_table]

    if bad := [(position, int(value)) for position, value in np.ndenumerate(index) if int(value) not in valid]:
        values = [value for _, value in bad]
        fault = {"argument": "index", "total": index.size, "valid": valid, "dim": dim}
        fault |= {"lowest": min(values), "highest": max(values)}
    elif bad := [(position, float(value)) for position, value in read if not np.isfinite(value)]:
        fault = {
            "argument": value_name,
            "total": source.size,
            "valid": None,
            "dim": None,
            "lowest": None,
            "highest": None,
        }
    else:
        return result, None
    return result, {**fault, "op": op, "position": bad[0][0], "value": bad[0][1], "count": len(bad)}


def plant(data, tensor, values):
    for _ in range(data.draw(st.sampled_from([0, 0, 1, 3]))):
        tensor.view(-1)[data.draw(st.integers(0, tensor.numel() - 1))] = data.draw(st.sampled_from(values))


def assert_fault(fault, expected):
    assert {name: repr(getattr(fault, name)) for name in expected} == {name: repr(v) for name, v in expected.items()}


@seeded
@given(data=st.data())
def test_against_the_reference(data, device):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 1000)))
    op = draw(st.sampled_from(list(OPS)))
    by_slice, _, combine = OPS[op]
    dtype = draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]))
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8]), min_size=1, max_size=3))
    dim = draw(st.integers(0, len(shape) - 1))
    dense_shape = [size if by_slice else draw(st.integers(1, size)) for size in shape]
    dense_shape[dim] = draw(st.sampled_from([1, 2, 5, 40]))
    stored_shape = [dense_shape[dim]] if by_slice else [draw(st.sampled_from([1, size])) for size in dense_shape]

    index = torch.randint(shape[dim], stored_shape, dtype=draw(st.sampled_from([torch.int32, torch.int64])))
    table, source = whole_numbers(shape, dtype), whole_numbers(dense_shape, dtype)
    plant(data, index, [shape[dim], -shape[dim] - 1, -1, 255, torch.iinfo(index.dtype).min])
    plant(data, table, [NAN, INF, -INF])
    plant(data, source, [NAN, INF, -INF])
    layouts = st.sampled_from([torch.clone, transposed, strided, padded, misaligned])
    index, table, source = (draw(layouts)(tensor.to(device)) for tensor in (index, table, source))
    index = index if by_slice else index.expand(dense_shape)

    arrays = [tensor.cpu().double().numpy() for tensor in (table, source)]
    expected, expected_fault = reference(op, arrays[0], dim, index.cpu().numpy(), arrays[1])
    function = getattr(safeops, op + "_" if combine and draw(st.booleans()) else op)
    torch.use_deterministic_algorithms(op == "scatter" or draw(st.booleans()))
    try:
        with safeops.collect() as faults:
            actual = function(table, dim, index, *([source] if combine else []))
    finally:
        torch.use_deterministic_algorithms(False)

    assert_equal(actual.cpu().double(), torch.from_numpy(expected))
    assert len(faults) == (expected_fault is not None)
    if faults:
        assert_fault(faults[0], expected_fault)
