"""Things that a step may do in Python, each with a way to change it between two calls.

A piece is a generator. It yields a function of the state `h`, the input `x`, both [rows, 3], and a
0-d counter `t`. Resuming it makes its change, and closing it undoes whatever is global.
"""

import contextlib
import dataclasses
import enum
import functools
import itertools
import random
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

PIECES = {}
_names = (f"operator_{n}" for n in itertools.count())
FACTOR = 2.0
# Inside torch.compile and export, these come in Dynamo's words.
SIDE_EFFECT = "side effect|[Mm]utat"
UNTRACEABLE = f"cannot be rolled|graph-break-site|{SIDE_EFFECT}"


def piece(function=None, **traits):
    """`refusal` is the phrase of a piece that cannot roll. `draws` uses torch's generator."""
    if function is None:
        return functools.partial(piece, **traits)
    PIECES[function.__name__] = types.SimpleNamespace(
        start=function, **{"refusal": None, "draws": False, **traits}
    )
    return function


def swapped(name, first, second, use=lambda value, h, x: value(h)):
    """A piece in which a variable of the closure goes from one value to another."""

    def start():
        value = first
        yield lambda h, x, t: use(value, h, x)
        value = second
        yield

    start.__name__ = name
    piece(start)


class Kind(enum.Enum):
    SMALL, LARGE = 0.5, 2.0


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float


def opaque(factor):
    return torch.compiler.allow_in_graph(lambda h: h * factor)


swapped("a_layers_class", nn.Tanh, nn.Sigmoid, lambda kind, h, x: kind()(h))
swapped("a_layer", nn.ELU(), nn.Softplus())
swapped("a_tensor_method", Tensor.sin, Tensor.cos)
swapped("a_tensor_operator", Tensor.__add__, Tensor.__mul__, lambda op, h, x: op(h, x))
swapped("a_method_for_a_function", Tensor.sin, lambda h: h * 3)
swapped("a_torch_function", torch.sin, torch.cos)
swapped("a_functional", F.silu, F.relu)
swapped("an_aten_operator", torch.ops.aten.sin.default, torch.ops.aten.cos.default)
swapped("an_aten_packet", torch.ops.aten.sin, torch.ops.aten.cos)
swapped("a_builtin", min, max, lambda choose, h, x: h * choose(2, 3))
swapped("a_partial", functools.partial(F.elu, alpha=0.5), functools.partial(F.elu, alpha=2))
swapped("an_opaque_function", opaque(2), opaque(3))
swapped("a_float", 0.5, 0.25, lambda k, h, x: h * k + x)
swapped("an_int", 2, 3, lambda k, h, x: h * k + x)
swapped("an_int_for_a_float", 1.0, 1, lambda k, h, x: h + torch.tensor(k).element_size())
swapped("a_zero", 0.0, -0.0, lambda zero, h, x: h.abs().copysign(h.new_full((), zero)))
swapped(
    "zeros_in_a_tuple",
    (0.0, 1),
    (-0.0, 1),
    lambda p, h, x: h + (p[1] / (x.detach() ** 2 * p[0])).sign(),
)
swapped("kinds_in_a_tuple", (1, 2), (1.0, 2), lambda p, h, x: h + torch.tensor(p).element_size())
swapped("a_numpy_scalar", np.float32(2), np.float32(3), lambda k, h, x: h * torch.as_tensor(k))
swapped("a_string", "sum", "mean", lambda how, h, x: h + F.mse_loss(h, x, reduction=how))
swapped("an_enum", Kind.SMALL, Kind.LARGE, lambda kind, h, x: h * kind.value)
swapped("a_dataclass", Options(0.5), Options(2), lambda options, h, x: h * options.scale)
swapped("a_dtype", torch.float64, torch.int64, lambda d, h, x: h + (9 * x).to(d).to(h.dtype) / 9)
swapped("a_tensor_for_none", None, torch.ones(3), lambda b, h, x: h if b is None else h + b)
swapped("a_list_of_lists", [[0, 1], [1, 0]], [[1, 1], [0, 2]], lambda i, h, x: h + x[i].sum())


@piece
def a_global():
    global FACTOR
    try:
        yield lambda h, x, t: h * FACTOR
        FACTOR = -1.0
        yield
    finally:
        FACTOR = 2.0


