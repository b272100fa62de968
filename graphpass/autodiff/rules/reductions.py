"""The gradients of reductions, softmaxes and normalizations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphpass.autodiff.tape import Backward, Gradient, GradientRule, NoRuleError, Traced


def _axes(s: Backward) -> list[int]:
    if s.node.op_type.startswith("Global"):
        return list(range(2, len(s.shape())))
    given = s.constant_ints(1) if s.optional(1) else []
    return given or ([] if s.attribute("noop_with_empty_axes") else list(range(len(s.shape()))))


def _with_axes(s: Backward, result: Traced) -> Traced:
    """Return a result or its gradient, with the reduced axes in place."""
    return (
        result if s.attribute("keepdims", 1) or not _axes(s) else result.op("Unsqueeze", _axes(s))
    )


def _reduction(formula: Callable[[Backward, Traced, Callable[[], Traced]], Traced]) -> GradientRule:
    """The formula takes the gradient, and what gives the result, both with the axes in place."""
    return lambda s, index: formula(s, _with_axes(s, s.g), lambda: _with_axes(s, s.y))


def _mean(s: Backward, g: Traced, y: Callable[[], Traced]) -> Traced:
    count = s.sizes().pick(_axes(s)).op("ReduceProd", keepdims=0)
    return (g / count.cast_like(g)).op("Expand", s.sizes())


def _extremum(s: Backward, g: Traced, y: Callable[[], Traced]) -> Traced:
    """Elements that tie share the gradient equally."""
    hits = s.x.op("Equal", y()).cast_like(g)
    return g * hits / hits.sum(_axes(s))


def _product(s: Backward, g: Traced, y: Callable[[], Traced]) -> Traced:
    is_zero = s.x.op("Equal", 0)
    nonzero, zeros = s.x.unless(is_zero, 1), is_zero.cast_like(g)
    others = nonzero.op("ReduceProd", _axes(s), noop_with_empty_axes=1) / nonzero
    return (g * others).where(zeros.sum(_axes(s)).op("Equal", zeros))


def _softmax(s: Backward, index: int) -> Traced:
    return s.y * (s.g - (s.g * s.y).sum([s.attribute("axis", -1)]))


def _log_softmax(s: Backward, index: int) -> Traced:
    return s.g - s.y.op("Exp") * s.g.sum([s.attribute("axis", -1)])


def _normalized(
    s: Backward, index: int, axes: Sequence[int], gain: Traced, centres: bool = True
) -> Traced:
    """Return the gradient of the input, or what sums to that of the gain or of the bias.

    The statistics are computed again, which fuses, so that only the input is saved.
    """
    if index == 2:
        return s.g
    x = s.x - s.x.mean(axes) if centres else s.x
    inverse: Traced = (
        ((x * x).mean(axes) + s.float_attribute("epsilon")).op("Sqrt").op("Reciprocal")
    )
    normal: Traced = x * inverse
    if index == 1:
        return s.g * normal
    g = s.g * gain
    return ((g - g.mean(axes) if centres else g) - normal * (g * normal).mean(axes)) * inverse


def _layer_norm(s: Backward, index: int) -> Gradient:
    rank = len(s.shape())
    axes = range(s.attribute("axis", -1) % rank - rank, 0)
    result = _normalized(s, index, axes, s.input(1), s.node.op_type == "LayerNormalization")
    return s.broadcast(result) if index else result


def _by_channel(s: Backward, vector: Traced) -> Traced:
    rank = len(s.shape())
    return vector.op("Unsqueeze", list(range(1, rank - 1))) if rank > 2 else vector


def over_channels(s: Backward, g: Traced) -> Traced:
    return g.sum([0, *range(2, len(s.shape()))], keepdims=0)


def _instance_norm(s: Backward, index: int) -> Traced:
    result = _normalized(s, index, range(2, len(s.shape())), _by_channel(s, s.input(1)))
    return over_channels(s, result) if index else result


def _batch_norm(s: Backward, index: int) -> Traced:
    if s.attribute("training_mode"):
        raise NoRuleError("training mode")
    gain, mean, variance = s.input(1), s.input(3), s.input(4)
    inverse: Traced = (variance + s.float_attribute("epsilon")).op("Sqrt").op("Reciprocal")
    if index == 0:
        return s.g * _by_channel(s, gain * inverse)
    if index in (2, 3):
        return over_channels(s, s.g) * (1 if index == 2 else -(gain * inverse))
    of_gain = over_channels(s, s.g * (s.x - _by_channel(s, mean))) * inverse
    return of_gain if index == 1 else of_gain * gain * inverse * inverse * -0.5


RULES: dict[str, GradientRule] = {
    **dict.fromkeys(["GlobalAveragePool", "ReduceMean"], _reduction(_mean)),
    **dict.fromkeys(["GlobalMaxPool", "ReduceMax", "ReduceMin"], _reduction(_extremum)),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], _layer_norm),
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "LogSoftmax": _log_softmax,
    "ReduceL1": _reduction(lambda s, g, y: g * s.x.op("Sign")),
    "ReduceL2": _reduction(lambda s, g, y: (g / y()).where(y() > 0) * s.x),
    "ReduceLogSum": _reduction(lambda s, g, y: (g / y().op("Exp")).op("Expand", s.sizes())),
    "ReduceLogSumExp": _reduction(lambda s, g, y: g * (s.x - y()).op("Exp")),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(lambda s, g, y: g.op("Expand", s.sizes())),
    "ReduceSumSquare": _reduction(lambda s, g, y: g * s.x * 2),
    "Softmax": _softmax,
}
