"""Makes one definition of an op work in eager, autograd, tracing and transforms.

No one route does it all cheaply, so a call takes the first of these that fits:

1. Plain tensors and no gradient: the kernel alone.
2. Plain tensors: an autograd.Function of the old, cheap kind.
3. Anything else: a functional dispatcher op, which is what a traced graph holds. Its autograd and
   transform kernels share a Function with `jvp` and `vmap`, so an exported graph has those too.
   (`register_autograd` fails under `torch.func.grad`, and gives zero tangents.)
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.fx
from torch import Tensor
from torch.compiler import is_compiling

from safeops import _torch_internals
from safeops._faults import place
from safeops._faults.settings import Check
from safeops._ops.indexing import Indexing

_library = torch.library.Library("safeops", "FRAGMENT")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

Grads = tuple[Tensor | None, ...]
Remembered = tuple[tuple[Tensor, ...], tuple[Any, ...]]


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether these have real memory, and nothing needs to see the call."""
    if is_compiling() or _torch_internals.calls_are_intercepted():
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or _torch_internals.is_legacy_batched(tensor):
            return False
    return not tensors[0].is_meta


def need_grad(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


class Primitive:
    """A differentiable op, called as `primitive(*tensors, *extras, indexing, check)`.

    Every method below takes those same arguments. The first tensor is where the data is.
    """

    name: ClassVar[str]
    schema: ClassVar[str]  # of the tensors and extras

    def compute(self, *args: Any) -> Tensor:
        raise NotImplementedError

    def fake(self, *args: Any) -> Tensor:
        raise NotImplementedError

    def remember(self, output: Tensor, *args: Any) -> Remembered:
        """The tensors and other values that the derivatives need."""
        raise NotImplementedError

    def backward(self, needed: Sequence[bool], grad: Tensor, *args: Any) -> Grads:
        """One gradient for each tensor. `args` is what was remembered, then `indexing` and `check`."""
        raise NotImplementedError

    def jvp(self, tangents: Sequence[Tensor], *args: Any) -> Tensor:
        raise NotImplementedError

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        """The batched result and its batch dimension. By default every tensor gets one in front."""
        tensors = [batch_first(tensor, dim, size) for tensor, dim in zip(args, dims, strict=False)]
        *extras, indexing, check = args[self.tensor_count :]
        return self(*tensors, *extras, indexing.batched(), check), 0

    def __init__(self) -> None:
        self.tensor_count = self.schema.count("Tensor ")
        self._apply_plain = _torch_internals.fast_apply(plain_function(self, self.name))
        self.op = _register(self)

    def __call__(self, *args: Any) -> Tensor:
        tensors = args[: self.tensor_count]
        if not are_plain(tensors):
            return self.call_op(*args)
        if need_grad(tensors):
            return self._apply_plain(args[self.tensor_count :], *tensors)
        return self.compute(*args)

    def call_op(self, *args: Any) -> Tensor:
        *arguments, indexing, check = args
        # A graph runs without this stack, and backward always does.
        result: Tensor = self.op(*arguments, _encode(tuple(indexing), tuple(check), is_compiling()))
        return result


@_torch_internals.constant_when_traced
def _encode(indexing: tuple[Any, ...], check_fields: tuple[Any, ...], is_traced: bool) -> str:
    """Exported programs store this string: new fields need defaults, and old ones never change."""
    check = Check(*check_fields)
    if check.place is None and (is_traced or check.finite == "all"):
        check = check._replace(place=place.traced_place() if is_traced else place.current_place())
    return json.dumps([Indexing(*indexing)._asdict(), check._asdict()], separators=(",", ":"))


@functools.lru_cache(maxsize=4096)
def _parse(spec: str) -> tuple[Indexing, Check]:
    indexing, check = json.loads(spec)
    return Indexing(**indexing), Check.from_json(check)


def _decode(args: Sequence[Any]) -> tuple[Any, ...]:
    indexing, check = _parse(args[-1])
    return (*args[:-1], indexing, check.settled())


def _save(primitive: Primitive, ctx: Any, output: Tensor, args: tuple[Any, ...]) -> tuple[Tensor, ...]:
    tensors, values = primitive.remember(output, *args)
    ctx.save_for_backward(*tensors)
    check = args[-1]
    ctx.state = (values, args[-2], check.kept_for_backward() if check.finite == "all" else check)
    return tensors


def _backward(primitive: Primitive, ctx: Any, needed: Sequence[bool], grad: Tensor) -> Grads:
    values, indexing, check = ctx.state
    return primitive.backward(needed, grad, *ctx.saved_tensors, *values, indexing, check.backward())


def plain_function(primitive: Primitive, name: str, mutate: Any = None) -> type[torch.autograd.Function]:
    """Route 2. With `mutate` in place of `primitive.compute`, it changes its first tensor."""

    def forward(ctx: Any, static: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        args = tensors + static
        output: Tensor = (mutate or primitive.compute)(*args)
        if mutate:
            ctx.mark_dirty(output)
        _save(primitive, ctx, output, args)
        return output

    def backward(ctx: Any, grad: Tensor) -> Grads:
        return (None, *_backward(primitive, ctx, ctx.needs_input_grad[1:], grad))

    return _function(name, forward=forward, backward=backward)


def _function(name: str, **methods: Any) -> type[torch.autograd.Function]:
    members = {method: staticmethod(body) for method, body in methods.items()}
    return type("Safeops" + name.title().replace("_", ""), (torch.autograd.Function,), members)


def _register(primitive: Primitive) -> Any:
    """Route 3."""
    name, tensor_count = primitive.name, primitive.tensor_count
    _library.define(f"{name}({primitive.schema}, str spec) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.safeops, name).default

    def forward(*args: Any) -> Tensor:
        with _torch_internals.below_autograd():
            output: Tensor = op(*args)
        return output

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_forward(*_save(primitive, ctx, output, _decode(inputs)))

    def backward(ctx: Any, grad: Tensor) -> Grads:
        needed = ctx.needs_input_grad
        return (*_backward(primitive, ctx, needed, grad), *[None] * (len(needed) - tensor_count))

    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        values, indexing, check = ctx.state
        return primitive.jvp(tangents[:tensor_count], *ctx.saved_tensors, *values, indexing, check.silent())

    def vmap(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        return primitive.vmap(info.batch_size, dims[:tensor_count], *_decode(args))

    function = _function(name, forward=forward, setup_context=setup_context, backward=backward, jvp=jvp, vmap=vmap)

    def differentiate(*args: Any) -> Tensor:
        if need_grad(args[:tensor_count]) or _torch_internals.in_forward_mode():
            return function.apply(*args)  # type: ignore[no-any-return]
        return forward(*args)

    _library.impl(name, lambda *args: primitive.compute(*_decode(args)), "CompositeExplicitAutograd")
    _library.impl(name, differentiate, "Autograd")
    _library.impl(name, function.apply, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(op, lambda *args: primitive.fake(*_decode(args)), lib=_library)
    torch.fx.node.has_side_effect(op)  # a check counts even if its result goes unused
    return op


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """For vmap rules: the tensor with its batch dimension in front, expanded if it has none."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
