"""The TFLite flatbuffer of a folded model: N x H x W x C throughout, with only TensorFlow Lite Micro's operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from pipeline.architecture.graph import NO_PADDING, WEIGHTED_TYPES, Node, NodeType
from pipeline.architecture.memory import ALIGNMENT, plan_arena
from pipeline.export.folding import FoldedModel
from pipeline.export.quantization import (
    QuantizedArray,
    QuantizedModel,
    compute_affine_parameters,
    quantize_constant,
    quantize_weights,
)

SCHEMA_VERSION = 3
MEMORY_PLAN_KEY = "OfflineMemoryAllocation"  # from which TensorFlow Lite Micro reads the tensors' offsets
UNPLANNED_OFFSET = -1
CHANNELS_LAST = (0, 2, 3, 1)
# Each node type's builtin operator, its options table, and the operator version that introduced int8
OPERATORS = {
    NodeType.CENTER: ("ADD", "AddOptions", 2),
    NodeType.SHIFT: ("ADD", "AddOptions", 2),
    NodeType.CONV: ("CONV_2D", "Conv2DOptions", 3),
    NodeType.DEPTHWISE: ("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions", 3),
    NodeType.DENSE: ("FULLY_CONNECTED", "FullyConnectedOptions", 5),
    NodeType.ZERO_PAD: ("PAD", "PadOptions", 2),
    NodeType.MINIMUM_PAD: ("PADV2", "PadV2Options", 2),
    NodeType.AVERAGE_POOL: ("AVERAGE_POOL_2D", "Pool2DOptions", 2),
    NodeType.EDGE_SCALE: ("MUL", "MulOptions", 2),
    NodeType.MAX_POOL: ("MAX_POOL_2D", "Pool2DOptions", 2),
    NodeType.MEAN: ("MEAN", "ReducerOptions", 2),
    NodeType.CONCATENATE: ("CONCATENATION", "ConcatenationOptions", 2),
    NodeType.ADD: ("ADD", "AddOptions", 2),
    NodeType.MULTIPLY: ("MUL", "MulOptions", 2),
    NodeType.HARD_SWISH: ("HARD_SWISH", "", 1),
    NodeType.SIGMOID: ("LOGISTIC", "", 2),
    NodeType.SOFTMAX: ("SOFTMAX", "SoftmaxOptions", 2),
}


class _CompactBuilder(flatbuffers.Builder):
    """Aligns each buffer's data, as the schema requires, and writes equal vectors of zero points only once."""

    def __init__(self) -> None:
        super().__init__()
        self.zero_vectors: dict[int, int] = {}  # offsets by length

    def CreateNumpyVector(self, values: np.ndarray) -> int:
        if values.dtype == np.uint8:
            self.Prep(ALIGNMENT, values.nbytes)
        if values.dtype != np.int64 or values.any():
            return super().CreateNumpyVector(values)
        if len(values) not in self.zero_vectors:
            self.zero_vectors[len(values)] = super().CreateNumpyVector(values)
        return self.zero_vectors[len(values)]


def _create_table(name: str, /, **fields: Any) -> Any:
    """Create the schema's table `name`, with those of `fields` that it has."""
    table = getattr(schema, f"{name}T")()
    vars(table).update({key: value for key, value in fields.items() if hasattr(table, key)})
    return table


def _create_quantization(scales: Any, zero_point: float, axis: int = 0) -> Any:
    scales = np.array(scales, np.float32, ndmin=1)
    zero_points = np.full(len(scales), zero_point, np.int64)
    return _create_table("QuantizationParameters", scale=scales, zeroPoint=zero_points, quantizedDimension=axis)


def _create_options(name: str, node: Node) -> Any:
    """An int8 node with another clip limit than 6 saturates at it."""
    activations = schema.ActivationFunctionType
    activation = {None: activations.NONE, 6.0: activations.RELU6}.get(node.clip_limit, activations.RELU)
    return _create_table(
        name,
        padding=schema.Padding.VALID if node.padding == NO_PADDING else schema.Padding.SAME,
        strideH=node.stride[0],
        strideW=node.stride[1],
        filterHeight=node.kernel[0],
        filterWidth=node.kernel[1],
        dilationHFactor=node.dilation,
        dilationWFactor=node.dilation,
        depthMultiplier=1,
        fusedActivationFunction=activation,
        keepDims=True,
        keepNumDims=node.operator != "classifier.operator",
        axis=3,
        beta=1.0,
    )


