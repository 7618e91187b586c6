"""The tile sizes and launch grid of each kernel. Each distinct tiling is compiled separately, so there are few."""

from typing import Any, NamedTuple

from triton import cdiv, next_power_of_2

from pipeline.engines.cuda import batch_norm, convolution, depthwise, elementwise, pooling

LARGE_PIXEL_COUNT = 2**15  # of a batch
LARGE_IMAGE_PIXEL_COUNT = 256
MIN_PIXELS_PER_PROGRAM = 128  # in the reduction of a weight gradient


class DeviceProperties(NamedTuple):
    multiprocessors: int
    has_large_shared_memory: bool  # as much as an H100


class ProblemSize(NamedTuple):
    """A unit's sizes for one batch."""

    pixels: int
    columns: int
    out_pixels: int
    out_columns: int
    taps: int
    images: int
    width: int
    out_width: int
    needs_input_gradient: bool
    is_mobile: bool
    properties: DeviceProperties


class Tile(NamedTuple):
    """The largest tile that a kernel uses. Narrower units get narrower tiles."""

    rows: int
    columns: int
    depth: int = 0
    warps: int = 4
    stages: int = 1
    programs: int = 0  # per multiprocessor, for kernels that split a reduction between programs
    fused: bool = False  # whether the weight gradient kernel also computes the input gradient


class Tiling(NamedTuple):
    key: str  # in TILES
    grid: tuple[int, ...]
    options: dict[str, int]


# Chosen by benchmarks/tiles.py on an H100.
TILES = {
    "compute_conv_output 1x1 small": Tile(64, 128, 64, 4, 3),
    "compute_conv_output 1x1 large": Tile(128, 128, 64, 4, 1),
    "compute_conv_output window small": Tile(64, 128, 64, 4, 3),
    "compute_conv_output window large": Tile(128, 128, 64, 4, 1),
    "compute_conv_input_gradient 1x1": Tile(32, 64, 64, 2, 1),
    "compute_conv_input_gradient window": Tile(32, 64, 64, 2, 1),
    "compute_conv_weight_gradient 1x1 64": Tile(64, 128, 64, 4, 3, 2, True),
    "compute_conv_weight_gradient 1x1 128": Tile(64, 256, 32, 4, 3, 2, True),
    "compute_conv_weight_gradient 1x1 256": Tile(64, 256, 64, 8, 3, 1, True),
    "compute_conv_weight_gradient window 64": Tile(64, 128, 64, 4, 3, 3),
    "compute_conv_weight_gradient window 128": Tile(64, 256, 32, 4, 3, 2, True),
    "compute_conv_weight_gradient window 256": Tile(64, 256, 64, 8, 3, 1, True),
    "compute_depthwise_output": Tile(8, 16, 1),
    "compute_depthwise_input_gradient": Tile(4, 16, 1, 1, 1),
    "compute_depthwise_weight_gradient": Tile(4, 16, 1, 1, 1, 24),
    "finalize_gradient": Tile(128, 32),
    "compute_pool_output": Tile(4, 64, 0, 1, 1),
    "compute_pool_input_gradient": Tile(128, 32),
    "compute_norm_coefficients": Tile(1, 32, 0, 1, 1),
}
# For networks of the mobile form. `benchmarks/tiles.py --space mobile` times the alternatives.
TILES |= {
    "extract_patches mobile": Tile(64, 32),
    "compute_conv_output mobile 1x1 small": Tile(64, 64, 64, 4, 3),
    "compute_conv_output mobile 1x1 large": Tile(128, 64, 64, 4, 1),
    "compute_conv_output mobile window small": Tile(64, 64, 64, 4, 3),
    "compute_conv_output mobile window large": Tile(128, 128, 64, 4, 1),
    "compute_conv_input_gradient mobile 1x1": Tile(64, 64, 64, 4, 3),
    "compute_conv_input_gradient mobile window": Tile(32, 64, 64, 2, 1),
    "compute_conv_weight_gradient mobile 1x1 small": Tile(64, 128, 64, 4, 3, 2),
    "compute_conv_weight_gradient mobile 1x1 64": Tile(64, 128, 64, 4, 3, 2, True),
    "compute_conv_weight_gradient mobile 1x1 128": Tile(64, 256, 32, 4, 3, 2, True),
    "compute_conv_weight_gradient mobile 1x1 256": Tile(64, 256, 64, 8, 3, 1, True),
    "compute_conv_weight_gradient mobile window": Tile(64, 128, 64, 4, 3, 3),
    "compute_depthwise_output mobile": Tile(16, 16, 4),
    "compute_depthwise_input_gradient mobile": Tile(16, 16, 4),
    "compute_depthwise_weight_gradient mobile": Tile(4, 16, 4, 1, 1, 16),
    "finalize_gradient mobile": Tile(128, 32),
    "compute_add_output mobile": Tile(64, 32),
    "compute_add_input_gradients mobile": Tile(64, 32),
    "compute_pool_input_gradient mobile": Tile(64, 32),
    "compute_global_pool_output mobile small": Tile(32, 64),
    "compute_global_pool_output mobile large": Tile(512, 16, 0, 8),
    "compute_multiply_output mobile small": Tile(32, 64),
    "compute_multiply_output mobile large": Tile(512, 16, 0, 8),
    "compute_multiply_input_gradients mobile small": Tile(32, 64),
    "compute_multiply_input_gradients mobile large": Tile(256, 16, 0, 8),
    "compute_norm_coefficients mobile": Tile(1, 32, 0, 1, 1),
}
PER_IMAGE_KERNELS = {
    pooling.compute_global_pool_output,
    elementwise.compute_multiply_output,
    elementwise.compute_multiply_input_gradients,
}


