"""Near-duplicates: detection, grouped splits and leak counts."""

import io

import numpy as np
import pytest
from PIL import Image

from pipeline.data.duplicates import group_stored_images
from pipeline.storage.dataset import SPLITS
from tests.data_files import (
    encode_image,
    isolated_directory,  # noqa: F401
    prepare_arrays,
    prepare_path,
    write_file,
)


def create_pictures(count, side=48):
    cells = np.random.default_rng(0).integers(0, 256, (count, 6, 6, 3), np.uint8)
    return [Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC) for pixels in cells]


def recompress(picture, quality=60):
    return np.asarray(Image.open(io.BytesIO(encode_image(picture, "JPEG", quality=quality))))


def count_straddling_pictures(prepared):
    pictures = [{name.split("/")[1].split("-")[0] for name in prepared.get_file_names(split)} for split in SPLITS]
    return sum(map(len, pictures)) - len(set().union(*pictures))


@pytest.fixture
def copies():
    for index, picture in enumerate(create_pictures(24)):
        for side, quality in ((48, 95), (48, 50), (32, 90), (96, 75)):
            content = encode_image(picture.resize((side, side)), "JPEG", quality=quality)
            write_file(f"copies/{index % 2}/{index}-{side}-{quality}.jpg", content)
    return "copies"


def test_resized_and_recompressed_copies_stay_in_one_split(copies):
    prepared = prepare_path(copies)
    assert count_straddling_pictures(prepared) == prepared.leaked_test_count == 0
    assert "near-duplicates, such as resized or recompressed copies: 24," in prepared.notes[0]


def test_without_grouping_the_leaks_are_still_counted(copies):
    prepared = prepare_path(copies, group_near_duplicates=False)
    assert count_straddling_pictures(prepared) > 0
    assert prepared.leaked_test_count == prepared.counts["test"]


def test_leaks_across_given_splits_are_reported_and_kept():
    pictures = create_pictures(40)
    test = [np.asarray(pictures[0]), recompress(pictures[1]), recompress(pictures[1], 90), *pictures[36:]]
    prepared = prepare_arrays(x_train=pictures[:36], y_train=[0, 1] * 18, x_test=test, y_test=[0, 1, 1, 0, 1, 0, 1])
    assert (prepared.counts["test"], prepared.leaked_test_count) == (7, 3)
    assert any("in another split, which inflates scores: 2, such as x_test[" in note for note in prepared.notes)


def test_images_that_share_a_template_are_distinct():
    images = np.array(create_pictures(1) * 200)
    for index, image in enumerate(images):
        top, left = 3 * (index // 15), 3 * (index % 15)
        image[top : top + 3, left : left + 3] ^= 128
    assert len(set(group_stored_images([images], np.arange(200) % 2))) >= 195


def test_images_that_differ_only_in_colour_are_distinct():
    grey = np.array([picture.convert("L") for picture in create_pictures(20)], np.uint8)[..., None] // 2 + 64
    images = np.concatenate([grey + tint for tint in ([40, -20, 0], [-40, 20, 0])]).astype(np.uint8)
    assert len(set(group_stored_images([images], np.repeat([0, 1], 20)))) == 40


def test_a_chain_of_similar_images_does_not_become_one_group():
    first, second, third = np.array(create_pictures(3, 16), float)
    weights = np.linspace(0, 1, 150)[:, None, None, None]
    images = np.concatenate([first + weights * (end - first) for end in (second, third)]).astype(np.uint8)
    prepared = prepare_arrays(x=images, y=np.repeat([0, 1], 150))
    assert prepared.counts["test"] == 60
    assert any("chains of similar images" in note for note in prepared.notes)


def test_groups_do_not_depend_on_the_order_of_the_images():
    pictures = create_pictures(30, 24)
    images, labels = np.array([*pictures, *map(recompress, pictures)]), np.arange(60) % 2
    order = np.random.default_rng(0).permutation(60)
    expected = group_stored_images([images], labels)[order]
    assert group_stored_images([images[order]], labels[order]).tolist() == expected.tolist()


def test_digits_have_no_near_duplicates():
    digits = prepare_path("digits")
    images, labels = zip(*map(digits.split, SPLITS), strict=True)
    assert len(set(group_stored_images(images, np.concatenate(labels)))) == 1797
