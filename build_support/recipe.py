"""The loader's recipe for the binding. Read by its path, since the package cannot be imported until it is built."""

import importlib.util
from pathlib import Path

_PATH = Path(__file__).resolve().parent.parent / "safeops" / "_loading" / "recipe.py"
_spec = importlib.util.spec_from_file_location("safeops_recipe", _PATH)
recipe = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(recipe)
