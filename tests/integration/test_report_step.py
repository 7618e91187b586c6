"""The `report` step on real runs. Its commands go through `sh`, which hands each program's arguments back."""

import csv
import json
import os
import subprocess
from pathlib import Path

import mlflow.cli
import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image
from typer.testing import CliRunner as TyperRunner

from pipeline import steps
from pipeline.cli import app
from pipeline.data import prepare
from pipeline.settings import DataSettings
from tests.reports import Page
from tests.support import EBLOCK, ROOT, Command, find_runs, make_small_settings

SOURCE = Path('my $HOME\'s "photos"')
CLASSES = ("<b>red", "it's green")
CSV_FILES = ("splits.csv", "mistakes.csv")
# Each function prints its name and arguments, then an empty word.
SHELL_FUNCTIONS = "".join(f"{name}() {{ printf '%s\\0' {name} \"$@\" ''; }}\n" for name in ("eblock", "mlflow"))


def run_command(command):
    """Let `sh` parse `command`, run its programs in this process, and return the last one's output."""
    script = f'{SHELL_FUNCTIONS}{command} && printf %s "$MLFLOW_TRACKING_URI"'
    *calls, uri = subprocess.check_output(["sh", "-c", script], text=True).split("\0\0")
    assert uri == os.environ["MLFLOW_TRACKING_URI"]
    output = ""
    for program, *arguments in (call.split("\0") for call in calls):
        runner, cli = (TyperRunner(), app) if program == "eblock" else (CliRunner(), mlflow.cli.cli)
        result = runner.invoke(cli, arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{command}\n{result.output}"
        output = result.stdout
    return output


def read_report(**options):
    result = steps.report(out="report.html", **options)
    return result, Page(Path("report.html").read_text())


def read_csv(name):
    return list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))


@pytest.fixture
def photos(client):
    random = np.random.default_rng(0)
    for name in CLASSES:
        (SOURCE / name).mkdir(parents=True)
        for index in range(20):
            Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(SOURCE / name / f"a; {index}.png")
    return SOURCE


def test_every_printed_command_runs(photos):
    pytest.importorskip("onnx")
    search_id = steps.search(data=photos, set=make_small_settings("retrain.steps=3"))["run_id"]
    run_command(read_report()[1].commands[0])  # retrain the winner
    steps.prepare_data(data="digits")  # a command must not depend on the latest data
    result, page = read_report(search=search_id)
    assert len(page.commands) >= 9
    outputs = {command: run_command(command) for command in page.commands}
    assert str(photos) in outputs[page.find_command("eblock predict")]
    assert len(list(Path().glob("model-*/weights.safetensors"))) == 1
    assert read_csv("splits.csv") and read_csv("mistakes.csv")
    later_result, later_page = read_report(search=search_id)
    assert later_result["searches"][0]["model_uri"] != result["searches"][0]["model_uri"]
    assert "Means over seeds" in later_page.text and "Earlier retraining of the winner" in later_page.text


def test_predict_command_downloads_a_test_image_if_the_data_has_no_files(client):
    steps.search(data="digits", set=make_small_settings())
    steps.retrain()
    page = read_report()[1]
    (prediction,) = json.loads(run_command(page.find_command("eblock predict") + " --json"))["predictions"]
    expected = steps.predict("latest", prepare("digits", DataSettings()).split("test").images[0])["predictions"][0]
    assert prediction["probability"] == pytest.approx(expected["probability"])


def test_commands_with_worker_processes_match_the_python_api(photos):
    steps.search(data=photos, set=make_small_settings("search.generations=1"))
    steps.retrain()
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with Command(*EBLOCK, "predict", "latest", photos, "--json", env=environment) as command:
        assert command.read_result() == steps.predict("latest", photos)
    with Command(*EBLOCK, "report", "--out", "worker.html", "--json", env=environment) as command:
        worker_result = command.read_result()
    result, page = read_report()
    assert worker_result["searches"] == result["searches"]
    assert Path("worker.html").read_text().replace(worker_result["run_id"], result["run_id"]) == page.html


