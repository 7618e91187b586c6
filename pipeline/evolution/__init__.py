"""Search strategies with an ask/tell interface and a JSON-serializable state. No torch, no MLflow."""

from pipeline.evolution.base import Observation, Proposal, SearchSpaceView, Strategy
from pipeline.evolution.classic import Genetic, RandomSearch, Regularized
from pipeline.evolution.guided import Guided, find_founders
from pipeline.settings import SearchSettings

__all__ = ["STRATEGIES", "Observation", "Proposal", "SearchSpaceView", "Strategy", "find_founders", "make_strategy"]

STRATEGIES: dict[str, type[Strategy]] = {
    "guided": Guided,
    "regularized": Regularized,
    "genetic": Genetic,
    "random": RandomSearch,
}


def make_strategy(settings: SearchSettings, space: SearchSpaceView, seed: int) -> Strategy:
    return STRATEGIES[settings.strategy](settings, space, seed)
