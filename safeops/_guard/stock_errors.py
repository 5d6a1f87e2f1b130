"""Puts stock's own error at the head of a fault, for test suites that match its text and its type.

The text differs by op, path and release, so it is not written down here: stock is run on the same arguments.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator

from safeops._faults.errors import NonFiniteError, SafeOpsError, add_note
from safeops._native import library
from safeops._torch_internals import hidden_from_dynamo

# Their CPU kernels look before they touch memory. The others, such as those of ctc_loss and of sparse tensors, trust
# their data, and so have no error to quote.
_CHECKED_BY_STOCK = frozenset(
    """
    embedding embedding_renorm embedding_bag _embedding_bag _embedding_bag_forward_only one_hot cross_entropy_loss
    nll_loss nll_loss_nd nll_loss_forward nll_loss2d_forward binary_cross_entropy multi_margin_loss
    multilabel_margin_loss_forward gather index_select take take_along_dim index scatter scatter_add scatter_reduce
    index_add index_copy index_fill index_reduce put index_put _index_put_impl masked_scatter max_unpool2d max_unpool3d
    linalg_lu_solve lu_unpack multinomial bernoulli poisson normal _assert_async repeat_interleave segment_reduce
    _validate_compressed_sparse_indices
    """.split()  # noqa: SIM905
)
_holders: set[Hashable] = set()


def start_quoting(holder: Hashable) -> None:
    _holders.add(holder)
    library.set_quotes_stock(True)


@contextlib.contextmanager
def quoting() -> Iterator[None]:
    holder = object()
    try:
        start_quoting(holder)
        yield
    finally:
        _holders.discard(holder)
        library.set_quotes_stock(bool(_holders))


@hidden_from_dynamo
def quoted(error: BaseException, aten_name: str, run_stock: Callable[[], None]) -> BaseException:
    """The exception to raise in place of `error`, which the guard raised."""
    if not isinstance(error, SafeOpsError) or not _is_checked_by_stock(error, aten_name):
        return error
    try:
        run_stock()
    except Exception as stock:
        if not isinstance(error, type(stock)):
            add_note(stock, f"{type(error).__name__}: {error}")
            return stock.with_traceback(None)
        if not str(error).startswith(f"{stock}\n"):  # a call passes several of the guard's entries
            error.args = (f"{stock}\n{error}",)
    return error


def _is_checked_by_stock(fault: SafeOpsError, aten_name: str) -> bool:
    if isinstance(fault, NonFiniteError):
        return False
    if fault.argument == "offsets":  # of bags, stock looks at the first and the last. Of segments, at none
        is_at_an_end = fault.position in ((0,), ((fault.total or 0) - 1,))
        return fault.op == "embedding_bag" and is_at_an_end and fault.count == 1
    return aten_name.removeprefix("aten::").removesuffix("_") in _CHECKED_BY_STOCK
