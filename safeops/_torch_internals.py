"""Every private torch API that safeops uses, by topic. test_torch_internals.py pins what each does."""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch._utils
import torch.nn._reduction

_F = TypeVar("_F", bound=Callable[..., Any])
_KEY = torch._C.DispatchKey


# Modes, tracers and transforms

no_torch_function = torch._C.DisableTorchFunction
dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
in_transform = torch._C._are_functorch_transforms_active
is_batched = torch._C._functorch.is_batchedtensor
_is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())


def is_traced() -> bool:
    return bool(dispatch_modes()) and any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)


def hidden_from_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Selective checkpointing, for one, needs both of its runs to make the same calls."""
    return torch._C._DisableTorchDispatch() if dispatch_modes() else contextlib.nullcontext()


def without_transforms(tensor: torch.Tensor) -> torch.Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def outside_transforms() -> Any:
    """A context manager."""
    included = torch._C._dispatch_tls_local_include_set()
    for key in (_KEY.FuncTorchDynamicLayerFrontMode, _KEY.FuncTorchDynamicLayerBackMode, _KEY.FuncTorchVmapMode):
        included = included.remove(key)
    return torch._C._ForceDispatchKeyGuard(included, torch._C._dispatch_tls_local_exclude_set())


# Tensors, and the memory behind them

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
shares_storage: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
_UNREAL_KEYS = (_KEY.FuncTorchDynamicLayerBackMode, _KEY.Functionalize, _KEY.ZeroTensor)
_UNREAL_BITS = functools.reduce(int.__or__, (torch._C.DispatchKeySet(key).raw_repr() for key in _UNREAL_KEYS))


def are_real(keys: Any, tensors: Iterable[torch.Tensor]) -> bool:
    """Whether a kernel that was called with these dispatch keys holds dense tensors whose memory is their own."""
    return not (keys.raw_repr() & _UNREAL_BITS or is_traced()) and all(map(is_real, tensors))


def is_real(tensor: torch.Tensor) -> bool:
    if type(tensor) not in PLAIN_TYPES and torch._C._dispatch_keys(tensor).has(_KEY.Python):
        return False
    is_dense = tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested
    return is_dense and (tensor.is_cpu or tensor.is_cuda) and not torch._is_functional_tensor(tensor)


def stored_values(tensor: torch.Tensor) -> tuple[torch.Tensor, str] | None:
    """The dense memory behind a tensor, and the expression that gives it. None if it has none to read."""
    if in_transform() or _is_legacy_batched(tensor):
        return None
    suffix = ""
    if tensor.layout is not torch.strided or type(tensor) not in PLAIN_TYPES or tensor.is_nested:
        if is_dtensor(tensor):
            tensor, suffix = local_part(tensor), ".to_local()"
        elif tensor.is_sparse:
            tensor, suffix = tensor.detach()._values(), "._values()"
        elif tensor.is_mkldnn:
            return None
        elif tensor.is_nested or tensor.layout is not torch.strided:
            tensor, suffix = tensor.detach().values(), ".values()"
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        tensor = tensor.detach().as_subclass(torch.Tensor)
    # FSDP frees a parameter's storage between uses.
    if not (tensor.is_cpu or tensor.is_cuda) or tensor._is_zerotensor() or not tensor.untyped_storage().nbytes():
        return None
    return tensor, suffix


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def version(tensor: torch.Tensor) -> int | None:
    """Grows with each in-place change. None for an inference tensor, which keeps no count."""
    return None if tensor.is_inference() else tensor._version


# DTensor


def is_dtensor(value: object) -> bool:
    # Without importing it, which takes a second: nobody holds one until it is imported.
    return type(value) not in PLAIN_TYPES and isinstance(
        value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    )


def is_sharded(tensor: Any, dim: int) -> bool:
    return is_dtensor(tensor) and any(placement.is_shard(dim % tensor.dim()) for placement in tensor.placements)


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


# Autograd


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_node() -> Any:
    """The autograd node whose backward this thread is in, or None."""
    return torch._C._current_autograd_node()


def node_of_base(view: torch.Tensor) -> Any:
    return None if view._base is None else view._base.grad_fn


def saved_tensors_are_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


# The dispatcher

VMAP_KEY = "FuncTorchBatched"


def parameters_of(op: Any) -> list[tuple[str, str, bool]]:
    """Each one's name, its type with a SymInt as "int", and whether it also takes None."""
    described = []
    for argument in op._schema.arguments:
        is_optional = isinstance(argument.type, torch.OptionalType)
        described.append(
            (argument.name, str(argument.type.getElementType() if is_optional else argument.type), is_optional)
        )
    return described


def kernel_of(op: Any, key: str) -> Callable[..., Any]:
    """What serves `key` now. It takes the dispatch keys first, and outlives an override."""
    return torch.library.get_kernel(op, key).call_boxed


def aten_overloads(name: str) -> list[Any]:
    """Those that take a dimension by number. The rest call them."""
    packet = getattr(torch.ops.aten, name)
    ops = [getattr(packet, overload) for overload in packet.overloads()]
    return [op for op in ops if torch._C._dispatch_has_kernel(op.name()) and "dimname" not in op.name()]


