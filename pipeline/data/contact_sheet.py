"""Draws a captioned strip of training images for each class."""

import math
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from pipeline.data.duplicates import ImageReader

TILE, GAP, CAPTION_HEIGHT, MAX_CLASSES = 64, 4, 20, 100


def draw_contact_sheet(path: Path, classes: list[str], labels: np.ndarray, read_images: ImageReader) -> None:
    """`read_images` takes indices into `labels`. Of 2 or 4 channels, the last is not shown."""
    shown = classes[:MAX_CLASSES]
    column_count = min(4, math.ceil(len(shown) / 8))
    tile_count = max(4, 12 // column_count)
    width, height = tile_count * (TILE + GAP) + 3 * GAP, CAPTION_HEIGHT + TILE + 2 * GAP
    size = column_count * width + 2 * GAP, math.ceil(len(shown) / column_count) * height + 2 * GAP
    sheet = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(sheet), _load_font()
    for label, name in enumerate(shown):
        left, top = label % column_count * width + 3 * GAP, label // column_count * height + GAP
        members = np.flatnonzero(labels == label)
        caption = " ".join(name.split())
        caption = caption if len(caption) <= 6 * tile_count else caption[: 6 * tile_count - 1] + "…"
        draw.text((left, top + 2), f"{caption} ({len(members):,})", "black", font)
        for index, pixels in enumerate(read_images(members[:tile_count])):
            image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
            resample = Image.Resampling.NEAREST if max(image.size) <= TILE else Image.Resampling.BICUBIC
            tile = ImageOps.contain(image, (TILE, TILE), resample)
            sheet.paste(tile, (left + index * (TILE + GAP), top + CAPTION_HEIGHT))
    sheet.save(path, compress_level=1)


def _load_font() -> ImageFont.FreeTypeFont:
    """Matplotlib's font covers accents, Greek and Cyrillic. It is found by path because the import is slow."""
    path = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(path), 13)
