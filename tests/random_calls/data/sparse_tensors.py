"""The ops on sparse matrices that were built unchecked. Stock gets a valid matrix without the bad elements."""

from functools import partial

import numpy as np
import torch

import safeops
from tests.random_calls.data.call import WIDE_FLOATS, DataCall, aten, constant, is_outside, packed, sizes
from tests.random_calls.data.segments import spoil_offsets
from tests.random_calls.draw import given
from tests.random_calls.faults import fault, index_fault

COO, CSR, CSC, BSR, BSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc
_NAMES = {True: ("crow_indices", "col_indices"), False: ("ccol_indices", "row_indices")}


def _out(x):
    return x.new_empty(0)


def _sampled(s, d, **options):
    return torch.sparse.sampled_addmm(s, d.new_ones(s.shape[0], len(d.T)), d.T, **options)


def _batch(s):
    indices = torch.cat([s._indices().new_zeros(1, s._nnz()), s._indices()])
    return torch.sparse_coo_tensor(indices, s._values(), (1, *s.shape), check_invariants=False)


# The op and the argument as a fault names them, the layouts, and a function of the matrix and of a dense one.
_ANY = [COO, CSR, CSC, BSR, BSC]
_USES = [
    ("to_dense", "input", _ANY, lambda s, d: s.to_dense()),
    ("to_sparse", "input", [COO, CSR], lambda s, d: s.to_sparse(layout=CSC)),
    ("to_sparse", "input", _ANY[1:], lambda s, d: s.to_sparse(2)),
    ("to_sparse", "input", [COO, CSC], lambda s, d: s.to_sparse_csr()),
    ("to_sparse", "input", [COO, CSR, CSR], lambda s, d: s.to_sparse_csc()),
    ("to_sparse", "input", [COO, CSR], lambda s, d: s.to_sparse_bsr((2, 2))),
    ("to_sparse", "input", [COO, CSC], lambda s, d: s.to_sparse_bsc((2, 2))),
    ("mm", "input", [COO, CSR, CSC], lambda s, d: s.mm(d)),
    ("mm", "input", [COO, CSR], lambda s, d: torch.mm(s, d, out=_out(d))),
    ("mm", "input", [COO, CSR], lambda s, d: torch.mm(s, d, d.dtype)),
    ("mm", "input", [COO, CSR], lambda s, d: torch.mm(s, d, d.dtype, out=_out(d))),
    ("mm", "input", [COO], lambda s, d: aten._sparse_sparse_matmul(s, d.to_sparse())),
    ("mm", "input", [CSR], lambda s, d: torch.sparse.mm(s, d, "sum")),
    ("addmm", "mat1", [COO, CSR], lambda s, d: torch.sparse.addmm(d.new_ones(s.shape[0], d.shape[1]), s, d)),
    ("addmm", "mat1", _ANY[:4], lambda s, d: torch.addmm(d.new_ones(s.shape[0], d.shape[1]), s, d)),
    ("addmm", "mat1", [COO, CSR], lambda s, d: torch.addmm(d.new_ones(s.shape[0], d.shape[1]), s, d, out=_out(d))),
    ("addmm", "mat1", [COO], lambda s, d: torch.addmm(d.new_ones(s.shape[0], d.shape[1]), s, d, d.dtype)),
    ("addmm", "mat1", [COO], lambda s, d: torch.addmm(d.new_ones(s.shape[0], d.shape[1]), s, d, d.dtype, out=_out(d))),
    ("mv", "input", [COO, CSR, BSR], lambda s, d: s.mv(d[:, 0])),
    ("addmv", "mat", [CSR, BSR], lambda s, d: torch.addmv(d.new_ones(s.shape[0]), s, d[:, 0])),
    ("addmv", "mat", [CSR], lambda s, d: torch.addmv(d.new_ones(s.shape[0]), s, d[:, 0], out=_out(d))),
    ("bmm", "input", [COO], lambda s, d: torch.bmm(_batch(s), d[None])),
    ("bmm", "input", [COO], lambda s, d: torch.bmm(_batch(s), d[None], out=_out(d))),
    ("bmm", "input", [COO], lambda s, d: torch.bmm(_batch(s), d[None], d.dtype)),
    ("bmm", "input", [COO], lambda s, d: torch.bmm(_batch(s), d[None], d.dtype, out=_out(d))),
]
# These depend on which elements are stored. There a bad one is a stored 0, with 0 for each bad coordinate.
_USES_OF_THE_PATTERN = [
    ("softmax", "input", [COO], lambda s, d: torch.sparse.softmax(s, 1)),
    ("softmax", "input", [COO], lambda s, d: aten._sparse_softmax.default(s, 0, False)),
    ("log_softmax", "input", [COO], lambda s, d: torch.sparse.log_softmax(s, 1)),
    ("log_softmax", "input", [COO], lambda s, d: aten._sparse_log_softmax.default(s, 0, False)),
    ("sparse_mask", "mask", [COO, CSR], lambda s, d: d.new_ones(s.shape).sparse_mask(s)),
    ("sampled_addmm", "input", [CSR], _sampled),
    ("sampled_addmm", "input", [CSR], lambda s, d: _sampled(s, d, out=d.new_zeros(s.shape).to_sparse_csr())),
]


def _draw_pattern(draw, shape):
    """The sorted coordinates of some elements, along the compressed dimension and along the other."""
    is_stored = draw.numpy.random(shape) < draw.choice([0.2, 0.5, 1])
    return is_stored.nonzero()


def _spoiled(draw, coordinates, size, dtype):
    drawn = draw.indices(coordinates.shape, size, [dtype])
    return np.where(is_outside(drawn, size), drawn.array, coordinates)


