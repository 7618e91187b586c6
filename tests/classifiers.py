"""Classifiers with random weights, for tests of export and prediction."""

import io

import numpy as np
import torch
from PIL import Image

from pipeline.export.classifier import Classifier, ModelMetadata
from tests.support import ROOT

VERSION_1_MODEL = ROOT / "tests" / "fixtures" / "version-1" / "model"
CLASSES = ("<script>", "=1+1", "a'b")


def make_classifier(architecture, preprocessing, seed=0):
    """Calibrate batch normalization on random images, so that the probabilities depend on the input."""
    torch.manual_seed(seed)
    height, width, channels = architecture.image
    classifier = Classifier(
        ModelMetadata(
            chromosome=str(seed),
            space="ops",
            architecture=architecture,
            classes=CLASSES,
            mean=(128,) * channels,
            std=(64,) * channels,
            preprocessing=preprocessing | {"height": height, "width": width, "channels": channels},
        )
    )
    for module in classifier.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    classifier.train()(torch.tensor(make_images(architecture.image, 32)))
    return classifier.eval()


def make_images(shape, count, seed=0):
    random = np.random.default_rng(seed)
    return (random.random((count, *shape)) * random.uniform(64, 256, (count, 1, 1, shape[2]))).astype(np.uint8)


def compute_probabilities(classifier, images):
    return classifier(torch.tensor(images)).detach().numpy()


def encode_image(pixels, file_format="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, file_format)
    return file.getvalue()
