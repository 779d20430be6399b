"""The refusals that several stages share."""

CANNOT_ROLL = "The loop cannot be rolled: "


def too_large(error: RuntimeError, steps: int) -> RuntimeError:
    """For a failure to allocate room for every step. Its type stays, as programs may catch that."""
    return type(error)(
        f"The loop is too large: the results of {steps} steps do not fit in memory ({error})"
    )


def only_first_derivatives(cause: str) -> str:
    return (
        f"{CANNOT_ROLL}a step that {cause} has only first derivatives by backward, and no "
        "create_graph, batched gradients, forward mode or torch.func; use compile=False"
    )
