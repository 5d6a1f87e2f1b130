"""The guard inside torch.compile: where it reaches, and what it leaves alone."""

import contextlib
import io
import re
import secrets
import textwrap
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import while_loop
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import safeops
from safeops._compile import reach
from safeops._faults import pending_faults
from tests.support import NAN, assert_equal, fault_of, fields, pending, run_python


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 5)

    def forward(self, ids):
        return self.table(ids).sin()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, first, second, labels):
        return F.cross_entropy(self.blocks[0](first) + self.blocks[1](second), labels)


def batch(device, bad=None, size=3):
    tensors = [torch.arange(size, device=device) % 5 for _ in range(3)]
    if bad is not None:
        tensors[bad][1] = 7
    return tensors


def graph_of(function, *args):
    """The names of the ops that AOTAutograd hands to a compiler."""
    names = []

    def note(graph, _):
        names.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return graph.forward

    torch.compile(function, backend=torch._dynamo.backends.common.aot_autograd(fw_compiler=note), fullgraph=True)(*args)
    return names


@pytest.mark.parametrize(
    "options",
    [{}, {"dynamic": True}, {"mode": "reduce-overhead"}, {"backend": "aot_eager"}, {"backend": "eager"}],
    ids=str,
)
@pytest.mark.parametrize("scope", [contextlib.nullcontext, torch.inference_mode])
def test_faults_are_those_of_eager_code_in_every_mode(options, scope, device):
    if device == "cuda" and "mode" in options:
        pytest.skip('in a CUDA graph "raise" defers, which tests/kernels/test_gpu.py covers')
    model = Model().to(device)
    compiled = torch.compile(model, fullgraph=True, **options)
    with scope():
        expected = model(*batch(device))
    with safeops.guard(), scope():
        torch.testing.assert_close(compiled(*batch(device)), expected)
        for bad in range(3):
            arguments = batch(device, bad, size=4 if options.get("dynamic") else 3)
            eager = fault_of(model, *arguments).to_dict()
            pending_faults.reset()  # or the two blocks' line would warn only once
            with torch.compiler.set_stance("fail_on_recompile"):
                assert fault_of(compiled, *arguments).to_dict() == eager
                with safeops.options(on_fault="warn"), pytest.warns(safeops.SafeOpsWarning, match=r"\[1\] is 7"):  # noqa: PT031
                    survived = compiled(*arguments).clone()
                    safeops.check()
                with safeops.collect() as faults:
                    torch.testing.assert_close(survived, model(*arguments))
                safeops.configure(on_fault="defer")
                compiled(*arguments)
                assert pending().to_dict() == faults[0].to_dict()
                safeops.configure(on_fault="raise")


def test_one_graph_for_many_layers_names_the_right_one(device):
    model = Model().to(device)
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    with safeops.guard():
        assert [fault_of(model, *batch(device, bad)).module for bad in (0, 1)] == ["blocks.0.table", "blocks.1.table"]


@pytest.mark.parametrize(("sizes", "path"), [((9, 5), "blocks.1.table"), ((5, 5), None)])
def test_a_compiled_function_names_its_module_or_none(sizes, path):
    run = torch.compile(lambda block, ids: block(ids), backend="aot_eager", fullgraph=True)

    class Outer(Model):
        def forward(self, ids):
            return run(self.blocks[1], ids)

    model = Outer()
    for block, size in zip(model.blocks, sizes, strict=True):
        block.table = nn.Embedding(size, 5)
    with safeops.guard():
        assert fault_of(model, torch.tensor([7])).module == path


def test_a_region_that_is_traced_once_names_no_instance():
    class Shared(Block):
        @torch.compiler.nested_compile_region
        def forward(self, ids):
            return self.table(ids).sin()

    model = Model()
    model.blocks = nn.ModuleList([Shared(), Shared()])
    with safeops.guard():
        fault = fault_of(torch.compile(model, backend="aot_eager", fullgraph=True), *batch("cpu", bad=1))
    assert (fault.value, fault.module, "Embedding(5, 5)" in str(fault)) == (7, None, True)


