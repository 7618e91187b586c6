"""Validation and decoding of a deployed model's input."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from pipeline.data.pixels import preprocess_image
from pipeline.export.serving import convert_batch
from tests.classifiers import encode_image, make_images

PREPROCESSING = {"height": 6, "width": 5, "channels": 3, "resample": "bicubic"}
IMAGES = make_images((6, 5, 3), 4)


@pytest.mark.parametrize("batch", [IMAGES, list(IMAGES), IMAGES.tolist(), IMAGES.astype("i4"), IMAGES.astype("f4")])
def test_integer_pixels_are_unchanged(batch):
    np.testing.assert_array_equal(convert_batch(batch, PREPROCESSING), IMAGES, strict=True)


@pytest.mark.parametrize("batch", [np.zeros(IMAGES.shape), np.ones(IMAGES.shape, np.uint8)])
def test_dark_images_are_accepted(batch):
    np.testing.assert_array_equal(convert_batch(batch, PREPROCESSING), batch)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (IMAGES / 255, "floats from 0 to 1"),
        ((IMAGES > 50).astype(float), "floats from 0 to 1"),
        ([IMAGES[0], IMAGES[1] / 255], "Image 1 .* floats from 0 to 1"),
        (np.full(IMAGES.shape, 7.5), "7.5 is not an integer"),
        (np.full(IMAGES.shape, -1), "from -1 to -1"),
        (np.full(IMAGES.shape, 256), "from 256 to 256"),
        (np.full(IMAGES.shape, np.nan), "from nan to nan"),
        (IMAGES > 50, "dtype is bool"),
        (np.full(IMAGES.shape, None), "dtype is object"),
        (IMAGES[0], r"shape is \(5, 3\).*\(6, 5, 3\)"),
        (IMAGES.transpose(0, 3, 1, 2), r"shape is \(3, 6, 5\)"),
        ([], "non-empty list"),
        ({"images": IMAGES}, "non-empty list"),
        (np.array("AAAA"), "non-empty list"),
        (["photos/rose.png"], "not a path"),
        ([b"plain text"], "not an image"),
    ],
)
def test_invalid_batch_is_rejected(batch, message):
    with pytest.raises(ValueError, match=message):
        convert_batch(batch, PREPROCESSING)


@pytest.mark.parametrize(
    "make_batch",
    [
        lambda file: [file],
        lambda file: [bytearray(file)],
        lambda file: np.array([file]),
        lambda file: np.array([base64.b64encode(file).decode()]),
        lambda file: [base64.encodebytes(file).decode()],
        lambda file: [Image.open(io.BytesIO(file))],
    ],
)
def test_encoded_file_gets_training_preprocessing(make_batch):
    (pixels,) = make_images((20, 31, 3), 1)
    pixels[0] = 0  # the BMP file ends in zero bytes
    file = encode_image(pixels, "BMP")
    expected = [preprocess_image(pixels, PREPROCESSING)]
    np.testing.assert_array_equal(convert_batch(make_batch(file), PREPROCESSING), expected)
