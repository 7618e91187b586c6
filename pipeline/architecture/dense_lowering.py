"""Lowering of an `DenseArchitecture` to units."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.architecture.description import (
    OPERATIONS,
    DenseArchitecture,
    InfeasibleError,
    Layer,
    OperatorType,
    Shape,
    compute_transition_width,
)
from pipeline.architecture.units import ChannelGroup, Unit, UnitRole

MAX_STEM_OUTPUT_SIDE = 48  # the stem's stride doubles until its output's longer side is at most this
MIN_POOLED_SIDE = 4  # a transition does not pool a feature map whose nominal side is below this


class _FeatureMap(NamedTuple):
    number: int  # as in `Unit.inputs`
    shape: Shape
    channel_groups: tuple[ChannelGroup, ...]
    scale: int  # the downsampling factor from the stem's output


def _concatenate_maps(maps: Sequence[_FeatureMap]) -> tuple[tuple[int, ...], Shape, tuple[ChannelGroup, ...]]:
    """Return the numbers, joint shape and channel groups of `maps`."""
    if len(maps) == 1:  # the fast path: a generation lowers thousands of networks
        return (maps[0].number,), maps[0].shape, maps[0].channel_groups
    numbers, shapes, groups, _ = zip(*maps, strict=True)
    height, width, _ = shapes[0]
    return numbers, Shape(height, width, sum([shape.channels for shape in shapes])), sum(groups, ())


class _UnitBuilder:
    def __init__(self, architecture: DenseArchitecture) -> None:
        self.layer_options = architecture.layer_options
        self.units: list[Unit] = []
        self.aligned_maps: dict[tuple[int, int], _FeatureMap] = {}  # by source number and scale
        self.block_index: int | None = None
        self.layer_index: int | None = None

    def add_unit(
        self,
        name: str,
        role: UnitRole,
        maps: Sequence[_FeatureMap],
        kind: OperatorType,
        kernel: tuple[int, int] = (1, 1),
        *,
        output_group: ChannelGroup | None = None,
        stride: int = 1,
        dilation: int = 1,
        norm: bool = False,
        activate: bool = False,
        dropout: bool = False,
    ) -> _FeatureMap:
        """Append a unit and return its output. Without `output_group`, it keeps the channels of `maps`."""
        inputs, source, groups = _concatenate_maps(maps)
        height, width, channels = source
        row_stride, column_stride = kernel if kind is OperatorType.BLOCK_AVERAGE_POOL else (stride, stride)
        output = Shape(
            -(-height // row_stride), -(-width // column_stride), output_group.width if output_group else channels
        )
        norm &= self.layer_options.batch_norm
        activate &= self.layer_options.activation != "none"
        dropout &= self.layer_options.dropout > 0
        self.units.append(
            Unit(
                name,
                inputs,
                groups,
                source,
                norm,
                activate,
                kind,
                kernel,
                stride,
                dilation,
                output,
                dropout,
                role,
                self.block_index,
                self.layer_index,
            )
        )
        return _FeatureMap(
            len(self.units), output, (output_group,) if output_group else groups, maps[0].scale * row_stride
        )

    def align_maps(self, maps: Sequence[_FeatureMap]) -> list[_FeatureMap]:
        """Average-pool `maps` to the size of the smallest one."""
        scales = {source.scale for source in maps}
        if len(scales) == 1:
            return list(maps)
        scale = max(scales)
        for source in maps:
            if source.scale < scale and (source.number, scale) not in self.aligned_maps:
                window = scale // source.scale
                name = f"{self.units[source.number - 1].name}_by{window}"
                self.aligned_maps[source.number, scale] = self.add_unit(
                    name, UnitRole.ALIGNMENT, [source], OperatorType.BLOCK_AVERAGE_POOL, (window, window)
                )
        return [self.aligned_maps.get((source.number, scale), source) for source in maps]

    def add_layer(self, block_number: int, layer: Layer, maps: dict[int, _FeatureMap]) -> _FeatureMap:
        """Append the units of `layer`. `maps` holds the block's feature maps by layer position."""
        if not layer.inputs:
            raise InfeasibleError(f"layer {layer.position} has no input")
        name = f"block{block_number}_layer{layer.position}"
        inputs = self.align_maps([maps[position] for position in layer.inputs])
        if layer.stride > 1:
            _check_downsampling(inputs[0], f"the stride of block{block_number} layer{layer.position}")
        output = self.add_unit(
            f"{name}_bottleneck",
            UnitRole.BOTTLENECK,
            inputs,
            OperatorType.CONV,
            output_group=ChannelGroup("bottleneck", layer.bottleneck),
            norm=True,
            activate=True,
            dropout=True,
        )
        stages = OPERATIONS[layer.operation].stages
        for index, (kind, kernel, dilation) in enumerate(stages):
            output = self.add_unit(
                f"{name}_op{layer.operation}{'ab'[index]}",
                UnitRole.OPERATION,
                [output],
                kind,
                kernel,
                output_group=ChannelGroup(f"layer{layer.position}", layer.growth)
                if kind is OperatorType.CONV
                else None,
                stride=layer.stride if index == 0 else 1,
                dilation=dilation,
                norm=index == 0,
                activate=index == 0,
                dropout=index == len(stages) - 1,
            )
        return output

    def add_block(self, block_index: int, layers: Sequence[Layer], block_input: _FeatureMap) -> list[_FeatureMap]:
        """Append the units of `layers`. Return `block_input` and every layer's output, aligned to one size."""
        self.block_index, maps = block_index, {0: block_input}
        for index, layer in enumerate(layers):
            self.layer_index = index
            maps[layer.position] = self.add_layer(block_index + 1, layer, maps)
        self.layer_index = None
        return self.align_maps(list(maps.values()))

    def add_transition(self, name: str, maps: Sequence[_FeatureMap], downsample: bool) -> _FeatureMap:
        group = ChannelGroup("input", compute_transition_width(sum(source.shape.channels for source in maps)))
        role, preactivate = UnitRole.TRANSITION, self.layer_options.transition == "densenet"
        output = self.add_unit(
            name, role, maps, OperatorType.CONV, output_group=group, norm=True, activate=preactivate, dropout=True
        )
        if downsample:
            _check_downsampling(output, f"the pooling of {name}")
        elif preactivate:
            return output
        window = (2, 2) if downsample else (1, 1)
        return self.add_unit(
            f"{name}_pool", role, [output], OperatorType.BLOCK_AVERAGE_POOL, window, activate=not preactivate
        )


