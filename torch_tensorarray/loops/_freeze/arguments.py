"""What a frozen function takes: each argument's name and type, and the sizes that may vary."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim

from ..._torch.export import check_dynamic_shapes, tree_map_with_path
from ..._torch.pytree import keystr, tree_flatten, tree_unflatten
from .._compiler.ir.sizes import LARGEST_SIZE, Size, Symbol, as_text, constant_of, terms_of
from .._compiler.ir.values import Type
from .._trees import Tree

Point = dict[Symbol, int]  # A value for each size that varies.
_CONSTANTS = bool, int, float, str, torch.dtype, torch.device, type(None)


class Argument(NamedTuple):
    name: str
    type: Type | None  # None for a constant.
    constant: object = None

    def type_in_a_trace(self) -> Type:
        """A size such as `4 * frames` is two dimensions there, so that it is known to divide."""
        assert self.type is not None
        return self.type._replace(shape=tuple(n for size in self.type.shape for n in _parts(size)))


def _parts(size: Size) -> tuple[Size, ...]:
    for (symbol,), factor in terms_of(size):
        if factor > 1 and not constant_of(size):
            return symbol.size, factor
    return (size,)


def shape_text(shape: Sequence[Size], name_of: Callable[[Symbol], str] = lambda s: s.name) -> str:
    return f"[{', '.join(as_text(size, name_of) for size in shape)}]"


def _is_a_hint(wish: object) -> bool:
    return isinstance(wish, type(Dim.AUTO))


def _by_name(function: Callable[..., object], args: tuple[object, ...]) -> dict[str, Any]:
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except ValueError:  # It is written in C.
        return {f"in{n}": value for n, value in enumerate(args)}
    try:
        return signature.bind(*args).arguments
    except TypeError as error:
        raise TypeError(f"freeze: invalid argument: args do not fit: {error}") from None


def _leaves(
    function: Callable[..., object], args: tuple[object, ...], dynamic_shapes: Tree
) -> list[tuple[str, Any, Any]]:
    """Each leaf of `args`, between its name and its part of `dynamic_shapes`."""
    named, found = _by_name(function, args), []
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # Such as a ShapesCollection.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(function, args)
    check_dynamic_shapes(named, dynamic_shapes)
    if isinstance(dynamic_shapes, (tuple, list)):
        dynamic_shapes = dict(zip(named, dynamic_shapes))

    def note(path: Any, leaf: object, wishes: Tree = None) -> None:
        found.append((f"{path[0].key}{keystr(path[1:])}", leaf, wishes))

    tree_map_with_path(note, named, *[dynamic_shapes] * bool(dynamic_shapes), tree_name="inputs")
    return found


class Arguments:
    """A size is an int, or else a multiple of one of `symbols` plus an int."""

    def __init__(
        self, function: Callable[..., object], args: tuple[object, ...], dynamic_shapes: Tree
    ) -> None:
        self.structure = tree_flatten(args)[1]
        self.symbols: list[Symbol] = []
        self.hints: dict[Symbol, bool] = {}  # Those without a `Dim`, and whether they must vary.
        leaves = _leaves(function, args, dynamic_shapes)
        self.leaves = [self._argument(*leaf) for leaf in leaves]
        tensors = [(leaf, v) for leaf, (_, v, _) in zip(self.leaves, leaves) if leaf.type]
        self.example = self._point_of(tensors, "freeze")

    @property
    def tensors(self) -> list[Any]:
        return [leaf for leaf in self.leaves if leaf.type is not None]

    def _argument(self, name: str, value: object, wishes: Tree) -> Argument:
        if not isinstance(value, Tensor):
            if not isinstance(value, _CONSTANTS) or wishes not in (None, Dim.STATIC):
                raise TypeError(
                    f"freeze: invalid argument: {name} is a {type(value).__name__}, and only "
                    "tensors can vary between calls"
                )
            return Argument(name, None, value)
        by_dim = wishes if isinstance(wishes, dict) else dict(enumerate(wishes or ()))
        by_dim = {dim + value.dim() * (dim < 0): wish for dim, wish in by_dim.items()}
        if not by_dim.keys() <= set(range(value.dim())):
            raise ValueError(f"freeze: dynamic_shapes names a dimension that {name} does not have")
        sizes = (self._size(f"{name}_size{n}", s, by_dim.get(n)) for n, s in enumerate(value.shape))
        return Argument(name, Type(tuple(sizes), value.dtype, value.device))

    def _size(self, label: str, example: int, wish: Any) -> Size:
        if wish is None or wish is Dim.STATIC:
            return example
        if isinstance(wish, int):
            return wish
        root = getattr(wish, "root", wish)
        name = label if _is_a_hint(wish) else root.__name__
        if (symbol := next((s for s in self.symbols if s.name == name), None)) is None:
            most = int(min(root.max or LARGEST_SIZE, LARGEST_SIZE))
            self.symbols.append(symbol := Symbol(name, most, least=max(root.min or 1, 1)))
        if _is_a_hint(wish):
            self.hints[symbol] = wish.type is Dim.DYNAMIC.type
        return symbol.size if root is wish else wish.fn(symbol.size)

    def replace(self, symbol: Symbol, size: Size) -> None:
        """For a hint whose size the function has tied to another, or fixed."""
        self.symbols.remove(symbol)
        del self.example[symbol], self.hints[symbol]
        for n, (name, type, _) in enumerate(self.leaves):
            if type is not None:
                shape = tuple(size if own == symbol.size else own for own in type.shape)
                self.leaves[n] = Argument(name, type._replace(shape=shape))

    def assembler(self) -> Callable[[Sequence[Tensor]], tuple[object, ...]]:
        """From a trace's tensors to the arguments. Dynamo traces it, so it has only plain data."""
        leaves, structure = [leaf.constant for leaf in self.leaves], self.structure
        places = [n for n, leaf in enumerate(self.leaves) if leaf.type]
        split = [
            [d for d, n in enumerate(t.type.shape) if len(_parts(n)) > 1] for t in self.tensors
        ]

        def put_together(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
            values = list(leaves)
            for place, tensor, dims in zip(places, tensors, split):
                for dim in dims:
                    tensor = tensor.flatten(dim, dim + 1)
                values[place] = tensor
            return tree_unflatten(values, structure)

        return put_together

    def take_apart(self, args: tuple[object, ...]) -> tuple[list[Tensor], Point]:
        """Checks the arguments of a call."""
        try:
            values = self.structure.flatten_up_to(args)
        except ValueError:
            names = ", ".join(leaf.name for leaf in self.leaves)
            raise TypeError(f"frozen: invalid argument: it takes exactly ({names})") from None
        for leaf, value in zip(self.leaves, values):
            _check(leaf, value)
        pairs = [(leaf, value) for leaf, value in zip(self.leaves, values) if leaf.type]
        return [value for _, value in pairs], self._point_of(pairs, "frozen")

    def _point_of(self, tensors: Sequence[tuple[Any, Tensor]], call: str) -> Point:
        point: Point = {}
        for leaf, tensor in tensors:
            for symbol, value in _solutions(leaf.type.shape, tensor.shape):
                point.setdefault(symbol, value)
            if not _has_shape(tensor, leaf.type, point):
                known = "".join(f", where {s.name} is {value}" for s, value in point.items())
                raise ValueError(
                    f"{call}: shape mismatch: {leaf.name} has the shape {list(tensor.shape)}, and "
                    f"must have {shape_text(leaf.type.shape)}{known}"
                )
        for symbol, value in point.items():
            if not symbol.least <= value <= symbol.most:
                raise ValueError(
                    f"{call}: {self.out_of_range({symbol: value})}; it may be from {symbol.least} "
                    f"to {symbol.most}"
                )
        return point

    def out_of_range(self, point: Mapping[Symbol, int]) -> str:
        def owner(symbol: Symbol) -> str:
            return next(
                leaf.name
                for leaf in self.tensors
                if symbol in dict(_solutions(leaf.type.shape, [0] * len(leaf.type.shape)))
            )

        sizes = (f"{s.name} is {value} in {owner(s)}" for s, value in point.items())
        return f"a size is out of range: {', '.join(sizes)}"


def _solutions(shape: Sequence[Size], actual: Sequence[int]) -> Iterator[tuple[Symbol, int]]:
    for size, value in zip(shape, actual):
        for (symbol,), factor in terms_of(size):
            yield symbol, (value - constant_of(size)) // factor


def _has_shape(tensor: Tensor, type: Type, point: Point) -> bool:
    return tensor.dim() == len(type.shape) and type.with_values(point).shape == tensor.shape


def _check(leaf: Argument, value: Any) -> None:
    start = f"frozen: invalid argument: {leaf.name}"
    if leaf.type is None:
        if repr(value) != repr(leaf.constant):  # As text, 1 differs from 1.0 and from True.
            raise ValueError(f"{start} was frozen as {leaf.constant!r}, got {value!r}")
    elif type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        raise TypeError(f"{start} must be a plain, dense tensor, got a {type(value).__name__}")
    elif value.dtype != leaf.type.dtype:
        raise TypeError(f"{start} has the dtype {value.dtype}, and must have {leaf.type.dtype}")
    elif value.device != leaf.type.device:
        raise ValueError(f"{start} is on the device {value.device}, and not on {leaf.type.device}")
    elif value.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{start} requires a gradient, and a frozen function has none; detach it, or call "
            "under torch.no_grad()"
        )
