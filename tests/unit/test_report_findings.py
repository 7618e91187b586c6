"""What the report says of the model, the other retrainings, the training's length, the evolution and leaks."""

import csv
import shlex
from dataclasses import replace

import numpy as np
import pytest
import yaml
from sklearn.metrics import recall_score

from pipeline.data import prepare
from pipeline.report import ReportLocation
from pipeline.report.artifacts import write_artifacts
from pipeline.report.commands import Commands
from pipeline.report.diagnostics import assess_evolution, detect_short_training
from pipeline.report.history import History
from pipeline.report.recipes import format_search_settings, resolve_lengths
from pipeline.report.results import Results
from pipeline.settings import DataSettings, SettingsOverrides
from pipeline.spaces.constrained import ConstrainedSpace
from tests.reports import LOCATION, add_retraining, make_network, make_record, prepare_noise, render_page


def get_results(record):
    return Results(record, History(record.state))


def retrain_alone(record, accuracy, seed_count=4, **options):
    return add_retraining(record, make_network("child", record.data, accuracy, seed_count), **options)


def get_model_accuracy(record, index):
    return np.mean(record.retrainings[index].networks[0].predictions[0] == record.data.split("test").labels)


def test_page_opens_with_the_models_own_accuracy_and_recalls():
    record = add_retraining(make_record())
    predictions, labels = record.retrainings[0].networks[0].predictions, record.data.split("test").labels
    opening = render_page(record).text.split("Predict and export")[0]
    assert f"The model: {get_model_accuracy(record, 0):.2%} test accuracy models:/m-1" in opening
    assert f"first of 4 seeds, whose mean is {(predictions == labels).mean(1).mean():.2%}" in opening
    for name, recall in zip(record.data.classes, recall_score(labels, predictions[0], average=None), strict=True):
        assert f"{name}{recall:.1%}of 125" in opening


def test_newest_retraining_of_the_winner_leads():
    record = retrain_alone(add_retraining(make_record()), 0.6, changes={"retrain.epochs": 60})
    retrain_alone(record, 0.99, birth=0)
    opening, others = render_page(record).text.split("Other retrainings")
    assert f"The model: {get_model_accuracy(record, 1):.2%} test accuracy models:/m-2" in opening
    assert others.index("Child 0, not the winner") < others.index("Earlier retraining of the winner")
    assert "models:/m-1" in others and "models:/m-3" in others


def test_retraining_of_another_child_is_never_the_model():
    text = render_page(retrain_alone(make_record(), 0.9, birth=0)).text
    assert "No model of the winner yet" in text and "Child 0, not the winner" in text


@pytest.mark.parametrize(
    ("changes", "is_compared"),
    [
        ({}, True),
        ({"seed": 1}, True),
        ({"retrain.steps": 420}, True),  # the default 30 epochs
        ({"retrain.steps": 421}, False),
        ({"retrain.learning_rate": 0.2}, False),
        ({"augment": False}, False),
    ],
)
def test_baseline_of_another_retraining_counts_only_with_the_same_recipe(changes, is_compared):
    record = retrain_alone(add_retraining(make_record()), 0.95, changes=changes)
    assert [row.other.run_id for row in get_results(record).comparisons] == ["retraining1"] * is_compared


@pytest.mark.parametrize(
    ("image_count", "options", "expected"),
    [
        (250, {}, "worse"),
        (251, {}, "other data"),
        (250, {"changes": {"retrain.steps": 9}}, "other recipe"),
        (250, {"birth": 0}, "needs both models"),
    ],
)
def test_searches_are_compared_only_by_winners_on_the_same_data_and_recipe(image_count, options, expected):
    weaker = retrain_alone(make_record(prepare_noise(counts=image_count)), 0.5, **options)
    comparison = render_page(add_retraining(make_record()), weaker).text.split("search 1 of 2")[0]
    assert expected in comparison and ("worse" in comparison) == (expected == "worse")


