"""The rule behind `latest`, on runs that are listed from oldest to newest."""

from types import SimpleNamespace

import pytest

from pipeline.errors import InputError
from pipeline.tracking.latest import select_latest_run


def make_run(step, name, state="finished", **tags):
    tags = {f"eblock.{key}": value for key, value in (tags | {"step": step, "state": state}).items()}
    return SimpleNamespace(info=SimpleNamespace(run_id=name, run_name=step), data=SimpleNamespace(tags=tags))


def select_id(step, runs, for_resume=False):
    return select_latest_run(reversed(runs), (step,), for_resume).info.run_id


DOG_SEARCH = make_run("search", "dog-search", digest="dogs", lineage="A")
DOG_RETRAIN = make_run("retrain", "dog-retrain", digest="dogs", search="A")
FRUIT_SEARCH = make_run("search", "fruit-search", digest="fruit", lineage="B")


@pytest.mark.parametrize(
    ("newer", "command"),
    [
        (make_run("run", "new", "interrupted", lineage="M"), "eblock run --resume new"),
        (make_run("prepare-data", "new", digest="fruit"), "eblock run --data new"),
        (make_run("prepare-data", "new", "interrupted"), "repeat its `eblock prepare-data`"),
        (make_run("search", "new", "interrupted"), "repeat its `eblock search`"),
        (make_run("search", "new", "interrupted", lineage="B"), "eblock search --resume new"),
        (make_run("search", "new", "failed", lineage="B", main_run="main"), "eblock run --resume main"),
        (make_run("search", "new", digest="dogs", lineage="A"), "eblock retrain --search new"),
    ],
)
def test_newer_work_without_a_model_makes_the_latest_retraining_an_error_that_names_both(newer, command):
    with pytest.raises(InputError, match=f"since worked on new .*{command}.*: dog-retrain"):
        select_id("retrain", [DOG_SEARCH, DOG_RETRAIN, newer])


@pytest.mark.parametrize(
    "newer",
    [
        DOG_RETRAIN,
        make_run("prepare-data", "new", digest="dogs"),
        make_run("audit", "new", search="A"),
        make_run("report", "new"),
        make_run("retrain", "new", "interrupted"),
        make_run("retrain", "new", digest="dogs"),
        make_run("run", "new", search_run="dog-search"),
    ],
)
def test_newer_work_on_the_same_search_or_data_keeps_it_the_latest(newer):
    assert select_id("search", [DOG_SEARCH, newer]) == "dog-search"


@pytest.mark.parametrize(
    "newer", [DOG_RETRAIN, make_run("audit", "new", search="A"), make_run("retrain", "new", digest="dogs")]
)
def test_newer_work_on_an_older_search_or_other_data_makes_the_default_search_an_error(newer):
    with pytest.raises(InputError, match="fruit-search"):
        select_id("search", [DOG_SEARCH, FRUIT_SEARCH, newer])


def test_returning_to_the_newest_search_makes_it_the_default_again():
    fruit_retrain = make_run("retrain", "fruit-retrain", digest="fruit", search="B")
    assert select_id("search", [DOG_SEARCH, FRUIT_SEARCH, DOG_RETRAIN, fruit_retrain]) == "fruit-search"


def test_resume_takes_unfinished_work_if_all_newer_work_is_finished():
    unfinished = make_run("retrain", "unfinished", "interrupted", search="A")
    assert select_id("retrain", [unfinished, FRUIT_SEARCH], for_resume=True) == "unfinished"


def test_resume_refuses_unfinished_work_if_newer_work_is_unfinished_too():
    runs = [make_run("retrain", "old", "interrupted", search="A"), make_run("search", "new", "interrupted")]
    with pytest.raises(InputError, match="since worked on new"):
        select_id("retrain", runs, for_resume=True)
