"""BN: the device functions that other kernels fuse, and two small kernels that run between those kernels.

The producer of a feature map accumulates its moments, and each consumer normalises it while loading it. In the
backward pass a consumer adds only `scale * norm_gradient` to the feature map's gradient. The rest of BN's gradient is
linear in the input, so consumers accumulate a slope and an offset, and `finalize_gradient` applies them once.
A convolution's bias is a BN with a scale of 1, whose slope and offset are not applied.

Column counts (`vectors`) and pitches are passed in units of 8 columns, which tells the compiler that loads are aligned.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from pipeline.engines.cuda.activations import apply_norm_activation, backpropagate_activation
from pipeline.models.module import BATCH_NORM_EPSILON

# `norms` is [4, table_pitch], indexed by BN column.
SCALE, SHIFT, MEAN, VARIANCE = map(tl.constexpr, range(4))
# `sums` is [REPLICAS, 6, table_pitch]. The first four rows are indexed by buffer column, the last two by BN column.
TOTAL, SQUARES, SLOPE, OFFSET, WEIGHT_GRADIENT, BIAS_GRADIENT = map(tl.constexpr, range(6))
REPLICAS = tl.constexpr(8)  # of `sums`, to reduce contention between atomic additions
DITHER_STEP = tl.constexpr(40503)  # 2**16 over the golden ratio, whose multiples are evenly distributed
EPSILON = tl.constexpr(BATCH_NORM_EPSILON)


def jit_kernel(function: Callable[..., None]) -> Any:
    """Compile `function` without specialising on its `int` arguments, so that a new child needs no recompilation."""
    integers = [name for name, annotation in function.__annotations__.items() if annotation is int]
    return triton.jit(function, do_not_specialize=integers)


@triton.jit
def get_tile_indices(vectors: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's rows and columns."""
    tile_row, columns = split_program_id(vectors, COLUMNS)
    return tile_row * ROWS + tl.arange(0, ROWS), columns


