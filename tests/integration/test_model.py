"""The interfaces of logged models, on one shared retraining."""

import base64
import shutil
import string
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import requests
import torch
from mlflow.exceptions import MlflowException
from PIL import Image

from pipeline import steps
from pipeline.data import load_images, prepare
from pipeline.errors import InputError
from pipeline.export.classifier import load_classifier
from pipeline.settings import DataSettings
from pipeline.tracking import model_directory
from pipeline.tracking.models import check_model_name, log_model, register_model
from pipeline.tracking.runs import open_step_run
from tests.classifiers import CLASSES, VERSION_1_MODEL, compute_probabilities, make_images
from tests.support import Command, find_free_port, find_runs, is_port_open, wait_until

SETTINGS = "data.image_size=9 retrain.steps=40 retrain.seeds=1 space.growth=4"
PREDICT_WITHOUT_PACKAGE = """
import sys; sys.modules["pipeline"] = None
import pathlib, mlflow, numpy as np
np.save(sys.argv[3], mlflow.pyfunc.load_model(sys.argv[1]).predict([pathlib.Path(sys.argv[2]).read_bytes()]))
"""


@pytest.fixture(scope="module")
def trained(database, tmp_path_factory):
    """A retraining on photos of several sizes. Its experiment stays active for the whole module."""
    root, random = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    photos = root / "photos"
    for index in range(90):
        pixels = random.integers(0, 200, (20 + index % 7, 25, 3), np.uint8)
        pixels[..., index % 3] += 20
        (photos / CLASSES[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(photos / CLASSES[index % 3] / f"{index}.png")
    client = mlflow.MlflowClient(database)
    experiment = client.create_experiment(uuid.uuid4().hex, str(root / "artifacts"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment)
        name = f"cat or dog {experiment}"
        result = steps.retrain(chromosome="2,7", data=photos, set=SETTINGS, onnx=True, register=name)
        data = prepare(str(photos), DataSettings(image_size=9))
        images, labels = data.split("test")
        classifier, paths = steps.load_model(result["model_uri"]), sorted(photos.glob("*/*.png"))
        yield SimpleNamespace(
            client=client,
            result=result,
            directory=Path(mlflow.artifacts.download_artifacts(result["registered_uri"], dst_path=root / "model")),
            data=data,
            images=images,
            labels=labels,
            probabilities=compute_probabilities(classifier, images),
            photos=photos,
            paths=paths,
            file_probabilities=compute_probabilities(classifier, load_images(paths, data.preprocessing)),
        )


@pytest.fixture(scope="module")
def pyfunc_model(trained):
    return mlflow.pyfunc.load_model(trained.result["registered_uri"])


@pytest.fixture(scope="module")
def post_request(trained):
    port = find_free_port()
    arguments = ["-m", str(trained.directory), "--env-manager", "local", "--port", str(port)]
    with Command("mlflow", "models", "serve", *arguments):
        wait_until(lambda: is_port_open(port))
        yield lambda **body: requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=120)


@pytest.fixture(scope="module")
def second_model(trained, tmp_path_factory):
    """Another network, logged as `top2` by a run whose headline accuracy is 0.25."""
    experiment = trained.client.create_experiment(uuid.uuid4().hex, str(tmp_path_factory.mktemp("artifacts")))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment)
        with open_step_run("retrain") as run:
            run.start_run("two networks")
            run.log_metrics({"test_accuracy": 0.25})
            uri = log_model(run, "top2", load_classifier(VERSION_1_MODEL), {"top2.test_accuracy": 0.5}, onnx=False)
    return SimpleNamespace(uri=uri, run=run)


def get_logged_model(trained, uri):
    return trained.client.get_logged_model(uri.removeprefix("models:/"))


def test_module_gives_reported_accuracy(trained):
    assert (trained.probabilities.argmax(1) == trained.labels).mean() == trained.result["test_accuracy"] > 0.5
    np.testing.assert_allclose(trained.probabilities.sum(1), 1, atol=1e-5)


def test_loaded_module_is_trainable(trained):
    module = steps.load_model(trained.result["model_uri"]).train()
    logits = module.logits(torch.tensor(trained.images))
    torch.nn.functional.cross_entropy(logits, torch.tensor(trained.labels)).backward()
    assert all(parameter.grad is not None for parameter in module.parameters())


def test_pyfunc_metadata_describes_model(trained, pyfunc_model):
    expected = {
        "classes": list(CLASSES),
        "chromosome": "2,7",
        "mean": list(trained.data.mean),
        "std": list(trained.data.std),
        "preprocessing": trained.data.preprocessing,
        "data_name": "photos",
    }
    assert {key: pyfunc_model.metadata.metadata[key] for key in expected} == expected


@pytest.mark.parametrize("batch_size", [1, 7])
def test_pyfunc_predicts_uint8_array(trained, pyfunc_model, batch_size):
    probabilities = pyfunc_model.predict(trained.images[:batch_size])
    np.testing.assert_allclose(probabilities, trained.probabilities[:batch_size], atol=1e-5)


@pytest.mark.parametrize("container", [list, pd.Series, pd.DataFrame])
def test_pyfunc_predicts_encoded_files(trained, pyfunc_model, container):
    probabilities = pyfunc_model.predict(container([path.read_bytes() for path in trained.paths]))
    np.testing.assert_allclose(probabilities, trained.file_probabilities, atol=1e-5)


def test_pyfunc_rejects_unit_range_pixels(trained, pyfunc_model):
    with pytest.raises(MlflowException, match="floats from 0 to 1"):
        pyfunc_model.predict(trained.images / 255)


def test_pyfunc_loads_without_package(trained, tmp_path):
    arguments = trained.result["model_uri"], trained.paths[0], tmp_path / "output.npy"
    subprocess.run([sys.executable, "-c", PREDICT_WITHOUT_PACKAGE, *arguments], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "output.npy"), trained.file_probabilities[:1], atol=1e-5)


