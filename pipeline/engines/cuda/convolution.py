"""Convolutions as matrix multiplications, with BN and the activation fused in.

Weights are [input column, tap, output column].
Both gradient kernels apply the tap offsets to the output gradient, because it has fewer columns than the input.
"""

import triton
import triton.language as tl

from pipeline.engines.cuda.activations import apply_norm_activation, backpropagate_activation
from pipeline.engines.cuda.batch_norm import (
    MEAN,
    SCALE,
    SHIFT,
    accumulate_norm_gradients,
    get_tile_indices,
    jit_kernel,
    load_norm,
    unravel_pixel,
    write_input_gradient,
    write_output,
)


@triton.jit
def _get_tap_offset(
    tap: tl.tensor, kernel_height: int, kernel_width: int, dilation: int
) -> tuple[tl.tensor, tl.tensor]:
    """Return the (dy, dx) of `tap` from the centre of its window."""
    row = tap // kernel_width
    return (row - kernel_height // 2) * dilation, (tap - row * kernel_width - kernel_width // 2) * dilation


@triton.jit
def _find_output_pixels(
    image: tl.tensor, y: tl.tensor, x: tl.tensor, out_height: int, out_width: int, log2_stride: int
) -> tuple[tl.tensor, tl.tensor]:
    """Return the output pixels whose windows are centred on (`y`, `x`), and the mask of those that exist."""
    out_y, out_x = y >> log2_stride, x >> log2_stride
    is_valid = ((y | x) >= 0) & (out_y < out_height) & (out_x < out_width) & ((y | x) & ((1 << log2_stride) - 1) == 0)
    return (image * out_height + out_y) * out_width + out_x, is_valid


@jit_kernel
def extract_patches(
    source: tl.tensor,
    output: tl.tensor,
    channels: int,
    out_vectors: int,
    out_pixels: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    kernel_height: int,
    kernel_width: int,
    log2_stride: int,
    dilation: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """im2col: write each window of the contiguous images `source` as a row of [channel, tap], padded with zeros."""
    rows, columns = get_tile_indices(out_vectors, ROWS, COLUMNS)
    image, out_y, out_x = unravel_pixel(rows[:, None], out_height, out_width)
    taps, columns = kernel_height * kernel_width, columns[None, :]
    channel = columns // taps
    dy, dx = _get_tap_offset(columns - channel * taps, kernel_height, kernel_width, dilation)
    y, x = (out_y << log2_stride) + dy, (out_x << log2_stride) + dx
    mask = (rows < out_pixels)[:, None] & (columns < out_vectors * 8)
    in_bounds = mask & (channel < channels) & ((y | x) >= 0) & (y < height) & (x < width)
    values = tl.load(source + ((image * height + y) * width + x) * channels + channel, in_bounds, 0.0)
    tl.store(output + rows[:, None] * (out_vectors * 8) + columns, values, mask)


@jit_kernel
def compute_conv_output(
    source: tl.tensor,
    norms: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    out_sums: tl.tensor,
    activation: tl.tuple,
    table_pitch: int,
    pitch: int,
    vectors: int,
    out_pitch: int,
    out_vectors: int,
    out_pixels: int,
    collect_moments: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    kernel_height: int,
    kernel_width: int,
    log2_stride: int,
    dilation: int,
    SPATIAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows, out_columns = get_tile_indices(out_vectors, ROWS, COLUMNS)
    row_mask, out_mask = rows < out_pixels, out_columns < out_vectors * 8
    taps, chunks = kernel_height * kernel_width, tl.cdiv(vectors * 8, DEPTH)
    if SPATIAL:
        image, y, x = unravel_pixel(rows, out_height, out_width)
        y, x = y << log2_stride, x << log2_stride
        centre = (image * height + y) * width + x
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(taps * chunks):
        if SPATIAL:
            chunk = step // taps
            tap = step - chunk * taps
            dy, dx = _get_tap_offset(tap, kernel_height, kernel_width, dilation)
            pixel = centre + (dy * width + dx)
            in_bounds = row_mask & (((y + dy) | (x + dx)) >= 0) & (y + dy < height) & (x + dx < width)
        else:
            chunk, tap, pixel, in_bounds = step, 0, rows, row_mask
        in_columns = chunk * DEPTH + tl.arange(0, DEPTH)
        in_mask = in_columns < vectors * 8
        pointers = source + pixel[:, None] * (pitch * 8) + in_columns[None, :]
        values = tl.load(pointers, in_bounds[:, None] & in_mask[None, :], 0.0)
        scale = load_norm(norms + in_columns, SCALE, table_pitch, in_mask)
        shift = load_norm(norms + in_columns, SHIFT, table_pitch, in_mask)
        activated = apply_norm_activation(values, scale[None, :], shift[None, :], activation).to(values.dtype)
        if SPATIAL:
            activated = tl.where(in_bounds[:, None], activated, tl.zeros_like(activated))
        offsets = (in_columns[:, None] * taps + tap) * (out_vectors * 8) + out_columns[None, :]
        total = tl.dot(activated, tl.load(weights + offsets, in_mask[:, None] & out_mask[None, :], 0.0), total)
    target = output + rows[:, None] * (out_pitch * 8) + out_columns[None, :]
    write_output(target, total, row_mask, out_mask, out_sums + out_columns, table_pitch, collect_moments)


@jit_kernel
def compute_conv_input_gradient(
    source: tl.tensor,
    gradient: tl.tensor,
    norms: tl.tensor,
    weights: tl.tensor,
    final_gradient: tl.tensor,
    source_sums: tl.tensor,
    norm_sums: tl.tensor,
    activation: tl.tuple,
    table_pitch: int,
    pitch: int,
    vectors: int,
    out_vectors: int,
    pixels: int,
    has_norm: int,
    accumulate: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    kernel_height: int,
    kernel_width: int,
    log2_stride: int,
    dilation: int,
    SPATIAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows, in_columns = get_tile_indices(vectors, ROWS, COLUMNS)
    row_mask, in_mask = rows < pixels, in_columns < vectors * 8
    offsets, mask = rows[:, None] * (pitch * 8) + in_columns[None, :], row_mask[:, None] & in_mask[None, :]
    # These loads are issued first, so that their latency overlaps the multiplication.
    values, previous = tl.load(source + offsets, mask, 0.0), tl.load(gradient + offsets, mask & (accumulate != 0), 0.0)
    taps, chunks = kernel_height * kernel_width, tl.cdiv(out_vectors * 8, DEPTH)
    if SPATIAL:
        image, y, x = unravel_pixel(rows, height, width)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(taps * chunks):
        if SPATIAL:
            chunk = step // taps
            tap = step - chunk * taps
            dy, dx = _get_tap_offset(tap, kernel_height, kernel_width, dilation)
            pixel, in_bounds = _find_output_pixels(image, y - dy, x - dx, out_height, out_width, log2_stride)
            in_bounds &= row_mask
        else:
            chunk, tap, pixel, in_bounds = step, 0, rows, row_mask
        out_columns = chunk * DEPTH + tl.arange(0, DEPTH)
        out_mask = (out_columns < out_vectors * 8)[None, :]
        pointers = final_gradient + pixel[:, None] * (out_vectors * 8) + out_columns[None, :]
        upstream = tl.load(pointers, in_bounds[:, None] & out_mask, 0.0)
        weight_pointers = weights + (in_columns[:, None] * taps + tap) * (out_vectors * 8) + out_columns[None, :]
        total = tl.dot(upstream, tl.trans(tl.load(weight_pointers, in_mask[:, None] & out_mask, 0.0)), total)
    write_input_gradient(
        gradient + offsets,
        total,
        values,
        previous,
        row_mask,
        in_mask,
        norms + in_columns,
        source_sums + in_columns,
        norm_sums + in_columns,
        table_pitch,
        pixels,
        activation,
        has_norm,
    )


@jit_kernel
def compute_conv_weight_gradient(
    source: tl.tensor,
    gradient: tl.tensor,
    norms: tl.tensor,
    weights: tl.tensor,
    final_gradient: tl.tensor,
    weight_gradient: tl.tensor,
    source_sums: tl.tensor,
    norm_sums: tl.tensor,
    activation: tl.tuple,
    table_pitch: int,
    pitch: int,
    vectors: int,
    out_vectors: int,
    pixels: int,
    has_norm: int,
    accumulate: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    kernel_height: int,
    kernel_width: int,
    log2_stride: int,
    dilation: int,
    SPATIAL: tl.constexpr,
    FUSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Add to one tile of `weight_gradient`. The grid's second axis partitions the pixels, in chunks of `DEPTH`.

    A tile as wide as the weights loads all that the input gradient needs, so with `FUSED` it also computes that.
    """
    row_vectors = kernel_height * kernel_width * out_vectors
    in_columns, columns = get_tile_indices(row_vectors, ROWS, COLUMNS)
    in_mask, column_mask = in_columns < vectors * 8, columns < row_vectors * 8
    weight_offsets = in_columns[:, None] * (row_vectors * 8) + columns[None, :]
    weight_mask = in_mask[:, None] & column_mask[None, :]
    scale = load_norm(norms + in_columns, SCALE, table_pitch, in_mask)[:, None]
    shift = load_norm(norms + in_columns, SHIFT, table_pitch, in_mask)[:, None]
    out_columns = columns
    if SPATIAL:
        tap = tl.max_constancy(columns // 8 // out_vectors, 8)
        out_columns = tl.max_contiguous(tl.multiple_of(columns - tap * (out_vectors * 8), 8), 8)
        dy, dx = _get_tap_offset(tap, kernel_height, kernel_width, dilation)
    if FUSED:
        weight_tile = tl.load(weights + weight_offsets, weight_mask, 0.0)
        mean = load_norm(norms + in_columns, MEAN, table_pitch, in_mask)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    bias_sum, centred_sum = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for step in tl.range(tl.program_id(1), tl.cdiv(pixels, DEPTH), tl.num_programs(1), num_stages=STAGES):
        rows = step * DEPTH + tl.arange(0, DEPTH)
        row_mask = rows < pixels
        offsets, mask = rows[:, None] * (pitch * 8) + in_columns[None, :], row_mask[:, None] & in_mask[None, :]
        values = tl.trans(tl.load(source + offsets, mask, 0.0)).to(tl.float32)
        pixel, in_bounds = rows[:, None], row_mask[:, None]
        if SPATIAL:
            image, y, x = unravel_pixel(pixel, height, width)
            pixel, in_bounds = _find_output_pixels(
                image, y - dy[None, :], x - dx[None, :], out_height, out_width, log2_stride
            )
            in_bounds &= row_mask[:, None]
        pointers = final_gradient + pixel * (out_vectors * 8) + out_columns[None, :]
        upstream = tl.load(pointers, in_bounds & column_mask[None, :], 0.0)
        activated = apply_norm_activation(values, scale, shift, activation)
        if FUSED:
            previous = tl.load(gradient + offsets, mask & (accumulate != 0), 0.0)
            norm_gradient = backpropagate_activation(
                tl.dot(weight_tile, tl.trans(upstream)), values, scale, shift, activation
            )
            tl.store(gradient + offsets, previous + tl.trans((scale * norm_gradient).to(previous.dtype)), mask)
            bias_sum += tl.sum(norm_gradient, 1)
            centred_sum += tl.sum(norm_gradient * (values - mean), 1)
        total = tl.dot(activated.to(upstream.dtype), upstream, total)
    tl.atomic_add(weight_gradient + weight_offsets, total, weight_mask, sem="relaxed")
    if FUSED and has_norm:
        accumulate_norm_gradients(
            bias_sum,
            centred_sum,
            in_mask,
            norms + in_columns,
            source_sums + in_columns,
            norm_sums + in_columns,
            table_pitch,
            pixels,
        )
