"""Makes a call that NumPy has worked out, and checks its result, fault, gradients and all the memory around it."""

import types
from functools import partial

import numpy as np
import torch

import safeops
from tests.random_calls.draw import Subclass, rounded
from tests.random_calls.ways import MistimedFault
from tests.support import stock

_WIDE = {np.dtype(np.float64): torch.float64, np.dtype(np.complex128): torch.complex128}
# These may know an element by its address alone, and so name the first place of one that is expanded.
_FLAT_READS = ("take", "take_along_dim", "index")
_STOCK = types.SimpleNamespace(**vars(stock), index_reduce=torch.index_reduce, index_reduce_=torch.Tensor.index_reduce_)


def compare_with_numpy(call, attempt, device):
    draw = attempt.draw
    layouts = [draw.layout(argument) for argument in call.arguments]
    is_tame = all(np.abs(a.stored).max(initial=0) < 1000 for a in call.arguments if a.stored.dtype in _WIDE)
    asks_stock = call.has_stock and is_tame and not call.fault
    has_gradient = call.arguments[0].stored.dtype in _WIDE and call.has_derivative
    if call.op in ("embedding", "scatter_reduce") and call.arguments[0].dtype.is_complex:  # stock has no such gradient
        has_gradient = False
    if attempt.way == "watched":  # to which the result would be a loss, and a lone -inf no mask
        has_gradient &= is_tame and (call.result is None or call.result.size != 1 or np.isfinite(call.result).all())
    differentiates = has_gradient and (asks_stock or call.gradient) and not call.in_place and draw.chance(0.3)
    arguments = list(call.arguments)
    if has_out := call.takes_out and not differentiates and draw.chance(0.25):
        arguments.append(draw.values(call.result.shape))
        layouts.append(draw.layout(arguments[-1]))
    grad = draw.values(call.result.shape, offenders=()) if differentiates else None
    grad_tensor = grad and draw.tensor(grad, device)[0]

    def fresh(given=arguments):
        """What Attempt takes after the function, and the memory under the tensors."""
        pairs = [layout.tensor(argument, device) for layout, argument in zip(layouts, given, strict=True)]
        tensors, memories = [tensor for tensor, _ in pairs], [memory for _, memory in pairs[: len(call.arguments)]]
        if differentiates:
            tensors = [t.detach().requires_grad_() if t.dtype == tensors[0].dtype else t for t in tensors]
        options = {"out": tensors.pop()} if has_out else {}
        backward = grad and (lambda result: gradients(_first(result), tensors, grad_tensor))
        return {"tensors": tensors, "backward": backward, **options}, memories

    function, (taken, memories) = partial(call.function, _STOCK if draw.is_guarded else safeops), fresh()
    tensors, befores = taken["tensors"], [memory.clone() for memory in memories]
    try:
        attempt.make(function, **taken)
    except Exception as error:
        # Stock refuses a bad index too, so it is asked with none.
        safe = [_without_indices(argument) if call.fault else argument for argument in arguments]
        if draw.is_guarded and is_stocks_refusal(error, attempt, function, lambda: fresh(safe)[0]):
            return ["refused"]
        raise

    result, fault, grads = _first(attempt.result), attempt.fault, attempt.grads
    if fault and attempt.way == "inductor":
        call.fault = next((each for each in call.faults_of_indices if each["argument"] == fault.argument), call.fault)
    if fault and call.fault and call.op in _FLAT_READS and fault.argument == call.fault["argument"] == "input":
        places = zip(call.fault["position"], fault.position, tensors[0].stride(), strict=True)
        call.fault["position"] = tuple(0 if given == stride == 0 else wanted for wanted, given, stride in places)
    compare_faults(fault, call, tensors[0].device)
    if result is not None:
        assert result.dtype == tensors[0].dtype
        written = taken.get("out", tensors[0] if call.in_place else result)
        # As in stock, a subclass among the arguments makes the result a new alias.
        assert result is written or (type(result) is Subclass and result.data_ptr() == written.data_ptr())
    if is_stocks_own(attempt):
        assert_identical((result, grads), attempt.run_stock(function, **fresh()[0]))
    elif result is not None:
        try:
            if call.result is not None:
                _assert_close("the result", result, call.result, call.is_exact, call.error_scale)
        except AssertionError:
            if is_miscompiled_by_stock(attempt, function, fresh()[0]):
                return ["miscompiled"]
            raise
        if call.positions is not None and isinstance(attempt.result, tuple):
            _assert_close("the position", attempt.result[1], call.positions, is_exact=True)
        if grads and call.gradient:
            is_exact = call.gradient_scale is None
            _assert_close("the gradient", grads[0], call.gradient(grad.array), is_exact, call.gradient_scale)
        if asks_stock:
            _compare_with_stock(call, result, grad, grads)
    if call.in_place and (result is not None or fault.argument == "output"):
        for memory in (memories[0], befores[0]):  # the gaps remain to compare
            memory.as_strided(tensors[0].shape, tensors[0].stride(), tensors[0].storage_offset()).zero_()
    assert_unwritten(memories, befores)
    return attempt.words + ["stock"] * asks_stock


