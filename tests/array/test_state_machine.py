"""Random sequences of every method, failures included, against a small model in plain PyTorch."""

import contextlib
import copy
import functools
import io
import pickle

import pytest
import torch
import torchscript
from conformance.replay import define
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from modes import raises
from test_saving import by_pickle, loaded_from, used_array
from torch.testing import assert_close

from torch_tensorarray import TensorArray, scan

pytestmark = pytest.mark.filterwarnings("ignore:.*backward will not fill")
SEEDED = settings(derandomize=True, deadline=None, database=None)
ROWS = 2


class Refused(Exception):
    """Its argument is the phrase."""


class Model:
    """Each (slot, row) has its own state and value. A caller works on a copy, kept on success."""

    def __init__(self, size, grows, clears, overwrite, contiguous):
        self.size, self.grows, self.clears = size, grows, clears
        self.overwrite, self.contiguous, self.closed = overwrite, contiguous, False
        self.states, self.values = {}, {}

    def copy(self):
        other = copy.copy(self)
        other.states, other.values = dict(self.states), dict(self.values)
        return other

    def lengths(self):
        return [max((s + 1 for s, r in self.values if r == row), default=0) for row in range(ROWS)]

    def from_end(self, index):
        return index if index >= 0 else index + max(self.lengths())

    def put(self, cells, values):
        for (slot, row), value in zip(cells, values, strict=True):
            if slot < 0 or (slot >= self.size and not self.grows):
                raise Refused("out of range")
            if (slot, row) in self.states and not self.overwrite:
                raise Refused("already")
            self.states[slot, row], self.values[slot, row] = "written", value
            self.size = max(self.size, slot + 1)

    def take(self, cells, clears=False):
        for slot, row in cells:
            if not 0 <= slot < self.size:
                raise Refused("out of range")
            if self.states.get((slot, row)) == "cleared":
                raise Refused("cleared")
            self.states[slot, row] = "cleared" if clears else "read"
        values = [self.values.get(cell, torch.zeros(())) for cell in cells]
        return torch.stack(values).view(-1, ROWS) if values else torch.zeros(0, ROWS)

    def require(self, condition, phrase):
        if not condition:
            raise Refused(phrase)
        return self


def whole(slots):
    return [(slot, row) for slot in slots for row in range(ROWS)]


def by_row(slots):
    return list(zip(slots, range(ROWS)))


def split_in_model(m, x):
    m.require(len(x) == m.size or (m.grows and len(x) > m.size), "length mismatch")
    m.put(whole(range(len(x))), x.flatten())


def write_rows_in_model(m, rows, x, mask):
    kept = [row for row in range(ROWS) if mask[row]]
    m.require(m.contiguous, "contiguous").put([(rows[r], r) for r in kept], x[0, kept])