def test_report_agrees_with_the_newest_retraining_of_the_winner(client):
    search = steps.search(data="digits", set=make_small_settings())
    steps.retrain(set="retrain.steps=2")
    newest = steps.retrain(set="retrain.epochs=0.25 retrain.clip=none retrain.seeds=2")
    other = next(run for run in find_runs(client) if run.data.params["chromosome"] != search["chromosome"])
    steps.retrain(child=other.info.run_id)
    result, page = read_report()
    findings = result["searches"][0]
    assert (findings["model_uri"], findings["test_accuracy"]) == (newest["model_uri"], newest["test_accuracy"])
    assert f"The model: {newest['test_accuracy']:.2%} test accuracy" in page.text and "not the winner" in page.text
    assert "--set 'retrain.steps=20 retrain.clip=null retrain.seeds=2'" in page.find_command("--chromosome")


def test_artifacts_name_the_files_of_each_split_and_of_each_mistake(client, photos):
    steps.search(data=photos, set=make_small_settings())
    trained = steps.retrain()
    result, page = read_report()
    splits, mistakes = (read_csv(client.download_artifacts(result["run_id"], name)) for name in CSV_FILES)
    assert sorted(photos / row["file_name"] for row in splits) == sorted(photos.glob("*/*.png"))
    test_files = [photos / row["file_name"] for row in splits if row["split"] == "test"]
    predictions = steps.predict(trained["model_uri"], test_files)["predictions"]
    expected = {path for path, row in zip(test_files, predictions, strict=True) if row["label"] != path.parent.name}
    assert {photos / row["file_name"] for row in mistakes} == expected != set()
    assert all(row["file_name"] in page.text for row in splits)


def test_deleted_model_is_not_offered(client):
    steps.search(data="digits", set=make_small_settings())
    client.delete_logged_model(steps.retrain()["model_uri"].removeprefix("models:/"))
    result, page = read_report()
    assert result["searches"][0]["model_uri"] is None and "eblock predict" not in page.text


def test_leaks_appear_in_the_results_of_run_retrain_and_report(client):
    images, labels = np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3), np.uint8), np.arange(60) % 2
    np.savez("leaky.npz", x_train=images, y_train=labels, x_test=images[:20], y_test=labels[:20])
    result = steps.run(data="leaky.npz", set=make_small_settings("retrain.baselines=random"), out="report.html")
    assert [step["leaked_test_count"] for step in (result, steps.retrain(), steps.report())] == [20] * 3
    assert "20 of its 20 images also occur" in Page(Path("report.html").read_text()).text


def log_version_1_run(client, step, tags, path):
    tags = {"eblock.step": step, "eblock.state": "finished", "eblock.lineage": step} | tags
    run_id = client.create_run(client.experiment_id, tags=tags).info.run_id
    client.log_artifact(run_id, path)
    client.set_terminated(run_id)
    return run_id


def test_runs_in_format_version_1_give_a_report(client):
    fixtures = ROOT / "tests/fixtures/version-1"
    state = json.loads(pq.read_schema(fixtures / "history.parquet").metadata[b"state"])
    steps.prepare_data(data=fixtures / "data")
    search_id = log_version_1_run(client, "search", {}, fixtures / "history.parquet")
    model = client.create_logged_model(client.experiment_id)
    Path("MLmodel").write_text("metadata: {classes: [a, b, c]}")
    client.log_model_artifact(model.model_id, "MLmodel")
    tags = {"eblock.search": state["id"], "eblock.model_uri": model.model_uri}
    retrain_id = log_version_1_run(client, "retrain", tags, fixtures / "results.parquet")
    for key, value in state["settings"]["retrain"].items():
        if value is not None:
            client.log_param(retrain_id, f"retrain.{key}", value)
    result, page = read_report(search=search_id)
    expected = next(iter(json.loads((fixtures / "expected.json").read_text())["results"].values()))[0]
    assert result["searches"][0]["test_accuracy"] == pytest.approx(expected)
    assert "did not store file names" in page.text
