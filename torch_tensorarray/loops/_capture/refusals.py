"""Turns Dynamo's account of a failed trace into its cause, and the user's own lines."""

import re
from pathlib import Path

import torch

from .._errors import CANNOT_ROLL

_LIBRARIES = [f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/"]


def explain(error: Exception) -> str:
    text = str(error).partition("Set TORCHDYNAMO_VERBOSE")[0].strip()
    summary, _, source = text.partition("from user code:")
    if CANNOT_ROLL in summary:
        cause = summary.partition(CANNOT_ROLL)[2].splitlines()[0]
    elif "side effect" in summary.lower() or "mutat" in summary.lower():
        cause = (
            "the step has a side effect, which would happen once and not at every step; keep "
            "what changes, TensorArrays included, in the carry"
        )
    elif "data-dependent" in summary.lower() or "data dependent" in summary.lower():
        cause = "the step has a branch or a shape that depends on data; use torch.where"
    else:
        cause = f"the step could not be traced:\n{summary}"
    frames = re.split(r'\n(?= *File ")', source)
    users = [frame for frame in frames if not any(folder in frame for folder in _LIBRARIES)]
    return "\n".join([cause, *filter(str.strip, users)]).strip()
