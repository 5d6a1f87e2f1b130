"""Loads the compiled extension. Reach it as `_native.library`: the tests swap in a simulated GPU."""

from typing import Any

from safeops import _info, _loading

try:
    library: Any = _loading.load_extension()

    import torch

    from safeops._torch_internals import direct_caller  # fails if torch has dropped a private API

    gather_into = direct_caller(torch.ops.safeops.gather_into)
    scatter_into = direct_caller(torch.ops.safeops.scatter_into)
    bag_into = direct_caller(torch.ops.safeops.bag_into)
    scan_values = direct_caller(torch.ops.safeops.scan_values)
    scan_indices = direct_caller(torch.ops.safeops.scan_indices)
except Exception as error:
    # `safeops info` imports the package before its own code can run, and is needed most now.
    if _info.is_the_command():
        raise SystemExit(_info.main(failure=error)) from None
    raise
