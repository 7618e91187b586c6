"""A step acts on what the user last worked on and names it, or else refuses."""

import os
import shutil

import pytest

from pipeline import data, steps
from pipeline.errors import InputError
from tests.support import find_runs, interrupt_call, make_small_settings, write_image_classes

SHORT = make_small_settings("search.generations=1 finalists.count=0")


@pytest.fixture
def fruit(tmp_path):
    return write_image_classes(tmp_path / "fruit", "apple", "pear")


def interrupt_data_preparation(monkeypatch, step, **options):
    interrupt_call(monkeypatch, data, "prepare")
    with pytest.raises(KeyboardInterrupt):
        step(**options)


def test_after_an_interrupted_run_on_other_data_every_default_is_refused(client, fruit, monkeypatch):
    old = steps.run(set=SHORT | {"retrain.baselines": "[]"})
    interrupt_data_preparation(monkeypatch, steps.run, data=fruit, set=SHORT)
    new_id = find_runs(client, "run")[-1].info.run_id
    with pytest.raises(InputError, match=f"search fruit.*eblock run --resume {new_id}.*{old['retrain_run_id']}"):
        steps.predict("latest", fruit)
    for step in (steps.retrain, steps.report, steps.audit):
        with pytest.raises(InputError, match=r"search fruit|logged no history"):
            step()
    with pytest.raises(InputError, match=r"search fruit.*has no checkpoint"):
        steps.search(resume="latest")


def test_run_resume_before_the_first_bank_restarts_the_interrupted_command(client, fruit, monkeypatch):
    steps.search(set=SHORT)
    interrupt_data_preparation(monkeypatch, steps.run, data=fruit, set=SHORT | {"retrain.baselines": "[]"})
    result = steps.run(resume="latest")
    assert (result["classes"], result["generations"]) == (["apple", "pear"], 1)


def test_the_default_data_includes_a_class_added_since_it_was_prepared(client, fruit, capsys):
    snapshot_id = steps.prepare_data(data=fruit, set="data.image_size=6")["run_id"]
    write_image_classes(fruit, "plum")
    result = steps.search(set=SHORT)
    assert result["classes"] == ["apple", "pear", "plum"] and f"{fruit} has changed" in capsys.readouterr().err
    assert client.get_run(result["run_id"]).data.params["data.image_size"] == "6"
    assert steps.prepare_data(data=snapshot_id)["classes"] == ["apple", "pear"]


def test_a_warm_start_without_data_includes_a_class_added_since(client, fruit):
    steps.search(data=fruit, set=SHORT)
    write_image_classes(fruit, "plum")
    assert steps.search(warm_start="latest", set=SHORT)["classes"] == ["apple", "pear", "plum"]


def test_the_default_data_is_the_stored_copy_if_its_source_is_gone(client, fruit, capsys):
    digest = steps.prepare_data(data=fruit)["digest"]
    shutil.rmtree(fruit)
    assert steps.prepare_data()["digest"] == digest and "its stored copy is used" in capsys.readouterr().err


def test_the_default_data_is_that_of_an_interrupted_preparation(client, fruit, monkeypatch):
    steps.prepare_data(data="digits")
    interrupt_data_preparation(monkeypatch, steps.prepare_data, data=fruit)
    assert steps.prepare_data()["classes"] == ["apple", "pear"]


def test_the_default_data_follows_a_resume_of_an_older_search(client, fruit):
    search_id = steps.search(data=fruit, set=SHORT)["run_id"]
    steps.prepare_data(data="digits")
    steps.search(resume=search_id)
    assert steps.prepare_data()["classes"] == ["apple", "pear"]


def test_the_latest_search_is_named_and_is_neither_rejected_nor_another_users(client, capsys):
    own_id = steps.search(set=SHORT)["run_id"]
    client.set_tag(steps.search(set=SHORT, seed=1)["run_id"], "mlflow.user", "someone-else")
    with pytest.raises(InputError, match="no such path"):
        steps.search(data="absent")
    assert steps.report()["search_run_id"] == own_id and f"Latest search: {own_id}" in capsys.readouterr().err


def test_nested_steps_use_the_launchers_experiment_whatever_the_environment_names(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", f"other-{client.experiment_id}")
    monkeypatch.setenv("MLFLOW_RUN_ID", client.create_run(client.experiment_id).info.run_id)
    steps.search(set=SHORT)
    assert [len(find_runs(client, step)) for step in ("search", "prepare-data")] == [1, 1]
    assert client.get_experiment_by_name(f"other-{client.experiment_id}") is None and "MLFLOW_RUN_ID" not in os.environ


def test_a_deleted_experiment_is_an_input_error_that_says_how_to_restore_it(client):
    client.delete_experiment(client.experiment_id)
    with pytest.raises(
        InputError, match=f"is deleted. Restore it with `mlflow experiments restore -x {client.experiment_id}`"
    ):
        steps.prepare_data(data="digits")
