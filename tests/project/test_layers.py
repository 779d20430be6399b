"""Imports point one way, between layers and between files."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

import torch_tensorarray

ROOT = Path(torch_tensorarray.__file__).parent
# From the bottom. A module belongs to the longest name that it starts with.
LAYERS = [
    "_version _torch",
    "_native",
    "_tracing",
    "tensor_array memory",
    "loops._errors loops._isolation loops._retracing loops._segments loops._trees",
    "loops._step",
    "loops._compiler",
    "loops._runtime",
    "loops._primitive",
    "loops._plain loops._carry",
    "loops._capture",
    "loops",
    "loops._roll",
    "loops._freeze",
    "_self_check __main__",
]


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in ROOT.rglob("*.py") if "lib" not in path.parts[-3:]}


def imports_of(module):
    """The package's own modules, also those that a function imports, but not for types alone."""
    path = MODULES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    source = re.sub(r"if TYPE_CHECKING:\n    from .*", "if False:\n    pass", path.read_text())
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                found = f"{base}.{alias.name}" if f"{base}.{alias.name}" in MODULES else base
                if found != module and found in MODULES:
                    yield found


def level_of(module):
    name = module.partition(".")[2] + "."
    levels = {own: n for n, layer in enumerate(LAYERS) for own in layer.split()}
    fitting = [own for own in levels if name.startswith(own + ".")]
    return levels[max(fitting, key=len)] if fitting else levels["loops._freeze"]


def test_no_layer_imports_a_higher_one():
    pairs = [(module, other) for module in MODULES for other in imports_of(module)]
    assert [pair for pair in pairs if level_of(pair[0]) < level_of(pair[1])] == []


def test_no_import_circle():
    graph = {module: set(imports_of(module)) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("layer", ["_step", "_compiler", "_runtime", "_primitive"])
def test_only_capture_knows_dynamos_graphs(layer):
    sources = [path.read_text() for path in (ROOT / "loops" / layer).rglob("*.py")]
    words = "example_value", "comptime", "dynamo_frame", "dynamo_bypassing_wrapper"
    assert sources and not [word for word in words for source in sources if word in source]
