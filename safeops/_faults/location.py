"""Names the line and the module that called an op. A Place holds strings, and keeps nothing alive."""

from __future__ import annotations

import enum
import functools
import json
import os
import sys
import sysconfig
import threading
import weakref
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.fx
from torch.nn import Module

from safeops import _torch_internals
from safeops._native import library

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_LONGEST_DESCRIPTION = 80
CALL_SITE_MARK = "safeops_call_site"  # in the meta of a node that Dynamo traced under the guard


class SourceLine(NamedTuple):
    filename: str
    lineno: int
    function: str


class ModuleName(NamedTuple):
    path: str | None  # None if the outermost module does not hold this one
    description: str
    root: str  # the outermost module's class


class Location(NamedTuple):
    line: SourceLine | None  # the nearest outside torch and safeops
    user_line: SourceLine | None  # the nearest outside any library, if `line` is inside one
    module: ModuleName | None
    is_traced: bool = False  # then `module` is relative to the compiled region

    @classmethod
    def from_json(cls, fields: list[Any]) -> Location:
        line, user_line, module, is_traced = fields
        return cls(
            line and SourceLine(*line), user_line and SourceLine(*user_line), module and ModuleName(*module), is_traced
        )


class _Origin(enum.Enum):
    INTERNAL = enum.auto()
    LIBRARY = enum.auto()
    USER = enum.auto()


@functools.lru_cache(maxsize=4096)
def _origin(filename: str) -> _Origin:
    if filename == _PACKAGE + "_demo.py":
        return _Origin.USER
    if filename.startswith((_PACKAGE, _TORCH, _torch_internals.FX_FILENAME)):
        return _Origin.INTERNAL
    is_installed = f"{os.sep}site-packages{os.sep}" in filename or f"{os.sep}dist-packages{os.sep}" in filename
    return _Origin.LIBRARY if is_installed or filename.startswith((_STANDARD_LIBRARY, "<frozen ")) else _Origin.USER


class _Replica(threading.local):
    """Set on the thread that runs a replica, whose stack lacks the DataParallel and its callers."""

    number: int | None = None
    origin: Location | None = None  # its `module` is the one that was replicated


replica = _Replica()


def current_location() -> Location:
    line, user_line, calls = _walk_stack()
    module = _name(calls[0].f_locals["self"], calls[-1].f_locals["self"]) if calls else None
    return _from_origin(Location(line, user_line, module))


