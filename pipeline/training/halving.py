"""Successive halving (Jamieson and Talwalkar, 2016), which selects the winner of a search and each baseline.

After each rung, the better half continues to twice as many steps, with its weights and optimizer state. A rung has a
whole learning rate schedule of its own, so that networks are compared at a low rate and with settled BN statistics.
"""

import math
from collections.abc import Callable, Generator, Mapping

import numpy as np

from pipeline.analysis.statistics import compute_image_weights, rank_with_prior
from pipeline.records.training import TrainingStates
from pipeline.settings import Recipe
from pipeline.training.executor import Executor
from pipeline.training.standalone import IMAGE_SCORES, TrainingJob


def list_rung_sizes(candidate_count: int) -> list[int]:
    """The last rung has two candidates."""
    if candidate_count <= 2:
        return [2] * (candidate_count == 2)
    return [candidate_count, *list_rung_sizes(math.ceil(candidate_count / 2))]


def compute_rung_end(candidate_count: int, step_count: float) -> float:
    """Return the step at which a rung ends, if the last one ends at `step_count`."""
    return step_count / 2 ** (len(list_rung_sizes(candidate_count)) - 1)


def count_halving_steps(candidate_count: int, step_count: float, scoring_steps: float = 0) -> float:
    """Return the steps of all candidates, with `scoring_steps` for each score."""
    sizes = list_rung_sizes(candidate_count)
    ends = [compute_rung_end(size, step_count) for size in sizes]
    return sum(size * (end - start + scoring_steps) for size, start, end in zip(sizes, [0, *ends], ends, strict=False))


def make_rung_recipe(recipe: Recipe) -> Recipe:
    """TrivialAugment and a rising resolution help only in a long training."""
    return recipe.model_copy(update={"distort": False, "start_resolution": 1.0})


def run_successive_halving(
    executor: Executor,
    jobs: Mapping[str, TrainingJob],
    trainings: TrainingStates,
    penalties: Mapping[str, float] | None = None,
    replan_steps: Callable[[int, int], int | None] = lambda *_: None,
) -> Generator[None, None, list[str]]:
    """Return the names in the last rung, best first. `jobs` have equal `steps`, and are in order of prior preference.

    `penalties` are subtracted from the scores. Between rungs, `replan_steps(survivor_count, step)` may replace `steps`.
    """
    step_count = next(iter(jobs.values())).steps
    rung = max((trainings[name].rung for name in jobs if name in trainings), default=0)
    names = [name for name in jobs if not rung or (name in trainings and trainings[name].rung == rung)]
    while True:
        end_step = math.ceil(compute_rung_end(max(2, len(names)), step_count))
        yield from executor.run_jobs({name: _make_rung_job(jobs[name], end_step) for name in names}, trainings)
        ranking = _rank_candidates(executor, names, trainings, penalties or {})
        survivors = [name for name in names if name in ranking[: math.ceil(len(names) / 2)]]
        if len(survivors) > 1:
            step_count = replan_steps(len(survivors), end_step) or step_count
        is_last = len(survivors) < 2 or math.ceil(compute_rung_end(len(survivors), step_count)) <= end_step
        if is_last:
            return ranking
        for name in names:
            if name in survivors:
                trainings[name].promote_to_next_rung()
            else:
                trainings[name].tensors = {}
        names = survivors


def _make_rung_job(job: TrainingJob, end_step: int) -> TrainingJob:
    return job._replace(steps=end_step, is_candidate=True, recipe=make_rung_recipe(job.recipe))


def _rank_candidates(
    executor: Executor, names: list[str], trainings: TrainingStates, penalties: Mapping[str, float]
) -> list[str]:
    """Leave out those that failed."""
    batches = executor.trainer.batches
    names = [name for name in names if not trainings[name].require_result().failure]
    labels = batches.labels["validation"].cpu().numpy()
    scores = np.array([trainings[name].tensors[IMAGE_SCORES].cpu().numpy() - penalties.get(name, 0) for name in names])
    weights = compute_image_weights(len(labels), labels if batches.unbalanced else None)
    return [names[index] for index in rank_with_prior(scores, weights)]
