"""nn.LSTM and its kin, as the cells that they are made of, which the compiler can fuse."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compiler.autodiff.decompositions import gru_cell, lstm_cell


def _rnn_cell(activation: Callable[..., Any]) -> Callable[..., Tensor]:
    def cell(
        x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
    ) -> Tensor:
        return activation(F.linear(x, w_ih, b_ih) + F.linear(h, w_hh, b_hh))

    return cell


CELL_OF_LAYERS: dict[str, Any] = {
    "lstm": lstm_cell,
    "gru": gru_cell,
    "rnn_tanh": _rnn_cell(torch.tanh),
    "rnn_relu": _rnn_cell(torch.relu),
}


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
            own, projection = own[: 4 if has_biases else 2], own[4 if has_biases else 2 :]
            state: Any = tuple(part[number] for part in states) if is_lstm else states[number]
            hs = []
            for row in x.unbind()[:: -1 if direction else 1]:
                state = CELL_OF_LAYERS[kind](row, state, *own)
                state = (F.linear(state[0], *projection), state[1]) if projection else state
                hs.append(state[0] if is_lstm else state)
            outputs.append(torch.stack(hs[:: -1 if direction else 1]))
            last_states.append(state if is_lstm else (state,))
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*last_states))


def is_recurrent(function: Callable[..., Any]) -> bool:
    return (
        function is torch.lstm
        or function is torch.gru
        or function is torch.rnn_tanh
        or function is torch.rnn_relu
    )


def as_cells(function: Callable[..., Any], *args: Any) -> Any:
    """A packed sequence stays ATen's, and so does all under autocast, which casts it as a whole."""
    if args[0].dim() != 3 or torch.is_autocast_enabled(args[0].device.type):
        return function(*args)
    return _layers(function.__name__, *args)
