"""The `mobile` space through whole searches and steps."""

from pathlib import Path

import mlflow
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from pipeline import steps
from pipeline.architecture import get_backbone
from pipeline.data import prepare
from pipeline.models.pretrained import load_pretrained_weights
from pipeline.models.resizing import resize_images
from pipeline.records.evaluation import EvaluationResult
from pipeline.search import Search, create_search
from pipeline.settings import DataSettings, SettingsOverrides
from pipeline.storage.bank import read_bank
from pipeline.tracking.searches import format_winner
from pipeline.training.executor import create_local_executor
from tests.backbones import write_timm_weights
from tests.support import are_tensors_equal

SMALL = "mobilenetv3_small_050"
SETTINGS = (
    "space.kind=mobile space.resolutions=12,32 budget.macs=2M precision=fp32 search.generations=3 search.children=4"
    " search.population=4 search.steps=2 search.warmup=1 search.batch_size=8 search.score_images=32 finalists.count=3"
    " finalists.steps=2 retrain.steps=3 retrain.batch_size=8 retrain.seeds=1 audit.steps=1 audit.children=4"
)


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    return write_timm_weights(SMALL, tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """Horizontal and vertical stripes, with enough validation images for finalists."""
    random, labels = np.random.default_rng(0), np.arange(280) % 2
    images = random.integers(0, 128, (280, 16, 16, 3)) + 127 * (np.arange(16) // 2 % 2)[:, None]
    images = np.where(labels[:, None, None, None], images, images.swapaxes(1, 2)).astype(np.uint8)
    path, bounds = (
        tmp_path_factory.mktemp("data") / "stripes.npz",
        {"train": (0, 140), "val": (140, 240), "test": (240, 280)},
    )
    np.savez(
        path,
        **{
            f"{x}_{name}": array[slice(*rows)]
            for name, rows in bounds.items()
            for x, array in (("x", images), ("y", labels))
        },
    )
    return path


def create_mobile_search(data_path, changes):
    values = dict(word.split("=") for word in f"{SETTINGS} {changes}".split())
    settings = SettingsOverrides.read(set=values).resolve_settings("cpu")
    data = prepare(data_path, settings.data)
    return create_search(settings, data, create_local_executor(data, settings))


@pytest.mark.parametrize(
    ("strategy", "evaluator"),
    [("guided", "probe"), ("regularized", "bank"), ("genetic", "bank-in-turn"), ("random", "scratch")],
)
def test_a_search_resumes_exactly_without_its_weights_file(strategy, evaluator, stripes, tmp_path):
    path = write_timm_weights(SMALL, tmp_path)
    changes = f"space.pretrained={path} search.strategy={strategy} search.evaluator={evaluator} search.generations=2"
    expected, search = (create_mobile_search(stripes, changes) for _ in range(2))
    path.unlink()
    list(expected.run())
    next(filter(None, search.run()))
    next(search.run())
    search.write_checkpoint(tmp_path / "bank")
    search = Search(read_bank(tmp_path / "bank"), search.executor)
    list(search.run())
    assert search.state.history == expected.state.history
    assert SMALL in {get_backbone(search.evaluator.decode_child(child)) for child in search.state.history}
    assert are_tensors_equal(search.bank.get_entries(), expected.bank.get_entries())


def test_finalists_come_from_different_families_and_include_a_scratch_network(stripes, weights_path):
    search = create_mobile_search(stripes, f"space.pretrained={weights_path} finalists.count=5")
    list(search.run())
    finalists = [child for child in search.state.history if child.finalist_accuracy is not None]
    families = {search.space.get_family(child.chromosome) for child in finalists}
    assert len(families) >= 3 and "scratch" in families and search.state.best_founder is not None


def test_progress_advances_while_the_probe_trains_nothing(stripes, weights_path):
    search = create_mobile_search(stripes, f"space.pretrained={weights_path} search.generations=1 finalists.count=0")
    progress = [search.get_progress() for _ in search.run()]
    assert [completed / total for completed, total in progress[:4]] == [0.25, 0.5, 0.75, 1]


def test_without_a_network_the_search_reports_once_and_trains_from_scratch(
    client, stripes, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    result = steps.search(data=stripes, set=SETTINGS.replace("generations=3", "generations=1"))
    messages = capsys.readouterr().err
    assert messages.count("Searching from scratch.") == 1 and "Profile: cpu-scratch." in messages
    assert result["chromosome"].startswith("scratch,")


def test_run_compares_with_mobilenet_and_needs_only_the_bank_afterwards(client, stripes, tmp_path):
    path = write_timm_weights(SMALL, tmp_path)
    result = steps.run(data=stripes, set=f"{SETTINGS} space.pretrained={path}", out=tmp_path / "report.html")
    assert result["networks"][1]["chromosome"] == f"{SMALL},32" and "verdict" in result["networks"][1]
    assert f"{SMALL} at 32 px" in (tmp_path / "report.html").read_text()
    stem = f"{SMALL}_stem.operator.weight"
    expected = load_pretrained_weights([str(path)], 3).tensors[stem]
    path.unlink()
    assert len(steps.audit()["children"]) == 4
    retrained = steps.retrain(
        search=result["search_run_id"], chromosome=f"{SMALL},32", set="retrain.learning_rate=1e-9"
    )
    model = steps.load_model(retrained["model_uri"])
    torch.testing.assert_close(model.network.state_dict()[stem], expected)
    assert model.metadata.backbone.name == path.name


def test_a_downloaded_backbone_is_fine_tuned_and_exported_at_its_own_resolution(client, stripes, tmp_path):
    settings = "retrain.steps=30 retrain.batch_size=16 retrain.seeds=1 retrain.crop=1"
    result = steps.retrain(chromosome=f"{SMALL},48", data=stripes, set=settings, onnx=True)
    directory = Path(mlflow.artifacts.download_artifacts(result["model_uri"], dst_path=tmp_path / "model"))
    model, (images, labels) = mlflow.pyfunc.load_model(directory), prepare(stripes, DataSettings()).split("test")
    assert model.metadata.metadata["backbone"] == {"name": f"{SMALL}.lamb_in1k", "license": "apache-2.0"}
    probabilities = model.predict(np.array(images))
    assert (probabilities.argmax(1) == labels).mean() == result["test_accuracy"] > 0.9
    Image.fromarray(images[0]).save(tmp_path / "image.png")
    assert steps.predict(directory, tmp_path / "image.png")["predictions"][0]["label"] == str(labels[0])
    resized = resize_images(torch.tensor(images), (48, 48)).contiguous()
    (exported,) = onnxruntime.InferenceSession(directory / "model.onnx").run(None, {"images": resized.numpy()})
    np.testing.assert_allclose(exported, steps.load_model(directory)(resized).detach(), atol=1e-4)


@pytest.mark.parametrize(("lead", "founder_wins"), [(0.2, True), (0.3, False)])
def test_a_mutant_replaces_the_best_founder_only_with_a_lead_beyond_the_probes_noise(
    stripes, weights_path, monkeypatch, lead, founder_wins
):
    search = create_mobile_search(stripes, f"space.pretrained={weights_path} search.generations=4 finalists.count=0")
    founders = set(map(search.space.decode_chromosome, search.founders))
    monkeypatch.setattr(
        "pipeline.search.evaluators.probe.probe_network",
        lambda _, network, *__: EvaluationResult(0.4 + lead * (network not in founders)),
    )
    list(search.run())
    assert max(child.fitness for child in search.state.history) == 0.4 + lead
    assert (
        (search.state.winner == search.state.best_founder) == founder_wins == ("noise" in format_winner(search.state))
    )
