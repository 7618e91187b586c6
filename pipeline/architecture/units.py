"""The unit IR: an architecture as a flat list of units, which costs, modules, the bank and the kernels all read."""

import math
from enum import StrEnum
from typing import NamedTuple

from pipeline.architecture.description import OperatorType, Shape


class ChannelGroup(NamedTuple):
    """Consecutive channels, named for their producer. The bank shares weights group by group."""

    origin: str
    width: int


class UnitRole(StrEnum):
    """The part of the network that a unit implements."""

    STEM = "stem"
    BOTTLENECK = "bottleneck"
    OPERATION = "operation"
    ALIGNMENT = "alignment"  # downsamples an earlier feature map, to concatenate it with smaller ones
    TRANSITION = "transition"
    HEAD = "head"
    CLASSIFIER = "classifier"


class Unit(NamedTuple):
    """concatenate(inputs) -> [BN] -> [activation] -> operator -> [output BN] -> [output activation] -> [dropout].

    `ADD` and `MULTIPLY` take two separate inputs, and `source` describes the first.
    Sliding windows are zero-padded so that a side becomes ceil(side / stride).
    """

    name: str
    inputs: tuple[int, ...]  # maps of one size: 0 is the image, i + 1 the output of unit i
    channel_groups: tuple[ChannelGroup, ...]  # the concatenated input's channels
    source: Shape  # the concatenated input
    norm: bool
    activate: bool
    kind: OperatorType
    kernel: tuple[int, int]
    stride: int
    dilation: int
    output: Shape
    dropout: bool
    role: UnitRole
    block_index: int | None  # into `Architecture.blocks`, a transition's being the preceding block; None elsewhere
    layer_index: int | None  # into that block's layers; None outside a layer
    bias: bool = False  # of a convolution; a linear layer always has one
    output_norm: bool = False
    output_activation: str = "none"

    @property
    def padding(self) -> tuple[int, int]:
        return self.dilation * (self.kernel[0] // 2), self.dilation * (self.kernel[1] // 2)

    @property
    def weight_shape(self) -> tuple[int, ...] | None:
        match self.kind:
            case OperatorType.CONV:
                return self.output.channels, self.source.channels, *self.kernel
            case OperatorType.DEPTHWISE:
                return self.output.channels, 1, *self.kernel
            case OperatorType.LINEAR:
                return self.output.channels, self.source.channels
        return None

    @property
    def parameters(self) -> dict[str, tuple[int, ...]]:
        """The parameter shapes by name, in the order of the network's flat weight vector."""
        shapes: dict[str, tuple[int, ...]] = {}
        if self.norm:
            shapes["norm.weight"] = shapes["norm.bias"] = (self.source.channels,)
        if shape := self.weight_shape:
            shapes["operator.weight"] = shape
        if self.bias or self.kind is OperatorType.LINEAR:
            shapes["operator.bias"] = (self.output.channels,)
        if self.output_norm:
            shapes["output_norm.weight"] = shapes["output_norm.bias"] = (self.output.channels,)
        return shapes

    @property
    def batch_norms(self) -> dict[str, int]:
        """The channel count of each BN by name, in the order of the network's statistics."""
        channels = {"norm": self.norm * self.source.channels, "output_norm": self.output_norm * self.output.channels}
        return {name: count for name, count in channels.items() if count}

    @property
    def param_count(self) -> int:
        return sum(map(math.prod, self.parameters.values()))

    @property
    def macs(self) -> int:
        return math.prod(self.weight_shape or (0,)) * self.output.height * self.output.width
