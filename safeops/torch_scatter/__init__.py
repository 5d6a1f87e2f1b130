"""The torch-scatter package, checked: `from safeops.torch_scatter import scatter`, or `install()` for unedited code.

Signatures, broadcasting and the values of empty groups are that package's. With neither `out` nor
`dim_size`, the result's size depends on the index, so the call waits for the device.
"""

from safeops.torch_scatter._coo import (
    gather_coo,
    segment_add_coo,
    segment_coo,
    segment_max_coo,
    segment_mean_coo,
    segment_min_coo,
    segment_sum_coo,
)
from safeops.torch_scatter._csr import (
    gather_csr,
    segment_add_csr,
    segment_csr,
    segment_max_csr,
    segment_mean_csr,
    segment_min_csr,
    segment_sum_csr,
)
from safeops.torch_scatter._install import install
from safeops.torch_scatter._scatter import (
    scatter,
    scatter_add,
    scatter_max,
    scatter_mean,
    scatter_min,
    scatter_mul,
    scatter_sum,
)
from safeops.torch_scatter._scripted import make_scriptable as _make_scriptable
from safeops.torch_scatter.composite import scatter_log_softmax, scatter_logsumexp, scatter_softmax, scatter_std

__all__ = [
    "gather_coo",
    "gather_csr",
    "install",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # which is what a pickle names
    if _name != "install":
        _make_scriptable(globals()[_name])
