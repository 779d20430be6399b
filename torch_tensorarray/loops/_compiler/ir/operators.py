"""The one table of operators on single elements, for all targets, and the types that they take."""

import enum
import math

import torch

# Arithmetic is done in these types. A result is then rounded to its own.
REGISTER_DTYPES = {
    torch.bool: torch.bool,
    torch.uint8: torch.int32,
    torch.int8: torch.int32,
    torch.int16: torch.int32,
    torch.int32: torch.int32,
    torch.int64: torch.int64,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.complex64: torch.complex64,
    torch.complex128: torch.complex128,
}


class Cost(enum.IntEnum):
    """About how many simple instructions an operator takes."""

    FREE = 0
    SIMPLE = 1
    SLOW = 16
    ONE_LANE = 64  # The CPU has no vector form of it.


class Op(enum.Enum):
    """Its C++, with the functions of csrc/prelude, and its cost.

    All operands have one register type, except a condition, an index, and what is copied.
    Integer arithmetic wraps around.
    """

    COPY = "{0}", Cost.FREE  # It converts to the result's type.
    NEG = "negated({0})"
    ABS = "abs({0})"
    ADD = "plus({0}, {1})"
    SUB = "minus({0}, {1})"
    MUL = "times({0}, {1})"
    MAXIMUM = "maximum({0}, {1})"
    MINIMUM = "minimum({0}, {1})"
    WHERE = "where({0}, {1}, {2})"
    LT = "{0} < {1}"
    LE = "{0} <= {1}"
    EQ = "{0} == {1}"
    NE = "{0} != {1}"

    # For integers and bools.
    AND = "{0} & {1}"
    OR = "{0} | {1}"
    XOR = "{0} ^ {1}"

    # For integers. A shift's count must be less than the type's width.
    SHIFT_LEFT = "shifted_left({0}, {1})"
    SHIFT_RIGHT = "{0} >> {1}"
    QUOTIENT = "quotient({0}, {1})", Cost.SLOW
    MODULO = "modulo({0}, {1})", Cost.SLOW

    # For floating point.
    COPYSIGN = "copysign({0}, {1})"
    CEIL = "ceil({0})"
    FLOOR = "floor({0})"
    ROUND = "nearbyint({0})"
    TRUNC = "trunc({0})"
    DIV = "{0} / {1}", Cost.SLOW
    ATAN = "atan({0})", Cost.SLOW
    COS = "cos({0})", Cost.SLOW
    ERF = "erf({0})", Cost.SLOW
    EXP = "exp({0})", Cost.SLOW
    EXPM1 = "expm1({0})", Cost.SLOW
    LOG = "log({0})", Cost.SLOW
    LOG1P = "log1p({0})", Cost.SLOW
    SIGMOID = "sigmoid({0})", Cost.SLOW
    SIN = "sin({0})", Cost.SLOW
    SQRT = "sqrt({0})", Cost.SLOW
    TANH = "tanh({0})", Cost.SLOW
    ACOS = "acos({0})", Cost.ONE_LANE
    ACOSH = "acosh({0})", Cost.ONE_LANE
    ASIN = "asin({0})", Cost.ONE_LANE
    ASINH = "asinh({0})", Cost.ONE_LANE
    ATAN2 = "atan2({0}, {1})", Cost.ONE_LANE
    ATANH = "atanh({0})", Cost.ONE_LANE
    COSH = "cosh({0})", Cost.ONE_LANE
    ERFC = "erfc({0})", Cost.ONE_LANE
    EXP2 = "exp2({0})", Cost.ONE_LANE
    FMOD = "fmod({0}, {1})", Cost.ONE_LANE
    HYPOT = "hypot({0}, {1})", Cost.ONE_LANE
    LGAMMA = "lgamma({0})", Cost.ONE_LANE
    LOG10 = "log10({0})", Cost.ONE_LANE
    LOG2 = "log2({0})", Cost.ONE_LANE
    POW = "pow({0}, {1})", Cost.ONE_LANE
    SINH = "sinh({0})", Cost.ONE_LANE
    TAN = "tan({0})", Cost.ONE_LANE

    # From complex numbers to their parts, and back.
    REAL = "{0}.real", Cost.FREE
    IMAG = "{0}.imag", Cost.FREE
    COMPLEX = "pair({0}, {1})", Cost.FREE

    # These three are statements. `Map` says what they do.
    GATHER = "gather"
    SCATTER = "scatter"
    CHECK = "check"

    def __init__(self, code: str, cost: Cost = Cost.SIMPLE) -> None:
        self.code, self.cost = code, cost


FOR_COMPLEX = {Op[name] for name in "COPY NEG ADD SUB MUL WHERE EQ NE REAL IMAG".split()}
FOR_COMPLEX |= {Op.COMPLEX, Op.GATHER, Op.SCATTER}


def result_dtype(op: Op, operands: torch.dtype) -> torch.dtype:
    if op in (Op.LT, Op.LE, Op.EQ, Op.NE):
        return torch.bool
    if op in (Op.REAL, Op.IMAG):
        return operands.to_real()
    return operands.to_complex() if op is Op.COMPLEX else operands


def identity(combine: Op, dtype: torch.dtype) -> float:
    """What a reduction by that operator starts from."""
    if combine in (Op.ADD, Op.MUL):
        return int(combine is Op.MUL)
    if dtype.is_floating_point:
        return -math.inf if combine is Op.MAXIMUM else math.inf
    return torch.iinfo(dtype).min if combine is Op.MAXIMUM else torch.iinfo(dtype).max
