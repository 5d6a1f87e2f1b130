"""What a block with scope="thread" takes, and what it leaves to the others."""

import asyncio
import contextlib
import contextvars
import gc
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import safeops
from tests.support import NAN, fault_of, fields, look_up, on_another_thread, pending, run_script

DEFAULTS = {"on_fault": "raise", "finite": "auto", "save_to": False}


@contextlib.contextmanager
def on_another_thread_during(block):
    """Yields what the block does, and a function that runs a call inside it."""
    with ThreadPoolExecutor(1) as pool:
        value = pool.submit(block.__enter__).result()
        try:
            yield value, lambda function: pool.submit(function).result()
        finally:
            pool.submit(block.__exit__, None, None, None).result()


def is_guarded():
    with pytest.raises(IndexError) as caught:
        torch.ones(3)[torch.tensor([5])]
    return isinstance(caught.value, safeops.SafeOpsError)


def values(faults):
    return [fault.value for fault in faults]


@pytest.mark.parametrize("block", [safeops.options, safeops.guard, safeops.collect, safeops.watch])
def test_a_misspelt_scope_is_refused(block):
    with pytest.raises(ValueError, match="scope cannot be 'task'; choose from 'process', 'thread'"):
        block(scope="task")


def test_options_and_the_guard_stay_on_their_thread(tmp_path):
    with safeops.guard(finite="nan", save_to=tmp_path, scope="thread"):
        assert safeops.get_options() == {"on_fault": "raise", "finite": "nan", "save_to": str(tmp_path)}
        assert (is_guarded(), on_another_thread(is_guarded)) == (True, False)
        assert on_another_thread(safeops.get_options) == DEFAULTS
        assert on_another_thread(lambda: fault_of(look_up, [7], "cpu")).saved_to is None
    assert (is_guarded(), safeops.get_options(), len(list(tmp_path.iterdir()))) == (False, DEFAULTS, 1)


def test_it_outranks_the_blocks_of_other_threads(device):
    with (
        safeops.options(on_fault="raise", scope="thread"),
        on_another_thread_during(safeops.options(on_fault="warn", finite="off")),
        on_another_thread_during(safeops.collect()) as (theirs, _),
    ):
        assert safeops.get_options() == {**DEFAULTS, "finite": "off"}
        assert fault_of(look_up, [7], device).value == 7
    assert theirs == []


def test_blocks_of_one_thread_nest_whatever_their_scopes(device):
    with safeops.collect() as outer, safeops.options(on_fault="raise", scope="thread"):
        look_up([7], device)
        with safeops.options(on_fault="warn"), safeops.collect() as inner:
            assert safeops.get_options()["on_fault"] == "warn"
            look_up([8], device)
            on_another_thread(lambda: look_up([9], device))
    assert (values(outer), values(inner), inner[0].repeats) == ([7], [8], 1)


def test_check_and_a_step_raise_their_own_faults(device):
    weight = torch.ones(1, requires_grad=True, device=device)
    weight.grad = torch.ones_like(weight)
    theirs, ours = torch.optim.SGD([weight], lr=1), torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
    with on_another_thread_during(safeops.options(on_fault="defer", scope="thread")) as (_, inside):
        inside(lambda: look_up([7], device))
        safeops.check()
        look_up([8], device, on_fault="defer")
        assert fields(inside(lambda: fault_of(ours.step)), "value", "others") == (7, ())
        inside(safeops.check)
        assert pending().value == 8
        theirs.step()
    assert weight.item() == 0


def test_an_inner_block_answers_for_the_outer_one(device):
    with safeops.options(on_fault="defer", scope="thread"):
        look_up([7], device)
        with pytest.raises(safeops.OutOfBoundsError), safeops.options(scope="thread"):
            pass


def test_a_fault_leaves_with_another_exception_and_not_with_the_next_request(device):
    with pytest.raises(KeyError) as caught, safeops.options(on_fault="defer", scope="thread"):  # noqa: PT012
        look_up([7], device)
        raise KeyError
    assert "input[0] is 7" in caught.value.__notes__[0]
    with safeops.options(scope="thread"):
        pass


def test_whoever_reads_a_fault_saves_it_where_its_block_says(sim, tmp_path):
    with safeops.options(on_fault="defer", save_to=tmp_path, scope="thread"):
        look_up([7], "cpu")
        on_another_thread(safeops.check)
        assert pending().saved_to.startswith(str(tmp_path))


