"""on_fault, and the functions that go with it. Every device must behave alike."""

import gc
import logging
import warnings
import weakref

import pytest
import torch
import torch.utils.checkpoint

import safeops
from safeops._native import library
from tests.cases import every_case, spoilt
from tests.support import INF, NAN, fields, look_up, next_line, on_another_thread, pending, run_script


@every_case
def test_defer_reports_what_raise_does(case, device, stock_sees_no_bad_index):
    index, *values = case.inputs(device, requires_grad=True)
    bad, _ = spoilt(index)
    with pytest.raises(safeops.OutOfBoundsError) as raised:
        case.call(safeops, bad, *values)
    case.call(safeops, bad, *values, on_fault="defer").sum().backward()
    deferred, expected = pending().to_dict(), raised.value.to_dict()
    if device != "cpu" or library.is_simulating():  # a GPU's index is gone by then, and the facts with it
        assert set(deferred["message"].splitlines()) <= set(expected["message"].splitlines())
        expected |= {"lowest_valid": None, "highest_valid": None, "message": deferred["message"]}
    assert deferred == expected
    assert all(value.grad.isfinite().all() for value in values)


def test_past_a_fault_a_bad_index_reads_zeros_and_writes_nothing(device):
    index, table = torch.tensor([1, 7], device=device), torch.tensor([1.0, 2.0], device=device)
    with safeops.collect() as faults:
        assert safeops.gather(table, 0, index).tolist() == [2, 0]
        assert safeops.scatter_add_(table, 0, index, table * INF).tolist() == [1, INF]
    assert [fault.op for fault in faults] == ["gather", "scatter_add"]


def test_an_unrelated_op_never_raises_a_deferred_fault(device):
    look_up([9], device, on_fault="defer")
    assert look_up([1], device).tolist() == [[1, 1]]
    with pytest.raises(safeops.OutOfBoundsError, match="is 5,"):
        look_up([5], device)
    assert pending().value == 9


def test_a_site_keeps_its_first_fault_and_counts_the_rest(device):
    for ids in ([0], [[1, 7]], [1], [8, 8, 8], [9]):
        look_up(ids, device, on_fault="defer")
    fault = pending()
    assert fields(fault, "position", "value", "count", "total", "repeats") == ((0, 1), 7, 1, 2, 2)
    assert "2 later calls from here faulted too" in str(fault)


def test_one_check_raises_every_pending_fault(device):
    table, index = torch.ones(3, device=device), torch.tensor([5], device=device)
    safeops.index_select(table, 0, index, on_fault="defer")
    safeops.gather(table, 0, index + 1, on_fault="defer")
    fault = pending()
    assert [(each.op, each.value) for each in (fault, *fault.others)] == [("index_select", 5), ("gather", 6)]
    assert "also: gather: index[0] is 6" in str(fault)


def test_a_late_fault_outlives_its_thread_model_and_tensors(device):
    def work():
        model = torch.nn.Sequential(safeops.nn.Embedding(3, 2, device=device, on_fault="defer"))
        ids = torch.tensor([0, 4], device=device)
        site = next_line()
        model(ids)
        return site, [weakref.ref(thing) for thing in (model, model[0], model[0].weight, ids)]

    gc.disable()  # not even a cycle may hold them
    try:
        site, references = on_another_thread(work)
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()
    assert fields(pending(), "call_site", "module", "position") == (site, "0", (1,))


def test_layers_that_share_a_line_are_different_sites(device):
    layers = [safeops.nn.Embedding(size, 1, device=device) for size in (9, 2, 3)]

    class Model(torch.nn.ModuleList):
        def forward(self, ids):
            return [layer(ids) for layer in self]

    with safeops.collect() as faults:
        Model(layers)(torch.tensor([5], device=device))
    assert [(fault.module, fault.valid) for fault in faults] == [("1", range(2)), ("2", range(3))]


def test_backward_uses_the_options_of_its_forward(device):
    table = torch.ones(3, 2, device=device, requires_grad=True)
    with safeops.options(on_fault="defer", finite="all"):
        site = next_line()
        output = safeops.embedding(torch.tensor([1], device=device), table)
    on_another_thread(lambda: (output * NAN).sum().backward())
    assert fields(pending(), "phase", "argument", "call_site") == ("backward", "grad", site)


def test_recomputation_repeats_a_fault_under_the_same_name(device):
    class Model(torch.nn.Sequential):
        def forward(self, ids):
            return torch.utils.checkpoint.checkpoint(self[0], ids, use_reentrant=False, early_stop=False)

    class Block(torch.nn.Sequential):
        def forward(self, ids):
            return self[0](ids).sin()

    with safeops.collect() as faults:
        Model(Block(safeops.nn.Embedding(3, 2, device=device)))(torch.tensor([7], device=device)).sum().backward()
    assert [fields(fault, "module", "repeats") for fault in faults] == [("0.0", 1)]


