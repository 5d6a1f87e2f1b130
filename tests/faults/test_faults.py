"""What a fault says, in the default mode."""

import json
import os
import pickle
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import safeops
from safeops._faults import explain, indexing, reports
from safeops._native import library
from tests.cases import SIZE, every_case, spoilt
from tests.support import (
    COMPLEX,
    FLOATS,
    INF,
    NAN,
    ROOT,
    assert_equal,
    fault_of,
    fields,
    look_up,
    next_line,
    on_another_thread,
)


@every_case
def test_a_bad_index_is_named_and_the_next_call_works(case, device):
    index, *values = case.inputs(device)
    bad, position = spoilt(index)
    fault = fault_of(case.call, safeops, bad, *values)
    assert type(fault) is safeops.OutOfBoundsError
    assert fields(fault, "op", "argument", "position", "value") == (case.op, case.index_name, position, 99)
    assert fields(fault, "count", "total", "lowest", "highest", "repeats") == (1, index.numel(), 99, 99, 0)
    assert fields(fault, "device", "rank", "phase", "module") == (index.device, None, "forward", None)
    assert fault.valid.stop == SIZE
    assert fault.call_site.filename.endswith("cases.py")
    assert bad[position] == 99
    torch.testing.assert_close(case.call(safeops, index, *values), case.stock(index, *values))


def test_the_text(device, monkeypatch):
    monkeypatch.chdir(ROOT)
    model = torch.nn.Sequential()
    model.add_module("semseg", torch.nn.Sequential(safeops.nn.Embedding(151, 8, device=device)))
    labels = torch.zeros(3, 20, 50, dtype=torch.long, device=device)
    labels[2, 17:, 40:] = 255
    with pytest.raises(IndexError) as caught:  # noqa: PT012
        _, line = next_line()
        model(labels)
    assert str(caught.value).splitlines() == [
        f"embedding: input[2, 17, 40] is 255, outside [0, 151), on {labels.device}",
        "  in:   semseg.0 (Embedding(151, 8))",
        f"  at:   {os.path.join('tests', 'faults', 'test_faults.py')}:{line} in test_the_text",
        "  note: 30 of 3,000 indices are out of range, all of them 255",
        "  note: the valid ones are all 0",
        "  note: they lie only at row ends, in 3 of the 60 rows",
        "  note: they lie within rows 17 to 19 and columns 40 to 49 of 20 x 50",
        "  help: 255 likely marks unlabelled pixels, and embedding has no ignore_index; map it to a valid index first, "
        "and mask the result",
    ]
    assert fields(caught.value, "module", "call_site", "valid", "dim") == ("semseg.0", (__file__, line), range(151), 0)


def test_the_traceback_ends_near_the_users_line(device):
    fault = fault_of(safeops.gather, torch.ones(2, device=device), 0, torch.tensor([2], device=device))
    assert [frame.name for frame in traceback.extract_tb(fault.__traceback__)] == ["fault_of", "gather"]
    assert traceback.extract_tb(fault_of(look_up, [3], device).__traceback__)[-2].name == "look_up"


def test_an_expanded_index_counts_both_ways(device):
    index = torch.tensor([0, 702, 3, 915], device=device)[:, None].expand(-1, 8)
    fault = fault_of(safeops.scatter_add, torch.zeros(4, 8, device=device), 0, index, torch.ones(4, 8, device=device))
    assert fields(fault, "position", "count", "total", "lowest", "highest") == ((1, 0), 16, 32, 702, 915)
    assert "16 of 32 indices are out of range (2 of 4 before the index was expanded), from 702 to 915" in str(fault)


@pytest.mark.parametrize("value", [-1, 5, 2**31 - 1, -(2**31), 2**32 + 1, 2**63 - 1, -(2**63)])
def test_extreme_indices(value, device):
    for dtype in (torch.int64, torch.int32)[: 1 + (-(2**31) <= value < 2**31)]:
        index = torch.tensor([1, value], dtype=dtype, device=device)
        table = torch.zeros(5, 32, dtype=torch.bfloat16, device=device)
        for fault in (
            fault_of(safeops.embedding, index, table),
            fault_of(safeops.index_add, table, 0, index, table[:2]),
        ):
            assert fields(fault, "position", "value", "lowest", "highest") == ((1,), value, value, value)


