"""`torch.ops.safeops.*`, called directly with arguments that do not fit: each is refused, and nothing is written."""

import itertools
import json
import random
import re
from functools import partial

import pytest
import torch

import safeops
from safeops._faults.indexing import BY_ELEMENT, Indexing
from tests.cases import every_case

# Arguments that fit some primitives; `dim` and `batch_dims` go into the spec. F makes floats, and L int64.
VALID = {
    "gather": "table=F(3, 4), index=L(2), sparse_grad=False, dim=0, batch_dims=0",
    "scatter": "base=F(3, 4), index=L(2), source=F(2, 4), action='sum', alpha=1, dim=0, batch_dims=0",
    "embedding_bag": "table=F(3, 4), ids=L(5), offsets=L(2), scales=F(5), mode='sum', is_scaled=True, "
    "include_last_offset=False, by_frequency=False, sparse=False, dim=0, batch_dims=0",
    "scan_finite": "values=F(3), dim=0, batch_dims=0",
    "sanitize": "index=L(2, 3), size=3, ignores=False, dim=0, batch_dims=0",
}

# op; changes to its valid arguments; the refusal. tests/simulator/kernel_test has those that only C++ can reach.
WRONG = """
gather; index=L(2).short(); int32 or int64
gather; index=F(2).double(); int32 or int64
gather; dim=2; dim is out of range
gather; dim=-1; dim is out of range
gather; dim=2**32; dim is out of range
gather; dim=2, batch_dims=BY_ELEMENT, index=L(2, 4); dim is out of range
gather; table=F(); dim is out of range
gather; batch_dims=1; batch_dims
gather; batch_dims=-2; batch_dims
gather; batch_dims=2**32; batch_dims
gather; dim=1, batch_dims=1, index=L(2, 2); wrong shape
gather; batch_dims=BY_ELEMENT; same rank
gather; batch_dims=BY_ELEMENT, index=L(2, 5); index is larger
gather; table=shrunk(F(3, 4)); larger than its storage
gather; index=shrunk(L(3)[1:]); larger than its storage
gather; table=F(0).as_strided((0, 4), (1, 2**61)); at most 2^56
scatter; source=F(2, 5); wrong shape
scatter; source=F(3, 4); wrong shape
scatter; source=F(8); wrong rank
scatter; source=F(2, 4).half(); same dtype
scatter; source=F(2, 4).double(); same dtype
scatter; index=L(2).short(); int32 or int64
scatter; dim=2; dim is out of range
scatter; dim=-1; dim is out of range
scatter; batch_dims=1; batch_dims
scatter; batch_dims=-2; batch_dims
scatter; batch_dims=BY_ELEMENT; same rank
scatter; base=shrunk(F(3, 4)); larger than its storage
scatter; source=shrunk(F(2, 4)); larger than its storage
scatter; batch_dims=BY_ELEMENT, index=L(2, 3); shape of the values
scatter; batch_dims=BY_ELEMENT, index=L(2, 5), source=F(2, 5); index is larger
scatter; action='scan'; no such action
scatter; base=F(3, 4).cfloat(), source=F(2, 4).cfloat(), action='max'; no order
scatter; base=F(3, 4).to(FLOAT8), source=F(2, 4).to(FLOAT8), action='max'; not summed
embedding_bag; table=L(3, 4), is_scaled=False; floating-point table
embedding_bag; table=F(3); wrong rank
embedding_bag; offsets=L(1, 2); contiguous vector
embedding_bag; offsets=F(2); int32 or int64
embedding_bag; scales=F(4); one scale
embedding_bag; scales=F(5).half(); the table's dtype
embedding_bag; mode='median'; no such action
scan_finite; values=shrunk(F(3)); larger than its storage
scan_finite; values=F(1).expand(2**40 + 1); at most 2^40
scan_finite; values=unmergeable(F, 26); at most 25
sanitize; index=F(2, 3); int32 or int64
sanitize; size=-1; negative size
""".strip().splitlines()


def shrunk(tensor):
    tensor.untyped_storage().resize_(tensor.untyped_storage().nbytes() - 1)
    return tensor


def unmergeable(make, rank):
    """2^rank elements in a little memory."""
    return make(rank * rank).as_strided([2] * rank, list(range(1, rank + 1)))


