"""Small random children of every space, as classifiers with random weights."""

import functools
from random import Random

import torch

from pipeline.architecture import Shape
from pipeline.export.calibration import calibrate_model
from pipeline.export.formats import FORMATS
from pipeline.settings import Settings, SettingsOverrides, change_settings
from pipeline.spaces import make_space
from pipeline.spaces.constrained import ConstrainedSpace
from tests.classifiers import CLASSES, make_classifier, make_images

IMAGE = Shape(18, 21, 3)  # an even and an odd side
SPACES = {
    "mobile": "space.kind=mobile space.resolutions=16,19 space.activation=hardswish budget.params=40k",
    "backbone": "space.kind=mobile space.resolutions=32 space.backbones=[mobilenetv3_small_050] budget.params=150k",
    "backbone_ram": "space.kind=mobile space.resolutions=67 space.backbones=[mobilenetv3_small_050] budget.ram=60kB",
    "ops": "space.kind=ops space.depth=3 space.blocks=2 space.growth=4 space.operations=1,3,6,9,10",
    "wired": "space.kind=wired space.depth=3 space.blocks=2 space.growth=4,8 space.kernels=1,3,average,maximum",
    "elastic": "space.depth=3 space.blocks=2 space.growth=4,8 space.transition=paper space.activation=relu6",
}


@functools.cache
def sample_classifier(name, seed=0):
    settings = change_settings(Settings(), SettingsOverrides.read(set=SPACES[name]).options)
    space = ConstrainedSpace(make_space(settings, IMAGE, len(CLASSES)), settings.budget, settings.objective, None)
    random = Random(seed)
    while True:
        architecture = space.space.decode_chromosome(space.sample(random))
        if not name.startswith("backbone") or architecture.backbone:
            return make_classifier(architecture, {"resize": "crop", "resample": "LANCZOS"}, seed)


@functools.cache
def serialize_classifier(classifier, format_name):
    export_format = FORMATS[format_name]
    model = export_format.fold_classifier(classifier)
    if export_format.scheme:
        images = torch.tensor(make_images(classifier.metadata.architecture.image, 16))
        model = calibrate_model(model, export_format.scheme, images)
    return export_format.serialize_model(model, classifier.metadata)
