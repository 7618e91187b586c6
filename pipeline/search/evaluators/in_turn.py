"""The `bank-in-turn` evaluator, from the 2020 paper."""

from collections.abc import Iterator, Sequence

from pipeline.evolution import Observation
from pipeline.records.search import Child
from pipeline.runtime.seeds import derive_seed
from pipeline.search.evaluators.base import Evaluator, EvaluatorState
from pipeline.training.standalone import StandaloneStore, TrainingJob, initialize_training, train_standalone

DRIFT_GROUP_SIZE = 8  # consecutive children whose scores a surrogate treats as comparable


class InTurnEvaluator(Evaluator[EvaluatorState]):
    """Each child copies its weights from the bank, trains, is scored once, and writes them back.

    Each depends on the one before it, so all train in this process, whatever the executor.
    """

    state_class = EvaluatorState
    shares_weights = True

    def evaluate_children(self, children: Sequence[Child]) -> Iterator[int]:
        for child in children:
            if child.birth in self.state.results:
                continue
            network, name, seed = self.decode_child(child), str(child.birth), derive_seed(self.seed, child.birth)
            job = TrainingJob(
                network, self.recipe, self.step_count, seed, self.recipe.score_images, pretrained=self.pretrained
            )
            inherits = child.birth >= self.recipe.population or self.search.is_warm_start
            job = job._replace(fits_classifier=not inherits)
            self.bank.allocate_entries([network])
            if name not in self.trainings:
                self.trainings[name] = initialize_training(job, self.bank.read_rows(network) if inherits else ())
            training = self.trainings[name]
            yield from (0 for _ in train_standalone(self.executor.trainer, job, training))
            result = self.state.results[child.birth] = training.require_result()
            if not result.failure:
                self.bank.write_rows(network, StandaloneStore(training, self.recipe).rows)
            yield self.clear_trainings()

    def make_observation(self, child: Child, value: float | None) -> Observation:
        return Observation(child.birth, child.chromosome, value, drift_group=child.birth // DRIFT_GROUP_SIZE)
