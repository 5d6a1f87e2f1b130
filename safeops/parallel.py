"""Checked versions of `torch.nn.parallel.gather` and `scatter`. They also take CPU tensors and devices."""

from safeops._faults import workers as _workers
from safeops._parallel.gather import gather
from safeops._parallel.scatter import scatter

__all__ = ["gather", "scatter"]

_workers.install()
