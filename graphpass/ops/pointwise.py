"""Pointwise ops compute each output element from the input elements at the same position."""

UNARY = frozenset(
    """
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish Identity LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
    """.split()
)
"""The ops with one input, whose type and shape the result has."""

ARITHMETIC = frozenset(
    """
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow PRelu Sub
    Sum Xor
    """.split()
)
"""Inputs are broadcast; the result has the type of the first."""

PREDICATES = frozenset(
    {"Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"}
)
"""Inputs are broadcast; the result is bool."""
