"""The ops that take the pivots of an LU factorization."""

import numpy as np
import torch

from tests.random_calls.data.call import WIDE_FLOATS, DataCall, aten, is_outside, sizes, some_overload
from tests.random_calls.draw import given
from tests.random_calls.faults import index_fault


def _draw_factors(draw, is_square):
    draw.restrict(WIDE_FLOATS)
    *batch, rows, columns = sizes(draw, 3)[draw.randint(0, 1) :]
    columns = rows if is_square else columns
    factors = draw.reals([*batch, rows, columns], -0.5, 0.5)
    factors.stored[...] += 4 * np.eye(rows, columns)
    drawn = draw.indices([*batch, min(rows, columns)], rows + 1, [torch.int32])
    pivots = drawn if draw.spoils_indices else given(drawn.array.clip(min=1), torch.int32)
    safe = np.where(is_outside(pivots, rows + 1, 1), np.arange(min(rows, columns)) + 1, pivots.array)
    return [factors, pivots], index_fault("pivots", pivots.array, range(1, rows + 1), None), {1: safe}


def lu_solve(draw):
    arguments, found, safe = _draw_factors(draw, is_square=True)
    (op, has_gradient), is_adjoint = some_overload(draw, aten.linalg_lu_solve), draw.chance(0.3)
    arguments.append(draw.reals([*arguments[0].shape[:-1], draw.randint(1, 3)]))
    return DataCall("lu_solve", lambda *all: op(*all, adjoint=is_adjoint), arguments, found, safe, None, has_gradient)


def lu_unpack(draw):
    op = some_overload(draw, aten.lu_unpack)[0]
    return DataCall("lu_unpack", lambda factors, pivots: op(factors, pivots), *_draw_factors(draw, is_square=False))


CALLS = {"lu_solve": lu_solve, "lu_unpack": lu_unpack}