def arguments_of(op, device, changes=""):
    names = {
        "F": lambda *shape: torch.rand(shape, device=device),
        "L": lambda *shape: torch.zeros(shape, dtype=torch.int64, device=device),
        "FLOAT8": torch.float8_e5m2,
    }
    return eval(f"dict({VALID[op]}) | dict({changes})", globals() | names)


def call(op, arguments):
    *values, dim, batch_dims = arguments.values()
    return getattr(torch.ops.safeops, op).default(*values, spec_of(Indexing(dim, batch_dims)))


@pytest.mark.parametrize("op", VALID)
def test_the_valid_arguments_are_valid(op, device):
    assert call(op, arguments_of(op, device)).isfinite().all()


@pytest.mark.parametrize("row", WRONG)
def test_what_does_not_fit_is_refused(row, device):
    op, changes, refusal = row.split("; ")
    arguments = arguments_of(op, device, changes)
    storages = [value.untyped_storage() for value in arguments.values() if isinstance(value, torch.Tensor)]
    before = [torch.tensor([], dtype=torch.uint8, device=s.device).set_(s).clone() for s in storages]
    with pytest.raises(RuntimeError, match="safeops: .*" + re.escape(refusal)):
        call(op, arguments)
    assert all(old.new_empty(0).set_(storage).equal(old) for storage, old in zip(storages, before, strict=True))


@pytest.mark.parametrize("op", VALID)
def test_each_tensor_on_another_device_or_in_another_layout(op, device):
    moves = [lambda t: t.to("meta"), torch.Tensor.to_sparse, *[torch.Tensor.cpu] * (device == "cuda")]
    valid = arguments_of(op, device)
    names = [name for name, value in valid.items() if isinstance(value, torch.Tensor)]
    for name, move in itertools.product(names, moves[: 3 if len(names) > 1 else 2]):
        arguments = {**valid, name: move(valid[name])}
        if arguments[names[0]].is_meta:  # then nothing is read
            assert call(op, arguments).is_meta
            continue
        with pytest.raises(RuntimeError, match=r"(one|same) device|takes dense tensors"):
            call(op, arguments)


def test_a_destination_with_too_many_dimensions(device):
    table, index = unmergeable(partial(torch.zeros, device=device), 26), torch.zeros([1] * 26, device=device).long()
    with pytest.raises(RuntimeError, match="at most 25"):
        safeops.scatter_add_(table, 0, index, index.float())


def test_a_flat_index_into_too_many_dimensions(device):
    table = unmergeable(partial(torch.zeros, device=device), 26)
    with pytest.raises(RuntimeError, match="at most 25"):
        torch.ops.safeops.put_(table, torch.zeros(1, device=device).long(), table.new_ones(1), False)


@pytest.mark.simulator
def test_what_only_a_gpu_refuses(sim):
    with pytest.raises(RuntimeError, match="not aligned"):
        safeops.check_finite(torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1))


# The traced ops, with a maker for each argument after the tensors.
def _size(draw):
    return draw.choice([-1, 0, 1, 2, 3])


def _flag(draw):
    return draw.random() < 0.5


def _action(draw):
    return draw.choice(["assign", "sum", "ordered_sum", "product", "max", "min"])


TRACED = {
    "gather": ("FL", _flag),
    "embedding": ("FL", _size, _flag, _flag),
    "accumulate": ("FL", lambda draw: [draw.choice([0, 2, 3]) for _ in range(draw.randint(1, 2))], _action),
    "scatter": ("FLF", _action, lambda draw: draw.choice([1, 2])),
    "combine": ("FLF", lambda draw: draw.choice(["product", "max"]), _flag),
    "embedding_bag": ("FLLF", lambda draw: draw.choice(["sum", "mean"]), _flag, _flag, _flag, _flag),
    "scan_finite": ("F",),
    "scan_range": ("L", _size, _size),
    "sanitize": ("L", _size, _flag),
    "check_gradient": ("F",),
}


def spec_of(indexing, on_fault="raise"):
    check = {"op": "op", "index_name": "index", "value_name": "values", "on_fault": on_fault, "finite": "all"}
    return json.dumps([indexing._asdict(), {**check, "phase": "forward", "place": None}])


