"""Reads and shows the files that `save_to` writes."""

from safeops._saved.loading import load

__all__ = ["load"]
