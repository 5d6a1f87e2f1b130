"""What safeops relies on in each private torch API. After a new release of torch, run this first."""

import ast
import multiprocessing
import re
import sys
from pathlib import Path

import pytest
import torch
import torch._dispatch.python
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import safeops
from safeops import _torch_internals as internals
from safeops._native import library as binding
from safeops._ops import schemas
from tests.support import ROOT, run_python, run_script

aten = torch.ops.aten
FILES = sorted(Path(internals.__file__).parent.glob("*.py"))


def test_every_name_has_a_test_here():
    statements = [statement for path in FILES for statement in ast.parse(path.read_text()).body]
    names = {statement.name for statement in statements if isinstance(statement, ast.FunctionDef | ast.ClassDef)}
    names |= {statement.targets[0].id for statement in statements if isinstance(statement, ast.Assign)}
    names |= {statement.target.id for statement in statements if isinstance(statement, ast.AnnAssign)}
    tested = set(re.findall(r"\binternals\.(\w+)", Path(__file__).read_text()))
    assert {name for name in names if not name.startswith("_")} - tested == set()


def test_no_other_module_uses_a_private_name_that_is_not_ours():
    trees = {
        path: ast.parse(path.read_text()) for path in Path(safeops.__file__).parent.rglob("*.py") if path not in FILES
    }
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    known = {"_replace", "_make", "_asdict", "_fields", "_exit", "_GeneratorContextManager"}  # Python's
    known |= {"_getframe", "_current_frames"}
    known |= {"_results", "_defaults", "_skip_backward"}  # Lightning's and torchmetrics', in _lightning_metrics.py
    known |= {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    known |= {node.attr for _, node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    known |= {"_HELD_BY_A_RUN"}  # a constant of our callbacks' classes

    def names_in(node):
        match node:
            case ast.Attribute(attr=name) if name not in known and not name.startswith("_safeops_"):
                return [name]
            case ast.Import():
                return [
                    part for alias in node.names if alias.name.startswith("torch") for part in alias.name.split(".")
                ]
            case ast.ImportFrom(module=module) if module.startswith("torch"):
                return [*module.split("."), *(alias.name for alias in node.names)]
        return []

    assert [(path.name, name) for path, node in nodes for name in names_in(node) if re.match(r"_[^_]", name)] == []


def test_the_docs_give_a_reason_for_each_private_name():
    def private_parts(names):
        return {part for name in names for part in name.split(".") if re.fullmatch(r"_(?!_|safeops)\w+", part)}

    def names_in(node):
        match node:
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) | ast.ImportFrom(module=name):
                return [name]
        return []

    used = private_parts(
        name for path in FILES for node in ast.walk(ast.parse(path.read_text())) for name in names_in(node)
    )
    table = (ROOT / "docs" / "torch-internals.md").read_text().split("\n## ")[1]
    cells = [line.split("|")[2] for line in table.splitlines() if line.startswith("|")]
    assert used - {"_F", "_getframe", "_torch_internals"} == private_parts(re.findall(r"`(.+?)`", "".join(cells)))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        self.frame = sys._getframe()
        return op(*args, **(kwargs or {}))


class Subclass(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return NotImplemented


def batched_backward(hook):
    leaf = torch.ones(2, requires_grad=True)
    middle = leaf * 1
    middle.register_hook(lambda grad: (hook(grad), grad)[1])
    torch.autograd.grad(middle * 1, leaf, torch.eye(2), is_grads_batched=True)


def in_forward_mode(function):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def under_a_mode(function):
    with Recorder():
        function(torch.ones(2))


SETTINGS = {
    "eager": lambda function: function(torch.ones(2)),
    "mode": under_a_mode,
    "make_fx": lambda function: make_fx(function)(torch.ones(2)),
    "jit": lambda function: torch.jit.trace(function, torch.ones(2), check_trace=False),
    "vmap": lambda function: torch.vmap(function)(torch.ones(2, 2)),
    "grad": lambda function: torch.func.grad(function)(torch.ones(2)),
    "forward mode": in_forward_mode,
    "batched backward": batched_backward,
}


def where(holds):
    """The settings in which it holds of the tensor at hand."""

    def holds_in(run):
        answers = []
        run(lambda tensor: (answers.append(holds(tensor)), tensor.sum())[1])
        return answers[0]

    return {name for name, run in SETTINGS.items() if holds_in(run)}


# Modes, tracers and transforms


@pytest.mark.filterwarnings("ignore")
def test_each_question_tells_its_settings_apart():
    assert where(lambda _: binding.in_backward()) == {"batched backward"}
    assert where(lambda tensor: not binding.has_memory(tensor)) == {"vmap", "grad", "batched backward"}


def test_hiding_a_call():
    tensor = torch.ones(2).as_subclass(Subclass)
    with internals.no_torch_function():
        assert type(tensor + 1) is torch.Tensor


def test_the_tensor_inside_transforms():
    batch, seen = torch.arange(6.0).view(3, 2), []
    torch.vmap(torch.func.grad(lambda row: (seen.append(internals.without_transforms(row)), row.sum())[1]))(batch)
    assert [whole.tolist() for whole in seen] == [batch.tolist()]


# Tensors, and the memory behind them


def test_plain_and_ordinary_tensors():
    dense = torch.ones(2)
    assert (type(dense), type(nn.Linear(1, 1).weight)) == internals.PLAIN_TYPES
    assert internals.is_ordinary(torch._subclasses.FakeTensorMode().from_tensor(dense))
    assert not any(map(internals.is_ordinary, [dense.as_subclass(Subclass), dense.to_sparse(), Wrapper(dense), 1]))
    assert where(lambda tensor: not internals.is_ordinary(tensor)) == {"vmap", "grad"}


@pytest.fixture
def library():
    with torch.library._scoped_library("safeops_test", "DEF") as library:
        library.define("probe(Tensor x) -> Tensor")
        yield library


@pytest.mark.filterwarnings("ignore")
def test_stored_values():
    dense, freed = torch.eye(2), torch.ones(2)
    freed.untyped_storage().resize_(0)
    nested = torch.nested.nested_tensor([dense[0], dense[1, :1]])
    for tensor, expected in [(dense, 4), (dense.to_sparse(), 2), (dense.to_sparse_csr(), 2), (nested, 3)]:
        values, suffix = internals.stored_values(tensor)
        assert (values.numel(), values.tolist()) == (expected, eval(f"tensor{suffix}").tolist())
    assert [binding.has_memory(each) for each in (dense, freed, torch._efficientzerotensor(2))] == [True, False, False]
    assert internals.stored_values(dense.to("meta")) is None


def test_views():
    base = torch.ones(4, requires_grad=True) * 2
    view = base[1:]
    assert internals.base_of(view) is base
    assert (internals.node_of_base(view), internals.node_of_base(base)) == (base.grad_fn, None)
    assert (internals.shares_storage(view, base), internals.shares_storage(view, base.clone())) == (True, False)
    storage, begin, end = binding.region_of(view)
    assert (binding.region_of(base), begin, end) == ((storage, 0, 16), 4, 16)
    assert binding.region_of(base.clone())[0] != storage


def test_versions():
    base = torch.ones(4)
    before = internals.version(alias := base.detach())
    base[1:].add_(1)
    assert internals.version(alias) == before + 1
    with torch.inference_mode():
        assert internals.version(torch.ones(1)) is None


def test_dtensor():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        local = torch.ones(2, 3)
        whole = DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(1)])
        assert (internals.is_dtensor(whole), internals.is_dtensor(local.as_subclass(Subclass))) == (True, False)
        assert [internals.is_sharded(whole, dim) for dim in (0, 1, -1)] == [False, True, True]
        assert internals.local_part(whole).data_ptr() == local.data_ptr()
        assert internals.stored_values(whole)[0].shape == local.shape
    finally:
        torch.distributed.destroy_process_group()


