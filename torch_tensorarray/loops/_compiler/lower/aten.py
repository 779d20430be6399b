"""What the compiler may assume of an ATen operator that it calls on its own buffers."""

import functools
from typing import Any

import torch

from ...._torch.dispatch import OpOverload, schema_of
from ...._torch.names import member
from ...._torch.pytree import tree_leaves
from ..autodiff.functional import named_arguments
from ..ir.instructions import AtenCall
from ..ir.values import CPU, View

# Besides the pointwise ones. Some others misread a layout that their caller did not prepare, and
# some resize or restride their `out`.
_INDIFFERENT_TO_LAYOUT = set(
    """
    addmm addmv all amax amin any argmax argmin baddbmm bmm cat cumsum dot embedding gather
    index_select logsumexp mean mm mv stack sum
    """.split()
)
# Their seed and offset are on the GPU when fake. Outside a CUDA graph the real ones are on the CPU,
# and backward reads them there.
_WITH_SEEDS_ON_THE_HOST = (
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_efficient_attention_forward",
)


def is_pointwise(op: OpOverload) -> bool:
    """Some `out=` overloads lack the tag, which the overload with the same inputs has."""
    others = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return any(torch.Tag.pointwise in o.tags and _inputs(o) == _inputs(op) for o in others)


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in schema_of(op).arguments if not a.is_out]


def takes_any_layout(op: OpOverload) -> bool:
    """Whether it works alike on inputs of any strides, and fills an `out` just where that lies."""
    return op.namespace == "aten" and (
        torch.Tag.pointwise in op.tags or member(op, "_opname") in _INDIFFERENT_TO_LAYOUT
    )


@functools.cache
def _out_variant(op: OpOverload) -> tuple[OpOverload, str] | None:
    """The overload that writes its one result into a given tensor, and that argument's name."""
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        outs = [a.name for a in schema_of(other).arguments if a.is_out]
        if (
            len(outs) == 1
            and _inputs(other) == _inputs(op)
            and torch.Tag.generated not in other.tags
        ):
            return other, outs[0]
    return None


@functools.cache
def with_a_generator(op: OpOverload) -> OpOverload | None:
    """For a random operator of ATen's: itself, or the overload that differs only by taking one."""
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded not in op.tags:
        return None
    wanted = [a.name for a in schema_of(op).arguments if a.name != "generator"]
    for other in (op, *map(op.overloadpacket.__getattr__, op.overloadpacket.overloads())):
        names = [a.name for a in schema_of(other).arguments]
        if "generator" in names and [name for name in names if name != "generator"] == wanted:
            return other
    return None


def as_really_returned(op: OpOverload, args: Any, kwargs: dict[str, object], out: Any) -> Any:
    """`out` has the results of its fake implementation, which is known to be wrong for these."""
    if op.name() not in _WITH_SEEDS_ON_THE_HOST:
        return out
    arguments = named_arguments(op, args, kwargs)
    types = [view.type._replace(device=CPU) for view in out[2:4]]
    # Without dropout nothing writes or reads them, so the loop need not keep them.
    seeds = [View.new(t) if arguments.get("dropout_p") else View.filled(t, 0) for t in types]
    return [*out[:2], *seeds, *out[4:]]


def aten_call(op: OpOverload, args: Any, kwargs: dict[str, object], out: Any) -> AtenCall:
    """Has it write into `out` if that is safe, and otherwise copies there what it returns."""
    if (drawing := with_a_generator(op)) not in (None, op):
        op, kwargs = drawing, {**kwargs, "generator": None}
    if takes_any_layout(op) and isinstance(out, View) and (variant := _out_variant(op)):
        return AtenCall(variant[0], args, {**kwargs, variant[1]: out}, edits=[out])
    results = [view if view and view.is_in_memory else None for view in tree_leaves(out)]
    return AtenCall(op, args, kwargs, results=results if schema_of(op).returns else [])