def test_an_assert_statement_on_a_tensor(device):
    source, names = "def scaled(x):\n    assert (x > 0).all(), 'not positive'\n    return x * 2", {}
    exec(compile(source, "program.py", "exec"), names)  # out of the reach of pytest, which rewrites an assert
    scaled, x = torch.compile(names["scaled"], fullgraph=True), torch.ones(3, device=device)
    with safeops.guard():
        assert_equal(scaled(x), x * 2)
        fault = fault_of(scaled, -x)
    assert (fault.op, fault.call_site, "not positive" in str(fault)) == ("_assert_async", ("program.py", 2), True)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.bool])
def test_tables_of_unusual_dtypes(dtype, device):
    table = torch.arange(6, device=device).view(3, 2).to(dtype)
    for select in (lambda x, i: x[i], lambda x, i: x.index_select(0, i), lambda x, i: F.embedding(i, x)):
        compiled, good = torch.compile(select, backend="aot_eager", fullgraph=True), torch.tensor([2, 0], device=device)
        with safeops.guard():
            assert_equal(compiled(table, good).float(), table.float()[[2, 0]])
            assert fault_of(compiled, table, good + 1).value == 3


@pytest.mark.parametrize("subscript", [lambda x, m, i: x[m, i], lambda x, m, i: x[i, :, m], lambda x, m, i: x[:, i, m]])
def test_a_bad_index_beside_a_mask_reads_zeros(subscript, device):
    x, mask = torch.rand(3, 3, 3, device=device) + 1, torch.tensor([True, False, True], device=device)
    bad = torch.tensor([[1], [5]], device=device)
    with safeops.collect() as faults, safeops.guard():
        result = torch.compile(subscript, backend="aot_eager", fullgraph=True)(x, mask, bad)
        expected = subscript(x, mask, bad)
    assert ({fault.value for fault in faults}, int(result.eq(0).sum())) == ({5}, 6)
    assert_equal(result, expected)


def test_code_compiled_before_the_guard_is_checked_in_it_and_is_stock_after_it():
    compiled, table, bad = torch.compile(lambda x, i: x[i] + 1), torch.ones(3), torch.tensor([3])
    for _ in range(2):
        with pytest.raises((IndexError, RuntimeError)) as caught:
            compiled(table, bad)
        assert not isinstance(caught.value, safeops.SafeOpsError)
        with safeops.guard():
            assert fault_of(compiled, table, bad).value == 3


def test_values_follow_the_option(device):
    table, ids = torch.tensor([[1.0], [NAN]], device=device), torch.tensor([1], device=device)
    look_up, select = (
        torch.compile(call, fullgraph=True) for call in (lambda: F.embedding(ids, table), lambda: table[ids])
    )
    with safeops.guard():
        assert fields(fault_of(look_up), "argument", "position") == ("weight", (1, 0))
        assert select().isnan().all()
        with safeops.options(finite="nan"):
            assert fields(fault_of(select), "op", "position") == ("index", (1, 0))
        with safeops.options(finite="off"):
            assert look_up().isnan().all()


def test_a_bad_write_leaves_a_cache_whole(device):
    @torch.compile(fullgraph=True)
    def update(cache, positions, states):
        cache.index_copy_(0, positions, states)
        return cache.sum()

    cache, positions = torch.ones(3, device=device), torch.tensor([2, 3], device=device)
    with safeops.guard(), safeops.collect() as faults:
        assert update(cache, positions, cache.new_tensor([5, 6])) == 7
    assert (cache.tolist(), [fault.value for fault in faults]) == ([1, 1, 5], [3])


@pytest.mark.parametrize("op", ["index_select", "index_add", "index_copy"])
def test_inductor_does_not_wrap_what_eager_code_refuses(op, device):
    x, i = torch.ones(3, device=device), torch.tensor([-1], device=device)
    compiled = torch.compile(lambda *args: getattr(torch, op)(*args) + 1, fullgraph=True)
    with safeops.guard():
        assert fields(fault_of(compiled, x, 0, i, *[x[:1]] * (op != "index_select")), "op", "value") == (op, -1)