def test_empty_tables_and_rows(device):
    index = torch.tensor([0, 7, 7], device=device)
    no_rows = fault_of(safeops.embedding, index, torch.zeros(0, 4, device=device))
    assert fields(no_rows, "position", "count", "valid") == ((0,), 3, range(0))
    no_columns = fault_of(safeops.index_select, torch.zeros(2, 3, 0, device=device), 1, index)
    assert fields(no_columns, "position", "count", "total", "dim") == ((1,), 2, 3, 1)


def test_positions_in_zero_dim_tensors(device):
    zero, seven, nan = (torch.tensor(value, device=device) for value in (0, 7, NAN))
    table = torch.zeros(3, 2, device=device)
    assert fault_of(safeops.embedding, seven, table).position == ()
    assert fault_of(safeops.index_add, table, 0, seven, table[:1]).position == ()
    assert fault_of(safeops.index_add, table, 0, zero, table[:1] + nan).position == (0, 0)
    assert fault_of(safeops.gather, nan, 0, zero[None]).position == ()
    assert fault_of(safeops.scatter, table[0], 0, zero[None], nan).position == ()


@pytest.mark.parametrize("dtype", [*FLOATS, *COMPLEX], ids=str)
@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize("width", [1, 7, 40])
def test_a_non_finite_value_is_found_in_any_column(dtype, value, width, device):
    ids = torch.tensor([2, 1, 1], device=device)
    for column in {0, width // 2, width - 1}:
        table = torch.full((3, width), torch.finfo(dtype).max, dtype=dtype, device=device)
        table[0] = NAN  # never looked up
        table[1, column] = complex(3, value) if dtype.is_complex else value
        fault = fault_of(safeops.embedding, ids, table)
        assert type(fault) is safeops.NonFiniteError
        assert fields(fault, "argument", "position", "count", "total") == ("weight", (1, column), 2, 3 * width)
        assert repr(fault.value) == repr(table[1, column].item())
        assert "selected by input[1], which is 1" in str(fault)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e5m2, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("finite", ["auto", "nan"])
def test_the_finiteness_test_agrees_with_isfinite(dtype, finite, device):
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    high_bits = min(dtype.itemsize * 8, 12)
    patterns = torch.arange(2**high_bits) << (dtype.itemsize * 8 - high_bits)
    table = torch.cat([patterns - 1, patterns, patterns + 1]).to(integers).view(dtype).view(-1, 16).to(device)
    expected = table.double().isnan() if finite == "nan" else ~table.double().isfinite()
    fault = fault_of(safeops.embedding, torch.arange(len(table), device=device), table, finite=finite)
    assert fields(fault, "count", "position") == (expected.sum().item(), tuple(expected.nonzero()[0].tolist()))


def test_what_is_no_fault(device):
    index, ones = torch.tensor([1], device=device), torch.ones(2, device=device)
    masked = torch.tensor([NAN, -INF], device=device)
    assert safeops.scatter(ones, 0, index, -INF)[1] == -INF  # a Python scalar
    assert safeops.scatter_add_(masked.clone(), 0, index, ones * 1e38)[1] == -INF  # what the destination held
    assert safeops.scatter(ones * 0, 0, index, torch.tensor([2, NAN], device=device))[1] == 2  # past the index
    assert safeops.gather(masked, 0, index, finite="nan") == -INF
    assert safeops.gather(masked, 0, index - 1, finite="off").isnan()


def test_an_index_fault_outranks_an_earlier_nan(device):
    table = torch.full((2, 4), NAN, device=device)
    assert fault_of(safeops.embedding, torch.tensor([0] * 99 + [2], device=device), table).position == (99,)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64], ids=str)
