"""safeops beside stock PyTorch and its rivals. Run `python -m benchmarks --help`."""
