"""Images and labels in .npz files."""

import zipfile

import numpy as np
import pytest

from pipeline.data.pixels import preprocess_image
from pipeline.errors import InputError
from tests.data_files import (
    CLASSES,
    IMAGES,
    LABELS,
    NAMES,
    ROWS,
    SPLIT_SLICES,
    isolated_directory,  # noqa: F401
    list_labelled_images,
    prepare_arrays,
    prepare_path,
    read_rows,
)

EXPECTED = sorted(zip(map(bytes, IMAGES), NAMES, strict=True))


@pytest.mark.parametrize("validation_name", ["val", "eval"])
def test_medmnist_splits_are_kept(validation_name):
    slices = {split.replace("val", validation_name): rows for split, rows in SPLIT_SLICES.items()}
    arrays = {f"{split}_images": IMAGES[rows] for split, rows in slices.items()}
    arrays |= {f"{split}_labels": LABELS[rows, None] for split, rows in slices.items()}
    np.savez_compressed("set.npz", **arrays, classes=CLASSES)
    assert read_rows("set.npz") == ROWS


@pytest.mark.parametrize(
    "images",
    [
        IMAGES.transpose(0, 3, 1, 2).copy(),
        np.asfortranarray(IMAGES),
        IMAGES / 255,
        (IMAGES / 255).astype(np.float16),
        IMAGES.astype(np.float32),
        IMAGES.astype(np.int64),
        (IMAGES.astype(np.uint16) * 257).astype(">u2"),
        IMAGES.astype(np.uint16) * 4,
    ],
    ids=["channels-first", "fortran", "unit", "half", "float", "int64", "16-bit", "10-bit"],
)
def test_any_layout_and_scale_gives_the_same_pixels(images):
    assert list_labelled_images(prepare_arrays(X_train=images, Y_train=np.eye(3)[LABELS], classes=CLASSES)) == EXPECTED


@pytest.mark.parametrize("band_count", [2, 4])
def test_a_second_or_fourth_band_is_a_channel(band_count):
    images = np.random.default_rng(0).integers(0, 256, (30, 6, 5, band_count), np.uint8)
    prepared = prepare_arrays(x=images, y=NAMES)
    assert list_labelled_images(prepared) == sorted(zip(map(bytes, images), NAMES, strict=True))
    np.testing.assert_allclose(prepared.mean, prepared.split("train").images.mean(axis=(0, 1, 2)))


def test_bands_are_resized_independently():
    images = np.concatenate([IMAGES, np.zeros((30, 6, 5, 1), np.uint8)], axis=3)
    prepared = prepare_arrays({"image_size": 4}, x=images, y=NAMES)
    expected = preprocess_image(IMAGES[0], prepared.preprocessing | {"channels": 3})
    assert (np.dstack([expected, np.zeros((4, 4), np.uint8)]).tobytes(), NAMES[0]) in list_labelled_images(prepared)


def test_a_setting_makes_the_last_band_alpha():
    images = np.concatenate([IMAGES, np.full((30, 6, 5, 1), 255, np.uint8)], axis=3)
    assert list_labelled_images(prepare_arrays({"array_alpha": True}, x=images, y=NAMES)) == EXPECTED


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": LABELS.astype(object)}, "never unpickled"),
        ({"y_train": LABELS[:-1]}, "30 labels are needed"),
        ({"y_train": LABELS / 2}, "holds 0.5"),
        ({"y_train": np.ones((30, 4))}, "multi-label"),
        ({"y_train": 0 * LABELS}, "only the class 0"),
        ({"classes": ["a", "b"]}, "must be 0 to 1, but one is 2"),
        ({"x_train": IMAGES / 127.5 - 1}, "range from -1 to 1"),
        ({"x_train": IMAGES * np.nan}, "range from nan"),
        ({"x_train": IMAGES.reshape(30, -1)}, r"shape \(30, 90\)"),
        ({"x_test": IMAGES}, "needs both x_test and y_test"),
        ({"x_train": np.zeros((10_001, 2, 2)), "y_train": np.arange(10_001)}, "the limit is 10,000"),
    ],
)
def test_invalid_arrays_are_refused_with_the_cause(changes, message):
    with pytest.raises(InputError, match=message):
        prepare_arrays(**{"x_train": IMAGES, "y_train": LABELS} | changes)


@pytest.mark.parametrize(("shape", "message"), [((30, 10**5, 10**5), "80,000,000"), ((10**9, 8, 8), "20,000,000")])
def test_an_array_past_a_limit_is_refused_by_its_header(shape, message):
    np.savez("set.npz", y=LABELS)
    with zipfile.ZipFile("set.npz", "a") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    with pytest.raises(InputError, match=f"limit of {message}"):
        prepare_path("set.npz")