class _Writer:
    """Tensor i is the output of node i, and the other tensors follow."""

    def __init__(self, model: FoldedModel | QuantizedModel) -> None:
        self.quantized = model if isinstance(model, QuantizedModel) else None
        self.model = model.folded if isinstance(model, QuantizedModel) else model
        self.tensors: list[Any] = []
        self.operators: list[Any] = []
        self.buffers = [_create_table("Buffer")]  # buffer 0 is empty by convention
        self.operator_indices: dict[tuple[str, int], int] = {}  # by name and version
        graph = self.model.graph
        self.offsets = plan_arena(graph, 1 if self.quantized else 4).offsets
        for index, node in enumerate(graph):
            shape = (1, node.output.channels) if index >= graph[-1].inputs[0] else (1, *node.output)
            if index == 0:
                self.add_tensor(shape, "UINT8", _create_quantization(1, 0))
            elif self.quantized:
                scale, zero_point = compute_affine_parameters(self.quantized.ranges[index])
                self.add_tensor(shape, "INT8", _create_quantization(scale.item(), zero_point.item() - 128))
            else:
                self.add_tensor(shape, "FLOAT32")
        self.tensors[0].name, self.tensors[-1].name = "images", "probabilities"

    def add_buffer(self, data: bytes) -> int:
        self.buffers.append(_create_table("Buffer", data=np.frombuffer(data, np.uint8)))
        return len(self.buffers) - 1

    def add_tensor(self, shape: Sequence[int], type_name: str, quantization: Any = None, buffer: int = 0) -> int:
        fields = {"type": getattr(schema.TensorType, type_name), "quantization": quantization, "buffer": buffer}
        self.tensors.append(_create_table("Tensor", shape=list(shape), **fields))
        return len(self.tensors) - 1

    def add_constant(self, values: np.ndarray, quantization: Any = None) -> int:
        return self.add_tensor(values.shape, values.dtype.name.upper(), quantization, self.add_buffer(values.tobytes()))

    def add_integers(self, values: Sequence[Any]) -> int:
        return self.add_constant(np.array(values, np.int32))

    def add_parameters(self, index: int, node: Node) -> list[int]:
        arrays = [tensors[index].numpy() for tensors in (self.model.weights, self.model.biases)]
        quantizations, channel_axis = [None, None], 3 if node.kind is NodeType.DEPTHWISE else 0
        if self.quantized:
            weight, bias = quantize_weights(self.quantized, index)
            arrays = [weight.values, bias.values]
            quantizations = [_create_quantization(weight.scales, 0, channel_axis), _create_quantization(bias.scales, 0)]
        arrays[0] = arrays[0].transpose((1, 2, 3, 0) if channel_axis else CHANNELS_LAST)
        if node.kind is NodeType.DENSE:
            arrays[0] = arrays[0][:, 0, 0]
        return list(map(self.add_constant, arrays, quantizations))

    def add_operand(self, index: int) -> int:
        values = self.model.weights[index].permute(CHANNELS_LAST)
        if not self.quantized:
            return self.add_constant(values.numpy())
        array: QuantizedArray = quantize_constant(values)
        signed = (array.values.astype(np.int16) - 128).astype(np.int8)
        return self.add_constant(signed, _create_quantization(array.scales, array.zero_point - 128))

    def add_constant_inputs(self, index: int, node: Node) -> list[int]:
        top, left, bottom, right = node.padding
        match node.kind:
            case kind if kind in WEIGHTED_TYPES:
                return self.add_parameters(index, node)
            case NodeType.CENTER | NodeType.SHIFT | NodeType.EDGE_SCALE:
                return [self.add_operand(index)]
            case NodeType.MEAN:
                return [self.add_integers([1, 2])]
            case NodeType.ZERO_PAD | NodeType.MINIMUM_PAD:
                constants = [self.add_integers([(0, 0), (top, bottom), (left, right), (0, 0)])]
                if node.kind is NodeType.MINIMUM_PAD:
                    lowest = np.array([-128], np.int8) if self.quantized else np.array([np.finfo(np.float32).min])
                    constants.append(self.add_constant(lowest, self.tensors[index].quantization))
                return constants
        return []

    def add_operator(self, name: str, version: int, inputs: Sequence[int], output: int, **fields: Any) -> None:
        opcode_index = self.operator_indices.setdefault((name, version), len(self.operator_indices))
        fields |= {"opcodeIndex": opcode_index, "inputs": list(inputs), "outputs": [output]}
        self.operators.append(_create_table("Operator", **fields))

    def add_node(self, index: int, node: Node) -> None:
        if node.kind is NodeType.CAST:
            self.add_operator("QUANTIZE" if self.quantized else "DEQUANTIZE", 1, node.inputs, index)
            return
        name, options_name, version = OPERATORS[node.kind]
        fields = {}
        if options_name:
            fields["builtinOptionsType"] = getattr(schema.BuiltinOptions, options_name)
            fields["builtinOptions"] = _create_options(options_name, node)
        self.add_operator(name, version, [*node.inputs, *self.add_constant_inputs(index, node)], index, **fields)

    def create_model(self, metadata: Mapping[str, str]) -> Any:
        graph = self.model.graph
        for index, node in enumerate(graph[1:], 1):
            self.add_node(index, node)
        offsets = self.offsets + [UNPLANNED_OFFSET] * (len(self.tensors) - len(graph))
        entries = {key: value.encode() for key, value in metadata.items()}
        entries[MEMORY_PLAN_KEY] = np.array([0, 0, len(offsets), *offsets], np.int32).tobytes()  # version, subgraph
        codes = [(getattr(schema.BuiltinOperator, name), version) for name, version in self.operator_indices]
        subgraph = _create_table(
            "SubGraph", tensors=self.tensors, inputs=[0], outputs=[len(graph) - 1], operators=self.operators
        )
        return _create_table(
            "Model",
            version=SCHEMA_VERSION,
            operatorCodes=[
                _create_table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code, version=version)
                for code, version in codes
            ],
            subgraphs=[subgraph],
            description="eblock-nas",
            metadata=[
                _create_table("Metadata", name=key, buffer=self.add_buffer(data)) for key, data in entries.items()
            ],
            buffers=self.buffers,
        )


def serialize_model(model: FoldedModel | QuantizedModel, metadata: Mapping[str, str]) -> bytes:
    builder = _CompactBuilder()
    builder.Finish(_Writer(model).create_model(metadata).Pack(builder), b"TFL3")
    return bytes(builder.Output())


def list_operators(content: bytes) -> list[str]:
    """Return the names of the builtin operators that a TFLite file uses."""
    model = schema.Model.GetRootAs(content)
    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    return sorted({names[model.OperatorCodes(index).BuiltinCode()] for index in range(model.OperatorCodesLength())})
