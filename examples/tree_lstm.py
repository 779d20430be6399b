"""A top-down tree LSTM over a batch of different trees: the syntax trees of Python functions.

    python examples/tree_lstm.py [FILE.py ...]

It learns to predict each node's type from its ancestors and its place among its siblings. Every
tree in the batch has its own parent at each step, which `read_rows` fetches in one call.
"""

import argparse
import ast
import sys
import textwrap
from pathlib import Path

import torch
from torch import Tensor, nn

from torch_tensorarray import TensorArray

MAX_NODES, MAX_SIBLINGS, HIDDEN, PADDING = 64, 8, 64, -100


def flatten(function: ast.AST, kinds: dict[str, int]) -> Tensor:
    """(kind, parent, place among siblings) for the first nodes, breadth first, padded."""
    nodes, rows = [(function, 0, 0)], []
    for position, (node, parent, place) in enumerate(nodes):
        rows.append((kinds.setdefault(type(node).__name__, len(kinds)), parent, place))
        if len(rows) == MAX_NODES:
            break
        children = enumerate(ast.iter_child_nodes(node))
        nodes += [(child, position, min(n, MAX_SIBLINGS - 1)) for n, child in children]
    return torch.tensor(rows + [(PADDING, 0, 0)] * (MAX_NODES - len(rows)))


def read_functions(paths: list[Path]) -> list[ast.AST]:
    functions = []
    for path in paths:
        try:
            module = ast.parse(path.read_bytes(), path)
        except (OSError, SyntaxError, ValueError) as error:
            sys.exit(f"Cannot read {path} as Python: {error}")
        functions += [
            n for n in ast.walk(module) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)
        ]
    return functions or sys.exit("These files define no functions.")


class TreeLSTM(nn.Module):
    def __init__(self, kinds: int) -> None:
        super().__init__()
        self.kind = nn.Embedding(kinds, HIDDEN)
        self.place = nn.Embedding(MAX_SIBLINGS, HIDDEN)
        self.cell = nn.LSTMCell(HIDDEN, HIDDEN)
        self.head = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, kinds))

    def forward(self, kinds: Tensor, parents: Tensor, places: Tensor) -> Tensor:
        """The logits of every node but the root. Arguments are [node, tree]."""
        place = self.place(places)
        inputs = (self.kind(kinds.clamp(min=0)) + place).unbind()
        states = TensorArray(size=MAX_NODES, contiguous=True)
        states.write(0, torch.cat(self.cell(inputs[0]), 1))
        above = TensorArray(size=MAX_NODES - 1)
        for node in range(1, MAX_NODES):
            h, c = states.read_rows(parents[node]).chunk(2, 1)
            states.write(node, torch.cat(self.cell(inputs[node], (h, c)), 1))
            above.append(h)
        return self.head(above.stack() + place[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = [Path(module.__file__) for module in (argparse, ast, textwrap)]
    parser.add_argument(
        "files", nargs="*", type=Path, default=default, help="default: part of Python's library"
    )
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kinds: dict[str, int] = {}
    trees = torch.stack([flatten(f, kinds) for f in read_functions(args.files)]).to(device)
    print(f"{len(trees)} functions, {len(kinds)} kinds of node")

    model = TreeLSTM(len(kinds)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(args.steps + 1):
        kind, parent, place = trees[torch.randint(len(trees), (32,))].permute(2, 1, 0)
        logits = model(kind, parent, place)
        loss = nn.functional.cross_entropy(logits.mT, kind[1:], ignore_index=PADDING)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0:
            right = (logits.argmax(2) == kind[1:]).sum() / (kind[1:] != PADDING).sum()
            print(f"step {step:3}  loss {loss.item():.3f}  right {right:.0%}", flush=True)


if __name__ == "__main__":
    main()
