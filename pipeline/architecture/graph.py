"""The inference graph: the units as the operators of a deployed model, with BN and activations fused.

The export formats, quantization and the memory estimates all read this graph. It has shapes, but no weights.
"""

import math
from collections import Counter
from enum import StrEnum
from typing import Any, NamedTuple

from pipeline.architecture.description import OperatorType, Shape
from pipeline.architecture.lowering import Architecture, lower_architecture
from pipeline.architecture.mobile import MobileArchitecture
from pipeline.architecture.units import Unit

MAX_CONCATENATION_INPUTS = 10  # the limit of TensorFlow Lite Micro
CLIP_LIMITS = {"relu": math.inf, "relu6": 6.0}
# GELU's tanh approximation is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)), with an error below 5e-4.
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR

Padding = tuple[int, int, int, int]  # top, left, bottom, right
NO_PADDING = (0, 0, 0, 0)


class NodeType(StrEnum):
    INPUT = "input"  # uint8 pixels
    CAST = "cast"  # from uint8 to the type of the other tensors
    CENTER = "center"  # subtracts each channel's mean
    SHIFT = "shift"  # clip(x + offset)
    CONV = "conv"
    DEPTHWISE = "depthwise"
    DENSE = "dense"  # a 1x1 convolution whose int8 weights have one scale
    ZERO_PAD = "zero_pad"
    MINIMUM_PAD = "minimum_pad"  # pads with the lowest value of the type
    AVERAGE_POOL = "average_pool"  # of non-overlapping windows, excluding the padding
    EDGE_SCALE = "edge_scale"  # corrects the averages of the windows that include a ZERO_PAD
    MAX_POOL = "max_pool"
    MEAN = "mean"  # over the rows and the columns
    CONCATENATE = "concatenate"
    ADD = "add"
    MULTIPLY = "multiply"
    HARD_SWISH = "hard_swish"
    SIGMOID = "sigmoid"
    GELU = "gelu"
    SOFTMAX = "softmax"


WEIGHTED_TYPES = (NodeType.CONV, NodeType.DEPTHWISE, NodeType.DENSE)


class Node(NamedTuple):
    """An operator and its output tensor. A weighted node computes clip(gain * norm(operator(x)) + offset)."""

    kind: NodeType
    inputs: tuple[int, ...]  # node indices
    output: Shape
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: int = 1
    padding: Padding = NO_PADDING
    operator: str = ""  # a submodule of the network; if empty, the weights average the kernel's window
    norm: str = ""  # a BN submodule
    first_channel: int = 0  # of both submodules, if the node computes only a group of their output channels
    gain: float = 1.0
    offset: float = 0.0
    clip_limit: float | None = None  # if set, the output is clipped to [0, clip_limit]


Graph = tuple[Node, ...]


def get_weight_shape(graph: Graph, node: Node) -> tuple[int, ...] | None:
    """Return O x I x H x W for a weighted node, and 1 x C x H x W for the constant of an elementwise one."""
    height, width, channels = node.output
    match node.kind:
        case NodeType.CONV | NodeType.DENSE:
            return channels, graph[node.inputs[0]].output.channels, *node.kernel
        case NodeType.DEPTHWISE:
            return channels, 1, *node.kernel
        case NodeType.CENTER:  # a whole row, because runtimes do not vectorize a broadcast over 3 channels
            return 1, channels, 1, width
        case NodeType.SHIFT:
            return 1, 1, 1, 1
        case NodeType.EDGE_SCALE:
            return 1, 1, height, width
    return None


def is_stem(graph: Graph, node: Node) -> bool:
    """Whether the weighted `node` reads the centered image, directly or through a pad."""
    source = graph[node.inputs[0]]
    return (graph[source.inputs[0]] if source.kind is NodeType.ZERO_PAD else source).kind is NodeType.CENTER


def list_consumers(graph: Graph) -> list[list[int]]:
    consumers: list[list[int]] = [[] for _ in graph]
    for index, node in enumerate(graph):
        for source in node.inputs:
            consumers[source].append(index)
    return consumers


def _compute_same_padding(source: Shape, node: Node) -> Padding:
    """Return TFLite's SAME padding, in which an odd row or column comes last."""
    rows, columns = (
        max(0, (output - 1) * stride + node.dilation * (kernel - 1) + 1 - side)
        for side, output, kernel, stride in zip(source, node.output, node.kernel, node.stride, strict=False)
    )
    return rows // 2, columns // 2, rows - rows // 2, columns - columns // 2


