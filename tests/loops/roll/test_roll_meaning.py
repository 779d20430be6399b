"""Python's own meaning survives `roll`, whether or not a loop rolls."""

import contextlib
import dataclasses
import functools
import io
import traceback

import numpy as np
import pytest
import torch
from rolling import agrees, weights

from torch_tensorarray import roll

W = weights(4, 4)
CASES = {}


def case(warning=None):
    """With a part of the one warning that it gives, if any."""
    return lambda function: CASES.setdefault(function.__name__, (function, warning))[0]


def cell(h, row):
    return (h @ W + row).tanh()


@case()
def no_steps(x):
    t, ys = -7, []
    for t in range(len(x) - 2):
        last = x[t] @ W
        ys.append(last)
    try:
        return t, len(ys), last
    except UnboundLocalError:
        return t


@case("length of a list")
def list_with_two_names(x):
    ys = also = [x[0]]
    for row in x:
        ys.append(row * len(also))
    return also, also is ys


@case("other code can reach")
def list_given_away_before(x):
    ys, h = [], x[0]
    kept = {"ys": ys, "other": 1}
    for row in x:
        h = cell(h, row) / (1 + len(kept["ys"]))
        ys.append(h.detach())
    return h, kept["ys"] is ys, len(ys)


@case("a float and a Tensor")
def type_that_settles_late(x):
    total = 0.0
    for t, row in enumerate(x):
        if t < 9:
            continue
        total = total + row.sum()
    return total


@case("asked for their gradients")
def gradient_of_an_element(x):
    h, ys = x[0], []
    for row in x:
        h = cell(h, row)
        ys.append(h)
    return torch.autograd.grad(h.sum(), ys[-2], retain_graph=True), h


@case("asked for their gradients")
def elements_returned(x):
    h, ys = x[0], []
    for row in x:
        h = cell(h, row)
        ys.append(h)
    return ys


@case("in place")
def appended_and_edited(x):
    h, ys = torch.zeros(3, 4), []
    for row in x:
        h += row
        ys.append(h)
    return torch.stack(ys)


@case("in place")
def appended_row_edited_later(x):
    buffer, ys = torch.zeros(3, 3, 4), []
    for t, row in enumerate(x):
        buffer[t % 3] = row
        ys.append(buffer[t % 3])
    return torch.stack(ys)


@case("in place")
def edited_after_the_loop(x):
    h, ys = x[0], []
    for row in x:
        h = cell(h, row) * 1
        ys.append(h)
    h += 1
    return torch.stack(ys)


def double(tensor):
    tensor.mul_(2)


@case()
def edited_after_the_loop_by_a_helper(x):
    h, ys = x[0], []
    for row in x:
        h = cell(h, row) * 1
        ys.append(h)
    double(h)
    return torch.stack(ys)


@case()
def stacked_twice(x):
    h, ys = x[0], []
    for row in x:
        h = cell(h, row)
        ys.append(h)
    first = torch.stack(ys)
    first += 1
    return first, torch.stack(ys)


@case("in place")
def edited_through_a_branchs_name(x):
    a, b = x[0] * 1, x[0] * 2
    for row in x:
        chosen = a if row.sum() > 0 else b
        chosen += row
    return a, b


@case("in place")
def rows_edited_on_the_way(x):
    x = x.detach().clone()
    for t, row in enumerate(x[:-1]):
        x[t + 1] += row * 0.5
    return x


@case("")
def elements_edited_by_a_later_loop(x):
    h, ys = x[0].detach(), []
    for row in x.detach():
        h = h * 0.5 + row
        ys.append(h)
    for y in ys[-2:]:
        y.clamp_(min=0)
    return torch.stack(ys), h


@case("in place")
def last_element_edited_by_another_name(x):
    h, ys = x[0].detach(), []
    for row in x.detach():
        h = h + row
        ys.append(h)
    last = ys[-1]
    last += 1
    return torch.stack(ys), h


@case("also goes through")
def views_of_what_it_writes(x):
    x = x.detach().clone()
    rows = list(x)
    for t in range(1, len(x)):
        x[t] = rows[t - 1] * 0.5 + rows[t]
    return x


@case("another name")
def best_so_far_edited_afterwards(x):
    h = best = x[0].detach()
    for t, row in enumerate(x.detach()):
        h = h * 0.5 + row
        if t > 2:
            best = h
    h.zero_()
    return best


@case()
def sum_in_a_branch_edited_afterwards(x):
    total = torch.zeros(3, 4)
    for row in x:
        if row.sum() > 0:
            total = total + row
    total /= len(x)
    return total


@case("two tensors are one")
def identity_of_tensors(x):
    h = first = x[0]
    for row in x:
        h = cell(h, row) if h is not first else h + 1
    return h


@case("gradient of `h`")
def gradient_of_the_last_state(x):
    h, loss = x[0], 0
    for row in x:
        h = cell(h, row)
        loss = loss + h.sum()
    return torch.autograd.grad(loss, h, retain_graph=True)


@functools.lru_cache
def scratch(key):
    return torch.zeros(())


