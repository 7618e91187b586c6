"""Changes of layout that give ONNX Runtime's int8 kernels whole vectors of channels. They change no value."""

import math

import numpy as np
from torch.nn import functional

from pipeline.architecture import Shape
from pipeline.architecture.graph import Graph, Node, NodeType, get_weight_shape
from pipeline.export.folding import FoldedModel
from pipeline.export.quantization import QuantizedArray, QuantizedModel

CHANNEL_MULTIPLE = 16  # for the fast convolution kernels; other counts take an im2col path
MAX_MERGED_CHANNELS = 256


def pad_channels(model: QuantizedModel) -> QuantizedModel:
    """Append zero channels to every hidden tensor, up to a multiple of `CHANNEL_MULTIPLE`.

    A graph with a concatenation is left unchanged, because the padding of its many narrow inputs would add up.
    """
    graph, weights, biases = model.folded
    if any(node.kind is NodeType.CONCATENATE for node in graph):
        return model
    nodes = list(graph)
    for index in range(min(biases), graph[-1].inputs[0]):
        shape = graph[index].output
        channels = CHANNEL_MULTIPLE * math.ceil(shape.channels / CHANNEL_MULTIPLE)
        nodes[index] = graph[index]._replace(output=shape._replace(channels=channels))
    padded = FoldedModel(tuple(nodes), dict(weights), {})
    for index, bias in biases.items():
        padded_shape = get_weight_shape(padded.graph, nodes[index])
        assert padded_shape is not None
        outputs, inputs = (padded_shape[axis] - weights[index].shape[axis] for axis in (0, 1))
        padded.weights[index] = functional.pad(weights[index], (0, 0, 0, 0, 0, inputs, 0, outputs))
        padded.biases[index] = functional.pad(bias, (0, outputs))
    return model._replace(folded=padded)


def count_merged_columns(graph: Graph, node: Node) -> int:
    """Return how many adjacent output columns `merge_columns` should merge for `node`, or 1 if that is no faster."""
    _, width, channels = graph[node.inputs[0]].output
    if node.kind is NodeType.DEPTHWISE and node.kernel == node.stride == (1, 1) and width >= 16:
        return math.gcd(width, max(1, MAX_MERGED_CHANNELS // channels))
    is_strided_stem = node.kind is NodeType.CONV and (node.kernel, node.stride, node.dilation) == ((3, 3), (2, 2), 1)
    return 2 if is_strided_stem and channels < 4 and width % 4 == 0 else 1


def merge_columns(
    node: Node, weight: QuantizedArray, bias: QuantizedArray, count: int
) -> tuple[Node, QuantizedArray, QuantizedArray]:
    """Return the node, weight and bias that compute `count` adjacent output columns as the channels of one column.

    The input is viewed likewise, with `count` times the stride in columns as one.
    """
    height, width, channels = node.output
    node = node._replace(output=Shape(height, width // count, channels * count))
    values = np.concatenate([weight.values] * count)
    if node.kind is NodeType.CONV:  # the window spans the preceding merged column and its own
        span, (top, left, bottom, _) = count * node.stride[1], node.padding
        starts = (span - left + column * node.stride[1] for column in range(count))
        paddings = ([(0, 0)] * 3 + [(start, 2 * span - start - node.kernel[1])] for start in starts)
        windows = np.concatenate([np.pad(weight.values, padding) for padding in paddings])
        values = windows.reshape(*values.shape[:3], 2, span).transpose(0, 4, 1, 2, 3)
        node = node._replace(kernel=(node.kernel[0], 2), stride=(node.stride[0], 1), padding=(top, 1, bottom, 0))
        values = values.reshape(len(values), -1, *node.kernel)
    return (
        node,
        QuantizedArray(values, np.tile(weight.scales, count)),
        QuantizedArray(np.tile(bias.values, count), np.tile(bias.scales, count)),
    )
