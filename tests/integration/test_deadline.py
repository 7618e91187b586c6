"""`--minutes`, on a virtual clock that only training steps and probes advance."""

import itertools
import math

import pytest

from pipeline import steps
from pipeline.errors import InputError
from pipeline.experiments.pacing import fit_total_steps
from pipeline.experiments.retraining import Retraining, create_retrain_plan
from pipeline.records.evaluation import EvaluationResult
from pipeline.search import Search, create_search
from pipeline.settings import SettingsOverrides, change_settings
from pipeline.steps._prepare import ResolvedDataset
from pipeline.storage.bank import read_bank
from pipeline.storage.plans import read_retraining
from pipeline.training.executor import create_local_executor
from pipeline.training.timing import Deadline
from pipeline.training.trainer import Trainer
from tests.backbones import write_timm_weights
from tests.searches import prepare_digits
from tests.support import are_tensors_equal, download_last_checkpoint

TINY = "space.depth=1 space.blocks=2 space.growth=4,8 budget.macs=60k search.population=4"
PROFILE = f"{TINY} search.founder=true search.batch_size=16 retrain.batch_size=16"


class VirtualClock:
    def __init__(self):
        self.time, self.learning_rates = 0.0, []
        self.get_step_seconds = lambda: 0.25


@pytest.fixture
def clock(monkeypatch):
    clock, run_step = VirtualClock(), Trainer.run_step

    def run_timed_step(self, store, network, images, labels, recipe, learning_rate, *rest):
        clock.time += clock.get_step_seconds()
        clock.learning_rates.append(learning_rate / recipe.learning_rate)
        return run_step(self, store, network, images, labels, recipe, learning_rate, *rest)

    monkeypatch.setattr(Trainer, "run_step", run_timed_step)
    monkeypatch.setattr("pipeline.runtime.clock.read_clock", lambda: clock.time)
    monkeypatch.setattr("pipeline.training.timing.IMAGES_PER_TRAINING_IMAGE", 100)  # scoring takes no virtual time
    return clock


def create_paced_search(changes, seconds, profile="demo"):
    """`changes` count as the profile's values, which a deadline may alter."""
    settings = SettingsOverrides.read(set=changes).resolve_settings(profile)
    data = prepare_digits(settings.data)
    return create_search(settings, data, create_local_executor(data, settings), deadline=Deadline(seconds))


def create_retraining(changes, seconds, kind="ops", chromosome="5"):
    defaults = f"space.kind={kind} retrain.batch_size=8" + " space.growth=4 space.depth=1" * (kind == "ops")
    overrides = SettingsOverrides.read(set=dict(word.split("=") for word in f"{defaults} {changes}".split()))
    settings = overrides.resolve_settings("demo")
    data = prepare_digits(settings.data)
    plan = create_retrain_plan(settings, ResolvedDataset(data, "digits").info, {"Chromosome": chromosome}, "child")
    deadline = seconds and Deadline(seconds, overrides.explicit_values)
    return Retraining(plan, {}, create_local_executor(data, settings), deadline)


@pytest.mark.parametrize("slowdown", [0.6, 2])
@pytest.mark.parametrize("evaluator", ["bank", "bank-in-turn", "scratch"])
def test_a_search_ends_on_time_when_the_pace_changes(evaluator, slowdown, clock):
    clock.get_step_seconds = lambda: slowdown if clock.time > 20 else 1
    search = create_paced_search(f"{TINY} search.evaluator={evaluator} search.batch_size=8 finalists.steps=8", 150)
    list(search.run())
    assert clock.time == pytest.approx(150, rel=0.05)
    assert search.settings.search.generations == search.state.generation


def test_a_resumed_search_follows_the_stored_plan_without_a_clock(clock, tmp_path):
    search = create_paced_search(
        f"{TINY} search.batch_size=8 search.generations=12 search.steps=4 finalists.count=0", 25
    )
    next(filter(None, search.run()))
    search.write_checkpoint(tmp_path / "bank")
    clock.get_step_seconds = lambda: 1000
    resumed = Search(read_bank(tmp_path / "bank"), search.executor)
    list(resumed.run())
    assert resumed.settings == search.settings and resumed.state.generation == search.settings.search.generations > 1


def test_the_probe_stops_inside_a_generation_and_an_extension_continues_there(clock, monkeypatch, tmp_path, capsys):
    def probe_network(*_):
        clock.time += 10
        return EvaluationResult(0.5)

    monkeypatch.setattr("pipeline.search.evaluators.probe.probe_network", probe_network)
    changes = f"space.pretrained={write_timm_weights('mobilenetv3_small_050', tmp_path)} space.resolutions=32"
    search = create_paced_search(f"{changes} retrain.batch_size=4", 25, "cpu")
    list(search.run())
    assert len(search.state.history) == 3 and "winner is one of 3 founders" in capsys.readouterr().err
    checkpoint = search.create_checkpoint()
    checkpoint.reopen_search()
    extended = Search(checkpoint, search.executor, deadline=Deadline(clock.time + 15))
    list(extended.run())
    assert [child.chromosome for child in extended.state.history] == search.founders[:5]
    assert [child.generation for child in extended.state.history] == [1, 1, 1, 2, 2]