def nearest_line(skipped: int = 0) -> SourceLine | None:
    """The current location's `line`, without the cost of the rest. The last `skipped` calls must be internal."""
    frame: FrameType | None = sys._getframe(1 + skipped)
    while frame is not None and _origin(frame.f_code.co_filename) is _Origin.INTERNAL:
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename == threading.__file__:
        return replica.origin and replica.origin.line
    return SourceLine(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def module_attributes() -> list[str] | None:
    """Those that lead from the outermost running module to the innermost, once `current_location` has named it."""
    calls = _walk_stack()[2]
    if not calls:
        return None
    module, outermost = calls[0].f_locals["self"], calls[-1].f_locals["self"]
    known = _known_names.get(id(module))
    return known.attributes if known and _follow(outermost, known.attributes) is module else None


def times_running(module: Module) -> int:
    """On this thread."""
    return sum(call.f_locals["self"] is module for call in _walk_stack()[2])


def error_leaving(module: Module) -> BaseException | None:
    """In an `always_call` hook, what the module raised. Not an exception that its caller is handling."""
    _, error, traceback = sys.exc_info()
    frame = traceback.tb_frame if traceback else None
    return (
        error if frame and frame.f_code is _torch_internals.MODULE_CALL and frame.f_locals["self"] is module else None
    )


def is_in_one_module() -> bool:
    """Whether no other module has called the one that is running on this thread."""
    frame: FrameType | None = sys._getframe(1)
    calls = 0
    while frame is not None and calls < 2:
        calls += frame.f_code is _torch_internals.MODULE_CALL
        frame = frame.f_back
    return calls == 1


def is_internal(frame: FrameType) -> bool:
    return _origin(frame.f_code.co_filename) is _Origin.INTERNAL


def is_users(line: SourceLine) -> bool:
    return _origin(line.filename) is _Origin.USER


def _from_origin(location: Location) -> Location:
    origin = replica.origin
    if origin is None:
        return location
    line, user_line, module, _ = location
    if line is None or line.filename == threading.__file__:
        line, user_line = origin.line, origin.user_line
    elif user_line is None and not is_users(line):
        user_line = origin.user_line or origin.line
    if module and module.path is not None and origin.module:
        path = ".".join(filter(None, (origin.module.path, module.path)))
        module = ModuleName(path, module.description, origin.module.root)
    return Location(line, user_line, module)


def _walk_stack() -> tuple[SourceLine | None, SourceLine | None, list[FrameType]]:
    """A Place's two lines, and the frames of the running modules, innermost first."""
    line = user_line = None
    calls = []
    is_located = False
    module_call, is_plumbing = _torch_internals.MODULE_CALL, _torch_internals.is_plumbing
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        code = frame.f_code
        if code is module_call:
            calls.append(frame)
        elif (
            not is_located and (origin := _origin(code.co_filename)) is not _Origin.INTERNAL and not is_plumbing(frame)
        ):
            is_located = origin is _Origin.USER
            if line is None:
                line = SourceLine(code.co_filename, frame.f_lineno, code.co_name)
            elif is_located:
                user_line = SourceLine(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    return line, user_line, calls


def traced_location_as_json() -> str:
    return json.dumps(_traced_location(), separators=(",", ":"))


def _traced_location() -> Location:
    """The place of the call that torch.compile or torch.export is tracing."""
    frames = _torch_internals.traced_frames()
    if not frames:
        return current_location()._replace(is_traced=True)
    lines = [SourceLine(*frame[:3]) for frame in frames if _origin(frame.filename) is not _Origin.INTERNAL]
    own_lines = [line for line in lines if _origin(line.filename) is _Origin.USER]
    modules = [frame.module for frame in frames if frame.module is not None]
    name = _name(modules[0], modules[-1]) if modules else None
    if name and "invoke_subgraph" in _torch_internals.enclosing_operators():  # one trace serves every instance
        name = name._replace(path=None)
    return Location(
        lines[0] if lines else None,
        own_lines[0] if own_lines and own_lines[0] != lines[0] else None,
        name,
        is_traced=True,
    )


def resolve(noted: Location | None) -> Location:
    """Where a call is now, given what was noted earlier about it.

    One compiled graph can serve many instances of a layer, so only the running stack knows which.
    """
    if (noted := noted or _noted_on_running_node()) is None:
        return current_location()
    if not noted.is_traced:
        return noted
    line, user_line, calls = _walk_stack()
    running = [module for call in calls if not isinstance(module := call.f_locals["self"], torch.fx.GraphModule)]
    outer = _name(running[0], running[-1]) if running else None
    name = noted.module or outer
    if noted.module and outer and (roots := _paths_to_root(noted.module, running[0])):
        parts = (outer.path, roots[0] if len(roots) == 1 else None, noted.module.path)
        path = None if None in parts else ".".join(filter(None, parts))
        name = ModuleName(path, noted.module.description, outer.root)
    if noted.line:
        outside = user_line or (line if line and is_users(line) else None)  # a region may be all a library's code
        line, user_line = noted.line, None if is_users(noted.line) else noted.user_line or outside
    return _from_origin(Location(line, user_line, name))


def _paths_to_root(traced: ModuleName, running: Module) -> list[str]:
    """Of the modules in `running` that may have been the outermost in the trace of a compiled function."""
    if type(running).__name__ == traced.root:
        return [""]
    attributes = traced.path.split(".") if traced.path else []
    return [
        shown_path(path)
        for path, root in running.named_modules()
        if type(root).__name__ == traced.root
        and (found := _follow(root, attributes)) is not None
        and (traced.path is None or describe(found) == traced.description)
    ]


def shown_path(path: str) -> str:
    return ".".join(name for name in path.split(".") if name not in _torch_internals.WRAPPER_ATTRIBUTES)


def _noted_on_running_node() -> Location | None:
    """The backend "eager" runs Dynamo's graph as it is, with no check op to carry the call site."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _origin(frame.f_code.co_filename) is _Origin.INTERNAL:
        if mark := _torch_internals.meta_of_running_node(frame).get(CALL_SITE_MARK):
            return Location.from_json(json.loads(mark[0]))
        frame = frame.f_back
    return None


class _KnownName(NamedTuple):
    module: weakref.ref[Module]  # its callback removes the entry
    attributes: list[str]
    shapes: list[torch.Size]  # a resized table needs a new description
    name: ModuleName


# Each new stack and each fault names its module, and a search of the model is slow.
_known_names: dict[int, _KnownName] = {}


def _name(module: Module, outermost: Module) -> ModuleName:
    key = id(module)
    known = _known_names.get(key)
    shapes = _torch_internals.parameter_shapes(module)
    if known and known.shapes == shapes:
        is_same = known.name.root == type(outermost).__name__ and _follow(outermost, known.attributes) is module
        # Checkpointing runs a part of the model again in backward, without the modules around it.
        if is_same or library.in_backward():
            return known.name
    path = next((path for path, candidate in outermost.named_modules() if candidate is module), None)
    if path is None:
        return ModuleName(None, describe(module), type(outermost).__name__)
    attributes = path.split(".") if path else []
    name = ModuleName(shown_path(path), describe(module), type(outermost).__name__)
    forget = _known_names.pop  # bound now: at shutdown the global may be gone
    _known_names[key] = _KnownName(weakref.ref(module, lambda _: forget(key, None)), attributes, shapes, name)
    return name


def named_modules() -> list[tuple[str, Module]]:
    """Those that some place has named, each with its path."""
    named = [(known.name.path or "", known.module()) for known in list(_known_names.values())]
    return [(path, module) for path, module in named if module is not None]


def _follow(module: Module | None, attributes: list[str]) -> Module | None:
    for attribute in attributes:
        if module is None:
            break
        module = _torch_internals.children(module).get(attribute)
    return module


def describe(module: Module) -> str:
    try:
        details = " ".join(module.extra_repr().split())
    except Exception:  # the user's code, which must not replace the fault with its own error
        details = ""
    return f"{type(module).__name__}({details if len(details) <= _LONGEST_DESCRIPTION else '...'})"
