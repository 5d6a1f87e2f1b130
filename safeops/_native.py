"""Loads the compiled extension. docs/architecture.md says what it does, and what is left to Python."""

from typing import Any

from safeops import _loading

library: Any = _loading.load_extension()
