"""Where the guard reaches, and what it leaves behind."""

import threading
import traceback
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import safeops
from tests.support import assert_equal, fault_of, fields, next_line, on_another_thread, pending, run_script


def bad_lookup(device="cpu"):
    return torch.ones(3, device=device)[torch.tensor([3], device=device)]


def is_stock():
    with pytest.raises(IndexError) as caught:
        bad_lookup()
    return not isinstance(caught.value, safeops.SafeOpsError)


def test_it_nests_and_leaves_stock_behind():
    assert is_stock()
    with safeops.guard():
        with pytest.raises(safeops.OutOfBoundsError), safeops.guard(on_fault="defer"):  # noqa: PT012
            assert bad_lookup().tolist() == [0]
            reached_the_end = True
        assert reached_the_end
        assert not is_stock()
    assert is_stock()
    with pytest.raises(KeyError), safeops.guard():
        raise KeyError
    assert is_stock()


def test_it_decorates_and_refuses_bad_options():
    assert fault_of(safeops.guard()(bad_lookup)).op == "index"
    with pytest.raises(ValueError, match="choose from"):
        safeops.guard(on_fault="ignore")
    assert is_stock()


def test_warn_goes_on(device):
    with safeops.guard(on_fault="warn"), pytest.warns(safeops.SafeOpsWarning, match=r"indices\[0\]\[0\] is 3"):  # noqa: PT031
        assert bad_lookup(device).tolist() == [0]
        safeops.check()


def test_a_deferred_fault_stops_the_optimizer(device):
    layer = torch.nn.Embedding(3, 2, device=device)
    optimizer, before = torch.optim.SGD(layer.parameters(), lr=1), layer.weight.detach().clone()
    with safeops.guard(on_fault="defer"):
        line = next_line()
        layer(torch.tensor([0, 3], device=device)).sum().backward()
        assert fault_of(optimizer.step).call_site == line
    assert_equal(layer.weight.detach(), before)


def test_other_threads(device):
    with safeops.guard():
        assert on_another_thread(lambda: fault_of(bad_lookup, device)).op == "index"


def test_backward(device):
    class Faulty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad.index_select(0, torch.tensor([0, 2], device=device))

    result = Faulty.apply(torch.ones(2, device=device, requires_grad=True)).sum()
    with safeops.guard():
        assert fields(fault_of(result.backward), "op", "position", "phase") == ("index_select", (1,), "backward")


def test_an_index_changed_before_stocks_backward(device):
    ids, table = torch.tensor([0, 1], device=device), torch.ones(3, 2, device=device, requires_grad=True)
    loss = F.embedding(ids, table).sum()
    ids.data[1] = 9
    with safeops.guard():
        assert fields(fault_of(loss.backward), "op", "value", "phase") == ("embedding", 9, "backward")


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_ops_inside_other_ops(device):
    state, order = torch.ones(1, 2, 3, device=device), torch.tensor([0, 2], device=device)
    scripted = torch.jit.CompilationUnit("def pick(x, i):\n    return x.index_select(1, i)\n").pick
    with safeops.guard():
        with pytest.raises(RuntimeError, match=r"index_select: index\[1\] is 2"):  # TorchScript keeps only the text
            scripted(state, order)
        assert fault_of(torch.ops.aten._unsafe_index, state, [None, order]).argument == "indices[1]"


def test_subclasses(device):
    class Tagged(torch.Tensor):
        pass

    class Wrapper(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def __new__(cls, inner):
            wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
            wrapper.held = inner
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs=None):
            return cls(op(*[getattr(arg, "held", arg) for arg in args], **kwargs or {}))

    x, i = torch.ones(3, device=device), torch.tensor([2], device=device)
    for wrap in (lambda tensor: tensor.as_subclass(Tagged), Wrapper):
        with safeops.guard():
            assert fault_of(wrap(x).index_select, 0, i + 1).value == 3
        with safeops.guard(on_fault="defer"):
            assert type(wrap(x).index_select(0, i)) is type(wrap(x))


def test_checkpointing_may_recompute_under_other_options(device):
    x, i = torch.ones(3, device=device, requires_grad=True), torch.tensor([2, 2], device=device)
    with safeops.guard():
        with safeops.collect() as faults:
            loss = checkpoint(lambda x: (x.gather(0, i) * x[i]).sum(), x, use_reentrant=False)
        loss.backward()
    assert (faults, x.grad.tolist()) == ([], [0, 0, 4])