@pytest.mark.parametrize(
    ("planned_epochs", "epochs", "late_gain", "reason", "suggested_epochs"),
    [
        (30, 15, 0.04, None, None),
        (30, 14, 0, "less than 50% of the 30 epochs", 30),
        (1, 1, 0, "fewer than 5 epochs", 5),
        (30, 30, 0.06, "by 6.0 points", 60),
    ],
)
def test_short_training_rules(planned_epochs, epochs, late_gain, reason, suggested_epochs):
    record = make_record(changes={"retrain.epochs": planned_epochs})
    curve = [(epochs * point / 20, 1.0, 0.7 + late_gain * (point > 15)) for point in range(1, 21)]
    add_retraining(
        record, replace(make_network("winner", record.data, 0.9), curve=curve), changes={"retrain.epochs": epochs}
    )
    short = detect_short_training(get_results(record).lead, History(record.state))
    if reason is None:
        assert short is None
    else:
        assert len(short.reasons) == 1 and reason in short.reasons[0]
        assert short.suggested_steps == suggested_epochs * (record.data.counts["train"] // 64)


def test_settings_show_the_steps_that_ran():
    record = add_retraining(
        make_record(changes={"retrain.steps": 9000}), changes={"retrain.steps": 9000, "retrain.epochs": 3}
    )
    settings = render_page(record).text.split("All settings")[1]
    assert "steps: 42" in settings and "9000" not in settings


def test_search_settings_show_the_generations_that_ran():
    record = make_record(child_count=16, changes={"search.generations": 50})
    assert yaml.safe_load(format_search_settings(History(record.state), record.data))["search"]["generations"] == 2


@pytest.mark.parametrize(
    "changes",
    [
        {"retrain.epochs": 3, "retrain.batch_size": 10},
        {"retrain.clip": None, "augment": False, "seed": 7, "retrain.weight_decay": 5e-05},
        {"retrain.optimizer": "adamw", "retrain.learning_rate": 0.1},  # the search's value, but not adamw's default
    ],
)
def test_retrain_command_reproduces_the_models_settings(changes):
    record = add_retraining(make_record(), changes=changes)
    lead = get_results(record).lead
    *_, option, assignments = shlex.split(Commands(record, lead, LOCATION, "").format_retrain())
    settings = SettingsOverrides.read(set=assignments).resolve_for_resume(record.state.settings, ())
    assert option == "--set" and resolve_lengths(settings, record.data) == lead.settings


def test_every_retrain_command_names_the_search():
    commands = [text for text in render_page(retrain_alone(make_record(), 0.9, 1)).commands if "retrain" in text]
    assert len(commands) == 3 and all(text.startswith("eblock retrain --search 0123abcd") for text in commands)


@pytest.mark.parametrize("has_onnx", [False, True])
def test_download_mentions_onnx_only_if_the_model_has_it(has_onnx):
    assert ("with model.onnx" in render_page(add_retraining(make_record(), has_onnx=has_onnx)).text) == has_onnx


@pytest.mark.parametrize(("changes", "expected"), [({}, "onnx"), ({"budget.latency_format": "tflite"}, "tflite")])
def test_export_command_has_the_format_of_the_budget(changes, expected):
    page = render_page(add_retraining(make_record(changes=changes)))
    assert page.find_command("eblock export").endswith(f"--format {expected}")


def test_store_is_named_unless_its_uri_has_a_password():
    record = make_record()
    assert render_page(record).commands[1] == "export MLFLOW_TRACKING_URI='sqlite:////my runs/mlflow.db'"
    assert "export" not in "".join(render_page(record, location=ReportLocation("id", None)).commands)


@pytest.mark.parametrize("has_founder", [False, True])
def test_lineage_names_the_founder(has_founder):
    changes = {"space.kind": "elastic", "space.growth": [4, 8], "budget.macs": "300k", "search.founder": has_founder}
    record = make_record(child_count=1, changes=changes)
    settings = record.state.settings
    founder = ConstrainedSpace(record.state.make_space(), settings.budget, settings.objective, None).founder
    record.state.update_child(0, chromosome=founder, macs=1)
    lineage = render_page(record).text.split("lineage")[1]
    assert ("the founder" in lineage, "drawn at random" in lineage) == (has_founder, not has_founder)


def test_winner_that_is_the_starting_network_is_no_improvement():
    assert "Evolution did not improve on the starting network" in render_page(make_record(child_count=1)).text


@pytest.mark.parametrize(
    ("child_count", "shares_weights", "expected"),
    [(8, True, "final_fitness"), (24, True, None), (24, False, "fitness")],
)
def test_fitness_at_birth_is_evidence_only_without_shared_weights(child_count, shares_weights, expected):
    record = make_record(child_count=child_count)
    record.state.shares_weights = shares_weights
    assert assess_evolution(History(record.state), get_results(record)).score_name == expected


@pytest.mark.parametrize(
    ("accuracy", "options", "expected"),
    [
        (0.7, {}, "Evolution improved on the starting network"),
        (0.99, {}, "The winner is worse than the starting network"),
        (0.7, {"seed_count": 1}, "Too little evidence to tell the winner from the starting network"),
        (0.7, {"changes": {"retrain.steps": 9}}, "Improvement on the starting network is untested"),
    ],
)
def test_improvement_is_claimed_only_from_a_verdict_with_the_same_recipe(accuracy, options, expected):
    assert expected in render_page(retrain_alone(add_retraining(make_record()), accuracy, birth=0, **options)).text


@pytest.mark.parametrize("leak_count", [0, 7])
def test_leaks_are_reported_and_independence_is_not_claimed(leak_count, tmp_path):
    images, labels = np.random.default_rng(0).integers(0, 256, (80, 8, 8, 3), np.uint8), np.arange(80) % 2
    images[60 : 60 + leak_count] = images[:leak_count]
    np.savez(tmp_path / "a.npz", x_train=images[:60], y_train=labels[:60], x_test=images[60:], y_test=labels[60:])
    record = add_retraining(make_record(prepare(str(tmp_path / "a.npz"), DataSettings())))
    text = render_page(record).text
    assert ("not independent. 7 of its 20 images" in text, "had no part" in text) == (leak_count > 0, leak_count == 0)


def test_mistakes_file_lists_every_error_and_escapes_formulas(tmp_path):
    record = add_retraining(make_record(prepare_noise(("=1+1", "b"), 100)))
    write_artifacts(record, get_results(record).lead, tmp_path, "")
    rows = list(csv.DictReader((tmp_path / "mistakes.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == round(100 * (1 - get_model_accuracy(record, 0)))
    assert {row["true_class"] for row in rows} == {"'=1+1", "b"}