class _GraphBuilder:
    def __init__(self, image: Shape, for_tflite: bool, is_quantized: bool, minimizes_ram: bool) -> None:
        self.nodes = [Node(NodeType.INPUT, (), image)]
        self.for_tflite, self.is_quantized, self.minimizes_ram = for_tflite, is_quantized, minimizes_ram
        self.shared_indices: set[int] = set()  # of the nodes with several consumers, into which nothing is fused

    def add_node(self, kind: NodeType, *inputs: int, output: Shape | None = None, **fields: Any) -> int:
        self.nodes.append(Node(kind, inputs, output or self.nodes[inputs[0]].output, **fields))
        return len(self.nodes) - 1

    def add_concatenation(self, inputs: list[int]) -> int:
        while len(inputs) > 1:
            group, inputs = inputs[:MAX_CONCATENATION_INPUTS], inputs[MAX_CONCATENATION_INPUTS:]
            channels = sum(self.nodes[index].output.channels for index in group)
            output = self.nodes[group[0]].output._replace(channels=channels)
            inputs.insert(0, self.add_node(NodeType.CONCATENATE, *group, output=output))
        return inputs[0]

    def fuse_fields(self, index: int, **fields: Any) -> int:
        """Set `fields` on the weighted node `index` if possible, and otherwise on a new 1x1 depthwise node."""
        node = self.nodes[index]
        is_open = node.clip_limit is None and not (node.norm and "norm" in fields)
        if node.kind not in WEIGHTED_TYPES or index in self.shared_indices or not is_open:
            return self.add_node(NodeType.DEPTHWISE, index, **fields)
        self.nodes[index] = node._replace(**fields)
        return index

    def add_gated_hardswish(self, index: int, precedes_depthwise: bool) -> int:
        """Append x * clip(x / 6 + 1 / 2, 0, 1), because neither XNNPACK nor ONNX Runtime has an int8 hard swish."""
        if precedes_depthwise:  # a weight for each channel of the gate lets calibration equalize the channels' ranges
            gate = self.add_node(NodeType.DEPTHWISE, index, gain=1 / 6, offset=0.5, clip_limit=1.0)
        else:  # with y = x / sqrt(6), it equals y * clip(y + sqrt(6) / 2, 0, sqrt(6))
            index = self.fuse_fields(index, gain=1 / math.sqrt(6))
            gate = self.add_node(NodeType.SHIFT, index, offset=math.sqrt(6) / 2, clip_limit=math.sqrt(6))
        return self.add_node(NodeType.MULTIPLY, index, gate)

    def add_activation(self, index: int, name: str, precedes_depthwise: bool) -> int:
        match name:
            case "none":
                return index
            case "hardswish" if self.is_quantized:
                return self.add_gated_hardswish(index, precedes_depthwise)
            case "hardswish":
                return self.add_node(NodeType.HARD_SWISH, index)
            case "silu":
                return self.add_node(NodeType.MULTIPLY, index, self.add_node(NodeType.SIGMOID, index))
            case "gelu" if not (self.for_tflite or self.is_quantized):
                return self.add_node(NodeType.GELU, index)
            case "gelu":
                square = self.add_node(NodeType.MULTIPLY, index, index)
                factor = self.add_node(NodeType.DEPTHWISE, square, gain=GELU_CUBIC, offset=GELU_LINEAR)
                gate = self.add_node(NodeType.SIGMOID, self.add_node(NodeType.MULTIPLY, factor, index))
                return self.add_node(NodeType.MULTIPLY, index, gate)
            case "hardsigmoid" if self.for_tflite and not self.is_quantized:  # TFLite fuses no clip to [0, 1]
                index = self.fuse_fields(index, offset=3.0, clip_limit=6.0)
                return self.fuse_fields(index, gain=1 / 6)
            case "hardsigmoid":
                return self.fuse_fields(index, gain=1 / 6, offset=0.5, clip_limit=1.0)
        return self.fuse_fields(index, clip_limit=CLIP_LIMITS[name])

    def add_window(self, kind: NodeType, index: int, unit: Unit, operator: str = "") -> int:
        """Append a node with a sliding window, after an explicit pad if TFLite cannot express its padding."""
        is_block = kind is NodeType.AVERAGE_POOL
        stride = unit.kernel if is_block else (unit.stride, unit.stride)
        node = Node(kind, (index,), unit.output, unit.kernel, stride, unit.dilation, operator=operator)
        same = _compute_same_padding(unit.source, node)
        top, left = (0, 0) if is_block else unit.padding
        bottom, right = same[0] + same[2] - top, same[1] + same[3] - left
        padding = top, left, bottom, right
        if self.minimizes_ram:  # a last row and column of zero weights make SAME pad as much before the map as we do
            node = node._replace(kernel=(unit.kernel[0] + top - same[0], unit.kernel[1] + left - same[1]))
            padding = same = _compute_same_padding(unit.source, node)
        if not self.for_tflite or padding == same:
            self.nodes.append(node._replace(padding=padding))
            return len(self.nodes) - 1
        height, width, channels = unit.source
        pad_kind = NodeType.MINIMUM_PAD if kind is NodeType.MAX_POOL else NodeType.ZERO_PAD
        padded_shape = Shape(height + top + bottom, width + left + right, channels)
        self.nodes.append(node._replace(inputs=(self.add_node(pad_kind, index, output=padded_shape, padding=padding),)))
        index = len(self.nodes) - 1
        return self.add_node(NodeType.EDGE_SCALE, index, kernel=unit.kernel, padding=padding) if is_block else index

    def is_dense(self, unit: Unit) -> bool:
        """An expansion as a dense node saves RAM: the interpreter keeps 8 bytes for each channel of a convolution."""
        is_expansion = unit.output_activation != "none" and unit.output.channels > unit.source.channels
        if self.minimizes_ram and is_expansion and (unit.kernel, unit.stride) == ((1, 1), 1):
            return True
        return unit.kind is OperatorType.LINEAR or (unit.bias and unit.source[:2] == unit.kernel == (1, 1))

    def add_operator(self, unit: Unit, index: int) -> int:
        operator = f"{unit.name}.operator"
        match unit.kind:
            case OperatorType.LINEAR | OperatorType.CONV if self.is_dense(unit):
                return self.add_node(NodeType.DENSE, index, output=unit.output, operator=operator)
            case OperatorType.CONV | OperatorType.DEPTHWISE:
                return self.add_window(NodeType(unit.kind.value), index, unit, operator)
            case OperatorType.AVERAGE:  # it counts the padding, which the runtimes' average pools do not
                return self.add_window(NodeType.DEPTHWISE, index, unit)
            case OperatorType.MAXIMUM:
                return self.add_window(NodeType.MAX_POOL, index, unit)
        if unit.output == unit.source:
            return index
        if unit.output[:2] == (1, 1):
            return self.add_node(NodeType.MEAN, index, output=unit.output)
        return self.add_window(NodeType.AVERAGE_POOL, index, unit)

    def add_unit(self, unit: Unit, inputs: list[int], activation: str, precedes_depthwise: bool) -> int:
        if unit.kind in (OperatorType.ADD, OperatorType.MULTIPLY):
            return self.add_node(NodeType(unit.kind.value), *inputs)
        index = self.add_concatenation(inputs)
        if unit.norm:
            index = self.fuse_fields(index, norm=f"{unit.name}.norm")
        if unit.activate:
            index = self.add_activation(index, activation, unit.kind is OperatorType.DEPTHWISE)
        index = self.add_operator(unit, index)
        if unit.output_norm:
            index = self.fuse_fields(index, norm=f"{unit.name}.output_norm")
        return self.add_activation(index, unit.output_activation, precedes_depthwise)