# Autograd


def test_the_way_into_the_engine():
    leaf, seen = torch.ones((), requires_grad=True), []
    output = leaf * 2
    output.register_hook(lambda _: seen.append(sys._getframe(1).f_code))
    with internals.around_backward(lambda run, roots: (seen.append(roots), run())[1]):
        output.backward(retain_graph=True)
        assert torch.autograd.grad(output, leaf, retain_graph=True) == (2,)
    output.backward()
    assert seen == [(output,), internals.ENGINE_CALL] * 2 + [internals.ENGINE_CALL]


def test_wrappers_of_the_engine_leave_in_any_order():
    stock, seen = torch.autograd._engine_run_backward, []
    first, second = (internals.around_backward(lambda run, _, n=n: (seen.append(n), run())[1]) for n in (1, 2))
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    torch.ones((), requires_grad=True).backward()
    second.__exit__(None, None, None)
    assert (seen, torch.autograd._engine_run_backward) == ([2], stock)


def test_a_frame_that_dynamo_passes_over():
    def inner(x):
        return x + torch.compiler.is_compiling()

    @internals.passed_over_by_dynamo
    def outer(x):
        return torch.compiler.is_compiling(), inner(x).item()

    call = torch.compiler.disable(lambda x: outer(x), recursive=False)
    assert torch.compile(lambda x: call(x + 1), backend="eager")(torch.zeros(())) == (False, 2)


