"""Turns a case recorded from TensorFlow into a function that every mode can run."""

import itertools
import json
import linecache
from pathlib import Path

import torch
from modes import raises
from torch.testing import assert_close

from torch_tensorarray import TensorArray

PHRASES = {
    "closed": "closed",
    "out_of_range": "out of range",
    "already_written": "already written",
    "already_read": "already read",
    "cleared": "cleared",
    "unwritten": "never written",
    "unknown_shape": "not fully defined",
    "shape": "shape mismatch",
    "dtype": "dtype mismatch",
    "length": "length mismatch",
    "scalar": "scalar",
}
_serial = itertools.count()


def load_cases(path=None):
    lines = Path(path or Path(__file__).with_name("cases.jsonl")).read_text().splitlines()
    return [json.loads(line) for line in lines]


def uses_gradient_array(case):
    return any("on" in step for step in case["steps"])


def _integers(values):
    return str(values) if values else "torch.jit.annotate(list[int], [])"


def _keywords(options):
    spelled = {name: repr(value) for name, value in options.items()}
    spelled["dtype"] = f"torch.{options['dtype']}"
    if options["element_shape"] is not None:
        spelled["element_shape"] = _integers(options["element_shape"])
    return ", ".join(f"{name}={value}" for name, value in spelled.items())


def _arguments(step, value):
    arguments = [str(step["index"])] if "index" in step else []
    if "indices" in step:
        arguments.append(_integers(step["indices"]))
    if "value" in step:
        arguments.append(value)
    if step["op"] == "split":
        arguments.append(_integers(step["lengths"]))
    return arguments


class Methods:
    """Spells a case with the public class."""

    @staticmethod
    def create(options):
        return f"ta = TensorArray({_keywords(options)})"

    @staticmethod
    def step(step, value):
        array = "ta"
        if "on" in step:
            source = step["on"].removeprefix("grad:")
            array = f"ta.grad('{source}')"
            if "prepend" in step:
                array = f"ta.grad_with_shape('{source}', {_integers(step['prepend'])})"
        return [f"{array}.{step['op']}({', '.join(_arguments(step, value))})"]


class TensorIndices(Methods):
    """Spells a case with the public class, and every index as a tensor."""

    @staticmethod
    def step(step, value):
        indices = {
            key: f"torch.tensor({step[key]}).long()" for key in ("index", "indices") if key in step
        }
        return Methods.step({**step, **indices}, value)


class Operators:
    """Spells a case with torch.ops.tensorarray, which also gives concat's lengths."""

    @staticmethod
    def create(options):
        return f"ta, flow = torch.ops.tensorarray.create({_keywords(options)})"

    @staticmethod
    def step(step, value):
        ops, op, handle = "torch.ops.tensorarray", step["op"], "ta"
        if "on" in step:
            source = step["on"].removeprefix("grad:")
            handle = f"{ops}.grad(ta, flow, '{source}')[0]"
            if "prepend" in step:
                handle = f"ta.grad_with_shape('{source}', {_integers(step['prepend'])})"
        arguments = _arguments(step, value)
        if op == "close":
            return [f"{ops}.close({handle})"]
        if op == "stack":
            op, arguments = "gather", [f"torch.arange({ops}.size({handle}, flow))"]
        if op == "unstack":
            rows = (step["value"]["shape"] or [0])[0]
            op, arguments = "scatter", [_integers(list(range(rows))), value]
        call = f"{ops}.{op}({', '.join([handle, *arguments, 'flow'])})"
        if op != "concat":
            return [call]
        lengths = "torch.jit.annotate(list[int], lengths.tolist())"
        check = f"assert {lengths} == {_integers(step.get('lengths'))}"
        return [f"joined, lengths = {call}", check, "joined"]


def define(source, name="program"):
    """Executes `source` so that TorchScript and Dynamo can find its text."""
    filename = f"<generated {next(_serial)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    scope = {"torch": torch, "TensorArray": TensorArray, "__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    return scope[name]


def _program(lines, steps, first_value, spelling, parameters=""):
    """`program(values)` returns the tensors that `steps` read, and the sizes that they ask for."""
    lines = ["results: list[torch.Tensor] = []", "sizes: list[int] = []", *lines]
    position = itertools.count(first_value)
    for step in steps:
        value = f"values[{next(position)}]" if "value" in step else None
        *before, last = spelling.step(step, value)
        if "result" in step:
            last = f"{'sizes' if step['op'] == 'size' else 'results'}.append({last})"
        lines += [*before, last]
    body = "".join(f"    {line}\n" for line in [*lines, "return results, sizes"])
    return define(f"def program({parameters}values: list[torch.Tensor]):\n{body}")


def built_inside(mode, spelling=Methods):
    """Runs a case as one function, which makes the array."""

    def run(options, steps, values):
        return mode(_program([spelling.create(options)], steps, 0, spelling))(values)

    return run


def passed_in(mode):
    """Runs a case's first and last third eagerly, and passes the array to `mode` for the middle."""

    def run(options, steps, values):
        array = TensorArray(**{**options, "dtype": getattr(torch, options["dtype"])})
        first, last = len(steps) // 3, len(steps) - len(steps) // 3
        if steps and "error" in steps[-1]:
            last = len(steps)
        results, sizes = [], []
        for start, stop in [(0, first), (first, last), (last, len(steps))]:
            used = sum("value" in step for step in steps[:start])
            part = _program([], steps[start:stop], used, Methods, "ta: TensorArray, ")
            new_results, new_sizes = (mode(part) if start == first else part)(array, values)
            results += new_results
            sizes += new_sizes
        return results, sizes

    return run


def replay(case, run, device, **more_options):
    """Checks every value, gradient and error of `case` exactly."""
    options = {**case["options"], **more_options}

    def decode(tensor):
        data = tensor["data"]
        if "imag" in tensor:
            data = list(map(complex, data, tensor["imag"]))
        dtype = getattr(torch, tensor.get("dtype", options["dtype"]))
        return torch.tensor(data, dtype=dtype, device=device).reshape(tensor["shape"])

    def assert_equal(got, recorded):
        assert_close(got, decode(recorded), rtol=0, atol=0)

    steps = case["steps"]
    writes = [step for step in steps if "value" in step]
    values = [decode(step["value"]).requires_grad_("value_grad" in step) for step in writes]
    with device:  # Zeros that are read before the first write are on the default device.
        if steps and "error" in steps[-1]:
            with raises(PHRASES[steps[-1]["error"]]):
                run(options, steps, values)
            steps = steps[:-1]
        results, sizes = run(options, steps, values)

    reads = [step for step in steps if "result" in step and step["op"] != "size"]
    assert list(sizes) == [step["result"] for step in steps if step["op"] == "size"]
    sinks = []
    for step, result in zip(reads, results, strict=True):
        assert_equal(result, step["result"])
        if "cotangent" in step and result.requires_grad:
            sinks.append((result, decode(step["cotangent"])))
    if sinks:
        torch.autograd.backward(*zip(*sinks, strict=True))
    for step, value in zip(writes, values, strict=True):
        assert_equal(value, step["value"])
        if "value_grad" in step:
            gradient = torch.zeros_like(value) if value.grad is None else value.grad
            assert_equal(gradient, step["value_grad"])