def test_two_models_load_in_one_process(trained, pyfunc_model, second_model):
    other, images = mlflow.pyfunc.load_model(second_model.uri), make_images((4, 4, 3), 3)
    expected = compute_probabilities(load_classifier(VERSION_1_MODEL), images)
    np.testing.assert_allclose(other.predict(images), expected, atol=1e-5)
    np.testing.assert_allclose(pyfunc_model.predict(trained.images), trained.probabilities, atol=1e-5)


def test_models_with_different_sources_use_their_own(trained, pyfunc_model, tmp_path, monkeypatch):
    package = shutil.copytree(Path(model_directory.__file__).parents[1], tmp_path / "pipeline")
    serving = package / "export" / "serving.py"
    serving.write_text(serving.read_text().replace("non-empty list", "modified message"))
    monkeypatch.setattr(model_directory, "__file__", str(package / "tracking" / "model_directory.py"))
    model_directory.save_model_directory(load_classifier(VERSION_1_MODEL), tmp_path / "model", onnx=False)
    for model, message in (mlflow.pyfunc.load_model(tmp_path / "model"), "modified"), (pyfunc_model, "non-empty"):
        with pytest.raises(MlflowException, match=message):
            model.predict([])


def test_pytorch_flavor_predicts(trained):
    module = mlflow.pytorch.load_model(trained.result["model_uri"])
    np.testing.assert_allclose(compute_probabilities(module, trained.images), trained.probabilities, atol=1e-5)


def test_onnx_file_predicts(trained):
    session = onnxruntime.InferenceSession(trained.directory / "model.onnx")
    np.testing.assert_allclose(session.run(None, {"images": trained.images})[0], trained.probabilities, atol=1e-4)


@pytest.mark.parametrize("key", ["inputs", "instances"])
def test_server_predicts_integer_pixels(trained, post_request, key):
    response = post_request(**{key: trained.images.tolist()})
    np.testing.assert_allclose(response.json()["predictions"], trained.probabilities, atol=1e-5)


