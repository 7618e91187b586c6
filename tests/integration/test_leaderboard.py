"""The stored leaderboard view, the terminal and the report agree, and runs link to each other."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pipeline import steps
from pipeline.cli import app
from pipeline.storage.history import read_history
from pipeline.tracking import links
from pipeline.tracking.store import TrackingStore
from tests.backbones import write_timm_weights
from tests.reports import Page
from tests.support import find_runs, make_small_settings


def get_description(client, run_id):
    return client.get_run(run_id).data.tags["mlflow.note.content"]


def get_linked_id(client, run_id, title):
    return re.search(rf"\[{title}\]\(\S+/runs/(\w+)", get_description(client, run_id).splitlines()[0])[1]


def assert_leaderboard_follows_ranking(client, result):
    """Query the store as the UI does, and return the names of the rows."""
    state = read_history(Path(client.download_artifacts(result["run_id"], "history.parquet")))
    view = json.loads(client.get_experiment(client.experiment_id).tags[f"mlflow.sharedViewState.{state.id}"])
    order = f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"
    names = [
        run.info.run_name for run in client.search_runs([client.experiment_id], view["searchFilter"], order_by=[order])
    ]
    births, ranking = [int(name.split()[0][1:]) for name in names], [child.birth for child in state.rank_children()]
    assert births[: len(ranking)] == ranking and sorted(births) == list(range(len(state.history)))
    assert [birth for birth, name in zip(births, names, strict=True) if "winner" in name] == [result["birth"]]
    return names


def test_the_leaderboard_follows_the_ranking_after_a_resume_an_extension_and_a_branch(client):
    first = steps.search(set=make_small_settings("search.keep_banks=all finalists.count=0"))
    assert_leaderboard_follows_ranking(client, first)
    assert_leaderboard_follows_ranking(client, steps.search(resume=first["run_id"]))
    extended = steps.search(resume="latest", set="search.generations=7 search.steps=30")
    assert extended["birth"] != first["birth"]
    branch = steps.search(resume=f"runs:/{first['run_id']}/bank/generation-000001.safetensors")
    for result in extended, branch:
        assert_leaderboard_follows_ranking(client, result)
    assert get_linked_id(client, first["run_id"], "Branch") == branch["run_id"]


def test_repeated_children_come_last(client):
    changes = "space.kind=ops space.growth=4 space.operations=4,5 budget.macs=none search.strategy=regularized"
    result = steps.search(set=make_small_settings(f"{changes} search.generations=4 search.children=2"))
    assert "repeated" in assert_leaderboard_follows_ranking(client, result)[-1]


def test_a_resume_orders_children_that_were_logged_without_a_sort_key(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.tracking.standings.SORT_KEY", "unrelated")
        steps.search(set=make_small_settings())
    assert_leaderboard_follows_ranking(client, steps.search(resume="latest"))


def test_the_terminal_the_leaderboard_and_the_report_show_the_same_probe_fitness(client, tmp_path, capsys):
    weights = write_timm_weights("mobilenetv3_small_050", tmp_path)
    result = steps.search(
        set=f"space.kind=mobile space.pretrained={weights} space.resolutions=12,32 budget.macs=2M finalists.count=0"
        " search.evaluator=probe search.generations=2 search.children=3 search.population=3 search.score_images=32"
    )
    assert_leaderboard_follows_ranking(client, result)
    expected = f"Winner: child {result['birth']}, chosen by fitness {result['fitness']:.3f} (a linear probe's R²)"
    assert expected in capsys.readouterr().err and expected in get_description(client, result["run_id"])
    steps.report(out="report.html")
    row = rf"{result['birth']}, winner ?{result['generation']} {result['fitness']:.3f}"
    assert re.search(row, Page(Path("report.html").read_text()).text)


def test_a_retrained_child_and_its_retraining_link_to_each_other(client):
    search = steps.search(set=make_small_settings())
    child_id = next(run.info.run_id for run in find_runs(client) if run.info.run_id != search["child_run_id"])
    retrain_id = steps.retrain(child=child_id)["run_id"]
    assert get_linked_id(client, child_id, "Retraining") == retrain_id
    assert get_linked_id(client, retrain_id, r"Child \d+") == child_id


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("", "[B](#/new)"),
        ("[A](#/a) · [B](#/old)\n\ntext", "[A](#/a) · [B](#/new)\n\ntext"),
        ("My note on [A](#/a)\n\ntext", "[B](#/new)\n\nMy note on [A](#/a)\n\ntext"),
    ],
)
def test_adding_a_link_keeps_the_rest_of_a_description(client, description, expected):
    run_id = client.create_run(client.experiment_id, tags={"mlflow.note.content": description}).info.run_id
    links.add_link(TrackingStore(), run_id, "B", "#/new")
    assert get_description(client, run_id) == expected


def test_the_report_command_logs_its_page_on_a_tracking_server_and_links_to_it(use_store, server):
    client = use_store(server.uri)
    accuracy = steps.run(set=make_small_settings("retrain.baselines=[]"))["test_accuracy"]
    result = json.loads(CliRunner().invoke(app, ["report", "--json"], catch_exceptions=False).stdout)
    assert result["url"].startswith(f"{server.uri}/#/") and result["report"].startswith("mlflow-artifacts:/")
    assert f"{accuracy:.2%}" in Path(client.download_artifacts(result["run_id"], "report.html")).read_text()
    assert get_linked_id(client, result["search_run_id"], "Report") == result["run_id"]