def test_precedence(device):
    safeops.configure(on_fault="defer")
    look_up([4], device)
    assert pending().value == 4
    with safeops.options(on_fault="warn"), safeops.options(on_fault="raise"), safeops.options(finite="off"):
        with pytest.raises(safeops.OutOfBoundsError):
            on_another_thread(lambda: look_up([5], device))
        look_up([6], device, on_fault="defer")
        with safeops.collect() as faults:
            look_up([7], device, on_fault="raise")
        assert ([fault.value for fault in faults], pending().value) == ([7], 6)
    look_up([8], device)
    assert pending().value == 8


def test_a_block_ends_with_a_check(device):
    with pytest.raises(safeops.OutOfBoundsError, match="is 4,"), safeops.options(on_fault="defer"):
        look_up([4], device)


def test_a_block_hides_no_other_exception_and_loses_no_fault(device):
    with pytest.raises(KeyError), safeops.options(on_fault="defer"):
        {}[look_up([4], device).numel()]
    assert pending().value == 4


def test_nested_collects(device):
    with safeops.collect() as outer:
        look_up([4], device)
        with safeops.collect() as inner:
            look_up([5], device)
        look_up([6], device)
    assert [fields(fault, "value", "repeats") for fault in outer + inner] == [(4, 1), (5, 0)]


@pytest.mark.parametrize(
    "use",
    [
        safeops.configure,
        safeops.options,
        lambda **o: look_up([0], "cpu", **o),
        lambda **o: safeops.nn.Embedding(1, 1, **o),
    ],
)
def test_a_misspelt_option_is_refused(use):
    with pytest.raises(ValueError, match="on_fault cannot be 'deferr'; choose from 'raise', 'defer', 'warn'"):
        use(on_fault="deferr")
    with pytest.raises(ValueError, match="choose from 'auto', 'all', 'nan', 'off'"):
        use(finite=False)
    with pytest.raises(TypeError, match="onfault"):
        use(onfault="defer")


def test_warn_does_not_flood(device, caplog):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for bad_id in range(10, 130):
            look_up([bad_id], device, on_fault="warn")
            safeops.check()
    (warning,) = caught
    fault = warning.message.fault
    assert warning.category is safeops.SafeOpsWarning
    assert (str(warning.message), fault.value) == (str(fault), 10)
    assert (warning.filename, warning.lineno) == fault.call_site
    assert safeops.fault_counts() == {fault.call_site: 120}
    assert [record.getMessage().split()[0] for record in caplog.records] == ["OutOfBoundsError:", "10", "100"]


def test_a_warning_turned_into_an_error_loses_no_other_fault(device):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        look_up([4], device, on_fault="defer")
        with pytest.raises(safeops.SafeOpsWarning), safeops.options(on_fault="warn"):
            look_up([5], device)
    assert pending().value == 4


def test_every_mode_logs(device, caplog):
    with pytest.raises(safeops.OutOfBoundsError):
        look_up([4], device)
    with safeops.collect():
        look_up([5], device)
    look_up([6], device, on_fault="defer")
    pending()
    logged = [(record.name, record.levelno, record.fault["value"]) for record in caplog.records]
    assert logged == [("safeops", logging.ERROR, value) for value in (4, 5, 6)]


class BadIds(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        with safeops.collect():
            return look_up([4], "cpu", on_fault="defer")


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_dataloader_worker_raises_at_once(start_method):
    with pytest.raises(safeops.OutOfBoundsError, match=r"input\[0\] is 4"):
        list(torch.utils.data.DataLoader(BadIds(), num_workers=1, multiprocessing_context=start_method))


def test_a_fault_pending_at_exit_fails_the_process():
    result = run_script("""
        import atexit, multiprocessing
        atexit.register(print, "earlier handler")
        atexit.register(lambda: fault(6))  # runs after safeops has looked for the last time
        import safeops, torch
        atexit.register(print, "later handler")

        def fault(bad_id):
            safeops.embedding(torch.tensor([bad_id]), torch.ones(3, 2), on_fault="defer")

        fault(4)
        for bad_id in (0, 5):
            child = multiprocessing.get_context("fork").Process(target=fault, args=(bad_id,))
            child.start()
            child.join()
            print("child", child.exitcode, flush=True)
    """)
    assert result.returncode == 1
    assert result.stdout.splitlines() == ["child 0", "child 1", "later handler", "earlier handler"]
    assert [result.stderr.count(f"input[0] is {bad_id},") for bad_id in (4, 5, 6)] == [1, 1, 1]


def test_a_pool_worker_raises_at_once():
    result = run_script("""
        import multiprocessing, torch, safeops

        def look_up(id):
            return safeops.embedding(torch.tensor(id), torch.ones(2, 1), on_fault="defer").item()

        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(look_up, [1, 5])
    """)
    assert (result.returncode, "OutOfBoundsError: embedding: input is 5" in result.stderr) == (1, True)