def test_the_running_node():
    nodes = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            nodes.append(internals.running_node())
            return grad * 3

    leaf = torch.ones((), requires_grad=True)
    output = Double.apply(leaf)
    output.backward()
    assert (output.item(), leaf.grad.item(), nodes, internals.running_node()) == (2, 3, [output.grad_fn], None)


# The dispatcher


def test_the_parameters_of_a_schema():
    assert schemas.parameters_of(aten.index_put.default)[1:3] == [
        ("indices", "List[Optional[Tensor]]", False),
        ("values", "Tensor", False),
    ]
    assert schemas.parameters_of(aten.slice.Tensor)[2] == ("start", "int", True)


def test_the_parts_of_a_schema():
    out = schemas.op_named("aten::take.out")
    assert (out, schemas.op_named("aten::take")) == (aten.take.out, aten.take.default)
    assert schemas.signature_of(out) == ("Tensor self, Tensor index, *, Tensor(a!) out", "Tensor(a!)")
    assert (schemas.out_arguments(out), schemas.out_arguments(aten.put_.default)) == (["out"], [])
    assert schemas.functional_form(aten.scatter.value_out) is aten.scatter.value


def test_each_guarded_schema_is_what_torch_shows_in_python():
    for op in (schemas.op_named(each["name"]) for each in binding.guarded_overloads()):
        arguments = op._schema.arguments
        shown = [
            (name, f"Optional[{kind}]" if takes_none else kind) for name, kind, takes_none in schemas.parameters_of(op)
        ]
        assert shown == [(argument.name, str(argument.type)) for argument in arguments]
        assert "{}({}) -> {}".format(op.name(), *schemas.signature_of(op)) == str(op._schema)
        assert schemas.out_arguments(op) == [argument.name for argument in arguments if argument.is_out]
    assert schemas.parameters_of(aten.add.int) == []  # only TorchScript has it


def test_only_a_tracer_is_intercepted(library):
    library.impl("probe", torch.neg, "CompositeImplicitAutograd")
    probe = torch.ops.safeops_test.probe.default
    internals.intercept_while_tracing(probe, lambda stock, x: stock(x) * 2)
    compiled = torch.compile(lambda x: probe(x), backend="aot_eager", fullgraph=True)
    assert (probe(torch.ones(1)).item(), compiled(torch.ones(1)).item()) == (-1, -2)


def test_the_frames_of_a_lookup():
    """The guard reads these two variables of the running `F.embedding_bag`."""
    assert {"offsets", "include_last_offset"} <= set(F.embedding_bag.__code__.co_varnames)
    assert F.embedding.__globals__ is F.embedding_bag.__globals__ is vars(F)


# Dynamo and Inductor


