"""A default store whose directory is moved or copied."""

import shutil
import sqlite3
from contextlib import closing

import mlflow
import pytest

from pipeline import steps
from pipeline.tracking.store import TrackingStore
from tests.support import make_small_settings


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A store with a registered model, and the directory in which it was written, which no longer exists."""
    origin = tmp_path_factory.mktemp("relocation") / "first project"
    origin.mkdir()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(origin)
        steps.run(register="digits", set=make_small_settings("retrain.baselines=[]"))
    return origin.rename(origin.with_name("template")), origin


@pytest.fixture
def original(template):
    shutil.copytree(*template)
    yield template[1]
    shutil.rmtree(template[1], ignore_errors=True)


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def dump_database(directory):
    with closing(sqlite3.connect(directory / "mlflow.db")) as connection:
        return "\n".join(connection.iterdump())


def test_a_moved_store_serves_its_models_and_resumes_its_search(original, tmp_path, monkeypatch):
    monkeypatch.chdir(original.rename(tmp_path / "renamed"))
    for model in ("latest", "models:/digits/1"):
        assert steps.load_model(model) is not None
    run_id = steps.search(resume="latest", set="search.generations=4")["run_id"]
    assert (tmp_path / "renamed/mlruns/0" / run_id / "artifacts/bank/generation-000004.safetensors").is_file()
    assert not original.exists() and str(original) not in dump_database(tmp_path / "renamed")


def test_a_copied_store_does_not_write_into_the_original(original, tmp_path, monkeypatch):
    files = list_files(original)
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))
    steps.search(resume="latest", set="search.generations=4")
    assert list_files(original) == files and str(original) not in dump_database(tmp_path / "copy")


def test_a_database_copied_alone_reads_old_artifacts_from_the_original_and_writes_new_ones_beside_itself(
    original, tmp_path, monkeypatch
):
    files = list_files(original)
    shutil.copy(original / "mlflow.db", tmp_path)
    monkeypatch.chdir(tmp_path)
    run_id = steps.search(resume="latest", set="search.generations=4")["run_id"]
    assert list_files(original) == files and (tmp_path / "mlruns/0" / run_id).is_dir()


def test_the_run_that_mlflow_run_created_in_a_moved_store_is_relocated_too(original, tmp_path, monkeypatch):
    monkeypatch.chdir(original.rename(tmp_path / "renamed"))
    run_id = mlflow.MlflowClient().create_run("0").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    assert steps.report()["report"] == str(tmp_path / "renamed/mlruns/0" / run_id / "artifacts/report.html")


def test_a_database_whose_artifacts_were_always_elsewhere_is_not_changed(original, tmp_path, monkeypatch):
    (original / "mlflow.db").rename(tmp_path / "mlflow.db")
    before = dump_database(tmp_path)
    monkeypatch.chdir(tmp_path)
    TrackingStore()
    assert dump_database(tmp_path) == before
