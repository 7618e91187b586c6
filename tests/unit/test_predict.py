"""`predict` with a model directory."""

import csv
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline import cli, steps
from pipeline.architecture import DenseArchitecture, Layer, Shape
from pipeline.errors import InputError
from pipeline.export.classifier import Classifier, save_classifier
from pipeline.export.predictions import write_predictions_csv
from tests.classifiers import CLASSES, compute_probabilities, encode_image, make_classifier, make_images

ARCHITECTURE = DenseArchitecture(Shape(6, 5, 3), 3, 8, ((Layer(1, (0,), 8, 5, 8),),))
IMAGES = make_images(ARCHITECTURE.image, 4)


@pytest.fixture(autouse=True)
def classifier(tmp_path, monkeypatch):
    """Write the directories `model` and `photos` into the working directory."""
    monkeypatch.chdir(tmp_path)
    for name in ("model", "photos"):
        Path(name).mkdir()
    classifier = make_classifier(ARCHITECTURE, {"resample": "bicubic"})
    classifier.metadata.data_name = "fruit"
    save_classifier(classifier, Path("model"))
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(f"photos/{index}.png")
    return classifier


@pytest.fixture
def run_command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["eblock", "predict", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return run


def assert_predictions_match(result, classifier):
    expected = compute_probabilities(classifier, IMAGES)
    assert [row["label"] for row in result["predictions"]] == [CLASSES[index] for index in expected.argmax(1)]
    np.testing.assert_allclose([row["probability"] for row in result["predictions"]], expected.max(1), atol=1e-5)


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "images",
    [
        "photos",
        IMAGES,
        IMAGES / 255,
        IMAGES.astype(np.int32),
        list(map(Image.fromarray, IMAGES)),
        [Path("photos/0.png"), IMAGES[1], Image.fromarray(IMAGES[2]), encode_image(IMAGES[3])],
    ],
)
def test_every_image_source_gives_same_predictions(classifier, images):
    assert_predictions_match(steps.predict("model", images), classifier)


def test_single_array_is_resized_like_file():
    (pixels,) = make_images((20, 31, 3), 1)
    assert steps.predict("model", pixels) == steps.predict("model", encode_image(pixels))


def test_unreadable_images_are_reported_by_index_and_path(classifier, monkeypatch):
    monkeypatch.setattr("pipeline.steps._labeling.MAX_BATCH_SIZE", 2)
    Path("photos/1-truncated.png").write_bytes(encode_image(IMAGES[0])[:60])
    Path("empty").mkdir()
    result = steps.predict("model", ["absent.png", "empty", "photos", IMAGES[0].transpose(2, 0, 1)])
    errors = [(row["index"], row["path"]) for row in result["errors"]]
    assert errors == [(0, "absent.png"), (1, "empty"), (3, "photos/1-truncated.png"), (7, None)]
    assert_predictions_match(result, classifier)


@pytest.mark.parametrize(("max_pixels", "expected_sizes"), [(1, [1, 1, 1, 1]), (90, [3, 1]), (1000, [4])])
def test_batch_size_is_limited_by_pixel_count(classifier, monkeypatch, max_pixels, expected_sizes):
    batch_sizes, forward = [], Classifier.forward

    def record_batch(self, images):
        batch_sizes.append(len(images))
        return forward(self, images)

    monkeypatch.setattr("pipeline.steps._labeling.MAX_BATCH_PIXELS", max_pixels)
    monkeypatch.setattr(Classifier, "forward", record_batch)
    result = steps.predict("model", "photos")
    assert batch_sizes == expected_sizes
    assert_predictions_match(result, classifier)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("absent.png", "absent.png: No such file"),
        ([], "images is empty"),
        (["", "photos"], "is empty"),
        ([3], "not int"),
    ],
)
def test_input_without_readable_image_is_rejected(images, message):
    with pytest.raises(InputError, match=message):
        steps.predict("model", images)


def test_result_identifies_model():
    result = steps.predict("model", "photos")
    assert (result["model_uri"], result["data_name"]) == (str(Path.cwd() / "model"), "fruit")
    assert result["classes"] == list(CLASSES)


def test_command_identifies_model_on_stderr(run_command):
    exit_code, stdout, stderr = run_command("model", "photos")
    assert (exit_code, len(stdout.splitlines())) == (0, 4)
    assert stderr == f"Model {Path.cwd() / 'model'}, trained on fruit, with 3 classes: <script>, =1+1, a'b\n"


def test_command_prints_predictions_before_failing(run_command):
    exit_code, stdout, stderr = run_command("model", "absent.png", "photos", "--json")
    assert (exit_code, len(json.loads(stdout)["predictions"])) == (2, 4)
    assert "Cannot read absent.png" in stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems require Unicode names")
def test_command_escapes_undecodable_file_name(run_command):
    name = os.fsdecode(b"\xff.png")
    Path("photos/0.png").rename(name)
    assert run_command("model", name, "--out", "labels.csv")[1].endswith("\\udcff.png\n")


def test_csv_has_row_for_each_image_in_input_order(run_command):
    _, stdout, _ = run_command("model", "photos/0.png", "absent.png", "photos/1.png", "--out", "labels.csv", "--json")
    rows = read_csv("labels.csv")
    assert [(row["path"], bool(row["label"]), bool(row["error"])) for row in rows] == [
        ("photos/0.png", True, False),
        ("absent.png", False, True),
        ("photos/1.png", True, False),
    ]
    assert float(rows[2]["probability"]) == json.loads(stdout)["predictions"][1]["probability"]


@pytest.mark.parametrize(
    ("text", "prefix"),
    [("=1+1", "'"), ("+a", "'"), ("-a", "'"), ("@a", "'"), (" =a", "'"), ("\ta", "'"), ('a,"b"\n=c', ""), ("猫", "")],
)
def test_csv_escapes_formulas(text, prefix):
    row = {"index": 0, "path": text, "label": text, "probability": 0.5}
    write_predictions_csv(Path("labels.csv"), {"predictions": [row], "errors": []})
    assert read_csv("labels.csv") == [
        {"path": prefix + text, "label": prefix + text, "probability": "0.5", "error": ""}
    ]


@pytest.mark.parametrize(
    ("out", "message"), [("photos/0.png", r"end in \.csv"), ("absent/a.csv", "existing directory")]
)
def test_invalid_csv_path_is_rejected(out, message):
    with pytest.raises(InputError, match=message):
        steps.predict("model", "photos", out=out)
