"""An unstrided FP32 convolution by Winograd's algorithm along the rows.

Between the transforms, each point is a convolution whose kernel has one column. The input gradient is the same
computation with reversed taps, and the weight gradient is that computation's derivative, so both use one transform of
the output gradient.
"""

from pipeline.engines.cpu.arguments import (
    AUXILIARY,
    GRADIENT,
    POINT_WEIGHT_GRADIENT,
    POINT_WEIGHTS,
    RESULT,
    WEIGHT_GRADIENT,
    WINDOWS,
    Batch,
    Step,
    get_buffer,
    load_view,
)
from pipeline.engines.cpu.compilation import jit_inlined, jit_internal, jit_pasted
from pipeline.engines.cpu.convolution import build_window_table, count_group_words, get_pixel_strides
from pipeline.engines.cpu.elementwise import accumulate_moments, write_input_gradient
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
from pipeline.engines.cpu.simd import (
    FP32,
    VECTOR_BYTES,
    accumulate,
    count_vectors,
    count_words,
    fill_zeros,
    load,
    splat,
)
from pipeline.engines.cpu.tiles import (
    ALL_PLANES,
    NO_WINDOW,
    Band,
    Tile,
    count_pixels,
    get_output_band,
    locate_band,
    make_tile,
    resize_band,
)
from pipeline.engines.cpu.weights import locate_weights
from pipeline.engines.cpu.windows import (
    add_halo,
    get_padding,
    make_gradient_tile,
    make_input_tile,
    read_gradient_band,
    read_input_band,
)
from pipeline.engines.cpu.winograd_transforms import (
    POINT_COUNT,
    count_segments,
    get_weight_coefficient,
    restore_segments,
    transform_segments,
    transform_windows,
)


@jit_inlined
def _get_segments(step: Step, band: Band) -> Band:
    return resize_band(
        band, 0, band.row_count, band.height, count_segments(band.width, step.segment_width, step.dilation)
    )


@jit_inlined
def _locate_point(tile: Tile, channels: int, point: int) -> Operand:
    return Operand(tile.origin + point * count_vectors(channels) * tile.plane_stride, tile.plane_stride)


@jit_inlined
def _locate_point_weights(step: Step, address: int, depth: int, columns: int, point: int) -> Operand:
    """Return the packed weights of one point, for a sum over `depth` channels."""
    stride = step.kernel_height * count_words(depth, FP32) * VECTOR_BYTES
    return Operand(address + point * count_vectors(columns) * stride, stride)


@jit_internal
def _transform_weights(
    step: Step, address: int, point_address: int, depth: int, columns: int, is_backward: bool, is_gradient: bool
) -> None:
    """Write G times the packed weights to `point_address`, or with `is_gradient` G^T times that to `address`."""
    packed, tap_bytes = locate_weights(step, address, depth, FP32), count_words(depth, FP32) * VECTOR_BYTES
    if is_gradient:
        fill_zeros(address, count_vectors(columns) * packed.vector_stride)
    else:
        end = _locate_point_weights(step, point_address, depth, columns, POINT_COUNT).address
        fill_zeros(point_address, end - point_address)
    for vector in range(count_vectors(columns)):
        for point in range(POINT_COUNT):
            weights = _locate_point_weights(step, point_address, depth, columns, point)
            for tap in range(step.kernel_height * step.kernel_width):
                y, x = divmod(tap, step.kernel_width)
                x = step.kernel_width - 1 - x if is_backward else x
                y = step.kernel_height - 1 - y if is_backward and not is_gradient else y
                source = packed.address + vector * packed.vector_stride + tap * tap_bytes
                target = weights.address + vector * weights.vector_stride + y * tap_bytes
                source, target = (target, source) if is_gradient else (source, target)
                coefficient = get_weight_coefficient(point, x, step.kernel_width)
                for offset in range(0, tap_bytes if coefficient else 0, VECTOR_BYTES):
                    accumulate(target + offset, load(source + offset, FP32) * splat(coefficient))


