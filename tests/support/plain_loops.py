"""Loops as people write them, which must roll. Each takes `x` of shape [steps, 3, 4], and `w`."""

import collections
import dataclasses
import math
import types

import torch
import torch.nn.functional as F

from torch_tensorarray import TensorArray

LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


# What they go through


@loop
def counter_along_an_axis(x, w):
    x = x.permute(1, 2, 0)
    h, ys = x.new_zeros(3, 4), []
    for t in range(x.shape[-1]):
        h = torch.tanh(x[..., t] + x[:, :1, t] + h @ w)
        ys.append(h)
    return torch.stack(ys, dim=-1), h


@loop
def neighbours_backwards_in_twos(x, w):
    h = x[0]
    for t in range(len(x) - 2, 0, -2):
        h = (h @ w).sin() + x[t + 1] - x[t - 1] * x[t, 0, 0]
    return h


@loop
def zipped_and_enumerated(x, w):
    total, pieces = 0, []
    for i, (row, piece, rate) in enumerate(zip(x, x.split(1), x[:, 0, 0].tolist()), 2):
        total = total + row @ w * rate**2 / i
        pieces += [total + piece]
    return torch.cat(pieces), i


@loop
def lists_from_outside(x, w):
    rows, rates, h = list(x), torch.linspace(0.5, 1, len(x)).tolist(), x[0]
    for t in range(len(rows)):
        h = (rows[t] + rates[t] * h @ w).tanh()
    for row, other in zip(reversed(rows), x.transpose(0, 1).unbind(1)):
        h = (h * row + other).cos()
    return h


@loop
def with_arrays(x, w):
    inputs, kept = TensorArray(size=len(x)).unstack(x), TensorArray(dynamic_size=True).append(x[0])
    for t in range(len(x)):
        row = inputs.read(t)
        if row.sum() > 0:
            kept.append(row @ w)
    return kept.stack()


# Their state


@loop
def none_at_first(x, w):
    last = before = None
    for row in x:
        y = row if last is None else row + last @ w
        y = y if before is None else y - 0.3 * before
        last, before = y.tanh(), last
    return last, before, y


@dataclasses.dataclass
class State:
    mean: torch.Tensor
    count: int


@loop
def records_and_containers(x, w):
    state, pair, table = State(x[0], 0), [x[0], x[0] * 2], {"sum": 0.0, "name": "kept"}
    box, ring = types.SimpleNamespace(h=x[0]), [x[0], x[0] * 2, x[0] * 3]
    for row in x:
        state = State(state.mean + (row - state.mean) / (state.count + 1), state.count + 1)
        pair[0], pair[1] = pair[1], (pair[0] @ w).tanh()
        table["sum"] += row.sum()
        box.h = box.h.sin() + ring[0]
        ring.append(row)
        ring.pop(0)
    return state.mean, state.count, pair, table, box.h, list(ring)


@loop
def assigned_by_a_helper(x, w):
    scale, h = 1.0, x[0]

    def decay():
        nonlocal scale
        scale *= 0.9

    for row in x:
        decay()
        h = h + scale * row @ w
    return h, scale


@loop
def edited_in_place(x, w):
    total, out = x[0] * 1, torch.zeros_like(x)
    other = total
    for t in reversed(range(len(x))):
        total += x[t] @ w
        out[t] = total
        out[t - 1, 0] += 1
    return other, out, other is total


# Their numbers


