"""`torch.ops.safeops.*`, called directly with arguments that do not fit: each is refused, and nothing is written."""

import itertools
import json
import random
import re

import pytest
import torch
from safeops._ops.indexing import BY_ELEMENT, Indexing

import safeops
from safeops import _native
from safeops._faults.settings import Check
from tests.cases import every_case

C = _native.library

# For each raw op, arguments that fit. F makes floats, and L int64.
VALID = {
    "gather_into": "out=F(2, 4), table=F(3, 4), index=L(2), dim=0, batch_dims=0, skipped=-1, flags=CHECKS, route=0",
    "scatter_into": "table=F(3, 4), source=F(2, 4), index=L(2), alpha=None, dim=0, batch_dims=0, skipped=-1, "
    "flags=C.SUM | CHECKS, route=0, workspace=None",
    "bag_into": "out=F(2, 4), table=F(3, 4), ids=L(5), offsets=L(2), scales=None, skipped=-1, flags=C.SUM | CHECKS, "
    "route=0",
    "scan_values": "values=F(3), flags=CHECKS, route=0",
    "scan_indices": "indices=L(2, 3), copy=L(2, 3), low=0, size=3, skipped=-1, flags=CHECKS, route=0",
}

# op; changes to its valid arguments; the refusal
WRONG = """
gather_into; out=F(2, 5); wrong shape
gather_into; out=F(3, 4); wrong shape
gather_into; out=F(8); wrong rank
gather_into; out=F(2, 4).half(); same dtype
gather_into; index=L(2).short(); int32 or int64
gather_into; index=F(2).double(); int32 or int64
gather_into; dim=2; dim is out of range
gather_into; dim=-1; dim is out of range
gather_into; dim=2**32; dim is out of range
gather_into; table=F(), out=F(); dim is out of range
gather_into; batch_dims=1; batch_dims
gather_into; batch_dims=-2; batch_dims
gather_into; batch_dims=2**32; batch_dims
gather_into; dim=1, batch_dims=1, index=L(2, 2), out=F(3, 2); wrong shape
gather_into; batch_dims=BY_ELEMENT; same rank
gather_into; batch_dims=BY_ELEMENT, index=L(2, 3); shape of the values
gather_into; batch_dims=BY_ELEMENT, index=L(2, 5), out=F(2, 5); index is larger
gather_into; out=shrunk(F(2, 4)); larger than its storage
gather_into; index=shrunk(L(3)[1:]); larger than its storage
gather_into; table=F(0).as_strided((0, 4), (1, 2**61)); at most 2^56
scatter_into; source=F(2, 5); wrong shape
scatter_into; source=F(2, 4).double(); same dtype
scatter_into; table=shrunk(F(3, 4)); larger than its storage
scatter_into; batch_dims=BY_ELEMENT, index=L(2, 5), source=F(2, 5); index is larger
scatter_into; flags=-1; no such action
scatter_into; flags=C.MIN + C.ASSIGN; no such action
scatter_into; alpha=torch.ones(2); alpha must be
scatter_into; alpha=torch.ones(()).half(); alpha must be
scatter_into; table=F(3, 4).cfloat(), source=F(2, 4).cfloat(), flags=C.MAX; no order
scatter_into; table=F(3, 4).to(FLOAT8), source=F(2, 4).to(FLOAT8), flags=C.MAX; not summed
scatter_into; table=F(1, 4).expand(2**41, 4); destination can have at most 2^40
scatter_into; table=unmergeable(F, 26), source=F(*[1] * 26), index=L(*[1] * 26), batch_dims=BY_ELEMENT; at most 25
scatter_into; table=(w := F(9000))[:12].view(3, 4), workspace=w; overlaps the destination
bag_into; out=F(2, 5); wrong shape
bag_into; out=F(4, 4); one offset for each bag
bag_into; out=F(2, 4, 1); contiguous matrix
bag_into; out=F(4, 2).t(); contiguous matrix
bag_into; out=F(2, 0), table=F(3, 0); contiguous matrix
bag_into; out=F(2, 4).half(); same dtype
bag_into; out=L(2, 4), table=L(3, 4); floating-point table
bag_into; table=F(3); wrong rank
bag_into; table=F(3, 1).expand(3, 4); must not be expanded
bag_into; offsets=L(4)[::2]; contiguous vector
bag_into; offsets=L(1, 2); contiguous vector
bag_into; offsets=F(2); int32 or int64
bag_into; scales=F(4); one scale
bag_into; scales=F(1).expand(5); one scale
bag_into; scales=F(5).half(); the table's dtype
bag_into; flags=C.MIN; a sum or a maximum
scan_values; values=shrunk(F(3)); larger than its storage
scan_values; values=F(1).expand(2**40 + 1); at most 2^40
scan_values; values=unmergeable(F, 26); at most 25
scan_indices; copy=L(5); for each index
scan_indices; copy=L(3, 2); for each index
scan_indices; copy=L(1, 3).expand(2, 3); contiguous
scan_indices; copy=L(2, 3).int(); must be int64
scan_indices; copy=F(2, 3).double(); must be int64
scan_indices; indices=F(2, 3); int32 or int64
scan_indices; size=-1; negative size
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
        "CHECKS": C.REPORTS_INDICES | C.REJECTS_NAN | C.REJECTS_INFINITY,
        "FLOAT8": torch.float8_e5m2,
    }
    return eval(f"dict({VALID[op]}) | dict({changes})", globals() | names)


def call(op, arguments):
    return getattr(_native, op)(*arguments.values())


@pytest.mark.parametrize("op", VALID)
def test_the_valid_arguments_are_valid(op, device):
    assert call(op, arguments_of(op, device)) == 0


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
    valid = arguments_of(op, device, "scales=F(5)" * (op == "bag_into"))
    names = [name for name, value in valid.items() if isinstance(value, torch.Tensor)]
    for name, move in itertools.product(names, moves[: 3 if len(names) > 1 else 2]):
        with pytest.raises(RuntimeError, match=r"one device|Meta|Sparse"):
            call(op, {**valid, name: move(valid[name])})


@pytest.mark.simulator
def test_what_only_a_gpu_refuses(sim):
    sorted_sum = arguments_of("scatter_into", "cpu", "flags=C.SUM | C.ORDERED")
    size = call("scatter_into", sorted_sum)
    memory = torch.zeros(2 * size, dtype=torch.uint8)
    for workspace in (memory[: size - 1], memory[1:], memory[::2]):
        with pytest.raises(RuntimeError, match="workspace does not fit"):
            call("scatter_into", {**sorted_sum, "workspace": workspace})
    assert call("scatter_into", {**sorted_sum, "workspace": memory[:size]}) == 0
    with pytest.raises(RuntimeError, match="no such fault record"):
        call("scan_values", arguments_of("scan_values", "cpu", "route=-1"))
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
    return json.dumps([indexing._asdict(), Check("op", "index", "values", on_fault, "all")._asdict()])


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
    arguments = arguments_of("scan_values", device, f"values=({arguments})")["values"]
    with pytest.raises(RuntimeError, match=r"safeops: |negative dimension|same device") as caught:
        getattr(torch.ops.safeops, op)(*arguments, spec_of(indexing))
    assert not isinstance(caught.value, safeops.SafeOpsError)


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


def test_a_sparse_gradient_after_its_index_was_reshaped(device):
    table, index = torch.ones(3, 2, device=device, requires_grad=True), torch.zeros(3, 2, device=device).long()
    loss = safeops.gather(table, 0, index, sparse_grad=True).sum()
    index.data = index.view(1, 6)  # its columns would now be coordinates outside the table
    with pytest.raises(RuntimeError, match="changed its shape"):
        loss.backward()