def test_a_replay_answers_to_the_block_that_reads_it(sim):
    ids, table = torch.tensor([1]), torch.ones(3, 2)
    look_up([1], "cpu")
    with safeops.options(scope="thread"):
        replay = sim.capture(lambda: safeops.embedding(ids, table))
    ids[0] = 7
    with safeops.collect(scope="thread") as faults:
        replay()
    assert values(faults) == [7]


# An explicit on_fault="raise"


@pytest.mark.parametrize("way", ["keyword", "module", "compiled", "vmap"])
def test_another_threads_collect_leaves_a_call_that_says_raise(way, device):
    ids, table = torch.tensor([[7]], device=device), torch.ones(3, 2, device=device)

    def call_with(**options):
        def call(ids):
            return safeops.embedding(ids, table, **options)

        return {
            "keyword": call,
            "module": safeops.nn.Embedding.from_pretrained(table, **options),
            "compiled": torch.compile(call, backend="aot_eager", fullgraph=True),
            "vmap": torch.vmap(call),
        }[way]

    with on_another_thread_during(safeops.collect()) as (theirs, inside):
        assert fault_of(call_with(on_fault="raise"), ids).value == 7
        assert call_with()(ids + 1).sum() == 0
    assert values(theirs) == [8]
    with on_another_thread_during(safeops.collect()) as (theirs, inside):
        assert inside(lambda: call_with(on_fault="raise")(ids)).sum() == 0
    assert values(theirs) == [7]


@pytest.mark.parametrize("scope", ["process", "thread"])
def test_replicas_are_inside_their_callers_block(scope):
    model = safeops.nn.DataParallel(safeops.nn.Embedding(3, 2, on_fault="raise"), device_ids=["cpu", "cpu"])
    with safeops.collect(scope=scope) as faults:
        model(torch.tensor([1, 7]))
    assert values(faults) == [7]


# Backward


def test_an_ops_backward_belongs_to_its_block_on_any_thread(device):
    table = torch.ones(3, 2, device=device, requires_grad=True)
    with safeops.collect(scope="thread") as faults:
        rows = safeops.embedding(torch.tensor([1], device=device), table, finite="all")
        on_another_thread(lambda: rows.backward(torch.full_like(rows, NAN)))
    assert [fault.phase for fault in faults] == ["backward"]


def deep_in_backward(work):
    """Past 60 nested passes, autograd moves to a thread of its own, as it does for a GPU."""
    threads = []

    class Nested(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, depth):
            ctx.depth = depth
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            if ctx.depth:
                with torch.enable_grad():
                    Nested.apply(torch.ones((), requires_grad=True), ctx.depth - 1).backward()
            else:
                threads.append(threading.get_ident())
                contextvars.Context().run(work)  # some releases of torch bring the caller's, and some do not
            return grad, None

    Nested.apply(torch.ones((), requires_grad=True), 65).backward()
    assert threads[0] != threading.get_ident()


def test_autograds_own_threads_are_inside_the_block():
    with safeops.guard(scope="thread"), safeops.collect(scope="thread") as faults:
        deep_in_backward(lambda: torch.ones(3)[torch.tensor([7])])
    with safeops.collect() as by_keyword:
        deep_in_backward(lambda: look_up([8], "cpu", on_fault="raise"))
    assert values(faults + by_keyword) == [7, 8]


def test_a_watch_follows_backward_to_autograds_threads():
    def work():
        torch.zeros((), requires_grad=True).sqrt().backward()

    with pytest.raises(safeops.NonFiniteError, match=r"div made it from \(1.0, 0.0\)"), safeops.watch(scope="thread"):
        deep_in_backward(torch.enable_grad()(work))


def test_a_checkpoint_goes_on_past_its_fault(device):
    table, ids = torch.ones(3, 2, device=device, requires_grad=True), torch.tensor([1, 7], device=device)
    with safeops.guard(scope="thread"), safeops.collect(scope="thread") as faults:
        torch.utils.checkpoint.checkpoint(lambda: table[ids].square(), use_reentrant=False).sum().backward()
    assert ([(fault.value, fault.repeats) for fault in faults], table.grad.sum(1).tolist()) == ([(7, 0)], [0, 4, 0])


# Tasks


def test_what_a_task_starts_is_inside_its_block_while_that_is_open():
    async def later(event):
        await event.wait()
        return safeops.get_options()

    async def with_its_own_block():
        with safeops.options(scope="thread"):
            return safeops.get_options()["finite"], fault_of(look_up, [9], "cpu").value

    async def main():
        ended = asyncio.Event()
        with safeops.options(finite="off", scope="thread"), safeops.collect(scope="thread") as faults:
            await asyncio.to_thread(look_up, [7], "cpu")
            straggler = asyncio.create_task(later(ended))
            assert await asyncio.create_task(with_its_own_block()) == ("off", 9)
        with safeops.options(finite="nan", scope="thread"):
            ended.set()
            return values(faults), await straggler

    assert asyncio.run(main()) == ([7], DEFAULTS)


