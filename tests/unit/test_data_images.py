"""Decoding and pixel preprocessing."""

import ast
import io
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.data import fitting, list_images, load_images, prepare
from pipeline.data import pixels as pixels_module
from pipeline.data.fast_decode import decode_simple_file
from pipeline.data.pixels import UnreadableImageError, preprocess_image
from pipeline.errors import InputError
from pipeline.settings.schema import DataSettings
from pipeline.storage.dataset import SPLITS
from tests.data_files import (
    encode_image,
    isolated_directory,  # noqa: F401
    prepare_arrays,
    prepare_path,
    write_file,
)

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 3), np.uint8)
GREY = PIXELS[..., :1]


def read_image(source, height=6, width=4, **changes):
    return preprocess_image(source, {"height": height, "width": width, "channels": 3, "resample": "bicubic"} | changes)


def prepare_files(contents, suffix="png", **settings):
    """Return the data of two alternating classes, and its images in the order of `contents`."""
    for index, content in enumerate(contents):
        write_file(f"set/{index % 2}/{index}.{suffix}", content)
    prepared = prepare_path("set", **settings)
    names = [name for split in SPLITS for name in prepared.get_file_names(split)]
    stored = np.concatenate([prepared.split(split).images for split in SPLITS])
    assert np.array_equal(stored, load_images([Path("set", name) for name in names], prepared.preprocessing))
    return prepared, stored[np.argsort([int(Path(name).stem) for name in names])]


def write_random_images(root, shapes):
    random = np.random.default_rng(1)
    for index, shape in enumerate(shapes):
        path = root / "set" / f"class{2 * index // len(shapes)}" / f"{index:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, shape, np.uint8)).save(path)
    return root / "set"


def encode_raw_png(width, height, depth, rows, colour_type=0, **chunks):
    """Return a PNG in a form that Pillow does not write."""
    header = struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    bodies = [kind.encode() + content for kind, content in parts.items()]
    framed = (struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def create_palette_image():
    image = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(6, 4))
    image.putpalette(PIXELS.tobytes())
    return image


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREY[..., 0]), GREY),
        ("bits.png", Image.fromarray(GREY[..., 0] > 127), (GREY > 127) * 255),
        ("deep.png", Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), GREY),
        ("deep.tif", Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), GREY),
        ("float.tif", Image.fromarray(GREY[..., 0].astype(np.float32) / 255), GREY),
        ("palette.gif", create_palette_image(), PIXELS),
        ("cmyk.tif", Image.frombytes("CMYK", (4, 6), np.dstack([255 - PIXELS, 0 * GREY]).tobytes()), PIXELS),
        ("alpha.png", Image.fromarray(np.dstack([PIXELS, GREY])), 255 - (255 - PIXELS) * (GREY / 255)),
    ],
)
def test_every_mode_gives_its_displayed_colours(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    assert np.abs(read_image(tmp_path / name) - np.asarray(expected, float)).max() <= 0.51


@pytest.mark.parametrize(
    ("depth", "row", "transparent"), [(4, b"\x07", 7), (8, b"\0\x07", 7), (16, b"\0\0\x07\x01", 0x701)]
)
def test_a_transparent_grey_level_becomes_white(tmp_path, depth, row, transparent):
    (tmp_path / "a.png").write_bytes(encode_raw_png(2, 1, depth, b"\0" + row, tRNS=struct.pack(">H", transparent)))
    assert read_image(tmp_path / "a.png", 1, 2)[0, :, 0].tolist() == [0, 255]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    upright = PIXELS.repeat(8, axis=0).repeat(8, axis=1)
    transposed = upright.swapaxes(0, 1) if orientation > 4 else upright
    stored = [transposed, transposed[:, ::-1], transposed[::-1, ::-1], transposed[::-1]][
        [0, 1, 2, 3, 0, 3, 2, 1][orientation - 1]
    ]
    exif = Image.Exif()
    exif[0x112] = orientation
    options = {"quality": 100, "subsampling": 0} if suffix == "jpg" else {}
    Image.fromarray(stored).save(tmp_path / f"a.{suffix}", exif=exif, **options)
    assert np.abs(read_image(tmp_path / f"a.{suffix}", 48, 32).astype(int) - upright).max() <= 3


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    "options",
    [
        {"format": "PNG"},
        {"format": "PNG", "dpi": (72, 72)},
        {"format": "JPEG"},
        {"format": "JPEG", "progressive": True},
    ],
)
def test_the_fast_decoder_agrees_with_pillow_also_on_corrupt_files(mode, options):
    random, buffer = np.random.default_rng(0), io.BytesIO()
    Image.fromarray(random.integers(0, 256, (19, 27, 3), np.uint8)).convert(mode).save(buffer, **options)
    content = buffer.getvalue()
    assert decode_simple_file(content) is not None
    assert not any(decode_simple_file(content[:length]) for length in range(0, len(content) - 30, 7))
    for offset in range(len(content) + 1):
        data = content[:offset] + bytes(byte ^ 4 for byte in content[offset : offset + 1]) + content[offset + 1 :]
        if decoded := decode_simple_file(data):
            with Image.open(io.BytesIO(data)) as image:
                assert np.array_equal(decoded, image)


