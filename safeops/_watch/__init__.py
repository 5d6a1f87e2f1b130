"""Names the module where a NaN or an infinity was born.

probes.py scans a tensor without waiting. forward.py and backward.py put probes where values and
gradients cross from one module to another. When a wait has brought the results, blame.py follows a
value that did harm back to where it first appeared.
"""

from safeops._watch.block import is_watched, watch

__all__ = ["is_watched", "watch"]
