"""`warping.warp_images` as one pass over a batch on the CPU. All loops over a row but the two lookups vectorise."""

from collections.abc import Sequence
from functools import partial

import numba
import numpy as np
import torch
from torch import Tensor

from pipeline.engines.cpu.launch import jit_cached, sync_thread_count
from pipeline.training.augmentation.warping import LUMA_WEIGHTS

single = np.float32
jit = numba.njit(fastmath=True, error_model="numpy")


@jit
def _locate_sources(
    matrix: np.ndarray, row: float, shape: tuple[int, ...], starts: np.ndarray, fractions: np.ndarray
) -> None:
    """For each output pixel at `row`, write the offset of its top left neighbour, or -1, and its distance from it."""
    height, width, channel_count = shape
    step, one, zero = single(2 / len(starts)), single(1), single(0)
    x_slope, x_start = matrix[0, 0], single(matrix[0, 1] * row + matrix[0, 2])
    y_slope, y_start = matrix[1, 0], single(matrix[1, 1] * row + matrix[1, 2])
    half_width, half_height, half = single(width / 2), single(height / 2), single(0.5)
    for index in range(len(starts)):
        column = (single(np.int32(index)) + half) * step - one
        x, y = x_slope * column + x_start, y_slope * column + y_start
        source_x = min(max((x + one) * half_width - half, zero), single(width - 1))
        source_y = min(max((y + one) * half_height - half, zero), single(height - 1))
        left, top = np.int32(min(source_x, single(width - 2))), np.int32(min(source_y, single(height - 2)))
        starts[index] = (top * width + left) * channel_count if max(abs(x), abs(y)) <= one else -1
        fractions[0, index], fractions[1, index] = source_x - single(left), source_y - single(top)


@jit
def _interpolate_levels(neighbours: np.ndarray, fractions: np.ndarray, shift: int, levels: np.ndarray) -> None:
    """`neighbours` holds each of the four corners' channels in one word. This channel is at bit `shift`."""
    for index in range(len(levels)):
        top_left = single(np.int32(neighbours[0, index] >> shift & 255))
        top_right = single(np.int32(neighbours[1, index] >> shift & 255))
        bottom_left = single(np.int32(neighbours[2, index] >> shift & 255))
        bottom_right = single(np.int32(neighbours[3, index] >> shift & 255))
        top = top_left + fractions[0, index] * (top_right - top_left)
        bottom = bottom_left + fractions[0, index] * (bottom_right - bottom_left)
        levels[index] = top + fractions[1, index] * (bottom - top) + single(0.5)


@jit
def _saturate_levels(levels: np.ndarray, saturation: float) -> None:
    for index in range(levels.shape[1]):
        grey = LUMA_WEIGHTS[0] * levels[0, index] + LUMA_WEIGHTS[1] * levels[1, index]
        grey += LUMA_WEIGHTS[2] * levels[2, index]
        for channel in range(len(LUMA_WEIGHTS)):
            levels[channel, index] = min(max(grey + saturation * (levels[channel, index] - grey), 0), 255)


@jit
def _warp_image(
    image: np.ndarray,
    matrix: np.ndarray,
    saturation: float,
    curves: np.ndarray,
    output: np.ndarray,
    channels: tuple[int, ...],
) -> None:
    """The length of `channels` is a compile-time constant, which unrolls the loops over them."""
    (row_count, column_count, _), channel_count, source = output.shape, len(channels), image.reshape(-1)
    down = channel_count * image.shape[1]
    offsets = 0, channel_count, down, down + channel_count
    starts, neighbours = np.empty(column_count, np.int32), np.empty((len(offsets), column_count), np.uint32)
    fractions, levels = np.empty((2, column_count), np.float32), np.empty((channel_count, column_count), np.float32)
    for row in range(row_count):
        _locate_sources(matrix, (2 * row + 1) / row_count - 1, image.shape, starts, fractions)
        for index in range(column_count):
            start = max(starts[index], 0)
            for corner in range(len(offsets)):
                word = 0
                for channel in range(channel_count):
                    # An unsigned index skips Numba's check for a negative one.
                    word |= source[np.uint64(start + offsets[corner] + channel)] << 8 * channel
                neighbours[corner, index] = word
        for channel in range(channel_count):
            _interpolate_levels(neighbours, fractions, 8 * channel, levels[channel])
        if channel_count == len(LUMA_WEIGHTS) and saturation != 1:
            _saturate_levels(levels, saturation)
        for index in range(column_count):
            for channel in range(channel_count):
                value = curves[channel, np.uint32(levels[channel, index])]
                output[row, index, channel] = value if starts[index] >= 0 else single(0)


@partial(jit_cached, parallel=True, nogil=True)
def _warp_batch(
    images: np.ndarray,
    matrices: np.ndarray,
    saturation: np.ndarray,
    curves: np.ndarray,
    output: np.ndarray,
    channels: tuple[int, ...],
) -> None:
    for index in numba.prange(len(images)):
        _warp_image(images[index], matrices[index], saturation[index], curves[index], output[index], channels)


def supports_images(images: Tensor) -> bool:
    """A pixel must have a right and a lower neighbour, and its channels must fit in one word."""
    return min(images.shape[1:3]) >= 2 and images.shape[3] <= 4


def warp_images(images: Tensor, matrices: Tensor, saturation: Tensor, curves: Tensor, size: Sequence[int]) -> Tensor:
    sync_thread_count()
    output = torch.empty(len(images), *size[:2], images.shape[3])
    arrays = (tensor.contiguous().numpy() for tensor in (images, matrices, saturation, curves, output))
    _warp_batch(*arrays, tuple(range(images.shape[3])))
    return output
