"""A second's worth of proof that the kernels run on a device: right answers, right faults, and life after a fault."""

from collections.abc import Callable

import torch

import safeops

_ROWS, _WIDTH, _IDS = 97, 24, 600
_BAD_PLACE = 345


class SelfTestError(RuntimeError):
    pass


def self_test(device: str) -> None:
    # Whole numbers sum exactly in any order. They are made on the CPU, like the answers.
    table = (torch.arange(_ROWS * _WIDTH).view(_ROWS, _WIDTH) % 11).float()
    ids = torch.arange(_IDS) * 7 % _ROWS
    bad_ids, bad_table = ids.clone(), table.clone()
    bad_ids[_BAD_PLACE], bad_table[5, 3] = _ROWS, float("nan")

    def look_up(ids: torch.Tensor, table: torch.Tensor) -> None:
        safeops.embedding(ids.to(device), table.to(device))

    for mode in ("raise", "defer"):
        with safeops.options(on_fault=mode, finite="all"):
            _expect(safeops.OutOfBoundsError, (_BAD_PLACE,), lambda: look_up(bad_ids, table))
            _expect(safeops.NonFiniteError, (5, 3), lambda: look_up(ids, bad_table))
            _compare_with_stock(table, ids, device)


def _expect(kind: type[safeops.SafeOpsError], position: tuple[int, ...], call: Callable[[], None]) -> None:
    try:
        call()
        safeops.check()
    except kind as fault:
        if fault.position != position:
            raise SelfTestError(f"a fault at {position} was reported at {fault.position}") from fault
    else:
        raise SelfTestError(f"a planted fault raised no {kind.__name__}")


def _compare_with_stock(table: torch.Tensor, ids: torch.Tensor, device: str) -> None:
    rows, spread = table[ids], ids[:, None].expand(-1, _WIDTH)
    sums = torch.zeros_like(table).index_add(0, ids, rows)
    maxima = table.scatter_reduce(0, spread, rows.flip(0), "amax")

    weight = table.to(device, copy=True).requires_grad_()
    looked_up = safeops.embedding(ids.to(device), weight)
    looked_up.backward(rows.to(device))
    base, index, source = table.to(device), spread.to(device), rows.to(device)
    bags = safeops.embedding_bag(ids.view(-1, 6).to(device), base, mode="sum")
    for name, actual, expected in [
        ("embedding", looked_up, rows),
        ("embedding's gradient", weight.grad, sums),
        ("embedding_bag", bags, rows.view(-1, 6, _WIDTH).sum(1)),
        ("gather", safeops.gather(base, 0, index), rows),
        ("scatter_add", safeops.scatter_add(base, 0, index, source), table + sums),
        ("scatter_reduce", safeops.scatter_reduce(base, 0, index, source.flip(0), "amax"), maxima),
    ]:
        if actual is None or not torch.equal(actual.cpu(), expected):
            raise SelfTestError(f"{name} differs from torch's")
