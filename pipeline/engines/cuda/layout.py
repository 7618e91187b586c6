"""The memory layout of feature maps and weights. Concatenated feature maps are adjacent columns of one buffer."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from pipeline.architecture import OperatorType, Unit
from pipeline.engines.cuda.support import BINARY_OPERATORS, has_mobile_form, is_concatenation
from pipeline.engines.fused import has_output_transform, move_pooling_before_convolution

CHANNEL_ALIGNMENT = 8  # every feature map is padded to a multiple of this many columns, so that loads are 16 bytes wide
UNUSED = -1


@dataclass(eq=False)
class Buffer:
    """A matrix of pixels x columns that stores one or more feature maps."""

    height: int
    width: int
    columns: int = 0
    feature_map_count: int = 0
    global_start: int = 0  # its first column, counting through all buffers

    @property
    def pitch(self) -> int:
        """The row pitch. Rows of a shared buffer are aligned to 32-byte memory sectors."""
        return self.columns if self.feature_map_count == 1 else _round_up(self.columns, 2 * CHANNEL_ALIGNMENT)


class ColumnRange(NamedTuple):
    """Adjacent columns of a buffer."""

    buffer: Buffer
    start: int
    channels: np.ndarray  # the channel in each column, or UNUSED

    @property
    def columns(self) -> int:
        return len(self.channels)

    @property
    def global_start(self) -> int:
        return self.buffer.global_start + self.start

    def get_channel_columns(self) -> np.ndarray:
        return np.argsort(self.channels)[np.count_nonzero(self.channels == UNUSED) :]


class Operand(NamedTuple):
    """Stored values, and the BN or bias and the activation that a kernel applies while it loads them."""

    values: ColumnRange  # from its first feature map to its last; other feature maps between them are UNUSED
    norm_start: int = 0  # its first BN column; 0 is the identity
    activation: str = "none"


class UnitLayout(NamedTuple):
    unit: Unit
    inputs: tuple[Operand, ...]  # two for `BINARY_OPERATORS`, and otherwise one
    output: Operand  # stored before the unit's output BN and activation
    weight_start: int  # in the packed weights


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _pad_channels(channels: int) -> np.ndarray:
    return np.array([*range(channels), *[UNUSED] * (-channels % CHANNEL_ALIGNMENT)])


def _concatenate_ranges(parts: list[ColumnRange]) -> ColumnRange:
    start, end = min(part.start for part in parts), max(part.start + part.columns for part in parts)
    channels, count = np.full(end - start, UNUSED), 0
    for part in parts:
        used = np.flatnonzero(part.channels != UNUSED)
        channels[part.start - start + used] = part.channels[used] + count
        count += len(used)
    return ColumnRange(parts[0].buffer, start, channels)


def _assign_buffers(units: list[Unit]) -> tuple[list[Buffer], list[ColumnRange], list[ColumnRange]]:
    """Return the buffers, the column range of each unit's first operand, and that of each feature map."""
    groups = DisjointSet(range(len(units) + 1))
    for unit in filter(is_concatenation, units):
        for source in unit.inputs:
            groups.merge(unit.inputs[0], source)
    buffers: dict[int, Buffer] = {}
    sources: list[ColumnRange] = []
    feature_maps: list[ColumnRange] = []
    for index, shape in enumerate([units[0].source, *(unit.output for unit in units)]):
        pooled = index and units[index - 1].kind is OperatorType.BLOCK_AVERAGE_POOL
        channels = sources[-1].channels if pooled else _pad_channels(shape.channels)
        buffer = buffers.setdefault(groups[index], Buffer(shape.height, shape.width))
        feature_maps.append(ColumnRange(buffer, buffer.columns, channels))
        buffer.columns, buffer.feature_map_count = buffer.columns + len(channels), buffer.feature_map_count + 1
        if index < len(units):
            inputs = units[index].inputs if is_concatenation(units[index]) else units[index].inputs[:1]
            sources.append(_concatenate_ranges([feature_maps[source] for source in inputs]))
    return list(buffers.values()), sources, feature_maps


def _compute_weight_indices(unit: Unit, source: ColumnRange, output: ColumnRange) -> tuple[np.ndarray, int]:
    """Return each weight's index in [input column, tap, output column] (depthwise: [tap, column]), and that size."""
    taps, inputs = np.arange(math.prod(unit.kernel)), source.get_channel_columns()
    if not unit.weight_shape:
        return np.empty(0, np.int64), 0
    if unit.kind is OperatorType.DEPTHWISE:
        return (taps * source.columns + inputs[:, None]).ravel(), len(taps) * source.columns
    rows = (inputs[:, None] * len(taps) + taps).ravel()
    indices = rows * output.columns + output.get_channel_columns()[:, None]
    return indices.ravel(), source.columns * len(taps) * output.columns


