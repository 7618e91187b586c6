"""The network as stock PyTorch modules. Users export it, and the kernel back ends must match it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pipeline.architecture import Architecture, LayerOptions, OperatorType, Unit, lower_architecture

BATCH_NORM_EPSILON = 1e-5  # the default of nn.BatchNorm2d
ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU, "gelu": nn.GELU}
ACTIVATIONS |= {"relu6": nn.ReLU6, "hardswish": nn.Hardswish, "hardsigmoid": nn.Hardsigmoid}
ELEMENTWISE_FUNCTIONS: dict[OperatorType, Callable[..., Tensor]] = {
    OperatorType.ADD: torch.add,
    OperatorType.MULTIPLY: torch.mul,
}


def _make_activation(name: str, follows_norm: bool) -> nn.Module:
    return nn.ReLU(inplace=True) if follows_norm and name == "relu" else ACTIVATIONS[name]()


def _make_operator(unit: Unit) -> nn.Module:
    channels = unit.source.channels, unit.output.channels
    match unit.kind:
        case OperatorType.CONV | OperatorType.DEPTHWISE:
            groups = unit.source.channels if unit.kind is OperatorType.DEPTHWISE else 1
            # A stride has no effect along a side of 1, but there oneDNN leaves a bf16 weight gradient uninitialized.
            stride = min(unit.stride, unit.source.height), min(unit.stride, unit.source.width)
            return nn.Conv2d(*channels, unit.kernel, stride, unit.padding, unit.dilation, groups, bias=unit.bias)
        case OperatorType.AVERAGE:
            return nn.AvgPool2d(unit.kernel, unit.stride, unit.padding)
        case OperatorType.MAXIMUM:
            return nn.MaxPool2d(unit.kernel, unit.stride, unit.padding)
        case OperatorType.BLOCK_AVERAGE_POOL if unit.output[:2] == (1, 1):
            return nn.AdaptiveAvgPool2d(1)
        case OperatorType.BLOCK_AVERAGE_POOL:
            return nn.AvgPool2d(unit.kernel, ceil_mode=True)
        case OperatorType.LINEAR:
            return nn.Linear(*channels)
        case OperatorType.ADD | OperatorType.MULTIPLY:
            return nn.Identity()  # `Network.forward` combines the inputs


def _make_unit_module(unit: Unit, options: LayerOptions) -> nn.Sequential:
    module = nn.Sequential()
    if unit.norm:
        module.add_module("norm", nn.BatchNorm2d(unit.source.channels))
    if unit.activate:
        module.add_module("activation", _make_activation(options.activation, unit.norm))
    if unit.kind is OperatorType.LINEAR:
        module.add_module("flatten", nn.Flatten())
    if unit.kernel == (1, 1) and unit.stride > 1:
        # oneDNN overruns a buffer in the weight gradient of a strided 1x1 convolution with few channels.
        module.add_module("subsample", nn.AvgPool2d(1, unit.stride))
        unit = unit._replace(stride=1)
    module.add_module("operator", _make_operator(unit))
    if unit.output_norm:
        module.add_module("output_norm", nn.BatchNorm2d(unit.output.channels))
    if unit.output_activation != "none":
        module.add_module("output_activation", _make_activation(unit.output_activation, unit.output_norm))
    if unit.dropout:
        module.add_module("dropout", nn.Dropout(options.dropout))
    return module


class Network(nn.Module):
    """Maps normalised images, N x C x H x W, to logits."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        units = lower_architecture(architecture)
        self.inputs = [unit.inputs for unit in units]
        self.elementwise = [ELEMENTWISE_FUNCTIONS.get(unit.kind) for unit in units]
        self.last_consumer = {source: number for number, inputs in enumerate(self.inputs, 1) for source in inputs}
        for unit in units:
            self.add_module(unit.name, _make_unit_module(unit, architecture.layer_options))

    def forward(self, images: Tensor) -> Tensor:
        maps = {0: images}
        for number, (inputs, module) in enumerate(zip(self.inputs, self.children(), strict=True), 1):
            sources = [maps.pop(source) if self.last_consumer[source] == number else maps[source] for source in inputs]
            if combine := self.elementwise[number - 1]:
                sources = [combine(*sources)]
            maps[number] = module(torch.cat(sources, 1) if len(sources) > 1 else sources[0])
        return maps[len(self.inputs)]
