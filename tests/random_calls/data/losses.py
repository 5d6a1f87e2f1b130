"""The losses, with their options, and their backward ops."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import safeops
from tests.random_calls.calls import LONG
from tests.random_calls.data.call import WIDE_FLOATS, DataCall, aten, constant, is_outside, sizes, some_overload
from tests.random_calls.draw import given
from tests.random_calls.faults import fault, index_fault
from tests.support import FLOATS, INF, NAN

_NONE, _MEAN, _SUM = range(3)


def _draw_labelled(draw, shape):
    """Scores, labels, any weights, the ignored label, the fault, and the safe labels."""
    dim, ignored = min(len(shape) - 1, 1), draw.choice([-100, 255, 0])
    target = draw.indices(shape[:dim] + shape[dim + 1 :], shape[dim], LONG)
    weights = [draw.reals([shape[dim]], 0.5, 2)] if draw.chance(0.5) else []
    found = index_fault("target", target.array, range(shape[dim]), dim, ignored)
    safe = {1: np.where(is_outside(target, shape[dim]), ignored, target.array)}
    return [draw.reals(shape), target, *weights], ignored, found, safe


def class_loss(op, draw):
    draw.restrict(FLOATS if draw.scale == "small" else WIDE_FLOATS)
    arguments, ignored, found, safe = _draw_labelled(draw, sizes(draw, draw.choice([1, 2, 2, 2, 3, 4, 5]), 4))
    options = {"ignore_index": ignored, "reduction": draw.choice(["none", "mean", "sum"])}
    if op == "cross_entropy" and draw.chance(0.3):
        options["label_smoothing"] = 0.125

    def function(m, x, *rest, **o):
        x = x.contiguous() if x.requires_grad else x  # stock's backward refuses some layouts
        return getattr(m, op)(x, *rest, **options, **o)

    return DataCall(op, partial(function, F), arguments, found, safe, has_gradient=True, own=partial(function, safeops))


def inner_nll_loss(draw):
    draw.restrict(WIDE_FLOATS)
    is_image, is_backward, reduction = draw.chance(0.5), draw.chance(0.5), draw.randrange(3)
    arguments, ignored, found, safe = _draw_labelled(draw, sizes(draw, 4 if is_image else 2))
    packet = getattr(aten, f"nll_loss{'2d' * is_image}_{'backward' if is_backward else 'forward'}")
    op, has_gradient = some_overload(draw, packet, with_out="grad_input" if is_backward else "output")

    def function(x, target, weight=None):
        if not is_backward:
            return op(x.contiguous(), target, weight, reduction, ignored)[0]
        grad = x.new_full(target.shape if reduction == _NONE else (), 2)
        return op(grad, x.contiguous(), target, weight, reduction, ignored, x.new_full((), 4))

    return DataCall("nll_loss", function, arguments, found, safe, has_gradient=has_gradient and not is_backward)


def binary_cross_entropy(draw):
    draw.restrict(FLOATS)
    shape, offenders = sizes(draw, draw.randint(0, 3)), [-0.0, 1, -0.5, 1.5, NAN, INF, -INF]
    x, target = (draw.reals(shape, 0.1, 0.9, offenders if draw.chance(0.7) else ()) for _ in range(2))
    bad = [~((each.array >= 0) & (each.array <= 1)) for each in (x, target)]
    found = fault(safeops.InvalidValueError, "input", x.array, bad[0])
    found = found or fault(safeops.InvalidValueError, "target", target.array, bad[1])
    is_backward, reduction, is_bad = draw.chance(0.4), draw.randrange(3), constant(bad[0] | bad[1])
    packet = aten.binary_cross_entropy_backward if is_backward else aten.binary_cross_entropy
    op, has_gradient = some_overload(draw, packet, with_out="grad_input" if is_backward else "out")

    def function(x, target):
        grad = [x.new_ones(x.shape if reduction == _NONE else ())] if is_backward else []
        return op(*grad, x, target, None, reduction)

    def past(x, target):
        result = function(x.masked_fill(is_bad(x), 0), target.masked_fill(is_bad(x), 0))
        # Stock does not always resize an empty `grad_input`, and then writes nothing.
        return result.masked_fill(is_bad(x), 0) if is_backward and result.numel() else result

    return DataCall("binary_cross_entropy", function, [x, target], found, {}, past, has_gradient and not is_backward)


def multi_margin_loss(draw):
    draw.restrict(WIDE_FLOATS)
    samples, classes = sizes(draw, 2)
    target = draw.indices([samples], classes, LONG)
    is_backward, reduction, power, margin = draw.chance(0.4), draw.randrange(3), draw.choice([1, 2]), draw.random() * 3
    packet = aten.multi_margin_loss_backward if is_backward else aten.multi_margin_loss
    op, has_gradient = some_overload(draw, packet, with_out="grad_input" if is_backward else "out")
    is_good = constant(~is_outside(target, classes))

    def function(x, target, reduction=reduction):
        grad = [x.new_ones(target.shape if reduction == _NONE else ())] if is_backward else []
        return op(*grad, x, target, power, margin, None, reduction)

    def past(x, target):
        if is_backward:
            return function(x, target) * is_good(x)[:, None]
        each = function(x, target, _NONE) * is_good(x)
        return {_NONE: each, _MEAN: each.mean(), _SUM: each.sum()}[reduction]

    found, safe = index_fault("target", target.array, range(classes), 1), {1: target.array.clip(0, classes - 1)}
    arguments = [draw.reals([samples, classes]), target]
    return DataCall("multi_margin_loss", function, arguments, found, safe, past, has_gradient and not is_backward)


def multilabel_margin_loss(draw):
    draw.restrict(WIDE_FLOATS)
    shape = sizes(draw, 2)
    target = draw.indices(shape, shape[1], LONG)
    distinct = draw.numpy.random(shape).argsort()  # stock's compiler counts a repeated label once
    target = given(draw.plant(np.where(is_outside(target, shape[1]), target.array, distinct), [-1]))
    labels = np.where(is_outside(target, shape[1]), -1, target.array)
    listed = np.where(np.minimum.accumulate(labels, -1) < 0, -1, labels)
    is_target = constant((listed[..., None] == np.arange(shape[1])).any(1))
    is_backward, reduction = draw.chance(0.4), draw.randrange(3)
    packet = aten.multilabel_margin_loss_backward if is_backward else aten.multilabel_margin_loss_forward
    op, has_gradient = some_overload(draw, packet, with_out="grad_input" if is_backward else "output")
    # Stock's compiler is wrong for a list that ends early. With `out` and no guard, it leaves the op to eager code.
    op = packet.default if draw.is_compiled else op

    def function(x, target):
        if not is_backward:
            return op(x, target, reduction)
        return op(x.new_ones(shape[:1] if reduction == _NONE else ()), x, target, reduction, is_target(x).to(x.dtype))

    found = index_fault("target", target.array, range(-1, shape[1]), None)
    arguments, has_gradient = [draw.reals(shape), target], has_gradient and not is_backward
    return DataCall("multilabel_margin_loss", function, arguments, found, {1: labels}, None, has_gradient)


def ctc_loss(draw):
    draw.restrict(WIDE_FLOATS)
    (samples, longest, classes), is_joined = sizes(draw, 3, 4), draw.chance(0.4)
    lengths, steps, blank = [draw.randint(0, longest) for _ in range(samples)], 2 * longest + 1, draw.randrange(classes)
    targets = draw.indices([sum(lengths)] if is_joined else [samples, longest], classes)
    is_read = True if is_joined else np.arange(longest) < np.array(lengths)[:, None]
    found = index_fault("targets", targets.array * is_read, range(classes), 2)
    safe = np.where(is_outside(targets, classes), blank, targets.array)
    kind, takes_tensors = draw.choice(["public", "public", "forward", "backward", "cudnn"]), draw.chance(0.5)
    overload = "Tensor" if takes_tensors else "default"

    def function(x, targets, safe_targets):
        if is_joined:  # or stock reads the gaps
            targets, safe_targets = targets.contiguous(), safe_targets.contiguous()
        counts = [torch.tensor(each) if takes_tensors else each for each in ([steps] * samples, lengths)]
        if kind == "public":
            return F.ctc_loss(x, targets, *counts, blank, "none")
        if kind == "cudnn":  # only a fault can come of it on the CPU
            return getattr(aten._cudnn_ctc_loss, overload)(x, targets, *counts, blank, True, False)[0]
        loss, alphas = getattr(aten._ctc_loss, overload)(
            x, targets if kind == "forward" else safe_targets, *counts, blank
        )
        if kind == "forward":
            return loss
        return getattr(aten._ctc_loss_backward, overload)(
            torch.ones_like(loss), x, targets, *counts, loss, alphas, blank
        )

    arguments = [draw.reals([steps, samples, classes], -3, 0), targets, given(safe, targets.dtype)]
    return DataCall("ctc_loss", function, arguments, found, {1: safe}, has_gradient=kind in ("public", "forward"))


OWN_CALLS = {f"{op}_options": partial(class_loss, op) for op in ("nll_loss", "cross_entropy")}
CALLS = {
    **OWN_CALLS,
    "inner_nll_loss": inner_nll_loss,
    "binary_cross_entropy": binary_cross_entropy,
    "multi_margin_loss": multi_margin_loss,
    "multilabel_margin_loss": multilabel_margin_loss,
    "ctc_loss": ctc_loss,
}
