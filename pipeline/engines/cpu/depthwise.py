"""Depthwise convolutions, one plane and one band at a time.

The taps are split into groups of at most 3x3, whose weights or weight gradients stay in registers during one sweep
over the band.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from pipeline.engines.cpu.arguments import (
    AUXILIARY,
    GRADIENT,
    RESULT,
    WEIGHT_GRADIENT,
    Batch,
    Step,
    get_buffer,
    load_view,
)
from pipeline.engines.cpu.compilation import jit_inlined, jit_internal, jit_pasted
from pipeline.engines.cpu.elementwise import accumulate_moments, write_input_gradient
from pipeline.engines.cpu.simd import (
    FP32,
    VECTOR_BYTES,
    accumulate,
    count_vectors,
    fill_zeros,
    fma,
    load,
    make_opaque,
    splat,
    store,
)
from pipeline.engines.cpu.tiles import NO_WINDOW, Band, Tile, get_output_band, locate_band, make_tile
from pipeline.engines.cpu.weights import locate_weights
from pipeline.engines.cpu.windows import (
    get_padding,
    make_gradient_tile,
    make_input_tile,
    read_gradient_band,
    read_input_band,
    scale_band,
)

GROUP_SIDE = 3


class Taps(NamedTuple):
    """A rectangle of weights, or of their gradients. Strides are in bytes."""

    row_count: int
    column_count: int
    address: int
    row_stride: int
    stride: int
    window_row_stride: int  # in the tile that they multiply


class Sweep(NamedTuple):
    """Each pixel of `band` has a position in `pixels`, and the top left corner of its window in `windows`."""

    band: Band
    windows: Tile
    pixels: Tile
    taps: Taps
    partial: int  # the address of the earlier groups' sums


@jit_inlined
def _slice_tile(tile: Tile, row: int, column: int, stride: int) -> Tile:
    origin = tile.origin + row * tile.row_stride + column * tile.pixel_stride
    return Tile(origin, tile.image_stride, stride * tile.row_stride, stride * tile.pixel_stride, 0, tile.encoding)


@jit_inlined
def _locate_row(tile: Tile, image: int, row: int) -> int:
    return tile.origin + image * tile.image_stride + row * tile.row_stride


def _define_sweeps(sweep_group: Callable[[int, int, Sweep, int, int], None]) -> Any:
    """Return a function that calls `sweep_group` for each group, which it inlines for each shape of a group."""
    inlined = jit_inlined(sweep_group)

    @jit_pasted
    def select_columns(rows: int, sweep: Sweep, y: int, x: int) -> None:
        if sweep.taps.column_count - x == 1:
            inlined(rows, 1, sweep, y, x)
        elif sweep.taps.column_count - x == 2:
            inlined(rows, 2, sweep, y, x)
        else:
            inlined(rows, 3, sweep, y, x)

    def sweep_groups(sweep: Sweep) -> None:
        for y in range(0, sweep.taps.row_count, GROUP_SIDE):
            for x in range(0, sweep.taps.column_count, GROUP_SIDE):
                if sweep.taps.row_count - y == 1:
                    select_columns(1, sweep, y, x)
                elif sweep.taps.row_count - y == 2:
                    select_columns(2, sweep, y, x)
                else:
                    select_columns(3, sweep, y, x)

    return jit_internal(sweep_groups)


@jit_inlined
def _load_row(address: int, stride: int, count: int) -> tuple[Any, Any, Any]:
    """Load up to three vectors. The others are zero, and the compiler removes their uses."""
    return (
        load(address, FP32) if count > 0 else splat(0),
        load(address + stride, FP32) if count > 1 else splat(0),
        load(address + 2 * stride, FP32) if count > 2 else splat(0),
    )


@jit_inlined
def _multiply_row(address: int, weights: tuple[Any, Any, Any], count: int) -> Any:
    total = load(address, FP32) * weights[0]
    total = fma(load(address + VECTOR_BYTES, FP32), weights[1], total) if count > 1 else total
    return fma(load(address + 2 * VECTOR_BYTES, FP32), weights[2], total) if count > 2 else total


@_define_sweeps
def _convolve(rows: int, columns: int, sweep: Sweep, y: int, x: int) -> None:
    """pixels = sum(windows * taps), for the group that starts at the tap (`y`, `x`)."""
    band, windows, pixels, taps, partial = sweep
    start, row_stride = taps.address + y * taps.row_stride + x * taps.stride, taps.window_row_stride
    first = _load_row(start, taps.stride, columns)
    second = _load_row(start + taps.row_stride, taps.stride, columns * (rows > 1))
    third = _load_row(start + 2 * taps.row_stride, taps.stride, columns * (rows > 2))
    is_last = y + rows == taps.row_count and x + columns == taps.column_count
    for image in range(band.image_count):
        row = 0
        while row < band.row_count:
            window = _locate_row(windows, image, row) + y * row_stride + x * VECTOR_BYTES
            target = _locate_row(pixels, image, row) if is_last else partial
            stride, encoding = (pixels.pixel_stride, pixels.encoding) if is_last else (VECTOR_BYTES, FP32)
            end = target + band.width * stride
            while target < end:
                total = _multiply_row(window, first, columns)
                total = total + _multiply_row(window + row_stride, second, columns) if rows > 1 else total
                total = total + _multiply_row(window + 2 * row_stride, third, columns) if rows > 2 else total
                store(target, encoding, total + load(partial, FP32) if x or y else total)
                window = make_opaque(window + windows.pixel_stride)
                target, partial = target + stride, partial + VECTOR_BYTES
            row = make_opaque(row + 1)


@jit_inlined
def _add_products(totals: tuple[Any, Any, Any], address: int, factor: Any, count: int) -> tuple[Any, Any, Any]:
    values = _load_row(address, VECTOR_BYTES, count)
    return fma(values[0], factor, totals[0]), fma(values[1], factor, totals[1]), fma(values[2], factor, totals[2])


@jit_inlined
def _accumulate_row(address: int, totals: tuple[Any, Any, Any], count: int) -> None:
    if count > 0:
        accumulate(address, totals[0])
    if count > 1:
        accumulate(address + VECTOR_BYTES, totals[1])
    if count > 2:
        accumulate(address + 2 * VECTOR_BYTES, totals[2])


@_define_sweeps
def _correlate(rows: int, columns: int, sweep: Sweep, y: int, x: int) -> None:
    """taps += sum(windows * pixels), for the group that starts at the tap (`y`, `x`)."""
    band, windows, pixels, taps, _ = sweep
    first = second = third = splat(0), splat(0), splat(0)
    row_stride, second_count, third_count = taps.window_row_stride, columns * (rows > 1), columns * (rows > 2)
    for image in range(band.image_count):
        row = 0
        while row < band.row_count:
            window, pixel = (
                _locate_row(windows, image, row) + y * row_stride + x * VECTOR_BYTES,
                _locate_row(pixels, image, row),
            )
            end = pixel + band.width * pixels.pixel_stride
            while pixel < end:
                factor = load(pixel, FP32)
                first = _add_products(first, window, factor, columns)
                second = _add_products(second, window + row_stride, factor, second_count)
                third = _add_products(third, window + 2 * row_stride, factor, third_count)
                window, pixel = make_opaque(window + windows.pixel_stride), pixel + pixels.pixel_stride
            row = make_opaque(row + 1)
    start = taps.address + y * taps.row_stride + x * VECTOR_BYTES
    _accumulate_row(start, first, columns)
    _accumulate_row(start + taps.row_stride, second, second_count)
    _accumulate_row(start + 2 * taps.row_stride, third, third_count)


@jit_inlined
def _locate_taps(step: Step, packed: int, plane: int, tile: Tile) -> Taps:
    address = packed + plane * locate_weights(step, packed, step.channels, FP32).vector_stride
    return Taps(
        step.kernel_height, step.kernel_width, address, step.kernel_width * VECTOR_BYTES, VECTOR_BYTES, tile.row_stride
    )


@jit_pasted
def run_depthwise_forward(step: Step, batch: Batch, thread: int, first: int, end: int, sums: int) -> None:
    """output = convolution(input), and the sums for the output's mean and variance."""
    output = load_view(step, batch, step.input_count)
    tile = make_input_tile(step, batch, thread, get_output_band(step, 0, first, end, 0), FP32)
    windows = _slice_tile(tile, 0, -get_padding(step)[1], step.stride)
    for plane in range(count_vectors(step.channels)):
        taps = _locate_taps(step, batch.packed + step.packed, plane, tile)
        for image in range(first, end, step.band_images):
            for row in range(0, step.out_height, step.band_rows):
                band = get_output_band(step, plane, image, end, row)
                read_input_band(step, batch, band, tile)
                pixels = locate_band(output, band, plane)
                _convolve(Sweep(band, windows, pixels, taps, get_buffer(batch, thread, RESULT)))
                if step.needs_moments and batch.uses_batch_statistics:
                    accumulate_moments(output, band, sums, image == first and row == 0)


