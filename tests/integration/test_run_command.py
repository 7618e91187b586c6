"""`run`, and resuming it in each of its steps."""

import pytest

from pipeline import steps
from pipeline.experiments.retraining import Retraining
from pipeline.steps import _run
from tests.support import find_runs, interrupt_call, make_small_settings

STEPS = ("run", "prepare-data", "search", "retrain", "report")


def count_runs(client):
    return [len(find_runs(client, step)) for step in STEPS]


def test_resume_continues_the_retraining_with_the_stored_options_and_repeats_no_finished_step(
    client, monkeypatch, tmp_path, capsys
):
    name, get_progress = f"model-{client.experiment_id}", Retraining.get_progress
    interrupt_call(monkeypatch, Retraining, "get_progress", lambda task: get_progress(task)[0] >= 5)
    with pytest.raises(KeyboardInterrupt):
        steps.run(register=name, out="page.html", set=make_small_settings())
    (main_run,), (interrupted,) = find_runs(client, "run"), find_runs(client, "retrain")
    assert capsys.readouterr().err.splitlines()[-1] == f"To resume: eblock run --resume {main_run.info.run_id}"

    interrupt_call(monkeypatch, _run, "report")
    with pytest.raises(KeyboardInterrupt):
        steps.run(resume="latest")
    resumed = find_runs(client, "retrain")[1]
    assert resumed.data.tags["eblock.resumed_from"] == interrupted.info.run_id
    assert client.list_artifacts(resumed.info.run_id, "checkpoint")[0].path > "checkpoint/step-0000000004"

    result = steps.run(resume=main_run.info.run_id, register=name, set=make_small_settings())
    assert count_runs(client) == [3, 1, 1, 2, 1]
    assert result["registered_uri"] == f"models:/{name}/1" and result["retrain_run_id"] == resumed.info.run_id
    assert "DenseNet-BC" in (tmp_path / "page.html").read_text()
    assert steps.report()["search_run_id"] == result["search_run_id"]


def test_resume_with_more_generations_retrains_anew(client):
    first = steps.run(set=make_small_settings("retrain.baselines=[]"))
    assert count_runs(client) == [1] * 5
    extended = steps.run(resume="latest", set="search.generations=4")
    assert extended["generations"] == 4 and extended["model_uri"] != first["model_uri"]
    assert "eblock.resumed_from" not in client.get_run(extended["retrain_run_id"]).data.tags
