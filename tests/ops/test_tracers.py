"""Every op under the tracers other than torch.compile, and under compiled autograd."""

import io
from functools import partial

import pytest
import torch
import torch._dynamo
from torch.fx.experimental.proxy_tensor import make_fx

import safeops
from tests.cases import every_case, spoilt
from tests.support import NAN, fault_of, fields, next_line, stock


def with_gradients(function, index, *values):
    output = function(index, *values)
    return output, torch.autograd.grad(output.sin().sum(), values)


def agrees_with_stock_on_new_inputs(case, function, device):
    index, *values = case.inputs(device, requires_grad=True)
    index = (index + 1) % 5
    torch.testing.assert_close(with_gradients(function, index, *values), with_gradients(case.stock, index, *values))


@every_case
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_jit_trace(case, device):
    index, *values = case.inputs(device)
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(lambda *inputs: case.call(safeops, *inputs), (index, *values)), file)
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    agrees_with_stock_on_new_inputs(case, traced, device)
    with pytest.raises(RuntimeError, match=rf"{case.op}: .* is 99, outside"):
        traced(spoilt(index)[0], *values)


@every_case
def test_symbolic_trace(case, device):
    index, *values = case.inputs(device)
    functions = (lambda i, a: case.call(safeops, i, a), lambda i, a, b: case.call(safeops, i, a, b))
    traced = torch.fx.symbolic_trace(functions[len(values) - 1])
    traced.graph.eliminate_dead_code()
    traced.recompile()
    agrees_with_stock_on_new_inputs(case, traced, device)
    bad, position = spoilt(index)
    assert fields(fault_of(traced, bad, *values), "op", "position", "value") == (case.op, position, 99)


def test_a_symbolically_traced_model():
    model, ids = torch.nn.Sequential(safeops.nn.Embedding(5, 2), torch.nn.Tanh()), torch.tensor([4, 1])
    traced = torch.fx.symbolic_trace(model)
    torch.testing.assert_close(traced(ids), stock.embedding(ids, model[0].weight).tanh())
    assert fault_of(traced, ids + 1).value == 5


@every_case
def test_functionalize(case, device):
    index, *values = case.inputs(device)
    functional = torch.func.functionalize(partial(case.call, safeops))
    torch.testing.assert_close(functional(index, *values), case.stock(index, *values))
    assert fault_of(functional, spoilt(index)[0], *values).value == 99
    graph = make_fx(torch.func.functionalize(lambda *inputs: case.call(safeops, *inputs)))(index, *values).graph
    ops = [node.target for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    assert (any(op.namespace == "safeops" for op in ops), [op for op in ops if op._schema.is_mutable]) == (True, [])


def test_a_functionalized_write_reaches_its_base():
    def write(ops, base):
        ops.index_add_(base[1:], 0, torch.tensor([0, 0]), torch.ones(2))

    bases = torch.zeros(3), torch.zeros(3)
    torch.func.functionalize(partial(write, safeops))(bases[0])
    write(stock, bases[1])
    torch.testing.assert_close(*bases)


def compiled_backward(output, grad, backend, fullgraph=True):
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend, fullgraph=fullgraph)):
        output.backward(grad)


@every_case
def test_compiled_autograd(case, device):
    torch.compiler.reset()
    for shift in (0, 1):  # the second run reuses the graph
        index, *values = case.inputs(device, requires_grad=True)
        index = (index + shift) % 5
        output = case.call(safeops, index, *values)
        grad = torch.randn_like(output)
        compiled_backward(output, grad, "aot_eager")
        expected = torch.autograd.grad(case.stock(index, *values), values, grad)
        torch.testing.assert_close(tuple(value.grad for value in values), expected)


def test_compiled_autograd_follows_sizes_and_options(device):
    torch.compiler.reset()
    for rows, padding_idx in ((3, None), (7, None), (9, None), (9, 1)):
        table, ids = torch.randn(rows, 2, device=device, requires_grad=True), torch.arange(rows - 1, device=device)
        grad = torch.randn(rows - 1, 2, device=device)
        compiled_backward(safeops.embedding(ids, table, padding_idx), grad, "inductor")
        torch.testing.assert_close(
            table.grad, *torch.autograd.grad(stock.embedding(ids, table, padding_idx), table, grad)
        )
    site = next_line()
    output = safeops.embedding(ids, table, finite="all")
    # With fullgraph, Dynamo goes on to trace the code that handles any exception from the graph, and fails there.
    fault = fault_of(compiled_backward, output, grad * NAN, "inductor", fullgraph=False)
    assert fields(fault, "phase", "argument", "call_site") == ("backward", "grad", site)