def test_an_index_that_cannot_be_bad_is_not_checked():
    def checks(index):
        torch.compiler.reset()
        with safeops.guard():
            return sum("safeops" in name for name in graph_of(lambda x: x[index(x)], torch.randn(6, 4)))

    safe = [lambda x: torch.arange(4)[None] + 2, lambda x: x.argmax(0), lambda x: x.sort(0).indices[:2]]
    assert [checks(index) for index in safe] == [0, 0, 0]
    assert checks(lambda x: torch.arange(4) + 2 - x.argmax(0)) == 0  # it may be negative, which wraps


@pytest.mark.parametrize(
    "index",
    [
        lambda x: torch.arange(4) + 3,
        lambda x: torch.arange(0, 9, 4),
        lambda x: x.t().reshape(-1).argmax(0)[None],
        lambda x: torch.arange(4).add_(3),
        lambda x: (i := torch.arange(4), i[1:].add_(3))[0],
        lambda x: torch.add(torch.arange(4), 1, alpha=3),
        lambda x: torch.arange(4).view(torch.int8).long() * 0 + 6,
    ],
)
def test_an_index_that_only_looks_safe_is_checked(index):
    with safeops.guard():
        compiled = torch.compile(lambda x: x[index(x)], backend="aot_eager", fullgraph=True)
        assert fault_of(compiled, torch.arange(24.0).view(6, 4)).valid == range(-6, 6)


def test_a_fault_is_reported_once_under_checkpointing(device):
    def loss(x, i):
        return checkpoint(lambda x: x[i].sin().sum(), x, use_reentrant=False)

    x, i = torch.zeros(3, device=device, requires_grad=True), torch.tensor([2, 3], device=device)
    for function in (
        torch.compile(loss, fullgraph=True),
        lambda *a: checkpoint(torch.compile(loss), *a, use_reentrant=False),
    ):
        with safeops.guard(), safeops.collect() as faults:
            (gradient,) = torch.autograd.grad(function(x, i), x)
        assert (gradient.tolist(), [fields(fault, "value", "repeats") for fault in faults]) == ([0, 0, 1], [(3, 0)])


def test_the_backward_of_a_custom_function(device):
    class Faulty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, i):
            ctx.save_for_backward(i)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad.index_select(0, *ctx.saved_tensors), None

    x, i = torch.ones(2, device=device, requires_grad=True), torch.tensor([0, 2], device=device)
    with safeops.guard():
        result = torch.compile(lambda x: Faulty.apply(x, i).sum(), fullgraph=True)(x)
        assert fields(fault_of(result.backward), "op", "position", "phase") == ("index_select", (1,), "backward")


def looped(x, i):
    return while_loop(lambda turn, _: turn < 2, lambda turn, sums: (turn + 1, sums + x[i]), (i[0] * 0, x[:1] * 0))[1]


@pytest.mark.parametrize(
    "function", [lambda x, i: torch.cond(x.sum() > 0, lambda: x[i] * 2, lambda: x[:1] * 3), looped]
)
def test_the_bodies_of_control_flow(function, device):
    x, i = torch.ones(3, device=device), torch.tensor([2], device=device)
    compiled = torch.compile(function, fullgraph=True)
    with safeops.guard(), warnings.catch_warnings():
        warnings.filterwarnings("error", "safeops")
        assert compiled(x, i).tolist() == [2]
        assert fault_of(compiled, x, i + 1).value == 3


def test_inside_transforms(device):
    x, i = torch.ones(2, 3, device=device), torch.tensor([[0], [3]], device=device)
    with safeops.guard():
        batched = torch.compile(torch.func.vmap(lambda x, i: x.gather(0, i)), fullgraph=True)
        gradient = torch.compile(torch.func.grad(lambda x, i: x.gather(1, i).sum()), fullgraph=True)
        assert [fault_of(function, x, i).value for function in (batched, gradient)] == [3, 3]
        gradient = torch.func.grad(lambda x, i: (x * F.one_hot(i[:, 0], 3)).sum())
        assert "one_hot: " in str(fault_of(torch.compile(gradient, backend="aot_eager"), x, i))


def attend():
    states, bias = torch.ones(1, 1, 16, 16), torch.ones(16)
    return flex_attention, states, states + 1, states + 2, lambda score, b, h, q, k: score + bias[q] + bias[k]