@case("lru_cache")
def cached_helper(x):
    scratch.cache_clear()
    for row in x.detach():
        scratch(0).add_(row.sum())
    return scratch(0)


@case("")
def numpy_state(x):
    h, time = x[0], 0.0
    for row in x:
        h, time = cell(h, row), time + np.sqrt(0.01)
    return h, time


@case()
def counter_changed_by_a_helper(x):
    def halve():
        nonlocal t
        t = t // 2

    h = x[0]
    for t in range(len(x)):
        halve()
        h = cell(h, x[t])
    return h


@case()
def filled_and_then_walked_as_it_grows(x):
    h, ys, steps = x[0].detach(), [], 0
    for row in x.detach():
        h = h * 0.5 + row
        ys.append(h)
    for y in ys:
        steps += 1
        if len(ys) < len(x) + 5:
            ys.append(y * 2)
    return steps, torch.stack(ys)


@case()
def generator_that_reads_later(x):
    h = x[0]
    later = enumerate(h * n for n in range(2))
    for row in x:
        h = row * 2
    return list(later)


@case("")
def sum_leaves_the_old_list(x):
    table, mine, pairs = {"rows": []}, [], ()
    for row in x[:2]:
        table["rows"].append(row)
        pairs += (row,)
    mine = table["rows"]
    for row in x:
        mine = mine + [row]
    for row in pairs:
        pairs += (row,)
    return len(table["rows"]), len(mine), len(pairs)


@case()
def global_in_an_ending(x):
    h = x[0]
    for t, row in enumerate(x):
        h = cell(h, row)
        if t == len(x) - 1:
            global LAST
            LAST = t
            break
    return h, LAST


@case("outgrows int64")
def large_ints(x):
    big, h = 1, x[0]
    for row in x:
        big, h = big * 1000, cell(h, row) * 0.5
    return h, big


@case("needs the value")
def counter_as_a_key(x):
    table, h = {3: 2.0}, x[0]
    for t in range(len(x)):
        table[t] = 1.0
        h = cell(h, x[t])
    return h, len(table)


@case("to get")
def counter_looked_up(x):
    table, h = {3: 2.0}, x[0]
    for t in range(len(x)):
        h = cell(h, x[t]) * table.get(t, 1.0)
    return h


@case("to roll")
def counter_as_an_option(x):
    h = x[0]
    for t in range(len(x)):
        h = cell(h, x[t]).roll(t, 1)
    return h


@case("")
def printing(x):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        for t, row in enumerate(x):
            if t % 50 == 7:
                print(t, row.sum().item())
    return text.getvalue()


@case("`later` changes")
def function_made_in_the_loop(x):
    h = x[0]
    for t in range(len(x)):
        h = cell(h, x[t])
        later = lambda: h * t
    h = h + 1
    return later()


@case()
def error_half_way(x):
    h, done, out = x[0], 0, torch.zeros_like(x)
    try:
        for t in range(len(x) + 3):
            out[t % len(x)] += 1
            h, done = cell(h, x[t]), done + 1
    except IndexError as error:
        return h, done, out, str(error)


@case()
def list_that_grows_as_it_is_walked(x):
    todo, h = list(x), x[0]
    for n, row in enumerate(todo):
        h = cell(h, row)
        if n == 0:
            todo.append(row)
    return h, n


@case()
def only_python(x):
    total, squares = 0, []
    for n in range(len(x)):
        total += n
        squares.append(n * n)
    while total > 1:
        total //= 2
    return total, squares


@case()
def layers_by_their_number(x):
    layers = torch.nn.ModuleList(torch.nn.Softmax(n % 2) for n in range(6))
    for n in range(len(layers)):
        x = layers[n](x)
    return x


@case("an element of a list")
def element_changed_after_it_is_added(x):
    h, log = torch.zeros(3, 4), []
    for row in x.detach():
        entry = {"h": h, "reward": 0.0}
        log.append(entry)
        h = h + row
        if h.sum() > 0:
            entry["reward"] = 1.0
    return log


@case("at every step")
def one_container_added_at_every_step(x):
    state, log = [torch.zeros(3, 4)], []
    for _ in x:
        log.append(state)
    state[0] = x.detach()[0]
    return log


@case("also goes through")
def items_edited_in_a_loop_that_can_stop(x):
    items, h = [row.clone() for row in x.detach()], torch.zeros(3, 4)
    for item in items:
        item.mul_(2)
        h = h + item
        if h.sum() > 1e6:
            break
    return items


@case("also goes through")
def items_edited_by_way_of_their_tensor(x):
    x, h = x.detach().clone(), torch.zeros(3, 4)
    rows = list(x)
    for t, row in enumerate(rows):
        x[t].mul_(2)
        h = h + row
    return h


@case("another name")
def edited_after_an_inner_loop_of_no_steps(x):
    h = torch.zeros(3, 4)
    for row in x:
        y = h = h + row
        while y.norm() > 1e6:
            y = y / 2
        y *= 0.5
    return h