def _check_downsampling(source: _FeatureMap, description: str) -> None:
    if source.shape.height == source.shape.width == 1:
        raise InfeasibleError(f"{description} meets a 1x1 map")


def lower_dense_architecture(architecture: DenseArchitecture) -> tuple[Unit, ...]:
    """Return the units of `architecture` in execution order. Raises `InfeasibleError`."""
    builder = _UnitBuilder(architecture)
    image = architecture.image
    stride = 1
    while max(image.height, image.width) > MAX_STEM_OUTPUT_SIDE * stride:
        stride *= 2
    window = max(3, 2 * stride - 1)
    pixels = _FeatureMap(0, image, (ChannelGroup("image", image.channels),), 1)
    stem = ChannelGroup("input", architecture.stem)
    block_input = builder.add_unit(
        "stem", UnitRole.STEM, [pixels], OperatorType.CONV, (window, window), output_group=stem, stride=stride
    )
    side = min(block_input.shape.height, block_input.shape.width)
    for index, layers in enumerate(architecture.blocks):
        outputs = builder.add_block(index, layers, block_input)
        if index + 1 < len(architecture.blocks):
            block_input = builder.add_transition(f"transition{index + 1}", outputs, side >= MIN_POOLED_SIDE)
            side = -(-side // 2)
    builder.block_index = None
    features = builder.add_unit(
        "head", UnitRole.HEAD, outputs, OperatorType.BLOCK_AVERAGE_POOL, outputs[0].shape[:2], norm=True, activate=True
    )
    classes = ChannelGroup("classes", architecture.classes)
    builder.add_unit("classifier", UnitRole.CLASSIFIER, [features], OperatorType.LINEAR, output_group=classes)
    return tuple(builder.units)
