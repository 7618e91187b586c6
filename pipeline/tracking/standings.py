"""The values of a child's run that change as the search goes on, and that order the leaderboard."""

import math
from typing import NamedTuple

from pipeline.records.search import Child, SearchState

SORT_KEY = "sort_key"
SORT_KEY_STEP = 1e-12
WINNER, REPEATED, OVER_BUDGET, FAILED, RANKED = "winner", "repeated", "over budget", "failed", "ranked"
MUTABLE_SCORES = {"final_fitness", "finalist_accuracy", "latency_ms"}
MUTABLE_METRICS = {*MUTABLE_SCORES, "pareto", SORT_KEY}


class Standing(NamedTuple):
    status: str
    metrics: dict[str, float]  # those of MUTABLE_METRICS that apply


def compute_initial_standing(state: SearchState, child: Child) -> Standing:
    """The sort key is the objective at birth. Of two equal ones, the earlier child has the higher key."""
    scores = child.model_dump(include=MUTABLE_SCORES, exclude_none=True)
    if child.failure:
        return Standing(FAILED, scores)
    sort_key = state.compute_objective(child, child.fitness) - child.birth * SORT_KEY_STEP
    return Standing(RANKED, scores | {SORT_KEY: sort_key})


def compute_standings(state: SearchState) -> list[Standing]:
    """Return the standing of each child, by birth. Descending sort keys give the order of `rank_children`.

    A rank would change for most children in every generation, at one request each. A sort key changes only for a
    child that a later score promotes, or that leaves the ranking.
    """
    standings = [compute_initial_standing(state, child) for child in state.history]
    ranking, sort_key = state.rank_children(), -math.inf
    for child in reversed(ranking):
        metrics = standings[child.birth].metrics
        sort_key = metrics[SORT_KEY] = metrics[SORT_KEY] if metrics[SORT_KEY] > sort_key else sort_key + SORT_KEY_STEP
    ranked, eligible = ({child.birth for child in group} for group in (ranking, state.select_eligible_children()))
    for birth, (status, metrics) in enumerate(standings):
        if status == RANKED and birth not in ranked:
            del metrics[SORT_KEY]
            standings[birth] = Standing(REPEATED if birth in eligible else OVER_BUDGET, metrics)
    if state.winner is not None:
        standings[state.winner] = standings[state.winner]._replace(status=WINNER)
        front = {child.birth for child in state.find_pareto_front()}
        for child in state.history:
            if child.birth in front or child.final_fitness is not None or child.finalist_accuracy is not None:
                standings[child.birth].metrics["pareto"] = float(child.birth in front)
    return standings
