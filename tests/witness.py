"""Fails any stock op that is handed a bad index: on a GPU it would assert, or write out of bounds."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def _indices(name, args):
    """Each index argument of a stock op, with its valid range and the value that it ignores."""
    if name in ("gather", "index_select") or name.startswith(("scatter", "index_add", "index_copy", "index_fill")):
        yield args[2], 0, (args[0].shape or (1,))[args[1]], None
    elif name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        for dim, index in enumerate(args[1]):
            if index is not None and index.dtype != torch.bool:
                yield index, -args[0].shape[dim], args[0].shape[dim], None
    elif name in ("embedding", "embedding_renorm_", "_embedding_bag", "_embedding_bag_forward_only"):
        yield args[1], 0, len(args[0]), None
    elif name == "embedding_dense_backward":
        yield args[1], 0, args[2], None
    elif name.startswith("nll_loss"):
        scores, target, _, _, ignored = args[1:6] if "backward" in name else args[:5]
        yield target, 0, scores.shape[min(1, scores.dim() - 1)], ignored
    elif name == "_sparse_coo_tensor_with_dims_and_tensors":
        for size, coordinates in zip(args[2], args[3], strict=False):
            yield coordinates, 0, size, None


class IndexWitness(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for index, low, high, ignored in _indices(op.overloadpacket.__name__, args) if op.namespace == "aten" else ():
            bad = [value for value in index.flatten().tolist() if not low <= value < high and value != ignored]
            assert not bad, f"{op} was handed the index {bad[0]}"
        return op(*args, **(kwargs or {}))
