"""Converts units to operations. BN, biases, activations, gates and dropout move to the consumers of their result."""

from functools import cached_property
from typing import NamedTuple

from pipeline.architecture import OperatorType, Shape, Unit
from pipeline.engines.cpu.arguments import ABSENT
from pipeline.engines.fused import compute_parameter_offsets, move_pooling_before_convolution


class Source(NamedTuple):
    """`activation(BN or bias(feature map)) * gate`. The offsets are those of `View`."""

    feature_map: int
    activation: str = "none"
    scale_start: int = ABSENT
    shift_start: int = ABSENT
    statistics_start: int = ABSENT
    gate: int | None = None  # a feature map of one pixel


class Operation(NamedTuple):
    unit: Unit  # of which only the operator and the shapes apply
    sources: tuple[Source, ...]
    output: int
    weight_start: int
    weight_end: int

    def list_inputs(self) -> list[int]:
        """Return the feature maps that it reads, with the gates and without the image."""
        return [index for source in self.sources for index in (source.feature_map, source.gate) if index]


class Cut(NamedTuple):
    """A point at which the remaining operations read only the latest output."""

    step_count: int
    weight_end: int  # this and the next bound what the earlier operations read
    statistics_end: int
    description: bytes  # of the operations since the previous cut


class FusedNetwork:
    """All units except the classifier. Feature maps are indices into `shapes`, and the image is the first."""

    def __init__(self, lowered: tuple[Unit, ...]) -> None:
        units = move_pooling_before_convolution(lowered)
        self.shapes, self.operations = [units[0].source], list[Operation]()
        self.dropout_masks: list[int] = []  # the gates that no operation writes
        results = [Source(0)]
        for unit, offsets in zip(units, compute_parameter_offsets(units), strict=True):
            sources = [results[number] for number in unit.inputs]
            if unit.kind is OperatorType.MULTIPLY:
                results.append(sources[0]._replace(gate=self._add_copy(unit, sources[1])))
                continue
            channel = 0
            for index, source in enumerate(sources if unit.norm or unit.activate else ()):
                starts = offsets.norm_start, offsets.norm_start + unit.source.channels, offsets.statistics_start
                norm = [start + channel for start in starts] if unit.norm else [ABSENT] * 3
                sources[index] = Source(source.feature_map, "relu" if unit.activate else "none", *norm)
                channel += self.shapes[source.feature_map].channels
            result = Source(
                self._add_operation(unit, tuple(sources), offsets.weight_start, offsets.end), unit.output_activation
            )
            if unit.output_norm or unit.bias:
                result = result._replace(shift_start=offsets.end - unit.output.channels)
            if unit.output_norm:
                statistics_start = offsets.statistics_start + unit.norm * unit.source.channels
                result = result._replace(
                    scale_start=offsets.end - 2 * unit.output.channels, statistics_start=statistics_start
                )
            if unit.dropout:
                self.dropout_masks.append(self._add_feature_map(unit.output))
                result = result._replace(gate=self.dropout_masks[-1])
            results.append(result)
        features = results[-1]
        self.features = (
            features.feature_map if features == Source(features.feature_map) else self._add_copy(units[-1], features)
        )

    @cached_property
    def last_readers(self) -> dict[int, int]:
        """For each feature map, the index of the last operation that reads it."""
        return {index: step for step, operation in enumerate(self.operations) for index in operation.list_inputs()}

    @cached_property
    def cuts(self) -> list[Cut]:
        cuts, last_read, weight_end, statistics_end, description = [], 0, 0, 0, ""
        for step, operation in enumerate(self.operations[:-1]):
            unit, weight_end = operation.unit, max(weight_end, operation.weight_end)
            description += repr(
                (unit.kind, unit.source, unit.output, unit.kernel, unit.stride, unit.dilation, operation[1:])
            )
            for source in operation.sources:
                if source.scale_start != ABSENT:
                    statistics_end = max(
                        statistics_end, source.statistics_start + self.shapes[source.feature_map].channels
                    )
            if last_read <= step:
                cuts.append(Cut(step + 1, weight_end, statistics_end, description.encode()))
                description = ""
            last_read = max(last_read, self.last_readers[operation.output])
        return cuts

    def _add_feature_map(self, shape: Shape) -> int:
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def _add_operation(self, unit: Unit, sources: tuple[Source, ...], *weight_range: int) -> int:
        self.operations.append(Operation(unit, sources, self._add_feature_map(unit.output), *weight_range))
        return self.operations[-1].output

    def _add_copy(self, unit: Unit, source: Source) -> int:
        """Store the values of `source` in a feature map of their own."""
        shape = self.shapes[source.feature_map]
        copy = unit._replace(kind=OperatorType.BLOCK_AVERAGE_POOL, kernel=(1, 1), stride=1, source=shape, output=shape)
        return self._add_operation(copy, (source,), ABSENT, ABSENT)
