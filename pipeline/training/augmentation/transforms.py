"""Sampling of each image's random transform."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.settings import Recipe

MAX_ASPECT_RATIO = 4 / 3
# TrivialAugment's wide operations (Müller and Hutter, 2021), without sharpness
OPERATIONS = (
    *("identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate"),
    *("brightness", "saturation", "contrast", "posterize", "solarize", "autocontrast", "equalize"),
)
MAX_DEGREES = 135
MAX_TRANSLATION_PIXELS = 32  # and at most half of the side
MAX_DROPPED_BITS = 6


class Transforms(NamedTuple):
    """Each field has a row for each image. Coordinates are (x, y), from -1 to 1 between the image's edges."""

    matrices: Tensor  # N x 2 x 3, from output to source coordinates
    cutout_centres: Tensor  # N x 2
    saturation: Tensor
    brightness: Tensor
    contrast: Tensor
    level_step: Tensor  # posterization rounds down to its multiples
    inversion_threshold: Tensor
    autocontrast: Tensor  # 0 or 1
    equalize: Tensor  # 0 or 1

    def select_rows(self, rows: slice) -> "Transforms":
        return Transforms._make(field[rows] for field in self)


def _sample_crops(count: int, sides: np.ndarray, recipe: Recipe, random: np.random.Generator) -> np.ndarray:
    """Return N x 3 x 3 matrices of random resized crops, shifted by whole pixels."""
    areas, ratios = random.uniform(recipe.crop, 1, (count, 1)), MAX_ASPECT_RATIO ** random.uniform(-1, 1, (count, 1))
    scales = np.sqrt(areas * ratios ** [1, -1]).clip(max=1) if recipe.crop < 1 else np.ones((count, 2))
    max_shifts = np.rint(recipe.shift * sides).astype(int)
    shifts = 2 / sides * random.integers(-max_shifts, max_shifts + 1, (count, 2))
    matrices = np.tile(np.eye(3), (count, 1, 1))
    matrices[:, [0, 1], [0, 1]] = scales
    matrices[:, :2, 2] = (1 - scales) * random.uniform(-1, 1, (count, 2)) + shifts
    return matrices


def _make_distortions(strengths: dict[str, np.ndarray], sides: np.ndarray) -> np.ndarray:
    """Return the N x 3 x 3 matrices of the geometric operations."""
    angles = math.radians(MAX_DEGREES) * strengths["rotate"]
    matrices, aspect_ratio = np.tile(np.eye(3), (len(angles), 1, 1)), sides[0] / sides[1]
    matrices[:, 0, 0] = matrices[:, 1, 1] = np.cos(angles)
    matrices[:, 0, 1] = (strengths["shear_x"] - np.sin(angles)) / aspect_ratio
    matrices[:, 1, 0] = (strengths["shear_y"] + np.sin(angles)) * aspect_ratio
    translations = np.stack([strengths["translate_x"], strengths["translate_y"]], 1)
    matrices[:, :2, 2] = translations * np.minimum(2 * MAX_TRANSLATION_PIXELS / sides, 1)
    return matrices


def sample_transforms(
    mirrored: np.ndarray,
    size: tuple[int, int],
    recipe: Recipe,
    distort: bool,
    random: np.random.Generator,
    device: torch.device,
) -> Transforms:
    """Sample a transform for each flag of `mirrored`, for images of the height and width in `size`."""
    count, sides = len(mirrored), np.array(size[::-1])
    crops, cutout_centres = _sample_crops(count, sides, recipe, random), random.uniform(-1, 1, (count, 2))
    operations, signed = random.integers(len(OPERATIONS), size=count) * distort, random.uniform(-1, 1, count)
    strengths = {name: signed * (operations == index) for index, name in enumerate(OPERATIONS)}
    matrices = _make_distortions(strengths, sides) @ crops
    matrices[mirrored, 0] *= -1
    fields = (
        matrices[:, :2],
        cutout_centres,
        *(1 + strengths[name] for name in ("saturation", "brightness", "contrast")),
        2 ** np.rint(MAX_DROPPED_BITS * abs(strengths["posterize"])),
        256 * (1 - abs(strengths["solarize"])),
        *(strengths[name] != 0 for name in ("autocontrast", "equalize")),
    )
    return Transforms._make(torch.tensor(field, dtype=torch.float32, device=device) for field in fields)