def _rewrite_mobile_units(lowered: tuple[Unit, ...]) -> list[Unit]:
    """Return the units without the classifier. The flat weights keep their order.

    The stem becomes a 1x1 convolution of the image's patches. A 1x1 pooling applies the last unit's BN and activation.
    """
    stem, *units = lowered[:-1]
    patches = stem.output._replace(channels=stem.source.channels * math.prod(stem.kernel))
    units.insert(0, stem._replace(source=patches, kernel=(1, 1), stride=1, dilation=1))
    if has_output_transform(units[-1]):
        units.append(lowered[-1]._replace(kind=OperatorType.BLOCK_AVERAGE_POOL, kernel=(1, 1), output=units[-1].output))
    return units


class Layout:
    """The layout of all units except the classifier. It is valid for any batch size.

    The packed weights are `table_pitch` BN weights, `table_pitch` BN biases, and then the operators' weights. All
    padding is zero. The first `unscaled_columns` BN columns have a scale of 1: the identity, and then the biases.
    """

    def __init__(self, lowered: tuple[Unit, ...]) -> None:
        self.is_mobile, self.stem = has_mobile_form(lowered), lowered[0]
        units = _rewrite_mobile_units(lowered) if self.is_mobile else move_pooling_before_convolution(lowered)
        self.buffers, sources, feature_maps = _assign_buffers(units)
        self.image, self.features = feature_maps[0], feature_maps[-1]
        for previous, buffer in zip(self.buffers, self.buffers[1:], strict=False):
            buffer.global_start = previous.global_start + previous.columns
        assign_norms = self._assign_output_norms if self.is_mobile else self._assign_input_norms
        self.unscaled_columns = self.norm_columns = 0
        operands = assign_norms(units, sources, feature_maps)
        self.table_pitch = max(self.norm_columns, sum(buffer.columns for buffer in self.buffers))

        self.units: list[UnitLayout] = []
        self.packed_size = 2 * self.table_pitch
        no_indices = np.empty(0, np.int64)
        packed_indices, statistics_columns = [no_indices], [no_indices]
        self.norm_pixels: list[int] = []  # for each statistic, the pixels of one image that its BN reads
        for unit, (inputs, output) in zip(units, operands, strict=True):
            self.units.append(UnitLayout(unit, inputs, output, self.packed_size))
            weight_indices, size = _compute_weight_indices(unit, inputs[0].values, output.values)
            indices = {"operator.weight": self.packed_size + weight_indices}
            for name, (values, norm_start, _) in ("norm", inputs[0]), ("output_norm", output):
                columns = norm_start + values.get_channel_columns()
                indices |= {f"{name}.weight": columns, f"{name}.bias": self.table_pitch + columns}
                if name in unit.batch_norms:
                    statistics_columns.append(columns)
                    self.norm_pixels += [values.buffer.height * values.buffer.width] * len(columns)
            indices["operator.bias"] = indices["output_norm.bias"]
            packed_indices += [indices[name] for name in unit.parameters]
            self.packed_size += size
        self.packed_indices = np.concatenate(packed_indices)  # the packed index of each flat weight
        self.statistics_columns = np.concatenate(statistics_columns)  # the BN column of each statistic

    def _allocate_norm_columns(self, count: int) -> int:
        self.norm_columns += count
        return self.norm_columns - count

    def _assign_input_norms(
        self, units: list[Unit], sources: list[ColumnRange], feature_maps: list[ColumnRange]
    ) -> list[tuple[tuple[Operand, ...], Operand]]:
        """Return each unit's inputs and output, with BN columns for each unit that starts with a BN."""
        pairs = list(zip(units, sources, strict=True))
        self.unscaled_columns = self.norm_columns = max(source.columns for unit, source in pairs if not unit.norm)
        starts = [self._allocate_norm_columns(source.columns) if unit.norm else 0 for unit, source in pairs]
        return [
            ((Operand(source, start, "relu" if unit.activate else "none"),), Operand(output))
            for (unit, source), start, output in zip(pairs, starts, feature_maps[1:], strict=True)
        ]

    def _assign_output_norms(
        self, units: list[Unit], sources: list[ColumnRange], feature_maps: list[ColumnRange]
    ) -> list[tuple[tuple[Operand, ...], Operand]]:
        """Return each unit's inputs and output, with BN columns for each buffer, which all its consumers share."""
        pairs = list(zip(units, feature_maps[1:], strict=True))
        self._allocate_norm_columns(max(buffer.columns for buffer in self.buffers))
        biased = dict.fromkeys(output.buffer for unit, output in pairs if unit.bias)
        normalised = dict.fromkeys(output.buffer for unit, output in pairs if unit.output_norm)
        starts = {buffer: self._allocate_norm_columns(buffer.columns) for buffer in biased}
        self.unscaled_columns = self.norm_columns
        starts |= {buffer: self._allocate_norm_columns(buffer.columns) for buffer in normalised}
        activations = {output.buffer: unit.output_activation for unit, output in pairs}

        def make_operand(values: ColumnRange) -> Operand:
            if values.buffer not in starts:
                return Operand(values)
            return Operand(values, starts[values.buffer] + values.start, activations[values.buffer])

        operands = []
        for (unit, output), source in zip(pairs, sources, strict=True):
            others = [feature_maps[unit.inputs[1]]] if unit.kind in BINARY_OPERATORS else []
            operands.append((tuple(map(make_operand, (source, *others))), make_operand(output)))
        return operands
