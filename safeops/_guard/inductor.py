"""Says, once, that Inductor's kernels do not pass through the dispatcher."""

import warnings

from safeops import _torch_internals

_has_warned = False


def warn_if_used_before() -> None:
    if not _has_warned and _torch_internals.has_inductor_compiled():
        _warn()


def warn_if_tracing_for_it() -> None:
    if not _has_warned and _torch_internals.is_tracing_for_inductor():
        _warn()


def _warn() -> None:
    global _has_warned
    _has_warned = True
    warnings.warn(
        "safeops.guard cannot check the kernels that torch.compile generates with Inductor. To find a fault in "
        "compiled code, use `python -m safeops run --eager`. safeops' own ops and converted modules stay checked.",
        stacklevel=1,
    )