@loop
def arithmetic_on_the_counter(x, w):
    h, big, rate, flag = x[0], 0, 1.0, False
    for t in range(len(x)):
        big, rate, flag = (big * 31 + t) % 2**40, rate * 0.9 + t * 0.1, not flag
        h = h.sin() @ w * (t // -2 + t % -3) / (t + 1) + round(t / 2) / 50 + math.sin(t * 0.1)
        h = (
            h * min(1, t / 5)
            + max(t - 3, 0.5) / 99
            + int(rate) % 3
            + (t in (1, 5))
            + (flag is True)
        )
    return h, big, rate, flag


@loop
def counter_given_to_torch(x, w):
    h = x[0]
    for t in range(len(x)):
        time = torch.tensor(t * 0.1, device=x.device) + h.new_full((4,), t) / 99
        h = torch.where(h > 0, h, 1 / (t + 2)).clamp(-0.5, 1 + t) @ w + time.sin()
        h = h.masked_fill(x[t] > 1, t / 100) + x.select(0, t) * isinstance(t, int)
    return h


@loop
def counter_as_a_scale(x, w):
    h, small, tiny = x[0], x[0, 0, 0].detach().half(), torch.tensor(3, dtype=torch.int8)
    total = x.new_zeros(())
    for t in range(len(x)):
        rounds, rest = divmod(t, 3)
        h = torch.add(h @ w, x[t], alpha=math.log(t + 2, 2) + rest).tanh()
        h = h.addcmul(h, x[t], value=0.1**rounds)
        total = total + (small * 1e-3 * (t * 1e4)).float() + tiny / (t * 50 + 1)
        if torch.allclose(h, -h) or h.equal(x[t]):
            h = h + 1
    return h, total


@loop
def numbers_from_tensors(x, w):
    total, best, scores = 0.0, -1, []
    for row in x:
        total += float((row @ w).sum())
        best = max(best, row.argmax().item())
        scores.append(row.mean().item())
    return total, best, scores


# Their branches


@loop
def branches_on_data(x, w):
    h, count = x[0], 0
    for row in x:
        if row[0, 0] > 0 and not row[0, 1] > 0.5:
            h, count = h + row[0, 0].sqrt(), count + 1
        elif row[1, 1] < 0 or h.sum() > 3:
            h = (h @ w).tanh() * (-row[1, 1] if row[1, 1] < 0 else row[1, 2].exp()).log()
    return h, count


@loop
def branches_on_the_counter(x, w):
    out, running = torch.zeros_like(x), 0
    for t in reversed(range(len(x))):
        following = 0.0 if t == len(x) - 1 else x[t + 1]
        running = x[t] + 0.9 * following + 0.5 * running
        if t % 2 and t > 0:
            out[t - 1] = running @ w + 6 // t
    return out


def _bounded(value, limit):
    if value.sum() > limit:
        return limit
    if value.sum() < -limit:
        return value * 0.5
    return value


@loop
def branches_in_a_helper(x, w):
    h = x[0]
    for row in x:
        h = (h @ w).tanh() + _bounded(row, 1.0)
    return h


@loop
def edits_in_a_branch(x, w):
    h, seen, state = x[0] * 1, x.new_zeros(4), {"best": x[0, 0, 0]}
    for row in x:
        if row.sum() > 0:
            h.mul_(0.5).add_(row @ w)
            seen[row[0].argmax()] += 1
        if row.max() > state["best"]:
            state["best"] = row.max()
    return h, seen, state


@loop
def rejected_candidates(x, w):
    h = x[0]
    for row in x:
        candidate = (h @ w).tanh() + (row[0, 0] + 0.2).sqrt() * row
        if candidate.isnan().any():
            continue
        h = candidate
    return h


@loop
def reset_at_the_next_step(x, w):
    h, total = x[0], x.new_zeros(())
    for row in x:
        if h.isnan().any():
            h = torch.ones_like(h)
        total = total + h.sum()
        h = (h @ w).tanh() * row[0, 0].log()
    return total


@loop
def checks_that_pass(x, w):
    h = x[0]
    for t, row in enumerate(x):
        assert h.isfinite().all(), f"step {t}"
        if row.sum() > 1e6:
            raise ValueError(f"too large: {row}")
        if row.sum() < -1e6:
            assert len(x) < 0
        if row.sum() > 1e9:
            h = h * {}["missing"]
        h = (h @ w + row).tanh()
    return h


# Their ends


@loop
def break_and_else(x, w):
    h, ys, found = x[0], [], None
    for t, row in enumerate(x):
        h = (h @ w + row).tanh()
        ys.append(h)
        if t > len(x) - 4 and h.sum() > 0:
            found = f"step {t}"
            break
    else:
        h = -h
    return h, torch.stack(ys), found


@loop
def return_from_an_inner_loop(x, w):
    total = x.new_zeros(())
    for row in x:
        for j in range(3):
            total = total + (row[j] @ w).abs().mean()
            if total > 0.9 * len(x):
                return total, j, row
    return total, -1, None


@loop
def while_with_continue(x, w):
    h, t, ys = x[0], 0, [x[0]]
    while t < len(x) and h.abs().max() < 1e6:
        t += 1
        if x[t - 1].sum() < 0:
            continue
        h = (h @ w).cos()
        ys.append(h)
    return torch.stack(ys), t


@loop
def while_true(x, w):
    h, t = x[0], 0
    while True:
        new, t = (h @ w * 0.5).cos(), t + 1
        if t >= len(x):
            break
        h = new
    return h, new


# Their lists


@loop
def lists_in_a_dict(x, w):
    h, record, layers = x[0], collections.defaultdict(list), [[] for _ in range(2)]
    for row in x:
        h = (h @ w + row).tanh()
        record["h"].append(h)
        record["norm"].append(h.norm())
        for n in range(2):
            layers[n].append(h * n)
    return {key: torch.stack(steps) for key, steps in record.items()}, [sum(own) for own in layers]


@loop
def newest_elements(x, w):
    ys = [x[0], x[0] * 2]
    for row in x:
        ys.append((ys[-1] @ w - ys[-2] + row).tanh() / len(ys))
    ys = torch.stack([x[0] * 3] + ys[1:], 1)
    return ys


@loop
def growing_at_the_front(x, w):
    returns = []
    for row in reversed(x):
        returns.insert(0, row + 0.9 * returns[0] @ w if returns else row)
    return torch.cat(returns, dim=-1)


@loop
def all_earlier_elements(x, w):
    ys = [x[0]]
    for t, row in enumerate(x):
        ys.append((row + torch.stack(ys).mean(0) @ w + ys[t // 2]).tanh())
    return torch.stack(list(reversed(ys)))


@loop
def some_and_several(x, w):
    kept = [x[0]]
    for t, row in enumerate(x):
        kept.append(row * 2)
        if row.sum() > 0 or t % 3 == 0:
            kept.extend([row @ w, -row])
    return torch.stack(kept), len(kept), kept[-1] * 1


@loop
def forth_and_back(x, w):
    h, means, pairs = x[0], [], []
    for row in x:
        h = (h @ w + row).tanh()
        means.append(h)
        pairs.append((h.sum(), h.argmax()))
    smoothed = [means[-1]]
    for t in range(len(means) - 2, -1, -1):
        smoothed.append(0.5 * (smoothed[-1] + means[t]))
    smoothed.reverse()
    for total, index in reversed(pairs):
        h = h.sin() + total * index / 9
    return torch.stack(smoothed), h


@loop
def steep_first_element_dropped(x, w):
    h, pairs, lengths = x[0] * 0, [], []
    for row in x:
        lengths.append(h.square().sum().sqrt())
        h = (h @ w + row).tanh()
        pairs.append((h, row * 2))
    states, doubles = zip(*pairs)
    return sum(lengths[1:]), torch.stack(states), torch.cat(doubles)


@loop
def sums_of_lists_and_tuples(x, w):
    h, forward, backward, tokens = None, (), [], ()
    for row in x:
        h = row if h == None else (h @ w + row).tanh()  # noqa: E711
        forward = forward + (h,)
        backward = [h * 2] + backward
        tokens += (h.argmax(),)
    return torch.stack((x[0],) + forward[1:]), torch.cat(backward), tokens


@loop
def growing_from_none(x, w):
    out = None
    for row in x:
        out = row @ w if out is None else torch.cat([out, row @ w], 1)
    return out


@loop
def handed_out_without_gradients(x, w):
    h, tokens = x[0], []
    for row in x:
        h = (h @ w + row).tanh()
        tokens.append(h.argmax())
    return h, len(tokens), tokens


@loop
def growing_by_cat(x, w):
    tokens, out = x[0].argmax(1, keepdim=True), x.new_zeros(0, 4)
    for row in x:
        logits = F.embedding(tokens, w).mean(1) + w[tokens[:, -1]] + row
        out = torch.cat([out, logits])
        tokens = torch.cat((tokens, logits.argmax(1, keepdim=True)), dim=1)
    return out, tokens


# Loops in loops


@loop
def long_inner_loop(x, w):
    h, ys = x[0], []
    for row in x:
        for j in range(12):
            h = (h @ w + row * j).tanh()
            ys.append(h[0])
    return torch.stack(ys)


def _root_of(value):
    root = value * 0 + 1
    while (root * root - value).abs().max() > 1e-4:
        root = (root + value / root) / 2
    return root


@loop
def while_in_a_helper(x, w):
    h = x[0]
    for row in x:
        h = _root_of((h @ w + row).tanh() + 2)
    return h


@loop
def inner_loop_in_a_branch(x, w):
    h = x[0]
    for row in x:
        if row.sum() > 0:
            while h.abs().max() > 0.3:
                h = h * 0.7
        h = h + row @ w
    return h


@loop
def triangle(x, w):
    out = torch.zeros_like(x)
    for i in range(len(x)):
        total = x[i]
        for j in range(max(i - 5, 0), i):
            total = total + 0.1 * out[j] @ w
        out[i] = total
    return out


@loop
def events_at_other_times(x, w):
    times, out, j = torch.arange(len(x), device=x.device) * 0.7, torch.zeros_like(x), 0
    for t, row in enumerate(x):
        while j < len(times) and times[j] <= t:
            out[j] = row @ w * (t - times[j])
            j += 1
    return out, j


@loop
def layers_around(x, w):
    for weight in [w, w.T]:
        for direction in range(2):
            h, ys = x[0], []
            for row in x.flip(0) if direction else x:
                h = (h @ weight + row).tanh()
                ys.append(h)
            x = torch.stack(ys)
    return x
