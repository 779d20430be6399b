"""How each stage starts its refusal."""

CANNOT_ROLL = "The loop cannot be rolled: "
