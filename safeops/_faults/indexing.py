"""How an index addresses a tensor: see csrc/torch/indexing.h."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from safeops._native import library

BY_ELEMENT: int = library.BY_ELEMENT
OWN, ADDED, BROADCAST, FILLED = ".", "+", "1", "="


class Indexing(NamedTuple):
    dim: int
    batch_dims: int = BY_ELEMENT
    skipped: int = -1
    index_axes: str = ""
    table_axes: str = ""
    dense_axes: str = ""
    wraps: bool = False
    span: int = 1

    def dense_shape(self, table_shape: Sequence[int], index_shape: Sequence[int]) -> Sequence[int]:
        if self.batch_dims == BY_ELEMENT:
            return index_shape
        return [*table_shape[: self.dim], *index_shape[self.batch_dims :], *table_shape[self.dim + self.span :]]

    def batched(self) -> Indexing:
        """The same, after every tensor gains a leading dimension."""
        batch_dims = self.batch_dims if self.batch_dims == BY_ELEMENT else self.batch_dims + 1
        return self._replace(dim=self.dim + 1, batch_dims=batch_dims)