def test_what_dynamo_is_tracing():
    seen = []

    @internals.constant_when_traced
    def note():
        seen.append((internals.traced_frames(), internals.is_tracing_for_inductor()))

    class Inner(nn.Module):
        def forward(self, x):
            note()
            return x + 1

    def outer(x):
        return inner(x)

    inner = Inner()
    compiled = torch.compile(outer, backend="eager", fullgraph=True)
    compiled(torch.ones(1))
    compiled(torch.ones(1))
    ((frames, is_for_inductor),) = seen
    assert [frame for frame in frames if frame.filename == __file__] == [
        internals.TracedFrame(__file__, Inner.forward.__code__.co_firstlineno + 1, "forward", inner),
        internals.TracedFrame(__file__, outer.__code__.co_firstlineno + 1, "outer", None),
    ]
    assert (is_for_inductor, internals.traced_frames()) == (False, [])


def test_the_name_of_a_function_after_a_graph_break():
    @torch.compiler.disable
    def caller():
        frame = sys._getframe(1)
        return frame.f_back.f_code.co_name

    def broken(x):
        torch._dynamo.graph_break()
        return x + 1, caller()

    _, name = torch.compile(broken, backend="eager")(torch.ones(1))
    assert (name != "broken", internals.name_as_written(name)) == (True, "broken")


def test_a_hidden_function_is_not_compiled():
    graphs = []

    def callee(x):
        return x + 1

    @internals.hidden_from_dynamo
    def hidden(x):
        return callee(x) * 2

    @torch.compiler.disable(recursive=False)
    def eager_part(function):
        return function(torch.ones(1))

    compiled = torch.compile(lambda function: eager_part(function), backend=lambda gm, _: (graphs.append(gm), gm)[1])
    assert (compiled(hidden).item(), len(graphs)) == (4, 0)
    assert (compiled(callee).item(), len(graphs)) == (2, 1)


def test_inductor_shows_itself(library):
    seen, callers = [], []

    @internals.constant_when_traced
    def note():
        seen.append(internals.is_tracing_for_inductor())

    def kernel(x):
        frame = sys._getframe()
        while frame := frame.f_back:
            callers.append(frame)
        return x.clone()

    library.impl("probe", kernel, "CPU")
    library.impl("probe", torch.empty_like, "Meta")
    compiled = torch.compile(lambda x: (note(), torch.ops.safeops_test.probe(x))[1], fullgraph=True)
    compiled(torch.ones(1))
    assert seen == [True]
    generated = next(frame for frame in callers if frame.f_code.co_name == "call")
    assert (internals.is_plumbing(generated), internals.is_plumbing(sys._getframe())) == (True, False)


@pytest.fixture
def probe(library):
    """Makes an op that calls `look` with its argument whenever a tracer meets it."""

    def make(look):
        library.impl("probe", torch.neg, "CompositeImplicitAutograd")
        op = torch.ops.safeops_test.probe.default
        internals.intercept_while_tracing(op, lambda stock, x: (look(x), stock(x))[1])
        return op

    return make


def test_a_note_on_dynamos_node_reaches_the_next_tracer(probe):
    seen = []

    def look(x):
        if node := internals.node_that_dynamo_runs():
            node.meta["note"] = internals.is_dynamo_exporting()
        elif meta := internals.meta_of_traced_node():
            seen.append((meta["note"], internals.traced_node_of(x).target))

    op = probe(look)
    torch.compile(lambda x: op(x.sin()), backend="aot_eager", fullgraph=True)(torch.ones(1))
    assert seen == [(False, aten.sin.default)]


def test_dynamo_makes_a_node_of_an_assert(monkeypatch):
    names, nodes = {}, []
    exec("def function(x):\n    assert x > 0, 'negative'\n    return x + 1", names)  # which pytest would rewrite
    monkeypatch.setattr(torch.fx.proxy.TracerBase, "create_node", torch.fx.proxy.TracerBase.create_node)
    internals.on_traced_assert(nodes.append)
    torch.compile(names["function"], backend="aot_eager", fullgraph=True)(torch.ones(()))
    assert [node.target for node in nodes] == [torch._assert_async]


def test_the_node_that_a_graph_is_running():
    graph = torch.fx.Graph()
    for name in "ab":
        last = graph.call_function(notes_of_the_caller, ())
        last.meta["note"] = name
    graph.output(list(graph.nodes))
    assert torch.fx.GraphModule({}, graph)() == [{"note": "a"}, {"note": "b"}]
    assert notes_of_the_caller() == {}


