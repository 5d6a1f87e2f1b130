"""Every op under torch.compile and torch.export, with its checks still in the graph."""

import io

import pytest
import torch
from torch.autograd import forward_ad

import safeops
from tests.cases import every_case, spoilt
from tests.support import NAN, fault_of, fields, next_line, stock


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Layer(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.call = case.call

    def forward(self, index, *values):
        return self.call(safeops, index, *values)


class Model(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.layer = Layer(case)

    def forward(self, index, values):
        return self.layer(index, *values)


def with_gradients(output, values):
    return output, torch.autograd.grad(output.sin().sum(), values)


@every_case
def test_inductor_with_dynamic_shapes(case, device):
    index, *values = case.inputs(device, requires_grad=True)
    model = Model(case)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    expected = with_gradients(case.stock(index, *values), values)
    torch.testing.assert_close(with_gradients(compiled(index, values), values), expected)
    bad, _ = spoilt(index)
    assert fault_of(compiled, bad, values).to_dict() == fault_of(model, bad, values).to_dict()


@every_case
@pytest.mark.parametrize("strict", [False, True])
def test_export(case, strict, device):
    index, *values = case.inputs(device)
    model, file = Model(case), io.BytesIO()
    torch.export.save(torch.export.export(model, (index, values), strict=strict), file)
    exported = torch.export.load(io.BytesIO(file.getvalue())).module()
    bad, _ = spoilt(index)
    assert fault_of(exported, bad, values).to_dict() == fault_of(model, bad, values).to_dict()
    safeops.configure(on_fault="defer")  # the program follows the settings as it runs
    exported(bad, values)
    assert fault_of(safeops.check).value == 99

    tangents, results = tuple(map(torch.randn_like, values)), []
    for function in (lambda *values: exported(index, list(values)), lambda *values: case.stock(index, *values)):
        leaves = [value.clone().requires_grad_() for value in values]
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(*map(forward_ad.make_dual, values, tangents))).tangent
        gradient = torch.func.grad(lambda *values, function=function: function(*values).sin().sum())(*values)
        results.append(
            (
                with_gradients(function(*leaves), leaves),
                tangent,
                gradient,
                torch.func.jvp(function, tuple(values), tangents),
            )
        )
    torch.testing.assert_close(*results)


def test_one_graph_serves_every_size(device):
    def layer(ops, table, ids, targets):
        rows = ops.embedding(ids, table, padding_idx=0)
        return ops.scatter_add(torch.zeros_like(table), 0, targets[:, None].expand_as(rows), rows)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for rows, count, stance in ((5, 7, "default"), (11, 30, "fail_on_recompile")):
        table = torch.randn(rows, 4, device=device, requires_grad=True)
        ids, targets = torch.randint(rows, (count,), device=device), torch.randint(rows, (count,), device=device)
        with torch.compiler.set_stance(stance):
            actual = with_gradients(compiled(safeops, table, ids, targets), table)
        torch.testing.assert_close(actual, with_gradients(layer(stock, table, ids, targets), table))


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(safeops, *args)


SIZED_BY_DATA = {
    "one_hot": lambda m, x, i: m.one_hot(i),
    "sum": lambda m, x, i: m.torch_scatter.scatter_sum(x, i, 0),
    "softmax": lambda m, x, i: m.torch_scatter.scatter_softmax(x, i, 0),
    "mask": lambda m, x, i: m.index_put(x, (i > 0,), x[0]),
    "mask of rank 2": lambda m, x, i: m.index_put(x, (x > 0,), x[0, 0], True),
}


@pytest.mark.parametrize("name", SIZED_BY_DATA)
@pytest.mark.parametrize("tracer", ["export", "fullgraph", "graph break"])
def test_a_size_that_depends_on_the_data(name, tracer):
    model, x = Apply(SIZED_BY_DATA[name]), torch.randn(4, 3)
    if tracer == "export":
        traced = torch.export.export(model, (x, torch.tensor([0, 1, 0, 1]))).run_decompositions().module()
    else:
        traced = torch.compile(model, backend="aot_eager", fullgraph=tracer == "fullgraph")
    for index in (torch.tensor([0, 1, 0, 1]), torch.tensor([3, 2, 0, 3])):
        torch.testing.assert_close(traced(x, index), model(x, index))


def test_bags_of_a_dynamic_number():
    model, table = Apply(lambda m, *args: m.embedding_bag(*args)), torch.randn(5, 2)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for count in (3, 6):
        inputs = torch.arange(2 * count) % 5, table, 2 * torch.arange(count)
        torch.testing.assert_close(compiled(*inputs), stock.embedding_bag(*inputs))


def test_an_exported_call_on_constants_keeps_its_line():
    ids, table = torch.tensor([1]), torch.ones(3, 2)
    site = next_line()
    model = Apply(lambda m, x: x + m.embedding(ids, table))
    exported = torch.export.export(model, (torch.ones(2),), strict=False).module()
    ids += 8  # which the program holds
    assert fault_of(exported, torch.ones(2)).call_site == site


def test_export_with_dynamic_shapes():
    module = safeops.nn.Embedding(5, 2)
    shapes = ({0: torch.export.Dim("length")},)
    exported = torch.export.export(module, (torch.zeros(3, dtype=torch.long),), dynamic_shapes=shapes)
    assert fault_of(exported.run_decompositions().module(), torch.arange(9)).position == (5,)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_check_with_an_unused_result_is_kept(requires_grad, device):
    @torch.compile(fullgraph=True)
    def function(table, ids):
        safeops.embedding(ids, table)
        return table.t()

    table = torch.ones(2, 2, device=device, requires_grad=requires_grad)
    assert fault_of(function, table, torch.tensor([7], device=device)).value == 7


def test_backward_is_checked_with_the_options_of_its_forward(device):
    def function(table, ids):
        return safeops.embedding(ids, table)

    site = (__file__, function.__code__.co_firstlineno + 1)
    compiled = torch.compile(function, fullgraph=True)
    inputs = torch.ones(2, 2, device=device, requires_grad=True), torch.tensor([1], device=device)
    grad = torch.tensor([[0, NAN]], device=device)
    unchecked = compiled(*inputs)
    with safeops.options(finite="all"):
        checked = compiled(*inputs)
        unchecked.backward(grad)
    assert fields(fault_of(checked.backward, grad), "phase", "position", "call_site") == ("backward", (0, 1), site)


def test_modes_in_a_compiled_model(device):
    model = torch.compile(torch.nn.Sequential(safeops.nn.Embedding(3, 2, device=device)), fullgraph=True)
    bad = torch.tensor([7], device=device)
    with safeops.collect() as faults:
        site = next_line()
        model(bad).sum().backward()
    assert [fields(fault, "module", "call_site", "repeats") for fault in faults] == [("0", site, 0)]
    safeops.configure(on_fault="defer")
    assert model(bad).tolist() == [[0, 0]]
    assert fault_of(safeops.check).value == 7


def test_layers_that_share_a_graph_keep_their_names():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = safeops.nn.Embedding(3, 2)

        def forward(self, ids):
            return ids + 2 + 0 * self.table(ids).sum().long()

    model = torch.nn.Sequential(Block(), Block(), Block())
    for block in model:
        block.compile(fullgraph=True, backend="aot_eager")
    assert fault_of(model, torch.tensor([0])).module == "2.table"


def test_an_in_place_destination_is_unchanged_by_a_fault(device):
    compiled = torch.compile(lambda *args: safeops.index_add_(*args), fullgraph=True)
    table, ones = torch.zeros(3, device=device), torch.ones(2, device=device)
    fault_of(compiled, table, 0, torch.tensor([0, 9], device=device), ones)
    assert table.tolist() == [0, 0, 0]
    compiled(table, 0, torch.tensor([0, 2], device=device), ones)
    assert table.tolist() == [1, 0, 1]


def test_embedding_options(device):
    options = {"padding_idx": -1, "max_norm": 1.0, "scale_grad_by_freq": True}
    theirs, ours = (
        torch.nn.Embedding(4, 3, device=device, **options),
        safeops.nn.Embedding(4, 3, device=device, **options),
    )
    ours.load_state_dict(theirs.state_dict())
    ids = torch.tensor([3, 1, 1], device=device)
    actual = with_gradients(torch.compile(ours, fullgraph=True, backend="aot_eager")(ids), ours.weight)
    torch.testing.assert_close((actual, ours.weight), (with_gradients(theirs(ids), theirs.weight), theirs.weight))


def test_compiled_transforms(device):
    def per_sample_gradients(ops, table, ids):
        return torch.vmap(torch.func.grad(lambda table, ids: ops.embedding(ids, table).sin().sum()), (None, 0))(
            table, ids
        )

    inputs = torch.randn(4, 3, device=device), torch.tensor([[1, 1], [0, 2]], device=device)
    compiled = torch.compile(per_sample_gradients, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(safeops, *inputs), per_sample_gradients(stock, *inputs))
