"""The format of weights.safetensors."""

import json

import pytest
import safetensors.torch
import torch

from pipeline.errors import InputError
from pipeline.export.classifier import load_classifier, save_classifier
from tests.classifiers import VERSION_1_MODEL

EXPECTED = safetensors.torch.load_file(VERSION_1_MODEL / "expected.safetensors")


@pytest.fixture
def weights_path(tmp_path):
    save_classifier(load_classifier(VERSION_1_MODEL), tmp_path)
    return tmp_path / "weights.safetensors"


def read_header(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["card"])


def test_version_1_model_gives_expected_logits():
    torch.testing.assert_close(load_classifier(VERSION_1_MODEL).logits(EXPECTED["images"]), EXPECTED["logits"])


def test_version_1_metadata_is_preserved():
    metadata, stored = load_classifier(VERSION_1_MODEL).metadata, read_header(VERSION_1_MODEL / "weights.safetensors")
    assert (metadata.chromosome, metadata.space, metadata.classes) == ("4,4,0,0,4,2,6,6", "elastic", ("0", "1", "2"))
    assert (list(metadata.mean), list(metadata.std)) == (stored["mean"], stored["std"])
    assert metadata.preprocessing.items() >= stored["preprocessing"].items()


def test_round_trip_preserves_classifier(weights_path):
    classifier = load_classifier(weights_path)
    assert classifier.metadata == load_classifier(VERSION_1_MODEL).metadata
    torch.testing.assert_close(classifier.logits(EXPECTED["images"]), EXPECTED["logits"])


def test_version_2_stores_architecture_fields_by_name(weights_path):
    header = read_header(weights_path)
    assert header["format_version"] == 2
    assert header["architecture"]["image"] == {"height": 4, "width": 4, "channels": 3}


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda header, _: header.update(format_version=3), "format version 3"),
        (lambda header, _: header.update(format_version=1), "no readable weights.safetensors"),
        (lambda header, _: header.pop("data_name"), "data_name: missing key"),
        (lambda header, _: header.update(labels=[]), "labels: unknown key"),
        (lambda _, tensors: tensors.pop("network.head.norm.bias"), "network.head.norm.bias"),
    ],
)
def test_inconsistent_file_is_rejected(weights_path, modify, message):
    header, tensors = read_header(weights_path), safetensors.torch.load(weights_path.read_bytes())
    modify(header, tensors)
    safetensors.torch.save_file(tensors, weights_path, {"card": json.dumps(header)})
    with pytest.raises(InputError, match=message):
        load_classifier(weights_path)


@pytest.mark.parametrize("name", ["bank.safetensors", "audit.json", "data"])
def test_other_file_is_rejected(name):
    with pytest.raises(InputError, match="eblock-nas model"):
        load_classifier(VERSION_1_MODEL.parent / name)
