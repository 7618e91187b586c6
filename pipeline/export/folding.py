"""An inference graph with its weights, into which BN and the input's scaling are folded."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.architecture.graph import WEIGHTED_TYPES, Graph, Node, NodeType, get_weight_shape, is_stem
from pipeline.export.classifier import Classifier


class FoldedModel(NamedTuple):
    graph: Graph
    weights: dict[int, Tensor]  # by node index, with the shapes of `get_weight_shape`
    biases: dict[int, Tensor]  # of the weighted nodes


def _fold_node(network: nn.Module, node: Node, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    weight, bias = torch.full(shape, 1 / math.prod(node.kernel)), torch.zeros(shape[0])
    scale, channels = torch.ones(shape[0]), slice(node.first_channel, node.first_channel + shape[0])
    if node.operator:
        parameters = {key: value[channels] for key, value in network.get_submodule(node.operator).state_dict().items()}
        weight, bias = parameters["weight"], parameters.get("bias", bias)
        weight = weight[:, :, None, None] if weight.dim() == 2 else weight
        weight = functional.pad(weight, (0, shape[3] - weight.shape[3], 0, shape[2] - weight.shape[2]))
    if node.norm:
        norm = network.get_submodule(node.norm)
        assert isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None
        scale = (norm.weight * (norm.running_var + norm.eps).rsqrt())[channels]
        bias = (bias - norm.running_mean[channels]) * scale + norm.bias[channels]
    return weight * (node.gain * scale).view(-1, 1, 1, 1), node.gain * bias + node.offset


@torch.no_grad()
def fold_classifier(classifier: Classifier, graph: Graph) -> FoldedModel:
    model = FoldedModel(graph, {}, {})
    for index, node in enumerate(graph):
        if (shape := get_weight_shape(graph, node)) is None:
            continue
        if node.kind is NodeType.CENTER:
            weight = -classifier.mean.view(1, -1, 1, 1).expand(shape)
        elif node.kind is NodeType.SHIFT:
            weight = torch.full(shape, node.offset)
        elif node.kind is NodeType.EDGE_SCALE:
            weight = torch.ones(shape)
            weight[:, :, -1, :] *= node.kernel[0] / (node.kernel[0] - node.padding[2])
            weight[:, :, :, -1] *= node.kernel[1] / (node.kernel[1] - node.padding[3])
        else:
            weight, bias = _fold_node(classifier.network, node, shape)
            if is_stem(graph, node):
                weight = weight * classifier.scale.view(1, -1, 1, 1)
            model.biases[index] = bias
        model.weights[index] = weight.contiguous()
    return model


def _pad_map(values: Tensor, node: Node, value: float = 0.0) -> Tensor:
    top, left, bottom, right = node.padding
    return functional.pad(values, (left, right, top, bottom), value=value)


def _run_convolution(node: Node, values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    padding = node.padding[:2]
    if padding != node.padding[2:]:
        values, padding = _pad_map(values, node), (0, 0)
    stride = node.stride
    if node.kernel == (1, 1) and stride != (1, 1):  # avoids the oneDNN fault that `models.module` describes
        values, stride = values[:, :, :: stride[0], :: stride[1]], (1, 1)
    groups = len(weight) if node.kind is NodeType.DEPTHWISE else 1
    return functional.conv2d(values, weight, bias, stride, padding, node.dilation, groups)


def _run_node(model: FoldedModel, index: int, inputs: list[Tensor]) -> Tensor:
    node, values = model.graph[index], inputs[0]
    if node.kind in WEIGHTED_TYPES:
        return _run_convolution(node, values, model.weights[index], model.biases[index])
    operations: dict[NodeType, Callable[[], Tensor]] = {
        NodeType.CAST: values.float,
        NodeType.CENTER: lambda: values + model.weights[index],
        NodeType.SHIFT: lambda: values + model.weights[index],
        NodeType.EDGE_SCALE: lambda: values * model.weights[index],
        NodeType.ZERO_PAD: lambda: _pad_map(values, node),
        NodeType.MINIMUM_PAD: lambda: _pad_map(values, node, values.min().item()),
        NodeType.AVERAGE_POOL: lambda: functional.avg_pool2d(values, node.kernel, ceil_mode=True),
        NodeType.MAX_POOL: lambda: functional.max_pool2d(_pad_map(values, node, -math.inf), node.kernel, node.stride),
        NodeType.MEAN: lambda: values.mean((2, 3), keepdim=True),
        NodeType.CONCATENATE: lambda: torch.cat(inputs, 1),
        NodeType.ADD: lambda: values + inputs[1],
        NodeType.MULTIPLY: lambda: values * inputs[1],
        NodeType.HARD_SWISH: lambda: functional.hardswish(values),
        NodeType.SIGMOID: values.sigmoid,
        NodeType.GELU: lambda: functional.gelu(values),
    }
    return operations[node.kind]()


def compute_logits(model: FoldedModel, images: Tensor, hook: Callable[[int, Tensor], Tensor] | None = None) -> Tensor:
    """Run the graph up to its softmax on uint8 N x H x W x C `images`. `hook` may replace each node's output."""
    last_uses = {source: index for index, node in enumerate(model.graph) for source in node.inputs}
    outputs = {0: images.permute(0, 3, 1, 2)}
    for index, node in enumerate(model.graph[1:-1], 1):
        output = _run_node(model, index, [outputs[source] for source in node.inputs])
        if node.clip_limit is not None:
            output = functional.hardtanh(output, 0, node.clip_limit)
        outputs = {source: values for source, values in outputs.items() if last_uses[source] > index}
        outputs[index] = hook(index, output) if hook else output
    return outputs[model.graph[-1].inputs[0]].flatten(1)
