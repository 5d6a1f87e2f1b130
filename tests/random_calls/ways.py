"""The ways to make a call: eagerly, under watch or compiled, and in each of them under the guard or not."""

import contextlib
import warnings

import torch

import safeops
from safeops._faults import pending_faults

BACKENDS = ("aot_eager", "inductor")
WAYS = ("eager", "watched", *BACKENDS)


class MistimedFault(AssertionError):
    """Told apart from the compilers' own assertions, with which they may refuse a call."""


class Attempt:
    """One call, made in the draw's mode. `result` stays None if it did not go on."""

    def __init__(self, draw, way):
        self.draw, self.way = draw, way
        self.result = self.fault = self.grads = None
        self.words, self.is_one_graph = [], False

    def make(self, function, tensors, backward=None, **options):
        """`backward` turns the result into gradients, inside the blocks or after them."""
        draw, is_backward_inside = self.draw, self.draw.is_backward_inside or self.way == "watched"
        mode = {} if draw.mode == "collect" else {"on_fault": draw.mode}
        if draw.mode == "warn":
            pending_faults.reset()  # or this call site would warn once in all
        with _torch_settings(draw), contextlib.ExitStack() as compiling:
            if self.way in BACKENDS:
                function = compiling.enter_context(self._compiled(function))
            with contextlib.ExitStack() as blocks:
                if draw.is_guarded:
                    blocks.enter_context(safeops.guard(finite=draw.finite, **mode))
                else:
                    options |= {"finite": draw.finite, **mode}
                if self.way == "watched":
                    blocks.enter_context(safeops.watch())
                self._call(lambda: function(*tensors, **options))
                if backward and self.result is not None and is_backward_inside:
                    self.grads = backward(self.result)
            if backward and self.result is not None and not is_backward_inside:
                self.grads = backward(self.result)
        self.words += ["in one graph"] * (self.way in BACKENDS and self.is_one_graph)
        self.words += ["faulted" if self.fault else "clean", *["gradient"] * bool(self.grads)]

    def run_stock(self, function, tensors, backward=None, **options):
        """The same with no guard and no watch. Returns the result and the gradients."""
        with _torch_settings(self.draw):
            result = function(*tensors, **options)
            return result, backward and backward(result)

    def compile_stock(self, function, tensors, backward=None, **options):
        """The same, compiled. None if that fails."""
        with contextlib.suppress(Exception), self._compiled(function) as compiled:
            return self.run_stock(compiled, tensors, backward, **options)
        return None

    @contextlib.contextmanager
    def _compiled(self, function):
        torch.compiler.reset()
        counters = torch._dynamo.utils.counters
        counters.clear()
        with contextlib.ExitStack() as stack:
            if self.way == "inductor":
                stack.enter_context(torch._inductor.config.patch(fallback_random=True, compile_threads=1))
            yield torch.compile(function, backend=self.way, dynamic=self.draw.is_dynamic)
        self.is_one_graph = counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]

    def _call(self, function):
        if self.draw.mode == "collect":
            with safeops.collect() as faults:
                self.result = function()
            self.fault = faults[0] if faults else None
        elif self.draw.mode == "warn":
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                self.result = function()
                safeops.check()
            self.fault = next((w.message.fault for w in caught if w.category is safeops.SafeOpsWarning), None)
        else:
            try:
                self.result = function()
                safeops.check()
            except safeops.SafeOpsError as fault:
                if (self.result is None) != (self.draw.mode == "raise"):
                    raise MistimedFault("the fault came at the wrong time") from fault
                self.fault = fault


@contextlib.contextmanager
def _torch_settings(draw):
    threads = torch.get_num_threads()
    if draw.is_threaded:
        torch.set_num_threads(draw.threads)
    torch.default_generator.manual_seed(0)
    torch._C._set_deterministic_algorithms(draw.is_deterministic, warn_only=True)  # the public one imports Inductor
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
        if draw.is_threaded:
            torch.set_num_threads(threads)
