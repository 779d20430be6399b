"""A dropout that drops nothing returns its very input. Dynamo's example of that is a copy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Whether each is training by default.
NAMES = dict.fromkeys("dropout dropout1d dropout2d dropout3d feature_dropout".split(), True)
NAMES |= dict.fromkeys("alpha_dropout feature_alpha_dropout".split(), False)


@torch.compiler.assume_constant_result
def _default_of(name: str) -> bool | None:
    return NAMES.get(name)


def input_if_idle(function: Callable[..., object], args: Any, kwargs: Any) -> Tensor | None:
    if (default := _default_of(getattr(function, "__name__", ""))) is None:
        return None
    options = {**dict(zip(("input", "p", "training"), args)), **(kwargs or {})}
    p, training = options.get("p", 0.5), options.get("training", options.get("train", default))
    if isinstance(p, Tensor) or isinstance(training, Tensor) or not 0 <= p <= 1:
        return None
    return options.get("input") if not training or p == 0 else None