@case("another name")
def edited_after_two_branches(x):
    h = torch.zeros(3, 4)
    for row in x:
        y = h = h + row
        y = y / 2 if row.sum() > 2 else y
        y = y / 3 if row.sum() < -2 else y
        y *= 0.5
    return h


@case("another name")
def edited_where_two_branches_may_choose_alike(x):
    h = torch.zeros(3, 4)
    for row in x:
        both = h + row
        y, h = (both if row.sum() > 0 else -both), (both if row.sum() < 2 else 2 * both)
        y *= 0.5
    return h


@case()
def edited_after_a_dropout_by_keyword(x):
    h = torch.zeros(3, 4)
    for row in x:
        h = h + row
        if row.sum() > 0:
            torch.nn.functional.dropout(input=h, training=False).add_(row)
    return h


@case("lru_cache")
def cache_that_is_older_than_its_source(x):
    settings, h = {"gain": 0.5}, torch.zeros(3, 4)
    first_gain = functools.cache(lambda: settings["gain"])
    first_gain()
    settings["gain"] = 0.25
    for row in x:
        h = h * first_gain() + row
    return h


class Scaled:
    @functools.cache  # noqa: B019
    def gain(self):
        return 0.5


@case()
def cached_method(x):
    owner, h = Scaled(), torch.zeros(3, 4)
    for row in x:
        h = h * owner.gain() + row
    return h


@case()
def edited_before_two_branches(x):
    h = torch.zeros(3, 4)
    for row in x:
        z = ((h + row) @ W).relu_()
        if z.norm() > 1:
            z = z / z.norm()
        if row[0, 0] > 0:
            h = z
    return h


@dataclasses.dataclass
class Record:
    h: torch.Tensor


@case()
def a_new_record_at_each_step(x):
    h, log = torch.zeros(3, 4), []
    for row in x.detach():
        h = h / 2 + row
        log.append(Record(h))
    return [record.h for record in log]


@case("no history")
def best_item_chosen_under_no_grad(x):
    candidates, best = [row @ W for row in x], torch.zeros(3, 4)
    with torch.no_grad():
        for candidate in candidates:
            if candidate.sum() > best.sum():
                best = candidate
    return best


@case("yields")
def generator(x):
    def rows():
        for row in x:
            yield row @ W

    return torch.stack(list(rows()))


@pytest.mark.slow
@pytest.mark.rotated(4)
@pytest.mark.parametrize("name", CASES)
def test_it_means_the_same(name):
    function, wanted = CASES[name]
    warnings = agrees(function, W)
    if name != "list_that_grows_as_it_is_walked":
        assert len(warnings) == (wanted is not None), warnings
    for warning in warnings:
        assert (wanted or "") in warning and __file__ in warning and len(warning) < 1000


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_error_is_pythons_own_and_at_its_line(strict):
    def run(x, done):
        total = torch.zeros(())
        for t, row in enumerate(x):
            total = total + row.sum()
            done += 1
            assert total < 500, f"diverged at {t}"
        return total

    rolled, done = roll(run, strict=strict), torch.zeros(())
    assert rolled(torch.ones(100, 2), done) == 200
    with pytest.raises(AssertionError, match="diverged at 249") as caught:
        rolled(torch.ones(300, 2), done)
    assert done == 350
    last = traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (last.name, last.line.split(",")[0]) == ("run", "assert total < 500")


@pytest.mark.slow
def test_a_strict_loop_that_cannot_roll_raises_each_time():
    @roll(strict=True)
    def run(x):
        for row in x:
            x = x + row.numpy().tobytes()[0]

    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=r"(?s)cannot be rolled.*tobytes.*for row in x"
        ) as caught:
            run(torch.ones(9, 2))
        assert len(str(caught.value)) < 1000


class Box:
    def __init__(self, value):
        self.value = value


@pytest.mark.slow
@pytest.mark.parametrize("in_a_dict", [False, True])
def test_two_objects_may_be_one_in_the_next_call(in_a_dict):
    def with_attributes(x, a, b):
        for row in x:
            a.value = a.value * 0.5 + row + b.value * 0.1
        return a.value

    def with_items(x, a, b):
        for row in x:
            a["value"] = a["value"] * 0.5 + row + b["value"] * 0.1
        return a["value"]

    plain = with_items if in_a_dict else with_attributes
    rolled, x = roll(plain, strict=True), torch.randn(9, 4)
    for is_tied in (False, True, False):
        results = []
        for function in (plain, rolled):
            a, b = ({"value": x[n] * 1} if in_a_dict else Box(x[n] * 1) for n in range(2))
            results.append(function(x, a, a if is_tied else b))
        torch.testing.assert_close(*results)


@pytest.mark.slow
def test_random_numbers_follow_the_seed():
    @roll(strict=True)
    def walk(steps):
        h = torch.zeros(4)
        for _ in range(steps):
            h = h + torch.randn(4)
            if torch.rand(()) < 0.5:
                h = -h
        return h

    first, again, other = ((torch.manual_seed(seed), walk(50))[1] for seed in (1, 1, 2))
    assert first.equal(again) and not first.equal(other)
