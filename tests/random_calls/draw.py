"""Random arguments, as NumPy arrays, and the tensors that hold them in any layout."""

import math
import random
from typing import NamedTuple

import numpy as np
import torch

from tests.support import DTYPES, FLOATS, INF, NAN

NUMPY_DTYPES = {dtype: torch.empty(0, dtype=dtype).numpy().dtype for dtype in DTYPES if dtype != torch.bfloat16}
_SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 8, 9, 16, 17]
# Around the vectors of both devices, and the CPU's tiles.
_WIDTHS = [1, 2, 3, 4, 7, 8, 12, 16, 24, 31, 32, 37, 64, 72, 128, 264, 1030]
# How many elements a call walks, at most. The CPU's threads start in the third, and its two halves in the fourth.
# The last walks a little of a table that is past the second-level cache.
_ELEMENTS = {"small": 600, "medium": 6000, "large": 90_000, "vast": 520_000, "uncached": 20_000}
_UNCACHED_BYTES = 2_200_000
SCALES = list(_ELEMENTS)


class Subclass(torch.Tensor):
    pass


class Argument(NamedTuple):
    """Floats are held as float64 or complex128, and the rest as int64."""

    stored: np.ndarray
    dtype: torch.dtype
    shape: tuple  # that `stored` is expanded to

    @property
    def array(self):
        return self.stored if self.stored.shape == self.shape else np.broadcast_to(self.stored, self.shape)


def given(array, dtype=torch.int64):
    array = np.array(array)
    return Argument(array, dtype, array.shape)


class Layout(NamedTuple):
    strides: list
    offset: int
    is_negated: bool
    is_conjugated: bool
    is_subclass: bool

    def tensor(self, argument, device):
        """The argument, and the memory under it. Gaps hold what would be a fault to read."""
        shape, dtype = argument.stored.shape, argument.dtype
        length = self.offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, self.strides, strict=True))
        gap = NAN if dtype.is_floating_point or dtype.is_complex else -77777 if dtype.itemsize >= 4 else 77
        # A 16-bit atomic touches the whole word around it.
        memory = torch.full((length + length % 2 * (dtype.itemsize == 2),), gap, dtype=dtype, device=device)
        tensor = memory.as_strided(shape, self.strides, self.offset)
        tensor = torch._neg_view(tensor) if self.is_negated else tensor
        tensor = tensor.conj() if self.is_conjugated else tensor
        tensor.copy_(torch.from_numpy(argument.stored))
        tensor = tensor if shape == argument.shape else tensor.expand(argument.shape)
        return tensor.as_subclass(Subclass) if self.is_subclass else tensor, memory


