"""The `probe` evaluator."""

import math
from collections.abc import Iterator, Sequence

from pipeline.records.search import Child
from pipeline.search.evaluators.base import Evaluator, EvaluatorState
from pipeline.training.probe import MIN_VALIDATION_IMAGES, count_probe_images, probe_network

STEPS_PER_PROBE = 7  # training steps that take about as long
# Over the square root of the image count. Mutants with leads of up to 1.3 fine-tuned no better than their founders.
SELECTION_BIAS = 1.5


class ProbeEvaluator(Evaluator[EvaluatorState]):
    """Scores each child's pretrained features with a linear probe on the same training images. Nothing is trained."""

    state_class = EvaluatorState
    shares_weights = fitness_is_accuracy = trains = False
    min_finalist_images = MIN_VALIDATION_IMAGES

    def evaluate_children(self, children: Sequence[Child]) -> Iterator[int]:
        for child in children:
            if child.birth not in self.state.results:
                self.state.results[child.birth] = probe_network(
                    self.executor.trainer,
                    self.decode_child(child),
                    self.pretrained,
                    self.recipe.score_images,
                    self.seed,
                )
                yield 0

    def estimate_selection_bias(self) -> float:
        """Every child is scored on the same images, so evolution overfits them."""
        return SELECTION_BIAS / math.sqrt(count_probe_images(self.executor.trainer, self.recipe.score_images))

    def get_scoring_progress(self) -> tuple[int, int]:
        completed = len(self.search.history) + len(self.state.results)
        total = completed if self.search.stop_reason else self.recipe.generations * self.recipe.children_per_generation
        return STEPS_PER_PROBE * completed, STEPS_PER_PROBE * total
