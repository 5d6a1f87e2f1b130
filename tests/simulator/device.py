"""Puts the simulated GPU under safeops' real Python code. Its tensors are CPU tensors."""

import contextlib
import ctypes
import functools
import importlib.util
from unittest import mock

import torch

from safeops import _native
from safeops._torch_internals import direct_caller
from tests.simulator import MODULE

RAW_OPS = ("gather_into", "scatter_into", "bag_into", "scan_values", "scan_indices")
WAITS_AND_COPIES = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaMemcpyAsync", "cudaMemsetAsync")


class Simulator:
    """The controls of simulator.h."""

    def __init__(self):
        if not MODULE.exists():
            raise RuntimeError("the simulator is not built: run `make simulator`")
        spec = importlib.util.spec_from_file_location(MODULE.stem, MODULE)
        self.module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)
        self._c = ctypes.CDLL(str(MODULE))
        self._c.sim_count.restype = ctypes.c_int64
        self.progress = self._c.sim_progress
        self.use_stream = self._c.sim_use_stream
        self.fail_launch_after = self._c.sim_fail_launch_after
        self.device = 1

    @contextlib.contextmanager
    def installed(self, device=1):
        self.device = device
        self._c.sim_place_tensors_on(device)
        ops = {name: direct_caller(getattr(torch.ops.safeops_simulated, name)) for name in RAW_OPS}
        with mock.patch.multiple(_native, library=self.module, **ops):
            yield self

    def counts(self, *functions):
        return {function: self._c.sim_count(function.encode()) for function in functions}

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


simulator = functools.cache(Simulator)
