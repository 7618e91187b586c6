"""Lowering of a `MobileArchitecture` to units."""

from collections.abc import Sequence
from typing import Any

from pipeline.architecture.description import OperatorType, Shape
from pipeline.architecture.mobile import Convolution, Merge, MobileArchitecture, get_layer_name, get_unit_prefix
from pipeline.architecture.units import ChannelGroup, Unit, UnitRole


class _MobileUnitBuilder:
    """Feature maps are referred to by their number, as in `Unit.inputs`."""

    def __init__(self, architecture: MobileArchitecture) -> None:
        self.prefix = get_unit_prefix(architecture.backbone)
        self.units: list[Unit] = []
        self.shapes, self.origins = [architecture.image], ["image"]
        self.role = UnitRole.STEM
        self.block_index: int | None = None
        self.layer_index: int | None = None

    def add_unit(
        self,
        name: str,
        inputs: Sequence[int],
        kind: OperatorType,
        *,
        width: int | None = None,
        origin: str = "hidden",
        kernel: tuple[int, int] = (1, 1),
        stride: int = 1,
        dropout: bool = False,
        **output_fields: Any,
    ) -> int:
        """Append a unit and return the number of its output, which has `width` channels, or else the input's."""
        concatenated = inputs[:1] if kind in (OperatorType.ADD, OperatorType.MULTIPLY) else inputs
        groups = tuple([ChannelGroup(self.origins[number], self.shapes[number].channels) for number in concatenated])
        height, side, _ = self.shapes[inputs[0]]
        source = Shape(height, side, sum([group.width for group in groups]))
        if kind is OperatorType.BLOCK_AVERAGE_POOL:
            kernel, output = (height, side), Shape(1, 1, source.channels)
        else:
            output = Shape(-(-height // stride), -(-side // stride), width or source.channels)
        name = name if kind is OperatorType.LINEAR else self.prefix + name
        location = self.role, self.block_index, self.layer_index
        self.units.append(
            Unit(
                name,
                tuple(inputs),
                groups,
                source,
                False,
                False,
                kind,
                kernel,
                stride,
                1,
                output,
                dropout,
                *location,
                **output_fields,
            )
        )
        self.shapes.append(output)
        self.origins.append(origin)
        return len(self.units)

    def add_convolution(self, name: str, inputs: Sequence[int], conv: Convolution, origin: str = "hidden") -> int:
        output = self.add_unit(
            name,
            inputs,
            OperatorType.DEPTHWISE if conv.depthwise else OperatorType.CONV,
            width=conv.width,
            origin=origin,
            kernel=(conv.kernel, conv.kernel),
            stride=conv.stride,
            bias=not conv.batch_norm,
            output_norm=conv.batch_norm,
            output_activation=conv.activation,
        )
        if not conv.squeeze_width:
            return output
        gate = self.add_unit(f"{name}_squeeze", [output], OperatorType.BLOCK_AVERAGE_POOL)
        for step, width, activation in ("reduce", conv.squeeze_width, "relu"), ("excite", conv.width, "hardsigmoid"):
            gate = self.add_convolution(
                f"{name}_{step}", [gate], Convolution(step, width, activation=activation, batch_norm=False)
            )
        return self.add_unit(f"{name}_scale", [output, gate], OperatorType.MULTIPLY, origin=origin)


def lower_mobile_architecture(architecture: MobileArchitecture) -> tuple[Unit, ...]:
    builder = _MobileUnitBuilder(architecture)
    maps = [builder.add_convolution("stem", [0], architecture.stem, "stem")]
    builder.role = UnitRole.OPERATION
    for builder.block_index, layers in enumerate(architecture.blocks):
        block_origin = f"block{builder.block_index + 1}"
        for builder.layer_index, layer in enumerate(layers):
            name, output = get_layer_name(builder.block_index, layer), maps
            for conv in layer.convolutions:
                origin = name if layer.merge is Merge.CONCATENATE else block_origin
                is_last = conv is layer.convolutions[-1]
                output = [builder.add_convolution(f"{name}_{conv.name}", output, conv, origin if is_last else "hidden")]
            if layer.merge is Merge.ADD:
                output = [builder.add_unit(f"{name}_add", maps + output, OperatorType.ADD, origin=block_origin)]
            maps = maps + output if layer.merge is Merge.CONCATENATE else output
    builder.role, builder.block_index, builder.layer_index = UnitRole.HEAD, None, None
    for conv in architecture.head:
        maps = [builder.add_convolution(conv.name, maps, conv)]
    dropout = architecture.layer_options.dropout > 0
    features = builder.add_unit("pool", maps, OperatorType.BLOCK_AVERAGE_POOL, dropout=dropout)
    for conv in architecture.hidden:
        features = builder.add_convolution(conv.name, [features], conv)
    # Networks share classifier weights in a bank only if their features come from the same unit.
    builder.role, builder.origins[features] = (
        UnitRole.CLASSIFIER,
        builder.units[features - 2 + bool(architecture.hidden)].name,
    )
    builder.add_unit("classifier", [features], OperatorType.LINEAR, width=architecture.classes)
    return tuple(builder.units)
