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
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.fx
from torch import Tensor
from torch.compiler import is_compiling

from safeops import _torch_internals
from safeops._faults import place
from safeops._faults.settings import Check
from safeops._ops.indexing import Indexing
from safeops._torch_internals import are_plain

_library = torch.library.Library("safeops", "FRAGMENT")

Grads = tuple[Tensor | None, ...]


def need_grad(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


class Primitive:
    """A differentiable op, called as `primitive(*tensors, *extras, indexing, check)`.

    `compute`, `fake` and `vmap` take those same arguments. The derivatives take `shape`, that of the
    first tensor, and then the same with only the `saved` tensors.
    """

    name: ClassVar[str]
    schema: ClassVar[str]  # of the tensors and extras

    def compute(self, *args: Any) -> Tensor:
        raise NotImplementedError

    def fake(self, *args: Any) -> Tensor:
        raise NotImplementedError

    def saved(self, tensors: Sequence[Tensor], output: Tensor) -> Sequence[Tensor]:
        """No more than stock saves: autograd refuses to go on if one of these is changed. By default, the index."""
        return tensors[1:2]

    def backward(self, needed: Sequence[bool], grad: Tensor, shape: torch.Size, *args: Any) -> Grads:
        """One gradient for each tensor."""
        raise NotImplementedError

    def jvp(self, tangents: Sequence[Tensor], shape: torch.Size, *args: Any) -> Tensor:
        raise NotImplementedError

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int | None]:
        """The batched result and its batch dimension. By default every tensor gets one in front."""
        tensors = [batch_first(tensor, dim, size) for tensor, dim in zip(args, dims, strict=False)]
        *extras, indexing, check = args[self.tensor_count :]
        return self(*tensors, *extras, indexing.batched(), check), 0

    def __init__(self) -> None:
        self.tensor_count = self.schema.count("Tensor ")
        self._apply_plain = plain_apply(self, self.name, plain_forward(self))
        self.op = _register(self)

    def __call__(self, *args: Any) -> Tensor:
        tensors = args[: self.tensor_count]
        if not are_plain(*tensors):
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
    if is_traced and check.place is None:
        check = check._replace(place=place.traced_place())
    elif check.finite == "all":
        check = check.placed()
    return json.dumps([Indexing(*indexing)._asdict(), check._asdict()], separators=(",", ":"))


@functools.lru_cache(maxsize=4096)
def _parse(spec: str) -> tuple[Indexing, Check]:
    indexing, check = json.loads(spec)
    return Indexing(**indexing), Check.from_json(check)


def _decode(args: Sequence[Any]) -> tuple[Any, ...]:
    indexing, check = _parse(args[-1])
    return (*args[:-1], indexing, check.settled())


def _backward(primitive: Primitive, ctx: Any, needed: Sequence[bool], grad: Tensor) -> Grads:
    shape, (*extras, check) = ctx.state
    return primitive.backward(needed, grad, shape, *ctx.saved_tensors, *extras, check.backward())


def plain_forward(primitive: Primitive, mutate: Callable[..., Tensor] | None = None) -> Callable[..., Tensor]:
    """With `mutate` in place of `primitive.compute`, it changes its first tensor."""
    compute, saved = mutate or primitive.compute, primitive.saved

    def forward(ctx: Any, static: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        output: Tensor = compute(*(tensors + static))
        if mutate:
            ctx.mark_dirty(output)
        if static[-1].finite == "all":  # backward can fault, and by then the stack will say nothing
            static = (*static[:-1], static[-1].placed())
        ctx.save_for_backward(*saved(tensors, output))
        ctx.state = (tensors[0].shape, static)
        return output

    return forward


def plain_apply(primitive: Primitive, name: str, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Route 2. `forward` takes one tuple and then the tensors, and fills `ctx` as plain_forward's does."""

    def backward(ctx: Any, grad: Tensor) -> Grads:
        return (None, *_backward(primitive, ctx, ctx.needs_input_grad[1:], grad))

    return _torch_internals.fast_apply(_function(name, forward=forward, backward=backward))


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
        saved = primitive.saved(inputs[:tensor_count], output)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.state = (inputs[0].shape, _decode(inputs[tensor_count:]))

    def backward(ctx: Any, grad: Tensor) -> Grads:
        needed = ctx.needs_input_grad
        return (*_backward(primitive, ctx, needed, grad), *[None] * (len(needed) - tensor_count))

    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        shape, (*extras, check) = ctx.state
        return primitive.jvp(tangents[:tensor_count], shape, *ctx.saved_tensors, *extras, check.silent())

    def vmap(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int | None]:
        return primitive.vmap(info.batch_size, dims[:tensor_count], *_decode(args))

    function = _function(name, forward=forward, setup_context=setup_context, backward=backward, jvp=jvp, vmap=vmap)

    def differentiate(*args: Any) -> Tensor:
        if need_grad(args[:tensor_count]) or _torch_internals.in_forward_mode():
            return function.apply(*args)  # type: ignore[no-any-return]
        return forward(*args)

    def fake(*args: Any) -> Tensor:
        # One meta tensor among real ones also leads here, and the result would be memory that nothing wrote.
        devices = [tensor.device for tensor in args[:tensor_count]]
        if not args[0].is_meta and len(set(devices)) > 1:
            raise RuntimeError(f"{name}(): Expected all tensors to be on the same device, but they are on {devices}")
        return primitive.fake(*_decode(args))

    _library.impl(name, lambda *args: primitive.compute(*_decode(args)), "CompositeExplicitAutograd")
    _library.impl(name, differentiate, "Autograd")
    _library.impl(name, function.apply, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(op, fake, lib=_library)
    torch.fx.node.has_side_effect(op)  # a check counts even if its result goes unused
    return op


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """For vmap rules: the tensor with its batch dimension in front, expanded if it has none."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
