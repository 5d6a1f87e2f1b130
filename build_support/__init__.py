"""How safeops is built. Used by setup.py, the scripts and the tests; never installed."""
