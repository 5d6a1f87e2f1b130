"""Finds the samples that a fault's offenders came from. It is right, or it names none."""

from __future__ import annotations

import fcntl
import functools
import math
import operator
import os
import stat
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, default_collate

from safeops import _torch_internals
from safeops._faults import batches, evidence
from safeops._faults.batches import Batch
from safeops._faults.fault import Fault, Source
from safeops._faults.record import FaultRecord
from safeops._torch_internals import Fetch

MOST_REREADS = 256
_SECONDS_FOR_A_SAMPLE = 10
_MOST_COLUMNS = 256
_FEWEST_TO_TELL = 8  # an index of fewer elements may equal an older batch by chance
_READINGS = 3  # of each sample, which must agree: a random mask can match the batch's by chance
_MOST_NOTES = 1_000  # of each kind, on one batch
_rereads_left = MOST_REREADS

_View = Callable[[Tensor], Tensor]
_Test = Callable[[Tensor], Tensor]


class Match(NamedTuple):
    batch: Batch
    path: str
    rows: tuple[int, ...]  # along the first dimension of the batch's tensor
    is_bad: _Test
    is_alias: bool = False  # the call read that very memory


def matches_of(fault: Fault, argument: Tensor | None) -> list[Match]:
    """The batches' tensors that equal the argument. Once that is gone, those that agree with its summary."""
    record = fault.record
    if record is None or not (recent := batches.recent()):
        return []
    query = _by_summary(record) if argument is None else _by_content(record, argument)
    if query is None:
        return []
    size, offenders_of, is_bad = query
    matches, earlier = [], [each for each in recent if each.sequence_number < fault.sequence_number]
    latest = {id(each.fetch.dataset): each for each in earlier}
    for batch in earlier:
        is_in_use = batch.fetch.is_ahead or batch is latest[id(batch.fetch.dataset)]
        for path, tensor in batch.tensors.items():
            if tensor.is_complex() or (isinstance(record.value, float) and not tensor.is_floating_point()):
                continue
            is_alias = argument is not None and batch.shares_memory(path, argument)
            if not (is_alias or is_in_use or size >= _FEWEST_TO_TELL):
                continue
            for view in _views(tensor, size, record.ignore_index):
                if (offenders := offenders_of(evidence.readable(view(tensor)).flatten())) is not None:
                    matches.append(Match(batch, path, rows_of(tensor, offenders, view), is_bad, is_alias))
    return matches


def rows_of(tensor: Tensor, offenders: Tensor, view: _View = lambda tensor: tensor) -> tuple[int, ...]:
    rows = torch.arange(len(tensor)).view(-1, *[1] * (tensor.dim() - 1)).expand(tensor.shape) if tensor.dim() else None
    return (0,) if rows is None else tuple(view(rows).flatten().masked_select(offenders.flatten()).unique().tolist())


_Query = tuple[int, Callable[[Tensor], Tensor | None], _Test]


def _test_of(record: FaultRecord) -> _Test:
    if record.valid is None and not math.isfinite(abs(record.value)):
        return is_not_finite
    return functools.partial(
        evidence.offenders_in, valid=record.valid, ignore_index=record.ignore_index, value=record.value
    )


def is_not_finite(values: Tensor) -> Tensor:
    return ~values.isfinite()


def _by_content(record: FaultRecord, argument: Tensor) -> _Query | None:
    if (read := evidence.read_offenders(record, argument)) is None:
        return None
    values, offenders = map(Tensor.flatten, read)
    # Labels are often copied from the ids, and then masked.
    is_free = values.isnan() if record.ignore_index is None else values == record.ignore_index

    def offenders_of(candidate: Tensor) -> Tensor | None:
        is_same = (candidate == values) | (is_free & candidate.isnan() if values.is_floating_point() else is_free)
        return offenders if is_same.all() else None

    return len(values), offenders_of, _test_of(record)


def _by_summary(record: FaultRecord) -> _Query | None:
    if record.valid is None or math.prod(record.shape) != record.total:
        return None
    first = functools.reduce(
        lambda flat, axis: flat * axis[0] + axis[1], zip(record.shape, record.position, strict=True), 0
    )
    is_bad = _test_of(record)

    def offenders_of(candidate: Tensor) -> Tensor | None:
        if candidate[first].item() != record.value or candidate.isnan().any():
            return None
        offenders = is_bad(candidate)
        bad = candidate.masked_select(offenders)
        summary = (len(bad), int(bad.min()), int(bad.max()), bool(offenders[:first].any()))
        return offenders if summary == (record.count, record.lowest, record.highest, False) else None

    return record.total, offenders_of, is_bad


def _views(tensor: Tensor, size: int, ignore_index: int | None) -> Iterator[_View]:
    """What programs do to ids and labels that leaves `size` of them. Any reshape may follow."""
    count = tensor.numel()
    if count == size:
        yield lambda each: each
    if tensor.dim() < 2 or not count:
        return
    if count == size and min(tensor.shape[:2]) > 1:
        yield lambda each: each.transpose(0, 1)
    if count == size and ignore_index is not None:  # shifted, and padded at the end
        yield lambda each: torch.nn.functional.pad(each[..., 1:].long(), (0, 1), value=ignore_index)
    for dim in {0, 1, tensor.dim() - 1}:
        if count - count // (length := tensor.shape[dim]) == size:
            yield from (operator.methodcaller("narrow", dim, start, length - 1) for start in (0, 1))
    if min(tensor.shape[:2]) > 1 and count - count // (length := tensor.shape[1]) == size:
        for start in (0, 1):
            yield functools.partial(_time_first, start=start, length=length - 1)
    if count == size * tensor.shape[-1] and 1 < tensor.shape[-1] <= _MOST_COLUMNS:
        yield from (operator.methodcaller("select", -1, column) for column in range(tensor.shape[-1]))


