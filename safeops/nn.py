"""Checked versions of torch's modules, with the same parameters and `state_dict`."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor

from safeops._faults.blocks import adopted
from safeops._faults.settings import Finite, OnFault
from safeops._ops.embedding import embedding, embedding_bag
from safeops._ops.exporters import in_onnx_export, refuse_to_script
from safeops._parallel.data_parallel import DataParallel

__all__ = ["DataParallel", "Embedding", "EmbeddingBag"]

_Module = TypeVar("_Module", bound="_Checked")


class _Checked(torch.nn.Module):
    # None follows `safeops.configure` and `safeops.options`.
    on_fault: OnFault | None = None
    finite: Finite | None = None

    __prepare_scriptable__ = refuse_to_script

    def _set_options(self, on_fault: OnFault | None, finite: Finite | None) -> None:
        self.__dict__.update(adopted(on_fault=on_fault, finite=finite))

    @classmethod
    def from_pretrained(
        cls: type[_Module], *args: Any, on_fault: OnFault | None = None, finite: Finite | None = None, **kwargs: Any
    ) -> _Module:
        """As torch's `from_pretrained`, and also takes the options."""
        module: _Module = super().from_pretrained(*args, **kwargs)  # type: ignore[misc]
        module._set_options(on_fault, finite)
        return module

    def extra_repr(self) -> str:
        options = {"on_fault": self.on_fault, "finite": self.finite}
        return super().extra_repr() + "".join(
            f", {name}={value!r}" for name, value in options.items() if value is not None
        )


class Embedding(_Checked, torch.nn.Embedding):
    """A `torch.nn.Embedding` that checks each id, and each row that it looks up.

    It has torch's parameters and `state_dict`, and the other arguments are torch's. The faults come from `forward`.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The size of each row.

    Raises:
        OutOfBoundsError: An id is outside `[0, num_embeddings)`.
        NonFiniteError: A row that is looked up holds a NaN or an infinity.

    Examples:
        >>> safeops.nn.Embedding(10, 4)(torch.tensor([3, 10]))
        Traceback (most recent call last):
        safeops.OutOfBoundsError: embedding: input[1] is 10, outside [0, 10), on cpu...
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        on_fault: OnFault | None = None,
        finite: Finite | None = None,
    ) -> None:
        super().__init__(
            num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight,
            _freeze, device, dtype,
        )  # fmt: skip
        self._set_options(on_fault, finite)

    def forward(self, input: Tensor) -> Tensor:
        if in_onnx_export():  # the TorchScript exporter never reaches the op's own test
            return super().forward(input)
        return embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse,
            on_fault=self.on_fault, finite=self.finite,
        )  # fmt: skip


class EmbeddingBag(_Checked, torch.nn.EmbeddingBag):
    """A `torch.nn.EmbeddingBag` that checks the offsets, each id, each row and each result.

    It has torch's parameters and `state_dict`, and the other arguments are torch's. The faults come from `forward`.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The size of each row.
        mode: `"sum"`, `"mean"` or `"max"`.

    Raises:
        OutOfBoundsError: An id is outside `[0, num_embeddings)`.
        InvalidValueError: The offsets do not start at 0, decrease, or pass the end of `input`.
        NonFiniteError: A row that is read, a per-sample weight or a result is not finite.

    Examples:
        >>> safeops.nn.EmbeddingBag(10, 4)(torch.tensor([3, 1, 9]), torch.tensor([0, 2])).shape
        torch.Size([2, 4])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        on_fault: OnFault | None = None,
        finite: Finite | None = None,
    ) -> None:
        super().__init__(
            num_embeddings, embedding_dim, max_norm, norm_type, scale_grad_by_freq, mode, sparse, _weight,
            include_last_offset, padding_idx, device, dtype,
        )  # fmt: skip
        self._set_options(on_fault, finite)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if in_onnx_export():
            return super().forward(input, offsets, per_sample_weights)
        return embedding_bag(
            input, self.weight, offsets, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse,
            per_sample_weights, self.include_last_offset, self.padding_idx, on_fault=self.on_fault, finite=self.finite,
        )  # fmt: skip
