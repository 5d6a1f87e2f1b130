"""Checked versions of torch's modules, with the same parameters and `state_dict`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safeops._faults.settings import Finite, OnFault, validated
from safeops._ops.embedding import embedding

__all__ = ["Embedding"]


class _Checked(torch.nn.Module):
    # None follows `safeops.configure` and `safeops.options`.
    on_fault: OnFault | None = None
    finite: Finite | None = None

    def _set_options(self, on_fault: OnFault | None, finite: Finite | None) -> None:
        self.__dict__.update(validated(on_fault=on_fault, finite=finite))

    def _options_repr(self) -> str:
        options = {"on_fault": self.on_fault, "finite": self.finite}
        return "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)


class Embedding(_Checked, torch.nn.Embedding):
    """`torch.nn.Embedding`, checking each id and each row that it looks up."""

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

    @classmethod
    def from_pretrained(
        cls, *args: Any, on_fault: OnFault | None = None, finite: Finite | None = None, **kwargs: Any
    ) -> Embedding:
        """As `torch.nn.Embedding.from_pretrained`, and also takes the options."""
        module: Embedding = super().from_pretrained(*args, **kwargs)
        module._set_options(on_fault, finite)
        return module

    def forward(self, input: Tensor) -> Tensor:
        return embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse,
            on_fault=self.on_fault, finite=self.finite,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return super().extra_repr() + self._options_repr()
