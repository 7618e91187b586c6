"""The `scratch` evaluator."""

from collections.abc import Iterator, Sequence

from pipeline.records.evaluation import EvaluationResult, Failure
from pipeline.records.search import Child
from pipeline.search.evaluators.base import Evaluator, EvaluatorState
from pipeline.training.standalone import TrainingJob


class ScratchEvaluator(Evaluator[EvaluatorState]):
    """Trains each distinct chromosome once, from its initial weights."""

    state_class = EvaluatorState
    shares_weights = False

    def evaluate_children(self, children: Sequence[Child]) -> Iterator[int]:
        if self.state.results:
            return
        format_chromosome = self.space.space.format_chromosome
        evaluated = {child.chromosome: child for child in self.search.history}
        jobs = {
            format_chromosome(child.chromosome): TrainingJob(
                self.decode_child(child),
                self.recipe,
                self.step_count,
                self.seed,
                self.recipe.score_images,
                pretrained=self.pretrained,
            )
            for child in children
            if child.chromosome not in evaluated
        }
        yield from (0 for _ in self.executor.run_jobs(jobs, self.trainings))
        for child in children:
            if (earlier := evaluated.get(child.chromosome)) is None:
                result = self.trainings[format_chromosome(child.chromosome)].require_result()
            elif earlier.failure:
                result = EvaluationResult(failure=Failure(earlier.failure))
            else:
                result = EvaluationResult(earlier.fitness)
            self.state.results[child.birth] = result
        yield self.clear_trainings()
