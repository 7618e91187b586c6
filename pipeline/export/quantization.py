"""The int8 parameters of a folded model, and the simulation of its int8 arithmetic. Every format uses both."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.architecture.graph import Graph, NodeType
from pipeline.export.folding import FoldedModel, compute_logits

LEVEL_COUNT = 256
MIN_RANGE_WIDTH = 1e-2  # runtimes limit the ratio of two tensors' scales
MAX_BIAS = 2**30  # leaves half of an int32 accumulator for the products
PIXEL_RANGE, PROBABILITY_RANGE = (0.0, 255.0), (0.0, 255 / 256)
FIXED_RANGES = dict.fromkeys([NodeType.INPUT, NodeType.CAST], PIXEL_RANGE)
FIXED_RANGES |= dict.fromkeys([NodeType.SIGMOID, NodeType.SOFTMAX], PROBABILITY_RANGE)


class QuantizationScheme(NamedTuple):
    """The constraints of a runtime."""

    max_weight: int  # the largest magnitude of a weight, except a depthwise one
    range_preserving_types: frozenset[NodeType]  # whose inputs and output must have one scale and zero point


class QuantizedModel(NamedTuple):
    """A model with float weights, and the real interval that the 256 levels of each node's output cover."""

    folded: FoldedModel
    scheme: QuantizationScheme
    ranges: Tensor  # node count x 2


class QuantizedArray(NamedTuple):
    """The real values are `scales * (values - zero_point)`, with one scale or one for each index of axis 0."""

    values: np.ndarray
    scales: np.ndarray
    zero_point: int = 0


def find_range_groups(graph: Graph, scheme: QuantizationScheme) -> list[int]:
    """Return for each node the lowest index among the nodes that must have its range."""
    groups = list(range(len(graph)))
    for index, node in enumerate(graph):
        if node.kind in scheme.range_preserving_types:
            merged = {groups[member] for member in (index, *node.inputs)}
            groups = [min(merged) if group in merged else group for group in groups]
    return groups


def _round_straight_through(values: Tensor) -> Tensor:
    return values + (values.round() - values).detach()


def compute_affine_parameters(ranges: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scales and the unsigned zero points for `ranges`, which are widened to include 0."""
    low, high = ranges[..., 0].clamp(max=0), ranges[..., 1].clamp(min=0)
    scales = (high - low).clamp(min=MIN_RANGE_WIDTH) / (LEVEL_COUNT - 1)
    return scales, _round_straight_through(-low / scales)


def quantize_constant(values: Tensor) -> QuantizedArray:
    """Quantize the operand of an elementwise node to uint8."""
    scale, zero_point = compute_affine_parameters(torch.stack(values.aminmax()))
    levels = ((values / scale).round() + zero_point).clamp(0, LEVEL_COUNT - 1)
    return QuantizedArray(levels.byte().numpy(), scale.reshape(1).numpy(), int(zero_point))


def _compute_weight_scales(model: QuantizedModel, index: int, input_scale: Tensor) -> Tensor:
    kind, weight, bias = model.folded.graph[index].kind, model.folded.weights[index], model.folded.biases[index]
    scales = weight.abs().amax((1, 2, 3)) / (127 if kind is NodeType.DEPTHWISE else model.scheme.max_weight)
    scales = torch.maximum(scales, bias.abs() / (input_scale * MAX_BIAS))
    scales = scales.clamp(min=1e-6 * scales.max().item() or 1e-6)  # the weights of a dead channel are nearly 0
    # One scale for a dense node saves 8 bytes of RAM and of flash for each channel.
    return (scales.amax(0, keepdim=True) if kind is NodeType.DENSE else scales).detach()


def quantize_weights(model: QuantizedModel, index: int) -> tuple[QuantizedArray, QuantizedArray]:
    """Return the int8 weight and the int32 bias of the weighted node `index`."""
    input_scale = compute_affine_parameters(model.ranges[model.folded.graph[index].inputs[0]])[0]
    scales = _compute_weight_scales(model, index, input_scale)
    weight = (model.folded.weights[index] / scales.view(-1, 1, 1, 1)).round().to(torch.int8)
    bias = (model.folded.biases[index] / (scales * input_scale)).round().int()
    return QuantizedArray(weight.numpy(), scales.numpy()), QuantizedArray(bias.numpy(), (scales * input_scale).numpy())


def simulate_weights(model: QuantizedModel) -> FoldedModel:
    """Return the model with each weight rounded to its int8 level. Gradients pass straight through the rounding."""
    graph, weights, biases = model.folded
    input_scales, rounded = compute_affine_parameters(model.ranges)[0], dict(weights)
    for index in biases:
        scales = _compute_weight_scales(model, index, input_scales[graph[index].inputs[0]]).view(-1, 1, 1, 1)
        rounded[index] = _round_straight_through(weights[index] / scales) * scales
    return FoldedModel(graph, rounded, biases)


def simulate_logits(model: QuantizedModel, images: Tensor) -> Tensor:
    """Return the logits with the weights and every node's output rounded to their int8 levels."""
    scales, zero_points = (values.tolist() for values in compute_affine_parameters(model.ranges))

    def round_output(index: int, values: Tensor) -> Tensor:
        if FIXED_RANGES.get(model.folded.graph[index].kind) == PIXEL_RANGE:
            return values
        return torch.fake_quantize_per_tensor_affine(values, scales[index], int(zero_points[index]), 0, LEVEL_COUNT - 1)

    return compute_logits(simulate_weights(model), images, round_output)