def test_a_short_run_trains_only_the_founder_and_ends_its_decay_on_time(clock, client, capsys):
    clock.get_step_seconds = lambda: 1.5 if clock.time > 30 else 0.5
    result = steps.run(minutes=1, set=PROFILE)
    assert clock.time == pytest.approx(60, rel=0.05)
    assert max(clock.learning_rates) > 0.9 and clock.learning_rates[-1] < 0.02
    messages = capsys.readouterr().err
    assert "too little time to search" in messages and "omits the second seed, the baseline" in messages
    plan, trainings = read_retraining(download_last_checkpoint(client, result["retrain_run_id"], "checkpoint"))
    logged_steps = client.get_run(result["retrain_run_id"]).data.params["retrain.steps"]
    assert result["children"] == 1 and list(trainings) == ["top1.0"]
    assert trainings["top1.0"].step == plan.settings.retrain.steps == int(logged_steps)


@pytest.mark.parametrize("slowdown", [0.5, 3])
def test_seeds_that_the_user_set_share_one_length_and_end_on_time(slowdown, clock):
    clock.get_step_seconds = lambda: 0.5 * (slowdown if clock.time > 30 else 1)
    task = create_retraining("retrain.seeds=2", 60)
    list(task.run())
    assert [training.step for training in task.trainings.values()] == [task.settings.retrain.steps] * 2
    assert clock.time == pytest.approx(60, rel=0.05)


def test_a_rising_resolution_starts_from_a_ridge_classifier_and_ends_on_time(clock, monkeypatch, tmp_path):
    sides, losses, run_step = [], [], Trainer.run_step

    def record_call(self, store, network, *rest):
        sides.append(network.image.height)
        losses.append((result := run_step(self, store, network, *rest)).loss.item())
        return result

    monkeypatch.setattr(Trainer, "run_step", record_call)
    clock.get_step_seconds = lambda: (sides[-1] / 40) ** 2
    changes = f"space.pretrained={write_timm_weights('mobilenetv3_small_050', tmp_path)} kernels=false augment=false"
    chromosome = "mobilenetv3_small_050,40,16,8,0/8,2,0,1,8/16,2,0,1,8"
    task = create_retraining(f"{changes} retrain.start_resolution=0.6 retrain.batch_size=32", 30, "mobile", chromosome)
    del sides[:], losses[:]
    list(task.run())
    assert task.settings.retrain.fine_tune_factor < 1  # lowered for so few steps, unlike the resolution that was set
    assert [side for side, _ in itertools.groupby(sides)] == [24, 32, 40]
    assert losses[0] < 0.9 * math.log(10) and clock.time == pytest.approx(30, rel=0.05)


@pytest.mark.parametrize(("epoch_count", "expected"), [(0.5, (False, 1.0)), (6, (False, 0.6)), (20, ("always", 0.3))])
def test_a_deadline_that_allows_few_epochs_weakens_the_augmentation(clock, epoch_count, expected):
    task = create_retraining("retrain.seeds=1", None)
    profile = {"retrain.distort": "always", "retrain.crop": 0.3, "retrain.epochs": 60, "retrain.steps": None}
    task.plan.settings = change_settings(task.settings, profile)
    seconds = epoch_count * task.executor.trainer.batches.count_epoch_steps(8) * clock.get_step_seconds()
    recipe = Retraining(task.plan, {}, task.executor, Deadline(seconds)).settings.retrain
    assert (recipe.distort, recipe.crop) == expected


def test_a_resumed_retraining_keeps_its_last_planned_length(clock, tmp_path):
    task = create_retraining("", 12)
    list(itertools.islice(task.run(), 5))
    task.write_checkpoint(tmp_path / "checkpoint")
    clock.get_step_seconds = lambda: 1000
    resumed = Retraining(*read_retraining(tmp_path / "checkpoint"), task.executor)
    list(resumed.run())
    assert resumed.trainings["top1.0"].step == task.step_count == pytest.approx(12 / 0.25, abs=6)


def test_rounds_do_not_change_a_training_whose_length_the_user_set(clock):
    paced, unpaced = (create_retraining("retrain.steps=24", seconds) for seconds in (1000, None))
    list(paced.run()), list(unpaced.run())
    assert are_tensors_equal(paced.trainings["top1.0"].tensors, unpaced.trainings["top1.0"].tensors)


def test_a_deadline_that_the_preparation_has_used_up_is_refused(client, monkeypatch):
    monkeypatch.setattr("pipeline.runtime.clock.read_clock", itertools.count(1, 60).__next__)
    with pytest.raises(InputError, match="too short: loading the data"):
        steps.run(minutes=1)


@pytest.mark.parametrize(
    ("total_steps", "expected_names", "has_baseline"),
    [
        (60, "top1.0 top1.1 founder.0 founder.1", True),
        (59, "top1.0 top1.1", True),
        (20, "top1.0", True),
        (1, "top1.0", False),
    ],
)
def test_the_founder_the_second_seed_and_the_baseline_are_dropped_in_turn(total_steps, expected_names, has_baseline):
    plan = create_retraining(f"retrain.steps=10 retrain.total_steps={total_steps}", None).plan
    plan.baseline_candidates = [plan.candidates[0].model_copy(update={"role": "densenet"})]
    plan.candidates += [c.model_copy(update={"key": "founder", "role": "founder"}) for c in plan.candidates]
    fit_total_steps(plan, 1000, ())
    assert [candidate.job_name for candidate in plan.candidates] == expected_names.split()
    assert bool(plan.baseline_candidates) == has_baseline
