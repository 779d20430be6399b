"""The refusals that several stages share."""

CANNOT_ROLL = "The loop cannot be rolled: "
NO_TRANSFORMS = "it has no forward mode and no torch.func; use compile=False"


def too_large(error: RuntimeError, steps: int) -> RuntimeError:
    """For a failure to allocate room for every step. Its type stays, as programs may catch that."""
    return type(error)(
        f"The loop is too large: the results of {steps} steps do not fit in memory ({error})"
    )
