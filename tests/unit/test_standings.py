"""The order and the statuses of a leaderboard's children."""

from random import Random

import pytest

from pipeline.tracking.standings import SORT_KEY, compute_initial_standing, compute_standings
from tests.reports import make_state, prepare_noise


def make_random_state(seed, child_count=60):
    """Scores have many ties, and some children are repeated, failed or over the latency budget."""
    random = Random(seed)
    changes = {"budget.latency_ms": 10} | ({"objective.macs": 0.01} if seed % 2 else {})
    state = make_state(prepare_noise(), child_count, changes)
    for birth in range(child_count):
        state.update_child(birth, fitness=random.randrange(-2, 6) / 8, final_fitness=None, latency_ms=5)
    for name, values in {
        "final_fitness": [0.0, 0.25, 0.25, 0.5, 0.5, 0.75],
        "finalist_accuracy": [0.1, 0.1, 0.9],
        "failure": ["diverged"] * 3,
        "latency_ms": [11] * 3,
    }.items():
        for birth, value in zip(random.sample(range(child_count), len(values)), values, strict=True):
            state.update_child(birth, **{name: value})
    state.winner = random.choice(state.select_eligible_children()).birth
    return state


@pytest.mark.parametrize("seed", range(20))
def test_sort_keys_strictly_decrease_along_the_ranking_and_omit_all_other_children(seed):
    state = make_random_state(seed)
    keys = {
        birth: row.metrics[SORT_KEY] for birth, row in enumerate(compute_standings(state)) if SORT_KEY in row.metrics
    }
    assert sorted(keys, key=keys.get, reverse=True) == [child.birth for child in state.rank_children()]
    assert len(set(keys.values())) == len(keys)


def test_statuses_name_the_winner_and_the_reason_for_each_omission():
    state = make_state(prepare_noise(), 5, {"budget.latency_ms": 10})
    for birth in range(5):
        state.update_child(birth, chromosome=(birth + 1,) * 5, latency_ms=5)
    state.update_child(0, failure="diverged")
    state.update_child(1, latency_ms=11)
    state.update_child(2, chromosome=state.history[4].chromosome)
    statuses = [standing.status for standing in compute_standings(state)]
    assert statuses == ["failed", "over budget", "repeated", "ranked", "winner"]


def test_of_5000_children_only_the_rescored_ones_need_an_update():
    state, random = make_state(prepare_noise(), 1), Random(0)
    state.history = [
        state.history[0].model_copy(
            update={"birth": birth, "chromosome": (birth,), "fitness": random.randrange(32) / 32, "final_fitness": None}
        )
        for birth in range(5000)
    ]
    logged, rescored = [compute_initial_standing(state, child) for child in state.history], range(0, 5000, 250)
    for birth in rescored:
        state.update_child(birth, final_fitness=random.random())
    assert [birth for birth, row in enumerate(compute_standings(state)) if row != logged[birth]] == list(rescored)