def test_cropping_keeps_the_centre(tmp_path):
    wide = np.zeros((40, 120, 3), np.uint8)
    wide[:, 30:90] = 200
    Image.fromarray(wide).save(tmp_path / "wide.png")
    assert (read_image(tmp_path / "wide.png", 10, 10, resize="crop") == 200).all()


@pytest.mark.parametrize(
    ("shapes", "image_size", "expected"),
    [
        ([(20, 192)] * 12, None, (20, 192, 1)),
        ([(20, 193)] * 12, None, (20, 20, 1)),
        ([(200, 210), (220, 196)] * 6, None, (192, 192, 1)),
        ([(9, 9)] * 5 + [(30, 40)] * 7, None, (30, 30, 1)),
        ([(8, 8)] * 11 + [(8, 8, 3)], None, (8, 8, 3)),
        ([(8, 8, 4), (20, 30)] * 6, 12, (12, 12, 3)),
    ],
)
def test_the_shape_follows_all_images_and_prediction_gives_the_same_pixels(tmp_path, shapes, image_size, expected):
    root = write_random_images(tmp_path, shapes)
    prepared = prepare(str(root), DataSettings(image_size=image_size))
    assert prepared.shape == expected
    stored = np.concatenate([prepared.split(name).images for name in SPLITS])
    assert sorted(map(bytes, load_images(list_images([root]), prepared.preprocessing))) == sorted(map(bytes, stored))


def test_unreadable_images_are_refused_or_listed(tmp_path):
    root = write_random_images(tmp_path, [(16, 16, 3)] * 12)
    clean = prepare(str(root), DataSettings())
    corrupt = {
        "class0/cut.png": (root / "class0/000.png").read_bytes()[:300],
        "class0/empty.jpg": b"",
        "class1/huge.png": encode_raw_png(9000, 9000, 8, b"\0"),
        "class2/phone.HEIC": b"\0\0\0\x18ftypheic",
    }
    (root / "class2").mkdir()
    for name, content in corrupt.items():
        (root / name).write_bytes(content)
    with pytest.raises(InputError, match=r"data\.skip_unreadable=true") as refusal:
        prepare(str(root), DataSettings())
    assert "huge.png: larger than the limit of 80,000,000 pixels" in str(refusal.value)

    skipping = prepare(str(root), DataSettings(skip_unreadable=True))
    assert skipping.digest == clean.digest and "left out: class2" in skipping.notes[1]
    for text in (str(refusal.value), skipping.notes[0], (skipping.directory / "manifest.json").read_text()):
        assert all(name in text for name in corrupt)
    with pytest.raises(InputError, match=r"cut\.png"):
        load_images(list_images([root]), clean.preprocessing)


