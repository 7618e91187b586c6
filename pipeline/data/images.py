"""Loads image files as `prepare` stores them."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.pixels import UnreadableImageError, preprocess_image
from pipeline.data.source import escape_surrogates, format_truncated_list
from pipeline.errors import InputError
from pipeline.storage.dataset import get_image_shape


def load_images(paths: Sequence[Path], preprocessing: Mapping[str, Any]) -> np.ndarray:
    """Return the image files as uint8 N x H x W x C, exactly as `prepare` would store them."""
    images = np.empty((len(paths), *get_image_shape(preprocessing)), np.uint8)

    def load_image(index: int) -> str | None:
        try:
            images[index] = preprocess_image(paths[index], preprocessing)
        except UnreadableImageError as error:
            return escape_surrogates(f"{paths[index]}: {error}")
        return None

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        errors = [error for error in pool.map(load_image, range(len(paths))) if error]
    if errors:
        raise InputError(f"{format_unreadable_images(errors)}\nRepair them or leave them out.")
    return images


def format_unreadable_images(errors: Sequence[str]) -> str:
    count = f"{len(errors):,} image{'s' * (len(errors) > 1)}"
    return f"{count} cannot be read:\n  " + format_truncated_list(errors, 20, "\n  ")
