"""The source of a scan whose step is a few expressions, chosen at random."""

from operator_cases import FLOATS, HALVES

# Each keeps the shape [batch, width], and values of moderate size.
EXPRESSIONS = [
    "{a} + {b}",
    "{a} * {b}.tanh()",
    "torch.sub({a}, {b}, alpha=0.5)",
    "{a} / (1 + {b}.square())",
    "{a}.sigmoid() * v",
    "{a}.sin() + s",
    "({a} @ w).tanh()",
    "F.linear({a}, w, v)",
    "{a} @ (w * v).t() * 0.5",
    "{a} @ {b}.t().tanh() @ {a} / 9",
    "torch.cat([{a}, {b}], 1)[:, 1::2]",
    "torch.stack([{a}, {b}]).mean(0)",
    "torch.cat([{a}, {b}], 1).chunk(2, 1)[1] - {a}[:1]",
    "{a}.t().contiguous().t() + {b}[:, -1:]",
    "{a}.softmax(1) + {b}.softmax(0)",
    "{a} - {b}.mean(1, keepdim=True) + {b}.sum(0) / 9",
    "F.layer_norm({a} + v, v.shape, v, v, eps=0.1)",
    "torch.where({a} > 0.1, {b}, {a}.detach())",
    "F.gelu({a}) + F.silu({b})",
    "torch.lerp({a}, {b}, v.sigmoid())",
    "{a}.clone().mul_(0.5).add_({b})",
    "{a}.double().cos().to({b}.dtype) + torch.tensor(0.25)",
    "v.exp().expand_as({a})",
    "{a}.roll(1, 1) - {b}.flip(0)",
    "{a}.gather(1, {b}.detach().argmax(1, keepdim=True)) + {b}",
    "torch.cond(s > 0, lambda a, b: a * b, lambda a, b: (a - b).sin(), [{a} + 0, {b} + 0])",
    "scan(lambda t, row: (0.5 * t + row, t * v), v, {a}, compile=compile)[1]",
    "({a}[:, :, None] + w).logsumexp(1) / 3",
    "F.conv1d(F.pad({a}[:, None], (1, 1), 'circular'), v.repeat(3)[None, None, :3], s[None])[:, 0]",
    "F.avg_pool2d({a}[None], 3, 1, 1)[0] + F.max_pool1d({b}, 1)",
    "(({a}.double() + 1j * {b}.double()) * (1j * v.double()).exp()).imag.to({a}.dtype)",
    "{a}.cumsum(1) / 9 + F.pad({b}[:, 1:] - {b}[:, :-1], (1, 0))",
    "({a}[:, None] * {b}[:, :, None]).tanh().mean(1)",
    "({a}[:, :, None].softmax(1) * ({b}[:, None] + w).sigmoid()).sum(1)",
]


INTEGER_EXPRESSIONS = [
    "{a} + {b} * 3",
    "{a} - v",
    "{a} ^ ({b} >> 1)",
    "{a} // ({b} | 1)",
    "{a} % 7 + s",
    "torch.where({a} > {b}, {a}, -{b})",
    "({a} < {b}).to({a}.dtype) + {b}.amax(1, keepdim=True)",
    "({a}.sum(0) + {b}).to({a}.dtype)",
    "{a}.roll(1, 1).maximum({b}.flip(0))",
    "{a}.gather(1, {b}.argmin(1, keepdim=True)) + {b}",
    "w[{a}[:, 0].long() % len(w)]",
    "({a}.double() * 0.5).floor().to({a}.dtype)",
    "scan(lambda t, row: (t + row, t), v, {a}, compile=compile)[1]",
]


def random_step(rng, dtype):
    names, lines = ["h", "c", "x"], []
    expressions, bound = (EXPRESSIONS, ".tanh()") if dtype in FLOATS else (INTEGER_EXPRESSIONS, "")
    if dtype in HALVES:  # A last bit must not decide anything.
        expressions = [text for text in expressions if "argmax" not in text and "where" not in text]
    for n in range(rng.randint(2, 7)):
        expression = rng.choice(expressions).format(a=rng.choice(names[-3:]), b=rng.choice(names))
        lines.append(f"t{n} = {expression}")
        names.append(f"t{n}")
    h, c, y = names[-1], rng.choice(names), rng.choice(names)
    body = "".join(f"        {line}\n" for line in ["h, c = carry", *lines])
    return (
        "def program(h, c, xs, w, v, s, compile):\n    F = torch.nn.functional\n"
        "    from torch_tensorarray import scan\n"
        "    def step(carry, x):\n"
        f"{body}        return ({h}{bound}, {c}), {y}\n"
        f"    return scan(step, (h, c), xs, reverse={rng.random() < 0.2}, compile=compile)\n"
    )