def test_listing_expands_directories_and_ignores_other_files(tmp_path):
    for name in ("b/2.JPG", "b/deep/1.png", "b/.DS_Store", "b/notes.txt", "b/__MACOSX/3.png", "photo", "c/a.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    expected = [tmp_path / name for name in ("photo", "b/2.JPG", "b/deep/1.png")]
    assert list_images([tmp_path / "photo", tmp_path / "b"]) == expected
    for name, message in (("c", "has no images"), ("d", "There is no image or directory")):
        with pytest.raises(InputError, match=message):
            list_images([tmp_path / name])


def test_the_default_keeps_the_whole_image():
    images = np.random.default_rng(0).integers(0, 50, (12, 200, 16), np.uint8)
    images[:, :25] = images[:, -25:] = 255
    _, stored = prepare_files(map(encode_image, images))
    assert stored.shape[1:] == (16, 16, 1) and (stored[:, [0, -1]] > 240).all()


@pytest.mark.parametrize("bit_count", [10, 12, 14, 16])
@pytest.mark.parametrize("hot_value", [65535, 60000])
def test_high_bit_depths_use_the_full_range_despite_hot_pixels(bit_count, hot_value):
    images = np.random.default_rng(0).integers(0, 2**bit_count, (12, 12, 12), np.uint16)
    images[:, 0, 0] = hot_value
    prepared, stored = prepare_files(map(encode_image, images))
    assert prepared.preprocessing["integer_range"] == [0, 2**bit_count - 1]
    assert np.array_equal(stored[..., 0], np.minimum(images >> (bit_count - 8), 255))


def test_twelve_bit_colour_uses_the_full_range():
    images = np.random.default_rng(0).integers(0, 4096, (12, 6, 4, 3)).astype(">u2")
    files = [encode_raw_png(4, 6, 16, b"".join(b"\0" + row.tobytes() for row in image), 2) for image in images]
    assert np.array_equal(prepare_files(files)[1], images >> 4)


@pytest.mark.parametrize(("dtype", "low", "high"), [("u2", 30000, 31000), ("i4", -1024, 3071), ("f4", -20, 45.5)])
def test_an_offset_range_is_stretched(dtype, low, high):
    images = np.random.default_rng(0).uniform(low, high, (12, 12, 12)).astype(dtype)
    _, stored = prepare_files([encode_image(image, "TIFF") for image in images], "tif")
    assert np.abs(stored[..., 0] - (images - low) / (high - low) * 255).max() < 3


def test_sparse_bright_pixels_on_a_dark_background_keep_their_levels():
    images = np.random.default_rng(0).integers(90, 110, (12, 32, 32), np.uint16)
    images[:, 5, 5] = [2000, 4000] * 6
    assert prepare_files(map(encode_image, images))[1][:2, 5, 5, 0].tolist() == [125, 250]


def test_the_range_is_fitted_without_the_generated_test_split():
    images = np.random.default_rng(0).integers(1000, 2000, (12, 8, 8), np.uint16)
    images[:, 0, 0] = 2000 + np.arange(12)
    maxima = set()
    for seed in range(6):
        prepared = prepare_arrays({"split_seed": seed, "test_share": 0.5}, x=images, y=[0, 1] * 6)
        training = [int(name[2:-1]) for name in prepared.get_file_names("train")]
        assert prepared.preprocessing["integer_range"] == [images[training].min(), images[training].max()]
        maxima.add(max(training))
    assert len(maxima) > 1


@pytest.mark.parametrize(("levels", "background"), [([0], 255), ([128], 255), ([255], 0), ([0, 255], 128)])
def test_strokes_on_transparency_stay_visible(levels, background):
    alpha = (np.random.default_rng(0).random((12, 8, 8)) < 0.2) * np.uint8(255)
    colours = np.broadcast_to(np.resize(np.uint8(levels), 12)[:, None, None], alpha.shape)
    _, stored = prepare_files(map(encode_image, np.stack([colours, alpha], axis=3)))
    assert np.array_equal(stored[..., 0], np.where(alpha, colours, background))


@pytest.mark.filterwarnings("ignore:.*EXIF", "ignore:Truncated")
@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0not TIFF", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01", b"Exif\0\0II*\0"])
def test_corrupt_exif_is_ignored(image_format, exif):
    expected = read_image(encode_image(PIXELS, image_format))
    assert np.array_equal(read_image(encode_image(PIXELS, image_format, exif=exif)), expected)


def test_heic_is_read():
    pillow_heif = pytest.importorskip("pillow_heif")
    pixels, buffer = GREY.repeat(8, axis=0).repeat(8, axis=1).repeat(3, axis=2), io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(buffer, quality=-1)
    assert np.abs(read_image(buffer.getvalue(), 48, 32).astype(int) - pixels).max() <= 3


def test_heic_without_the_extra_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImageError, match="pillow-heif"):
        read_image(b"\0\0\0\x18ftypheic")


@pytest.mark.parametrize("source", [encode_image(PIXELS), Image.fromarray(PIXELS), PIXELS, PIXELS / 255], ids=type)
def test_every_source_type_gives_the_same_pixels(source):
    assert np.array_equal(read_image(source), PIXELS)


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        (PIXELS * 1.0, {}, "outside 0 to 1"),
        (PIXELS * np.nan, {}, "NaN"),
        (PIXELS[None], {}, "not H x W x C"),
        (PIXELS, {"channels": 4}, "3 channels, and 4 are expected"),
    ],
)
def test_an_invalid_array_is_refused(source, changes, message):
    with pytest.raises(UnreadableImageError, match=message):
        read_image(source, **changes)


def test_the_pixels_module_is_self_contained():
    nodes = list(ast.walk(ast.parse(Path(pixels_module.__file__).read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.split(".")[0] for name in modules} - sys.stdlib_module_names == {"numpy", "PIL", "pillow_heif"}


@pytest.mark.parametrize(
    ("max_bytes", "max_image_size", "side", "note_count"), [(12 * 70**2, 192, 70, 1), (1, 192, 64, 1), (1, 32, 32, 0)]
)
def test_the_side_is_reduced_to_bound_the_stored_size(monkeypatch, max_bytes, max_image_size, side, note_count):
    monkeypatch.setattr(fitting, "MAX_STORED_BYTES", max_bytes)
    images = np.random.default_rng(0).integers(0, 256, (12, 80, 80), np.uint8)
    prepared = prepare_arrays({"max_image_size": max_image_size}, x=images, y=[0, 1] * 6)
    assert (prepared.shape, len(prepared.notes)) == ((side, side, 1), note_count)