def test_our_own_ops_report_once_inside_it(device):
    scores = torch.full((2, 3), torch.nan, device=device)
    with safeops.guard(finite="all"), safeops.collect() as faults:
        safeops.cross_entropy(scores, torch.tensor([0, 1], device=device))
    assert [fields(fault, "argument", "repeats") for fault in faults] == [("output", 0)]


@pytest.mark.simulator
def test_under_capture_it_uses_the_ops_that_can_go_on_past_a_fault(sim):
    x, i, results = torch.ones(3, requires_grad=True), torch.tensor([2]), []
    with safeops.guard():
        assert x[i].grad_fn.name() == "IndexBackward0"
        replay = sim.capture(lambda: results.append(x[i]))
        i[0] = 3
        replay()
        assert (results[0].grad_fn.name(), pending().value) == ("SafeopsGatherBackward", 3)


def test_an_op_that_we_cannot_stand_in_for_is_still_checked():
    """Stock writes to an expanded tensor through a subscript, with a warning, and safeops' own op refuses to."""
    x, i = torch.ones(1).expand(3), torch.tensor([3])
    with safeops.guard(), safeops.collect(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert x.index_put_((i - 1,), torch.tensor([5.0])).tolist() == [5, 5, 5]
        assert fault_of(x.index_put_, (i,), torch.ones(1)).value == 3


def test_the_traceback_ends_at_the_users_line():
    with safeops.guard():
        frames = traceback.extract_tb(fault_of(bad_lookup).__traceback__)
    assert frames[-1].name == "bad_lookup"


def test_leaving_while_other_threads_are_inside_ops():
    stop, errors = threading.Event(), []

    def work():
        x, i = torch.ones(64, 8, requires_grad=True), torch.arange(64)
        try:
            while not stop.is_set():
                assert F.embedding(i, x)[i].sum() == 512
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work) for _ in range(3)]
    with safeops.guard():
        for thread in threads:
            thread.start()
    for turn in range(200):
        with safeops.guard(on_fault=("raise", "defer")[turn % 2]):
            torch.ones(2)[torch.tensor([1])]
    stop.set()
    for thread in threads:
        thread.join()
    assert errors == []


def test_a_fresh_process_prints_nothing_and_exits_cleanly():
    result = run_script("""
        import torch, safeops

        with safeops.guard():
            torch.ones(4)[torch.tensor([1])]
        assert not torch.cuda.is_initialized()
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("on_fault", ["raise", "defer"])
def test_tracing_is_left_alone(on_fault):
    def loss(x, i):
        return F.cross_entropy(F.embedding(i, x)[i] + F.one_hot(i, 3), i)

    class Model(torch.nn.Module):
        forward = staticmethod(loss)

    x, i = torch.randn(3, 3), torch.tensor([2, 0, 1])
    expected = loss(x, i)
    torch.compiler.reset()
    with safeops.guard(on_fault=on_fault):
        program = torch.export.export(Model(), (x, i))
        compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close((compiled(x, i), program.module()(x, i)), (expected, expected))
        assert not any("safeops" in str(node.target) for node in program.graph.nodes)
        with safeops.options(on_fault="raise"):
            assert fault_of(compiled, x, i + 1).op == "embedding"


def test_a_fault_stays_pending_if_the_block_ends_in_another_error():
    with pytest.raises(KeyError), safeops.guard(on_fault="defer"):  # noqa: PT012
        bad_lookup()
        raise KeyError
    assert pending().op == "index"


def test_having_been_entered_it_changes_no_graph():
    prelude = """
        import torch, torch.nn.functional as F

        class Model(torch.nn.Module):
            def forward(self, x, i):
                loss = F.cross_entropy(x.take_along_dim(i[None], 1), i[:1])
                return loss, F.one_hot(i, 3), F.embedding_bag(i[None], x)

        def ops():
            program = torch.export.export(Model(), (torch.ones(3, 3)[:1], torch.zeros(3, dtype=torch.long)))
            return [node.target for node in program.run_decompositions().graph.nodes]
    """
    guarded = """
        import safeops
        with safeops.guard():
            guarded = ops()
        print(*ops(), ops() == guarded)
    """
    result = run_script(prelude + guarded)
    assert result.stdout.endswith("True\n"), result.stderr
    assert not [op for op in ("cross_entropy", "one_hot", "take_along_dim", "bag.padding_idx") if op in result.stdout]
    assert result.stdout == run_script(prelude + "    print(*ops(), True)").stdout  # a process with no safeops