def _coordinates(draw, name, shape, first_dim):
    """The arguments, how to build the matrix from them, the fault, and the coordinates that they come to."""
    pairs = zip(_draw_pattern(draw, shape), shape, strict=True)
    indices = np.array([_spoiled(draw, each, size, torch.int64) for each, size in pairs])
    faults = [
        index_fault(f"{name}._indices()[{dim + first_dim}]", indices[dim], range(shape[dim]), dim + first_dim)
        for dim in (0, 1)
    ]

    def build(values, indices):
        return torch.sparse_coo_tensor(indices.contiguous(), values, shape, check_invariants=False)

    return [given(indices)], build, faults[0] or faults[1], indices


def _compressed(draw, name, shape, layout, block):
    by_rows, dtype = layout in (CSR, BSR), draw.choice([torch.int64, torch.int32])
    lines, size = (each // block for each in shape[:: 1 if by_rows else -1])
    line_of, indices = _draw_pattern(draw, (lines, size))
    offsets, indices = np.searchsorted(line_of, np.arange(lines + 1)), _spoiled(draw, indices, size, dtype)
    offsets_name, indices_name = (f"{name}.{each}()" for each in _NAMES[by_rows])
    spoiled = offsets.copy()
    found, safe = spoil_offsets(draw, offsets_name, spoiled, len(indices)) if draw.chance(0.3) else (None, None)
    if found and spoiled[0] == 0:
        offsets, safe[-1] = spoiled, len(indices)
        line_of = np.repeat(np.arange(lines), np.diff(safe))
    else:
        found = index_fault(indices_name, indices, range(size), int(by_rows))

    def build(values, offsets, indices):
        parts = map(packed, (offsets, indices, values))
        return torch.sparse_compressed_tensor(*parts, shape, layout=layout, check_invariants=False)

    coordinates = np.array([line_of, indices][:: 1 if by_rows else -1])
    return [given(offsets, dtype), given(indices, dtype)], build, found, coordinates


def operand(uses, draw):
    draw.restrict(WIDE_FLOATS)
    op, name, layouts, use = draw.choice(uses)
    layout, (rows, columns, width) = draw.choice(layouts), sizes(draw, 3, 3)
    shape, block = (2 * rows, 2 * columns), 2 if layout in (BSR, BSC) else 1
    if layout == COO:
        parts, build, found, coordinates = _coordinates(draw, name, shape, first_dim=int(op == "bmm"))
    else:
        parts, build, found, coordinates = _compressed(draw, name, shape, layout, block)
    values = draw.reals([coordinates.shape[1], *[2, 2][: 2 * block - 2]], 0.5, 2)
    is_inside = (coordinates >= 0) & (coordinates < np.array(shape)[:, None] // block)
    coordinates, kept = coordinates * is_inside, (values.array.T * is_inside.all(0)).T

    def function(values, dense, *parts):
        return use(build(values, *parts), dense).to_dense()

    call = DataCall(op, function, [values, draw.reals([shape[1], width]), *parts], found)
    if uses is _USES:
        blocks = np.zeros([shape[0] // block, shape[1] // block, block, block])
        np.add.at(blocks, tuple(coordinates), kept.reshape(-1, block, block))
        matrix, blocksize = constant(blocks.swapaxes(1, 2).reshape(shape)), (2, 2) if block == 2 else None
        call.past = lambda x, d, *_: use(
            matrix(x).to(x.dtype).to_sparse(layout=layout, blocksize=blocksize), d
        ).to_dense()
    elif layout == COO:
        call.safe = {0: kept, 2: coordinates}
    else:
        call.safe = {0: kept, 2: np.searchsorted(coordinates[0], np.arange(shape[0] + 1)), 3: coordinates[1]}
    return call


def invariants(draw):
    """Past the fault the tensor is built as it was given."""
    draw.restrict(WIDE_FLOATS)
    layout, (lines, size), dtype = draw.choice([CSR, CSC]), sizes(draw, 2), draw.choice([torch.int64, torch.int32])
    line_of, indices = _draw_pattern(draw, (lines, size))
    offsets, (offsets_name, indices_name) = np.searchsorted(line_of, np.arange(lines + 1)), _NAMES[layout == CSR]
    kind, found = draw.choice(["range", "order", "offsets"]), None
    if kind == "range":
        indices = _spoiled(draw, indices, size, dtype)
        found = index_fault(indices_name, indices, range(size), None)
    elif kind == "order" and draw.spoils_indices:
        indices = draw.plant(indices.copy(), range(size))
        falls = (np.diff(indices, prepend=0) <= 0) & (np.diff(line_of, prepend=-1) == 0)
        found = fault(safeops.InvalidValueError, indices_name, indices, falls)
    elif kind == "offsets":
        spoiled = offsets.copy()
        found = spoil_offsets(draw, offsets_name, spoiled, len(indices))[0]
        offsets = spoiled if found else offsets
    shape = (lines, size)[:: 1 if layout == CSR else -1]

    def function(values, offsets, indices):
        parts = map(packed, (offsets, indices, values))
        return torch.sparse_compressed_tensor(*parts, shape, layout=layout, check_invariants=True).values()

    arguments = [draw.reals(indices.shape), given(offsets, dtype), given(indices, dtype)]
    return DataCall("sparse_compressed_tensor", function, arguments, found, past=lambda values, *_: values)


CALLS = {
    "sparse_values": partial(operand, _USES),
    "sparse_pattern": partial(operand, _USES_OF_THE_PATTERN),
    "sparse_invariants": invariants,
}
