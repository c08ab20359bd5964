"""Runs a custom operator's fake on stand-ins, for the calls whose sizes depend on data."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
from torch._library import fake_impl, simple_registry
from torch._ops import OpOverload

from pycompile.errors import Unsupported
from pycompile.graph import TensorMeta, leaves_of, map_leaves
from pycompile.graph.ir import Meta
from pycompile.symbolic.expr import hint
from pycompile.symbolic.node import to_torch
from pycompile.symbolic.scope import current_scope, depends_on_data
from pycompile.tracing.shapes import infer
from pycompile.tracing.standin import StandIn, describe_value

NEEDS_CONTEXT = "data-dependent shape"  # in torch's message, when a fake calls `get_ctx` on the meta device


class _Context:
    """What `torch.library.get_ctx` gives a fake. The bounds that it states are not relied on."""

    def __init__(self, guess: int) -> None:
        self.guess = guess

    def new_dynamic_size(self, *, min: int = 0, max: int | torch.SymInt | None = None) -> int | torch.SymInt:
        return to_torch(current_scope().new_data_symbol(self.guess, low=0))

    create_unbacked_symint = new_dynamic_size


def infer_custom(
    op: OpOverload, args: Sequence[object], kwargs: dict[str, object], tracer: contextlib.AbstractContextManager[object]
) -> Meta:
    """Like `infer`. The fake's own calls go to `tracer`, if the meta device cannot serve them."""
    tensors = leaves_of(TensorMeta, (args, kwargs))
    if not any(map(depends_on_data, leaves_of(object, (args, kwargs, [x.shape for x in tensors])))):
        try:
            return infer(op, args, kwargs)
        except RuntimeError as error:
            if NEEDS_CONTEXT not in str(error) or not current_scope().trusts_data:
                raise
    given = map_leaves(lambda x: StandIn(x) if isinstance(x, TensorMeta) else to_torch(x), (tuple(args), kwargs))
    context = _Context(max([2, *[hint(size) // 2 for x in tensors for size in x.shape]]))
    with tracer, fake_impl.set_ctx_getter(lambda: context):
        results = _fake_of(op)(*given[0], **given[1])
    memories = {x._memory for x in leaves_of(StandIn, given)}
    if any(type(x) is not StandIn or x._memory in memories or x.is_meta for x in leaves_of(torch.Tensor, results)):
        raise Unsupported(f"the fake of {op} returns something other than new tensors on its operands' device")
    return describe_value(results)


def _fake_of(op: OpOverload) -> Callable[..., object]:
    if fake := simple_registry.singleton.find(op.name()).fake_impl.kernel:
        return fake
    if not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta):
        raise Unsupported(f"{op} has no fake", "Register one with torch.library.register_fake.")
    return functools.partial(op._op_dk, torch._C.DispatchKey.Meta)
