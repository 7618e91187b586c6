"""The operators with two inputs: the residual addition, and squeeze-excite's multiplication by a gate.

Arguments that start with `other_` belong to the second input. The output is alone in its buffer, and has no BN.
"""

import triton
import triton.language as tl

from pipeline.engines.cuda.activations import apply_norm_activation
from pipeline.engines.cuda.batch_norm import (
    SCALE,
    SHIFT,
    accumulate_bias_gradient,
    get_image_rows,
    get_tile_indices,
    jit_kernel,
    load_activated,
    load_norm,
    split_program_id,
    write_input_gradient,
)


@jit_kernel
def compute_add_output(
    source: tl.tensor,
    norms: tl.tensor,
    other_source: tl.tensor,
    other_norms: tl.tensor,
    output: tl.tensor,
    activation: tl.tuple,
    other_activation: tl.tuple,
    table_pitch: int,
    vectors: int,
    pixels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = get_tile_indices(vectors, ROWS, COLUMNS)
    column_mask = columns < vectors * 8
    offsets, mask = rows[:, None] * (vectors * 8) + columns[None, :], (rows < pixels)[:, None] & column_mask[None, :]
    first = load_activated(source + offsets, mask, norms + columns, column_mask, table_pitch, activation)
    other = load_activated(
        other_source + offsets, mask, other_norms + columns, column_mask, table_pitch, other_activation
    )
    tl.store(output + offsets, first + other, mask)


@jit_kernel
def compute_add_input_gradients(
    source: tl.tensor,
    gradient: tl.tensor,
    norms: tl.tensor,
    source_sums: tl.tensor,
    norm_sums: tl.tensor,
    other_source: tl.tensor,
    other_gradient: tl.tensor,
    other_norms: tl.tensor,
    other_source_sums: tl.tensor,
    other_norm_sums: tl.tensor,
    final_gradient: tl.tensor,
    activation: tl.tuple,
    other_activation: tl.tuple,
    has_norm: int,
    other_has_norm: int,
    table_pitch: int,
    vectors: int,
    pixels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Overwrite both gradients, so this unit must be the last consumer of both inputs."""
    rows, columns = get_tile_indices(vectors, ROWS, COLUMNS)
    row_mask, column_mask = rows < pixels, columns < vectors * 8
    offsets, mask = rows[:, None] * (vectors * 8) + columns[None, :], row_mask[:, None] & column_mask[None, :]
    upstream = tl.load(final_gradient + offsets, mask, 0.0).to(tl.float32)
    values = (tl.load(source + offsets, mask, 0.0), tl.load(other_source + offsets, mask, 0.0))
    for index in tl.static_range(2):
        write_input_gradient(
            (other_gradient if index else gradient) + offsets,
            upstream,
            values[index],
            tl.zeros_like(upstream),
            row_mask,
            column_mask,
            (other_norms if index else norms) + columns,
            (other_source_sums if index else source_sums) + columns,
            (other_norm_sums if index else norm_sums) + columns,
            table_pitch,
            pixels,
            other_activation if index else activation,
            other_has_norm if index else has_norm,
        )


@triton.jit
def _load_gate(source: tl.tensor, norms: tl.tensor, table_pitch: int, mask: tl.tensor) -> tl.tensor:
    """Load `source` through its bias and the hard sigmoid."""
    biased = tl.load(source, mask, 0.0).to(tl.float32) + load_norm(norms, SHIFT, table_pitch, mask)
    return tl.clamp(biased * (1 / 6) + 0.5, 0.0, 1.0, tl.PropagateNan.ALL)


@jit_kernel
def compute_multiply_output(
    source: tl.tensor,
    norms: tl.tensor,
    other_source: tl.tensor,
    other_norms: tl.tensor,
    output: tl.tensor,
    activation: tl.tuple,
    table_pitch: int,
    vectors: int,
    image_pixels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program covers one image, `ROWS` pixels at a time."""
    image, columns = split_program_id(vectors, COLUMNS)
    column_mask = columns < vectors * 8
    gate = _load_gate(other_source + image * (vectors * 8) + columns, other_norms + columns, table_pitch, column_mask)
    for start in range(0, image_pixels, ROWS):
        rows, row_mask = get_image_rows(image, start, image_pixels, ROWS)
        offsets, mask = rows * (vectors * 8) + columns[None, :], row_mask[:, None] & column_mask[None, :]
        activated = load_activated(source + offsets, mask, norms + columns, column_mask, table_pitch, activation)
        tl.store(output + offsets, activated * gate[None, :], mask)


@jit_kernel
def compute_multiply_input_gradients(
    source: tl.tensor,
    gradient: tl.tensor,
    norms: tl.tensor,
    source_sums: tl.tensor,
    norm_sums: tl.tensor,
    other_source: tl.tensor,
    other_gradient: tl.tensor,
    other_norms: tl.tensor,
    other_norm_sums: tl.tensor,
    final_gradient: tl.tensor,
    activation: tl.tuple,
    has_norm: int,
    table_pitch: int,
    vectors: int,
    pixels: int,
    image_pixels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Overwrite both gradients, so this unit must be the last consumer of both inputs."""
    image, columns = split_program_id(vectors, COLUMNS)
    column_mask, gate_offsets = columns < vectors * 8, image * (vectors * 8) + columns
    gate = _load_gate(other_source + gate_offsets, other_norms + columns, table_pitch, column_mask)
    scale = load_norm(norms + columns, SCALE, table_pitch, column_mask)[None, :]
    shift = load_norm(norms + columns, SHIFT, table_pitch, column_mask)[None, :]
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, image_pixels, ROWS):
        rows, row_mask = get_image_rows(image, start, image_pixels, ROWS)
        offsets, mask = rows * (vectors * 8) + columns[None, :], row_mask[:, None] & column_mask[None, :]
        values = tl.load(source + offsets, mask, 0.0)
        upstream = tl.load(final_gradient + offsets, mask, 0.0).to(tl.float32)
        products += upstream * apply_norm_activation(values, scale, shift, activation)
        write_input_gradient(
            gradient + offsets,
            upstream * gate[None, :],
            values,
            tl.zeros_like(upstream),
            row_mask,
            column_mask,
            norms + columns,
            source_sums + columns,
            norm_sums + columns,
            table_pitch,
            pixels,
            activation,
            has_norm,
        )
    gate_gradient = tl.where((gate <= 0) | (gate >= 1), 0.0, tl.sum(products, 0) * (1 / 6))
    tl.store(other_gradient + gate_offsets, gate_gradient, column_mask)
    accumulate_bias_gradient(gate_gradient, column_mask, other_norm_sums + columns, table_pitch)