class Draw(random.Random):
    # By keyword, since Python 3.10's Random.__new__ refuses a second positional argument.
    def __init__(self, seed, *, scale=None, is_guarded=False, is_compiled=False):
        super().__init__(seed)
        self.numpy = np.random.default_rng(seed)
        self.is_guarded, self.is_compiled = is_guarded, is_compiled
        drawn = self.choices(SCALES, [87, 10, 2.4, 0.6, 0])[0]
        self.scale = scale or drawn
        self.is_threaded = self.scale not in ("small", "medium")
        self.threads = self.choice([1, 2, 3, 5, 8]) if self.is_threaded else 1
        self.mode = self.choice(["raise", "raise", "defer", "warn", "collect"])
        self.finite = self.choice(["auto", "auto", "auto", "all", "nan", "off"])
        self.is_deterministic = self.chance(0.3)
        self.spoils_indices, self.spoils_values = self.chance(0.3), self.chance(0.35)
        self.dtype = self.choice(DTYPES + FLOATS + [torch.float16, torch.bfloat16, torch.float32])
        self.density = 1.0  # of the values that are not 0
        self.is_lookup = False
        self.is_dynamic = is_compiled and self.chance(0.25)
        self.is_backward_inside = is_guarded and self.chance(0.7)

    @property
    def checked(self):
        """What `finite` comes to. The guard's "auto" covers only lookups."""
        return "off" if self.is_guarded and self.finite == "auto" and not self.is_lookup else self.finite

    def chance(self, probability):
        return self.random() < probability

    def restrict(self, dtypes):
        self.dtype = self.dtype if self.dtype in dtypes else self.choice(dtypes)

    def shape(self, least_rank=1):
        if self.scale != "small":
            width = 1 if self.scale == "uncached" and self.chance(0.3) else self.choice(_WIDTHS)
            return [*([2] if self.chance(0.1) else []), self.rows(width), width]
        if self.chance(0.05):
            return [self.choice([1, 2, 2]) for _ in range(self.randint(8, 10))]
        shape = []
        for _ in range(self.randint(least_rank, 4)):
            size = 0 if self.chance(0.02) else self.choice(_SIZES)
            shape.append(size if size * math.prod(shape) <= _ELEMENTS["small"] else 1)
        return shape

    def count(self, width):
        """A number of rows of this width that suits the scale."""
        most = max(_ELEMENTS[self.scale] // max(width, 4 if self.is_threaded else 1), 1)
        if self.scale == "small":
            return 0 if self.chance(0.02) else min(self.choice([*_SIZES, 40, 75]), most)
        return self.randint(most // 2 + 1, most)

    def rows(self, width):
        """The same for a table."""
        if self.scale != "uncached":
            return self.count(width)
        return _UNCACHED_BYTES // (max(width, 1) * self.dtype.itemsize) + self.randint(1, 9)

    def geometry(self):
        """A table's shape, the dimension to index, and how many indices go along it."""
        shape = self.shape()
        if self.scale == "uncached":
            return shape, len(shape) - 2, self.count(shape[-1])
        dim = len(shape) - 2 if self.scale != "small" and self.chance(0.7) else self.randrange(len(shape))
        count = self.count(math.prod(shape[:dim] + shape[dim + 1 :]))
        if self.scale == "vast" or (self.scale != "small" and self.chance(0.5)):
            shape[dim] = max(count // self.choice([3, 20, 500]), 1)
        elif self.scale == "medium" and self.chance(0.3):
            shape[dim] = count * 20
        return shape, dim, count

    def expandable(self, shape, probability):
        """The same shape, or with some sizes at 1."""
        return [min(size, 1) if self.chance(0.6) else size for size in shape] if self.chance(probability) else shape

    def indices(self, shape, size, dtypes=(torch.int64, torch.int32), wraps=False, stored_shape=None):
        dtype, stored_shape = self.choice(dtypes), tuple(shape if stored_shape is None else stored_shape)
        if self.is_guarded and stored_shape != tuple(shape):  # stock's gather can misread an expanded int32 index
            dtype = torch.int64
        stored = self.numpy.integers(-size if wraps else 0, max(size, 1), stored_shape)
        flat = stored.reshape(-1)
        if self.chance(0.25):
            flat[self.numpy.random(flat.size) < self.choice([0.5, 1])] = self.randrange(max(size, 1))
        if self.chance(0.1):
            flat.sort()
        if self.spoils_indices:
            limits = torch.iinfo(dtype)
            offenders = [size, size, -size - 1, -1, -100, 255, limits.min, limits.max, 2**31 - 1, -(2**31)]
            if dtype == torch.int64:
                offenders += [self.randrange(max(size, 1)) + high for high in (2**32, -(2**32), 2**62, limits.min)]
            self.plant(stored, offenders)
        # Keeps every partial sum exact in 16 bits, in any order.
        hottest = np.bincount(flat.clip(-size, size) % max(size, 1), minlength=1).max() * math.prod(shape)
        self.density = min(self.density, 300 * max(flat.size, 1) / max(hottest, 1) if self.dtype.itemsize == 2 else 1)
        return Argument(stored, dtype, tuple(shape))

    def values(self, shape, kind="terms", offenders=(NAN, INF, -INF), stored_shape=None):
        """Whole numbers. "terms" can be summed exactly and "factors" multiplied; a few "huge" ones overflow."""
        dtype, stored_shape = self.dtype, tuple(shape if stored_shape is None else stored_shape)
        wide = np.complex128 if dtype.is_complex else np.float64 if dtype.is_floating_point else np.int64
        if kind == "huge":
            stored = self.plant(np.zeros(stored_shape, wide), [torch.finfo(dtype).max], [1, 3, 9, 40])
        elif kind == "factors":
            stored = self.plant((self.numpy.integers(0, 2, stored_shape) * 2 - 1).astype(wide), [0, 2], [0, 1, 3])
        else:
            stored = self.numpy.integers(-2, 3, stored_shape).astype(wide)
            if dtype.is_complex:
                stored += 1j * self.numpy.integers(-2, 3, stored_shape)
            if kind == "terms" and self.density < 0.5:
                stored *= self.numpy.random(stored_shape) < max(self.density, 0.01)
        if wide is np.int64:
            stored = rounded(stored, dtype)
        elif self.spoils_values and offenders:
            imaginary = [complex(1, offender) for offender in offenders] if dtype.is_complex else []
            self.plant(stored, [*offenders, *imaginary])
        return Argument(np.asarray(stored), dtype, tuple(shape))

    def reals(self, shape, low=-2.0, high=2.0, offenders=()):
        """Numbers with fractions. Its offenders are planted where indices would be."""
        stored = np.asarray(self.numpy.uniform(low, high, tuple(shape)))
        if self.spoils_indices and offenders:
            self.plant(stored, offenders)
        return Argument(rounded(stored, self.dtype), self.dtype, tuple(shape))

    def plant(self, array, choices, counts=(0, 1, 1, 1, 3, 20)):
        flat = array.reshape(-1)
        for _ in range(self.choice(counts) if flat.size else 0):
            flat[self.choice([0, -1]) if self.chance(0.2) else self.randrange(flat.size)] = self.choice(choices)
        return array

    def tensor(self, argument, device):
        return self.layout(argument).tensor(argument, device)

    def layout(self, argument):
        shape = argument.stored.shape
        order, strides, step, offset = list(reversed(range(len(shape)))), [0] * len(shape), 1, 0
        usual = ["contiguous", "permuted"] * 2 if self.scale == "uncached" else ["contiguous"] * 4
        layout = self.choice([*usual, "offset", "padded", "permuted", "strided", "any"])
        if layout in ("permuted", "any"):
            self.shuffle(order)
        if layout in ("offset", "any"):
            offset = self.choice([1, 2, 3, 4])
        if layout == "strided" or (layout == "any" and self.chance(0.3)):
            step = self.choice([2, 3])
        for position, dim in enumerate(order):
            strides[dim] = step
            step *= max(shape[dim], 1)
            step += self.choice([0, 1, 4, 8]) if layout in ("padded", "any") and position < 2 else 0
        # Stock's subscripts ignore the sign of a negated index.
        may_be_negated = argument.dtype not in (
            (torch.bool, torch.int32, torch.int64) if self.is_guarded else (torch.bool,)
        )
        oddities = self.chance(0.03) and may_be_negated, self.chance(0.15), self.chance(0.01)
        # Stock's compiler mishandles these.
        return Layout(strides, offset, *(odd and not self.is_compiled for odd in oddities))


def rounded(array, dtype):
    """What a tensor of `dtype` holds of it, still in the wide type."""
    if dtype == torch.bfloat16:
        return torch.from_numpy(np.array(array)).bfloat16().double().numpy()
    return np.asarray(array).astype(NUMPY_DTYPES[dtype]).astype(array.dtype)