def notes_of_the_caller():
    return internals.meta_of_running_node(sys._getframe(1))


def test_where_in_a_graph_dynamo_is(probe):
    seen = set()

    def look(_):
        if internals.node_that_dynamo_runs():
            seen.add((*internals.enclosing_operators()[:1], internals.in_traced_backward()))

    class Negated(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return op(x)

        @staticmethod
        def backward(ctx, grad):
            return op(grad)

    def function(x):
        return Negated.apply(op(x)) + torch.cond(x.sum() > 0, lambda: op(x), lambda: x + 1)

    op = probe(look)
    torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1, requires_grad=True))
    assert seen == {(False,), ("autograd.Function", False), ("autograd.Function", True), ("cond", False)}


SWITCH = 0


def test_what_makes_dynamo_compile_again(probe, monkeypatch):
    graphs, module = [], sys.modules[__name__]
    op = probe(lambda _: internals.node_that_dynamo_runs() and internals.recompile_on_change(module, "SWITCH"))
    compiled = torch.compile(lambda x: op(x), backend=lambda graph, _: (graphs.append(graph), graph)[1])

    def graphs_after_a_call():
        compiled(torch.ones(1))
        return len(graphs)

    assert [graphs_after_a_call(), graphs_after_a_call()] == [1, 1]
    monkeypatch.setattr(module, "SWITCH", 1)
    assert graphs_after_a_call() == 2
    internals.forget_compiled_code()
    assert graphs_after_a_call() == 3


def test_a_part_of_the_autograd_cache_key():
    source = """
        import secrets, torch
        from safeops import _torch_internals as internals

        internals.add_to_autograd_cache_key(lambda nodes: part if nodes else "no nodes")
        start = secrets.randbits(30)  # makes the graph new to the cache
        for part in (None, None, "a", "a", "b"):
            torch.compiler.reset()
            torch.compile(lambda x: x[start:])(torch.ones(2))
            print(torch._dynamo.utils.counters["aot_autograd"].pop("autograd_cache_hit", 0), end="")
    """
    result = run_script(source, TORCHINDUCTOR_AUTOGRAD_CACHE="1")
    assert result.stdout == "01010", result.stderr


def test_other_frames_that_are_not_the_users():
    with Recorder() as recorder:
        torch.ones(1)
    assert internals.is_plumbing(recorder.frame)
    assert torch.fx.symbolic_trace(nn.ReLU()).forward.__code__.co_filename.startswith(internals.FX_FILENAME)


# Modules and their replicas


def test_a_running_module_and_its_wrappers():
    frames = []

    class Model(nn.Module):
        def forward(self, x):
            frames.append(sys._getframe(1))
            return x

    model = Model()
    model(0)
    assert (frames[0].f_code, frames[0].f_locals["self"]) == (internals.MODULE_CALL, model)
    assert internals.children(torch.compile(model)) == {internals.WRAPPER_ATTRIBUTES[0]: model}


def test_the_name_that_export_gives_its_root():
    model = nn.Sequential(safeops.nn.Embedding(3, 2))
    for is_strict in (False, True):
        program = torch.export.export(model, (torch.tensor([1]),), strict=is_strict).module()
        with pytest.raises(safeops.OutOfBoundsError) as caught:
            program(torch.tensor([7]))
        assert caught.value.module == "0"


def test_a_modules_own_state():
    model = nn.BatchNorm1d(2)
    model.inner, model.bias = nn.Linear(3, 3), None
    assert internals.children(model) == {"inner": model.inner}
    assert internals.parameter_shapes(model) == [(2,)]
    assert [name for name, _ in internals.own_parameters(model)] == ["weight"]
    assert [name for name, _ in internals.own_buffers(model)] == [name for name, _ in model.named_buffers()]
    assert internals.own_parameters(nn.LazyLinear(1)) == []


