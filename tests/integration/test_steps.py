"""The steps through the Python API, on a real SQLite store."""

import itertools
import math
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from sqlalchemy import Engine, event

from pipeline import steps
from pipeline.engines.reference import ReferenceEngine
from pipeline.settings import SettingsOverrides
from pipeline.storage.bank import read_bank
from pipeline.tracking.children import ChildLogger
from pipeline.tracking.store import TrackingStore
from tests.support import (
    ROOT,
    are_tensors_equal,
    download_last_checkpoint,
    find_runs,
    list_births,
    make_small_settings,
    read_history_rows,
)

EARLY_BANK = "bank/generation-000001.safetensors"


@pytest.fixture
def noise(tmp_path):
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 256, (100, 6, 6, 3), np.uint8), np.arange(100) % 10 // 9
    np.savez(tmp_path / "noise.npz", x_train=images[:70], y_train=labels[:70], x_test=images[70:], y_test=labels[70:])
    return tmp_path / "noise.npz"


def get_tags(client, result):
    return client.get_run(result["run_id"]).data.tags


def read_last_bank(client, result):
    return read_bank(download_last_checkpoint(client, result["run_id"]))


def list_lineage_births(client, result):
    lineage = get_tags(client, result)["eblock.lineage"]
    children = (run.data.tags for run in find_runs(client) if run.data.tags["eblock.search"] == lineage)
    return sorted(int(tags["eblock.child"].partition("-")[0]) for tags in children)


def test_a_search_logs_its_data_children_curves_history_and_newest_banks(client):
    result = steps.search(set=make_small_settings("search.generations=5"))
    (search,), (data,), children = find_runs(client, "search"), find_runs(client, "prepare-data"), find_runs(client)
    assert search.info.run_id == result["run_id"] and search.data.tags["eblock.state"] == "finished"
    assert search.info.run_name == f"search digits, elastic, seed 0 ({result['run_id'][:6]})"
    assert search.data.tags["eblock.data_run"] == data.info.run_id
    assert search.inputs.dataset_inputs[0].dataset.digest == data.data.tags["eblock.digest"]
    rows = read_history_rows(client, result["run_id"])
    assert [row["birth"] for row in rows] == list_births(client) == list(range(10))
    for row, child in zip(rows, children, strict=True):
        assert child.data.tags["mlflow.parentRunId"] == result["run_id"] and child.info.status == "FINISHED"
        assert child.data.params["chromosome"] == row["chromosome"]
        for name in ("fitness", "final_fitness", "param_count", "macs", "generation"):
            assert child.data.metrics.get(name) == row[name]
    assert rows[result["birth"]]["chromosome"] == result["chromosome"]
    means = [point.value for point in client.get_metric_history(result["run_id"], "mean_fitness")]
    assert means == pytest.approx(np.reshape([row["fitness"] for row in rows], (5, 2)).mean(1))
    assert search.data.metrics["best_fitness"] == max(row["fitness"] for row in rows)
    banks = [entry.path for entry in client.list_artifacts(result["run_id"], "bank")]
    assert banks == [f"bank/generation-00000{generation}.safetensors" for generation in (3, 4, 5)]


def test_data_files_are_logged_once_for_each_digest(client, noise):
    first = steps.prepare_data(data=noise)
    steps.prepare_data(data="digits")
    again = steps.prepare_data(data=noise, seed=5)
    assert again["digest"] == first["digest"] and client.list_artifacts(again["run_id"]) == []
    assert get_tags(client, again)["eblock.data_run"] == first["run_id"]
    assert get_tags(client, steps.search(set=make_small_settings()))["eblock.data_run"] == first["run_id"]
    assert steps.prepare_data(set="data.split_seed=1")["digest"] != first["digest"]


def test_every_form_of_resume_links_to_its_source_and_logs_no_child_twice(client, tmp_path):
    source = steps.search(set=make_small_settings())
    source_id, name = source["run_id"], "bank/generation-000003.safetensors"
    ui_path = f"{client.get_run(source_id).info.artifact_uri}/{name}"
    downloaded_copy = shutil.copy(ui_path, tmp_path)
    for reference in (downloaded_copy, ui_path, Path(ui_path).as_uri(), f"runs:/{source_id}/{name}", source_id):
        resumed = steps.search(resume=reference)
        assert get_tags(client, resumed)["eblock.resumed_from"] == source_id
        assert read_history_rows(client, resumed["run_id"]) == read_history_rows(client, source_id)
    assert list_births(client) == list(range(6))


def test_an_older_bank_starts_a_branch_that_reaches_the_same_result(client):
    source = steps.search(set=make_small_settings("search.keep_banks=all"))
    assert len(client.list_artifacts(source["run_id"], "bank")) == 4
    branch = steps.search(resume=f"runs:/{source['run_id']}/{EARLY_BANK}")
    assert read_history_rows(client, branch["run_id"]) == read_history_rows(client, source["run_id"])
    assert are_tensors_equal(read_last_bank(client, branch).entries, read_last_bank(client, source).entries)
    assert get_tags(client, branch)["eblock.resumed_from"] == source["run_id"]


