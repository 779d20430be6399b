"""nn.LSTM and its kin, as the cells that they are made of, which the compiler can fuse."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compiler import targets
from ..._compiler.autodiff.decompositions import gru_cell, lstm_cell
from ..._compiler.ir.interface import Inputs, control_for
from ..._primitive import Options, bind
from ..._step import Effects, Groups, Purpose, Repeat, Step, Tensors, purpose
from ..._step.numbers import names_in
from ..._step.step import Function


def _rnn_cell(activation: Callable[..., Any]) -> Callable[..., Tensor]:
    def cell(
        x: Tensor,
        h: Tensor,
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None = None,
        b_hh: Tensor | None = None,
    ) -> Tensor:
        return activation(F.linear(x, w_ih, b_ih) + F.linear(h, w_hh, b_hh))

    return cell


CELL_OF_LAYERS: dict[str, Any] = {
    "lstm": lstm_cell,
    "gru": gru_cell,
    "rnn_tanh": _rnn_cell(torch.tanh),
    "rnn_relu": _rnn_cell(torch.relu),
}


def _step(
    kind: str, count: int, state: Tensors, rows: Tensors, weights: Sequence[Tensor]
) -> tuple[Tensors, Tensors]:
    """The weights after the first `count` are those of an LSTM's projection."""
    if kind != "lstm":
        h = CELL_OF_LAYERS[kind](*rows, *state, *weights)
        return [h], [h]
    h, c = lstm_cell(rows[0], state, *weights[:count])
    h = F.linear(h, *weights[count:]) if weights[count:] else h
    return [h, c], [h]


def _along(
    function: Function, state: Tensors, x: Tensor, weights: list[Tensor], descends: bool
) -> tuple[Tensors, Tensor]:
    """In a step it is unrolled, since its sequence is short. A frozen function's may be long."""
    if not targets.stands_alone():
        hs = []
        for row in x.unbind()[:: -1 if descends else 1]:
            state, (h,) = function(state, [row], weights)
            hs.append(h)
        return state, torch.stack(hs[:: -1 if descends else 1])
    if purpose() is Purpose.CAPTURE:  # Dynamo asks only for the shapes.
        state, (h,) = function(state, [x[0]], weights)
        return state, h.expand(x.shape[0], *h.shape).contiguous()
    sizes = Groups([*map(names_in, state)], [names_in(x[0])], [None] * len(weights))
    step = Step(function, Repeat.COUNT, Effects(), sizes, descends=descends)
    given = Inputs(control_for(x.shape[0]), state, [x], weights, ())
    results = bind(step, given, Options(reverse=descends))[0]
    return results[:-1], results[-1]


@torch.compiler.allow_in_graph
def _layers(
    kind: str, x: Tensor, states: Any, weights: list[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    has_biases, count, dropout, is_training, is_bidirectional, is_batch_first = options
    is_lstm, directions = kind == "lstm", 1 + is_bidirectional
    per_cell, last_states = len(weights) // (count * directions), []
    x = x.transpose(0, 1) if is_batch_first else x
    for layer in range(count):
        x, outputs = F.dropout(x, dropout, is_training and layer > 0), []
        for direction in range(directions):
            number = layer * directions + direction
            own = weights[number * per_cell :][:per_cell]
            state: Tensors = [part[number] for part in (states if is_lstm else [states])]
            step = functools.partial(_step, kind, 4 if has_biases else 2)
            state, hs = _along(step, state, x, own, descends=direction == 1)
            outputs.append(hs)
            last_states.append(state)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*last_states))


def is_recurrent(function: Callable[..., object]) -> bool:
    return (
        function is torch.lstm
        or function is torch.gru
        or function is torch.rnn_tanh
        or function is torch.rnn_relu
    )


def as_cells(function: Callable[..., object], *args: Any) -> Any:
    """A packed sequence stays ATen's, and so does all under autocast, which casts it as a whole."""
    if args[0].dim() != 3 or torch.is_autocast_enabled(args[0].device.type):
        return function(*args)
    return _layers(function.__name__, *args)