def is_ram_minimized(architecture: Architecture, for_tflite: bool, is_quantized: bool) -> bool:
    return for_tflite and is_quantized and isinstance(architecture, MobileArchitecture) and architecture.minimizes_ram


def lower_inference_graph(architecture: Architecture, for_tflite: bool, is_quantized: bool) -> Graph:
    """Return the nodes from uint8 pixels to probabilities, in execution order.

    At stride 2 on an even side, the network pads more before a map than after it, and TFLite does the opposite. XNNPACK
    fuses an explicit pad, but TensorFlow Lite Micro copies the map, so a graph that minimizes RAM enlarges the kernel.
    """
    units, minimizes_ram = lower_architecture(architecture), is_ram_minimized(architecture, for_tflite, is_quantized)
    builder = _GraphBuilder(architecture.image, for_tflite, is_quantized, minimizes_ram)
    indices = [builder.add_node(NodeType.CENTER, builder.add_node(NodeType.CAST, 0))]
    consumer_counts = Counter(number for unit in units for number in unit.inputs)
    depthwise_inputs = {unit.inputs[0] for unit in units if unit.kind is OperatorType.DEPTHWISE}
    for number, unit in enumerate(units, 1):
        inputs = [indices[source] for source in unit.inputs]
        indices.append(
            builder.add_unit(unit, inputs, architecture.layer_options.activation, number in depthwise_inputs)
        )
        if consumer_counts[number] > 1:
            builder.shared_indices.add(indices[-1])
    builder.add_node(NodeType.SOFTMAX, indices[-1])
    return tuple(builder.nodes)