@pytest.mark.parametrize(
    ("op", "arguments", "indexing"),
    [
        ("gather", "F(3, 4), L(2, 5), False", Indexing(0)),
        ("gather", "F(3, 4), L(2), False", Indexing(0)),
        ("gather", "F(3, 4), F(2, 4), False", Indexing(0)),
        ("gather", "F(3, 4), L(2, 4), False", Indexing(2)),
        ("gather", "F(3, 4), L(2, 4).to('meta'), False", Indexing(0)),
        ("embedding", "F(3, 4), L(2).short(), -1, False, False", Indexing(0, 0)),
        ("accumulate", "F(2, 4), L(2), [3, 3], 'sum'", Indexing(0, 0)),
        ("accumulate", "F(2, 4), L(3), [3, 4], 'sum'", Indexing(0, 0)),
        ("scatter", "F(3, 4), L(2), F(2, 4).double(), 'sum', 1", Indexing(0, 0)),
        ("scatter", "F(3, 4), L(2), F(2, 4).to('meta'), 'sum', 1", Indexing(0, 0)),
        ("combine", "F(3, 4), L(2, 4), F(1, 4), 'max', False", Indexing(0)),
        ("embedding_bag", "F(3, 4), L(5), L(2), F(4), 'sum', True, False, False, False", Indexing(0, 0)),
        ("embedding_bag", "F(3, 4), L(5), L(0), F(0), 'sum', False, True, False, False", Indexing(0, 0)),
        ("scan_range", "F(3), 0, 3", Indexing(0)),
        ("sanitize", "L(3), -1, False", Indexing(0)),
    ],
)
def test_traced_ops_refuse_what_does_not_fit(op, arguments, indexing, device):
    arguments = arguments_of("scan_finite", device, f"values=({arguments})")["values"]
    with pytest.raises(RuntimeError, match=r"safeops: |negative dimension|same device") as caught:
        getattr(torch.ops.safeops, op)(*arguments, spec_of(indexing))
    assert not isinstance(caught.value, safeops.SafeOpsError)


