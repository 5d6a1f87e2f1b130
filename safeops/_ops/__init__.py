"""The ops. Public functions apply stock's argument rules, then call a few differentiable primitives."""
