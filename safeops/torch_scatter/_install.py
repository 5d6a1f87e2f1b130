"""Puts this package in torch-scatter's place."""

from __future__ import annotations

import importlib.util
import sys
import types
import warnings
from importlib.machinery import ModuleSpec

_NAME = "torch_scatter"
_RELEASE = "2.1.2"  # of torch-scatter, whose interface this is

# Each of its modules, and which names are in it. `scatter` and the two segment modules are hidden behind
# functions of those names, there as here, and are reached only by `from torch_scatter.scatter import ...`.
_MODULES = {
    "scatter": lambda name: name.startswith("scatter"),
    "segment_coo": lambda name: name.endswith("coo"),
    "segment_csr": lambda name: name.endswith("csr"),
    "composite": lambda name: name.endswith(("softmax", "logsumexp", "std")),
    "composite.softmax": lambda name: name.endswith("softmax"),
    "composite.logsumexp": lambda name: name.endswith("logsumexp"),
    "composite.std": lambda name: name.endswith("std"),
    "utils": lambda name: name == "broadcast",
}


def install() -> None:
    """Makes `import torch_scatter` give this package, in this process and its forks.

    Call it before anything imports `torch_scatter` or `torch_geometric`. The real package need not be installed.

    Raises:
        RuntimeError: The real `torch_scatter` has been imported already.

    Examples:
        >>> safeops.torch_scatter.install()
        >>> import torch_scatter
        >>> torch_scatter.scatter_max is safeops.torch_scatter.scatter_max
        True
    """
    present = sys.modules.get(_NAME)
    if getattr(present, "__version__", "").endswith("+safeops"):
        return
    if present is not None:
        raise RuntimeError(
            "safeops: torch_scatter has been imported already, and code that holds it would go on using it. "
            "Call safeops.torch_scatter.install() before that import"
        )
    if "torch_geometric" in sys.modules:
        warnings.warn(
            "safeops: torch_geometric looks for torch_scatter only as it is imported, so it will not use this one. "
            "Call safeops.torch_scatter.install() before importing it",
            stacklevel=2,
        )
    ours = importlib.import_module("safeops.torch_scatter")
    functions = {name: getattr(ours, name) for name in ours.__all__ if name != "install"}
    helpers = {"broadcast": importlib.import_module("safeops.torch_scatter.utils").broadcast}
    package = _new_module(_NAME, functions)
    package.__version__ = f"{_RELEASE}+safeops"  # type: ignore[attr-defined]
    for path, belongs in _MODULES.items():
        members = {name: function for name, function in (functions | helpers).items() if belongs(name)}
        parent, _, own_name = f"{_NAME}.{path}".rpartition(".")
        vars(sys.modules[parent]).setdefault(own_name, _new_module(f"{_NAME}.{path}", members))


def _new_module(name: str, members: dict[str, object]) -> types.ModuleType:
    module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members, __all__=list(members))
    return module