@pytest.mark.parametrize(
    ("op", "arguments", "indexing", "refusal"),
    [
        ("segment_numbers", "L(), 3", Indexing(0, 0), "need a dimension"),
        ("bag_numbers", "L(5), L(1, 2), 3, False", Indexing(0, 0), "must be a vector"),
        ("sum_segments", "F(3, 4), L(1, 2), False", Indexing(0, 0), "lie along dimension 0"),
        ("divide", "F(3, 4), F(3, 1).double(), False", Indexing(0, 0), "must be int64"),
        ("softmax", "F(3, 4), L(3), 2, False, 0.0", Indexing(0, 0), "shape of its source"),
        ("softmax", "F(3, 4), L(3, 4), 2, False, 0.0", Indexing(4000), "dim is out of range"),
        ("combine", "F(3).cfloat(), L(2), F(2).cfloat(), 'max', False", Indexing(0), "has no order"),
        ("gather", "torch.quantize_per_tensor(F(3), 1, 0, torch.qint8), L(2), False", Indexing(0), "dense tensors"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*quantize")
def test_more_traced_ops_say_what_does_not_fit(op, arguments, indexing, refusal, device):
    arguments = arguments_of("scan_finite", device, f"values=({arguments})")["values"]
    with pytest.raises(RuntimeError, match=refusal):
        getattr(torch.ops.safeops, op)(*arguments, spec_of(indexing))


@pytest.mark.parametrize("op", TRACED)
def test_traced_ops_stay_inside_whatever_they_are_given(op, device):
    """Each tensor lies between NaNs or bad indices, which show if they are read or written. `make soak` adds ASan."""
    draw, (kinds, *extras), went_through = random.Random(op), TRACED[op], 0

    def fenced(kind):
        shape = torch.Size(draw.choices([2, 0, 1, 3], [20, 1, 1, 1], k=draw.choices([1, 2, 0, 3], [8, 8, 1, 1])[0]))
        dtype = {"F": torch.float32, "L": torch.int64}[kind] if draw.random() < 0.95 else torch.float16
        memory = torch.full(
            (200 + shape.numel(),), 99 if dtype == torch.int64 else torch.nan, dtype=dtype, device=device
        )
        memory[100:-100] = torch.randint(2, (shape.numel(),))
        return memory[100:-100].view(shape).detach().requires_grad_(dtype != torch.int64), memory, memory.clone()

    for _ in range(120):
        tensors, memories, befores = zip(*map(fenced, kinds), strict=True)
        dim, batch_dims = draw.choice([0, 0, 0, 1, 1, -1, 2]), draw.choice([BY_ELEMENT, BY_ELEMENT, 0, 0, 0, 1, 2])
        indexing = Indexing(dim, batch_dims, _size(draw), wraps=_flag(draw), span=draw.choice([1] * 9 + [2]))
        try:
            result = getattr(torch.ops.safeops, op)(*tensors, *[make(draw) for make in extras], spec_of(indexing))
            went_through += 1
            assert result.isfinite().all()
            if result.requires_grad:
                result.sum().backward()
        except safeops.SafeOpsError as fault:
            assert fault.value in (0, 1)  # noqa: PT017
        except (RuntimeError, IndexError, ValueError):
            pass
        for grad in [tensor.grad for tensor in tensors if tensor.grad is not None and tensor.grad.is_sparse]:
            torch.sparse_coo_tensor(grad._indices(), grad._values(), grad.shape, check_invariants=True)
        assert all(a.view(torch.uint8).equal(b.view(torch.uint8)) for a, b in zip(memories, befores, strict=True))
    assert went_through > 0


@every_case
@pytest.mark.parametrize("change", ["values", "longer", "reshaped"])
def test_an_index_changed_behind_autograds_back(case, change, device, stock_sees_no_bad_index):
    """Backward either raises, or gives gradients that owe nothing to memory out of bounds."""
    index, *values = case.inputs(device, requires_grad=True)
    loss = case.call(safeops, index, *values).sum()
    if change == "values":
        index.data.view(-1)[::2], index.data.view(-1)[1::2] = 2**32 + 1, -(2**63)
    else:
        index.data = index.repeat_interleave(50, -1) if change == "longer" else index.reshape(1, -1).clone()
    try:
        grads = torch.autograd.grad(loss, values)
    except RuntimeError:
        assert change != "values"
    else:
        assert case.op == "check_range" or all(grad.abs().max() < 1e4 for grad in grads)  # that case multiplies by it


@pytest.mark.parametrize(
    ("changed", "data", "refusal"),
    [
        ("scales", torch.ones(1), "one scale"),
        ("scales", torch.ones(4).half(), "the table's dtype"),
        ("table", torch.ones(3, 50), "as wide as the table"),
        ("table", torch.ones(3, 2).double(), "the table's dtype"),
    ],
)
def test_a_bags_tensor_changed_behind_autograds_back(changed, data, refusal, device):
    tensors = {"table": torch.ones(3, 2, device=device), "scales": torch.ones(4, device=device)}
    tensors = {name: tensor.requires_grad_() for name, tensor in tensors.items()}
    ids = torch.tensor([0, 1, 2, 0], device=device)
    sums = safeops.embedding_bag(ids, tensors["table"], ids[:2], mode="sum", per_sample_weights=tensors["scales"])
    tensors[changed].data = data.to(device)
    with pytest.raises(RuntimeError, match=refusal):
        sums.sum().backward()


def test_a_sparse_gradient_of_what_is_no_lookup(device):
    table, index = torch.ones(3, 2, device=device, requires_grad=True), torch.tensor([1], device=device)
    columns = torch.ops.safeops.gather(table, index, True, spec_of(Indexing(1, 0)))
    with pytest.raises(RuntimeError, match="needs a lookup of the rows"):
        columns.sum().backward()


def test_a_sparse_gradient_after_its_index_was_reshaped(device):
    table, index = torch.ones(3, 2, device=device, requires_grad=True), torch.zeros(3, 2, device=device).long()
    loss = safeops.gather(table, 0, index, sparse_grad=True).sum()
    index.data = index.view(1, 6)  # its columns would now be coordinates outside the table
    with pytest.raises(RuntimeError, match="changed its shape"):
        loss.backward()
