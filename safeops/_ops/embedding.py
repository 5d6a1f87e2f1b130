"""embedding and embedding_bag."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Looks up rows of a table, as `torch.nn.functional.embedding` does.

    The other arguments are torch's.

    Args:
        input: The ids, in any shape.
        weight: The table, with one row for each id.

    Raises:
        OutOfBoundsError: An id is outside `[0, len(weight))`.
        NonFiniteError: A row that is looked up holds a NaN or an infinity.

    Examples:
        >>> safeops.embedding(torch.tensor([2, 0]), torch.tensor([[0.5], [1.5], [2.5]])).tolist()
        [[2.5], [0.5]]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, on_fault, finite)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Reduces bags of table rows, as `torch.nn.functional.embedding_bag` does.

    The other arguments are torch's.

    Args:
        input: The ids: one bag in each row if it is 2-D, or all bags end to end if it is 1-D.
        weight: The table, with one row for each id.
        offsets: Where each bag starts in a 1-D `input`.
        mode: `"sum"`, `"mean"` or `"max"`.

    Raises:
        OutOfBoundsError: An id is outside `[0, len(weight))`.
        InvalidValueError: The offsets do not start at 0, decrease, or pass the end of `input`.
        NonFiniteError: A row that is read, a per-sample weight or a result is not finite.

    Examples:
        >>> table = torch.tensor([[1.0], [2.0], [4.0]])
        >>> safeops.embedding_bag(torch.tensor([0, 1, 2]), table, torch.tensor([0, 2]), mode="sum").tolist()
        [[3.0], [4.0]]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.embedding_bag(
        input, weight, offsets, max_norm, norm_type, scale_grad_by_freq, mode, sparse, per_sample_weights,
        include_last_offset, padding_idx, on_fault, finite,
    )  # fmt: skip