@pytest.mark.parametrize("width", [1, 2, 32])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_sum_that_overflows(dtype, width, is_transposed, device):
    table = torch.zeros(width, 4, dtype=dtype, device=device).t()
    table = table if is_transposed else table.contiguous()
    table[0] = INF
    source = torch.zeros(7, width, dtype=dtype, device=device)
    source[1:4, -1] = source[4:, 0] = -0.6 * torch.finfo(dtype).max
    fault = fault_of(safeops.index_add_, table, 0, torch.tensor([0, 1, 1, 1, 2, 2, 2], device=device), source)
    assert fields(fault, "argument", "position", "value") == ("output", (1, width - 1), -INF)
    assert fields(fault, "count", "total") == (2, 4 * width)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_smallest_addend_that_can_overflow(dtype, device):
    largest = torch.full((1,), torch.finfo(dtype).max, dtype=dtype, device=device)
    half_a_place = (largest - largest.cpu().nextafter(torch.zeros(1, dtype=dtype)).to(device)) / 2
    index = torch.zeros(1, dtype=torch.long, device=device)
    assert safeops.index_add(largest, 0, index, half_a_place * 0.9) == largest
    assert fault_of(safeops.index_add, largest, 0, index, half_a_place).value == INF


@pytest.mark.parametrize("name", ["scatter_", "scatter_add_"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("spoil", ["index", "src"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_in_place_destination_is_unchanged(name, dtype, spoil, requires_grad, device):
    table = torch.randn(2000, 4, dtype=dtype, device=device)
    index, source = torch.arange(2000, device=device), torch.ones_like(table)
    (index if spoil == "index" else source)[-1] = 2000 if spoil == "index" else NAN
    before, version = table.clone(), table._version
    expanded = index[:, None].expand(-1, 4)
    assert fault_of(getattr(safeops, name), table, 0, expanded, source.requires_grad_(requires_grad)).argument == spoil
    assert_equal(table, before)
    assert (table._version, table.grad_fn) == (version, None)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_the_first_offender_whatever_the_threads(threads, set_threads):
    set_threads(threads)
    table, index = torch.zeros(300, 700), torch.randint(300, (300, 700))
    index[299, 0], index[17, 699], index[18, 1] = -4, 300, 999
    for fault in (fault_of(safeops.gather, table, 0, index), fault_of(safeops.scatter_add, table, 0, index, table)):
        assert fields(fault, "position", "count", "lowest", "highest") == ((17, 699), 3, -4, 999)


def test_every_index_bad(device):
    fault = fault_of(safeops.embedding, -torch.arange(1, 50_001, device=device), torch.zeros(3, 2, device=device))
    assert fields(fault, "position", "value", "count", "lowest", "highest") == ((0,), -1, 50_000, -50_000, -1)


def test_backward_names_the_forward_call(device):
    module = torch.nn.Sequential(safeops.nn.Embedding(3, 2, device=device, finite="all"))
    site = next_line()
    output = module(torch.tensor([1, 2], device=device))
    grad = torch.tensor([[0, 0], [INF, 0]], device=device)
    fault = on_another_thread(lambda: fault_of(output.backward, grad))
    assert fields(fault, "op", "phase", "argument", "position") == ("embedding", "backward", "grad", (1, 0))
    assert fields(fault, "module", "call_site") == ("0", site)


@pytest.mark.parametrize("finite", ["auto", "nan", "off"])
def test_only_finite_all_checks_gradients(finite, device):
    table = torch.ones(3, 2, device=device, requires_grad=True)
    (safeops.embedding(torch.tensor([1], device=device), table, finite=finite) * NAN).sum().backward()
    assert table.grad[1].isnan().all()


def test_threads_get_their_own_faults(device):
    table = torch.zeros(4, 2, device=device)

    def look_up(thread):
        values = []
        for _ in range(20):
            safeops.embedding(torch.tensor([1], device=device), table)
            values.append(fault_of(safeops.embedding, torch.tensor([100 + thread], device=device), table).value)
        return set(values)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(look_up, range(8))) == [{100 + thread} for thread in range(8)]


def test_module_names():
    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = safeops.nn.Embedding(2, 2)
            self.hidden = [safeops.nn.Embedding(2, 2)]

        def forward(self, look_up):
            return look_up(torch.tensor(5))

    model = Outer()
    assert fault_of(model, model.first).module == "first"
    assert fault_of(model.first, torch.tensor(5)).module == ""
    assert fault_of(model, lambda ids: safeops.embedding(ids, model.first.weight)).module == ""
    assert fault_of(model, model.hidden[0]).module is None
    model.second, model.first = model.first, None
    assert fault_of(model, model.second).module == "second"


def test_a_resized_table_is_described_anew():
    module = safeops.nn.Embedding(3, 2)
    fault_of(module, torch.tensor(9))
    module.weight, module.num_embeddings = torch.nn.Parameter(torch.ones(5, 2)), 5
    assert "in:   Embedding(5, 2)" in str(fault_of(module, torch.tensor(9)))


def test_a_scalar_sum_that_overflows(device):
    table, index = torch.tensor([3e38], device=device), torch.tensor([0], device=device)
    assert fault_of(safeops.scatter, table, 0, index, 3e38, reduce="add").argument == "output"
    assert safeops.scatter(table, 0, index, -INF, reduce="add") == -INF


def test_a_library_call_also_shows_the_users_line():
    library = {}
    source = "def encode(op, *args):\n    return op(*args)"
    exec(compile(source, os.path.join(sys.prefix, "site-packages", "library.py"), "exec"), library)
    fault = fault_of(lambda: library["encode"](safeops.embedding, torch.tensor(5), torch.zeros(2, 2)))
    assert fault.call_site.filename.endswith("library.py")
    assert "test_faults.py" in str(fault).split("from: ")[1]


def test_the_rank_is_reported(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        fault = fault_of(safeops.embedding, torch.tensor(5), torch.zeros(2, 2))
    finally:
        torch.distributed.destroy_process_group()
    assert fault.rank == 0
    assert "on cpu of rank 0" in str(fault)


def test_builtin_bases():
    assert issubclass(safeops.SafeOpsError, RuntimeError)
    assert safeops.OutOfBoundsError.__bases__ == (safeops.SafeOpsError, IndexError)
    assert safeops.NonFiniteError.__bases__ == (safeops.SafeOpsError, FloatingPointError)
    assert safeops.InvalidValueError.__bases__ == (safeops.SafeOpsError, ValueError)
    assert safeops.ReplicaMismatchError.__bases__ == (safeops.SafeOpsError,)


def test_pickle_and_json():
    for table, value in [([[NAN]], "nan"), ([[-INF]], "-inf"), ([[complex(1, INF)]], {"real": 1, "imag": "inf"})]:
        fault = fault_of(safeops.embedding, torch.tensor(0), torch.tensor(table))
        copy = pickle.loads(pickle.dumps(fault))
        assert type(copy) is safeops.NonFiniteError
        assert copy.to_dict() == fault.to_dict() == json.loads(json.dumps(fault.to_dict(), allow_nan=False))
        assert fault.to_dict()["value"] == value


def test_an_exception_rebuilt_from_its_message_has_every_field():
    assert fields(safeops.OutOfBoundsError("text"), "op", "position", "hints") == (None, None, ())


@pytest.mark.parametrize(("name", "axes", "expected"), [("value", "", ((1,), 2, 3)), ("filler", "=", ((), 1, 1))])
def test_a_fill_is_known_by_its_axes_and_not_by_a_name(name, axes, expected):
    index = explain.IndexLayout("index", (3,), (1,))
    move = explain.Move(indexing.Indexing(0, dense_axes=axes), False, index, name, "float32", (5,))
    raw = reports.RawFault(library.BAD_VALUE, 1, 0, b"\xff" * 16, 2, 0, 0, 0, 0)
    assert fields(move.explain(raw), "position", "count", "total") == expected
