"""Every private torch API that safeops uses, by topic. test_torch_internals.py pins what each does."""

import contextlib
import functools
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sized
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch._subclasses.functional_tensor
import torch._utils
import torch.fx.traceback
from torch.nn.parameter import is_lazy

_F = TypeVar("_F", bound=Callable[..., Any])
_KEY = torch._C.DispatchKey


# Modes, tracers and transforms

no_torch_function = torch._C.DisableTorchFunction
is_jit_tracing = torch._C._is_tracing
in_transform = torch._C._are_functorch_transforms_active
_is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor


def without_transforms(tensor: torch.Tensor) -> torch.Tensor:
    return torch.func.debug_unwrap(tensor)


# Tensors, and the memory behind them

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def is_ordinary(value: object) -> bool:
    """A dense tensor that no transform wraps, and of no subclass but those that tracers stand in for it."""
    kinds = (*PLAIN_TYPES, torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor)
    if not isinstance(value, torch.Tensor) or type(value) not in kinds:
        return False
    return value.layout is torch.strided and not value.is_nested and without_transforms(value) is value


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


def bytes_of(tensor: torch.Tensor) -> tuple[int, int, int] | None:
    """The address of its storage's C++ object, and where there its elements begin and, if they are dense, end."""
    if not is_ordinary(tensor):
        return None
    begin = int(tensor.storage_offset()) * tensor.element_size()
    return tensor.untyped_storage()._cdata, begin, begin + tensor.nbytes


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


ENGINE_CALL: CodeType = torch.autograd.graph._engine_run_backward.__code__


_BackwardWrapper = Callable[[Callable[[], Any], Any], Any]


class _Engine:
    """One patch serves every wrapper, since threads add and remove theirs in any order."""

    def __init__(self) -> None:
        self.wrappers: dict[object, _BackwardWrapper] = {}
        self.lock = threading.RLock()
        self.stock: Any = None  # while it is patched

    def run(self, roots: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self.stock or torch.autograd.graph._engine_run_backward, roots, *args, **kwargs)
        for wrapper in dict.fromkeys(list(self.wrappers.values())):
            run = functools.partial(wrapper, run, roots)
        return run()

    def update_patch(self) -> None:
        autograd: Any = torch.autograd
        with self.lock:
            if self.wrappers and self.stock is None:
                self.stock, autograd._engine_run_backward = autograd._engine_run_backward, self.run
            elif not self.wrappers and autograd._engine_run_backward == self.run:
                autograd._engine_run_backward, self.stock = self.stock, None


_engine = _Engine()
if hasattr(os, "register_at_fork"):  # another thread may hold the lock
    os.register_at_fork(after_in_child=lambda: setattr(_engine, "lock", threading.RLock()))


@contextlib.contextmanager
def around_backward(wrapper: _BackwardWrapper) -> Iterator[None]:
    """`backward` and `grad` then call `wrapper` with what runs the engine, and with the tensors that it starts from.

    One that several blocks have given is called once.
    """
    block = object()
    try:
        _engine.wrappers[block] = wrapper
        _engine.update_patch()
        yield
    finally:
        _engine.wrappers.pop(block, None)
        _engine.update_patch()


def running_node() -> Any:
    """The autograd node whose backward this thread is in, or None."""
    return torch._C._current_autograd_node()


def node_of_base(view: torch.Tensor) -> Any:
    return None if view._base is None else view._base.grad_fn


# The dispatcher


def parameters_of(op: Any) -> list[tuple[str, str, bool]]:
    """Each one's name, its type with a SymInt as "int", and whether it also takes None."""
    described = []
    for argument in op._schema.arguments:
        is_optional = isinstance(argument.type, torch.OptionalType)
        described.append(
            (argument.name, str(argument.type.getElementType() if is_optional else argument.type), is_optional)
        )
    return described


def op_named(name: str) -> Any:
    """From a name such as "aten::scatter.src"."""
    namespace, op, overload, *_ = *re.split(r"::|\.", name), "default"
    return getattr(getattr(getattr(torch.ops, namespace), op), overload)


def signature_of(op: Any) -> tuple[str, str]:
    """The arguments and the results, as its schema has them."""
    arguments, _, results = str(op._schema).partition("(")[2].rpartition(") -> ")
    return arguments, results