@jit_pasted
def run_winograd(step: Step, batch: Batch, thread: int, first: int, end: int, sums: int) -> None:
    """Compute what `run_convolution_forward` or `run_convolution_backward` does."""
    output, last_input = load_view(step, batch, step.input_count), load_view(step, batch, step.input_count - 1)
    queue, halo, is_backward = make_queue(step), get_padding(step)[0], batch.is_backward != 0
    depth, columns = (step.filters, step.channels) if is_backward else (step.channels, step.filters)
    band = get_output_band(step, ALL_PLANES, first, end, 0)
    source = result = input_tile = make_input_tile(step, batch, thread, band, FP32)
    if is_backward:
        source, _ = make_gradient_tile(step, batch, get_buffer(batch, thread, GRADIENT), band, FP32, True)
        result = make_tile(get_buffer(batch, thread, RESULT), band, 0, last_input, step.channels, FP32)

    # After the input gradient, `products` is reused for the transformed input.
    segments = _get_segments(step, add_halo(band, halo))
    windows = make_tile(get_buffer(batch, thread, WINDOWS), segments, 0, output, depth, FP32)
    products = make_tile(get_buffer(batch, thread, AUXILIARY), segments, 0, output, columns, FP32)
    shape, strides = (band.image_count, band.row_count, segments.width), get_pixel_strides(windows, 1)
    rows = build_row_table(shape, strides, strides)
    method = Method(GROUPED_TERMS, count_group_words(depth, FP32), FP32, FP32)
    terms = build_window_table(step, windows, depth, 1, method.group_words)
    terms = convert_to_terms(terms, 0, len(terms) - PADDING_ROWS)
    weight_rows = build_window_table(step, products, columns, 1, 1)[:-PADDING_ROWS]
    weight_terms = convert_to_terms(build_row_table(shape, strides, strides), 0, len(rows) - PADDING_ROWS)
    weights, gradient = get_buffer(batch, thread, POINT_WEIGHTS), get_buffer(batch, thread, POINT_WEIGHT_GRADIENT)
    _transform_weights(step, batch.packed + step.packed, weights, depth, columns, is_backward, False)

    for image in range(first, end, step.band_images):
        for row in range(0, step.out_height, step.band_rows):
            band, is_first_band = get_output_band(step, ALL_PLANES, image, end, row), image == first and row == 0
            padded_band, segment_count = add_halo(band, halo), count_pixels(_get_segments(step, band))
            queue_next_band(step, batch, queue, padded_band if is_backward else band, padded_band)
            read_input_band(step, batch, band, input_tile)
            if is_backward:
                read_gradient_band(step, batch, band, source, halo)
            transform_windows(step, padded_band, source, windows, depth)
            for point in range(POINT_COUNT):
                left = _locate_point(windows, depth, point).address
                right = _locate_point_weights(step, weights, depth, columns, point)
                target = _locate_point(products, columns, point)
                multiply_indexed(method, target, left, right, rows[:segment_count], terms, columns, queue)
            restore_segments(step, band, result if is_backward else locate_band(output, band, 0), products, columns)
            if not is_backward:
                if step.needs_moments and batch.uses_batch_statistics:
                    accumulate_moments(output, band, sums, is_first_band)
                continue
            for index in range(step.input_count):
                write_input_gradient(load_view(step, batch, index), band, result, NO_WINDOW, sums)
            transform_segments(step, padded_band, input_tile, products, columns)
            mode = FP32 if is_first_band else ADD_TO_RESULT
            weight_method = Method(GROUPED_ROWS, count_group_words(columns, FP32), FP32, mode)
            for point in range(POINT_COUNT):
                left = _locate_point(products, columns, point).address
                right = Operand(
                    _locate_point(windows, depth, point).address + halo * windows.row_stride, windows.plane_stride
                )
                target = _locate_point_weights(step, gradient, columns, depth, point)
                multiply_indexed(
                    weight_method, target, left, right, weight_rows, weight_terms[:segment_count], depth, queue
                )
    if is_backward:
        _transform_weights(step, get_buffer(batch, thread, WEIGHT_GRADIENT), gradient, columns, depth, True, True)
