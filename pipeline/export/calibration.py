"""Post-training quantization: channel equalization, the tensors' ranges and bias correction, from sample images."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.architecture.graph import Graph, NodeType, list_consumers
from pipeline.export.folding import FoldedModel, compute_logits
from pipeline.export.quantization import (
    FIXED_RANGES,
    QuantizationScheme,
    QuantizedModel,
    compute_affine_parameters,
    find_range_groups,
    simulate_weights,
)

BATCH_SIZE = 32
HISTOGRAM_BINS = 1024
RANGE_FRACTIONS = torch.logspace(0, -1, 16)  # of the minimum and of the maximum: the candidate ends of a range
SIGMOID_INPUT_LIMIT = 7.0  # beyond which its int8 output is constant
MAX_EQUALIZATION_FACTOR = 256.0
MAX_DENSE_ROW_RATIO = 2.0  # of the largest weight of an equalized row, to the median over the rows


class _ChannelStatistics(NamedTuple):
    minima: Tensor
    maxima: Tensor
    means: Tensor


def _is_hardswish_input(graph: Graph, consumers: list[int]) -> bool:
    """Whether a node's `consumers` are a clipped gate, and the node's product with that gate."""
    if len(consumers) != 2:
        return False
    gate, product = (graph[index] for index in consumers)
    return gate.clip_limit is not None and product.kind is NodeType.MULTIPLY and product.inputs[1] == consumers[0]


def _observe_outputs(model: FoldedModel, images: Tensor, observe: Callable[[int, Tensor], None]) -> None:
    """Call `observe` with each node's index and output, clipped to the interval that its consumers distinguish."""
    graph, consumer_lists = model.graph, list_consumers(model.graph)

    def observe_output(index: int, values: Tensor) -> Tensor:
        first = (consumers := consumer_lists[index])[0]
        if [graph[consumer].kind for consumer in consumers] == [NodeType.SIGMOID]:
            values = values.clamp(-SIGMOID_INPUT_LIMIT, SIGMOID_INPUT_LIMIT)
        elif _is_hardswish_input(graph, consumers):  # below this minimum, the gate is 0
            weight = model.weights[first].view(-1, 1, 1)
            values = values.maximum(-model.biases[first].view(-1, 1, 1) / weight if first in model.biases else -weight)
        observe(index, values)
        return values

    for batch in images.split(BATCH_SIZE):
        compute_logits(model, batch, observe_output)


def _measure_channels(model: FoldedModel, images: Tensor) -> dict[int, _ChannelStatistics]:
    rows = defaultdict(list)

    def record_batch(index: int, values: Tensor) -> None:
        pixels = values.permute(0, 2, 3, 1).flatten(0, 2)
        rows[index].append(torch.stack([pixels.amin(0), pixels.amax(0), pixels.mean(0)]))

    _observe_outputs(model, images, record_batch)
    columns = {index: torch.stack(batches, 1) for index, batches in rows.items()}
    return {i: _ChannelStatistics(low.amin(0), high.amax(0), mean.mean(0)) for i, (low, high, mean) in columns.items()}


def _equalize_channels(model: FoldedModel, statistics: dict[int, _ChannelStatistics]) -> FoldedModel:
    """Scale up the small channels of the tensors that only depthwise nodes read, and update `statistics`.

    A tensor has one range for all channels. A depthwise node has a scale for each, so it undoes the factors exactly.
    """
    graph, consumer_lists = model.graph, list_consumers(model.graph)
    weights, biases = dict(model.weights), dict(model.biases)
    for index in model.biases:
        members, consumers = [index], consumer_lists[index]
        if _is_hardswish_input(graph, consumers):
            gate, product = consumers
            members, consumers = [index, product], [gate, *consumer_lists[product]]
        pads = [consumer for consumer in consumers if graph[consumer].kind is NodeType.ZERO_PAD]
        members += pads
        consumers = [consumer_lists[consumer][0] if consumer in pads else consumer for consumer in consumers]
        has_upper_limit = graph[index].clip_limit not in (None, torch.inf)
        if has_upper_limit or any(graph[consumer].kind is not NodeType.DEPTHWISE for consumer in consumers):
            continue
        # Negative values are scaled up half as far, so that two thirds of the levels remain for positive ones.
        extents = torch.maximum(-2 * statistics[index].minima, statistics[index].maxima).clamp(min=1e-6)
        factors = (extents.max() / extents).clamp(max=MAX_EQUALIZATION_FACTOR)
        if graph[index].kind is NodeType.DENSE:  # whose weights share a scale, which a nearly dead channel would set
            magnitudes = weights[index].abs().amax((1, 2, 3)).clamp(min=1e-12)
            factors = factors.minimum(MAX_DENSE_ROW_RATIO * (magnitudes * factors).median() / magnitudes)
        weights[index], biases[index] = weights[index] * factors.view(-1, 1, 1, 1), biases[index] * factors
        for consumer in consumers:
            weights[consumer] = weights[consumer] / factors.view(-1, 1, 1, 1)
        for member in members:
            statistics[member] = _ChannelStatistics(*(values * factors for values in statistics[member]))
    return FoldedModel(graph, weights, biases)


