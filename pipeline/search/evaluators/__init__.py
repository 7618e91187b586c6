"""The ways to measure fitness, by their name in `search.evaluator`."""

from pipeline.search.evaluators.bank import BankEvaluator
from pipeline.search.evaluators.base import Evaluator
from pipeline.search.evaluators.in_turn import InTurnEvaluator
from pipeline.search.evaluators.probe import ProbeEvaluator
from pipeline.search.evaluators.scratch import ScratchEvaluator

__all__ = ["EVALUATORS", "Evaluator"]

EVALUATORS: dict[str, type[Evaluator]] = {
    "bank": BankEvaluator,
    "bank-in-turn": InTurnEvaluator,
    "probe": ProbeEvaluator,
    "scratch": ScratchEvaluator,
}
