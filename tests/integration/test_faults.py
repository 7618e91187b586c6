"""Faults in a real process, with a real store or server."""

import os
import resource
import signal
import sys
from pathlib import Path
from threading import Thread

import psutil
import pytest

from pipeline import steps
from pipeline.errors import InputError
from pipeline.records.training import sum_steps
from pipeline.steps import _run
from pipeline.storage.bank import read_bank
from pipeline.storage.plans import read_audit, read_retraining
from pipeline.tracking import retry
from tests.support import (
    EBLOCK,
    ROOT,
    Command,
    are_tensors_equal,
    download_last_checkpoint,
    find_free_port,
    find_runs,
    list_births,
    make_small_settings,
    make_small_settings_text,
    wait_until,
)

LONG_SEARCH = "search.generations=12 search.steps=12"
SEARCH_COMMAND = [*EBLOCK, "search", "--json", "--set"]


def assert_same_search(client, *results):
    actual, expected = (read_bank(download_last_checkpoint(client, result["run_id"])) for result in results)
    assert actual.state.history == expected.state.history and actual.state.winner == expected.state.winner
    assert are_tensors_equal(actual.entries, expected.entries)


def get_state_and_status(run):
    return run.data.tags["eblock.state"], run.info.status


def test_a_killed_search_resumes_on_another_machine_to_the_uninterrupted_result(
    use_store, server, tmp_path, monkeypatch
):
    client = use_store(server.uri)
    with Command(
        *SEARCH_COMMAND,
        make_small_settings_text(LONG_SEARCH),
        env=os.environ | {"EBLOCK_DATA_DIR": str(tmp_path / "first")},
    ) as search:
        wait_until(lambda: len(find_runs(client)) >= 3)
        search.signal_group(signal.SIGSTOP)
        with pytest.raises(InputError, match="still running"):
            steps.search(resume="latest")
        assert steps.report()["search_run_id"] == find_runs(client, "search")[0].info.run_id
    monkeypatch.setenv("EBLOCK_DATA_DIR", str(tmp_path / "second"))
    resumed = steps.search(resume="latest")
    assert list_births(client) == list(range(24))
    states = [("interrupted", "KILLED"), ("finished", "FINISHED")]
    assert [get_state_and_status(run) for run in find_runs(client, "search")] == states
    assert not client.search_runs([client.experiment_id], "status = 'RUNNING'")
    assert steps.report(search=find_runs(client, "search")[0].info.run_id)["search_run_id"] == resumed["run_id"]
    assert_same_search(client, resumed, steps.search(set=make_small_settings(LONG_SEARCH)))


def test_a_killed_retraining_resumes_to_the_uninterrupted_weights(client):
    settings = "retrain.steps=300 retrain.seeds=1 retrain.batch_size=8 checkpoint_seconds=0.2 space.growth=4"

    def find_started_runs():
        return [run for run in find_runs(client, "retrain") if "loss" in run.data.metrics]

    with Command(*EBLOCK, "retrain", "--chromosome", "5,6", "--set", settings):
        (killed,) = wait_until(find_started_runs)
    assert 0 < sum_steps(read_retraining(download_last_checkpoint(client, killed.info.run_id, "checkpoint"))[1]) < 300
    results = steps.retrain(resume=killed.info.run_id), steps.retrain(chromosome="5,6", set=settings)
    actual, expected = (
        read_retraining(download_last_checkpoint(client, r["run_id"], "checkpoint"))[1]["top1.0"] for r in results
    )
    assert are_tensors_equal(actual.tensors, expected.tensors) and actual.curve == expected.curve


@pytest.mark.slow
def test_a_killed_audit_resumes_to_the_uninterrupted_result_after_its_search_was_extended(client):
    search = steps.search(set=make_small_settings())["run_id"]
    settings = "audit.steps=40 checkpoint_seconds=0.1"
    uninterrupted = steps.audit(set=settings)

    def find_started_runs():
        others = (run for run in find_runs(client, "audit") if run.info.run_id != uninterrupted["run_id"])
        return [run for run in others if len(client.list_artifacts(run.info.run_id, "checkpoint")) > 1]

    with Command(*EBLOCK, "audit", "--set", settings):
        (killed,) = wait_until(find_started_runs)
    assert 0 < sum_steps(read_audit(download_last_checkpoint(client, killed.info.run_id, "checkpoint"))[1]) < 2 * 4 * 40
    steps.search(resume=search, set="search.generations=5")
    with pytest.raises(InputError, match=r"audit\.steps is 40"):
        steps.audit(resume="latest", set="audit.steps=50")
    with pytest.raises(InputError, match="is a search run, and an audit run is needed"):
        steps.audit(resume=search)
    resumed = steps.audit(resume="latest")
    assert resumed | {"run_id": None} == uninterrupted | {"run_id": None}
    assert client.get_run(resumed["run_id"]).data.tags["eblock.resumed_from"] == killed.info.run_id