@triton.jit
def split_program_id(vectors: int, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's tile row and its columns. Programs of one tile row have adjacent ids, for locality."""
    column_tiles = tl.cdiv(vectors * 8, COLUMNS)
    tile_row = tl.program_id(0) // column_tiles
    return tile_row, (tl.program_id(0) - tile_row * column_tiles) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def get_image_rows(image: tl.tensor, start: int, image_pixels: int, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the rows of `image` from its pixel `start`, as ROWS x 1, and the mask of those within the image."""
    pixel = start + tl.arange(0, ROWS)
    return (image * image_pixels + pixel)[:, None], pixel < image_pixels


@triton.jit
def unravel_pixel(pixel: tl.tensor, height: int, width: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Convert flat `pixel` indices to (image, y, x)."""
    image_row = pixel // width
    image = image_row // height
    return image, image_row - image * height, pixel - image_row * width


@triton.jit
def _add_to_sums(sums: tl.tensor, row: tl.constexpr, table_pitch: int, values: tl.tensor, mask: tl.tensor) -> None:
    replica = (tl.program_id(0) + tl.program_id(1)) % REPLICAS
    tl.atomic_add(sums + (replica * 6 + row) * table_pitch * 8, values, mask, sem="relaxed")


@triton.jit
def _load_sum(sums: tl.tensor, row: tl.constexpr, table_pitch: int, mask: tl.tensor) -> tl.tensor:
    replicas = sums[None, :] + (tl.arange(0, REPLICAS)[:, None] * 6 + row) * table_pitch * 8
    return tl.sum(tl.load(replicas, mask[None, :], 0.0), 0)


@triton.jit
def load_norm(norms: tl.tensor, row: tl.constexpr, table_pitch: int, mask: tl.tensor) -> tl.tensor:
    return tl.load(norms + row * table_pitch * 8, mask, 0.0)


@triton.jit
def load_activated(
    source: tl.tensor,
    mask: tl.tensor,
    norms: tl.tensor,
    column_mask: tl.tensor,
    table_pitch: int,
    activation: tl.tuple,
) -> tl.tensor:
    """Load the tile `source` through its BN and activation. The result is not zero outside `mask`."""
    scale, shift = load_norm(norms, SCALE, table_pitch, column_mask), load_norm(norms, SHIFT, table_pitch, column_mask)
    return apply_norm_activation(tl.load(source, mask, 0.0), scale[None, :], shift[None, :], activation)


@triton.jit
def accumulate_moments(
    values: tl.tensor, squares: tl.tensor, column_mask: tl.tensor, sums: tl.tensor, table_pitch: int
) -> None:
    """Add the column sums of the tiles `values` and `squares` to `sums`."""
    _add_to_sums(sums, TOTAL, table_pitch, tl.sum(values, 0), column_mask)
    _add_to_sums(sums, SQUARES, table_pitch, tl.sum(squares, 0), column_mask)


@triton.jit
def write_output(
    output: tl.tensor,
    values: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
    sums: tl.tensor,
    table_pitch: int,
    collect_moments: int,
) -> None:
    """Store the masked tile `values`. If `collect_moments`, also add its sum and its sum of squares to `sums`."""
    rounded = values.to(output.dtype.element_ty)
    tl.store(output, rounded, row_mask[:, None] & column_mask[None, :])
    if collect_moments:
        masked = tl.where(row_mask[:, None], rounded.to(tl.float32), 0.0)
        accumulate_moments(masked, masked * masked, column_mask, sums, table_pitch)


@triton.jit
def accumulate_bias_gradient(
    bias_sum: tl.tensor, column_mask: tl.tensor, norm_sums: tl.tensor, table_pitch: int
) -> None:
    _add_to_sums(norm_sums, BIAS_GRADIENT, table_pitch, bias_sum, column_mask)


@triton.jit
def accumulate_norm_gradients(
    bias_sum: tl.tensor,
    centred_sum: tl.tensor,
    column_mask: tl.tensor,
    norms: tl.tensor,
    source_sums: tl.tensor,
    norm_sums: tl.tensor,
    table_pitch: int,
    pixels: int,
) -> None:
    """Accumulate the gradients of BN's weight and bias, and the slope and offset of its input gradient.

    For each column, `bias_sum` is sum(norm_gradient) and `centred_sum` is sum(norm_gradient * (value - mean)).
    """
    scale = load_norm(norms, SCALE, table_pitch, column_mask)
    inverse_std = tl.rsqrt(load_norm(norms, VARIANCE, table_pitch, column_mask) + EPSILON)
    weight_gradient = centred_sum * inverse_std
    slope = -scale * inverse_std * weight_gradient / pixels
    _add_to_sums(norm_sums, WEIGHT_GRADIENT, table_pitch, weight_gradient, column_mask)
    accumulate_bias_gradient(bias_sum, column_mask, norm_sums, table_pitch)
    _add_to_sums(source_sums, SLOPE, table_pitch, slope, column_mask)
    offset = -scale * bias_sum / pixels - slope * load_norm(norms, MEAN, table_pitch, column_mask)
    _add_to_sums(source_sums, OFFSET, table_pitch, offset, column_mask)


@triton.jit
def write_input_gradient(
    gradient: tl.tensor,
    upstream: tl.tensor,
    values: tl.tensor,
    previous: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
    norms: tl.tensor,
    source_sums: tl.tensor,
    norm_sums: tl.tensor,
    table_pitch: int,
    pixels: int,
    activation: tl.tuple,
    has_norm: int,
) -> None:
    """Backpropagate the tile `upstream` through the activation and BN. It must be zero outside `row_mask`."""
    values, scale = values.to(tl.float32), load_norm(norms, SCALE, table_pitch, column_mask)[None, :]
    shift = load_norm(norms, SHIFT, table_pitch, column_mask)[None, :]
    norm_gradient = backpropagate_activation(upstream, values, scale, shift, activation)
    tl.store(gradient, previous.to(tl.float32) + scale * norm_gradient, row_mask[:, None] & column_mask[None, :])
    if has_norm:
        centred = norm_gradient * (values - load_norm(norms, MEAN, table_pitch, column_mask)[None, :])
        bias_sum, centred_sum = tl.sum(norm_gradient, 0), tl.sum(centred, 0)
        accumulate_norm_gradients(
            bias_sum, centred_sum, column_mask, norms, source_sums, norm_sums, table_pitch, pixels
        )


@jit_kernel
def compute_norm_coefficients(
    norms: tl.tensor,
    parameters: tl.tensor,
    source_sums: tl.tensor,
    table_pitch: int,
    vectors: int,
    pixels: int,
    training: int,
    COLUMNS: tl.constexpr,
) -> None:
    """Write BN as `value * scale + shift`, from the batch's moments if `training`, else from those in `norms`."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    mask, norms = columns < vectors * 8, norms + columns
    weight, bias = tl.load(parameters + columns, mask), tl.load(parameters + table_pitch * 8 + columns, mask)
    if training:
        mean = _load_sum(source_sums + columns, TOTAL, table_pitch, mask) / pixels
        variance = tl.abs(_load_sum(source_sums + columns, SQUARES, table_pitch, mask) / pixels - mean * mean)
        tl.store(norms + MEAN * table_pitch * 8, mean, mask)
        tl.store(norms + VARIANCE * table_pitch * 8, variance, mask)
    else:
        mean, variance = load_norm(norms, MEAN, table_pitch, mask), load_norm(norms, VARIANCE, table_pitch, mask)
    scale = weight * tl.rsqrt(variance + EPSILON)
    tl.store(norms + SCALE * table_pitch * 8, scale, mask)
    tl.store(norms + SHIFT * table_pitch * 8, bias - mean * scale, mask)


@triton.jit
def _round_with_dither(values: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Round fp32 `values` to bf16 precision, without a bias in the sum over `rows`."""
    dither = (rows.to(tl.uint32) * DITHER_STEP) & 0xFFFF
    bits = (values.to(tl.uint32, bitcast=True) + dither[:, None]) >> 16 << 16
    return tl.where(values == values, bits.to(tl.float32, bitcast=True), values)  # a NaN's bits may overflow


@jit_kernel
def finalize_gradient(
    output: tl.tensor,
    out_gradient: tl.tensor,
    final_gradient: tl.tensor,
    out_sums: tl.tensor,
    table_pitch: int,
    out_pitch: int,
    out_vectors: int,
    out_pixels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """final_gradient = out_gradient + output * slope + offset, with contiguous rows. It may alias `out_gradient`."""
    rows, columns = get_tile_indices(out_vectors, ROWS, COLUMNS)
    column_mask = columns < out_vectors * 8
    mask = (rows < out_pixels)[:, None] & column_mask[None, :]
    offsets = rows[:, None] * (out_pitch * 8) + columns[None, :]
    value, partial = tl.load(output + offsets, mask), tl.load(out_gradient + offsets, mask)
    slope = _load_sum(out_sums + columns, SLOPE, table_pitch, column_mask)
    offset = _load_sum(out_sums + columns, OFFSET, table_pitch, column_mask)
    final = partial.to(tl.float32) + value.to(tl.float32) * slope[None, :] + offset[None, :]
    if final_gradient.dtype.element_ty == tl.bfloat16:
        # Over many pixels the correction is below half a bf16 ulp of `partial`. Rounding to nearest would drop it.
        final = _round_with_dither(final, rows)
    tl.store(final_gradient + rows[:, None] * (out_vectors * 8) + columns[None, :], final, mask)
