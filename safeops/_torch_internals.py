"""Every private torch API that safeops uses. The suite reaches each on every torch that it supports."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_F = TypeVar("_F", bound=Callable[..., Any])

MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
# What torch.compile and torch.export call the module that they wrap.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_export_root")

below_autograd = torch._C._AutoDispatchBelowAutograd
shares_storage: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
_transforms_are_active = torch._C._are_functorch_transforms_active
_is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def are_plain(*tensors: torch.Tensor) -> bool:
    """Whether these have real memory, and no tracer, transform or dispatch mode has to see the call."""
    if is_compiling() or _transforms_are_active() or _dispatch_modes() or _is_jit_tracing():
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return False
    first = tensors[0]  # in backward, the gradient: `is_grads_batched` makes one that only looks plain
    return forward_ad._current_level < 0 and not first.is_meta and not _is_legacy_batched(first)


def direct_caller(op: Any) -> Callable[..., int]:
    """Calls through the dispatcher without `__torch_function__` handling, which costs a microsecond."""
    return functools.partial(torch._C._dispatch_call_boxed, op.default._handle)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def reshape_temporary(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A view that autograd does not treat as one, as stock ops make of their own results."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)  # type: ignore[no-any-return]


def parameter_shapes(module: torch.nn.Module) -> list[torch.Size]:
    return [parameter.shape for parameter in module._parameters.values() if type(parameter) is torch.nn.Parameter]


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_generated(frame: FrameType) -> bool:
    """Whether Inductor wrote the frame's code."""
    return str(frame.f_globals.get("__name__")).startswith("torch._inductor.")


def children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., torch.Tensor]:
    """`function.apply` without its Python prelude, which serves only transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def constant_when_traced(function: _F) -> _F:
    """torch.compiler.assume_constant_result, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class TracedFrame(NamedTuple):
    filename: str
    lineno: int
    function: str
    module: torch.nn.Module | None  # the frame's `self`, if it is one


def traced_frames() -> list[TracedFrame]:
    """The calls that Dynamo is in the middle of tracing, innermost first. Empty if it is not tracing."""
    if torch._guards.CompileContext.try_get() is None:
        return []
    from torch._dynamo.symbolic_convert import tls

    root = getattr(tls, "current_tx", None)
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


def restart_scaler_step(scaler: Any) -> None:
    """Makes a GradScaler forget what it has unscaled. Both `update()` and a new step may follow."""
    if scaler._scale is None:
        return
    for state in scaler._per_optimizer_states.values():
        state["stage"] = torch.amp.grad_scaler.OptState.READY
    # update() wants at least one verdict on overflow; a step that never ran has none.
    verdict = {scaler._scale.device: torch.zeros_like(scaler._scale)}
    scaler._per_optimizer_states[None]["found_inf_per_device"] = verdict
