"""Every op under torch's eager features: transforms, forward mode, autocast and the like."""

from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import safeops
from tests.cases import every_case, reference, spoilt
from tests.support import assert_equal, fields, stock


def both(case, index):
    return partial(case.call, safeops, index), partial(case.stock, index)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "safeops":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@every_case
def test_opcheck(case, device):
    with Recorder() as recorder:
        case.call(safeops, *case.inputs(device, requires_grad=True)).square().sum().backward()
    assert recorder.calls
    for op, args in recorder.calls:
        is_tensor = [isinstance(arg, torch.Tensor) for arg in args]
        leaves = [
            a.detach().clone().requires_grad_(a.is_floating_point()) if t else a
            for a, t in zip(args, is_tensor, strict=True)
        ]
        torch.library.opcheck(op, tuple(leaves))


@every_case
def test_meta_and_fake_tensors(case):
    expected = case.stock(*case.inputs("cpu"))
    for context, device in ((torch.device("meta"), "meta"), (FakeTensorMode(), "cpu")):
        with context:
            index, *values = case.inputs(device, requires_grad=True)
            output = case.call(safeops, index, *values)
            grads = torch.autograd.grad(output.sum(), values)
        assert (output.shape, output.dtype, output.device.type) == (expected.shape, expected.dtype, device)
        assert [grad.shape for grad in grads] == [value.shape for value in values]


@every_case
def test_func_grad_jvp_and_hessian(case, device):
    index, *values = case.inputs(device)
    tangents, argnums = tuple(map(torch.randn_like, values)), tuple(range(len(values)))
    results = []
    for function in both(case, index):

        def loss(*values, function=function):
            return function(*values).sin().sum()

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(
                function(*values[:-1], forward_ad.make_dual(values[-1], tangents[-1]))
            ).tangent
        jvp = torch.func.jvp(function, tuple(values), tangents)
        results.append(
            (torch.func.grad(loss, argnums)(*values), jvp, tangent, torch.func.hessian(loss, argnums)(*values))
        )
    torch.testing.assert_close(*results)


@every_case
def test_vmap_of_any_arguments_matches_a_loop(case, device):
    index, *values = case.inputs(device)
    stacks = [torch.stack([index, (index + 1) % 5], -1), *(torch.stack([value, value.cos()], -1) for value in values)]

    def with_gradient(ops, index, *values):
        output, pull_back = torch.func.vjp(partial(case.call, ops, index), *values)
        return output, *pull_back(output.sin())

    for choice in range(1, 2 ** len(stacks)):
        dims = tuple(-1 if choice >> bit & 1 else None for bit in range(len(stacks)))
        if case.name.endswith("_") and dims[1] is None:
            continue  # as in stock, an unbatched destination cannot take a batch
        inputs = [stack if dim else stack[..., 0] for stack, dim in zip(stacks, dims, strict=True)]
        loop = [
            with_gradient(reference, *(s[..., i if d else 0] for s, d in zip(stacks, dims, strict=True)))
            for i in (0, 1)
        ]
        expected = tuple(map(torch.stack, zip(*loop, strict=True)))
        torch.testing.assert_close(torch.vmap(partial(with_gradient, safeops), dims)(*inputs), expected)


def test_vmap_over_stacked_tables_never_reads_the_neighbour(device):
    ids = torch.tensor([[0, 1], [3, 0], [0, 0]], device=device)
    with pytest.raises(safeops.OutOfBoundsError) as caught:
        torch.vmap(safeops.embedding)(ids, torch.ones(3, 3, 2, device=device))
    assert fields(caught.value, "position", "value", "valid") == ((1, 0), 3, range(3))
    assert caught.value.call_site.filename == __file__


def test_per_sample_gradients_with_embedding_options(device):
    table, ids = torch.randn(4, 3, device=device), torch.tensor([[1, 1, 2], [0, 2, 2]], device=device)

    def gradient(ops, ids):
        return torch.func.grad(lambda table: ops.embedding(ids, table, 0, scale_grad_by_freq=True).sin().sum())(table)

    torch.testing.assert_close(
        torch.vmap(partial(gradient, safeops))(ids), torch.stack([gradient(stock, row) for row in ids])
    )


@every_case
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(case, use_reentrant, device):
    index, *values = case.inputs(device, requires_grad=True)
    ours, theirs = both(case, index)
    checkpoint(lambda *values: ours(*values).sin(), *values, use_reentrant=use_reentrant).sum().backward()
    torch.testing.assert_close(
        [value.grad for value in values], list(torch.autograd.grad(theirs(*values).sin().sum(), values))
    )


@every_case
def test_inference_mode(case, device):
    with torch.inference_mode():
        index, *values = case.inputs(device)
        torch.testing.assert_close(case.call(safeops, index, *values), case.stock(index, *values))
        with pytest.raises(safeops.OutOfBoundsError):
            case.call(safeops, spoilt(index)[0], *values)


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_stocks_dtype(case, dtype, device):
    inputs = case.inputs(device, dtype)
    with torch.autocast(device, torch.bfloat16):
        assert case.call(safeops, *inputs).dtype == case.stock(*inputs).dtype


@every_case
def test_a_subclass_is_kept(case, device):
    class Tagged(torch.Tensor):
        pass

    index, *values = case.inputs(device)
    output = case.call(safeops, index, *(value.as_subclass(Tagged) for value in values))
    assert type(output) is Tagged
    torch.testing.assert_close(output.as_subclass(torch.Tensor), case.stock(index, *values))


@pytest.mark.parametrize("warn_only", [False, True])
@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.filterwarnings("error")
def test_deterministic_sums_repeat_bit_for_bit(warn_only, width, device, deterministic, set_threads):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    index, source = torch.randint(5, (9000,), device=device), torch.randn(9000, width, device=device)
    table = torch.zeros(5, width, device=device, requires_grad=True)
    runs = []
    for threads in (1, 2, 5):
        set_threads(threads)
        gradient = torch.autograd.grad(safeops.index_select(table, 0, index), table, source)[0]
        runs.append((safeops.scatter_add(table, 0, index[:, None].expand_as(source), source), gradient))
        assert_equal(runs[-1], runs[0])
    exact = stock.index_add(table.double(), 0, index, source.double())
    torch.testing.assert_close(runs[0][0].double(), exact, rtol=0, atol=1e-3)


@pytest.mark.simulator
def test_without_that_mode_atomics_do_not_repeat(sim):
    """So the test above can fail: the simulator does reorder them."""
    index, source = torch.randint(5, (9000,)), torch.randn(9000)
    assert len({tuple(safeops.index_add(torch.zeros(5), 0, index, source).tolist()) for _ in range(3)}) > 1
