"""What a DataLoader asked its data set for."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset


class Fetch(NamedTuple):
    """How a DataLoader made one batch."""

    dataset: Any
    number: int  # from 0 in each epoch
    keys: Any  # what it asked the data set for, or None if that is iterable or it is not known
    is_collated: bool  # or else `keys` is a single key
    collate: Callable[[Any], Any]
    start_worker: Callable[[int], None] | None
    is_ahead: bool  # a trainer's wrapper fetched it, perhaps before the last one was used


_PREFETCHERS = ("accelerate.", "lightning.", "pytorch_lightning.")


class _LoaderThread(threading.local):
    is_unobserved = False


_loader_thread = _LoaderThread()


@contextlib.contextmanager
def loaders_unobserved() -> Iterator[None]:
    _loader_thread.is_unobserved = True
    try:
        yield
    finally:
        _loader_thread.is_unobserved = False


def observe_loaders(observers: Sized, notice: Callable[[Fetch, object], None]) -> None:
    """For as long as there are `observers`, `notice` gets each batch that any DataLoader gives out."""
    iterator: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    next_index, next_batch = iterator._next_index, iterator.__next__

    @functools.wraps(next_index)
    def next_index_noted(self: Any) -> Any:
        keys = next_index(self)
        # By the number of the task that a worker is about to be sent. A sampler may use its list again.
        asked, task = self.__dict__.setdefault("_safeops_keys", {}), self.__dict__.get("_send_idx", 0)
        if observers and not isinstance(self._dataset, IterableDataset) and self.__dict__.get("_in_order", True):
            asked[task] = keys.copy() if isinstance(keys, list) else keys
        else:
            asked.pop(task, None)
        return keys

    @functools.wraps(next_batch)
    def next_batch_noted(self: Any) -> Any:
        data = next_batch(self)
        own = self.__dict__
        keys = own.get("_safeops_keys", {}).pop(own.get("_rcvd_idx", 1) - 1, None)
        if observers and not _loader_thread.is_unobserved:
            keys = keys if isinstance(keys, Sized) or not self._auto_collation else None
            how = (self._auto_collation, self._collate_fn, own.get("_worker_init_fn"))
            is_ahead = str(sys._getframe(1).f_globals.get("__name__")).startswith(_PREFETCHERS)
            notice(Fetch(self._dataset, self._num_yielded - 1, keys, *how, is_ahead), data)
        return data

    iterator._next_index, iterator.__next__ = next_index_noted, next_batch_noted