def out_arguments(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def functional_form(op: Any) -> Any:
    """The overload that takes the same arguments, less `out`."""
    outs = out_arguments(op)
    wanted = [parameter for parameter in parameters_of(op) if parameter[0] not in outs]
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next(overload for overload in overloads if parameters_of(overload) == wanted)


def intercept_while_tracing(op: Any, handler: Callable[..., Any], above_vmap: bool = False) -> None:
    """Under a compiler's tracers, and above autograd, `handler` takes stock's kernel and then the arguments."""
    key = _KEY.FuncTorchVmapMode if above_vmap else _KEY.PythonTLSSnapshot
    if key not in op.py_kernels:
        op.py_impl(key)(functools.partial(handler, functools.partial(op._op_dk, key)))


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


def passed_over_by_dynamo(function: _F) -> _F:
    """The same for this frame alone: what it calls is compiled as if it were not there."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


passed_over_by_dynamo(_Engine.run)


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
        if node.target is torch._assert_async and torch._guards.CompileContext.try_get() and _dynamo_translator():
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
    """Whether Inductor wrote the frame's code, or it is a mode or a subclass that passes a call on."""
    is_handler = frame.f_code.co_name in ("__torch_dispatch__", "__torch_function__")
    return is_handler or str(frame.f_globals.get("__name__")).startswith("torch._inductor.")


# Modules and their replicas

MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
# What torch.compile and torch.export call the module that they wrap.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_export_root")


def children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def parameter_shapes(module: torch.nn.Module) -> list[torch.Size]:
    return [parameter.shape for parameter in module._parameters.values() if type(parameter) is torch.nn.Parameter]


def own_parameters(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Also those of a replica, which hides them from `parameters()`."""
    return _with_values(module.__dict__.get("_former_parameters") or module._parameters)


def own_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return _with_values(module._buffers)


def buffer_table(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's own, so a write to it runs no hook. A TorchScript module's has only `items` and subscripts."""
    return module._buffers


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def _with_values(tensors: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    """A lazy module that has never run has none."""
    if not tensors:
        return []
    return [pair for pair in tensors.items() if pair[1] is not None and not is_lazy(pair[1])]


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


def inherited_by_children(process: Any) -> dict[str, Any]:
    """Each Process object that it makes copies this, and pickles the copy for a child that is spawned."""
    config: dict[str, Any] = process._config
    return config


def restart_scaler_step(scaler: Any) -> None:
    """Makes a GradScaler forget what it has unscaled. Both `update()` and a new step may follow."""
    if scaler._scale is None:
        return
    for state in scaler._per_optimizer_states.values():
        state["stage"] = torch.amp.grad_scaler.OptState.READY
    # update() wants at least one verdict on overflow; a step that never ran has none.
    verdict = {scaler._scale.device: torch.zeros_like(scaler._scale)}
    scaler._per_optimizer_states[None]["found_inf_per_device"] = verdict


# Data loaders


class Fetch(NamedTuple):
    """How a DataLoader made one batch."""

    dataset: Any
    number: int  # from 0 in each epoch
    keys: Any  # what it asked the data set for, or None if that is iterable or it is not known
    is_collated: bool  # or else `keys` is a single key
    collate: Callable[[Any], Any]
    start_worker: Callable[[int], None] | None
    is_ahead: bool  # a trainer's wrapper fetched it, perhaps before the last one was used


_PREFETCHERS = ("accelerate.", "lightning.", "pytorch_lightning.")


class _LoaderThread(threading.local):
    is_unobserved = False


_loader_thread = _LoaderThread()


@contextlib.contextmanager
def loaders_unobserved() -> Iterator[None]:
    _loader_thread.is_unobserved = True
    try:
        yield
    finally:
        _loader_thread.is_unobserved = False


def observe_loaders(observers: Sized, notice: Callable[[Fetch, object], None]) -> None:
    """For as long as there are `observers`, `notice` gets each batch that any DataLoader gives out."""
    iterator: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    next_index, next_batch = iterator._next_index, iterator.__next__

    @functools.wraps(next_index)
    def next_index_noted(self: Any) -> Any:
        keys = next_index(self)
        # By the number of the task that a worker is about to be sent. A sampler may use its list again.
        asked, task = self.__dict__.setdefault("_safeops_keys", {}), self.__dict__.get("_send_idx", 0)
        if observers and self._dataset_kind == 0 and self.__dict__.get("_in_order", True):
            asked[task] = keys.copy() if isinstance(keys, list) else keys
        else:
            asked.pop(task, None)
        return keys

    @functools.wraps(next_batch)
    def next_batch_noted(self: Any) -> Any:
        data = next_batch(self)
        own = self.__dict__
        keys = own.get("_safeops_keys", {}).pop(own.get("_rcvd_idx", 1) - 1, None)
        if observers and not _loader_thread.is_unobserved:
            keys = keys if isinstance(keys, Sized) or not self._auto_collation else None
            how = (self._auto_collation, self._collate_fn, own.get("_worker_init_fn"))
            is_ahead = str(sys._getframe(1).f_globals.get("__name__")).startswith(_PREFETCHERS)
            notice(Fetch(self._dataset, self._num_yielded - 1, keys, *how, is_ahead), data)
        return data

    iterator._next_index, iterator.__next__ = next_index_noted, next_batch_noted