ONE, ZERO = torch.ones(1, 1, 1), torch.zeros(1, 1, dtype=torch.long)
OUT_OF_REACH = {
    "index inside torch's flex_attention": attend,
    "index on a TwoTensor": lambda: (lambda x: x[ZERO][ZERO], TwoTensor(ONE, ONE * 2)),
    "embedding under a vmap over its table": lambda: (torch.func.vmap(F.embedding), ZERO, ONE),
    "one_hot under vmap": lambda: (torch.func.vmap(lambda i: F.one_hot(i, 2)), ZERO),
    "take_along_dim under torch.func": lambda: (torch.func.grad(lambda x: x.take_along_dim(ZERO, 0).sum()), ONE[0]),
    "take_along_dim under vmap": lambda: (torch.func.vmap(lambda x, i: x.take_along_dim(i, 0)), ONE[0], ZERO),
}


@pytest.mark.parametrize("text", OUT_OF_REACH)
def test_what_is_out_of_reach_gets_one_warning(text, monkeypatch):
    monkeypatch.setattr(reach, "_warned_of", set())
    function, *arguments = OUT_OF_REACH[text]()
    with safeops.guard(), warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        result = torch.compile(function, fullgraph=True)(*arguments)
    (warning,) = (str(each.message) for each in caught if "safeops" in str(each.message))
    assert text in warning
    assert torch.allclose(result, function(*arguments))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("on_fault", ["raise", "defer"])
def test_an_exported_program_carries_no_trace(strict, on_fault):
    def exported():
        program, file = torch.export.export(model, tuple(batch("cpu")), strict=strict), io.BytesIO()
        lowered = program.run_decompositions()
        torch.export.save(lowered, file)
        assert not re.search(rb"safeops[._:]", file.getvalue())  # a path in a stack trace may have the name
        return program.graph_module.code, lowered.graph_module.code

    model = Model()
    expected = exported()
    with safeops.guard(on_fault=on_fault):
        torch.compile(model, backend="aot_eager")(*batch("cpu"))
        assert exported() == expected


def test_our_own_ops_report_once(device):
    x, i = torch.ones(3, device=device), torch.tensor([3], device=device)
    with safeops.guard(), safeops.collect() as faults:
        assert_equal(torch.compile(lambda: safeops.gather(x, 0, i) + 1, fullgraph=True)(), x[:1])
    assert [fields(fault, "op", "repeats") for fault in faults] == [("gather", 0)]


PROGRAM = """
    import sys, torch
    def pick(x, i):
        return x[i] * int(sys.argv[1])
    try:
        torch.compile(pick)(torch.ones(3), torch.tensor([3]))
    except Exception as error:
        site = getattr(error, "call_site", None)
        print(site.lineno if site else "stock", torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_warm_caches_on_disk_in_both_directions_and_after_an_edit(tmp_path):
    def run(*guard, blank_lines=0):
        (tmp_path / "main.py").write_text("\n" * blank_lines + textwrap.dedent(PROGRAM))
        result = run_python(*guard, tmp_path / "main.py", factor, TORCHINDUCTOR_AUTOGRAD_CACHE="1")
        return result.stdout.strip() or result.stderr

    guard = ("-m", "safeops", "run")
    factor = secrets.randbits(30)  # makes the graph new to the cache. An empty one would take minutes to fill
    runs = [run(), run(*guard), run(*guard), run(), run(*guard, blank_lines=2)]
    assert runs == ["stock 0", "4 0", "4 1", "stock 1", "6 0"]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("finite", ["auto", "nan"])
def test_a_write_in_place_of_a_dtype_that_inductor_may_not_lower(dtype, finite, device):
    table, values = torch.ones(3, device=device).to(dtype), torch.tensor([2.0, 4.0], device=device).to(dtype)
    index = torch.tensor([1, 7], device=device)
    with safeops.guard(finite=finite), safeops.collect() as faults:
        torch.compile(lambda: table.index_put_((index,), values), fullgraph=True)()
    assert table.to(torch.complex64).tolist() == [1, 2, 1]
    assert [fault.value for fault in faults] == [7]
