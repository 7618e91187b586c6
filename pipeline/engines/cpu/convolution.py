"""The forward and backward pass of a full convolution, on one thread's images, one band at a time."""

import numpy as np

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
from pipeline.engines.cpu.elementwise import accumulate_moments, exchange_gradient_for_input, write_input_gradient
from pipeline.engines.cpu.matmul import (
    ADD_TO_RESULT,
    GROUPED_ROWS,
    GROUPED_TERMS,
    PADDING_ROWS,
    Method,
    Operand,
    build_row_table,
    convert_to_terms,
    multiply_indexed,
)
from pipeline.engines.cpu.prefetching import make_queue, queue_next_band
from pipeline.engines.cpu.simd import BF16, BF16_LOW, FP32, GROUP_WORDS, VECTOR_BYTES, count_words
from pipeline.engines.cpu.tiles import (
    ALL_PLANES,
    NO_WINDOW,
    Tile,
    count_pixels,
    get_channel_offset,
    get_output_band,
    locate_band,
    make_tile,
    with_encoding,
)
from pipeline.engines.cpu.weights import locate_weights
from pipeline.engines.cpu.windows import (
    add_halo,
    get_input_band,
    get_padding,
    make_gradient_tile,
    make_input_tile,
    read_gradient_band,
    read_input_band,
    scale_band,
)


@jit_inlined
def count_group_words(channels: int, encoding: int) -> int:
    return min(GROUP_WORDS, count_words(channels, encoding))


@jit_inlined
def get_pixel_strides(tile: Tile, stride: int) -> tuple[int, int, int]:
    return tile.image_stride, stride * tile.row_stride, stride * tile.pixel_stride


@jit_inlined
def _get_word_offset(tile: Tile, word: int) -> int:
    return get_channel_offset(tile, 2 * word if tile.encoding == BF16 else word)


