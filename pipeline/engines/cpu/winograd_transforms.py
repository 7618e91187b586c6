"""The transforms of Winograd's algorithm F(m, k) along a row, for the points 0, ±1, ±2, ±1/2 and infinity.

A segment of m = 9 - k outputs is `A^T ((G weights) * (B^T inputs))`: 8 products in place of m * k. Its pixels are one
dilation apart. A transformed tile has one pixel for each segment, and one copy of its planes for each point.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable

from pipeline.engines.cpu.arguments import Step
from pipeline.engines.cpu.compilation import jit_inlined, jit_internal
from pipeline.engines.cpu.simd import FP32, VECTOR_BYTES, count_vectors, fma, load, make_opaque, splat, store
from pipeline.engines.cpu.tiles import Band, Tile

POINTS = np.array([0, 1, -1, 2, -2, 0.5, -0.5])  # and infinity
POINT_COUNT = len(POINTS) + 1
SQUARES_SUM = 1 + 4 + 1 / 4
# The value of each row of B^T, as a polynomial, at its own point
DIVISORS = np.array([1] + [np.prod([point - other for other in POINTS if other != point]) for point in POINTS[1:]])


@jit_internal
def get_weight_coefficient(point: int, tap: int, kernel_width: int) -> float:
    """Return an element of G."""
    if point == len(POINTS):
        return 1.0 if tap == kernel_width - 1 else 0.0
    coefficient = 1 / DIVISORS[point]
    for _ in range(tap):
        coefficient *= POINTS[point]
    return float(coefficient)


@register_jitable
def count_segments(width: int, segment_width: int, dilation: int) -> int:
    """Return the segments in a row. Each residue of the column modulo `dilation` has segments of its own."""
    return width // (segment_width * dilation) * dilation + min(dilation, width % (segment_width * dilation))


def _define_transform(transform_segment: Callable[[int, int, int, int, int, int], None]) -> Any:
    """Return a function that calls `transform_segment` for each segment of a band.

    Its arguments are the address of the segment's first pixel, that of the pixel after the row, the pixel stride, the
    segment's address for the first point, the stride between the points, and m.
    """
    inlined = jit_inlined(transform_segment)

    def transform(step: Step, band: Band, tile: Tile, transformed: Tile, channels: int) -> None:
        plane_count, stride = count_vectors(channels), step.dilation * tile.pixel_stride
        point_stride = plane_count * transformed.plane_stride
        for plane in range(plane_count):
            for image in range(band.image_count):
                start = tile.origin + plane * tile.plane_stride + image * tile.image_stride
                segment = transformed.origin + plane * transformed.plane_stride + image * transformed.image_stride
                for row in range(band.row_count):
                    end = start + row * tile.row_stride + band.width * tile.pixel_stride
                    for phase in range(step.dilation):
                        pixel = start + row * tile.row_stride + phase * tile.pixel_stride
                        while pixel < end:
                            inlined(pixel, end, stride, segment, point_stride, step.segment_width)
                            pixel = make_opaque(pixel + step.segment_width * stride)
                            segment = make_opaque(segment + VECTOR_BYTES)

    transform.__qualname__ = transform.__name__ = transform_segment.__name__
    return jit_internal(transform)


@jit_inlined
def _store_pair(address: int, point_stride: int, point: float, even: Any, odd: Any) -> None:
    """Store the values for `point` and for its negative."""
    store(address, FP32, fma(odd, splat(point), even))
    store(address + point_stride, FP32, fma(odd, splat(-point), even))


@jit_inlined
def _evaluate(values: tuple[Any, Any, Any], first: float, second: float) -> Any:
    return fma(values[0], splat(first), fma(values[1], splat(second), values[2]))


@jit_inlined
def _load_alternate(pixel: int, end: int, stride: int) -> tuple[Any, Any, Any]:
    """Load every second pixel. The padding at `end` replaces those after the row."""
    return (
        load(min(pixel, end), FP32),
        load(min(pixel + 2 * stride, end), FP32),
        load(min(pixel + 4 * stride, end), FP32),
    )


@_define_transform
def transform_windows(pixel: int, end: int, stride: int, segment: int, point_stride: int, segment_width: int) -> None:
    """transformed = B^T tile, of the 8 pixels that are centred on each segment."""
    pixel -= ((POINT_COUNT - segment_width) >> 1) * stride
    odd, even = _load_alternate(pixel + stride, end, stride), _load_alternate(pixel + 2 * stride, end, stride)
    first, last = load(pixel, FP32), load(min(pixel + 7 * stride, end), FP32)
    store(segment, FP32, fma(even[1] - even[0], splat(SQUARES_SUM), first - even[2]))
    store(segment + 7 * point_stride, FP32, fma(odd[1] - odd[2], splat(SQUARES_SUM), last - odd[0]))
    for index in range(1, len(POINTS), 2):
        square = POINTS[index] * POINTS[index]
        sums = _evaluate(even, 1 / square, square - SQUARES_SUM), _evaluate(odd, 1 / square, square - SQUARES_SUM)
        _store_pair(segment + index * point_stride, point_stride, POINTS[index], sums[0], sums[1])


@_define_transform
def transform_segments(pixel: int, end: int, stride: int, segment: int, point_stride: int, segment_width: int) -> None:
    """transformed = A tile, which is each segment's polynomial at each point."""
    store(segment, FP32, load(pixel, FP32))
    store(segment + 7 * point_stride, FP32, load(min(pixel + (segment_width - 1) * stride, end), FP32))
    even, odd = _load_alternate(pixel, end, stride), _load_alternate(pixel + stride, end, stride)
    even = even[2] if segment_width > 4 else splat(0), even[1] if segment_width > 2 else splat(0), even[0]
    odd = odd[2] if segment_width > 4 else splat(0), odd[1] if segment_width > 2 else splat(0), odd[0]
    for index in range(1, len(POINTS), 2):
        square = POINTS[index] * POINTS[index]
        sums = _evaluate(even, square * square, square), _evaluate(odd, square * square, square)
        _store_pair(segment + index * point_stride, point_stride, POINTS[index], sums[0], sums[1])


@jit_inlined
def _load_pair(address: int, point_stride: int) -> tuple[Any, Any]:
    """Return the sum and the difference of the values for a point and for its negative."""
    positive, negative = load(address, FP32), load(address + point_stride, FP32)
    return positive + negative, positive - negative


@_define_transform
def restore_segments(pixel: int, end: int, stride: int, segment: int, point_stride: int, segment_width: int) -> None:
    """tile = A^T transformed"""
    ones, twos = _load_pair(segment + point_stride, point_stride), _load_pair(segment + 3 * point_stride, point_stride)
    halves, even, power = _load_pair(segment + 5 * point_stride, point_stride), load(segment, FP32), 1.0
    for x in range(0, 6, 2):
        even = even + _evaluate((halves[0], twos[0], ones[0]), 1 / power, power)
        odd = _evaluate((halves[1], twos[1], ones[1]), 0.5 / power, 2 * power)
        if x < segment_width and pixel + x * stride < end:
            store(pixel + x * stride, FP32, even)
            if pixel + (x + 1) * stride < end:
                odd = odd + load(segment + 7 * point_stride, FP32) if x + 2 == segment_width else odd
                store(pixel + (x + 1) * stride, FP32, odd)
        even, power = splat(0), 4 * power
