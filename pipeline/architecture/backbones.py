"""The supported timm architectures, as descriptions of their feature extractors."""

from collections.abc import Sequence

from pipeline.architecture.description import Shape
from pipeline.architecture.mobile import EXPAND, PROJECT, Convolution, Merge, MobileArchitecture, MobileLayer

RELU, RELU6, HARDSWISH = "relu", "relu6", "hardswish"
# Expansion width (0: none), depthwise kernel (0: none), squeeze-excite width, and an optional leading depthwise kernel
LayerSpec = tuple[int, ...]
BlockSpec = tuple[int, int, str, Sequence[LayerSpec]]  # output width, stride, activation, layers


def _make_blocks(width: int, specs: Sequence[BlockSpec]) -> tuple[tuple[MobileLayer, ...], ...]:
    """Make blocks of inverted bottlenecks for an input of `width` channels."""
    blocks = []
    for output_width, stride, activation, layer_specs in specs:
        layers = []
        for position, (expansion, kernel, squeeze_width, *start_kernels) in enumerate(layer_specs, 1):
            convolutions = [Convolution("start", width, start, depthwise=True) for start in start_kernels]
            if expansion:
                convolutions.append(Convolution(EXPAND, expansion, activation=activation))
            if kernel:
                depthwise = Convolution("depthwise", expansion or width, kernel, stride, True, activation)
                convolutions.append(depthwise._replace(squeeze_width=squeeze_width))
            merge = Merge.ADD if (stride, width) == (1, output_width) else Merge.NONE
            layers.append(MobileLayer(position, (*convolutions, Convolution(PROJECT, output_width)), merge))
            width, stride = output_width, 1
        blocks.append(tuple(layers))
    return tuple(blocks)


def _make_backbone(
    name: str,
    stem_width: int,
    activation: str,
    blocks: tuple[tuple[MobileLayer, ...], ...],
    head_width: int,
    *hidden: Convolution,
) -> MobileArchitecture:
    stem = Convolution("stem", stem_width, 3, 2, activation=activation)
    head = Convolution("head", head_width, activation=activation)
    return MobileArchitecture(Shape(224, 224, 3), 1000, name, stem, blocks, (head,), hidden)


def _make_v3(name: str, head_width: int, hidden_width: int, *specs: BlockSpec) -> MobileArchitecture:
    hidden = Convolution("hidden", hidden_width, activation=HARDSWISH, batch_norm=False)
    return _make_backbone(name, 16, HARDSWISH, _make_blocks(16, specs), head_width, hidden)


def _make_v2() -> MobileArchitecture:
    specs: list[BlockSpec] = [(16, 1, RELU6, [(0, 3, 0)])]
    for width, stride, depth in (24, 2, 2), (32, 2, 3), (64, 2, 4), (96, 1, 3), (160, 2, 3), (320, 1, 1):
        specs.append((width, stride, RELU6, [(6 * specs[-1][0], 3, 0), *[(6 * width, 3, 0)] * (depth - 1)]))
    return _make_backbone("mobilenetv2_100", 32, RELU6, _make_blocks(32, specs), 1280)


def _make_v4() -> MobileArchitecture:
    fused_blocks = tuple(
        (
            MobileLayer(
                1,
                (Convolution(EXPAND, expansion, 3, 2, activation=RELU), Convolution(PROJECT, width, activation=RELU)),
                Merge.NONE,
            ),
        )
        for expansion, width in ((32, 32), (96, 64))
    )
    specs: list[BlockSpec] = [
        (96, 2, RELU, [(192, 5, 0, 5), *[(192, 3, 0)] * 4, (384, 0, 0, 3)]),
        (128, 2, RELU, [(576, 3, 0, 3), (512, 5, 0, 5), (512, 5, 0), (384, 5, 0), (512, 3, 0), (512, 3, 0)]),
    ]
    hidden = Convolution("hidden", 1280, activation=RELU)
    return _make_backbone("mobilenetv4_conv_small", 32, RELU, fused_blocks + _make_blocks(64, specs), 960, hidden)


# A chromosome stores its backbone's 1-based position in this order, so entries may only be appended.
BACKBONES = {
    str(backbone.backbone): backbone
    for backbone in (
        _make_v3(
            "mobilenetv3_small_050",
            288,
            1024,
            (8, 2, RELU, [(0, 3, 8)]),
            (16, 2, RELU, [(40, 3, 0), (56, 3, 0)]),
            (24, 2, HARDSWISH, [(64, 5, 16), (144, 5, 40), (144, 5, 40)]),
            (24, 1, HARDSWISH, [(72, 5, 24), (72, 5, 24)]),
            (48, 2, HARDSWISH, [(144, 5, 40), (288, 5, 72), (288, 5, 72)]),
        ),
        _make_v3(
            "mobilenetv3_small_075",
            432,
            1024,
            (16, 2, RELU, [(0, 3, 8)]),
            (24, 2, RELU, [(72, 3, 0), (88, 3, 0)]),
            (32, 2, HARDSWISH, [(96, 5, 24), (192, 5, 48), (192, 5, 48)]),
            (40, 1, HARDSWISH, [(96, 5, 24), (120, 5, 32)]),
            (72, 2, HARDSWISH, [(240, 5, 64), (432, 5, 112), (432, 5, 112)]),
        ),
        _make_v3(
            "mobilenetv3_small_100",
            576,
            1024,
            (16, 2, RELU, [(0, 3, 8)]),
            (24, 2, RELU, [(72, 3, 0), (88, 3, 0)]),
            (40, 2, HARDSWISH, [(96, 5, 24), (240, 5, 64), (240, 5, 64)]),
            (48, 1, HARDSWISH, [(120, 5, 32), (144, 5, 40)]),
            (96, 2, HARDSWISH, [(288, 5, 72), (576, 5, 144), (576, 5, 144)]),
        ),
        _make_v3(
            "mobilenetv3_large_100",
            960,
            1280,
            (16, 1, RELU, [(0, 3, 0)]),
            (24, 2, RELU, [(64, 3, 0), (72, 3, 0)]),
            (40, 2, RELU, [(72, 5, 24), (120, 5, 32), (120, 5, 32)]),
            (80, 2, HARDSWISH, [(240, 3, 0), (200, 3, 0), (184, 3, 0), (184, 3, 0)]),
            (112, 1, HARDSWISH, [(480, 3, 120), (672, 3, 168)]),
            (160, 2, HARDSWISH, [(672, 5, 168), (960, 5, 240), (960, 5, 240)]),
        ),
        _make_v2(),
        _make_v4(),
    )
}