def test_a_replica_is_what_torch_makes(monkeypatch):
    replicate = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(replicate, "_get_device_index", lambda device, *_: device)
    monkeypatch.setattr(
        replicate, "_broadcast_coalesced_reshape", lambda tensors, *_, **__: [[t.view_as(t) for t in tensors]]
    )
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
    theirs, ours = replicate.replicate(model, [0])[0], internals.replicate_in_place(model, shares_buffers=False)
    for original, *replicas in zip(model.modules(), theirs.modules(), ours.modules(), strict=True):
        assert [internals.is_replica(module) for module in (original, *replicas)] == [False, True, True]
        assert vars(replicas[0]).keys() == vars(replicas[1]).keys()
        for replica in replicas:
            assert list(dict(internals.own_parameters(replica))) == list(dict(original.named_parameters(recurse=False)))
    ours(torch.randn(3, 2)).sum().backward()
    assert (model[0].weight.grad is not None, model[1].num_batches_tracked) == (True, 0)


# Training loops


def test_the_steps_on_a_stack():
    optimizer, seen = torch.optim.SGD([torch.ones(1, requires_grad=True)]), []

    def closure():
        seen.extend(internals.running_steps(sys._getframe()))

    optimizer.step(closure=closure)
    closure()
    assert [(args, list(kwargs)) for args, kwargs in seen] == [((optimizer,), ["closure"])]


def test_a_process_that_is_being_spawned(tmp_path):
    (tmp_path / "main.py").write_text(
        "import multiprocessing\n"
        "from safeops._torch_internals import is_being_spawned\n"
        "def show(): print(is_being_spawned(multiprocessing.current_process()), flush=True)\n"
        "show()\n"
        "if __name__ == '__main__': multiprocessing.get_context('spawn').Process(target=show).start()\n"
    )
    assert not internals.is_being_spawned(multiprocessing.current_process())
    assert run_python(tmp_path / "main.py").stdout.split() == ["False", "True", "False"]


def test_what_a_child_inherits(monkeypatch):
    monkeypatch.setitem(internals.inherited_by_children(multiprocessing.current_process()), "note", 7)
    assert internals.inherited_by_children(multiprocessing.get_context("spawn").Process())["note"] == 7


def test_torch_carries_exceptions_in_this_wrapper():
    assert torch.utils.data._utils.worker.ExceptionWrapper is internals.ExceptionWrapper
    assert sys.modules["torch.nn.parallel.parallel_apply"].ExceptionWrapper is internals.ExceptionWrapper
    with pytest.raises(KeyError, match="lost"):
        internals.ExceptionWrapper((KeyError, KeyError("lost"), None)).reraise()


@pytest.mark.parametrize("updates", [False, True])
def test_a_restarted_scaler_unscales_again(updates):
    weight = torch.zeros((), requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("cpu")
    scaler.scale(weight).backward()
    scaler.unscale_(optimizer)
    optimizer.zero_grad()
    internals.restart_scaler_step(scaler)
    if updates:
        scaler.update()
    scaler.scale(weight).backward()
    scaler.step(optimizer)
    assert weight.item() == -1


# Data loaders


def test_the_keys_of_each_batch():
    source = """
        import torch
        from safeops import _torch_internals as internals

        def notice(fetch: internals.Fetch, data):
            print(fetch.number, fetch.keys, (data // 10).tolist())

        internals.observe_loaders([1], notice)
        data = torch.arange(4) * 10
        for options in ({}, {"num_workers": 2}, {"num_workers": 1, "in_order": False}):
            list(torch.utils.data.DataLoader(data, 2, sampler=[3, 1, 0], **options))
        with internals.loaders_unobserved():
            list(torch.utils.data.DataLoader(data))
    """
    known, unknown = ["0 [3, 1] [3, 1]", "1 [0] [0]"], ["0 None [3, 1]", "1 None [0]"]
    assert run_script(source).stdout.splitlines() == known * 2 + unknown


def test_the_table_of_buffers():
    module, replacement = torch.nn.Module(), torch.ones(1)
    module.register_buffer("kept", None)
    module.register_buffer("cache", torch.zeros(1), persistent=False)
    internals.buffer_table(module)["kept"] = replacement
    assert module.kept is replacement
    assert [internals.is_persistent(module, name) for name in ("kept", "cache")] == [True, False]