def _minimize_squared_error(histogram: Tensor, low: float, high: float) -> Tensor:
    """Return the range with the least error from rounding and clipping, for a `histogram` from `low` to `high`."""
    centers = low + (torch.arange(HISTOGRAM_BINS) + 0.5) * (high - low) / HISTOGRAM_BINS
    candidates = torch.cartesian_prod(low * RANGE_FRACTIONS, high * RANGE_FRACTIONS)
    clipping_errors = (centers - centers.clamp(candidates[:, :1], candidates[:, 1:])).square() @ histogram
    rounding_errors = histogram.sum() * compute_affine_parameters(candidates)[0].square() / 12
    return candidates[(clipping_errors + rounding_errors).argmin()]


def _choose_ranges(
    model: FoldedModel, scheme: QuantizationScheme, images: Tensor, statistics: dict[int, _ChannelStatistics]
) -> Tensor:
    graph, groups = model.graph, find_range_groups(model.graph, scheme)
    limits: dict[int, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
    for index, (minima, maxima, _) in statistics.items():
        low, high = limits[groups[index]]
        limits[groups[index]] = min(low, minima.min().item()), max(high, maxima.max().item())
    histograms: dict[int, Tensor] = defaultdict(lambda: torch.zeros(HISTOGRAM_BINS))

    def record_histogram(index: int, values: Tensor) -> None:
        histograms[groups[index]] += values.permute(0, 2, 3, 1).histc(HISTOGRAM_BINS, *limits[groups[index]])

    _observe_outputs(model, images, record_histogram)
    ranges = {group: _minimize_squared_error(histograms[group], *limits[group]) for group in limits}
    logits_group = groups[graph[-1].inputs[0]]
    ranges[logits_group] = torch.tensor(limits[logits_group])  # clipping would tie the most probable classes
    ranges |= {i: torch.tensor(FIXED_RANGES[node.kind]) for i, node in enumerate(graph) if node.kind in FIXED_RANGES}
    return torch.stack([ranges[group] for group in groups])


def _correct_biases(model: QuantizedModel, statistics: dict[int, _ChannelStatistics]) -> QuantizedModel:
    """Subtract from each bias the mean error that the rounding of its node's weights causes."""
    (graph, weights, biases), rounded, corrected = model.folded, simulate_weights(model).weights, {}
    for index, bias in biases.items():
        errors, means = (rounded[index] - weights[index]).sum((2, 3)), statistics[graph[index].inputs[0]].means
        corrected[index] = bias - (errors[:, 0] * means if graph[index].kind is NodeType.DEPTHWISE else errors @ means)
    return model._replace(folded=FoldedModel(graph, rounded, corrected))


@torch.no_grad()
def calibrate_model(model: FoldedModel, scheme: QuantizationScheme, images: Tensor) -> QuantizedModel:
    """Quantize `model` for inputs like the uint8 N x H x W x C `images`."""
    statistics = _measure_channels(model, images)
    model = _equalize_channels(model, statistics)
    return _correct_biases(QuantizedModel(model, scheme, _choose_ranges(model, scheme, images, statistics)), statistics)
