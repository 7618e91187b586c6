"""The ONNX file of a folded model. An int8 model has standard operators between Quantize and Dequantize nodes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from pipeline.architecture.graph import WEIGHTED_TYPES, Node, NodeType
from pipeline.export.folding import FoldedModel
from pipeline.export.onnx_layout import count_merged_columns, merge_columns, pad_channels
from pipeline.export.quantization import (
    QuantizedArray,
    QuantizedModel,
    compute_affine_parameters,
    quantize_constant,
    quantize_weights,
)

OPSET, GELU_OPSET = 17, 20
SIMPLE_OPERATORS = {
    NodeType.MEAN: "GlobalAveragePool",
    NodeType.ADD: "Add",
    NodeType.MULTIPLY: "Mul",
    NodeType.HARD_SWISH: "HardSwish",
    NodeType.SIGMOID: "Sigmoid",
    NodeType.GELU: "Gelu",
}
CHANNELS_FIRST, CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
MIN_TILED_PIXELS = 256  # below this, a Tile node costs more than the broadcast that it shortens


class _FloatWriter:
    """Values are referred to by name. After the CENTER node, they are N x C x H x W."""

    def __init__(self, model: FoldedModel) -> None:
        self.model = model
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.outputs = {0: "images"}  # by node index
        self.declared_shapes: dict[str, tuple[int | str, ...]] = {}

    def add_constant(self, values: Any, dtype: type | None = None) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(values, dtype), f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def add_operator(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def read_output(self, index: int) -> str:
        return self.outputs[index]

    def write_output(self, index: int, name: str) -> str:
        if (limit := self.model.graph[index].clip_limit) is None:
            return name
        if limit == math.inf:
            return self.add_operator("Relu", name)
        return self.add_operator("Clip", name, *(self.add_constant(bound, np.float32) for bound in (0, limit)))

    def add_centering(self, index: int) -> str:
        pixels = self.add_operator("Transpose", "images", perm=CHANNELS_FIRST)
        pixels = self.add_operator("Cast", pixels, to=TensorProto.FLOAT)
        return self.add_operator("Add", pixels, self.add_constant(self.model.weights[index][..., :1].numpy()))

    def add_parameters(self, index: int) -> list[str]:
        return [self.add_constant(tensors[index].numpy()) for tensors in (self.model.weights, self.model.biases)]

    def add_convolution(self, node: Node, source: str, parameters: list[str]) -> str:
        return self.add_operator(
            "Conv",
            source,
            *parameters,
            kernel_shape=node.kernel,
            strides=node.stride,
            pads=node.padding,
            dilations=[node.dilation] * 2,
            group=node.output.channels if node.kind is NodeType.DEPTHWISE else 1,
        )

    def add_channel_product(self, node: Node) -> str:
        """Expand the gate first: ONNX Runtime leaves its blocked layout unless both shapes are known to be equal."""
        values, gate = map(self.read_output, node.inputs)
        height, width, channels = node.output
        options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        gate = self.add_operator("Resize", gate, "", self.add_constant([1, 1, height, width], np.float32), **options)
        self.declared_shapes |= dict.fromkeys([values, gate], ("batch", channels, height, width))
        return self.add_operator("Mul", values, gate)

    def add_node(self, index: int, node: Node) -> str:
        if node.kind is NodeType.MULTIPLY and self.model.graph[node.inputs[1]].output != node.output:
            return self.add_channel_product(node)
        inputs = [self.read_output(source) for source in node.inputs]
        match node.kind:
            case kind if kind in WEIGHTED_TYPES:
                return self.add_convolution(node, inputs[0], self.add_parameters(index))
            case NodeType.AVERAGE_POOL | NodeType.MAX_POOL:
                operator = "MaxPool" if node.kind is NodeType.MAX_POOL else "AveragePool"
                window = {"kernel_shape": node.kernel, "strides": node.stride, "pads": node.padding}
                return self.add_operator(operator, *inputs, **window)
            case NodeType.CONCATENATE:
                return self.add_operator("Concat", *inputs, axis=1)
        return self.add_operator(SIMPLE_OPERATORS[node.kind], *inputs)

    def add_output(self, index: int, node: Node) -> str:
        return self.write_output(index, self.add_node(index, node))

    def add_graph(self) -> None:
        graph = self.model.graph
        for index, node in enumerate(graph[:-1]):
            if node.kind is NodeType.CENTER:
                self.outputs[index] = self.add_centering(index)
            elif node.kind not in (NodeType.INPUT, NodeType.CAST):
                self.outputs[index] = self.add_output(index, node)
        self.add_operator("Softmax", self.add_operator("Flatten", self.read_output(graph[-1].inputs[0])))
        self.nodes[-1].output[0] = "probabilities"


class _Int8Writer(_FloatWriter):
    """Activations are uint8 and weights int8, the pair for which ONNX Runtime has its fastest kernels."""

    def __init__(self, model: QuantizedModel) -> None:
        super().__init__(model.folded)
        self.quantized = model
        self.scales, self.zero_points = (values.tolist() for values in compute_affine_parameters(model.ranges))

    def add_conversion(self, operator: str, name: str, scale: float, zero_point: float) -> str:
        parameters = self.add_constant(scale, np.float32), self.add_constant(zero_point, np.uint8)
        return self.add_operator(operator, name, *parameters)

    def dequantize_output(self, index: int, name: str) -> str:
        return self.add_conversion("DequantizeLinear", name, self.scales[index], self.zero_points[index])

    def read_output(self, index: int) -> str:
        return self.dequantize_output(index, self.outputs[index])

    def write_output(self, index: int, name: str) -> str:
        """A clipped node's range lies within its limits, so saturation clips it."""
        return self.add_conversion("QuantizeLinear", name, self.scales[index], self.zero_points[index])

    def add_array(self, array: QuantizedArray) -> str:
        scales = array.scales.squeeze()
        zero_points = np.full(scales.shape, array.zero_point, array.values.dtype)
        return self.add_operator(
            "DequantizeLinear", *map(self.add_constant, (array.values, scales, zero_points)), axis=0
        )

    def add_centering(self, index: int) -> str:
        constant = self.add_array(quantize_constant(self.model.weights[index].permute(CHANNELS_LAST)))
        centered = self.write_output(index, self.add_operator("Add", self.read_output(0), constant))
        return self.add_operator("Transpose", centered, perm=CHANNELS_FIRST)

    def add_parameters(self, index: int) -> list[str]:
        return list(map(self.add_array, quantize_weights(self.quantized, index)))

    def add_channel_product(self, node: Node) -> str:
        """A gate that is as long as a row is broadcast once for each row, and not for each pixel."""
        (values, gate), (height, width, _) = node.inputs, node.output
        name = self.outputs[gate]
        if height * width >= MIN_TILED_PIXELS:
            name = self.add_operator("Tile", name, self.add_constant([1, 1, 1, width], np.int64))
        return self.add_operator("Mul", self.read_output(values), self.dequantize_output(gate, name))

    def reshape_rows(self, name: str, width: int) -> str:
        """View each row as `width` columns. ONNX Runtime's int8 layout is channels last, so it copies nothing."""
        name = self.add_operator("Transpose", name, perm=CHANNELS_LAST)
        name = self.add_operator("Reshape", name, self.add_constant([0, 0, width, -1], np.int64))
        return self.add_operator("Transpose", name, perm=CHANNELS_FIRST)

    def add_output(self, index: int, node: Node) -> str:
        if (count := count_merged_columns(self.model.graph, node)) == 1:
            return super().add_output(index, node)
        merged, *arrays = merge_columns(node, *quantize_weights(self.quantized, index), count)
        (source,) = node.inputs
        name = self.dequantize_output(source, self.reshape_rows(self.outputs[source], merged.output.width))
        name = self.add_convolution(merged, name, list(map(self.add_array, arrays)))
        return self.reshape_rows(self.write_output(index, name), node.output.width)

    def add_node(self, index: int, node: Node) -> str:
        if node.kind is NodeType.SHIFT:
            offset = self.add_array(quantize_constant(self.model.weights[index].squeeze()))
            return self.add_operator("Add", self.read_output(*node.inputs), offset)
        return super().add_node(index, node)


def serialize_model(model: FoldedModel | QuantizedModel, metadata: Mapping[str, str]) -> bytes:
    writer = _Int8Writer(pad_channels(model)) if isinstance(model, QuantizedModel) else _FloatWriter(model)
    writer.add_graph()
    graph = writer.model.graph
    images = helper.make_tensor_value_info("images", TensorProto.UINT8, ["batch", *graph[0].output])
    output = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", graph[-1].output.channels])
    declared = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in writer.declared_shapes.items()
    ]
    opset = GELU_OPSET if any(node.kind is NodeType.GELU for node in graph) else OPSET
    proto = helper.make_model_gen_version(
        helper.make_graph(writer.nodes, "classifier", [images], [output], writer.initializers, value_info=declared),
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="eblock-nas",
    )
    helper.set_model_props(proto, dict(metadata))
    return proto.SerializeToString()
