"""Drop-in PyTorch indexing ops that say which index or value was wrong, and leave the GPU usable.

PYTEST_DONT_REWRITE: pytest would otherwise warn wherever this was imported before its plugin.
"""

try:
    from safeops import _native  # noqa: F401  (first, since it explains a missing torch or extension)
except Exception as _error:
    from safeops import _info

    # `safeops info` imports the package before its own code can run, and is needed most now.
    if _info.is_the_command():
        raise SystemExit(_info.main(failure=_error)) from None
    raise

from safeops import _notebook, _run, nn, parallel, torch_scatter
from safeops._convert import convert, revert
from safeops._faults import at_exit as _at_exit
from safeops._faults import host as _host
from safeops._faults import optimizers as _optimizers
from safeops._faults.blocks import check, collect, configure, get_options, options
from safeops._faults.errors import (
    CallSite,
    InvalidValueError,
    NonFiniteError,
    Origin,
    OutOfBoundsError,
    ReplicaMismatchError,
    SafeOpsError,
    SafeOpsWarning,
)
from safeops._faults.pending_faults import fault_counts
from safeops._guard import disable, enable, guard
from safeops._ops import primitives as _primitives
from safeops._ops.embedding import embedding, embedding_bag
from safeops._ops.gather import gather, index_select, take_along_dim
from safeops._ops.index_put import index_put, index_put_
from safeops._ops.losses import cross_entropy, nll_loss
from safeops._ops.scan import check_finite, check_range
from safeops._ops.scatter import one_hot, scatter, scatter_, scatter_add, scatter_add_, scatter_reduce, scatter_reduce_
from safeops._ops.slices import index_add, index_add_, index_copy, index_copy_, index_fill, index_fill_
from safeops._saved import load
from safeops._watch import watch

__version__ = "0.1.0"

__all__ = [
    "CallSite",
    "InvalidValueError",
    "NonFiniteError",
    "Origin",
    "OutOfBoundsError",
    "ReplicaMismatchError",
    "SafeOpsError",
    "SafeOpsWarning",
    "check",
    "check_finite",
    "check_range",
    "collect",
    "configure",
    "convert",
    "cross_entropy",
    "disable",
    "embedding",
    "embedding_bag",
    "enable",
    "fault_counts",
    "gather",
    "get_options",
    "guard",
    "index_add",
    "index_add_",
    "index_copy",
    "index_copy_",
    "index_fill",
    "index_fill_",
    "index_put",
    "index_put_",
    "index_select",
    "load",
    "nll_loss",
    "nn",
    "one_hot",
    "options",
    "parallel",
    "revert",
    "scatter",
    "scatter_",
    "scatter_add",
    "scatter_add_",
    "scatter_reduce",
    "scatter_reduce_",
    "take_along_dim",
    "torch_scatter",
    "watch",
]

# IPython looks for these two.
load_ipython_extension = _notebook.load
unload_ipython_extension = _notebook.unload

if "_is_installed" not in globals():  # `%reload_ext` runs this file again
    _is_installed = True
    _host.install()
    _at_exit.install()
    _optimizers.install()
    _primitives.register_rules()
    _run.guard_if_asked()
