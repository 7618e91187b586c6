"""The evaluator interface. Its defaults suit an evaluator that trains each child standalone."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from pydantic import BaseModel

from pipeline.architecture import Architecture
from pipeline.evolution import Observation
from pipeline.models.bank import Bank
from pipeline.records.evaluation import EvaluationResult
from pipeline.records.search import Child, SearchCheckpoint
from pipeline.records.training import sum_steps
from pipeline.settings import SearchSettings
from pipeline.spaces.constrained import ConstrainedSpace
from pipeline.storage.versioning import parse_record
from pipeline.training.executor import Executor


class EvaluatorState(BaseModel):
    results: dict[int, EvaluationResult] = {}  # by birth, since the last `take_results`


class Evaluator[State: EvaluatorState](ABC):
    """It reads the search's state, and writes only its own state, the bank and the trainings."""

    state_class: type[State]
    shares_weights: ClassVar[bool]
    supports_rescoring: ClassVar[bool] = False
    fitness_is_accuracy: ClassVar[bool] = True
    trains: ClassVar[bool] = True
    min_finalist_images: ClassVar[int] = 0  # with fewer validation images, there are no finalists

    def __init__(self, checkpoint: SearchCheckpoint, space: ConstrainedSpace, executor: Executor, bank: Bank) -> None:
        self.search, self.trainings = checkpoint.state, checkpoint.trainings
        self.pretrained = checkpoint.pretrained.tensors
        self.space, self.executor, self.bank = space, executor, bank
        self.seed = self.search.settings.seed
        step_count = 1 if self.search.skips_evolution else executor.trainer.count_steps(self.recipe, self.recipe)
        self.step_count = step_count if self.trains else 0  # of one training
        stored = checkpoint.evaluator_state
        self.state = parse_record(self.state_class, stored, "The evaluator's state") if stored else self.state_class()

    @property
    def recipe(self) -> SearchSettings:
        """A deadline changes its `generations` during the search."""
        return self.search.settings.search

    @abstractmethod
    def evaluate_children(self, children: Sequence[Child]) -> Iterator[int]:
        """Put a result for each child in `state.results`. After a resume, it is called again with the same children.

        Yield whenever the search can be checkpointed, with the number of steps to add to the search's total.
        """

    def estimate_selection_bias(self) -> float:
        """Return the lead in fitness over the best founder that evolution can reach by fitting the noise."""
        return 0.0

    def rescore_children(self, children: Sequence[Child], max_images: int | None, seed: int) -> Iterator[int]:
        """As `evaluate_children`, but without training. It gives no results unless `supports_rescoring`."""
        yield from ()

    def take_results(self) -> dict[int, EvaluationResult]:
        results, self.state.results = self.state.results, {}
        return results

    def make_observation(self, child: Child, value: float | None) -> Observation:
        return Observation(child.birth, child.chromosome, value)

    def decode_child(self, child: Child) -> Architecture:
        return self.space.space.decode_proxy(child.chromosome)

    def clear_trainings(self) -> int:
        """Return the steps that they took."""
        step_count = sum_steps(self.trainings)
        self.trainings.clear()
        return step_count

    def count_remaining_steps(self) -> int:
        """Return the training steps that remain, assuming no early stop."""
        child_count = (self.recipe.generations - self.search.generation) * self.recipe.children_per_generation
        return max(0, (child_count - len(self.state.results)) * self.step_count)

    def get_scoring_progress(self) -> tuple[int, int]:
        """Return the completed and total work that is not training, in the time of as many steps."""
        return 0, 0

    @staticmethod
    def count_trainings(recipe: SearchSettings) -> int:
        """Return the number of trainings of `step_count` steps in a whole search."""
        return recipe.generations * recipe.children_per_generation