def _clamp_power_of_two(size: int, minimum: int, maximum: int) -> int:
    return min(maximum, max(minimum, next_power_of_2(size)))


def _choose_depth(columns: int, minimum: int, maximum: int) -> int:
    """Return the columns per iteration of a matrix multiplication, given an overhead of 16 columns per iteration."""
    best = min((64, 32, 16), key=lambda depth: cdiv(columns, depth) * (depth + 16))
    return _clamp_power_of_two(best, minimum, maximum)


def _get_tile_key(kernel: Any, problem: ProblemSize) -> str:
    name = f"{kernel.__name__} mobile" if problem.is_mobile else kernel.__name__
    prefix = f"{name} {'window' if problem.taps > 1 else '1x1'}"
    if kernel is convolution.compute_conv_output:
        return f"{prefix} {'large' if problem.out_pixels >= LARGE_PIXEL_COUNT else 'small'}"
    if kernel is convolution.compute_conv_weight_gradient:
        if problem.is_mobile and problem.taps > 1:
            return prefix
        if problem.is_mobile and problem.pixels < LARGE_PIXEL_COUNT:  # latency-bound, so kept off the main stream
            return f"{prefix} small"
        return f"{prefix} {_clamp_power_of_two(problem.taps * problem.out_columns, 64, 256)}"
    if kernel in PER_IMAGE_KERNELS:
        return f"{name} {'large' if problem.pixels > LARGE_IMAGE_PIXEL_COUNT * problem.images else 'small'}"
    return prefix if kernel is convolution.compute_conv_input_gradient else name


def choose_tiling(kernel: Any, problem: ProblemSize) -> Tiling:
    tile = TILES[key := _get_tile_key(kernel, problem)]
    if not problem.properties.has_large_shared_memory:
        tile = tile._replace(columns=min(tile.columns, 128))  # fits the 99 KiB of the smallest GPUs with bf16
    tile_rows, tile_columns, max_splits = tile.rows, tile.columns, 1
    options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
    min_size = 32 if problem.is_mobile else 16  # its widths vary more, so this bounds the number of variants
    match kernel:
        case convolution.compute_conv_output:
            rows = problem.out_pixels
            columns = problem.out_columns
            tile_columns = _clamp_power_of_two(problem.out_columns, min_size, tile_columns)
            options["DEPTH"] = _choose_depth(problem.columns, min_size, tile.depth)
        case convolution.compute_conv_input_gradient:
            rows = problem.pixels
            columns = problem.columns
            tile_columns = _clamp_power_of_two(problem.columns, 32, tile_columns)
            options["DEPTH"] = _choose_depth(problem.out_columns, min_size, tile.depth)
        case convolution.compute_conv_weight_gradient:
            rows = problem.columns
            columns = problem.taps * problem.out_columns
            max_splits = problem.pixels // MIN_PIXELS_PER_PROGRAM
            tile_rows = _clamp_power_of_two(rows, 64, tile_rows)
            tile_columns = _clamp_power_of_two(columns, 64, tile_columns)
            fused = tile.fused and problem.needs_input_gradient and columns <= tile_columns
            options |= {"FUSED": fused, "DEPTH": tile.depth, "STAGES": tile.stages}
        case depthwise.compute_depthwise_output:
            rows, columns, options["DEPTH"] = problem.images * problem.out_width, problem.columns, tile.depth
        case depthwise.compute_depthwise_input_gradient:
            rows, columns, options["DEPTH"] = problem.images * problem.width, problem.columns, tile.depth
        case depthwise.compute_depthwise_weight_gradient:
            rows, columns, options["DEPTH"] = 1, problem.columns, tile.depth
            max_splits = cdiv(problem.images * problem.width, tile_rows)
        case convolution.extract_patches:
            rows, columns = problem.out_pixels, problem.out_columns
        case _ if kernel in PER_IMAGE_KERNELS:
            rows, columns = problem.images * tile_rows, problem.columns
        case batch_norm.finalize_gradient:
            rows = problem.out_pixels
            columns = problem.out_columns
            tile_columns = _clamp_power_of_two(problem.out_columns, 16, tile_columns)
            tile_rows = tile.rows * tile.columns // tile_columns
        case pooling.compute_pool_output | elementwise.compute_add_output:
            rows, columns = problem.out_pixels, problem.columns
        case pooling.compute_pool_input_gradient | elementwise.compute_add_input_gradients:
            rows, columns = problem.pixels, problem.columns
        case batch_norm.compute_norm_coefficients:
            return Tiling(key, (cdiv(problem.columns, tile_columns),), options | {"COLUMNS": tile_columns})
        case _:
            raise ValueError(f"The kernel {kernel.__name__} has no tiling rule.")
    tile_count = cdiv(rows, tile_rows) * cdiv(columns, tile_columns)
    splits = max(1, min(max_splits, tile.programs * problem.properties.multiprocessors // tile_count))
    return Tiling(key, (tile_count, splits), options | {"ROWS": tile_rows, "COLUMNS": tile_columns})