def _time_first(tensor: Tensor, start: int, length: int) -> Tensor:
    return tensor.narrow(1, start, length).transpose(0, 1)


def source_of(matches: Sequence[Match], site: Hashable) -> tuple[Source, Batch] | None:
    """Among equal batches, it is the one that the call read, or else the one that this site has not met before."""
    for preferred in (operator.attrgetter("is_alias"), lambda match: site not in match.batch.blamed_at):
        matches = list(filter(preferred, matches)) or matches
    if len({(match.batch, match.rows) for match in matches}) != 1:
        return None
    match, fetch = matches[0], matches[0].batch.fetch
    if len(match.batch.blamed_at) < _MOST_NOTES:
        match.batch.blamed_at.add(site)
    source = Source(type(fetch.dataset).__name__, id(fetch.dataset), fetch.number)
    if fetch.keys is None:
        return source._replace(rows=match.rows), match.batch
    if not fetch.is_collated:
        return source._replace(samples=(_as_key(fetch.keys),)), match.batch
    keys = tuple(map(_as_key, fetch.keys))
    has_a_row_each = match.batch.tensors[match.path].shape[:1] == (len(keys),) and _keeps_the_order(fetch)
    samples = tuple(keys[row] for row in match.rows) if has_a_row_each else _reread(match, keys)
    return source._replace(samples=samples, candidates=() if samples else keys), match.batch


def _keeps_the_order(fetch: Fetch) -> bool:
    """Torch's and Hugging Face's own code does."""
    dataset, collate = fetch.dataset, getattr(fetch.collate, "data_collator", fetch.collate)  # the Trainer wraps it
    while type(dataset) is Subset:
        dataset = dataset.dataset
    reads_many = getattr(dataset, "__getitems__", None)
    if reads_many and not str(getattr(reads_many, "__module__", "")).startswith("datasets."):
        return False
    return collate is default_collate or getattr(collate, "__module__", None) == "transformers.data.data_collator"


def _as_key(key: Any) -> Any:
    is_number = getattr(key, "shape", None) == ()  # NumPy's or torch's
    return key.item() if is_number else key


def _reread(match: Match, keys: tuple[Any, ...]) -> tuple[Any, ...]:
    """A collate function may sort, drop, mix or pad, so a row says nothing. Each sample is collated alone instead."""
    expected = _offending_values(match.batch.tensors[match.path], match.is_bad)
    question = (match.path, len(expected), str(expected[:1]))
    if question not in match.batch.reread:
        if len(match.batch.reread) >= _MOST_NOTES:
            return ()
        held = _offending_values_of_each(match.batch.fetch, match.path, match.is_bad)
        is_whole = held and str(_in_order([value for values in held for value in values])) == str(expected)
        match.batch.reread[question] = (
            tuple(key for key, values in zip(keys, held, strict=True) if values) if is_whole else ()
        )
    return match.batch.reread[question]


def _offending_values_of_each(fetch: Fetch, path: str, is_bad: _Test) -> list[list[float]]:
    """In a process of its own, so that the data set's state, random draws and open files stay as they were."""
    global _rereads_left
    if _rereads_left <= 0:
        return []
    _rereads_left -= 1

    def offending_values(samples: list[Any]) -> list[float]:
        try:
            tensor = dict(batches.tensors_of(fetch.collate(samples)))[path]
        except Exception:  # it drops this sample, or needs more than one: the totals then say whether that matters
            return []
        return _offending_values(tensor, is_bad)

    def start(worker: int) -> None:
        _stop_sharing_files()
        if fetch.start_worker:
            fetch.start_worker(worker)

    try:
        with _torch_internals.loaders_unobserved():
            loader = DataLoader(
                fetch.dataset, batch_sampler=[[key] for key in fetch.keys] * _READINGS, collate_fn=offending_values,
                num_workers=1, multiprocessing_context="fork", worker_init_fn=start,
                timeout=_SECONDS_FOR_A_SAMPLE, generator=torch.Generator(),
            )  # fmt: skip
            readings = list(loader)
    except Exception:  # the user's code, which must not replace the fault. It may have cost a timeout, so not again
        _rereads_left = 0
        return []
    first = readings[: len(readings) // _READINGS]
    return first if str(readings) == str(first * _READINGS) else []


def _stop_sharing_files() -> None:
    """A fork shares each open file's offset, and each connection, with its parent."""
    for number in map(int, os.listdir("/proc/self/fd")):
        try:
            mode, access = os.fstat(number).st_mode, fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
        except OSError:  # the listing's own
            continue
        if number > 2 and stat.S_ISSOCK(mode):
            own = os.open(os.devnull, os.O_RDWR)
        elif stat.S_ISREG(mode) and access != os.O_WRONLY:
            own = os.open(f"/proc/self/fd/{number}", access)
            os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        else:
            continue
        os.dup2(own, number)
        os.close(own)


def _offending_values(tensor: Tensor, is_bad: _Test) -> list[float]:
    values = evidence.readable(tensor)
    return _in_order(values.masked_select(is_bad(values)).tolist())


def _in_order(values: list[float]) -> list[float]:
    return sorted(values, key=str)  # NaNs have no other order
