"""One small data set, and functions that write it in the forms that users have."""

import io
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.data import prepare
from pipeline.settings.schema import DataSettings
from pipeline.storage.dataset import SPLITS

CLASSES = ["=1+1", "a'b, <script>", "café"]
IMAGES = np.random.default_rng(0).integers(0, 256, (30, 6, 5, 3), np.uint8)
LABELS = np.arange(30) % 3
NAMES = [CLASSES[label] for label in LABELS]
SPLIT_NAMES = ["train"] * 18 + ["val"] * 6 + ["test"] * 6
SPLIT_SLICES = {"train": slice(18), "val": slice(18, 24), "test": slice(24, 30)}
ROWS = list(zip(range(30), NAMES, SPLIT_NAMES, strict=True))
UNSPLIT = [(index, name, "train") for index, name, _ in ROWS]


@pytest.fixture(autouse=True)
def isolated_directory(tmp_path, monkeypatch):
    """Import this fixture to run each test in an empty directory, with an empty cache."""
    monkeypatch.setenv("EBLOCK_DATA_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def encode_image(pixels, image_format="PNG", **options):
    buffer = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(buffer, image_format, **options)
    return buffer.getvalue()


@cache
def encode_png(index):
    return encode_image(IMAGES[index])


def write_file(path, content=b"unrelated"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def format_row(pattern, index, name, split):
    one_hot = ",".join(str(int(name == other)) for other in CLASSES)
    return pattern.format(index=index, name=name, split=split, Split=split.title(), label=index % 3, one_hot=one_hot)


def write_images(pattern, rows=ROWS):
    for row in rows:
        write_file(format_row(pattern, *row), encode_png(row[0]))


def write_table(path, row_pattern, header="file,label\n", encoding="utf-8", rows=ROWS):
    write_file(path, (header + "".join(format_row(row_pattern, *row) for row in rows)).encode(encoding))


def prepare_path(path, **settings):
    return prepare(str(path), DataSettings(**settings))


def prepare_arrays(settings=None, **arrays):
    np.savez("set.npz", **arrays)
    return prepare_path("set.npz", **settings or {})


def read_rows(path, **settings):
    """Return what the readers find, in the form of ROWS, with each image identified by its pixels."""
    from pipeline.data.pixels import decode_image
    from pipeline.data.readers import read_path

    source = read_path(Path(path).absolute(), DataSettings(**settings))
    index_by_pixels = {pixels.tobytes(): index for index, pixels in enumerate(IMAGES)}
    indices = [index_by_pixels[decode_image(image).tobytes()] for image in source.iterate_images()]
    splits = [list(SPLIT_SLICES)[split] for split in source.splits]
    return sorted(zip(indices, [source.classes[label] for label in source.labels], splits, strict=True))


def list_labelled_images(prepared, *splits):
    pairs = [pair for name in splits or SPLITS for pair in zip(*prepared.split(name), strict=True)]
    return sorted((image.tobytes(), prepared.classes[label]) for image, label in pairs)
