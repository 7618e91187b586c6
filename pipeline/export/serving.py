"""Validation and decoding of a deployed model's input.

This file is copied into every logged model, so it imports only NumPy, Pillow and, by relative path, `data.pixels`.
"""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.pixels import preprocess_image


def convert_pixels(values: np.ndarray) -> np.ndarray:
    """Return `values` as uint8. Raise ValueError unless they are unambiguously integers from 0 to 255."""
    expected = "pixels must be integers from 0 to 255"
    if values.dtype.kind not in "iuf":
        raise ValueError(f"{expected}, but the dtype is {values.dtype}")
    if values.dtype == np.uint8 or not values.size:
        return values.astype(np.uint8, copy=False)
    minimum, maximum = values.min(), values.max()
    if not 0 <= minimum <= maximum <= 255:
        raise ValueError(f"{expected}, but the values range from {minimum:g} to {maximum:g}")
    if values.dtype.kind == "f" and 0 < maximum <= 1:
        raise ValueError(f"{expected}, but the values are floats from 0 to 1; multiply them by 255 and round")
    pixels = values.astype(np.uint8)
    if len(fractional := values[pixels != values]):
        raise ValueError(f"{expected}, but {fractional[0]} is not an integer")
    return pixels


def _decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise ValueError("a string must be an image file in base64, not a path or a URL") from None


def _convert_image(image: Any, preprocessing: Mapping[str, Any]) -> np.ndarray:
    if isinstance(image, str):
        image = _decode_base64(image)
    if isinstance(image, bytes | bytearray):
        return preprocess_image(bytes(image), preprocessing)
    if isinstance(image, Path | Image.Image):
        return preprocess_image(image, preprocessing)
    # Arrays are not resized: a channels-first array, or the rows of an unbatched image, would pass as other images.
    values, shape = np.asarray(image), tuple(preprocessing[key] for key in ("height", "width", "channels"))
    if values.shape != shape:
        raise ValueError(f"its shape is {values.shape}, but the input must be a batch of H x W x C = {shape} arrays")
    return convert_pixels(values)


def convert_batch(batch: Any, preprocessing: Mapping[str, Any]) -> np.ndarray:
    """Return uint8 N x H x W x C for a batch of pixel arrays, encoded files or PIL images, or raise ValueError."""
    if not (isinstance(batch, list | tuple) or (isinstance(batch, np.ndarray) and batch.ndim)) or not len(batch):
        raise ValueError("The input must be a non-empty list or array with one element for each image.")
    if isinstance(batch, np.ndarray) and batch.dtype.kind == "S":
        batch = batch.copy().view(f"V{batch.itemsize}").tolist()  # indexing dtype S strips a file's trailing zero bytes
    images = []
    for index, image in enumerate(batch):
        try:
            images.append(_convert_image(image, preprocessing))
        except ValueError as error:
            raise ValueError(f"Image {index} is invalid: {error}.") from None
    return np.stack(images)
