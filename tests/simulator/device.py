"""Puts the simulated GPU under safeops' real ops and runtime. Its tensors are CPU tensors."""

import contextlib
import ctypes
import functools
import re
import subprocess
import types

from safeops._native import library
from tests.simulator import MODULE

WAITS_AND_COPIES = (
    "cudaStreamSynchronize",
    "cudaEventSynchronize",
    "cudaDeviceSynchronize",
    "cudaMemcpyAsync",
    "cudaMemsetAsync",
)


class Simulator:
    """The controls of simulator.h."""

    def __init__(self):
        if not MODULE.exists():
            raise RuntimeError("the simulator is not built: run `make simulator`")
        self._c = ctypes.CDLL(str(MODULE))
        self._c.sim_accelerator.restype = ctypes.c_void_p
        self._c.sim_count.restype = ctypes.c_int64
        self._c.sim_profiled_atomics.restype = ctypes.c_int64
        self._c.sim_profiled_atomics_on_the_busiest_address.restype = ctypes.c_int64
        self._c.sim_tune.restype = ctypes.c_char_p
        self.progress = self._c.sim_progress
        self.use_stream = self._c.sim_use_stream
        self.fail_launch_after = self._c.sim_fail_launch_after
        self.signal_in_next_wait = self._c.sim_signal_in_next_wait
        self.device = 1

    @contextlib.contextmanager
    def installed(self, device=1):
        self.device = device
        self._c.sim_place_tensors_on(device)
        before = library.exchange_accelerator(self._c.sim_accelerator())
        try:
            yield self
        finally:
            library.exchange_accelerator(before)

    def counts(self, *functions):
        return {function: self._c.sim_count(function.encode()) for function in functions}

    @contextlib.contextmanager
    def profiled(self):
        """Once the block ends, what it yields names each launch's kernel and grid, and counts the atomics."""
        profile = types.SimpleNamespace(kernels=[], blocks=[])
        offset, blocks = ctypes.c_int64(), ctypes.c_int64()
        self._c.sim_profile(True)
        try:
            yield profile
            while self._c.sim_profiled_launch(len(profile.kernels), ctypes.byref(offset), ctypes.byref(blocks)):
                profile.kernels.append(kernel_names(MODULE)[offset.value])
                profile.blocks.append(blocks.value)
            profile.atomics = self._c.sim_profiled_atomics()
            profile.atomics_on_the_busiest_address = self._c.sim_profiled_atomics_on_the_busiest_address()
        finally:
            self._c.sim_profile(False)

    @contextlib.contextmanager
    def tuned(self, **thresholds):
        if refusal := self._c.sim_tune(",".join(f"{name}={value}" for name, value in thresholds.items()).encode()):
            raise ValueError(refusal.decode())
        try:
            yield
        finally:
            self._c.sim_tune(b"")

    def capture(self, body):
        """Returns a function that replays safeops' kernels. `body` must return every tensor they touch."""
        self._c.sim_begin_capture(self.device, 0)
        try:
            kept = body()
        finally:
            graph = self._c.sim_end_capture(self.device, 0)

        def replay():
            self._c.sim_replay(graph, self.device, 0)
            return kept

        return replay


@functools.cache
def kernel_names(binary):
    """By their offsets in it."""
    symbols = subprocess.run(["nm", "--demangle", binary], capture_output=True, text=True, check=True).stdout
    return {int(at, 16): name for at, name in re.findall(r"^(\w+) [tTW] .*?(\w+_kernel)[<(]", symbols, re.MULTILINE)}


simulator = functools.cache(Simulator)
