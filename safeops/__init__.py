"""Drop-in PyTorch indexing ops that say which index or value was wrong, and leave the GPU usable."""

from safeops import nn
from safeops._faults import at_exit as _at_exit
from safeops._faults import optimizers as _optimizers
from safeops._faults.blocks import check, collect, configure, options
from safeops._faults.errors import (
    CallSite,
    InvalidValueError,
    NonFiniteError,
    OutOfBoundsError,
    ReplicaMismatchError,
    SafeOpsError,
    SafeOpsWarning,
)
from safeops._faults.ledger import fault_counts
from safeops._ops.embedding import embedding
from safeops._ops.gather import gather, index_select
from safeops._ops.scatter import index_add, index_add_, scatter, scatter_, scatter_add, scatter_add_

__version__ = "0.1.0"

__all__ = [
    "CallSite",
    "InvalidValueError",
    "NonFiniteError",
    "OutOfBoundsError",
    "ReplicaMismatchError",
    "SafeOpsError",
    "SafeOpsWarning",
    "check",
    "collect",
    "configure",
    "embedding",
    "fault_counts",
    "gather",
    "index_add",
    "index_add_",
    "index_select",
    "nn",
    "options",
    "scatter",
    "scatter_",
    "scatter_add",
    "scatter_add_",
]

_at_exit.install()
_optimizers.install()
