"""`safeops run` puts this folder on PYTHONPATH."""
