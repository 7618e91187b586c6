"""Whether the model's training was too short, and whether evolution improved on the starting network."""

import math
from typing import NamedTuple

from pipeline.records.search import Child
from pipeline.report.history import History
from pipeline.report.recipes import count_epochs
from pipeline.report.results import Comparison, Results, RetrainingResult

MIN_EPOCHS = 5
MIN_PLANNED_FRACTION = 0.5
MAX_LATE_GAIN = 0.05  # a decaying learning rate adds a few points even to a long training


class ShortTraining(NamedTuple):
    reasons: list[str]
    suggested_steps: int


class EvolutionEvidence(NamedTuple):
    start: Child
    comparison: Comparison | None  # on the test images, if `start` was retrained with the model's recipe
    score_name: str | None  # the field of `Child` on which the search measured both networks alike


def detect_short_training(retraining: RetrainingResult, history: History) -> ShortTraining | None:
    epochs, planned_epochs = retraining.epoch_count, count_epochs(history.state.settings, retraining.data)
    curve, reasons = retraining.first.network.curve, []
    if epochs < MIN_EPOCHS:
        reasons.append(f"it ran for fewer than {MIN_EPOCHS} epochs")
    if epochs < MIN_PLANNED_FRACTION * planned_epochs:
        reasons.append(
            f"it ran for less than {MIN_PLANNED_FRACTION:.0%} of the {round(planned_epochs, 1):g} epochs"
            " that the search's settings planned"
        )
    early_accuracies = [accuracy for epoch, _, accuracy in curve if epoch <= 0.75 * curve[-1][0]]
    if early_accuracies and (gain := curve[-1][2] - max(early_accuracies)) > MAX_LATE_GAIN:
        reasons.append(
            f"its last quarter raised the best validation accuracy by {100 * gain:.1f} points,"
            f" which is more than {100 * MAX_LATE_GAIN:g}"
        )
    steps = (retraining.settings.retrain.steps or 0) * max(2, MIN_EPOCHS / epochs, planned_epochs / epochs)
    return ShortTraining(reasons, math.ceil(round(steps, 6))) if reasons else None


def assess_evolution(history: History, results: Results) -> EvolutionEvidence | None:
    """The starting network is the best founder, or else the best random child of the first population."""
    state = history.state
    first_population = [child for child in state.history[: state.settings.search.population] if not child.parents]
    chromosomes = {child.chromosome for child in history.founders or first_population}
    candidates = [child for child in history.ranking if child.chromosome in chromosomes]
    if state.winner is None or not candidates:
        return None
    start = candidates[0]
    if history.founders and start.birth != state.winner:
        start = max(candidates, key=state.compute_fitness_key)  # a weaker founder can be a finalist for its family
    # With shared weights, fitness at birth is measured on different versions of the bank.
    names = ["finalist_accuracy", "final_fitness", *([] if state.shares_weights else ["fitness"])]
    pair = start, state.history[state.winner]
    score_name = next((name for name in names if all(getattr(child, name) is not None for child in pair)), None)
    return EvolutionEvidence(start, results.compare_with_chromosome(history.format_chromosome(start)), score_name)
