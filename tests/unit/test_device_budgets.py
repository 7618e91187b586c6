"""The budgets and objectives of RAM, flash and latency, and the founders that extend the Pareto front."""

from random import Random

import pytest
import torch

from pipeline.architecture import Shape
from pipeline.architecture.memory import estimate_flash_bytes, estimate_ram_bytes
from pipeline.errors import InputError
from pipeline.export import formats
from pipeline.export.latency import choose_latency_format, measure_latency
from pipeline.settings import Budget, SettingsOverrides
from pipeline.spaces import make_space
from pipeline.spaces.constrained import ConstrainedSpace
from pipeline.storage.history import build_history_table
from tests.children import sample_classifier
from tests.searches import create_small_search, run_small_search


def make_mobile_space(text):
    settings = SettingsOverrides.read(set=f"space.backbones=[mobilenetv3_small_050] {text}").resolve_settings("cpu")
    return ConstrainedSpace(make_space(settings, Shape(192, 192, 3), 5), settings.budget, settings.objective, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("80000", 80_000), ("80kB", 80_000), ("80KB", 80_000), ("256KiB", 262_144), ("1.5MB", 1_500_000), ("2M", 2e6)],
)
def test_byte_count_accepts_decimal_and_binary_units(text, expected):
    assert SettingsOverrides.read(set=f"budget.ram={text}").resolve_settings("cpu").budget.limits == {"ram": expected}


@pytest.mark.parametrize("text", ["80kb", "0kB", "-1", "kB", "1.5", "true", "3000MB"])
def test_invalid_byte_count_is_refused(text):
    with pytest.raises(InputError, match=r"budget\.flash"):
        SettingsOverrides.read(set=f"budget.flash={text}").resolve_settings("cpu")


def test_founders_and_random_children_fit_a_memory_budget():
    space = make_mobile_space("budget.ram=80kB budget.flash=180kB")
    networks = list(map(space.space.decode_chromosome, [*space.founders, space.sample(Random(0))]))
    assert any(network.backbone for network in networks)
    assert 64_000 < max(map(estimate_ram_bytes, networks)) <= 80_000
    assert max(map(estimate_flash_bytes, networks)) <= 180_000


def test_unreachable_memory_budget_names_the_minimum():
    with pytest.raises(InputError, match=r"budget\.ram is 1,000, and the smallest possible is \d"):
        make_mobile_space("budget.ram=1kB")


def test_founders_span_from_a_tenth_of_the_budget():
    space = make_mobile_space("budget.macs=15M")
    fractions = [space.compute_cost(founder, "macs") / 15e6 for founder in space.founders]
    assert fractions[0] > 0.75
    for low, high in (0.05, 0.1), (0.1, 0.2), (0.2, 0.35), (0.35, 0.6):
        assert any(low < fraction <= high for fraction in fractions)
    cheapest = space.space.decode_chromosome(space.founders[fractions.index(min(fractions))])
    assert cheapest.image.height >= 64  # a cut, and not the whole backbone at 32 pixels


def test_history_has_the_memory_costs_that_the_objective_penalizes():
    state = run_small_search("objective.ram=1").state
    rows = [row for row in build_history_table(state).to_pylist() if not row["failure"]]
    network = state.make_space().decode_chromosome(state.history[rows[0]["birth"]].chromosome)
    assert (rows[0]["ram_bytes"], rows[0]["flash_bytes"]) == (
        estimate_ram_bytes(network),
        estimate_flash_bytes(network),
    )
    child = state.history[state.winner]
    assert state.compute_objective(child, 1.0) == pytest.approx(1 - torch.tensor(child.ram_bytes).log2().item())


@pytest.mark.parametrize("format_name", formats.FORMATS)
def test_latency_runs_the_exported_file(format_name, monkeypatch):
    outputs, load_predictor = [], formats.ExportFormat.load_predictor

    def load_recording_predictor(export_format, content):
        predict_image = load_predictor(export_format, content)
        return lambda image: outputs.append((export_format.name, predict_image(image).sum()))

    monkeypatch.setattr(formats.ExportFormat, "load_predictor", load_recording_predictor)
    architecture = sample_classifier("backbone").metadata.architecture
    assert measure_latency(architecture, format_name, torch.device("cpu"), runs=2) > 0
    assert outputs == [(format_name, pytest.approx(1, abs=0.02))] * 5


@pytest.mark.parametrize(
    ("budget", "missing", "expected"),
    [
        (Budget(), [], "onnx"),
        (Budget(ram=1), [], "tflite-int8"),
        (Budget(), ["onnx"], "tflite"),
        (Budget(), ["onnx", "tflite"], "torch"),
        (Budget(latency_format="torch"), [], "torch"),
    ],
)
def test_default_latency_format_is_an_installed_one(budget, missing, expected, monkeypatch):
    for container in missing:
        monkeypatch.setitem(formats.REQUIRED_MODULES, container, ("absent_runtime",))
    assert choose_latency_format(budget) == expected


def test_search_stores_its_latency_format():
    assert create_small_search("objective.latency_ms=0.01").settings.budget.latency_format == "onnx"


def test_latency_format_without_its_runtime_names_the_extra(monkeypatch):
    monkeypatch.setitem(formats.REQUIRED_MODULES, "tflite", ("absent_runtime",))
    with pytest.raises(InputError, match=r"budget.latency_format=tflite needs the tflite extra"):
        create_small_search("budget.latency_ms=5 budget.latency_format=tflite")