def test_a_branch_has_its_own_leaderboard_and_does_not_stand_for_its_source(client):
    source = steps.search(set=make_small_settings())
    client.set_tag(source["run_id"], "eblock.state", "interrupted")
    branch = steps.search(resume=f"runs:/{source['run_id']}/{EARLY_BANK}", set="search.steps=5 search.generations=4")
    assert list_lineage_births(client, source) == list(range(6))
    assert list_lineage_births(client, branch) == list(range(8))
    views = [
        key for key in client.get_experiment(client.experiment_id).tags if key.startswith("mlflow.sharedViewState")
    ]
    assert len(views) == 2
    assert TrackingStore().resolve_step_run("search", source["run_id"]).info.run_id == source["run_id"]


def test_an_interrupted_search_stands_for_its_resume_by_path(client):
    source_id = steps.search(set=make_small_settings())["run_id"]
    client.set_tag(source_id, "eblock.state", "interrupted")
    resumed = steps.search(resume=f"{client.get_run(source_id).info.artifact_uri}/bank")
    assert TrackingStore().resolve_step_run("search", source_id).info.run_id == resumed["run_id"]


def test_an_extended_search_ranks_on_the_new_bank_alone(client):
    first = steps.search(set=make_small_settings())
    rows = read_history_rows(client, steps.search(resume="latest", set="search.generations=9")["run_id"])
    assert list_births(client) == list(range(18))
    assert [row["fitness"] for row in rows[:6]] == [
        row["fitness"] for row in read_history_rows(client, first["run_id"])
    ]
    logged = [child.data.metrics.get("final_fitness", math.nan) for child in find_runs(client)]
    assert [None if math.isnan(value) else value for value in logged] == [row["final_fitness"] for row in rows]


def test_children_deleted_during_a_search_stay_deleted_and_do_not_fail_it(client, monkeypatch, capsys):
    update_standings = ChildLogger.update_standings

    def delete_children_first(logger, state):
        for child in find_runs(client):
            client.delete_run(child.info.run_id)
        update_standings(logger, state)

    with monkeypatch.context() as patch:
        patch.setattr(ChildLogger, "update_standings", delete_children_first)
        steps.search(set=make_small_settings())
    messages = capsys.readouterr().err
    assert messages.count("child runs are not updated") == 1 and "unavailable" not in messages
    steps.search(resume="latest", set="search.generations=4")
    assert list_births(client) == [6, 7]


def test_a_search_with_workers_records_them_and_logs_every_child(client):
    pytest.importorskip("ray")
    result = steps.search(workers=2, set=make_small_settings())
    assert read_last_bank(client, result).state.hardware.endswith(", 2 workers")
    assert list_births(client) == list(range(6))


def test_a_search_runs_if_the_cache_cannot_hold_its_checkpoints(client, monkeypatch, tmp_path):
    monkeypatch.setenv("EBLOCK_DATA_DIR", str(tmp_path))
    (tmp_path / "unsent").touch()  # unlike permission bits, a file also stops root
    assert read_last_bank(client, steps.search(set=make_small_settings())).state.winner is not None


def test_a_corrupt_newest_bank_is_named_and_the_previous_one_is_used(client, capsys, tmp_path):
    source = steps.search(set=make_small_settings())
    (newest,) = tmp_path.glob("artifacts/**/generation-000003.safetensors")
    newest.write_bytes(newest.read_bytes()[:-9] + b"corrupted")
    resumed = steps.search(resume=source["run_id"])
    assert "generation-000003.safetensors is " in capsys.readouterr().err
    assert read_history_rows(client, resumed["run_id"]) == read_history_rows(client, source["run_id"])


def test_warm_start_begins_a_new_search_from_the_weights_also_on_other_data(client, noise):
    source = read_last_bank(client, steps.search(set=make_small_settings()))
    warm = steps.search(warm_start="latest", data=noise, set=make_small_settings("search.keep_banks=all"))
    start = read_bank(Path(client.download_artifacts(warm["run_id"], "bank/generation-000000.safetensors")))
    assert start.state.history == [] and start.state.id != source.state.id
    assert set(start.entries) == {name for name in source.entries if not name.startswith(("stem", "classifier"))}
    assert all(entry[0].equal(source.entries[name][0]) and not entry[1:].any() for name, entry in start.entries.items())


@pytest.mark.parametrize("options", [{}, {"params": "cpu"}])
def test_a_warm_start_from_a_version_1_bank_uses_a_dense_recipe_and_current_data_settings(client, noise, options):
    bank = ROOT / "tests/fixtures/version-1/bank.safetensors"
    lengths = "search.generations=1 search.population=2 search.steps=1 finalists.count=0" + " budget.macs=100k" * len(
        options
    )
    settings = read_last_bank(client, steps.search(warm_start=bank, data=noise, set=lengths, **options)).state.settings
    expected = SettingsOverrides.read("cpu-elastic").resolve_settings("cpu")
    assert settings.space.kind == read_bank(bank).state.settings.space.kind
    assert (settings.search.evaluator, settings.retrain, settings.data) == ("bank", expected.retrain, expected.data)


