import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional

from pipeline.settings import Recipe
from pipeline.training.augmentation.tones import compute_tone_curves
from pipeline.training.augmentation.transforms import sample_transforms
from pipeline.training.augmentation.warping import warp_images
from pipeline.training.batches import BatchLoader

CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(1, 256, (40, 8, 12, 3), np.uint8)


def make_loader(mirror=False):
    return BatchLoader({"train": (PIXELS, np.arange(40))}, [0, 0, 0], [1, 1, 1], CPU, mirror=mirror)


@pytest.mark.parametrize("mirror", [False, True])
def test_an_augmented_image_is_a_padded_crop_and_is_mirrored_only_if_allowed(mirror):
    transforms = set()
    for step in range(10):
        images, labels = make_loader(mirror).load_training_batch(
            0, step, Recipe(steps=1, batch_size=20, shift=0.25), augment=True
        )
        for image, label in zip(images.numpy(), labels, strict=True):
            crops = {
                (flip, top, left): np.pad(PIXELS[label, :, ::flip], ((2, 2), (3, 3), (0, 0)))[
                    top : top + 8, left : left + 12
                ]
                for flip in (1, -1)
                for top in range(5)
                for left in range(7)
            }
            (transform,) = [transform for transform, crop in crops.items() if (crop == image).all()]
            transforms.add(transform)
    assert [set(axis) for axis in zip(*transforms, strict=True)] == [
        {1, -1} if mirror else {1},
        set(range(5)),
        set(range(7)),
    ]


def test_cutout_masks_one_rectangle():
    images, _ = make_loader().load_training_batch(
        0, 0, Recipe(steps=1, batch_size=40, shift=0, cutout=0.5), augment=True
    )
    blank = (images == 0).all(3)
    assert blank.equal(blank.any(2)[:, :, None] & blank.any(1)[:, None])
    assert blank.sum((1, 2)).min() > 0 and blank.sum((1, 2)).max() == 4 * 6


def test_distortion_keeps_labels_and_depends_on_the_step_alone():
    recipe, source = Recipe(steps=1, batch_size=10, shift=0, distort=True), make_loader(mirror=True)
    state, unchanged = torch.get_rng_state(), []
    for step in range(120):
        images, labels = source.load_training_batch(0, step, recipe, augment=True)
        plain, expected = source.load_training_batch(
            0, step, recipe.model_copy(update={"distort": False}), augment=True
        )
        assert labels.equal(expected)
        assert step % 7 or images.equal(make_loader(mirror=True).load_training_batch(0, step, recipe, augment=True)[0])
        unchanged.append((images == plain).flatten(1).all(1))
    assert 0.03 < torch.cat(unchanged).float().mean() < 0.3  # one of the 13 operations is to do nothing
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(("mirror", "augment"), [(False, True), (True, False)])
def test_only_augmented_data_that_may_be_mirrored_is_distorted(mirror, augment):
    outputs = (
        make_loader(mirror).load_training_batch(0, 0, Recipe(steps=1, distort=on), augment)[0] for on in (True, False)
    )
    assert torch.equal(*outputs)


def test_distortion_can_be_forced_on_data_that_is_not_mirrored():
    outputs = (
        make_loader().load_training_batch(0, 0, Recipe(steps=1, distort=mode), True)[0] for mode in ("always", True)
    )
    assert not torch.equal(*outputs)


def test_an_epoch_shows_each_image_once_in_a_new_order():
    labels = [
        make_loader().load_training_batch(0, step, Recipe(steps=1, batch_size=10), augment=False)[1]
        for step in range(8)
    ]
    first, second = torch.cat(labels).view(2, 40).tolist()
    assert sorted(first) == sorted(second) == list(range(40)) and first != second


def test_each_image_is_mirrored_in_every_second_epoch():
    loader, recipe, flags = make_loader(mirror=True), Recipe(steps=1, batch_size=40, shift=0), []
    for epoch in range(3):
        images, labels = loader.load_training_batch(0, epoch, recipe, augment=True)
        flags.append((images[labels.argsort()].numpy() == PIXELS[:, :, ::-1]).all((1, 2, 3)))
    assert 10 < flags[0].sum() < 30 and (flags[0] != flags[1]).all() and (flags[0] == flags[2]).all()


@pytest.mark.parametrize("side", [25, 90])
def test_crops_keep_the_order_of_the_images_and_cover_at_least_the_minimum_area(side):
    pixels = np.indices((40, 100, 100), np.uint8)[[1, 2, 0]].transpose(1, 2, 3, 0).copy()
    loader = BatchLoader({"train": (pixels, np.arange(40))}, [0] * 3, [1] * 3, CPU)
    loader.use_kernel = False
    recipe = Recipe(steps=1, batch_size=40, shift=0, crop=0.5)
    crops, labels = loader.load_training_batch(0, 0, recipe, True, (side, side))
    assert crops[:, 0, 0, 2].tolist() == labels.tolist()
    areas = ((crops[:, -1, -1, :2] - crops[:, 0, 0, :2]) * side / (side - 1)).prod(1) / 100**2
    assert 0.47 < areas.min() < 0.65 and areas.max() > 0.8


def test_a_strong_reduction_is_antialiased():
    stripes = np.zeros((2, 96, 96, 1), np.uint8)
    stripes[:, :, ::2] = 200
    loader = BatchLoader({"train": (stripes, np.arange(2))}, [0], [1], CPU)
    images, _ = loader.load_training_batch(0, 0, Recipe(steps=1, shift=0, crop=0.5), True, (9, 9))
    assert (images - 100).abs().max() < 10


@pytest.mark.parametrize(
    ("field", "value", "operation", "tolerance"),
    [
        ("brightness", 1.6, lambda images: functional.adjust_brightness(images, 1.6), 1),
        ("contrast", 0.4, lambda images: functional.adjust_contrast(images, 0.4), 2),
        ("saturation", 1.7, lambda images: functional.adjust_saturation(images, 1.7), 2),
        ("level_step", 16, lambda images: functional.posterize(images, 4), 0),
        ("inversion_threshold", 100, lambda images: functional.solarize(images, 100), 0),
        ("autocontrast", 1, functional.autocontrast, 1),
        ("equalize", 1, functional.equalize, 8),  # torchvision rounds the pixels for each level down
    ],
)
def test_colour_operations_match_torchvision(field, value, operation, tolerance):
    random = np.random.default_rng(0)
    images = torch.tensor(random.integers(30, 200, (4, 35, 37, 3), np.uint8))
    transforms = sample_transforms(np.zeros(4, bool), (35, 37), Recipe(steps=1, shift=0), False, random, CPU)
    transforms = transforms._replace(**{field: torch.full((4,), float(value))})
    curves = compute_tone_curves(images, transforms)
    result = warp_images(images, transforms.matrices, transforms.saturation, curves, (35, 37))
    assert (result - operation(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)).abs().max() <= tolerance


@pytest.mark.parametrize("channel_count", [1, 2, 4])
@pytest.mark.parametrize("is_constant", [False, True])
def test_distortion_transforms_every_band_alike(channel_count, is_constant):
    pixels = (np.full_like(PIXELS, 7) if is_constant else PIXELS)[..., :1].repeat(channel_count, 3)
    loader = BatchLoader({"train": (pixels, np.arange(40))}, [0] * channel_count, [1] * channel_count, CPU)
    images, labels = loader.load_training_batch(0, 0, Recipe(steps=1, shift=0, distort="always"), True)
    assert images.equal(images[..., :1].expand_as(images)) and (images.numpy() != pixels[labels]).any()
