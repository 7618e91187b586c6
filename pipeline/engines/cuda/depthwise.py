"""Depthwise convolutions, SIZE x SIZE with a STRIDE of 1 or 2. Weights are [tap, column], in fp32.

A program iterates from top to bottom over ROWS vertical lines of pixels. It keeps the partial sums of SIZE rows in
registers, so an output needs SIZE loads instead of SIZE squared. The registers are tuples of tiles, which Triton can
build only with `+`. An iteration first loads DEPTH rows, a multiple of STRIDE, so that their latencies overlap.

The gradient kernels treat a strided output's gradient as if it had the input's size, with zeros between its pixels.
"""

import triton
import triton.language as tl

from pipeline.engines.cuda.activations import apply_norm_activation, backpropagate_activation
from pipeline.engines.cuda.batch_norm import (
    MEAN,
    SCALE,
    SHIFT,
    accumulate_moments,
    accumulate_norm_gradients,
    get_tile_indices,
    jit_kernel,
    load_norm,
)


@triton.jit
def _repeat_tile(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = (value,)
    for _ in tl.static_range(COUNT - 1):
        values = values + (value,)
    return values


@triton.jit
def _find_top_pixels(
    lines: tl.tensor, height: int, width: int, STRIDE: tl.constexpr, OUTPUT_LINES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the flat input pixel and output pixel at the top of each of the vertical `lines`, and its input x."""
    out_height, out_width = tl.cdiv(height, STRIDE), tl.cdiv(width, STRIDE)
    line_count = out_width if OUTPUT_LINES else width
    image = lines[:, None] // line_count
    x = (lines[:, None] - image * line_count) * (STRIDE if OUTPUT_LINES else 1)
    return image * height * width + x, image * out_height * out_width + x // STRIDE, x


@triton.jit
def _load_taps(weights: tl.tensor, mask: tl.tensor, vectors: int, SIZE: tl.constexpr, FLIP: tl.constexpr) -> tl.tuple:
    taps = ()
    for tap in tl.static_range(SIZE * SIZE):
        taps = taps + (tl.load(weights + (SIZE * SIZE - 1 - tap if FLIP else tap) * vectors * 8, mask, 0.0),)
    return taps


@triton.jit
def _mask_by_width(x: tl.tensor, width: int, mask: tl.tensor) -> tl.tensor:
    return mask & ((x >= 0) & (x < width))


@triton.jit
def _mask_by_height(y: tl.tensor, height: int, mask: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Mask a row `y` that trails the loop by SIZE // 2. Only a DEPTH above 1 makes it overrun `height`."""
    mask &= y >= 0
    if DEPTH > 1:
        mask &= y < height
    return mask


@triton.jit
def _load_row(
    centres: tl.tensor, mask: tl.tensor, x: tl.tensor, width: int, pitch: int, SIZE: tl.constexpr, SPACING: tl.constexpr
) -> tl.tuple:
    """Load one row of each window, from left to right. Only every SPACING-th pixel is stored; the others are zero."""
    row = ()
    for index in tl.static_range(SIZE):
        in_bounds = _mask_by_width(x + (index - SIZE // 2), width, mask)
        if SPACING > 1:
            in_bounds &= (x + (index - SIZE // 2)) % SPACING == 0
        pointers = centres + (index - SIZE // 2 + SPACING - 1) // SPACING * pitch * 8
        row = row + (tl.load(pointers, in_bounds, 0.0).to(tl.float32),)
    return row


@triton.jit
def _load_gradient_row(
    tops: tl.tensor,
    mask: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    width: int,
    vectors: int,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """Load the output's gradient around the input pixels (`y`, `x`). `y` must be a multiple of STRIDE."""
    centres = tops + y // STRIDE * tl.cdiv(width, STRIDE) * (vectors * 8)
    return _load_row(centres, mask, x, width, vectors, SIZE, STRIDE)


@triton.jit
def _accumulate_row(partial: tl.tuple, row: tl.tuple, taps: tl.tuple, SIZE: tl.constexpr) -> tl.tuple:
    """Add `row` to the SIZE `partial` outputs whose windows contain it. The last of them is then complete."""
    updated = ()
    for tap_y in tl.static_range(SIZE):
        total = row[0] * taps[tap_y * SIZE]
        if tap_y > 0:
            total += partial[tap_y - 1]
        for tap_x in tl.static_range(1, SIZE):
            total += row[tap_x] * taps[tap_y * SIZE + tap_x]
        updated = updated + (total,)
    return updated


@jit_kernel
def compute_depthwise_output(
    source: tl.tensor,
    norms: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    out_sums: tl.tensor,
    activation: tl.tuple,
    table_pitch: int,
    pitch: int,
    vectors: int,
    collect_moments: int,
    images: int,
    height: int,
    width: int,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    OUTPUT_NORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`output` must be alone in its buffer. `collect_moments` needs OUTPUT_NORM."""
    lines, out_columns = get_tile_indices(vectors, ROWS, COLUMNS)
    columns, out_width = out_columns[None, :], tl.cdiv(width, STRIDE)
    column_mask = columns < vectors * 8
    mask = (lines < images * out_width)[:, None] & column_mask
    top, out_top, x = _find_top_pixels(lines, height, width, STRIDE, True)
    scale = load_norm(norms + columns, SCALE, table_pitch, column_mask)
    shift = load_norm(norms + columns, SHIFT, table_pitch, column_mask)
    taps = _load_taps(weights + columns, column_mask, vectors, SIZE, False)
    total, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    partial = _repeat_tile(total, SIZE)
    for start in range(0, height + SIZE // 2, DEPTH):
        loaded = ()
        for phase in tl.static_range(DEPTH):
            centres = source + (top + (start + phase) * width) * (pitch * 8) + columns
            loaded = loaded + _load_row(centres, mask & (start + phase < height), x, width, pitch, SIZE, 1)
        for phase in tl.static_range(DEPTH):
            row = ()
            for index in tl.static_range(SIZE):
                in_bounds = _mask_by_width(x + (index - SIZE // 2), width, mask & (start + phase < height))
                activated = apply_norm_activation(loaded[phase * SIZE + index], scale, shift, activation)
                row = row + (tl.where(in_bounds, activated, 0.0),)
            partial = _accumulate_row(partial, row, taps, SIZE)
            if (phase + SIZE // 2) % STRIDE == 0:  # the compiler removes the sums of the other rows
                y = start + (phase - SIZE // 2)
                store_mask = _mask_by_height(y, height, mask, DEPTH)
                rounded = partial[SIZE - 1].to(output.dtype.element_ty)
                tl.store(output + (out_top + y // STRIDE * out_width) * (vectors * 8) + columns, rounded, store_mask)
                if OUTPUT_NORM:
                    masked = tl.where(store_mask, rounded.to(tl.float32), 0.0)
                    total += masked
                    squares += masked * masked
    if OUTPUT_NORM and collect_moments:
        accumulate_moments(total, squares, out_columns < vectors * 8, out_sums + out_columns, table_pitch)


@jit_kernel
def compute_depthwise_input_gradient(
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
    has_norm: int,
    images: int,
    height: int,
    width: int,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Add to `gradient` if ACCUMULATE, and otherwise overwrite it."""
    lines, in_columns = get_tile_indices(vectors, ROWS, COLUMNS)
    columns = in_columns[None, :]
    column_mask = columns < vectors * 8
    mask = (lines < images * width)[:, None] & column_mask
    top, out_top, x = _find_top_pixels(lines, height, width, STRIDE, False)
    gradient_tops = final_gradient + out_top * (vectors * 8) + columns
    scale = load_norm(norms + columns, SCALE, table_pitch, column_mask)
    shift = load_norm(norms + columns, SHIFT, table_pitch, column_mask)
    mean = load_norm(norms + columns, MEAN, table_pitch, column_mask)
    taps = _load_taps(weights + columns, column_mask, vectors, SIZE, True)
    bias_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    centred_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    partial = _repeat_tile(bias_sum, SIZE)
    for start in range(0, height + SIZE // 2, DEPTH):
        offsets, store_masks, values, previous, rows = (), (), (), (), ()
        for phase in tl.static_range(DEPTH):
            y = start + (phase - SIZE // 2)
            offsets = offsets + ((top + y * width) * (pitch * 8) + columns,)
            store_masks = store_masks + (_mask_by_height(y, height, mask, DEPTH),)
            values = values + (tl.load(source + offsets[phase], store_masks[phase], 0.0).to(tl.float32),)
            if ACCUMULATE:
                previous = previous + (tl.load(gradient + offsets[phase], store_masks[phase], 0.0).to(tl.float32),)
            if phase % STRIDE == 0:
                load_mask = mask & (start + phase < height)
                row = _load_gradient_row(gradient_tops, load_mask, start + phase, x, width, vectors, SIZE, STRIDE)
                rows = rows + (row,)
        for phase in tl.static_range(DEPTH):
            if phase % STRIDE == 0:
                partial = _accumulate_row(partial, rows[phase // STRIDE], taps, SIZE)
            else:
                partial = (tl.zeros((ROWS, COLUMNS), tl.float32),) + partial[:-1]
            norm_gradient = backpropagate_activation(partial[SIZE - 1], values[phase], scale, shift, activation)
            norm_gradient = tl.where(store_masks[phase], norm_gradient, 0.0)
            input_gradient = scale * norm_gradient
            if ACCUMULATE:
                input_gradient += previous[phase]
            tl.store(gradient + offsets[phase], input_gradient, store_masks[phase])
            bias_sum += norm_gradient
            centred_sum += norm_gradient * (values[phase] - mean)
    if has_norm:
        pixels, bias_total, centred_total = images * height * width, tl.sum(bias_sum, 0), tl.sum(centred_sum, 0)
        accumulate_norm_gradients(
            bias_total,
            centred_total,
            in_columns < vectors * 8,
            norms + in_columns,
            source_sums + in_columns,
            norm_sums + in_columns,
            table_pitch,
            pixels,
        )


@jit_kernel
def compute_depthwise_weight_gradient(
    source: tl.tensor,
    norms: tl.tensor,
    final_gradient: tl.tensor,
    weight_gradient: tl.tensor,
    activation: tl.tuple,
    table_pitch: int,
    pitch: int,
    vectors: int,
    images: int,
    height: int,
    width: int,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Add to `weight_gradient`. The grid's second axis partitions the vertical lines."""
    in_columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    columns = in_columns[None, :]
    column_mask = columns < vectors * 8
    scale = load_norm(norms + columns, SCALE, table_pitch, column_mask)
    shift = load_norm(norms + columns, SHIFT, table_pitch, column_mask)
    totals = _repeat_tile(tl.zeros((ROWS, COLUMNS), tl.float32), SIZE * SIZE)
    for step in range(tl.program_id(1), tl.cdiv(images * width, ROWS), tl.num_programs(1)):
        lines = step * ROWS + tl.arange(0, ROWS)
        mask = (lines < images * width)[:, None] & column_mask
        top, out_top, x = _find_top_pixels(lines, height, width, STRIDE, False)
        gradient_tops = final_gradient + out_top * (vectors * 8) + columns
        recent_rows = _repeat_tile(tl.zeros((ROWS, COLUMNS), tl.float32), SIZE)  # of `source`, oldest first
        for start in range(0, height + SIZE // 2, DEPTH):
            values, rows = (), ()
            for phase in tl.static_range(DEPTH):
                pointers = source + (top + (start + phase) * width) * (pitch * 8) + columns
                values = values + (tl.load(pointers, mask & (start + phase < height), 0.0),)
                if (phase + SIZE // 2) % STRIDE == 0:
                    y = start + (phase - SIZE // 2)
                    load_mask = _mask_by_height(y, height, mask, DEPTH)
                    rows = rows + (_load_gradient_row(gradient_tops, load_mask, y, x, width, vectors, SIZE, STRIDE),)
            for phase in tl.static_range(DEPTH):
                activated = apply_norm_activation(values[phase], scale, shift, activation)
                recent_rows = recent_rows[1:] + (tl.where(start + phase < height, activated, 0.0),)
                if (phase + SIZE // 2) % STRIDE == 0:
                    updated = ()
                    for tap in tl.static_range(SIZE * SIZE):
                        product = recent_rows[tap // SIZE] * rows[phase // STRIDE][SIZE - 1 - tap % SIZE]
                        updated = updated + (totals[tap] + product,)
                    totals = updated
    for tap in tl.static_range(SIZE * SIZE):
        target = weight_gradient + tap * vectors * 8 + in_columns
        tl.atomic_add(target, tl.sum(totals[tap], 0), in_columns < vectors * 8, sem="relaxed")
