"""The activations, as run-time parameters of one formula, so that a kernel is compiled once for all of them.

An `activation` is (minimum, maximum, gate_slope). With x clamped to [minimum, maximum], its value is
x * min(1, 1 + gate_slope * (x - 3)). The tuple (minimum,) compiles to a cheaper kernel, for ReLU or no activation.
"""

import math

import triton
import triton.language as tl

ACTIVATION_PARAMETERS = {
    "none": (-math.inf, math.inf, 0.0),
    "relu": (0.0, math.inf, 0.0),
    "relu6": (0.0, 6.0, 0.0),
    "hardswish": (-3.0, math.inf, 1 / 6),
}


@triton.jit
def _compute_gate(values: tl.tensor, gate_slope: float) -> tl.tensor:
    return values * gate_slope + (1 - 3 * gate_slope)


@triton.jit
def apply_norm_activation(values: tl.tensor, scale: tl.tensor, shift: tl.tensor, activation: tl.tuple) -> tl.tensor:
    activated = tl.maximum(values.to(tl.float32) * scale + shift, activation[0], tl.PropagateNan.ALL)
    if len(activation) > 1:
        activated = tl.minimum(activated, activation[1], tl.PropagateNan.ALL)
        activated *= tl.minimum(_compute_gate(activated, activation[2]), 1.0)
    return activated


@triton.jit
def backpropagate_activation(
    upstream: tl.tensor, values: tl.tensor, scale: tl.tensor, shift: tl.tensor, activation: tl.tuple
) -> tl.tensor:
    """Return the gradient of `values * scale + shift`, given `upstream`, the gradient of its activation."""
    normalised = values * scale + shift
    gradient = tl.where(normalised <= activation[0], 0.0, upstream)
    if len(activation) > 1:
        gate = _compute_gate(normalised, activation[2])
        derivative = tl.where(gate < 1, gate + normalised * activation[2], 1.0)
        gradient = tl.where(normalised >= activation[1], 0.0, gradient * derivative)
    return gradient
