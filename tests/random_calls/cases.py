"""Every generator by name, and one case of it."""

import contextlib
import math
import random
import warnings
from typing import NamedTuple

import numpy as np

import safeops
from tests.random_calls import calls, groups, subscripts
from tests.random_calls.compare import compare_with_numpy
from tests.random_calls.data import lookups, losses, pivots, pooling, samplers, segments, sparse_tensors
from tests.random_calls.data.call import DataCall, compare_with_stock
from tests.random_calls.draw import Draw
from tests.random_calls.programs import watch_a_program
from tests.random_calls.ways import BACKENDS, Attempt

_DATA = lookups.CALLS | losses.CALLS | pivots.CALLS | pooling.CALLS | samplers.CALLS | segments.CALLS
_DATA |= sparse_tensors.CALLS
_MOVES = {name: call for name, call in calls.CALLS.items() if not name.startswith("check_")} | subscripts.CALLS

OWN = calls.CALLS | groups.CALLS | lookups.OWN_CALLS | losses.OWN_CALLS
GUARDED = {f"guarded_{name}": call for name, call in (_MOVES | _DATA).items()}
PROGRAM = "watched_program"
NAMES = [*OWN, *GUARDED, PROGRAM]
# Dynamo leaves sparse tensors to eager code, and a watch does not compile.
COMPILED = [name for name in NAMES[:-1] if name.removeprefix("guarded_") not in sparse_tensors.CALLS]
# Those whose sizes reach the threaded kernels.
_SCALABLE = [name for name in NAMES if name.removeprefix("guarded_") not in _DATA]
# A case of the last three scales costs a hundred small ones, and a compiled case more.
_SCALE_SHARES = {"small": 96.6, "medium": 3, "large": 0.28, "vast": 0.04, "uncached": 0.08}
_WAY_SHARES = {"eager": 94.98, "watched": 5, "aot_eager": 0.02}


class Case(NamedTuple):
    name: str
    seed: int
    way: str = "eager"
    scale: str | None = None  # by default the seed picks it

    @classmethod
    def of_a_long_run(cls, seed, name=None, way=None, scale=None):
        """The seed picks whatever is not given."""
        picks = random.Random(f"case {seed}")
        way = way or picks.choices(list(_WAY_SHARES), _WAY_SHARES.values())[0]
        scale = scale or ("small" if way in BACKENDS else picks.choices(list(_SCALE_SHARES), _SCALE_SHARES.values())[0])
        names = COMPILED if way in BACKENDS else NAMES if scale in ("small", "medium") else _SCALABLE
        return cls(name or picks.choice(names), seed, way, scale)

    def run(self, device):
        """Returns words that describe it. A failure gives the options that repeat it."""
        draw = Draw(self.seed, scale=self.scale, is_guarded=self.name in GUARDED, is_compiled=self.way in BACKENDS)
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # stock has many
            try:
                words = self._compare(draw, device)
                if "refused" not in words:
                    safeops.check()  # backward must have deferred no fault of its own
                return [self.way, draw.scale, draw.mode, *words]
            except Exception as error:
                options = f"{draw.dtype}, {draw.mode}, finite={draw.finite}, {draw.threads} threads"
                case = self._replace(scale=draw.scale)
                raise AssertionError(f"{case.as_options()}: {options}: {type(error).__name__}: {error}") from error
            finally:
                with contextlib.suppress(safeops.SafeOpsError):
                    safeops.check()  # a call that stock refused may have deferred a fault first

    def as_options(self):
        return f"--name {self.name} --way {self.way} --scale {self.scale} --first {self.seed} --cases 1"

    def _compare(self, draw, device):
        if self.name == PROGRAM:
            return watch_a_program(draw, device)
        generator = GUARDED.get(self.name) or OWN[self.name]
        call = generator(draw)
        while draw.is_guarded and _has_unread_offender(call):
            call = generator(draw)
        compare = compare_with_stock if isinstance(call, DataCall) else compare_with_numpy
        words = compare(call, Attempt(draw, self.way), device)
        return [*words, *[f"fault of {call.op}"] * (draw.is_guarded and "faulted" in words)]


def _has_unread_offender(call):
    """With an empty tensor stock may read no index, and the guard then leaves the call to it."""
    return isinstance(call, calls.Call) and call.fault and not all(math.prod(each.shape) for each in call.arguments)