@jit_inlined
def _find_phase_taps(phase: int, size: int, stride: int) -> tuple[int, int, int]:
    """Along one axis, return how many taps read the input pixels of `phase`, the last one, and its output's offset."""
    offset, first_tap = divmod(phase + (size >> 1), stride)
    count = -((first_tap - size) // stride)
    return count, first_tap + (count - 1) * stride, offset - count + 1


@jit_pasted
def run_depthwise_backward(step: Step, batch: Batch, thread: int, first: int, end: int, sums: int) -> None:
    """Compute the input gradient, the sums for BN's gradients, and the thread's weight gradient."""
    source, stride = load_view(step, batch, 0), step.stride
    band, partial = get_output_band(step, 0, first, end, 0), get_buffer(batch, thread, AUXILIARY)
    gradient_tile, halo = make_gradient_tile(step, batch, get_buffer(batch, thread, GRADIENT), band, FP32, True)
    input_tile, result_band = (
        make_input_tile(step, batch, thread, band, FP32),
        scale_band(step, band, step.out_width * stride),
    )
    result = make_tile(get_buffer(batch, thread, RESULT), result_band, 0, source, step.channels, FP32)
    windows, gradient = (
        _slice_tile(input_tile, 0, -get_padding(step)[1], stride),
        _slice_tile(gradient_tile, halo, 0, 1),
    )
    weight_gradient = locate_weights(step, get_buffer(batch, thread, WEIGHT_GRADIENT), step.channels, FP32)
    fill_zeros(weight_gradient.address, count_vectors(step.channels) * weight_gradient.vector_stride)
    for plane in range(count_vectors(step.channels)):
        taps = _locate_taps(step, batch.packed + step.packed, plane, gradient)
        for image in range(first, end, step.band_images):
            for row in range(0, step.out_height, step.band_rows):
                band = get_output_band(step, plane, image, end, row)
                read_gradient_band(step, batch, band, gradient_tile, halo)
                read_input_band(step, batch, band, input_tile)
                _correlate(
                    Sweep(
                        band, windows, gradient, _locate_taps(step, weight_gradient.address, plane, input_tile), partial
                    )
                )
                # Each phase of the input gradient is an unstrided convolution with some of the taps, in reverse order.
                for y in range(stride):
                    row_count, tap_row, top = _find_phase_taps(y, step.kernel_height, stride)
                    for x in range(stride):
                        column_count, tap_column, left = _find_phase_taps(x, step.kernel_width, stride)
                        address = taps.address + tap_row * taps.row_stride + tap_column * taps.stride
                        reversed_taps = Taps(
                            row_count,
                            column_count,
                            address,
                            -stride * taps.row_stride,
                            -stride * taps.stride,
                            gradient.row_stride,
                        )
                        _convolve(
                            Sweep(
                                band,
                                _slice_tile(gradient, top, left, 1),
                                _slice_tile(result, y, x, stride),
                                reversed_taps,
                                partial,
                            )
                        )
                write_input_gradient(source, scale_band(step, band, step.width), result, NO_WINDOW, sums)