def test_server_predicts_base64_files(trained, post_request):
    response = post_request(inputs=[base64.b64encode(path.read_bytes()).decode() for path in trained.paths])
    np.testing.assert_allclose(response.json()["predictions"], trained.file_probabilities, atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (np.full((1, 9, 9, 3), 0.5), "floats from 0 to 1"),
        (np.full((1, 9, 9, 3), 12.5), "12.5 is not an integer"),
        (np.full((1, 9, 9, 3), 300), "from 300 to 300"),
        (np.full((1, 3, 9, 9), 12), "shape is (3, 9, 9)"),
        (np.array(["rose.png"]), "base64"),
        (np.array(["AAAA"]), "not an image"),
    ],
)
def test_server_rejects_invalid_input(post_request, inputs, cause):
    response = post_request(inputs=inputs.tolist())
    assert response.status_code == 400
    assert cause in response.json()["message"]


@pytest.mark.parametrize("key", ["model_uri", "registered_uri", "run_id"])
def test_predict_resolves_model_reference(trained, key):
    result = steps.predict(trained.result[key], trained.photos)
    assert result["model_uri"] == trained.result["model_uri" if key == "run_id" else key]
    assert [row["label"] for row in result["predictions"]] == [CLASSES[i] for i in trained.file_probabilities.argmax(1)]


def test_predict_latest_identifies_model(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(VERSION_1_MODEL, "latest")
    result = steps.predict("latest", trained.paths[0])
    assert (result["model_uri"], result["data_name"]) == (trained.result["model_uri"], "photos")


def test_predict_latest_rejects_unfinished_retraining(trained, client, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    steps.retrain(chromosome="2,7", data=trained.photos, set=SETTINGS)
    monkeypatch.setattr("pipeline.tracking.models.save_model_directory", interrupt)
    with pytest.raises(KeyboardInterrupt):
        steps.retrain(chromosome="2,2", data=trained.photos, set=SETTINGS)
    with pytest.raises(InputError, match=f"--resume {find_runs(client, 'retrain')[-1].info.run_id}"):
        steps.predict("latest", trained.paths[0])


def test_predict_reads_only_weights_file(trained, tmp_path):
    shutil.copy(trained.directory / "weights.safetensors", tmp_path)
    rows = steps.predict(tmp_path, trained.paths)["predictions"]
    np.testing.assert_allclose([row["probability"] for row in rows], trained.file_probabilities.max(1), atol=1e-5)


def test_predict_rejects_unknown_model(trained):
    with pytest.raises(InputError, match="There is no model"):
        steps.predict("models:/absent/1", trained.photos)


def test_model_name_identifies_data_and_network(trained):
    name = get_logged_model(trained, trained.result["model_uri"]).name
    assert name == f"photos model, {trained.result['param_count']:,} parameters ({trained.result['run_id'][:6]})"


def test_models_have_unprefixed_metrics(trained, second_model):
    for uri, accuracy in (trained.result["model_uri"], trained.result["test_accuracy"]), (second_model.uri, 0.5):
        assert {metric.key: metric.value for metric in get_logged_model(trained, uri).metrics}[
            "test_accuracy"
        ] == accuracy


def test_second_model_preserves_headline_metrics(trained, second_model):
    run_id = second_model.run.id
    assert trained.client.get_run(run_id).data.metrics == {"test_accuracy": 0.25, "top2.test_accuracy": 0.5}
    assert len(trained.client.get_metric_history(run_id, "test_accuracy")) == 1


@pytest.mark.parametrize(
    "name", [*(f"a{character}b" for character in "/:?#@\t\n\udc80"), "", " ", ".", "..a", "a" * 257]
)
def test_unloadable_registered_name_is_rejected_before_training(client, name):
    with pytest.raises(InputError, match="--register"):
        steps.retrain(chromosome="2,7", data="digits", register=name)
    assert not find_runs(client, "retrain")


def test_accepted_registered_name_loads(second_model):
    name = f" 猫%20{''.join(sorted(set(string.punctuation) - set('/:?#@')))} ".ljust(256, "a")
    check_model_name(name)
    uri = register_model(second_model.run.store, second_model.uri, name)
    assert mlflow.pyfunc.load_model(uri).metadata.metadata["classes"] == ["0", "1", "2"]
