"""Makes one random call, and checks its result, its fault, its gradients and all the memory around it."""

import contextlib
import warnings

import numpy as np
import torch

import safeops
from safeops._faults import pending_faults
from tests.random_calls.calls import CALLS
from tests.random_calls.draw import Draw, Subclass, rounded
from tests.support import stock

NAMES = list(CALLS)
_WIDE = {np.dtype(np.float64): torch.float64, np.dtype(np.complex128): torch.complex128}


def try_call(seed, device):
    """Returns words that describe the call. A failure names its seed."""
    name, draw = NAMES[seed % len(NAMES)], Draw(seed)
    try:
        with np.errstate(all="ignore"):
            return [name, draw.scale, draw.mode, *_compare(CALLS[name](draw), draw, device)]
    except Exception as error:
        options = f"{draw.dtype}, {draw.mode}, finite={draw.finite}, {draw.threads} threads"
        raise AssertionError(f"seed {seed}: {name}, {options}: {type(error).__name__}: {error}") from error


def _compare(call, draw, device):
    tensors, memories = zip(*[draw.tensor(argument, device) for argument in call.arguments], strict=True)
    is_tame = all(np.abs(a.stored).max(initial=0) < 1000 for a in call.arguments if a.stored.dtype in _WIDE)
    asks_stock = call.has_stock and is_tame and not call.fault
    has_gradient = call.arguments[0].stored.dtype in _WIDE
    has_gradient &= not (
        call.op in ("embedding", "scatter_reduce") and tensors[0].is_complex()
    )  # stock has no such gradient
    differentiates = has_gradient and (asks_stock or call.gradient) and not call.in_place and draw.chance(0.3)
    if differentiates:
        tensors = [t.detach().requires_grad_() if t.dtype == tensors[0].dtype else t for t in tensors]
    options = {"finite": draw.finite}
    if call.takes_out and not differentiates and draw.chance(0.25):
        options["out"] = draw.tensor(draw.values(call.result.shape), device)[0]
    befores = [memory.clone() for memory in memories]

    with _torch_settings(draw):
        result, fault = _outcome(draw.mode, lambda **mode: call.function(safeops, *tensors, **options, **mode))
        grad = draw.values(result.shape, offenders=()) if differentiates and result is not None else None
        grads = grad and _gradients(result, tensors, draw.tensor(grad, device)[0])

    _compare_faults(fault, call, tensors[0].device)
    if result is not None:
        assert result.dtype == tensors[0].dtype
        written = options.get("out", tensors[0] if call.in_place else result)
        # As in stock, a subclass among the arguments makes the result a new alias.
        assert result is written or (type(result) is Subclass and result.data_ptr() == written.data_ptr())
        if call.result is not None:
            _assert_close("the result", result, call.result, call.is_exact, call.error_scale)
    if asks_stock:
        _compare_with_stock(call, result, grad, grads)
    if call.in_place and (result is not None or fault.argument == "output"):
        for memory in (memories[0], befores[0]):  # the gaps remain to compare
            memory.as_strided(tensors[0].shape, tensors[0].stride(), tensors[0].storage_offset()).zero_()
    for number, (memory, before) in enumerate(zip(memories, befores, strict=True)):
        assert torch.equal(memory.view(torch.uint8), before.view(torch.uint8)), f"argument {number} was written to"
    if grads and call.gradient:
        _assert_close("the gradient", grads[0], call.gradient(grad.array), is_exact=True)
    return ["faulted" if fault else "clean", *["stock"] * asks_stock, *["gradient"] * bool(grads)]


@contextlib.contextmanager
def _torch_settings(draw):
    threads = torch.get_num_threads()
    if draw.is_threaded:
        torch.set_num_threads(draw.threads)
    torch._C._set_deterministic_algorithms(draw.is_deterministic, warn_only=True)  # the public one imports Inductor
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
        if draw.is_threaded:
            torch.set_num_threads(threads)


def _outcome(mode, function):
    """The result, if the call went on, and the first fault."""
    result = None
    if mode == "collect":
        with safeops.collect() as faults:
            result = function()
        return result, faults[0] if faults else None
    if mode == "warn":
        pending_faults.reset()  # or this call site would warn once in all
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = function(on_fault=mode)
            safeops.check()
        return result, next((w.message.fault for w in caught if w.category is safeops.SafeOpsWarning), None)
    try:
        result = function(on_fault=mode)
        safeops.check()
    except safeops.SafeOpsError as fault:
        assert (result is None) == (mode == "raise"), "the fault came at the wrong time"
        return result, fault
    return result, None


def _gradients(result, tensors, grad):
    with torch._C.DisableTorchFunctionSubclass():  # or torch fails to make a subclass of a sparse gradient
        return [g.to_dense() for g in torch.autograd.grad(result, [t for t in tensors if t.requires_grad], grad)]


def _compare_faults(fault, call, device):
    assert bool(fault) == bool(call.fault), f"expected the fault {call.fault}, but got {fault!r}"
    if fault:
        for name, wanted in {**call.fault, "op": call.op, "phase": "forward", "device": device}.items():
            actual = getattr(fault, name)
            is_same = actual == wanted or (name == "value" and repr(actual + 0) == repr(wanted + 0))
            assert is_same, f"the fault's {name} is {actual!r}, not {wanted!r}"


def _compare_with_stock(call, result, grad, grads):
    """Stock computes on the CPU, in contiguous tensors of the widest dtype."""
    tensors = [torch.from_numpy(a.array.copy()).to(_WIDE.get(a.stored.dtype, a.dtype)) for a in call.arguments]
    if grads:
        tensors = [t.requires_grad_(t.dtype == tensors[0].dtype) for t in tensors]
    expected = call.function(stock, *tensors)
    _assert_close("the result, beside stock's", result, _array(expected), call.is_exact, call.error_scale)
    if grads:
        for actual, wanted in zip(grads, _gradients(expected, tensors, torch.from_numpy(grad.stored)), strict=True):
            wanted = _array(wanted)
            _assert_close("a gradient, beside stock's", actual, wanted, False, np.abs(wanted).max(initial=4))


def _array(tensor):
    wide = torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else torch.int64
    return tensor.detach().as_subclass(torch.Tensor).to(wide).numpy(force=True)


def _assert_close(what, tensor, expected, is_exact, scale=0):
    """Inexact results may be a few roundings away, at their own size or at `scale`."""
    actual = _array(tensor)
    assert actual.shape == expected.shape, f"{what} has the shape {actual.shape}, not {expected.shape}"
    if np.array_equal(actual, expected):
        return
    expected = rounded(expected, tensor.dtype)
    agrees = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if not is_exact and actual.dtype in _WIDE:
        roundings, least = (2, 1e-4) if tensor.dtype.itemsize == 2 else (64, 1)
        tolerance = roundings * torch.finfo(tensor.dtype).eps * np.maximum(np.abs(expected), scale or least)
        agrees |= np.isfinite(expected) & (np.abs(actual - expected) <= tolerance)
    if not agrees.all():
        at = tuple(map(int, np.unravel_index(agrees.argmin(), agrees.shape)))
        raise AssertionError(f"{what} is {actual[at]} at {at} of {actual.shape}, not {expected[at]}")
