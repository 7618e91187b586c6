import numpy as np
import pytest
import torch

from pipeline.settings import Recipe
from pipeline.training.batches import BatchLoader


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((20, 31, 3), (17, 26)),
        ((2, 2, 3), (12, 12)),
        ((64, 48, 3), (16, 12)),
        ((14, 14, 1), (33, 33)),
        ((1, 30, 3), (4, 120)),
    ],
)
def test_the_kernel_matches_the_stock_operators(shape, size):
    pixels = np.random.default_rng(0).integers(256, size=(200, *shape), dtype=np.uint8)
    loader = BatchLoader(
        {"train": (pixels, np.arange(200))}, [90] * shape[2], [2] * shape[2], torch.device("cpu"), mirror=True
    )
    recipe, batches = Recipe(steps=1, batch_size=200, crop=0.3, cutout=0.2, distort=True), []
    for loader.use_kernel in (True, False):
        batches.append(loader.load_training_batch(0, 0, recipe, True, size)[0])
    # A value that rounds to the next level can differ by a step of the tone curve.
    assert (batches[0] != batches[1]).float().mean() < 0.005