def test_as_a_decorator_of_a_coroutine():
    @safeops.options(on_fault="defer", scope="thread")
    async def handle(id):
        rows = look_up([id], "cpu")
        await asyncio.sleep(0)
        return rows.sum().item()

    async def main():
        return await asyncio.gather(handle(1), handle(7), handle(2), return_exceptions=True)

    good, bad, also_good = asyncio.run(main())
    assert (good, bad.value, also_good) == (2, 7, 2)


def test_an_abandoned_block_leaves_the_running_one_alone():
    def request():
        with safeops.options(finite="off", scope="thread"):
            yield

    abandoned = request()
    contextvars.Context().run(next, abandoned)
    with safeops.options(finite="nan", scope="thread"):
        del abandoned
        gc.collect()
        assert safeops.get_options()["finite"] == "nan"


# Compiled code


def test_one_compiled_function_serves_threads_with_different_options():
    table = torch.tensor([1.0, NAN])
    own = torch.compile(lambda ids: safeops.gather(table, 0, ids), backend="aot_eager", fullgraph=True)
    stock = torch.compile(lambda ids: table[ids] + 1, backend="aot_eager", fullgraph=True)

    def outside():
        with pytest.raises(IndexError) as caught:
            stock(torch.tensor([7]))
        return type(fault_of(own, torch.tensor([1]))), type(caught.value)

    with safeops.guard():  # which compiles everything anew, the first time
        pass
    for _ in range(2):
        assert outside() == (safeops.NonFiniteError, IndexError)
        with safeops.guard(finite="off", scope="thread"):
            assert own(torch.tensor([1])).isnan().all()
            assert fault_of(stock, torch.tensor([7])).value == 7
            assert on_another_thread(outside) == (safeops.NonFiniteError, IndexError)


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_backward_in_a_compiled_function():
    table = torch.ones(3, 2, requires_grad=True)
    step = torch.compile(lambda ids: safeops.embedding(ids, table).sum().backward(), backend="aot_eager")
    with safeops.collect(scope="thread") as faults:
        step(torch.tensor([1, 7]))
    assert (values(faults), table.grad.sum(1).tolist()) == ([7], [0, 2, 0])


# Watch


def spoil(model, device):
    model(torch.full((1, 2), NAN, device=device)).sum().backward()


@pytest.mark.parametrize("has_model", [False, True])
def test_a_watch_sees_its_own_thread_alone(has_model, device):
    model = nn.Linear(2, 2, device=device)
    with safeops.watch(model if has_model else None, scope="thread"):
        on_another_thread(lambda: (spoil(model, device), safeops.check(), model.zero_grad()))
        safeops.check()
        spoil(model, device)
        on_another_thread(safeops.check)
        assert pending().origin.phase == "forward"
    assert not model._forward_hooks and not torch.nn.modules.module._global_forward_pre_hooks  # noqa: PT018


def test_a_watch_of_the_process_gives_each_owner_its_faults(device):
    model = nn.Linear(2, 2, device=device)
    with safeops.watch(), on_another_thread_during(safeops.collect(scope="thread")) as (theirs, inside):
        inside(lambda: spoil(model, device))
        safeops.check()
    assert len(theirs) == 1


def test_a_watch_that_ends_first_loses_nothing(device):
    with on_another_thread_during(safeops.collect(scope="thread")) as (theirs, inside), safeops.watch():
        inside(lambda: spoil(nn.Linear(2, 2, device=device), device))
    assert len(theirs) == 1


# Processes


def test_a_forked_child_collects_nothing_for_its_parent():
    child = multiprocessing.get_context("fork").Process(target=fault_of, args=(look_up, [7], "cpu"))
    with safeops.collect(scope="thread"):
        child.start()
        child.join()
    assert child.exitcode == 0


def test_a_block_that_never_ends_still_fails_the_process():
    result = run_script("""
        import threading, torch, safeops

        def work():
            safeops.guard(on_fault="defer", scope="thread").__enter__()
            torch.ones(3)[torch.tensor([7])]

        threading.Thread(target=work).start()
    """)
    assert (result.returncode, result.stderr.count("a deferred fault was never raised")) == (1, 1), result.stderr
