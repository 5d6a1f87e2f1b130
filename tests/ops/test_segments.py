"""torch-scatter's segment and gather functions, against a loop over the segments."""

import itertools

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import safeops
from safeops import torch_scatter as ours
from tests.support import FLOATS, INF, NAN, assert_equal, fault_of, fields, pending, transposed, whole_numbers

REDUCTIONS = ["sum", "mean", "min", "max"]
POINTER = [1, 3, 3, 8, 9, 40]  # it starts late, holds an empty segment, and leaves the last rows out
LENGTH = 42


def by_loop(src, pointer, reduce):
    """The results and the places, in float64."""
    results, places = [], []
    for begin, end in itertools.pairwise(pointer):
        rows = src[begin:end].double()
        result, place = rows.sum(0), torch.full(src.shape[1:], len(src), device=src.device)
        if begin < end and reduce in ("min", "max"):
            result, place = getattr(rows, reduce)(0)
            place = begin + (rows == result).byte().argmax(0)
        results.append(result / max(end - begin, 1) if reduce == "mean" else result)
        places.append(place)
    results = torch.stack(results)
    return (results if src.is_floating_point() else results.floor()).to(src.dtype), torch.stack(places)


def index_for(pointer, device):
    return torch.repeat_interleave(torch.tensor(pointer, device=device).diff())


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64])
@pytest.mark.parametrize("row", [(), (3,), (8,), (2, 10), (100,), (0,)], ids=str)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_along_dimension_0(reduce, row, dtype, device):
    src = whole_numbers((LENGTH, *row), dtype, device)
    expected, places = by_loop(src, POINTER, reduce)
    for layout, index_dtype in ((torch.clone, torch.int64), (transposed, torch.int32)):
        indptr = torch.tensor(POINTER, dtype=index_dtype, device=device)
        assert_equal(ours.segment_csr(layout(src), indptr, reduce=reduce), expected)
        out = layout(torch.full_like(expected, 7))
        named = getattr(ours, f"segment_{reduce}_csr")(layout(src), indptr, out)
        assert_equal(named, (expected, places) if reduce in ("min", "max") else expected)
        assert_equal(out, expected)
    named = getattr(ours, f"segment_{reduce}_coo")(src[1:40], index_for(POINTER, device))
    assert_equal(named, (expected, (places - 1).clamp(max=39)) if reduce in ("min", "max") else expected)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_pointer_for_each_row(reduce, device):
    pointers = [[0, 2, 2, 6], [1, 1, 5, 6]]
    src, indptr = whole_numbers((2, 6, 3), torch.float32, device), torch.tensor(pointers, device=device)
    expected = torch.stack([by_loop(rows, pointer, reduce)[0] for rows, pointer in zip(src, pointers, strict=True)])
    assert_equal(ours.segment_csr(src, indptr, reduce=reduce), expected)
    shared = torch.stack([by_loop(rows, pointers[0], reduce)[0] for rows in src])
    assert_equal(ours.segment_csr(src, indptr[:1], reduce=reduce), shared)
    assert_equal(ours.segment_coo(src, index_for(pointers[0], device)[None], reduce=reduce), shared)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_gathers_by_hand(dtype, device):
    src, indptr = (
        torch.tensor([[1, 2], [3, 4], [5, 6]], dtype=dtype, device=device),
        torch.tensor([1, 3, 3, 4], device=device),
    )
    assert ours.gather_csr(src, indptr).tolist() == [[0, 0], [1, 2], [1, 2], [5, 6]]
    assert ours.gather_csr(src, indptr, src.new_full((5, 2), 9)).tolist() == [[9, 9], [1, 2], [1, 2], [5, 6], [9, 9]]
    assert ours.gather_csr(src, indptr.new_tensor([[0, 1, 3]])).tolist() == [[1, 2, 2], [3, 4, 4], [5, 6, 6]]
    assert ours.gather_coo(src, indptr.new_tensor([0, 2, 2])).tolist() == [[1, 2], [5, 6], [5, 6]]
    out = src.new_zeros(3, 1)
    assert ours.gather_coo(src, indptr.new_tensor([[0], [1], [1]]), out) is out
    assert out.tolist() == [[1], [4], [6]]


def test_long_pointers_on_several_threads(device, set_threads):
    set_threads(3)
    sizes = torch.randint(4, (20_000,), device=device) * torch.randint(2, (20_000,), device=device)
    sizes[7000:12000], sizes[3] = 0, 15_000
    indptr, index = torch.cat([sizes[:1] * 0, sizes.cumsum(0)]), torch.repeat_interleave(sizes)
    rows, src = (
        whole_numbers((len(sizes), 8), torch.float32, device),
        whole_numbers((len(index), 8), torch.float32, device),
    )
    assert_equal(ours.gather_csr(rows, indptr), rows[index])
    assert_equal(ours.segment_sum_csr(src, indptr), torch.zeros_like(rows).index_add_(0, index, src))


def call_of(name, device):
    indptr = torch.tensor([1, 3, 3, 6], device=device)
    if name == "gather":
        return lambda src: ours.gather_csr(src[:3], indptr)
    return lambda src: ours.segment_csr(src, indptr, reduce=name)


