"""Converts a fused network to the records and the sequences of kernel calls that run it."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate

import numpy as np

from pipeline.architecture import OperatorType, Unit
from pipeline.engines.cpu.activations import ACTIVATION_FIELDS
from pipeline.engines.cpu.arena import place_feature_maps
from pipeline.engines.cpu.arguments import ABSENT, CONV, DEPTHWISE, POOL, TABLE_BYTES, VIEW_BYTES, Step, View
from pipeline.engines.cpu.batch_norm import compute_norm_coefficients, reduce_moments, reduce_norm_gradients
from pipeline.engines.cpu.fusion import FusedNetwork, Operation, Source
from pipeline.engines.cpu.launch import Kernel
from pipeline.engines.cpu.operators import run_operator
from pipeline.engines.cpu.simd import (
    CACHE_LINE,
    FP32,
    LANES,
    VECTOR_BYTES,
    align_to_cache_line,
    count_vectors,
    get_item_size,
)
from pipeline.engines.cpu.small_depthwise import BAND_IMAGES
from pipeline.engines.cpu.weights import pack_weights, reduce_weight_gradients
from pipeline.engines.cpu.winograd_transforms import POINT_COUNT, count_segments

STEP_KINDS = {OperatorType.CONV: CONV, OperatorType.DEPTHWISE: DEPTHWISE}  # the other operators are POOL
ADDRESS_FIELDS = slice(View._fields.index("plane_stride"))
STRIDE_FIELDS = slice(ADDRESS_FIELDS.stop, View._fields.index("has_gate"))
PLANE_GAP = 49 * CACHE_LINE  # maps the planes of a band to different cache sets
POINTWISE_BAND_BYTES, SPATIAL_BAND_BYTES, DEPTHWISE_BAND_BYTES = 64 * 1024, 96 * 1024, 16 * 1024  # inputs and outputs
MIN_BAND_PIXELS, MIN_BAND_SEGMENTS = 96, 64  # amortise each read of a convolution's weights and weight gradient
TRANSFORM_COST = 64  # of one segment of one plane, in vector multiply-adds
SMALL_PIXELS_PER_TAP = 11  # the limit for `is_small_depthwise`
MIN_PARALLEL_WEIGHTS = 16384  # fewer are packed sooner than the threads start

Call = tuple[Kernel, int, bool]  # with the index of its step, and whether it runs on all threads


def _choose_segment_width(unit: Unit, kernel_height: int, kernel_width: int) -> int:
    """Return the outputs of one transform of Winograd's algorithm, or 0 if it is inapplicable or costs more."""
    if unit.stride > 1 or not 1 < kernel_width < POINT_COUNT:
        return 0
    segment_width, (_, width, filters), channels = POINT_COUNT + 1 - kernel_width, unit.output, unit.source.channels
    column_cost = kernel_height * channels * count_vectors(filters)
    segment_cost = POINT_COUNT * column_cost + TRANSFORM_COST * (count_vectors(channels) + count_vectors(filters))
    row_cost = count_segments(width, segment_width, unit.dilation) * segment_cost
    return segment_width if row_cost < width * kernel_width * column_cost else 0