def changed_layer(change):
    """A piece in which `change(layer)` edits a layer or its classes, and may return an undoing."""

    def start():
        class Base(nn.Module):
            gain = 2.0
            shift = property(lambda self: 0.5)

            def helper(self, h):
                return h.sin()

            def forward(self, h):
                return self.helper(self.inner(h)) * self.gain + self.shift

        class Layer(Base):
            def __init__(self):
                super().__init__()
                self.inner = nn.Sequential(nn.ELU(), nn.Dropout(1.0)).eval()

        layer = Layer()
        yield lambda h, x, t: layer(h)
        with contextlib.ExitStack() as stack:
            if handle := change(layer):
                stack.callback(handle.remove)
            yield

    start.__name__ = change.__name__
    return piece(start)


@changed_layer
def a_replaced_forward(layer):
    type(layer).__base__.forward = lambda self, h: -h


@changed_layer
def an_overriding_forward(layer):
    type(layer).forward = lambda self, h: -h


@changed_layer
def an_overriding_call(layer):
    type(layer).__call__ = lambda self, h: -h


@changed_layer
def a_reloaded_method(layer):
    type(layer).helper.__code__ = (lambda self, h: h.cos()).__code__


@changed_layer
def a_method_of_the_instance(layer):
    layer.helper = torch.cos


@changed_layer
def a_class_attribute(layer):
    type(layer).gain = 3.0


@changed_layer
def an_attribute_of_the_instance(layer):
    layer.gain = 3.0


@changed_layer
def a_property(layer):
    type(layer).__base__.shift = property(lambda self: -0.5)


@changed_layer
def a_submodule(layer):
    layer.inner[0] = nn.Tanh()


@changed_layer
def training_mode(layer):
    layer.train()


@changed_layer
def a_hook(layer):
    return layer.inner[0].register_forward_hook(lambda module, inputs, h: -h)


@changed_layer
def a_pre_hook(layer):
    return layer.register_forward_pre_hook(lambda module, inputs: -inputs[0])


@changed_layer
def a_global_hook(layer):
    return nn.modules.module.register_module_forward_hook(
        lambda module, inputs, h: -h if module is layer else None
    )


@piece
def a_patched_tensor_method():
    yield lambda h, x, t: h.atan()
    Tensor.atan = lambda self: self.cos()
    try:
        yield
    finally:
        del Tensor.atan


def define_scaling(name, factor):
    @torch.library.custom_op(f"step_pieces::{name}", mutates_args=())
    def scale(h: Tensor) -> Tensor:
        return h * factor

    scale.register_fake(torch.empty_like)
    scale.register_autograd(lambda _, gradient: gradient * factor)
    return scale


@piece
def a_redefined_operator():
    name = next(_names)
    scale = define_scaling(name, 2)
    yield lambda h, x, t: scale(h)
    scale = define_scaling(name, -1)
    yield


@piece
def a_redefined_derivative():
    scale = define_scaling(next(_names), 2)
    yield lambda h, x, t: scale(h)
    scale.register_autograd(lambda _, gradient: -gradient)
    yield


@piece
def a_number_in_a_derivative():
    scale, schedule = define_scaling(next(_names), 2), {"weight": 1.0}
    scale.register_autograd(lambda _, gradient: gradient * schedule["weight"])
    yield lambda h, x, t: scale(h)
    schedule["weight"] = -0.5
    yield


@piece
def a_replaced_composite():
    name, library = next(_names), torch.library.Library("step_pieces", "FRAGMENT")
    library.define(f"{name}(Tensor h) -> Tensor")
    library.impl(name, torch.sin, "CompositeImplicitAutograd")
    operator = getattr(torch.ops.step_pieces, name)
    yield lambda h, x, t: operator(h)
    library.impl(name, torch.cos, "CompositeImplicitAutograd", allow_override=True)
    yield


@piece
def data_that_super_finds():
    class Base:
        gain = 2

    class Derived(Base):
        def scaled(self, h):
            return super().gain * h

    yield lambda h, x, t: Derived().scaled(h)
    Base.gain = -1
    yield


@piece
def a_hidden_builtin():
    yield lambda h, x, t: h * round(1.6)
    globals()["round"] = int
    try:
        yield
    finally:
        del globals()["round"]


@piece
def a_replaced_backward():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return 2 * h

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    yield lambda h, x, t: Twice.apply(h)
    Twice.backward = staticmethod(lambda ctx, gradient: -gradient)
    yield


def constant(function=None, **traits):
    """A piece that has no change of its own."""
    if function is None:
        return functools.partial(constant, **traits)

    def start():
        yield function
        yield

    start.__name__ = function.__name__
    piece(start, **traits)
    return function


@constant
def an_edit_of_a_picked_row(h, x, t):
    h = h.clone()
    h[t % 2][0] = x[0, 1]
    h[:, t % 3].mul_(0.5)
    return h


