"""Small trainers on synthetic images, for the tests that need CUDA."""

from itertools import islice
from random import Random

import numpy as np
import pytest
import torch

from pipeline.architecture import count_params
from pipeline.records.dataset import DatasetInfo
from pipeline.settings import SettingsOverrides
from pipeline.settings.files import read_assignments
from pipeline.spaces import make_space
from pipeline.training.batches import BatchLoader
from pipeline.training.executor import create_bank
from pipeline.training.trainer import Trainer

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
each_optimizer = pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SHAPE, CLASS_COUNT, MAX_PARAMS = (9, 13, 3), 3, 60_000
DATASET = DatasetInfo(name="test", digest="", shape=SHAPE, classes=("red", "green", "blue"))
SPACE_SETTINGS = {
    "elastic": "space.depth=3 space.blocks=2 space.growth=5",  # odd widths, so that the weights' views are not aligned
    "mobile": "space.kind=mobile space.pretrained=none",
}
SMALL_SETTINGS = (
    "precision=fp32 kernels=false gpu_kernels=true search.batch_size=32"
    " search.cutout=0.3 search.generations=3 search.population=4 search.steps=6 finalists.steps=4 retrain.batch_size=32"
)


def make_trainer(device, changes="", kind="elastic"):
    """In the synthetic images, each class has one brighter channel."""
    small_settings = read_assignments(f"{SMALL_SETTINGS} {SPACE_SETTINGS[kind]}")
    settings = SettingsOverrides("demo", small_settings, read_assignments(changes)).resolve_settings("demo")
    random, splits = np.random.default_rng(0), {}
    for name in ("train", "validation", "test"):
        labels = random.integers(CLASS_COUNT, size=256)
        images = random.integers(200, size=(256, *SHAPE)) + 50 * np.eye(CLASS_COUNT)[labels][:, None, None]
        splits[name] = images.astype(np.uint8), labels
    return Trainer(BatchLoader(splits, [116] * 3, [62] * 3, device, mirror=True), settings), settings


def sample_children(settings, count):
    space, random = make_space(settings, SHAPE, CLASS_COUNT), Random(0)
    chromosomes = (space.sample_chromosome(random) for _ in range(1000))
    feasible = (chromosome for chromosome in chromosomes if not space.find_infeasibility(chromosome))
    children = map(space.decode_chromosome, feasible)
    return list(islice((child for child in children if count_params(child) < MAX_PARAMS), count))


def make_bank(device, children, recipe):
    bank = create_bank(recipe, 0, device)
    bank.allocate_entries(children)
    return bank
