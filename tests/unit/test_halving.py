"""Successive halving, and its ranking with a prior."""

import numpy as np
import pytest

from pipeline.analysis.statistics import rank_with_prior
from pipeline.training.halving import count_halving_steps, list_rung_sizes, run_successive_halving
from pipeline.training.standalone import TrainingJob
from pipeline.training.trainer import Trainer
from tests.searches import create_small_search


def halve_learning_rates(learning_rates, step_count, **options):
    """Return the ranking and the trainings of one network with each of `learning_rates`."""
    search, trainings, ranking = create_small_search(), {}, []
    network, recipe = search.space.decode_chromosome(search.constrained_space.founder), search.settings.retrain
    jobs = {
        str(rate): TrainingJob(network, recipe.model_copy(update={"learning_rate": rate, "clip": None}), step_count, 0)
        for rate in learning_rates
    }

    def run_halving():
        ranking.extend((yield from run_successive_halving(search.executor, jobs, trainings, **options)))

    list(run_halving())
    return ranking, trainings


def test_survivors_continue_and_each_rung_decays_its_learning_rate(monkeypatch):
    rates, run_step = [], Trainer.run_step

    def record_call(self, store, network, images, labels, recipe, learning_rate, *rest):
        rates.extend([learning_rate / 0.2] * (recipe.learning_rate == 0.2))
        return run_step(self, store, network, images, labels, recipe, learning_rate, *rest)

    monkeypatch.setattr(Trainer, "run_step", record_call)
    ranking, trainings = halve_learning_rates([1e-9, 0.01, 0.2, 1e30, 2e-9], 80)
    assert ranking == ["0.2", "0.01"]
    assert [training.step for training in trainings.values() if not training.result.failure] == [40, 80, 80, 20]
    assert len(rates) == 80 and all(rates[end - 1] < 0.05 for end in (20, 40, 80)) and max(rates[40:]) > 0.9
    assert not trainings["1e-09"].tensors


def test_a_penalty_counts_against_a_candidate():
    assert halve_learning_rates([0.2, 1e-9], 20, penalties={"0.2": 1})[0][0] == "1e-09"


def test_halving_ends_when_replanning_leaves_no_steps():
    ranking, trainings = halve_learning_rates([0.1, 0.2, 0.3], 4, replan_steps=lambda count, step: 1)
    assert len(ranking) == 3 and {training.step for training in trainings.values()} == {2}


def test_the_cost_counts_continued_steps_once():
    assert list_rung_sizes(6) == [6, 3, 2]
    assert count_halving_steps(6, 240, scoring_steps=1) == 6 * 60 + 3 * 60 + 2 * 120 + 11


@pytest.mark.parametrize(("lead", "image_count", "rate_range"), [(0, 30, (0, 0.15)), (0.02, 5000, (0.95, 1))])
def test_the_prior_is_overturned_only_by_a_lead_beyond_noise(lead, image_count, rate_range):
    random, weights = np.random.default_rng(0), np.full(image_count, 1 / image_count)
    trials = random.normal([[0], [lead]], 0.2, (200, 2, image_count)) + random.random((200, 1, image_count))
    assert rate_range[0] <= np.mean([rank_with_prior(scores, weights)[0] for scores in trials]) <= rate_range[1]