def _without_indices(argument):
    is_index = argument.dtype in (torch.int32, torch.int64)
    return argument._replace(stored=np.zeros_like(argument.stored)) if is_index else argument


def is_stocks_own(attempt):
    """Whether the guard promises stock's bits and strides."""
    draw = attempt.draw
    is_left_to_stock = draw.is_guarded and draw.mode == "raise" and draw.finite in ("auto", "off")
    return is_left_to_stock and not draw.is_compiled and not attempt.fault


def is_stocks_refusal(error, attempt, function, fresh):
    """Whether the call fails in the same words with no guard, as for a dtype that stock lacks."""
    if isinstance(error, safeops.SafeOpsError | MistimedFault):
        return False
    try:
        attempt.run_stock(function, **fresh())
    except Exception as refusal:
        is_of_an_index = isinstance(refusal, IndexError) or "out of" in str(refusal)
        return not is_of_an_index and (attempt.draw.is_compiled or repr(refusal) == repr(error))
    return attempt.draw.is_compiled and not attempt.compile_stock(function, **fresh())


def is_miscompiled_by_stock(attempt, function, taken):
    """Whether a wrong result is also what the compiler gives with no guard."""
    outcome = attempt.draw.is_guarded and attempt.draw.is_compiled and attempt.compile_stock(function, **taken)
    return bool(outcome) and torch.equal(_first(outcome[0]), _first(attempt.result))


def assert_identical(actual, expected):
    """Each is a tensor, None, or a sequence of such."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride()), "stock's strides differ"
        if not torch.equal(actual, expected):
            _assert_close("a result, beside stock's own", actual, _array(expected), is_exact=True)
    elif expected is not None:
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)


def assert_unwritten(memories, befores):
    for number, (memory, before) in enumerate(zip(memories, befores, strict=True)):
        assert torch.equal(memory.view(torch.uint8), before.view(torch.uint8)), f"argument {number} was written to"


def _first(result):
    return result[0] if isinstance(result, tuple) else result


def gradients(result, tensors, grad):
    with torch._C.DisableTorchFunctionSubclass():  # or torch fails to make a subclass of a sparse gradient
        return [g.to_dense() for g in torch.autograd.grad(result, [t for t in tensors if t.requires_grad], grad)]


def compare_faults(fault, call, device):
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
    expected = call.function(_STOCK, *tensors)
    _assert_close("the result, beside stock's", result, _array(expected), call.is_exact, call.error_scale)
    if grads:
        for actual, wanted in zip(grads, gradients(expected, tensors, torch.from_numpy(grad.stored)), strict=True):
            wanted = call.summed_gradient(grad.array) if call.summed_gradient else _array(wanted)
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
