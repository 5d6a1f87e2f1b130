"""Dynamo and Inductor, which take seconds to import and so are only looked up."""

import functools
import itertools
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch._subclasses.functional_tensor
import torch.fx.traceback

_F = TypeVar("_F", bound=Callable[..., Any])

FX_FILENAME = "<eval_with_key>"  # how the files of the code that FX generates begin


def constant_when_traced(function: _F) -> _F:
    """torch.compiler.assume_constant_result, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def hidden_from_dynamo(function: _F) -> _F:
    """Dynamo would otherwise try to compile a Python kernel that a compiled function's eager part reaches."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def passed_over_by_dynamo(function: _F) -> _F:
    """The same for this frame alone: what it calls is compiled as if it were not there."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def name_as_written(function: str) -> str:
    """Dynamo renames what follows a graph break."""
    return re.sub(r"^torch_dynamo_resume_in_(.+)_at_\d+$", r"\1", function)


class TracedFrame(NamedTuple):
    filename: str
    lineno: int
    function: str
    module: torch.nn.Module | None  # the frame's `self`, if it is one


def _dynamo_translator() -> Any:
    """That of the outermost frame that this thread is tracing, or None."""
    return getattr(getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None), "current_tx", None)


def traced_frames() -> list[TracedFrame]:
    """The calls that Dynamo is in the middle of tracing, innermost first. Empty if it is not tracing."""
    root = _dynamo_translator()
    frames = []
    translator = root and root.output.current_tx
    while translator is not None:
        code = translator.f_code
        variable = translator.symbolic_locals.get(
            code.co_varnames[0] if code.co_name == "forward" and code.co_argcount else "self"
        )
        owner = getattr(variable, "value", None)
        module = owner if isinstance(owner, torch.nn.Module) else None
        frames.append(TracedFrame(code.co_filename, translator.lineno, code.co_name, module))
        translator = translator.parent
    return frames


def is_tracing_for_inductor() -> bool:
    root = _dynamo_translator()
    backend = root and root.output.compiler_fn
    return getattr(backend, "__name__", None) == "inductor"


def is_dynamo_exporting() -> bool:
    return bool(_dynamo_translator().export) or torch.compiler.is_exporting()


def node_that_dynamo_runs() -> Any:
    """The node that it has just made, and now runs on fake tensors; or None."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities.get_current_node() if utilities and _dynamo_translator() else None


def on_traced_assert(notice: Callable[[Any], None]) -> None:
    """`notice` gets each node that Dynamo makes of an `assert` on a tensor, which it never runs on fake tensors."""
    create = torch.fx.proxy.TracerBase.create_node

    @functools.wraps(create)
    def create_and_notice(*args: Any, **kwargs: Any) -> Any:
        node = create(*args, **kwargs)
        if node.target is torch._assert_async and _dynamo_translator():
            notice(node)
        return node

    torch.fx.proxy.TracerBase.create_node = create_and_notice  # type: ignore[method-assign]


def enclosing_operators() -> list[str]:
    """The higher-order ops whose bodies Dynamo is tracing, innermost first."""
    names, tracer = [], _dynamo_translator().output.current_tracer
    while tracer.parent is not None:
        names.append(getattr(tracer.source_target, "__name__", str(tracer.source_target)))
        tracer = tracer.parent
    return names


def in_traced_backward() -> bool:
    """Whether Dynamo is tracing the backward of an autograd.Function, which it gives the forward's tracer as parent."""
    names = enclosing_operators()
    return ("autograd.Function", "autograd.Function") in itertools.pairwise(names)


def recompile_on_change(module: Any, attribute: str) -> None:
    """Ties the graph that Dynamo is tracing to the present value of a module's attribute."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    source = AttrSource(_dynamo_translator().import_source(module.__name__), attribute)
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def forget_compiled_code() -> None:
    if hasattr(dynamo := sys.modules.get("torch._dynamo"), "reset_code_caches"):
        dynamo.reset_code_caches()  # type: ignore[union-attr]


def add_to_autograd_cache_key(part: Callable[[list[Any]], object]) -> None:
    """`part` takes the nodes of a graph and its subgraphs. If it gives None, the key stays as it was."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails as Details

    initialize = Details.__init__

    @functools.wraps(initialize)
    def initialize_with_part(self: Any, module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> None:
        initialize(self, module, *args, **kwargs)
        graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
        if (value := part([node for graph in graphs for node in graph.nodes])) is not None:
            self.safeops = repr(value)

    Details.__init__ = initialize_with_part  # type: ignore[method-assign, assignment]


def meta_of_traced_node() -> dict[str, Any]:
    """That of the node of Dynamo's graph which AOTAutograd is recording. Empty on a pass that records nothing."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return torch.fx.traceback.get_current_meta() if get_proxy_mode() is not None else {}


def meta_of_running_node(frame: FrameType) -> dict[str, Any]:
    """Empty unless the frame is that of a graph's generated code."""
    module = frame.f_locals.get("self") if frame.f_code.co_filename.startswith(FX_FILENAME) else None
    if not isinstance(module, torch.fx.GraphModule):
        return {}
    at = (module._lineno_map or {}).get(frame.f_lineno - frame.f_code.co_firstlineno)
    nodes = list(module.graph.nodes)
    return nodes[at].meta if at is not None and at < len(nodes) else {}


def traced_node_of(tensor: Any) -> Any:
    """The node of the graph being recorded that made this tensor, or None."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    if isinstance(tensor, torch._subclasses.functional_tensor.FunctionalTensor):
        tensor = tensor.from_functional()  # which first applies any write through another view
    slot = get_proxy_slot(tensor, get_proxy_mode().tracer, None)  # type: ignore[union-attr]
    return slot and slot.proxy.node


def is_plumbing(frame: FrameType) -> bool:
    """Whether torch wrote the frame's code, as Inductor does, or it is a mode or a subclass that passes a call on."""
    is_handler = frame.f_code.co_name in ("__torch_dispatch__", "__torch_function__")
    return is_handler or str(frame.f_globals.get("__name__")).startswith("torch.")