# Each call as source, and what it does to the model. `x` has an element for each of `slots`.
CALLS = {
    "ta.write(i, x[0])": lambda m, i, x, **_: m.put(whole([i]), x[0]),
    "ta[i] = x[0]": lambda m, i, x, **_: m.put(whole([m.from_end(i)]), x[0]),
    "ta.append(x[0])": lambda m, x, **_: m.put(whole([max(m.lengths())]), x[0]),
    "ta.write(i, x[0], mask[0])": lambda m, i, x, mask, **_: (
        m.put(whole([i]), x[0]) if mask[0] else None
    ),
    "ta.append(x[0], mask[0])": lambda m, x, mask, **_: (
        m.put(whole([max(m.lengths())]), x[0]) if mask[0] else None
    ),
    "ta.scatter(slots, x)": lambda m, slots, x, **_: m.put(whole(slots), x.flatten()),
    "ta.unstack(x.t(), 1)": lambda m, x, **_: m.put(whole(range(len(x))), x.flatten()),
    "ta.split(x.flatten(), [2] * len(x))": lambda m, x, **_: split_in_model(m, x),
    "ta.write_rows(rows, x[0], torch.tensor(mask))": lambda m, rows, x, mask, **_: (
        write_rows_in_model(m, rows, x, mask)
    ),
    "ta.write(i, x[0].double())": lambda m, **_: m.require(False, "dtype mismatch"),
    "ta.scatter(slots, x[:, :1])": lambda m, **_: m.require(
        False, "(shape mismatch|out of range|already)"
    ),
    "out = ta.read(i)": lambda m, i, **_: m.take(whole([i]), m.clears)[0],
    "out = ta[i]": lambda m, i, **_: m.take(whole([m.from_end(i)]))[0],
    "out = ta.gather(slots)": lambda m, slots, **_: m.take(whole(slots), m.clears),
    "out = ta.identity().stack(1)": lambda m, **_: m.take(whole(range(m.size)), m.clears).t(),
    "out = ta.concat()": lambda m, **_: m.take(whole(range(m.size)), m.clears).flatten(),
    "out = ta.slice(i, rows[0])": lambda m, i, rows, **_: m.take(
        whole(range(max(m.lengths()))[i : rows[0]])
    ),
    "out = ta.read_rows(rows)": lambda m, rows, **_: m.require(m.contiguous, "contiguous").take(
        by_row(rows)
    )[0],
    "out = ta.lengths()": lambda m, **_: torch.tensor(
        m.require(m.contiguous, "contiguous").lengths()
    ),
    "ta = ta.to(x.device)": lambda m, **_: None,
    "ta = ta.detach()": lambda m, **_: m.values.update(
        {c: v.detach() for c, v in m.values.items()}
    ),
    "ta.retain_grad('a')": lambda m, **_: None,
    "ta.grad('b').size()": lambda m, **_: None,
    "ta.grad_with_shape('c', [3]).size()": lambda m, **_: None,
}
FUNCTIONS = {
    call: define(
        "def program(ta: TensorArray, i: int, slots: list[int], rows: list[int],"
        " mask: list[bool], x: torch.Tensor):\n"
        f"    out = torch.zeros(0)\n    {call}\n    return ta, out\n"
    )
    for call in CALLS
}
indices = st.integers(-2, 6)
# The steps of rolled loops. Each has several calls, since each has to be compiled.
STEPS = [
    ("ta.append(x[0], mask[0])", "ta.write(i, x[0], mask[0])", "out = ta.slice(i, rows[0])"),
    ("ta.append(x[0], mask[0])", "out = ta[i]"),
    ("ta[i] = x[0]", "out = ta.read(i)"),
    ("ta.scatter(slots, x)", "out = ta.gather(slots)"),
]
STEP_FUNCTIONS = {
    calls: define(
        "def program(ta, inputs):\n    i, slots, rows, mask, x = inputs\n    "
        + "\n    ".join(calls)
        + "\n    return ta, (out * out).view(-1, 2).sum(0) + len(ta)\n"
    )
    for calls in STEPS
}


def one_per_row(strategy):
    return st.lists(strategy, min_size=ROWS, max_size=ROWS)


class Machine(RuleBasedStateMachine):
    @initialize(
        size=st.integers(0, 6),
        grows=st.booleans(),
        clears=st.booleans(),
        storage=st.sampled_from(["slots", "overwrite", "block"]),
    )
    def create(self, size, grows, clears, storage):
        overwrite, contiguous = storage == "overwrite", storage == "block"
        self.model, self.may_grow = Model(size, grows, clears, overwrite, contiguous), grows
        self.array = TensorArray(
            torch.float32, size, grows, clears, [ROWS], overwrite=overwrite, contiguous=contiguous
        )
        self.inputs, self.results = [], []

    @rule(
        call=st.sampled_from(list(CALLS)),
        scripted=st.booleans(),
        i=indices,
        slots=st.lists(indices, min_size=1, max_size=3),
        rows=one_per_row(indices),
        mask=one_per_row(st.booleans()),
    )
    def call(self, call, scripted, **arguments):
        x = arguments["x"] = torch.randn(len(arguments["slots"]), ROWS, requires_grad=True)
        function = torchscript.script(FUNCTIONS[call]) if scripted else FUNCTIONS[call]
        trial = self.model.copy()
        try:
            wanted = CALLS[call](trial.require(not trial.closed, "closed"), **arguments)
        except Refused as refusal:
            # A call with several bad slots may report any of them.
            several = "(out of range|already|cleared)"
            with raises(several if str(refusal) in several else str(refusal)):
                function(self.array, **arguments)
            return
        self.array, got = function(self.array, **arguments)
        if call.startswith(("ta.grad", "ta = ")):
            trial.grows = self.may_grow and call.startswith("ta = ")
        self.model = trial
        self.inputs.append(x)
        if call.startswith("out"):
            self.results.append((got, wanted))

    @rule(chance=st.integers(0, 9))
    def close_or_reload(self, chance):
        if chance == 9:
            self.array.close()
            self.model.closed = True
        elif chance > 6:
            self.array = by_pickle(self.array)
            CALLS["ta = ta.detach()"](self.model)

    @rule()
    def backward(self):
        floats = [pair for pair in self.results if pair[0].is_floating_point()]
        weights = [torch.randn_like(got) for got, _ in floats]
        anchor = torch.zeros((), requires_grad=True)

        def gradients(side):
            loss = sum((pair[side] * w).sum() for pair, w in zip(floats, weights)) + anchor
            return torch.autograd.grad(
                loss, [anchor, *self.inputs], retain_graph=True, materialize_grads=True
            )

        assert_close(gradients(0), gradients(1))

    @invariant()
    def agrees(self):
        assert self.array.closed == self.model.closed
        assert all(got.equal(wanted) for got, wanted in self.results)
        if not self.model.closed:
            assert (self.array.size(), len(self.array)) == (
                self.model.size,
                max(self.model.lengths()),
            )