@pytest.mark.parametrize("name", [*REDUCTIONS, "gather"])
def test_derivatives(name, device):
    call, src = call_of(name, device), torch.randn(7, 2, dtype=torch.float64, device=device, requires_grad=True)
    assert gradcheck(call, src, check_forward_ad=True)
    assert gradgradcheck(call, src)
    batch = torch.randn(3, 7, 2, device=device)
    assert_equal(torch.vmap(call)(batch), torch.stack([call(sample) for sample in batch]))


@pytest.mark.parametrize("name", [*REDUCTIONS, "gather"])
def test_compiled(name, device):
    call, src = call_of(name, device), torch.randn(7, 2, device=device, requires_grad=True)
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        result = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")(src)
    assert_equal(result, call(src))
    assert_equal(torch.autograd.grad(result.square().sum(), src), torch.autograd.grad(call(src).square().sum(), src))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize(
    ("pointer", "position", "text"),
    [
        ([0, 2, 9, 9], (2,), r"indptr\[2\] is 9, outside \[0, 6\]"),
        ([-1, 2, 4, 6], (0,), r"indptr\[0\] is -1, outside \[0, 6\]"),
        ([0, 4, 3, 6], (2,), r"indptr\[2\] is 3, less than indptr\[1\]"),
        ([[0, 2, 4, 6], [0, 5, 4, 6]], (1, 2), r"indptr\[1, 2\] is 4, less than indptr\[1, 1\]"),
    ],
)
def test_a_bad_pointer(pointer, position, text, dtype, device):
    indptr = torch.tensor(pointer, device=device)
    src = torch.ones(*indptr.shape[:-1], 6, 8, dtype=dtype, device=device, requires_grad=dtype.is_floating_point)
    calls = {
        "segment_mean_csr": lambda **options: ours.segment_mean_csr(src, indptr, **options),
        "segment_max_csr": lambda **options: ours.segment_max_csr(src, indptr, **options)[0],
        "gather_csr": lambda **options: ours.gather_csr(src[..., :3, :], indptr, torch.zeros_like(src), **options),
    }
    for op, call in calls.items():
        with pytest.raises(safeops.InvalidValueError, match=f"{op}: {text}") as caught:
            call()
        assert fields(caught.value, "argument", "position") == ("indptr", position)
        result = call(on_fault="defer")
        if src.requires_grad:
            assert torch.autograd.grad(result.sum(), src)[0].isfinite().all()
        assert pending().position == position


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_values_that_are_not_finite(reduce, width, device):
    src, indptr = torch.ones(6, 2, width, device=device), torch.tensor([1, 3, 5], device=device)
    src[0], src[5] = NAN, NAN  # in no segment
    assert ours.segment_csr(src, indptr, reduce=reduce).isfinite().all()
    src[4, 1, -1] = -INF
    fault = fault_of(ours.segment_csr, src, indptr, reduce=reduce)
    assert fields(fault, "argument", "position", "value", "count") == ("src", (4, 1, width - 1), -INF, 1)


def test_an_overflow(device):
    src = torch.tensor([[1.0, 1], [1, 6e4], [1, 6e4]], dtype=torch.float16, device=device)
    fault = fault_of(ours.segment_sum_csr, src, torch.tensor([0, 1, 3], device=device))
    assert fields(fault, "argument", "position", "value") == ("output", (1, 1), INF)


def test_a_bad_index(device):
    src, index = torch.ones(3, 2, device=device), torch.tensor([0, 1, 3], device=device)
    assert fields(fault_of(ours.segment_sum_coo, src, index, dim_size=3), "op", "position") == ("segment_sum_coo", (2,))
    assert fields(fault_of(ours.gather_coo, src, index), "op", "position") == ("gather_coo", (2,))


def test_wrong_arguments():
    src, indptr = torch.ones(4, 2), torch.tensor([0, 1, 4])
    for call, error, text in [
        (lambda: ours.segment_csr(src, indptr, reduce="mul"), ValueError, "reduce must be sum, add, mean, min or max"),
        (lambda: ours.segment_coo(src, indptr, reduce="mul"), ValueError, "reduce must be sum, add, mean, min or max"),
        (lambda: ours.segment_csr(src, indptr, torch.ones(3, 2)), RuntimeError, r"out must be torch.float32 \[2, 2\]"),
        (lambda: ours.segment_csr(src, indptr.float()), RuntimeError, "indptr"),
        (lambda: ours.segment_csr(src, indptr.expand(3, 3)), RuntimeError, r"indptr \[3, 3\] must broadcast"),
        (lambda: ours.segment_csr(src, indptr[0]), RuntimeError, r"indptr \[\] must broadcast"),
        (lambda: ours.segment_coo(src, indptr[0]), IndexError, "index must have from 1 to 2 dimensions"),
        (lambda: ours.gather_csr(src, indptr), RuntimeError, "must have one more entry than src"),
        (lambda: ours.gather_coo(src, indptr[None]), RuntimeError, "must match the first dimensions of src"),
        (lambda: ours.gather_coo(src, indptr, torch.ones(2, 2)), RuntimeError, r"out must have shape \[3, 2\]"),
    ]:
        with pytest.raises(error, match=text):
            call()