def test_a_search_that_fell_back_to_the_bank_evaluator_resumes_with_its_original_options(client):
    lengths = "search.generations=1 search.population=2 search.steps=1 search.warmup=0 finalists.count=0"
    options = {"params": "cpu", "set": f"space.pretrained=none budget.macs=1M search.score_images=16 {lengths}"}
    first = steps.search(**options)
    assert read_last_bank(client, first).state.settings.search.evaluator == "bank"
    assert steps.search(resume="latest", **options)["chromosome"] == first["chromosome"]


def test_retrain_takes_the_top_children_a_child_or_a_chromosome(client):
    search = steps.search(set=make_small_settings())
    top = steps.retrain(top=2, set="retrain.seeds=2 retrain.baselines=densenet,random")
    assert top["chromosome"] == search["chromosome"] and top["search_run_id"] == search["run_id"]
    assert ["model_uri" in network for network in top["networks"]] == [True, True, False, False]
    assert ["verdict" in network for network in top["networks"]] == [False, False, True, True]
    assert all(network["macs"] <= 100_000 and len(network["test_accuracies"]) == 2 for network in top["networks"])
    assert client.get_run(top["run_id"]).data.metrics["test_accuracy"] == top["test_accuracy"]
    cheapest = search["pareto"][0]
    assert steps.retrain(child=cheapest["child_run_id"])["chromosome"] == cheapest["chromosome"]
    standalone = steps.retrain(chromosome="5,6", data="digits", set="retrain.steps=2 retrain.seeds=1")
    assert standalone["macs"] == steps.describe(chromosome="5,6", data="digits")["macs"]


def test_the_report_of_a_run_shows_its_verdict_and_its_audit(client, noise, tmp_path):
    result = steps.run(data=noise, set=make_small_settings())
    assert result["networks"][1]["verdict"]["outcome"] == "too little evidence"
    assert result["test_balanced_accuracy"] < 0.8  # on noise, however common the largest class is
    audit = steps.audit(search=result["run_id"])
    assert set(audit["tau"]) == {"bank", "seeds", "macs", "params"} and len(audit["children"]) == 4
    other = steps.search(data="digits", set=make_small_settings("space.kind=wired budget.macs=none"))
    steps.report(search=f"{result['search_run_id']},{other['run_id']}", out=tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text()
    assert "too little evidence" in page.lower() and "DenseNet-BC" in page and "Kendall" in page and "digits" in page


def test_finding_runs_follows_the_page_tokens_of_runs_and_of_experiments(client, monkeypatch):
    run_ids = {
        client.create_run(client.experiment_id, tags={"paged": client.experiment_id}).info.run_id for _ in range(3)
    }
    client.create_experiment(f"newer than {client.experiment_id}")
    search_experiments = MlflowClient.search_experiments
    monkeypatch.setattr(
        MlflowClient, "search_experiments", lambda self, **options: search_experiments(self, max_results=1, **options)
    )
    runs = TrackingStore().find_runs({"paged": client.experiment_id}, all_experiments=True, page_size=2)
    assert {run.info.run_id for run in runs} == run_ids


def test_ctrl_c_during_scoring_saves_a_state_that_resumes_exactly(client, monkeypatch):
    expected, calls, predict = steps.search(set=make_small_settings()), itertools.count(), ReferenceEngine.predict

    def predict_or_interrupt(*arguments):
        if next(calls) == 5:
            signal.raise_signal(signal.SIGINT)
            pytest.fail("scoring continued")
        return predict(*arguments)

    monkeypatch.setattr(ReferenceEngine, "predict", predict_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        steps.search(set=make_small_settings())
    interrupted_id = find_runs(client, "search")[1].info.run_id
    assert read_bank(download_last_checkpoint(client, interrupted_id)).evaluator_state["results"]
    resumed = steps.search(resume="latest")
    assert read_history_rows(client, resumed["run_id"]) == read_history_rows(client, expected["run_id"])


@pytest.mark.parametrize("statement", ["INSERT INTO runs", "SELECT DISTINCT runs", "INSERT INTO params", "UPDATE runs"])
def test_sigterm_inside_an_sql_statement_lets_it_finish_and_closes_every_run(client, statement):
    events = []

    def raise_sigterm(connection, cursor, sql, *_):
        if not events and sql.startswith(statement):
            events.append("signalled")
            signal.raise_signal(signal.SIGTERM)
            events.append("continued")

    event.listen(Engine, "after_cursor_execute", raise_sigterm)
    try:
        with pytest.raises(KeyboardInterrupt):
            steps.run(set=make_small_settings())
    finally:
        event.remove(Engine, "after_cursor_execute", raise_sigterm)
    assert events == ["signalled", "continued"]
    runs = client.search_runs([client.experiment_id])
    assert runs and {(run.data.tags["eblock.state"], run.info.status) for run in runs} <= {
        ("interrupted", "KILLED"),
        ("finished", "FINISHED"),
    }
