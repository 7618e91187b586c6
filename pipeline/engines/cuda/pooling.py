"""Average pooling over non-overlapping windows, with BN and the activation fused in. Edge windows are smaller."""

import triton
import triton.language as tl

from pipeline.engines.cuda.activations import apply_norm_activation
from pipeline.engines.cuda.batch_norm import (
    SCALE,
    SHIFT,
    get_image_rows,
    get_tile_indices,
    jit_kernel,
    load_activated,
    load_norm,
    split_program_id,
    unravel_pixel,
    write_input_gradient,
    write_output,
)


@triton.jit
def _compute_window_area(
    out_y: tl.tensor, out_x: tl.tensor, height: int, width: int, kernel_height: int, kernel_width: int
) -> tl.tensor:
    rows = tl.minimum(kernel_height, height - out_y * kernel_height)
    return (rows * tl.minimum(kernel_width, width - out_x * kernel_width)).to(tl.float32)[:, None]


@jit_kernel
def compute_pool_output(
    source: tl.tensor,
    norms: tl.tensor,
    output: tl.tensor,
    out_sums: tl.tensor,
    activation: tl.tuple,
    table_pitch: int,
    pitch: int,
    vectors: int,
    out_pitch: int,
    out_pixels: int,
    collect_moments: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    kernel_height: int,
    kernel_width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = get_tile_indices(vectors, ROWS, COLUMNS)
    row_mask, column_mask = rows < out_pixels, columns < vectors * 8
    scale = load_norm(norms + columns, SCALE, table_pitch, column_mask)[None, :]
    shift = load_norm(norms + columns, SHIFT, table_pitch, column_mask)[None, :]
    image, out_y, out_x = unravel_pixel(rows, out_height, out_width)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.range(kernel_height * kernel_width, loop_unroll_factor=4):
        y, x = out_y * kernel_height + tap // kernel_width, out_x * kernel_width + tap % kernel_width
        mask = (row_mask & (y < height) & (x < width))[:, None] & column_mask[None, :]
        values = tl.load(source + ((image * height + y) * width + x)[:, None] * (pitch * 8) + columns[None, :], mask)
        total += tl.where(mask, apply_norm_activation(values, scale, shift, activation), 0.0)
    mean = total * (1 / _compute_window_area(out_y, out_x, height, width, kernel_height, kernel_width))
    target = output + rows[:, None] * (out_pitch * 8) + columns[None, :]
    write_output(target, mean, row_mask, column_mask, out_sums + columns, table_pitch, collect_moments)


@jit_kernel
def compute_global_pool_output(
    source: tl.tensor,
    norms: tl.tensor,
    output: tl.tensor,
    activation: tl.tuple,
    table_pitch: int,
    pitch: int,
    vectors: int,
    image_pixels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program averages one image, `ROWS` pixels at a time. `output` must be alone in its buffer, with no BN."""
    image, columns = split_program_id(vectors, COLUMNS)
    column_mask = columns < vectors * 8
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, image_pixels, ROWS):
        rows, row_mask = get_image_rows(image, start, image_pixels, ROWS)
        pointers, mask = source + rows * (pitch * 8) + columns[None, :], row_mask[:, None] & column_mask[None, :]
        activated = load_activated(pointers, mask, norms + columns, column_mask, table_pitch, activation)
        total += tl.where(mask, activated, 0.0)
    tl.store(output + image * (vectors * 8) + columns, tl.sum(total, 0) / image_pixels, column_mask)


@jit_kernel
def compute_pool_input_gradient(
    source: tl.tensor,
    gradient: tl.tensor,
    norms: tl.tensor,
    final_gradient: tl.tensor,
    source_sums: tl.tensor,
    norm_sums: tl.tensor,
    activation: tl.tuple,
    table_pitch: int,
    pitch: int,
    vectors: int,
    pixels: int,
    has_norm: int,
    accumulate: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    kernel_height: int,
    kernel_width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, in_columns = get_tile_indices(vectors, ROWS, COLUMNS)
    row_mask, in_mask = rows < pixels, in_columns < vectors * 8
    offsets, mask = rows[:, None] * (pitch * 8) + in_columns[None, :], row_mask[:, None] & in_mask[None, :]
    values, previous = tl.load(source + offsets, mask, 0.0), tl.load(gradient + offsets, mask & (accumulate != 0), 0.0)
    image, y, x = unravel_pixel(rows, height, width)
    out_y, out_x = y // kernel_height, x // kernel_width
    window = (image * out_height + out_y) * out_width + out_x
    upstream = tl.load(final_gradient + window[:, None] * (vectors * 8) + in_columns[None, :], mask, 0.0).to(tl.float32)
    upstream *= 1 / _compute_window_area(out_y, out_x, height, width, kernel_height, kernel_width)
    write_input_gradient(
        gradient + offsets,
        upstream,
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
