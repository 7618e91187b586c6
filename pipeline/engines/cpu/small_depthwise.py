"""The backward pass of a depthwise convolution on a small feature map, where many taps read padding.

A table lists the other taps for each input pixel, and the registers hold that pixel of four images.
"""

from typing import Any

import numpy as np

from pipeline.engines.cpu.arguments import GRADIENT, INPUT, RESULT, WEIGHT_GRADIENT, Batch, Step, get_buffer, load_view
from pipeline.engines.cpu.compilation import jit_inlined, jit_internal, jit_pasted
from pipeline.engines.cpu.elementwise import read_input, read_output_gradient, write_input_gradient
from pipeline.engines.cpu.simd import (
    FP32,
    VECTOR_BYTES,
    accumulate,
    count_vectors,
    fill_zeros,
    fma,
    load,
    load_integer,
    make_opaque,
    splat,
    store,
)
from pipeline.engines.cpu.tiles import NO_WINDOW, Band, Tile, clear_rows, make_tile, resize_band
from pipeline.engines.cpu.weights import locate_weights
from pipeline.engines.cpu.windows import get_padding

BLOCK_IMAGES, BAND_IMAGES = 4, 8
ENTRY_BYTES = 16

type Block = tuple[Any, Any, Any, Any]


@jit_internal
def _build_tap_table(step: Step) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets of an output pixel and of a tap for each product, and where each input pixel's entries end."""
    table = np.empty((step.out_height * step.out_width * step.kernel_height * step.kernel_width, 2), np.int64)
    ends, index, (top, left) = np.empty(step.height * step.width, np.int64), 0, get_padding(step)
    for pixel in range(len(ends)):
        y, x = divmod(pixel, step.width)
        y, x = y + top, x + left
        for row in range(
            max(0, (y - step.kernel_height) // step.stride + 1), min(step.out_height, y // step.stride + 1)
        ):
            for column in range(
                max(0, (x - step.kernel_width) // step.stride + 1), min(step.out_width, x // step.stride + 1)
            ):
                table[index, 0] = (row * step.out_width + column) * VECTOR_BYTES
                table[index, 1] = (
                    (y - row * step.stride) * step.kernel_width + x - column * step.stride
                ) * VECTOR_BYTES
                index += 1
        ends[pixel] = index * ENTRY_BYTES
    return table, ends


@jit_inlined
def _load_block(address: int, stride: int) -> Block:
    return (
        load(address, FP32),
        load(address + stride, FP32),
        load(address + 2 * stride, FP32),
        load(address + 3 * stride, FP32),
    )


@jit_internal
def _backpropagate(
    table: np.ndarray, ends: np.ndarray, tiles: tuple[Tile, Tile, Tile], image: int, weights: int, weight_gradient: int
) -> None:
    """Write the input gradient of the block that starts at `image`, and add to `weight_gradient`."""
    gradient, inputs, result = tiles
    entry = start = np.int64(table.ctypes.data)
    origin, stride = gradient.origin + image * gradient.image_stride, inputs.image_stride
    for pixel in range(len(ends)):
        offset, end = image * stride + pixel * VECTOR_BYTES, start + ends[pixel]
        values = _load_block(inputs.origin + offset, stride)
        first = second = third = fourth = splat(0)
        while entry < end:
            factors, tap = (
                _load_block(make_opaque(origin + load_integer(entry)), gradient.image_stride),
                load_integer(entry + 8),
            )
            weight = load(weights + tap, FP32)
            first, second = fma(factors[0], weight, first), fma(factors[1], weight, second)
            third, fourth = fma(factors[2], weight, third), fma(factors[3], weight, fourth)
            total = fma(factors[1], values[1], factors[0] * values[0])
            accumulate(weight_gradient + tap, fma(factors[3], values[3], fma(factors[2], values[2], total)))
            entry = make_opaque(entry + ENTRY_BYTES)
        store(result.origin + offset, FP32, first)
        store(result.origin + offset + stride, FP32, second)
        store(result.origin + offset + 2 * stride, FP32, third)
        store(result.origin + offset + 3 * stride, FP32, fourth)


@jit_pasted
def run_small_depthwise_backward(step: Step, batch: Batch, thread: int, first: int, end: int, sums: int) -> None:
    """Compute what `run_depthwise_backward` does."""
    source, output, (table, ends) = load_view(step, batch, 0), load_view(step, batch, 1), _build_tap_table(step)
    band = Band(0, first, BAND_IMAGES, 0, step.height, step.height, step.width)
    output_band = resize_band(band, 0, step.out_height, step.out_height, step.out_width)
    gradient = make_tile(get_buffer(batch, thread, GRADIENT), output_band, 0, output, step.channels, FP32)
    inputs = make_tile(get_buffer(batch, thread, INPUT), band, 0, source, step.channels, FP32)
    result = make_tile(get_buffer(batch, thread, RESULT), band, 0, source, step.channels, FP32)
    weights = locate_weights(step, batch.packed + step.packed, step.channels, FP32)
    weight_gradient = get_buffer(batch, thread, WEIGHT_GRADIENT)
    fill_zeros(weight_gradient, count_vectors(step.channels) * weights.vector_stride)
    for plane in range(count_vectors(step.channels)):
        offset = plane * weights.vector_stride
        for image in range(first, end, BAND_IMAGES):
            count = min(BAND_IMAGES, end - image)
            band = Band(plane, image, count, 0, step.height, step.height, step.width)
            output_band = resize_band(band, 0, step.out_height, step.out_height, step.out_width)
            read_output_gradient(output, output_band, gradient, NO_WINDOW, 0)
            read_input(source, band, inputs, NO_WINDOW, 0)
            if count % BLOCK_IMAGES:
                clear_rows(band, gradient, step.channels, count * step.out_height, BAND_IMAGES * step.out_height)
                clear_rows(band, inputs, step.channels, count * step.height, BAND_IMAGES * step.height)
            for index in range(0, count, BLOCK_IMAGES):
                _backpropagate(
                    table, ends, (gradient, inputs, result), index, weights.address + offset, weight_gradient + offset
                )
            write_input_gradient(source, band, result, NO_WINDOW, sums)
