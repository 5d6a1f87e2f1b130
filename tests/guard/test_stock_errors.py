"""Under pytest's plugin, a fault is also the error that stock raises on the CPU, by type and by text."""

import pytest
import torch
import torch.nn.functional as F

import safeops
from safeops._guard import stock_errors
from tests.guard.data_calls import DATA_CALLS
from tests.guarded_calls import SPELLINGS
from tests.support import NAN, fault_of


def with_bad_index(spelling, value):
    return lambda: spelling.call(torch.rand(5, 3), torch.tensor([0, 1, value, 3]))


def with_bad_data(each):
    return lambda: each.call(torch.rand(each.shape), torch.tensor(each.bad, dtype=each.dtype))


def bags(*offsets):
    return lambda: F.embedding_bag(torch.tensor([0, 1, 2]), torch.ones(3, 2), torch.tensor(offsets))


CALLS = {
    **{f"{each.name}-{value}": with_bad_index(each, value) for each in SPELLINGS for value in (7, -9)},
    **{each.name: with_bad_data(each) for each in DATA_CALLS if not each.is_trusted_by_stock},
    "first-offset": bags(1, 2),
    "last-offset": bags(0, 9),
    "binary_cross_entropy": lambda: F.binary_cross_entropy(torch.tensor([1.5]), torch.ones(1)),
    "multinomial": lambda: torch.multinomial(torch.tensor([1, NAN]), 1),
    "multinomial-empty": lambda: torch.multinomial(torch.zeros(2), 2, replacement=True),
    "masked_scatter": lambda: torch.zeros(3).masked_scatter(torch.ones(3, dtype=torch.bool), torch.ones(1)),
    "vmap": lambda: torch.vmap(lambda ids: F.embedding(ids, torch.ones(3, 2)))(torch.tensor([[7]])),
    "grad": lambda: torch.func.grad(lambda x: F.cross_entropy(x, torch.tensor([7])))(torch.ones(1, 3)),
}
TRUSTED = {
    **{each.name: with_bad_data(each) for each in DATA_CALLS if each.is_trusted_by_stock},
    "middle-offset": bags(0, 2, 1, 3),
}


def error_of(call):
    try:
        call()
    except Exception as error:
        return error
    return None


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_it_is_stocks_error_and_then_ours(call):
    stock = error_of(call)
    with safeops.guard():
        plain = fault_of(call)
        with stock_errors.quoting():
            quoted = error_of(call)
    assert not isinstance(stock, safeops.SafeOpsError)
    headline = str(plain).partition("\n")[0]
    assert isinstance(quoted, type(stock or plain))
    assert str(quoted).startswith(f"{stock}\n{headline}" if stock else headline)


@pytest.mark.parametrize("call", TRUSTED.values(), ids=TRUSTED)
def test_stock_is_not_run_where_it_trusts_its_data(call, monkeypatch):
    quoted, runs = stock_errors.quoted, []
    monkeypatch.setattr(stock_errors, "quoted", lambda error, op, _: quoted(error, op, lambda: runs.append(op)))
    with safeops.guard(), stock_errors.quoting():
        fault_of(call)
    assert runs == []


def test_the_destination_is_still_unchanged():
    table = torch.zeros(3)
    with safeops.guard(), stock_errors.quoting():
        fault = fault_of(table.scatter_, 0, torch.tensor([0, 7]), 1.0)
    assert (str(fault).startswith("index 7 is out of bounds"), table.tolist()) == (True, [0, 0, 0])
