"""The activations and their derivatives, on vectors. All except hard swish are `clamp(value * gain + offset)`."""

import math
from typing import Any

import numpy as np

from pipeline.engines.cpu.arguments import View
from pipeline.engines.cpu.compilation import jit_inlined
from pipeline.engines.cpu.simd import clamp, fma, select_below, splat, splat_bits

HARDSIGMOID_GAIN, HARDSIGMOID_OFFSET = 1 / 6, 0.5  # these are folded into a view's scale and shift
_UNLIMITED = -math.inf, math.inf
_LIMITS = {"none": _UNLIMITED, "relu": (0, math.inf), "relu6": (0, 6), "hardsigmoid": (0, 1), "hardswish": _UNLIMITED}
ACTIVATION_FIELDS = {  # of a `View`
    name: dict(zip(("minimum", "maximum"), np.array(limits, np.float32).view(np.int32).tolist(), strict=True))
    | {"is_hardsigmoid": name == "hardsigmoid", "is_hardswish": name == "hardswish"}
    for name, limits in _LIMITS.items()
}


@jit_inlined
def activate(view: View, value: Any) -> Any:
    if view.is_hardswish:
        return value * clamp(fma(value, splat(HARDSIGMOID_GAIN), splat(HARDSIGMOID_OFFSET)), splat(0), splat(1))
    return clamp(value, splat_bits(view.minimum), splat_bits(view.maximum))


@jit_inlined
def backpropagate(view: View, value: Any, gradient: Any) -> Any:
    """Return `gradient` times the derivative at `value`."""
    if view.is_hardswish:
        slope = select_below(value, splat(3), fma(value, splat(1 / 3), splat(0.5)), splat(1))
        return select_below(splat(-3), value, gradient * slope, splat(0))
    gradient = select_below(value, splat_bits(view.maximum), gradient, splat(0))
    return select_below(splat_bits(view.minimum), value, gradient, splat(0))
