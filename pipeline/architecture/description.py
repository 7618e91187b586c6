"""`DenseArchitecture`: the description of a DenseNet-like network, in which BN precedes each convolution."""

from enum import StrEnum
from typing import NamedTuple


class Shape(NamedTuple):
    height: int
    width: int
    channels: int


class OperatorType(StrEnum):
    CONV = "conv"
    DEPTHWISE = "depthwise"
    AVERAGE = "average"  # sliding-window pooling, as a layer's operation
    MAXIMUM = "maximum"
    BLOCK_AVERAGE_POOL = "shrink"  # the mean of each non-overlapping window; windows at an odd edge are smaller
    LINEAR = "linear"  # the classifier
    ADD = "add"  # of two inputs
    MULTIPLY = "multiply"  # of the first input by the second, which has one value for each channel


class Stage(NamedTuple):
    """One convolution or pooling of an operation."""

    kind: OperatorType
    kernel: tuple[int, int]
    dilation: int = 1


class Operation(NamedTuple):
    name: str
    stages: tuple[Stage, ...]


_POINTWISE = Stage(OperatorType.CONV, (1, 1))

# 1 to 8 are the 2020 paper's gene values.
OPERATIONS = {
    1: Operation("1x3 3x1", (Stage(OperatorType.CONV, (1, 3)), Stage(OperatorType.CONV, (3, 1)))),
    2: Operation("1x7 7x1", (Stage(OperatorType.CONV, (1, 7)), Stage(OperatorType.CONV, (7, 1)))),
    3: Operation("3x3 dilated", (Stage(OperatorType.CONV, (3, 3), dilation=2),)),
    4: Operation("1x1", (_POINTWISE,)),
    5: Operation("3x3", (Stage(OperatorType.CONV, (3, 3)),)),
    6: Operation("3x3 depthwise", (Stage(OperatorType.DEPTHWISE, (3, 3)), _POINTWISE)),
    7: Operation("5x5 depthwise", (Stage(OperatorType.DEPTHWISE, (5, 5)), _POINTWISE)),
    8: Operation("7x7 depthwise", (Stage(OperatorType.DEPTHWISE, (7, 7)), _POINTWISE)),
    9: Operation("3x3 average", (Stage(OperatorType.AVERAGE, (3, 3)), _POINTWISE)),
    10: Operation("3x3 maximum", (Stage(OperatorType.MAXIMUM, (3, 3)), _POINTWISE)),
    11: Operation("5x5", (Stage(OperatorType.CONV, (5, 5)),)),
    12: Operation("7x7", (Stage(OperatorType.CONV, (7, 7)),)),
}


class OperationCode(int):
    """A key of OPERATIONS, or 0 for a skipped layer. Its text is the operation's name."""

    def __str__(self) -> str:
        return OPERATIONS[self].name if self else "no layer"


class Layer(NamedTuple):
    """concatenate(inputs) -> BN -> ReLU -> 1x1 to `bottleneck` -> BN -> ReLU -> operation -> `growth` channels."""

    position: int  # from 1; a block may skip positions
    inputs: tuple[int, ...]  # 0 is the block's input, any other number a layer's position
    bottleneck: int
    operation: int  # a key of OPERATIONS
    growth: int
    stride: int = 1


class LayerOptions(NamedTuple):
    """The options that all layers share."""

    activation: str = "relu"
    batch_norm: bool = True
    dropout: float = 0.0
    transition: str = "densenet"


class DenseArchitecture(NamedTuple):
    image: Shape
    classes: int
    stem: int
    blocks: tuple[tuple[Layer, ...], ...]
    layer_options: LayerOptions = LayerOptions()


class InfeasibleError(ValueError):
    """A chromosome does not decode to a valid network. The message is the reason."""


def compute_transition_width(channels: int) -> int:
    return max(1, channels // 2)
