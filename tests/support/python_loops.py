"""Writes random functions with loops, from a seed. Each takes `x`, `w` and an object."""

import random

TENSORS = ["h", "g", "box.h", "table['h']", "pair[0]", "pair[1]"]
HEADERS = [
    "for t in range(len(x)):\n    row = x[t]",
    "for t in reversed(range(1, len(x))):\n    row = x[t - 1]",
    "for t, row in enumerate(x):",
    "for t, row in zip(range(0, 3 * len(x), 3), x.unbind(0)):",
    "t = -1\nwhile t + 1 < len(x) and h.sum() < 9:\n    t += 1\n    row = x[t]",
]
START = """
def helper(value, box, t):
    if t % 4 == 3:
        return value * 0.5
    box.count += 1
    return value.cos() if value.sum() > 0 else value.sin()


def program(x, w, box):
    h, g, n, rate, flag = x[0] * 1, x[1].cos(), 0, 0.5, False
    box.h, box.count = x[2] * 1, 0
    table, pair, out = {"h": x[0].sin()}, [x[1] * 1, x[2] * 2], torch.zeros_like(x)
    ys = [x[0]]
    other = g
    try:
"""
END = """
    except (IndexError, ZeroDivisionError, AssertionError, KeyError) as error:
        n = type(error).__name__, n
    return h, g, other, n, rate, flag, box.h, box.count, table, pair, out, torch.stack(ys)
"""


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def tensor(self):
        a, b = self.pick([*TENSORS, "row"]), self.pick([*TENSORS, "row"])
        return self.pick(
            [
                f"({a} @ w + {b}).tanh()",
                f"({a} * rate + row).sin()",
                f"({a} + {self.number()}).cos()",
                f"{a} if {self.condition()} else {b} * 0.5",
                f"helper({a}, box, t)",
                f"0.5 * (ys[-1] + {a})",
                f"(out[t % len(x) - 1] + {a}).tanh()",
                f"({a}.abs() + 1).log() - x[t % 5]",
                a,
            ]
        )

    def number(self):
        return self.pick(["t", "n", "rate", "t / 7", "n % 3", "len(ys)", "flag", "min(t, 4)", "2"])

    def condition(self):
        a = self.pick([*TENSORS, "row"])
        simple = [f"{a}.sum() > 0", f"{a}[0, 1] < 0.2", "t % 3 == 1", "n > 4", "flag", "t == 0"]
        first, second = self.pick(simple), self.pick(simple)
        return self.pick([first, first, f"{first} and {second}", f"not {first} or {second}"])

    def simple(self):
        name = self.pick(TENSORS)
        return self.pick(
            [
                *[f"{name} = {self.tensor()}"] * 5,
                f"h, {name} = {name}, {self.tensor()}",
                "n += 1",
                "n = (n * 7 + t) % 11",
                f"rate = 0.5 * rate + 0.01 * {self.number()}",
                f"flag = bool({self.condition()})",
                f"ys.append({self.tensor()})",
                f"ys += [row * 2, {name}]",
                f"out[t % len(x)] = {self.tensor()}",
                "out[n % 4, 0] += row[1]",
                self.pick(["g += row * 0.1", f"{name}.mul_(0.9)", "other = h"]),
            ]
        )

    def ending(self):
        late = f"t > {self.random.randrange(5, 40)} and {self.condition()}"
        ways = ["break", "n = -1\n    break", "return h, t, torch.stack(ys)", "assert n < 0"]
        ways += ["h = x[t + 1000]", "rate = 1 / (t - t)", "raise KeyError(t)"]
        return f"if {late}:\n    {self.pick(ways)}"

    def statement(self, depth):
        kind = self.random.random()
        if kind < 0.62 or depth == 2:
            return self.simple()
        if kind < 0.82:
            otherwise = self.pick(["", f"\nelse:\n{self.block(depth + 1, 1)}"])
            return f"if {self.condition()}:\n{self.block(depth + 1, 2)}{otherwise}"
        if kind < 0.87:
            return f"for j in range({self.pick([2, 2, 9])}):\n{self.block(depth + 1, 1)}"
        return self.pick([f"if {self.condition()}:\n    continue", self.ending(), self.ending()])

    def block(self, depth, most):
        count = self.random.randint(1 if depth else 2, most)
        return indented("\n".join(self.statement(depth) for _ in range(count)))

    def source(self):
        otherwise = self.pick(["", "", "\nelse:\n    h = h * 2"])
        loop = f"{self.pick(HEADERS)}\n{self.block(0, 5)}{otherwise}"
        return f"import torch\n{START}{indented(indented(loop))}{END}"


def indented(text):
    return "\n".join(f"    {line}" for line in text.splitlines())