@constant
def an_edit_under_a_picked_row(h, x, t):
    h = h.clone()
    row, same_row = h[t % 2], h[t % 2]
    h.add_(x)
    same_row[t % 3].sub_(1)
    return h + row


@constant
def a_sum_at_a_counter(h, x, t):
    h = h.clone()
    h[t % 2] += x[0]
    return h


class NegateRow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, t):
        h = h.clone()
        h[t % 2].neg_()
        return h

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clone(), None


@constant
def an_edit_of_a_picked_row_in_a_function(h, x, t):
    return NegateRow.apply(h, t)


@constant
def a_checkpoint(h, x, t):
    return checkpoint(torch.sin, h, use_reentrant=False)


@constant
def a_foreach_edit_of_a_picked_row(h, x, t):
    h = h + x
    torch._foreach_mul_([h[t % 2]], 2.0)
    return h


@constant
def an_edit_of_a_picked_columns_copy(h, x, t):
    h = h + x
    h[:, t % 3].contiguous().mul_(2)
    return h


@constant
def an_edit_of_a_picked_rows_data(h, x, t):
    h = h + x
    h[t % 2].data.mul_(2)
    return h


@constant
def a_straight_through_edit(h, x, t):
    h = h.tanh()
    h.data.mul_(0.5)
    return h


@constant
def an_edit_through_data(h, x, t):
    h = h + x
    h.data.clamp_(-0.1, 0.1)
    return h + x.data


@constant
def an_edit_through_a_view(h, x, t):
    h = h + 0
    h.t()[1:].detach().mul_(2)
    return h


@constant
def a_part_without_gradients(h, x, t):
    with torch.no_grad():
        scale = h.abs().max() + 1
    return h / scale


@constant
def a_part_with_gradients(h, x, t):
    with torch.enable_grad():
        return h * x


@constant(draws=True)
def dropout(h, x, t):
    return F.dropout(h + x)


@constant(draws=True)
def noise_of_no_input(h, x, t):
    return h * torch.rand(3)


@torch.library.custom_op("step_pieces::noise", mutates_args=())
def noise(like: Tensor) -> Tensor:
    return torch.rand_like(like)


noise.register_fake(torch.empty_like)
_ROW, _generator = torch.zeros(3), random.Random(0)


@constant(draws=True)
def noise_from_an_operator(h, x, t):
    return h * noise(_ROW)


@constant(refusal="Python's random")
def pythons_random(h, x, t):
    return h * random.uniform(0, 1)


@constant(refusal=UNTRACEABLE)
def a_python_generator(h, x, t):
    return h * _generator.random()


@constant(refusal=UNTRACEABLE)
def pythons_shuffle(h, x, t):
    order = [0, 1, 2]
    random.shuffle(order)
    return h[:, order]


@constant(refusal=UNTRACEABLE)
def a_new_python_generator(h, x, t):
    return h * random.Random().sample([1, 2, 3], 1)[0]


@constant(refusal=UNTRACEABLE)
def pythons_choice(h, x, t):
    return h * random.choice([1, 2, 3])


@piece(refusal=SIDE_EFFECT)
def an_edit_of_the_closures_data():
    scale = nn.Parameter(torch.ones(()))
    yield lambda h, x, t: h * scale.data.mul_(0.5)
    yield


@piece
def an_edit_of_the_closures_row():
    table = torch.ones(2, 3)

    def halve_a_row(h, x, t):
        table.add_((1 - table) * (t == 0))  # Each loop starts afresh.
        return h * table[t % 2].mul_(0.5).clone()

    yield halve_a_row
    yield


@piece(refusal=SIDE_EFFECT)
def an_assignment_to_the_closures_data():
    scale = nn.Parameter(torch.ones(()))

    def halve(h, x, t):
        scale.data = scale.data * 0.5
        return h * scale

    yield halve
    yield


@piece
def a_foreach_edit_of_the_closure():
    scale = torch.ones(3)

    def halve(h, x, t):
        torch._foreach_add_([scale], [(1 - scale) * (t == 0)])  # Each loop starts afresh.
        torch._foreach_mul_([scale], 0.5)
        return h * scale.clone()

    yield halve
    yield


@piece(refusal=UNTRACEABLE)
def an_iterator():
    numbers = itertools.count()
    yield lambda h, x, t: h + next(numbers)
    yield


@piece(refusal=SIDE_EFFECT)
def a_counting_attribute():
    state = nn.Module()
    state.calls = 0

    def count(h, x, t):
        state.calls += 1
        return h + state.calls

    yield count
    yield