def kernels_of(op: Any, keys: Sequence[str]) -> list[tuple[str, Callable[..., Any]]]:
    """Those of `keys` that it has a kernel for, each with that kernel; or else its one composite kernel."""
    composite = "CompositeImplicitAutograd"
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite):
        return [(composite, kernel_of(op, "CPU"))]
    present = [key for key in keys if torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key)]
    return [(key, kernel_of(op, key)) for key in present]


def is_above_autograd(keys: Any) -> bool:
    return bool(keys.has(_KEY.AutogradCPU) or keys.has(_KEY.AutogradCUDA))


def forget_traced_dispatch(op: Any) -> None:
    """Tracing remembers which kernel each key led to, and would go on past one that is registered later."""
    op._dispatch_cache.clear()


def permanent_library(namespace: str) -> torch.library.Library:
    """One that is not taken down at exit either, when a daemon thread may be inside its kernels."""
    library = torch.library.Library(namespace, "IMPL")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library.m))
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if (held := finalizer.peek()) and held[0] is library:
            finalizer.detach()
    return library


# Dynamo and Inductor, which take seconds to import and so are only looked up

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
    root = _dynamo_translator() if torch._guards.CompileContext.try_get() else None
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
    return "inductor" in (getattr(backend, "_compiler_name", None), getattr(backend, "compiler_name", None))


def has_inductor_compiled() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return "torch._inductor.compile_fx" in sys.modules and bool(counters.get("inductor"))


def is_plumbing(frame: FrameType) -> bool:
    """Whether Inductor wrote the frame's code, or it is a mode or a subclass that passes a call on."""
    is_handler = frame.f_code.co_name in ("__torch_dispatch__", "__torch_function__")
    return is_handler or str(frame.f_globals.get("__name__")).startswith("torch._inductor.")


# Modules and their replicas

MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
# What torch.compile and torch.export call the module that they wrap.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_export_root")
_Uninitialized = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]


def children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def parameter_shapes(module: torch.nn.Module) -> list[torch.Size]:
    return [parameter.shape for parameter in module._parameters.values() if type(parameter) is torch.nn.Parameter]


def own_parameters(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Also those of a replica, which hides them from `parameters()`."""
    return _with_values(module.__dict__.get("_former_parameters") or module._parameters)


def own_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return _with_values(module._buffers)


def _with_values(tensors: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    """A lazy module that has never run has none."""
    if not tensors:
        return []
    return [pair for pair in tensors.items() if pair[1] is not None and not isinstance(pair[1], _Uninitialized)]


def is_replica(module: torch.nn.Module) -> bool:
    return "_former_parameters" in module.__dict__


def replicate_in_place(network: torch.nn.Module, shares_buffers: bool) -> torch.nn.Module:
    """One replica as `torch.nn.parallel.replicate` makes them, but on the network's own device."""
    copies = {module: module._replicate_for_data_parallel() for module in network.modules()}
    tensors: dict[torch.Tensor | None, torch.Tensor] = {
        tensor: tensor.view_as(tensor) for tensor in network.parameters()
    }
    tensors.update({tensor: tensor if shares_buffers else tensor.clone() for tensor in network.buffers()})
    for module, copy in copies.items():
        copy._modules = {name: copies.get(child) for name, child in children(module).items()}
        copy._buffers = {name: tensors.get(tensor) for name, tensor in module._buffers.items()}
        copy._parameters = {name: None for name, tensor in module._parameters.items() if tensor is None}
        copy._former_parameters = {name: tensors[tensor] for name, tensor in own_parameters(module)}
        for name, tensor in copy._former_parameters.items():
            setattr(copy, name, tensor)
    return copies[network]  # type: ignore[no-any-return]


# Training loops

ExceptionWrapper: Any = torch._utils.ExceptionWrapper
legacy_reduction = torch.nn._reduction.legacy_get_string
# The one that runs the hooks around each `step`. functools.wraps leaves its code alone.
_STEP_WRAPPER: CodeType = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def running_steps(frame: FrameType | None) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The arguments of each optimizer step on this stack, as its hooks left them."""
    while frame is not None:
        if frame.f_code is _STEP_WRAPPER:
            yield frame.f_locals["args"], frame.f_locals["kwargs"]
        frame = frame.f_back


def is_being_spawned(process: object) -> bool:
    """Whether multiprocessing is still importing the main module, or unpickling its arguments."""
    return getattr(process, "_inheriting", False)


def restart_scaler_step(scaler: Any) -> None:
    """Makes a GradScaler forget what it has unscaled. Both `update()` and a new step may follow."""
    if scaler._scale is None:
        return
    for state in scaler._per_optimizer_states.values():
        state["stage"] = torch.amp.grad_scaler.OptState.READY
    # update() wants at least one verdict on overflow; a step that never ran has none.
    verdict = {scaler._scale.device: torch.zeros_like(scaler._scale)}
    scaler._per_optimizer_states[None]["found_inf_per_device"] = verdict