@jit_internal
def build_window_table(step: Step, tile: Tile, channels: int, kernel_width: int, group_words: int) -> np.ndarray:
    """Return the offset of each group of a window's words from its top left corner, and that of its packed weights."""
    words = count_words(channels, tile.encoding)
    strides = step.dilation * tile.row_stride, step.dilation * tile.pixel_stride, 0
    weight_strides = kernel_width * words * VECTOR_BYTES, words * VECTOR_BYTES, group_words * VECTOR_BYTES
    table = build_row_table((step.kernel_height, kernel_width, words // group_words), strides, weight_strides)
    for tap_start in range(0, len(table) - PADDING_ROWS, words // group_words):
        for group in range(words // group_words):
            table[tap_start + group, 0] += _get_word_offset(tile, group * group_words)
    return table


@jit_pasted
def run_convolution_forward(step: Step, batch: Batch, thread: int, first: int, end: int, sums: int) -> None:
    """output = convolution(inputs), and the sums for the output's mean and variance."""
    output, queue = load_view(step, batch, step.input_count), make_queue(step)
    band, encoding, group_words = (
        get_output_band(step, ALL_PLANES, first, end, 0),
        batch.encoding,
        count_group_words(step.channels, batch.encoding),
    )
    tile, output_strides = (
        make_input_tile(step, batch, thread, band, encoding),
        get_pixel_strides(locate_band(output, band, 0), 1),
    )
    pixels = build_row_table(
        (band.image_count, band.row_count, band.width), get_pixel_strides(tile, step.stride), output_strides
    )
    window, inputs = (
        build_window_table(step, tile, step.channels, step.kernel_width, group_words),
        tile.origin - get_padding(step)[1] * tile.pixel_stride,
    )
    terms = convert_to_terms(window, 0, len(window) - PADDING_ROWS)
    weights = locate_weights(step, batch.packed + step.packed, step.channels, encoding)
    for image in range(first, end, step.band_images):
        for row in range(0, step.out_height, step.band_rows):
            band = get_output_band(step, ALL_PLANES, image, end, row)
            queue_next_band(step, batch, queue, band, get_input_band(step, band))
            read_input_band(step, batch, band, tile)
            result = Operand(locate_band(output, band, 0).origin, output.plane_stride)
            method = Method(GROUPED_TERMS, group_words, encoding, output.encoding)
            multiply_indexed(method, result, inputs, weights, pixels[: count_pixels(band)], terms, step.filters, queue)
            if step.needs_moments and batch.uses_batch_statistics:
                accumulate_moments(output, band, sums, image == first and row == 0)


@jit_internal
def _build_phase_table(step: Step, tile: Tile, group_words: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the terms of the input gradient, and the index at which each phase's terms start.

    An input pixel's phase is its position modulo the stride. It determines which taps read the pixel.
    """
    words, stride, padding = count_words(step.filters, tile.encoding), step.stride, get_padding(step)
    table = np.empty((step.kernel_height * step.kernel_width * words + 1, 2), np.int64)
    starts, index = np.empty(stride * stride + 1, np.int64), 0
    for phase in range(stride * stride):
        starts[phase] = index
        for tap in range(step.kernel_height * step.kernel_width):
            y = phase // stride + padding[0] - tap // step.kernel_width * step.dilation
            x = phase % stride + padding[1] - tap % step.kernel_width * step.dilation
            if y % stride == 0 and x % stride == 0:
                offset = y // stride * tile.row_stride + x // stride * tile.pixel_stride
                for word in range(0, words, group_words):
                    table[index, 0] = offset + _get_word_offset(tile, word)
                    table[index, 1] = (tap * words + word) * VECTOR_BYTES
                    index += 1
        convert_to_terms(table, starts[phase], index)
    starts[stride * stride] = index
    return table, starts


@jit_pasted
def run_convolution_backward(step: Step, batch: Batch, thread: int, first: int, end: int, sums: int) -> None:
    """Compute the input gradients, the sums for BN's gradients, and the thread's weight gradient."""
    queue, encoding, stride = make_queue(step), batch.encoding, step.stride
    band, last_input = get_output_band(step, ALL_PLANES, first, end, 0), load_view(step, batch, step.input_count - 1)
    shape, needs_input_gradient = (band.image_count, band.row_count, band.width), not last_input.is_image

    # Each phase of the input gradient is an unstrided convolution of the output gradient.
    gradient_tile, halo = make_gradient_tile(
        step, batch, get_buffer(batch, thread, GRADIENT), band, encoding, needs_input_gradient
    )
    gradient, result_band = (
        gradient_tile.origin + halo * gradient_tile.row_stride,
        scale_band(step, band, step.out_width * stride),
    )
    result = make_tile(get_buffer(batch, thread, RESULT), result_band, 0, last_input, step.channels, FP32)
    pixels = build_row_table(shape, get_pixel_strides(gradient_tile, 1), get_pixel_strides(result, stride))
    method = Method(GROUPED_TERMS, count_group_words(step.filters, encoding), encoding, FP32)
    phase_terms, phase_starts = _build_phase_table(step, gradient_tile, method.group_words)
    weights = locate_weights(step, batch.packed + step.packed, step.filters, encoding)

    # The weight gradient sums over pixels, so in bf16 the two halves of a word hold the same rows of two images.
    half_count, first_half = (2, BF16_LOW) if encoding == BF16 else (1, FP32)
    input_tile, paired_tile = make_input_tile(step, batch, thread, band, first_half), gradient_tile
    input_tile = result if step.shares_tile else input_tile
    if encoding == BF16:
        paired_tile, _ = make_gradient_tile(step, batch, get_buffer(batch, thread, AUXILIARY), band, first_half, False)
    paired = Operand(paired_tile.origin if encoding == BF16 else gradient, paired_tile.plane_stride)
    inputs = input_tile.origin - get_padding(step)[1] * input_tile.pixel_stride
    window = build_window_table(step, input_tile, step.channels, step.kernel_width, 1)[:-PADDING_ROWS]
    windows = build_row_table(shape, get_pixel_strides(input_tile, stride), get_pixel_strides(paired_tile, 1))
    convert_to_terms(windows, 0, count_pixels(band))
    weight_gradient = locate_weights(step, get_buffer(batch, thread, WEIGHT_GRADIENT), step.channels, first_half)

    for image in range(first, end, half_count * step.band_images):
        for row in range(0, step.out_height, step.band_rows):
            for half in range(1 + (half_count > 1 and image + step.band_images < end)):
                band = get_output_band(step, ALL_PLANES, image + half * step.band_images, end, row)
                queue_next_band(step, batch, queue, add_halo(band, halo), get_input_band(step, band))
                read_gradient_band(step, batch, band, gradient_tile, halo)
                if encoding == BF16:
                    read_gradient_band(step, batch, band, with_encoding(paired_tile, first_half + half), 0)
                for phase in range(stride * stride * needs_input_gradient):
                    corner = result.origin + phase // stride * result.row_stride + phase % stride * result.pixel_stride
                    target = Operand(corner, result.plane_stride)
                    rows, terms = (
                        pixels[: count_pixels(band)],
                        phase_terms[phase_starts[phase] : phase_starts[phase + 1]],
                    )
                    multiply_indexed(
                        method,
                        target,
                        gradient,
                        weights,
                        rows,
                        terms,
                        step.channels,
                        queue,
                    )
                input_band = scale_band(step, band, step.width)
                for index in range(step.input_count * needs_input_gradient):
                    if step.shares_tile:
                        exchange_gradient_for_input(load_view(step, batch, index), input_band, result, NO_WINDOW, sums)
                    else:
                        write_input_gradient(load_view(step, batch, index), input_band, result, NO_WINDOW, sums)
                if not step.shares_tile:
                    read_input_band(step, batch, band, with_encoding(input_tile, first_half + half))
            terms = windows[: count_pixels(get_output_band(step, ALL_PLANES, image, end, row))]
            mode = FP32 if image == first and row == 0 else ADD_TO_RESULT
            weight_method = Method(GROUPED_ROWS, count_group_words(step.channels, first_half), encoding, mode)
            multiply_indexed(weight_method, weight_gradient, inputs, paired, window, terms, step.filters, queue)