def test_against_the_model():
    run_state_machine_as_test(
        Machine, settings=settings(SEEDED, max_examples=150, stateful_step_count=40)
    )


def two(strategy):
    return st.lists(strategy, min_size=2, max_size=2)


class LoopMachine(Machine):
    """Between the other calls, a rolled loop takes two steps. One that fails changes nothing."""

    @rule(
        calls=st.sampled_from(STEPS),
        i=two(indices),
        slots=two(two(indices)),
        rows=two(one_per_row(indices)),
        mask=two(one_per_row(st.booleans())),
    )
    def loop(self, calls, **arguments):
        if self.model.closed or self.array._core.view.options[4][6]:  # It retains gradients.
            return
        x, trial, wanted = torch.randn(2, 2, ROWS, requires_grad=True), self.model.copy(), []
        xs = *(torch.tensor(arguments[name]) for name in ("i", "slots", "rows", "mask")), x
        run = functools.partial(scan, STEP_FUNCTIONS[calls], self.array, xs, compile=True)
        try:
            for t in range(2):
                step = {"x": x[t], **{name: values[t] for name, values in arguments.items()}}
                *_, out = [CALLS[call](trial, **step) for call in calls]
                wanted.append((out * out).view(-1, 2).sum(0) + max(trial.lengths()))
        except Refused:  # A step with several faults may report any of them.
            with raises("(out of range|already|cleared)"):
                run()
            return
        got, wanted, self.model = run()[1], torch.stack(wanted), trial
        assert_close(got, wanted)
        self.inputs.append(x)
        self.results.append((got - got.detach(), wanted - wanted.detach()))


@pytest.mark.slow
@pytest.mark.parametrize("examples", [4, pytest.param(120, marks=pytest.mark.rotated(16))])
def test_rolled_loops_against_the_model(examples):
    options = {"max_examples": examples, "stateful_step_count": 25, "phases": [Phase.generate]}
    run_state_machine_as_test(LoopMachine, settings=settings(SEEDED, **options))


def use_if_loaded(load):
    """Damage may go unnoticed, as in a tensor's values, but what loads must be safe to use."""
    try:
        ta = load()
    except RuntimeError as error:
        assert "invalid state" in str(error)
        return
    x = torch.ones(2, requires_grad=True)
    uses = [
        lambda: ta[1:4],
        lambda: ta.append(x)[-1].sum().backward(),
        lambda: ta.read_rows([1, 3]),
        lambda: ta.gather([2]),
        lambda: ta.grad("loss")[:4],
        lambda: by_pickle(ta),
    ]
    for use in uses:
        with contextlib.suppress(RuntimeError, ValueError, IndexError, TypeError):
            use()


junk = st.one_of(st.none(), st.booleans(), st.integers(-3, 9), st.integers(), st.text(max_size=3))


def damaged(data, field):
    if isinstance(field, tuple) and field and data.draw(st.integers(0, 9)) < 9:
        n = data.draw(st.integers(0, len(field) - 1))
        return (*field[:n], damaged(data, field[n]), *field[n + 1 :])
    if not isinstance(field, (tuple, torch.Tensor)) or len(field) == 0:
        return data.draw(junk)
    n = data.draw(st.integers(0, len(field) - 1))
    if isinstance(field, tuple) or data.draw(st.booleans()):
        return field[:n]
    numbers = (
        st.integers(0, 255)
        if field.dtype == torch.uint8
        else st.integers(-2, 6) | st.integers(-(2**63), 2**63 - 1)
    )
    return field.index_fill(0, torch.tensor(n), data.draw(numbers))


@settings(SEEDED, max_examples=600)
@given(st.data(), st.booleans())
def test_damaged_states(data, contiguous):
    state = damaged(data, used_array(contiguous).__getstate__())
    use_if_loaded(lambda: loaded_from(state))


@settings(SEEDED, max_examples=50)
@given(st.floats(0, 0.98), st.booleans())
def test_truncated_files(fraction, contiguous):
    buffer = io.BytesIO()
    torch.save(used_array(contiguous), buffer)
    for saved, load in [
        (buffer.getvalue(), torch.load),
        (pickle.dumps(used_array(contiguous)), pickle.load),
    ]:
        with pytest.raises((RuntimeError, EOFError, OSError, ValueError, pickle.UnpicklingError)):
            load(io.BytesIO(saved[: int(fraction * len(saved))]))
