"""Loads the compiled extension. Reach it as `_native.library`: the tests swap in a simulated GPU."""

from typing import Any

from safeops import _loading

library: Any = _loading.load_extension()  # before torch is imported here: it explains a missing or old one

import torch  # noqa: E402

from safeops._torch_internals import direct_caller  # noqa: E402

gather_into = direct_caller(torch.ops.safeops.gather_into)
scatter_into = direct_caller(torch.ops.safeops.scatter_into)
bag_into = direct_caller(torch.ops.safeops.bag_into)
scan_values = direct_caller(torch.ops.safeops.scan_values)
scan_indices = direct_caller(torch.ops.safeops.scan_indices)
