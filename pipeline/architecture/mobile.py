"""`MobileArchitecture`: the description of a network in which BN follows each convolution."""

from enum import StrEnum
from typing import NamedTuple

from pipeline.architecture.description import LayerOptions, Shape

EXPAND, PROJECT = "expand", "project"


class Merge(StrEnum):
    """How a layer's output is combined with its input."""

    NONE = "none"
    ADD = "add"
    CONCATENATE = "concatenate"


class Convolution(NamedTuple):
    """convolution -> BN or bias -> activation -> [squeeze-excite]."""

    name: str  # unique within its layer
    width: int
    kernel: int = 1
    stride: int = 1
    depthwise: bool = False
    activation: str = "none"
    batch_norm: bool = True
    squeeze_width: int = 0  # the hidden width of the squeeze-excite, or 0 for none


class MobileLayer(NamedTuple):
    position: int  # from 1; a block may skip positions
    convolutions: tuple[Convolution, ...]
    merge: Merge

    @property
    def operation_name(self) -> str:
        spatial = (conv for conv in self.convolutions if conv.kernel > 1)
        return " ".join(f"{c.kernel}x{c.kernel}{' dw' * c.depthwise}{' SE' * bool(c.squeeze_width)}" for c in spatial)

    @property
    def expansion_width(self) -> int | None:
        return next((conv.width for conv in self.convolutions if conv.name.startswith(EXPAND)), None)


class MobileArchitecture(NamedTuple):
    """stem -> blocks -> `head` -> global average pooling -> `hidden` -> classifier."""

    image: Shape  # the network's input, to which the stored images are resized
    classes: int
    backbone: str | None  # the key in `BACKBONES` of the network whose weights it inherits
    stem: Convolution
    blocks: tuple[tuple[MobileLayer, ...], ...]
    head: tuple[Convolution, ...]
    hidden: tuple[Convolution, ...]
    layer_options: LayerOptions = LayerOptions()  # only `dropout` applies, after the pooling
    minimizes_ram: bool = False  # whether its `tflite-int8` graph trades speed for a smaller arena


def get_unit_prefix(backbone: str | None) -> str:
    return f"{backbone}_" if backbone else ""


def get_layer_name(block_index: int, layer: MobileLayer) -> str:
    return f"block{block_index + 1}_layer{layer.position}"
