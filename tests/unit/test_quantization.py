"""Calibration, quantization-aware fine-tuning and the C header."""

import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pipeline.data.prepared import Split
from pipeline.export import conversion
from pipeline.export.c_array import format_c_header
from pipeline.export.calibration import calibrate_model
from pipeline.export.fine_tuning import fine_tune_model
from pipeline.export.formats import FORMATS
from pipeline.export.quantization import compute_affine_parameters, quantize_weights, simulate_logits
from pipeline.settings import Settings, change_settings
from pipeline.spaces import make_space
from tests.children import sample_classifier, serialize_classifier
from tests.classifiers import make_classifier, make_images

INT8 = FORMATS["tflite-int8"]
SHAPE = 8, 8, 3
IMAGES = torch.tensor(make_images(SHAPE, 64))
PRINT_HEADER = r"""
#include <stdio.h>
#include "model.h"
int main(void) {
  for (int index = 0; index < MODEL_CLASS_COUNT; index++) printf("%s|", model_classes[index]);
  return fwrite(model_data, sizeof model_data, 1, stdout) != 1;
}
"""


def make_mobile_classifier(activation="hardswish"):
    space = make_space(change_settings(Settings(), {"space.kind": "mobile", "space.activation": activation}), SHAPE, 3)
    return make_classifier(space.decode_chromosome(space.parse_chromosome("scratch,8,8,2,0/8,1,0,1,2/8,2,0,1,2")), {})


def compute_error(model, classifier):
    with torch.no_grad():
        expected = classifier.logits(IMAGES)
        return ((simulate_logits(model, IMAGES) - expected).square().mean().sqrt() / expected.std(0).mean()).item()


@pytest.mark.parametrize("layer", ["block1_layer1", "block2_layer1"])  # TFLite pads the input of the second explicitly
@pytest.mark.parametrize("activation", ["relu", "hardswish"])
@torch.no_grad()
def test_channel_with_a_small_range_keeps_its_precision(activation, layer):
    classifier = make_mobile_classifier(activation)
    norm = classifier.network.get_submodule(f"{layer}_expand.output_norm")
    norm.weight[1:] *= 0.01
    classifier.train()(IMAGES)  # the depthwise convolution's BN amplifies those channels again
    model = calibrate_model(INT8.fold_classifier(classifier.eval()), INT8.scheme, IMAGES)
    assert compute_error(model, classifier) < 0.15


@torch.no_grad()
def test_bias_of_a_dead_channel_fits_int32():
    classifier = make_mobile_classifier()
    norm = classifier.network.block2_layer1_project.output_norm
    norm.weight[0], norm.bias[0] = 1e-12, 3.0
    model = calibrate_model(INT8.fold_classifier(classifier), INT8.scheme, IMAGES)
    (index,) = (i for i, node in enumerate(model.folded.graph) if node.operator == "block2_layer1_project.operator")
    bias = quantize_weights(model, index)[1]
    assert bias.values[0] * bias.scales[0] == pytest.approx(3, rel=1e-3)


def test_constant_images_give_positive_scales():
    model = calibrate_model(INT8.fold_classifier(make_mobile_classifier()), INT8.scheme, torch.full_like(IMAGES, 128))
    assert (compute_affine_parameters(model.ranges)[0] > 0).all()
    assert simulate_logits(model, IMAGES).isfinite().all()


def test_fine_tuning_reduces_the_error_of_narrow_ranges():
    classifier = make_mobile_classifier()
    folded = INT8.fold_classifier(classifier)
    model = calibrate_model(folded, INT8.scheme, IMAGES)
    model.ranges[-4] *= 0.3  # of the head's activations
    tuned = fine_tune_model(model, folded, lambda: IMAGES, 40)
    assert compute_error(tuned, classifier) < 0.9 * compute_error(model, classifier)


def test_accuracy_loss_bound_adds_a_standard_error():
    labels, actual = np.zeros(100), np.zeros(100)
    actual[:4] = 1
    assert conversion.bound_accuracy_loss(labels, actual, labels, False) == pytest.approx(0.04 + 0.02)


@pytest.mark.parametrize(
    ("loss", "requested_steps", "bias_error", "expected_steps"),
    [(0.009, None, 0.5, 0), (0.011, None, 0.5, 2), (0.5, 0, 0.5, 0), (0.0, 3, 0.5, 3), (0.5, 1, -0.5, 0)],
    ids=["small loss", "large loss", "disabled", "forced", "tuned model is worse"],
)
def test_fine_tuned_file_is_chosen_on_validation_images(loss, requested_steps, bias_error, expected_steps, monkeypatch):
    """Calibration leaves `bias_error` in one logit, and fine-tuning subtracts 0.5 from it."""
    classifier = make_mobile_classifier()
    splits = dict.fromkeys(["train", "validation"], Split(IMAGES.numpy(), np.zeros(len(IMAGES), np.int64)))

    def shift_logit(model, offset):
        model.folded.biases[len(model.folded.graph) - 2][0] += offset
        return model

    monkeypatch.setattr(conversion, "DEFAULT_FINE_TUNE_STEPS", 2)
    monkeypatch.setattr(conversion, "bound_accuracy_loss", lambda *_: loss)
    monkeypatch.setattr(conversion, "calibrate_model", lambda *args: shift_logit(calibrate_model(*args), bias_error))
    monkeypatch.setattr(conversion, "fine_tune_model", lambda model, *_: shift_logit(model, -0.5))
    data = SimpleNamespace(split=splits.get, unbalanced=False)
    assert conversion.convert_classifier(classifier, INT8, data, requested_steps).fine_tune_steps == expected_steps


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_c_header_holds_the_file_and_any_class_names(tmp_path):
    classifier, classes = (
        sample_classifier("mobile"),
        ('"); */ \\', "??/\n7", "ros\N{LATIN SMALL LETTER E WITH ACUTE}1"),
    )
    content, metadata = (
        serialize_classifier(classifier, INT8.name),
        classifier.metadata.model_copy(update={"classes": classes}),
    )
    header = format_c_header(content, metadata, 1000)
    (tmp_path / "model.h").write_text(header)
    (tmp_path / "main.c").write_text(PRINT_HEADER)
    subprocess.run(["cc", "-std=c11", "main.c", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "main") == f"{'|'.join(classes)}|".encode() + content
    assert "(resolver).AddDepthwiseConv2D();" in header
