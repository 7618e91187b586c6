"""The test of whether mirroring keeps the labels."""

import numpy as np
import pytest

from pipeline.data import prepare
from pipeline.data.mirroring import _find_degraded_class, decide_mirroring, predict_held_out_images
from pipeline.settings import DataSettings


def draw_shapes(names, count=240):
    """Return noisy images of the shapes `names` at random positions, and their labels."""
    random, (rows, columns) = np.random.default_rng(0), np.indices((7, 7))
    left = columns == abs(rows - 3)
    shapes = {"left": left, "right": left[:, ::-1], "bar": rows == 3, "pole": columns == 3, "empty": rows < 0}
    shapes |= {"block": rows >= 0, "stripes": rows % 2 == 0, "fence": columns % 2 == 0, "dots": rows * columns % 2 == 1}
    images, labels = random.integers(0, 60, (count, 16, 16, 1), np.uint8), np.arange(count) % len(names)
    for image, label, (top, start) in zip(images, labels, random.integers(0, 10, (count, 2)), strict=True):
        image[top : top + 7, start : start + 7][shapes[names[label]]] = 255
    return images, labels


@pytest.mark.parametrize(
    ("names", "expected_note"),
    [
        ("bar pole block", "on"),
        ("left right", "off, as it swaps the classes left and right"),
        ("left right bar pole block stripes fence dots empty", "off, as it swaps"),
        ("empty empty", "off, as its test was inconclusive"),
    ],
)
def test_mirroring_is_allowed_only_if_every_class_survives_it(names, expected_note):
    images, labels = draw_shapes(names.split(), 60 * len(names.split()))
    decision = decide_mirroring(images.__getitem__, labels, names.split())
    assert decision.note.startswith(f"Mirroring: {expected_note}") and decision.is_allowed == (expected_note == "on")


@pytest.mark.parametrize("counts", [(30, 30), (150, 150), (600, 40), (3000, 60), (3000, 15)])
def test_a_swap_with_a_rare_class_turns_mirroring_off(counts):
    names = ["left", "right", "bar", "pole", "block", "stripes"]
    images, labels = draw_shapes(names, 3000 * len(names))
    rows = np.concatenate([np.flatnonzero(labels == i)[:count] for i, count in enumerate([*counts, *[3000] * 4])])
    decision = decide_mirroring(images[rows].__getitem__, labels[rows], names)
    assert not decision.is_allowed and " right" in decision.note


def test_a_held_out_score_does_not_depend_on_the_images_own_label():
    images, labels = draw_shapes(["empty", "empty"])
    for outputs in predict_held_out_images(images.astype(np.float32), labels):
        assert abs(outputs[np.arange(len(labels)), labels].mean()) < 0.05


def test_the_digits_are_not_mirrored():
    images, labels = prepare("digits", DataSettings()).split("train")
    assert not decide_mirroring(images.__getitem__, labels[:300], list("0123456789")).is_allowed


@pytest.mark.parametrize(("setting", "expected"), [(None, True), (False, False)])
def test_the_decision_is_stored_and_printed_unless_the_user_made_it(setting, expected, tmp_path):
    images, labels = draw_shapes(["bar", "pole"])
    np.savez(tmp_path / "shapes.npz", x=images, y=labels)
    data = prepare(tmp_path / "shapes.npz", DataSettings(mirror=setting))
    assert data.mirror == expected == any(line.startswith("Mirroring: on") for line in data.summary_lines)


def test_chance_alone_seldom_marks_one_of_many_small_classes_as_degraded():
    random, labels = np.random.default_rng(0), np.arange(1000) % 100
    found = [_find_degraded_class(*random.normal(0.1, 1, (2, 1000)), labels) is not None for _ in range(100)]
    assert sum(found) <= 2
