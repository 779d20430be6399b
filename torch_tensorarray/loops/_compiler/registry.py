"""Names plans and opaque functions, because their operators can take only plain arguments.

A name does not keep its plan alive. Whatever may still call the operator has to.
"""

import hashlib
import itertools
import weakref
from typing import Any

from .._isolation import compiling_lock

_plans: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def register(plan: object, description: str) -> str:
    """Returns a name that no other plan has.

    It follows from `description`, so that Inductor's cache knows a graph again in the next process.
    Plans are never shared by it: no text says all that an operator in a step may do.
    """
    digest = hashlib.sha256(description.encode()).hexdigest()[:32]
    with compiling_lock:
        key = next(key for n in itertools.count() if (key := f"{digest}-{n}") not in _plans)
        _plans[key] = plan
    return key


def find_plan(key: str) -> Any:
    plan = _plans.get(key)
    if plan is None:
        raise RuntimeError(
            "invalid state: a rolled loop came from a cache or a file, but its plan lives in the "
            "process that traced it; use torch.export to save a loop"
        )
    return plan
