"""Chooses the preprocessing for a data set, from statistics that are collected while its images are decoded."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.pixels import DecodedImage, scale_to_uint8
from pipeline.settings.data import DataSettings

MAX_STORED_BYTES = 2 << 30
MIN_REDUCED_SIDE = 64
QUANTILE_COUNT = 129
SATURATED_VALUES = (65535, -32768)
MIN_RANGE_COVERAGE = 0.75
BACKGROUNDS = (255, 0, 128)
"""In order of preference."""
MIN_BACKGROUND_CONTRAST = 48

Preprocessing = dict[str, Any]


class PixelStatistics(NamedTuple):
    """The summary of one image. A field is None if it does not apply."""

    integer_quantiles: np.ndarray | None
    float_quantiles: np.ndarray | None
    hidden_fractions: np.ndarray | None
    """For each of BACKGROUNDS, the fraction of the visible pixels that would not stand out from it."""


def compute_pixel_statistics(
    image: DecodedImage, has_alpha: bool, preprocessing: Preprocessing
) -> PixelStatistics | None:
    """Return None for an opaque 8-bit image, which has no effect on the fitted values."""
    is_deep = isinstance(image, np.ndarray) and image.dtype != np.uint8
    if not is_deep and not has_alpha:
        return None
    values = np.asanyarray(image)
    quantiles = _compute_quantiles(values[..., :-1] if has_alpha else values) if is_deep else None
    hidden = _compute_hidden_fractions(scale_to_uint8(values, preprocessing)) if has_alpha else None
    is_float = values.dtype.kind == "f"
    return PixelStatistics(None if is_float else quantiles, quantiles if is_float else None, hidden)


def fit_preprocessing(
    shapes: np.ndarray, image_count: int, training_statistics: list[PixelStatistics], settings: DataSettings
) -> Preprocessing:
    """`shapes` holds the height, width and channel count of the readable images, or of a sample of them, N x 3."""
    height, width = _choose_size(shapes, image_count, settings, MAX_STORED_BYTES)
    integers, floats, hidden = (
        np.array([image[field] for image in training_statistics if image[field] is not None], float)
        for field in range(len(PixelStatistics._fields))
    )
    is_fitted = settings.value_range == "fitted"
    return {
        "height": height,
        "width": width,
        "channels": int(shapes[:, 2].max()),
        "resample": "bicubic",
        "resize": settings.resize,
        "background": _choose_background(hidden) if settings.background is None else settings.background,
        "integer_range": _fit_value_range(integers, int) if is_fitted and len(integers) else None,
        "float_range": _fit_value_range(floats, float) if is_fitted and len(floats) else None,
    }


def _choose_size(shapes: np.ndarray, image_count: int, settings: DataSettings, max_bytes: int) -> tuple[int, int]:
    if settings.image_size:
        return settings.image_size, settings.image_size
    sizes = shapes[:, :2]
    max_area = max(MIN_REDUCED_SIDE**2, max_bytes // (image_count * int(shapes[:, 2].max())))
    height, width = sizes[0].tolist()
    if (sizes == sizes[0]).all() and max(height, width) <= settings.max_image_size and height * width <= max_area:
        return height, width
    side = min(settings.max_image_size, math.isqrt(max_area), int(np.median(sizes.min(axis=1))))
    return side, side


def describe_reduced_size(shapes: np.ndarray, image_count: int, settings: DataSettings) -> list[str]:
    size = _choose_size(shapes, image_count, settings, MAX_STORED_BYTES)
    if size == _choose_size(shapes, image_count, settings, max_bytes=sys.maxsize):
        return []
    return [
        f"The images were reduced to {size[0]}x{size[1]} to limit their disk space. data.image_size overrides this."
    ]


def describe_fitted_values(preprocessing: Mapping[str, Any], settings: DataSettings) -> list[str]:
    notes = [
        f"{kind.capitalize()} pixel values from {limits[0]:g} to {limits[1]:g} were scaled to 0 to 255."
        for kind in ("integer", "float")
        if (limits := preprocessing[f"{kind}_range"])
    ]
    if settings.background is None and preprocessing["background"] != BACKGROUNDS[0]:
        notes.append(f"Transparent pixels were given the grey level {preprocessing['background']}, for contrast.")
    return notes


def _compute_quantiles(values: np.ndarray) -> np.ndarray | None:
    """Return evenly spaced order statistics, from the minimum to the maximum, without the saturated values."""
    ordered = np.sort(np.ma.compressed(values))
    is_valid = ~np.isin(ordered, SATURATED_VALUES)
    ordered = ordered[is_valid] if is_valid.any() else ordered
    if not len(ordered):
        return None
    return ordered[np.linspace(0, len(ordered) - 1, QUANTILE_COUNT).astype(int)].astype(np.float32)


def _fit_value_range(quantiles: np.ndarray, number_type: type) -> list[float]:
    """Return the range of `quantiles` without outliers, widened to a whole bit depth if it nearly spans one."""
    lower, upper = np.quantile(quantiles, (0.02, 0.98))
    spread = upper - lower
    # A narrow bulk is a background, and the few values far from it are the signal, not hot pixels.
    if spread >= 256:
        quantiles = quantiles[(quantiles >= lower - 2 * spread) & (quantiles <= upper + 2 * spread)]
    low, high = quantiles.min(), quantiles.max()
    nominal_high = 1 if number_type is float and high <= 1 else 2 ** max(8, int(high).bit_length()) - 1
    if low >= 0 and (high - low >= MIN_RANGE_COVERAGE * nominal_high or high == low):
        low, high = 0, nominal_high
    return [number_type(low), number_type(high if high > low else low + 1)]


def _compute_hidden_fractions(pixels: np.ndarray) -> np.ndarray | None:
    """`pixels` is uint8 H x W x C, with alpha last. Return None if it is all opaque or all transparent."""
    step = 1 + max(pixels.shape[:2]) // 512
    colours, alpha = pixels[::step, ::step, :-1].astype(np.int16), pixels[::step, ::step, -1]
    if alpha.min() == 255 or not alpha.any():
        return None
    masks = (np.abs(colours - level).max(axis=2) < MIN_BACKGROUND_CONTRAST for level in BACKGROUNDS)
    return np.array([alpha[mask].sum() / alpha.sum() for mask in masks])


def _choose_background(hidden_fractions: np.ndarray) -> int:
    """Squaring makes one image that vanishes cost more than many that lose a few pixels."""
    costs = np.square(hidden_fractions).reshape(-1, len(BACKGROUNDS)).sum(0)
    return BACKGROUNDS[np.argmin(costs.round())]
