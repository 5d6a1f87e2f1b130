"""Names the op where a NaN or an infinity was born.

csrc/torch/watch/ gives each op's result a census without waiting, and carries each bad value's birth forward.
hooks.py passes what it sees to the session of the running thread or task. session.py notes the values that would do
harm: losses, gradients, parameters, buffers and outputs. When a wait has brought their censuses, blame.py picks the
causes and report.py writes them up. For `watch(model)`, forward.py and backward.py also note where a value crosses from
one module to another, which gives the fault its module and argument.
"""

from safeops._watch.block import is_watched, watch, watch_this_process

__all__ = ["is_watched", "watch", "watch_this_process"]
