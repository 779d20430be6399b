"""As a script: takes each private or deprecated API away from torch in turn, in a forked process.

Prints, as JSON, the features that each one's absence stopped. Any other outcome than the right
result or an error that names torch's version ends the script with a failure. Run it with
OMP_NUM_THREADS=1, since torch's threads do not survive a fork.
"""

import importlib
import json
import os
import pickle
import pkgutil
import sys
import traceback
import warnings

import torch
from torch.jit._trace import trace
from torch.testing import assert_close

X = torch.arange(4.0, requires_grad=True)


def eager_array(package):
    for contiguous in (False, True):
        array = package.TensorArray(size=4, contiguous=contiguous).unstack(X)
        assert pickle.loads(pickle.dumps(array))[:].tolist() == [x.item() for x in array]
        assert torch.autograd.grad(array.stack().square().sum(), X)[0].equal(2 * X)


def reverse(package):
    return lambda x: package.TensorArray(size=4).scatter(3 - x.long(), x).stack()


def total(package, compile):
    return lambda x: package.scan(lambda h, x: (h + x, None), x[0], x, compile=compile)[0]


def check_total(function):
    assert torch.autograd.grad(function(X), X)[0].tolist() == [2, 1, 1, 1]


def export(package):
    module = torch.nn.Module()
    module.forward = total(package, None)
    assert torch.export.export(module, (X.detach(),)).module()(X.detach()) == 6


FEATURES = {
    "plain loop": lambda package: check_total(total(package, False)),
    "rolled loop": lambda package: check_total(total(package, True)),
    "compiled array": lambda package: assert_close(
        torch.compile(reverse(package), backend="eager")(X), X.flip(0)
    ),
    "traced array": lambda package: assert_close(
        trace(reverse(package), X, check_trace=False)(X), X.flip(0)
    ),
    "exported loop": export,
}


def import_without(place):
    """Torch's own code goes on using the name, so it is gone only while the package looks."""
    module, _, path = place.partition(":")
    *parents, name = path.split(".")
    owner = pkgutil.resolve_name(f"{module}:{'.'.join(parents)}")
    if parents[:1] == ["classes"]:  # It makes its attributes on demand.
        owner, name = torch, "classes"
    kept = getattr(owner, name)
    delattr(owner, name)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        package = importlib.import_module("torch_tensorarray")
        package._torch.names.find(path.rpartition(".")[2].lstrip("_"))
        setattr(owner, name, kept)
        eager_array(package)
    return package


def stopped_features(place):
    package, stopped = import_without(place), []
    for name, feature in FEATURES.items():
        try:
            feature(package)
        except Exception as error:
            assert f"torch {torch.__version__} does not have" in str(error), (place, name)
            stopped.append(name)
    return stopped


def main():
    warnings.simplefilter("ignore")
    for place in os.environ["ALL_PLACES"].split():  # Loads torch's modules once for all.
        importlib.import_module(place.partition(":")[0])
    torch.compile(torch.sin, backend="aot_eager")(X.detach())
    for place in sys.argv[1:]:
        if (child := os.fork()) == 0:
            try:
                print(json.dumps([place, stopped_features(place)]), flush=True)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, place


if __name__ == "__main__":
    main()
