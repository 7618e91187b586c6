"""Bad input is refused before any training, and changes nothing. All cases share one search."""

import uuid
from types import SimpleNamespace

import mlflow
import pytest

from pipeline import steps
from pipeline.errors import InputError
from tests.support import download_last_checkpoint, make_small_settings, write_image_classes


@pytest.fixture(scope="module")
def shared(database, tmp_path_factory):
    directory, client = tmp_path_factory.mktemp("refusals"), mlflow.MlflowClient(database)
    experiment_id = client.create_experiment(uuid.uuid4().hex, str(directory / "artifacts"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment_id)
        monkeypatch.chdir(directory)
        search = steps.search(set=make_small_settings())
        bank = download_last_checkpoint(client, search["run_id"])
        (directory / "truncated.safetensors").write_bytes(bank.read_bytes()[:5000])
        write_image_classes(directory / "photos", "cat", "dog")
        yield SimpleNamespace(
            run_ids={"SEARCH": search["run_id"], "CHILD": search["child_run_id"]},
            list_statuses=lambda: {run.info.run_id: run.info.status for run in client.search_runs([experiment_id])},
        )


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        ("search", {"set": "search.generatons=2"}, "Did you mean search.generations"),
        ("search", {"set": "budget.macs=10"}, "the smallest possible is"),
        ("search", {"minutes": -1}, "--minutes must be"),
        ("search", {"workers": 0}, "--workers must be"),
        ("search", {"resume": "f" * 32}, "There is no run"),
        ("search", {"resume": "nowhere.safetensors"}, "There is no run or checkpoint"),
        ("search", {"resume": "truncated.safetensors"}, "truncated.safetensors is (cut off|truncated)"),
        ("search", {"resume": "latest", "data": "photos"}, "used the data digits .* and photos"),
        ("search", {"resume": "latest", "set": "space.kind=ops"}, "space.kind is elastic"),
        ("search", {"resume": "latest", "warm_start": "latest"}, "not both"),
        ("search", {"warm_start": "latest", "set": "space.kind=ops"}, "bank is of the elastic space"),
        ("search", {"data": "SEARCH"}, "not a prepare-data run"),
        ("retrain", {"chromosome": "5,99"}, "operation 99"),
        ("retrain", {"search": "x' or 1=1"}, "There is no run"),
        ("retrain", {"search": "CHILD"}, "is a child run"),
        ("retrain", {"child": "SEARCH"}, "not a child"),
        ("retrain", {"top": 99}, "--top must be from 1 to 6"),
        ("retrain", {"resume": "latest"}, "You have no retrain run"),
        ("run", {"out": "absent/report.html"}, "--out must name"),
        ("run", {"set": "serch.steps=1"}, "Did you mean search.steps"),
        ("run", {"resume": "CHILD"}, "is a child run"),
        ("run", {"resume": "latest", "data": "photos"}, "used the data digits .* and photos"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_run(shared, step, options, message):
    statuses = shared.list_statuses()
    with pytest.raises(InputError, match=message):
        getattr(steps, step)(**{name: shared.run_ids.get(value, value) for name, value in options.items()})
    assert shared.list_statuses() == statuses
