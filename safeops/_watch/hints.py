"""Says what the op and its operands leave no doubt about."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from safeops._watch.records import Suspect
from safeops._watch.tape import ADDING_A_MASK, SOFTMAXES, Birth

_DIVISIONS = ("div", "divide", "true_divide")
_ROOTS = ("sqrt", "rsqrt", "pow", "norm", "linalg_norm", "linalg_vector_norm", "std", "hypot", "cdist", "dist")
_LOGARITHMS = ("log", "log2", "log10", "log1p")
_SUMS = ("add", "sub", "subtract", "sum", "mean", "cumsum")
# From finite numbers, these make an infinity only by overflowing.
_OVERFLOWING = (
    *_SUMS, "to", "_to_copy", "type_as", "copy", "exp", "exp2", "expm1", "sinh", "cosh", "square", "mul", "multiply",
    "prod", "cumprod", "linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "conv2d", "conv3d",
    "convolution", "convolution_backward", "mse_loss",
)  # fmt: skip
_BEYOND_FLOAT16 = "a value beyond 65,504, the largest in float16; compute this part in float32 or bfloat16"


def hints_for(last: Birth, suspect: Suspect | None) -> tuple[str, ...]:
    """`last` made the value that did harm, perhaps from an infinity, which has its own hint."""
    births = [birth for birth in (last.origin, last) if not birth.is_foreign and birth.call.kind == "op"]
    return tuple(dict.fromkeys(filter(None, (_hint(birth, suspect) for birth in births))))


def _hint(birth: Birth, suspect: Suspect | None) -> str | None:
    if birth.call.op.endswith(".step"):
        return _of_step(birth, suspect)
    if birth.forward and not birth.call.where.is_called_back:
        return _of_derivative(birth, birth.forward.op)
    if not math.isnan(birth.value):
        return None if birth.is_constant else _of_infinity(birth)
    is_from_infinity = birth.infinity or any(math.isinf(each) for each in birth.operands if each is not None)
    return _of_nan_from_infinity(birth) if is_from_infinity else None if birth.is_constant else _of_nan(birth)


def _divides_by_zero(birth: Birth) -> bool:
    op, operands = birth.call.op, birth.operands
    if op in _DIVISIONS:
        return operands[1:] == (0,)
    return op in ("reciprocal", "rsqrt", "pow") and operands[:1] == (0,)


def _of_derivative(birth: Birth, forward: str) -> str | None:
    if _divides_by_zero(birth):
        if forward in _ROOTS:
            name = "a root or a negative power" if forward == "pow" else forward
            return (
                f"the slope of {name} is infinite at 0, even where the result is masked out; add a small epsilon first"
            )
        if forward in _LOGARITHMS:
            return f"the slope of {forward} is infinite at 0, even where the result is masked out; clamp its input"
        if forward in ("acos", "asin", "arccos", "arcsin"):
            return f"the slope of {forward} is infinite at -1 and 1; clamp its input to just inside those"
        if forward in (*_DIVISIONS, "reciprocal"):
            return "the forward pass divided by 0, and masking the result does not mend the gradient"
    if math.isnan(birth.value):
        return _of_nan_from_infinity(birth) if birth.infinity else None
    return None if birth.infinity else _of_overflow(birth)


def _of_infinity(birth: Birth) -> str | None:
    op = birth.call.op
    if op == "cross_entropy_loss" and birth.infinity:
        return "a masked logit counts in the loss: the label names it, or label smoothing gives it a share"
    if birth.infinity and op not in ADDING_A_MASK:
        return None
    if op == "ctc_loss":
        return "no alignment exists, as when a target is too long for its input; zero_infinity=True skips such samples"
    if op in _LOGARITHMS:
        return "the log of 0" + (_underflow(birth) or "; clamp the input, or use log_softmax or logsigmoid")
    if op == "pow" and birth.operands[:1] == (None,) and (birth.operands[1] or 0) < 0:  # it wrote over its base
        return "a negative power of 0, or of nearly 0"
    return "a division by 0" + _underflow(birth) if _divides_by_zero(birth) else _of_overflow(birth)


def _underflow(birth: Birth) -> str:
    return "; in float16 an epsilon below 6e-8 underflows to 0" if birth.memory.dtype is torch.float16 else ""


def _of_overflow(birth: Birth) -> str | None:
    op = birth.call.op
    if any(math.isinf(each) for each in birth.operands if each is not None):
        return None
    has_known_operands = birth.operands and None not in birth.operands
    if op not in _OVERFLOWING and not (
        op in (*_DIVISIONS, "pow") and has_known_operands and not _divides_by_zero(birth)
    ):
        return None
    return (
        _BEYOND_FLOAT16 if birth.memory.dtype is torch.float16 else "an overflow: the result is too large for its dtype"
    )


def _of_nan_from_infinity(birth: Birth) -> str | None:
    op = birth.call.op
    is_masked = birth.infinity and birth.infinity.value < 0 and birth.origin is birth
    if op == "cross_entropy_loss" and is_masked:
        return "a row is wholly masked, a masked class has a soft label (0 * inf), or every label is ignored"
    if op in SOFTMAXES and is_masked:
        return "a row is wholly masked, so it cannot be normalized; leave one element unmasked, or zero the row"
    if op in _SUMS:
        return "inf - inf"
    if op in ("mul", "multiply"):
        return "0 * inf" + ("" if birth.call.node else "; to mask, use masked_fill or where in place of a product")
    return "inf / inf" if op in _DIVISIONS else None


def _of_nan(birth: Birth) -> str | None:
    op, read, made = birth.call.op, math.prod(birth.call.input_shape), math.prod(birth.memory.shape)
    if op in _DIVISIONS:
        return "0 / 0" + _underflow(birth)
    if op in _LOGARITHMS:
        return "the log of a negative number"
    if op in ("sqrt", "rsqrt"):
        return "the root of a negative number; rounding alone can make one, so clamp the input at 0"
    if op == "pow":
        return "a negative base with a fractional exponent"
    if op in ("acos", "asin", "arccos", "arcsin"):
        return "a value outside [-1, 1]; rounding alone can make one, so clamp the input"
    if read == 0 and (op == "mean" or op.endswith("loss") or op == "nll_loss_nd"):
        return "a mean over nothing: the input is empty"
    if op in ("cross_entropy_loss", "nll_loss_nd", "nll_loss") and not birth.memory.shape:
        return "a mean over nothing: every label is ignore_index, or has a weight of 0"
    return f"{op} needs at least two values" if op in ("std", "var") and read <= made else None


def _of_step(birth: Birth, suspect: Suspect | None) -> str | None:
    optimizer = suspect and suspect.optimizer and suspect.optimizer()
    for group in optimizer.param_groups if optimizer else ():
        for parameter in filter(birth.memory.is_in, group["params"]):
            rate, epsilon = group.get("lr"), group.get("eps")
            if isinstance(rate, (float, Tensor)) and not math.isfinite(rate):
                return f"the learning rate is {float(rate)}"
            if epsilon == 0:
                return "eps is 0, so a weight with no gradient gets 0 / 0"
            if isinstance(epsilon, float) and torch.tensor(epsilon, dtype=parameter.dtype) == 0:
                dtype = str(parameter.dtype).removeprefix("torch.")
                return f"eps={epsilon} underflows to 0 in {dtype}; raise it, or use float32 weights with autocast"
    return None
