"""AdamW and Muon, against independent references and in searches."""

import math

import pytest
import torch

from pipeline.architecture import Shape
from pipeline.errors import InputError
from pipeline.models.parameters import get_named_views, initialize_statistics, initialize_weights
from pipeline.search import create_search
from pipeline.settings import Recipe, SettingsOverrides, change_settings
from pipeline.spaces.densenet import make_densenet
from pipeline.storage.bank import read_bank
from pipeline.training.optimizers import get_optimizer_class
from tests.searches import assert_resumes_exactly, create_small_search, prepare_digits, run_small_search

CPU = torch.device("cpu")
NETWORK = make_densenet(2, 6, Shape(8, 8, 3), 10)
LEARNING_RATES = [0.01, 0.03, 0.02, 0.005]


def make_gradients(architecture):
    shape = len(LEARNING_RATES), len(initialize_weights(architecture, "he", 0))
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def split_parameters(architecture, values):
    views = get_named_views(architecture, values, initialize_statistics(architecture))
    return {name: view for name, view in views.items() if "running" not in name}


def create_optimizer(architecture, name):
    recipe = Recipe(steps=1, optimizer=name, weight_decay=0.1)
    optimizer, weights = (
        get_optimizer_class(recipe)(architecture, recipe, CPU),
        initialize_weights(architecture, "he", 0),
    )
    return optimizer, [weights, *(torch.zeros_like(weights) for _ in optimizer.state_names)]


def run_optimizer(architecture, name):
    optimizer, rows = create_optimizer(architecture, name)
    for gradient, learning_rate in zip(make_gradients(architecture), LEARNING_RATES, strict=True):
        optimizer.apply_update(rows, gradient, learning_rate, torch.zeros(()))
    return rows[0]


def run_torch_adamw(architecture, rate_ratio=1.0):
    weights = initialize_weights(architecture, "he", 0)
    optimizer = torch.optim.AdamW([weights], betas=(0.9, 0.95), weight_decay=0.1)
    # After this many steps, the bias correction is 1.
    optimizer.state[weights] = {"step": torch.tensor(1e4), "exp_avg": 0 * weights, "exp_avg_sq": 0 * weights}
    for weights.grad, learning_rate in zip(make_gradients(architecture), LEARNING_RATES, strict=True):
        optimizer.param_groups[0]["lr"] = learning_rate * rate_ratio
        optimizer.step()
    return weights


def run_muon_by_svd(matrix, gradients):
    momentum = 0
    for gradient, learning_rate in zip(gradients, LEARNING_RATES, strict=True):
        momentum = 0.9 * momentum + gradient
        left, values, right = torch.linalg.svd(gradient + 0.9 * momentum, full_matrices=False)
        values = values / values.norm()
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        moved = matrix - learning_rate * matrix.norm() * (left * values / values.norm()) @ right
        matrix = moved * matrix.norm() / moved.norm()
    return matrix


def test_adamw_matches_torch_without_bias_correction():
    torch.testing.assert_close(run_optimizer(NETWORK, "adamw"), run_torch_adamw(NETWORK))


@pytest.mark.parametrize("launch_macs", [0, 10**4, 10**12], ids=["unpadded", "grouped", "one-batch"])
def test_muon_matches_a_per_matrix_reference_however_it_is_padded(launch_macs, monkeypatch):
    monkeypatch.setattr("pipeline.training.optimizers.matrices.CPU_LAUNCH_MACS", launch_macs)
    search = create_small_search("search.founder=true")
    founder = search.space.decode_chromosome(search.constrained_space.founder)  # has depthwise convolutions
    for architecture in (NETWORK, founder):
        expected = run_torch_adamw(architecture, rate_ratio=0.4)
        initial = split_parameters(architecture, initialize_weights(architecture, "he", 0))
        gradients = [split_parameters(architecture, gradient) for gradient in make_gradients(architecture)]
        for name, view in split_parameters(architecture, expected).items():
            if view.dim() > 1 and not name.startswith("classifier"):
                matrix = run_muon_by_svd(initial[name].flatten(1), [each[name].flatten(1) for each in gradients])
                view.copy_(matrix.view_as(view))
        torch.testing.assert_close(run_optimizer(architecture, "muon"), expected)


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon"])
def test_a_skipped_step_with_a_nan_gradient_changes_nothing(name):
    optimizer, rows = create_optimizer(NETWORK, name)
    optimizer.apply_update(rows, make_gradients(NETWORK)[0], 0.1, torch.zeros(()))
    expected = torch.stack(rows)
    optimizer.apply_update(rows, torch.full_like(rows[0], math.nan), 0.1, torch.ones(()))
    assert torch.stack(rows).equal(expected)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_zero_gradient_applies_at_most_the_weight_decay(name):
    optimizer, rows = create_optimizer(NETWORK, name)
    expected = rows[0].clone()
    optimizer.apply_update(rows, torch.zeros_like(expected), 0.01, torch.zeros(()))
    torch.testing.assert_close(rows[0], expected, rtol=0.0011, atol=0)


@pytest.mark.parametrize(("name", "evaluator"), [("muon", "bank"), ("adamw", "bank"), ("muon", "bank-in-turn")])
def test_a_search_resumes_exactly(name, evaluator, tmp_path, monkeypatch):
    changes = f"search.optimizer={name} retrain.optimizer={name} search.evaluator={evaluator} space.blocks=2"
    changes += " search.steps=2 search.population=3 search.children=2 finalists.steps=2"
    if evaluator == "bank-in-turn":
        changes += " search.strategy=regularized"
    assert assert_resumes_exactly(changes, tmp_path, monkeypatch).bank.values[2].any()


@pytest.mark.parametrize(("old", "new"), [("sgd", "muon"), ("muon", "sgd")])
def test_a_warm_start_keeps_the_weights_of_another_optimizer_but_not_its_state(old, new, tmp_path):
    source = run_small_search(f"search.optimizer={old} search.generations=1 finalists.count=0")
    source.write_checkpoint(tmp_path / "bank")
    settings = change_settings(source.settings, {"search.optimizer": new})
    data = prepare_digits(settings.data)
    search = create_search(settings, data, source.executor, warm_start=read_bank(tmp_path / "bank"))
    entries = search.bank.get_entries()
    assert all(entry[0].equal(entries[name][0]) for name, entry in source.bank.get_entries().items())
    assert not search.bank.values[1:].any()
    list(search.run())
    assert search.bank.values[-1].any()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("retrain.optimizer=muon", (0.025, 0.01)),
        ("retrain.optimizer=adamw", (0.003, 0.05)),
        ("retrain.optimizer=adamw retrain.learning_rate=0.5", (0.5, 0.05)),
        ("retrain.optimizer=sgd", (0.1, 0.0001)),
        ("search.optimizer=muon", (0.1, 0.0001)),
    ],
)
def test_changing_the_optimizer_resets_the_profiles_learning_rate_and_weight_decay(changes, expected):
    recipe = SettingsOverrides.read(set=changes).resolve_settings("paper-2020").retrain
    assert (recipe.learning_rate, recipe.weight_decay) == expected


@pytest.mark.parametrize("value", ["adam", "[muon]", "none"])
def test_an_unknown_optimizer_is_refused(value):
    with pytest.raises(InputError, match=r"settings: search\.optimizer: [^;]*'sgd', 'adamw' or 'muon'[^;]*$"):
        SettingsOverrides.read(set=f"search.optimizer={value}").resolve_settings("demo")
