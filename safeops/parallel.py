"""Checked versions of `torch.nn.parallel.gather` and `scatter`. They also take CPU tensors and devices."""

from safeops._parallel.gather import gather
from safeops._parallel.scatter import scatter

__all__ = ["gather", "scatter"]