@pytest.mark.parametrize("fault", ["ctrl-c", "sigterm to the group", "sigterm to mlflow alone"])
def test_a_signal_under_mlflow_run_checkpoints_inside_a_generation_and_leaves_no_orphan(client, fault):
    settings = make_small_settings_text("search.steps=1000000 checkpoint_seconds=0.5")
    launch = [sys.executable, "-m", "mlflow", "run", str(ROOT), "-e", "search", "--env-manager", "local"]

    def read_saved_steps():
        for run in find_runs(client, "search"):
            if any(entry.path.endswith(".safetensors") for entry in client.list_artifacts(run.info.run_id, "bank")):
                return read_bank(download_last_checkpoint(client, run.info.run_id)).state.steps

    with Command(*launch, "-P", f"set={settings}") as search:
        before = wait_until(read_saved_steps)
        workers = psutil.Process(search.process.pid).children(recursive=True)
        if fault == "sigterm to mlflow alone":
            search.process.terminate()
        else:
            search.signal_group(signal.SIGINT if fault == "ctrl-c" else signal.SIGTERM)
        search.wait_for_exit()
        wait_until(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in workers))
    (run,) = find_runs(client, "search")
    assert run.data.tags["eblock.state"] == "interrupted" and run.info.status != "RUNNING"
    assert f"eblock search --resume {run.info.run_id}" in search.err
    assert read_saved_steps() > before


def list_unsent(run):
    return sorted(
        path.name for path in Path(os.environ["EBLOCK_DATA_DIR"], "unsent", run.info.run_id).glob("*.safetensors")
    )


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.slow
def test_training_continues_during_a_server_outage_and_nothing_is_lost(use_store, server, killed):
    client = use_store(server.uri)
    with Command(*SEARCH_COMMAND, make_small_settings_text(LONG_SEARCH)) as search:
        wait_until(lambda: find_runs(client))
        (run,) = find_runs(client, "search")
        server.stop()
        try:
            wait_until(lambda: "generation-000012.safetensors" in list_unsent(run))
            assert len(list_unsent(run)) <= 4
            if killed:
                search.signal_group(signal.SIGKILL)
                search.wait_for_exit()
        finally:
            server.start()
        result = steps.search(resume="latest") if killed else search.read_result()
    assert list_births(client) == list(range(24)) and not list_unsent(run)
    assert_same_search(client, result, steps.search(set=make_small_settings(LONG_SEARCH)))


@pytest.mark.slow
def test_run_waits_for_a_server_that_is_down_between_its_steps(use_store, server, monkeypatch):
    client, retrain = use_store(server.uri), _run.retrain
    restart = Thread(target=server.start)

    def retrain_after_outage(**options):
        server.stop()
        monkeypatch.setattr(retry, "print_status", lambda text: restart.ident or restart.start())
        return retrain(**options)

    monkeypatch.setattr(_run, "retrain", retrain_after_outage)
    try:
        steps.run(set=make_small_settings("retrain.baselines=[]"))
    finally:
        restart.join() if restart.ident else server.start()
    assert restart.ident and not client.search_runs([client.experiment_id], "status != 'FINISHED'")


@pytest.mark.slow
def test_a_full_disk_stops_the_search_with_its_last_bank_intact(use_store, server):
    client = use_store(server.uri)
    with Command(*SEARCH_COMMAND, make_small_settings_text(LONG_SEARCH)) as search:
        wait_until(lambda: find_runs(client))
        resource.prlimit(search.process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        assert search.wait_for_exit() == 1
    (run,) = find_runs(client, "search")
    assert (
        "The disk is full" in search.err
        and f"--resume {run.info.run_id}" in search.err
        and "Traceback" not in search.err
    )
    assert get_state_and_status(run) == ("failed", "FAILED")
    assert_same_search(client, steps.search(resume="latest"), steps.search(set=make_small_settings(LONG_SEARCH)))


@pytest.mark.slow
def test_concurrent_searches_share_a_new_store_and_a_new_cache(tmp_path):
    import mlflow

    options = {"cwd": tmp_path, "env": os.environ | {"EBLOCK_DATA_DIR": str(tmp_path / "cache")}}
    with (
        Command(*SEARCH_COMMAND, make_small_settings_text(), **options) as a,
        Command(*SEARCH_COMMAND, make_small_settings_text(), **options) as b,
        Command(*SEARCH_COMMAND, make_small_settings_text(), **options) as c,
    ):
        assert len({search.read_result()["run_id"] for search in (a, b, c)}) == 3
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    client.experiment_id = "0"
    assert list_births(client) == sorted([*range(6)] * 3)
    assert sum(bool(client.list_artifacts(run.info.run_id)) for run in find_runs(client, "prepare-data")) == 1


def test_a_password_in_the_tracking_uri_appears_nowhere(use_store, server):
    client = use_store(server.uri)
    uris = [server.uri, f"http://127.0.0.1:{find_free_port()}", f"postgres-typo://127.0.0.1:{find_free_port()}/mlflow"]
    for uri, code in zip(uris, (0, 1, 1), strict=True):
        environment = os.environ | {"MLFLOW_TRACKING_URI": uri.replace("://", "://me:hunter2@")}
        with Command(*EBLOCK, "run", "--json", "--set", make_small_settings_text(), env=environment) as command:
            assert command.wait_for_exit() == code, command.err
        assert "hunter2" not in command.out + command.err and "Traceback" not in command.err
    assert find_runs(client, "report")
    assert not [path for path in server.directory.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
