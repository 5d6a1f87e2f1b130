"""The helper that code written for torch-scatter imports from here."""

from torch import Tensor

__all__ = ["broadcast"]


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expands an index to the shape of `other`. A vector lies along `dim`, and any other gains trailing dimensions."""
    shape = list(src.shape)
    if src.dim() == 1:
        shape = [1] * (dim if dim >= 0 else dim + other.dim()) + shape
    return src.view(shape + [1] * (other.dim() - len(shape))).expand_as(other)
