"""`safeops show`: a saved fault's report, the values around its offender, and a picture of where the offenders lie."""

from __future__ import annotations

import importlib.util
import math
import sys
from pathlib import Path

import torch
from torch import Tensor

from safeops._faults import evidence
from safeops._faults.errors import NonFiniteError
from safeops._faults.fault import subscript
from safeops._saved.loading import Saved, read

_REACH = (2, 4)  # rows and columns on each side of the offender
_MOST_PIXELS = 1024


def main(path: str, plot: str | None) -> None:
    """`plot` is the picture's path, or "" to put it beside the file."""
    if plot is not None and importlib.util.find_spec("matplotlib") is None:
        sys.exit("safeops show: --plot needs matplotlib")
    try:
        saved = read(path)
        print(_report(saved))
        if plot is not None:
            target = Path(plot).expanduser() if plot else Path(path).expanduser().with_suffix(".png")
            _draw(saved, target)
            print(f"\ndrawn in {target}")
    except (OSError, ValueError) as error:
        sys.exit(f"safeops show: {error}")


def _report(saved: Saved) -> str:
    fault = saved.fault
    parts = [f"{type(fault).__name__}: {fault}"]
    if (found := _offending(saved)) is not None:
        parts.append(_surroundings(saved, *found))
    listed = [f"  {name}: {tuple(each.shape)}, {each.dtype}" for name, each in {**fault.tensors, **fault.batch}.items()]
    parts += ["\n".join(["tensors in the file:", *listed])] if listed else ["the file holds no tensors"]
    if fault.shapes:
        parts.append("\n".join(["shapes alone:", *(f"  {name}: {shape}" for name, shape in fault.shapes.items())]))
    return "\n\n".join(parts)


def _offending(saved: Saved) -> tuple[Tensor, tuple[int, ...]] | None:
    """The saved part of the argument, and the offender's position in that."""
    fault = saved.fault
    tensor, start = fault.tensors.get(str(fault.argument)), fault.tensors_start
    if tensor is None or start is None or fault.position is None:
        return None
    position = tuple(at - first for at, first in zip(fault.position, start, strict=True))
    if not all(0 <= at < size for at, size in zip(position, tensor.shape, strict=True)):
        raise ValueError(f"{fault.saved_to} was damaged: its position is outside its tensor")
    return tensor, position


def _offenders(saved: Saved, tensor: Tensor) -> Tensor:
    fault, values = saved.fault, evidence.readable(tensor)
    if isinstance(fault, NonFiniteError):
        return ~values.isfinite()
    return evidence.offenders_in(values, fault.valid, saved.ignore_index, fault.value or 0)


def _marked(saved: Saved) -> str:
    fault = saved.fault
    return "offender" if fault.valid is not None or isinstance(fault, NonFiniteError) else str(fault.value)


def _surroundings(saved: Saved, tensor: Tensor, position: tuple[int, ...]) -> str:
    """Along the last two dimensions that have more than one element."""
    start = saved.fault.tensors_start or ()
    dims = [dim for dim, size in enumerate(tensor.shape) if size > 1][-2:]
    spans = {
        dim: range(max(position[dim] - reach, 0), min(position[dim] + reach + 1, tensor.shape[dim]))
        for dim, reach in zip(reversed(dims), reversed(_REACH), strict=False)
    }
    where = [slice(spans[dim].start, spans[dim].stop) if dim in spans else at for dim, at in enumerate(position)]
    part = torch.atleast_2d(tensor[tuple(where)])
    cells = [
        [f"{value:.5g}" if isinstance(value, (float, complex)) else str(value) for value in row]
        for row in evidence.readable(part).tolist()
    ]
    width = max(len(cell) for row in cells for cell in row)
    lines = [
        "".join(f"  {cell:>{width}}{'*' if is_bad else ' '}" for cell, is_bad in zip(*row, strict=True)).rstrip()
        for row in zip(cells, _offenders(saved, part).tolist(), strict=True)
    ]
    axes = [
        f"{each.start + first}:{each.stop + first}" if isinstance(each, slice) else each + first
        for each, first in zip(where, start, strict=True)
    ]
    return "\n".join([f"{subscript(str(saved.fault.argument), axes)}, with * on each {_marked(saved)}:", *lines])


def _draw(saved: Saved, target: Path) -> None:
    from matplotlib.figure import Figure

    if (found := _offending(saved)) is None:
        raise ValueError("the file does not hold the offending argument, so there is nothing to draw")
    tensor = evidence.unexpanded(found[0])
    dims = [dim for dim, size in enumerate(tensor.shape) if size > 1][-2:]
    where = tuple(slice(None) if dim in dims else min(at, tensor.shape[dim] - 1) for dim, at in enumerate(found[1]))
    plane = torch.atleast_2d(tensor[where])
    is_bad, values = _offenders(saved, plane), evidence.readable(plane).real.double()
    steps = [math.ceil(size / _MOST_PIXELS) for size in plane.shape]
    is_bad = torch.max_pool2d(is_bad[None].float(), steps, ceil_mode=True)[0].bool()  # so that a lone one still shows
    values = values[:: steps[0], :: steps[1]].masked_fill(is_bad, math.nan)

    start = saved.fault.tensors_start or ()
    top, left = [0, 0, *(start[dim] for dim in dims)][-2:]
    extent = (left - 0.5, left + plane.shape[1] - 0.5, top + plane.shape[0] - 0.5, top - 0.5)
    figure = Figure(figsize=(8, 6), dpi=200, layout="constrained")
    axes = figure.add_subplot()
    is_image = max(plane.shape) <= 8 * min(plane.shape)
    image = axes.imshow(values, "Greys", extent=extent, aspect="equal" if is_image else "auto", interpolation="nearest")
    axes.set_facecolor("red")  # which shows through each NaN
    figure.colorbar(image)
    shown = [":" if isinstance(each, slice) else each + first for each, first in zip(where, start, strict=True)]
    axes.set_title(
        f"{subscript(str(saved.fault.argument), shown)}, with each {_marked(saved)} in red", parse_math=False
    )
    figure.savefig(target)
