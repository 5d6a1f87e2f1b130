"""The fields that a fault must have, worked out in NumPy. Each function gives None if there is no fault."""

import numpy as np

import safeops


def rejected(values, finite):
    if finite == "off":
        return np.zeros(values.shape, bool)
    return np.isnan(values) if finite == "nan" else ~np.isfinite(values)


def fault(kind, name, values, is_bad, locate=None, **more):
    """`locate` turns a position in `values` into one in the argument."""
    if not is_bad.any():
        return None
    first = tuple(map(int, np.unravel_index(is_bad.argmax(), is_bad.shape)))
    found = {"__class__": kind, "argument": name, "position": locate(first) if locate else first}
    found |= {"value": values[first].item(), "count": int(is_bad.sum()), "total": is_bad.size}
    return {"valid": None, "dim": None, "lowest": None, "highest": None, **found, **more}


def index_fault(name, index, valid, dim, ignored=None):
    is_bad = (index < valid.start) | (index >= valid.stop)
    is_bad = is_bad if ignored is None else is_bad & (index != ignored)
    if not is_bad.any():
        return None
    extremes = {"lowest": int(index[is_bad].min()), "highest": int(index[is_bad].max())}
    return fault(safeops.OutOfBoundsError, name, index, is_bad, valid=valid, dim=dim, **extremes)


def value_fault(name, values, is_read, finite, locate=None):
    return fault(safeops.NonFiniteError, name, values, rejected(values, finite) & is_read, locate)


def overflow(before, after, finite):
    found = value_fault("output", after, ~rejected(before, finite), finite)
    if found and np.iscomplexobj(after):
        del found["value"]  # the other part is as it was at that moment
    return found