def _choose_band(unit: Unit, kind: int, kernel_height: int, segment_width: int) -> tuple[int, int]:
    """Return the images and the output rows in a band."""
    height, width, filters = unit.output
    pixel_bytes, band_bytes = 4 * (unit.source.channels * unit.stride**2 + filters), SPATIAL_BAND_BYTES
    if kind == DEPTHWISE:
        pixel_bytes, band_bytes = VECTOR_BYTES * (unit.stride**2 + 1), DEPTHWISE_BAND_BYTES
    elif kind == CONV and kernel_height == 1:
        band_bytes = POINTWISE_BAND_BYTES
    pixels = max(band_bytes // pixel_bytes, MIN_BAND_PIXELS * (kind == CONV), MIN_BAND_SEGMENTS * segment_width)
    rows = max(1, round(pixels / width), (kind != POOL) * 2 * (kernel_height - 1) // unit.stride)
    return max(1, rows // height), math.ceil(height / math.ceil(height / rows))


def _crop_kernel(unit: Unit) -> tuple[int, int]:
    """Return the kernel's size without the taps that read only padding."""
    max_height, max_width = ((side - 1) // unit.dilation * 2 + 1 for side in unit.source[:2])
    return min(unit.kernel[0], max_height), min(unit.kernel[1], max_width)


def _splits_vector(network: FusedNetwork, operation: Operation) -> bool:
    """Return whether one of the concatenated inputs starts inside a vector."""
    channels = (network.shapes[source.feature_map].channels for source in operation.sources[:-1])
    return operation.unit.kind is not OperatorType.ADD and any(count % LANES for count in channels)


def compute_plane_stride[T: (int, np.ndarray)](plane_bytes: T, image_count: int) -> T:
    """`plane_bytes` are for one image. The result is at most `image_count * (plane_bytes + 2 * CACHE_LINE)`."""
    return -(-plane_bytes * image_count // CACHE_LINE) * CACHE_LINE + min(PLANE_GAP, image_count * CACHE_LINE)


def _count_weight_bytes(step: Step) -> int:
    """Return an upper bound for the packed weights of either pass, and for a thread's weight gradient."""
    depth = 1 if step.kind == DEPTHWISE else step.channels + LANES
    tap_count = step.kernel_height * (POINT_COUNT if step.segment_width else step.kernel_width)
    return align_to_cache_line(
        (step.kind != POOL) * (step.filters + LANES) * 4 * (tap_count * depth + CACHE_LINE)
        + (step.kind == CONV) * step.channels * CACHE_LINE
    )


def _count_tile_bytes(step: Step) -> int:
    """Return an upper bound for any of the step's tiles."""
    halo = 0 if step.kind == POOL else step.dilation * max(step.kernel_height, step.kernel_width)
    pixels = step.band_images * (step.band_rows * step.stride + halo) * (step.out_width * step.stride + halo)
    vector_count = 1 if step.kind == DEPTHWISE else count_vectors(max(step.channels, step.filters))
    pixels = max(pixels, step.is_small_depthwise * BAND_IMAGES * step.height * step.width)
    if step.segment_width:
        segment_count = count_segments(step.width, step.segment_width, step.dilation)
        pixels = max(pixels, POINT_COUNT * (step.band_images * (step.band_rows + halo) * segment_count + 4))
    return (pixels + halo + 8) * (vector_count * VECTOR_BYTES + 2 * CACHE_LINE)


class Plan:
    """The arena layout and the kernel arguments of a network, for any batch size.

    Without `training`, feature maps share memory, and all packed weights are kept, so that many batches can use them.
    """

    def __init__(self, network: FusedNetwork, encoding: int, training: bool) -> None:
        self.network, self.encoding = network, encoding
        operations, shapes = network.operations, network.shapes
        sources = [source for operation in operations for source in operation.sources]
        exact = {0, network.features, *(source.gate for source in sources)}
        self.encodings = [FP32 if index in exact else encoding for index in range(len(shapes))]
        vector_counts = [count_vectors(shape.channels) for shape in shapes]
        self.pixel_strides = [4 * shapes[0].channels, *(LANES * get_item_size(each) for each in self.encodings[1:])]
        self.plane_bytes = [
            shape.height * shape.width * stride for shape, stride in zip(shapes, self.pixel_strides, strict=True)
        ]
        self.sizes = [
            count * (align_to_cache_line(size) + 2 * CACHE_LINE)
            for count, size in zip(vector_counts, self.plane_bytes, strict=True)
        ]
        self.values, self.gradients, self.image_bytes = place_feature_maps(network, self.sizes, training)

        table_counts = vector_counts + [vector_counts[source.feature_map] for source in sources]
        self.tables = np.zeros(sum(table_counts) * TABLE_BYTES + CACHE_LINE, np.uint8)
        addresses = accumulate(
            (count * TABLE_BYTES for count in table_counts), initial=align_to_cache_line(self.tables.ctypes.data)
        )
        self._moment_tables, self._norm_tables = [next(addresses) for _ in shapes], addresses
        self._norm_updaters = {
            source.statistics_start: operation for operation in operations for source in operation.sources
        }
        normalised = {source.feature_map for source in sources if source.scale_start != ABSENT}

        views: list[View] = []
        self.steps: list[Step] = []
        self.packed_bytes = 0
        for operation in operations:
            step_views = list(self._make_views(operation, len(self.steps)))
            step = self._make_step(
                operation,
                len(views),
                step_views[-1],
                operation.output in normalised,
                0 if training else self.packed_bytes,
            )
            self.packed_bytes = max(self.packed_bytes, step.packed + _count_weight_bytes(step))
            self.steps.append(step)
            views += step_views
        self._views, self._step_table = np.array(views, np.int64), np.array(self.steps, np.int64)
        sizes = (
            max(
                _count_tile_bytes(step),
                (training or step.segment_width > 0) * _count_weight_bytes(step),
                step.sums_bytes,
            )
            for step in self.steps
        )
        self.buffer_bytes = -(-max(sizes) // 4096) * 4096 + 11 * CACHE_LINE  # the buffers start in different cache sets

    def _make_views(self, operation: Operation, step_index: int) -> Iterator[View]:
        sums = channel = 0
        splits_vector = _splits_vector(self.network, operation)
        for source in *operation.sources, Source(operation.output):
            index, gate, is_input = source.feature_map, source.gate or 0, source.feature_map != operation.output
            channels = self.network.shapes[index].channels
            yield View(
                values=self.values[index],
                gradient=self.gradients[index],
                gate=self.values[gate],
                gate_gradient=self.gradients[gate],
                plane_stride=self.plane_bytes[index],
                gate_stride=VECTOR_BYTES,
                has_gate=gate > 0,
                is_image=index == 0,
                is_interleaved=index == 0 or (is_input and splits_vector),
                channels=channels,
                pixel_stride=self.pixel_strides[index],
                encoding=self.encodings[index],
                moments=self._moment_tables[index],
                norms=next(self._norm_tables) if is_input else 0,
                sums=sums,
                first_channel=channel * is_input,
                **ACTIVATION_FIELDS[source.activation],
                accumulates=is_input and self.network.last_readers.get(index, step_index) > step_index,
                scale_start=source.scale_start,
                shift_start=source.shift_start,
                statistics_start=source.statistics_start,
                updates_statistics=self._norm_updaters.get(source.statistics_start) is operation,
            )
            sums += count_vectors(channels) * TABLE_BYTES
            channel += channels * (operation.unit.kind is not OperatorType.ADD)

    def _make_step(self, operation: Operation, first_view: int, output: View, needs_moments: bool, packed: int) -> Step:
        unit, kind = operation.unit, STEP_KINDS.get(operation.unit.kind, POOL)
        (stored_height, stored_width), (height, width) = (
            unit.kernel,
            unit.kernel if kind == POOL else _crop_kernel(unit),
        )
        is_fp32_layer = kind == CONV and self.encoding == FP32 and operation.sources[0].feature_map != 0  # no stem
        segment_width = _choose_segment_width(unit, height, width) if is_fp32_layer else 0
        geometry = (
            *unit.source,
            *unit.output,
            height,
            width,
            unit.stride,
            unit.dilation,
            segment_width,
            *_choose_band(unit, kind, height, segment_width),
        )
        first_tap = (stored_height - height) // 2 * stored_width + (stored_width - width) // 2
        weights = operation.weight_start + first_tap, stored_width, stored_height * stored_width, packed
        sums_bytes = output.sums + count_vectors(output.channels) * TABLE_BYTES
        inputs = first_view * VIEW_BYTES, len(operation.sources)
        shares_tile = (
            is_fp32_layer and height == width == unit.stride == 1 and not _splits_vector(self.network, operation)
        )
        is_small = kind == DEPTHWISE and unit.source.height * unit.source.width <= SMALL_PIXELS_PER_TAP * height * width
        return Step._make((kind, *inputs, *geometry, *weights, sums_bytes, needs_moments, shares_tile, is_small))

    def locate_views(self, arena: int, image_count: int) -> np.ndarray:
        """Return the table of views for `image_count` images, given the address of the arena."""
        views = self._views.copy()
        views[:, ADDRESS_FIELDS] = views[:, ADDRESS_FIELDS] * image_count + arena
        views[:, STRIDE_FIELDS] = compute_plane_stride(views[:, STRIDE_FIELDS], image_count)
        return views

    def get_plane_shape(self, index: int, image_count: int) -> tuple[int, int, int]:
        return count_vectors(self.network.shapes[index].channels), image_count, self.plane_bytes[index]

    def get_moments(self, index: int) -> np.ndarray:
        """Return the bytes of the channel table of the feature map `index`."""
        start = self._moment_tables[index] - self.tables.ctypes.data
        return self.tables[start : start + count_vectors(self.network.shapes[index].channels) * TABLE_BYTES]

    def select_calls(self, calls: np.ndarray, first_step: int, end_step: int) -> np.ndarray:
        """Return the part of the forward `calls` that belongs to a range of steps."""
        addresses = self._step_table.ctypes.data + np.array([first_step, end_step]) * self._step_table.strides[0]
        return calls[slice(*np.searchsorted(calls[:, 1], addresses))]

    def _encode_calls(self, calls: Iterable[Call]) -> np.ndarray:
        table, stride = self._step_table.ctypes.data, self._step_table.strides[0]
        rows = [(kernel.compiled.address, table + index * stride, is_parallel) for kernel, index, is_parallel in calls]
        return np.array(rows, np.int64).reshape(-1, 3)

    def _list_weight_calls(self, kernel: Kernel, index: int) -> list[Call]:
        step = self.steps[index]
        return [(kernel, index, _count_weight_bytes(step) >= 4 * MIN_PARALLEL_WEIGHTS)] * (step.kind != POOL)

    def _list_preparations(self, index: int) -> list[Call]:
        return [(compute_norm_coefficients, index, False), *self._list_weight_calls(pack_weights, index)]

    @cached_property
    def forward_calls(self) -> np.ndarray:
        """The forward pass with the batch's own statistics."""
        calls: list[Call] = []
        for index, step in enumerate(self.steps):
            calls += *self._list_preparations(index), (run_operator, index, True)
            calls += [(reduce_moments, index, False)] * step.needs_moments
        return self._encode_calls(calls)

    @cached_property
    def backward_calls(self) -> np.ndarray:
        calls: list[Call] = []
        for index in reversed(range(len(self.steps))):
            calls += *self._list_weight_calls(pack_weights, index), (run_operator, index, True)
            calls += (reduce_norm_gradients, index, False), *self._list_weight_calls(reduce_weight_gradients, index)
        return self._encode_calls(calls)

    @cached_property
    def preparation_calls(self) -> np.ndarray:
        """What must precede `inference_calls` after any change of the weights or the running statistics."""
        return self._encode_calls(call for index in range(len(self.steps)) for call in self._list_preparations(index))

    @cached_property
    def inference_calls(self) -> np.ndarray:
        """One call for each step."""
        return self._encode_calls((run_operator, index, True) for index in range(len(self.steps)))
