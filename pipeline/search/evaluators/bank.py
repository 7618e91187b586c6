"""The `bank` evaluator."""

import itertools
from collections.abc import Iterator, Sequence
from random import Random

from pipeline.architecture import Architecture
from pipeline.evolution import Observation, find_founders
from pipeline.records.evaluation import EvaluationResult
from pipeline.records.search import Child
from pipeline.runtime.seeds import derive_seed
from pipeline.search.evaluators.base import Evaluator, EvaluatorState
from pipeline.settings import SearchSettings
from pipeline.training.executor import BankTrainingSpec

WARMUP_NETWORK_COUNT = 32  # in a warm-up round: the founders in turn, or else random children
FINAL_SCORE_FACTOR = 5  # times `search.score_images`


class BankEvaluatorState(EvaluatorState):
    warmup_round_count: int = 0  # complete rounds
    round_step: int = 0  # steps of the current round
    bank_step: int = 0  # steps of all rounds


class BankEvaluator(Evaluator[BankEvaluatorState]):
    """In each round, the children train the bank in round-robin order. All are then scored on that version of it."""

    state_class = BankEvaluatorState
    shares_weights = supports_rescoring = True

    def evaluate_children(self, children: Sequence[Child]) -> Iterator[int]:
        state, generation = self.state, self.search.generation
        while generation == 0 and state.warmup_round_count < self.recipe.warmup:
            founders = itertools.islice(itertools.cycle(find_founders(self.recipe, self.space)), WARMUP_NETWORK_COUNT)
            networks = [(self.space.space.decode_proxy(founder), None) for founder in founders]
            yield from self._train_round(networks, f"warm-up {state.warmup_round_count}")
            state.warmup_round_count, state.round_step = state.warmup_round_count + 1, 0
        yield from self._train_round([(self.decode_child(child), child.birth) for child in children], generation)
        yield from self.rescore_children(
            children, self.recipe.score_images, derive_seed(self.seed, "score", generation)
        )

    def _train_round(self, networks: Sequence[tuple[Architecture, int | None]], label: int | str) -> Iterator[int]:
        """Run the round's remaining steps on `networks`, each with its birth if any, and on random networks."""
        state, random_share, space = self.state, self.recipe.random_share, self.space
        if state.round_step >= self.step_count:
            return
        random = Random(derive_seed(self.seed, "round", label))
        order = list(networks) if random_share < 1 else []
        random_count = round(len(order) * random_share / (1 - random_share)) if order else WARMUP_NETWORK_COUNT
        for _ in range(min(random_count, self.step_count)):
            order.append((space.space.decode_proxy(space.sample(random)), None))
            yield 0  # sampling is slow under a latency budget
        random.shuffle(order)
        architectures = [architecture for architecture, _ in order]
        self.bank.allocate_entries(architectures)
        spec = BankTrainingSpec(architectures, self.recipe, self.seed, state.bank_step + self.count_remaining_steps())
        steps = range(state.bank_step, state.bank_step + self.step_count - state.round_step)
        for losses in self.executor.train_bank(self.bank, spec, steps):
            for step, loss in enumerate(losses, state.bank_step):
                if loss.failure and (birth := order[step % len(order)][1]) is not None:
                    state.results[birth] = loss
            state.bank_step += len(losses)
            state.round_step += len(losses)
            yield len(losses)

    def rescore_children(self, children: Sequence[Child], max_images: int | None, seed: int) -> Iterator[int]:
        results = self.state.results
        networks = {child.birth: self.decode_child(child) for child in children if child.birth not in results}
        self.bank.allocate_entries(networks.values())
        for birth, result in self.executor.score_on_bank(self.bank, networks, max_images, seed):
            results[birth] = result
            yield 0

    def take_results(self) -> dict[int, EvaluationResult]:
        self.state.round_step = 0
        return super().take_results()

    def make_observation(self, child: Child, value: float | None) -> Observation:
        return Observation(child.birth, child.chromosome, value, bank_version=self.search.generation)

    def count_remaining_steps(self) -> int:
        round_count = self.recipe.generations - self.search.generation
        if self.search.generation == 0:
            round_count += self.recipe.warmup - self.state.warmup_round_count
        return max(0, round_count * self.step_count - min(self.state.round_step, self.step_count))

    @staticmethod
    def count_trainings(recipe: SearchSettings) -> int:
        return recipe.warmup + recipe.generations
