"""`export` and the examples of docs/devices.md, on one shared retraining."""

import json
import re
import shutil
import uuid
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from pipeline import cli, steps
from pipeline.errors import InputError
from pipeline.export import formats
from tests.classifiers import VERSION_1_MODEL
from tests.support import ROOT

COLORS = "blue", "green", "red"
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/devices.md").read_text(), re.S)


@pytest.fixture(scope="module")
def trained(database, tmp_path_factory):
    """The network's resolution differs from the prepared one. Its experiment stays active for the whole module."""
    root, random = tmp_path_factory.mktemp("export"), np.random.default_rng(0)
    for index in range(90):
        pixels = random.integers(0, 150, (20, 20, 3), np.uint8)
        pixels[..., 2 - index % 3] += 100
        (root / "photos" / COLORS[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / "photos" / COLORS[index % 3] / f"{index}.png")
    client = mlflow.MlflowClient(database)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment(uuid.uuid4().hex, str(root / "artifacts")))
        settings = "retrain.steps=40 retrain.seeds=1 kernels=false space.pretrained=none"
        result = steps.retrain(chromosome="scratch,12,8,2,0/8,2,0,3,2/8,2,0,1,2", data=root / "photos", set=settings)
        yield SimpleNamespace(client=client, result=result, photos=root / "photos")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("format_name", formats.FORMATS)
def test_export_tests_and_logs_the_file(trained, format_name):
    result = steps.export(format=format_name)
    assert result["test_accuracy"] == result["module_test_accuracy"] == trained.result["test_accuracy"] == 1
    path, run = Path(result["path"]), trained.client.get_run(result["run_id"])
    assert path.parent == Path.cwd() and path.stat().st_size == result["size_bytes"]
    logged_path = trained.client.download_artifacts(result["run_id"], f"model{path.suffix}", ".")
    assert Path(logged_path).read_bytes() == path.read_bytes()
    for name in "test_accuracy", "size_bytes", "ram_bytes", "latency_ms":
        assert run.data.metrics[name] == result[name] > 0
    assert (run.info.status, run.data.tags["eblock.model_uri"]) == ("FINISHED", trained.result["model_uri"])
    assert result["run_id"] in trained.client.get_run(trained.result["run_id"]).data.tags["mlflow.note.content"]


def test_command_writes_a_c_header(trained):
    arguments = ["export", trained.result["run_id"], "--out", "model.h", "--fine-tune-steps", "2", "--json"]
    result = json.loads(CliRunner().invoke(cli.app, arguments, catch_exceptions=False).stdout)
    header = Path("model.h").read_text()
    assert result["format"] == "tflite-int8"
    assert f"MODEL_ARENA_BYTES {result['ram_bytes']}\n" in header and f"model_data[{result['size_bytes']}]" in header


def test_documented_examples_label_a_photo(trained, capsys):
    steps.export(out="model.onnx")
    steps.export(format="tflite-int8", out="model.tflite")
    Image.open(trained.photos / "red" / "2.png").resize((50, 40)).save("photo.jpg")
    capsys.readouterr()
    for example in EXAMPLES:
        exec(example, {})
    assert capsys.readouterr().out.split() == ["red", "red", "2"]


def test_downloaded_model_finds_its_data(trained):
    directory = mlflow.artifacts.download_artifacts(trained.result["model_uri"], dst_path="model")
    assert steps.export(directory, format="onnx-int8")["test_accuracy"] == 1


def test_weights_file_alone_needs_data_for_int8(trained):
    directory = mlflow.artifacts.download_artifacts(trained.result["model_uri"], dst_path="model")
    weights = shutil.copy(Path(directory) / "weights.safetensors", "copy.safetensors")
    with pytest.raises(InputError, match="needs images to calibrate"):
        steps.export(weights, format="tflite-int8")
    assert steps.export(weights, format="tflite-int8", data=trained.photos)["test_accuracy"] == 1


def test_version_1_model_exports_untested_without_its_data(trained):
    result = steps.export(VERSION_1_MODEL, out="old.tflite")
    assert result["test_accuracy"] is None and Path("old.tflite").stat().st_size == result["size_bytes"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "coreml"}, "--format must be one of onnx, onnx-int8, tflite, tflite-int8"),
        ({"out": "photo.jpg"}, "must end in .onnx"),
        ({"format": "onnx-int8", "out": "model.h"}, "must end in .onnx"),
        ({"out": "absent/model.onnx"}, "existing directory"),
        ({"fine_tune_steps": 5}, "only to the int8 formats"),
        ({"format": "onnx-int8", "fine_tune_steps": -1}, "from 0 to 100,000"),
        ({"data": "digits"}, "the model's 3 classes"),
    ],
)
def test_invalid_option_is_refused_before_a_file_is_written(trained, options, message):
    with pytest.raises(InputError, match=message):
        steps.export(**options)
    assert not list(Path().iterdir())


def test_missing_runtime_names_its_extra(trained, monkeypatch):
    monkeypatch.setitem(formats.REQUIRED_MODULES, "tflite", ("absent_runtime",))
    with pytest.raises(InputError, match=r'pip install "\.\[tflite\]"'):
        steps.export(format="tflite")
