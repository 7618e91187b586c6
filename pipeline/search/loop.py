"""The search loop: ask, evaluate, tell; then the final scoring, the finalists and the winner."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.errors import ExecutionError, InputError
from pipeline.evolution import Proposal, find_founders, make_strategy
from pipeline.export.latency import make_latency_function
from pipeline.models.bank import iterate_slices
from pipeline.records.evaluation import EvaluationResult
from pipeline.records.search import Child, SearchCheckpoint, SearchPhase
from pipeline.records.training import sum_steps
from pipeline.runtime.seeds import derive_seed
from pipeline.search.evaluators import EVALUATORS
from pipeline.search.evaluators.bank import FINAL_SCORE_FACTOR
from pipeline.search.finalists import find_best_founder, prefer_best_founder, select_finalists
from pipeline.search.pacing import DeadlinePacer, SearchPacer
from pipeline.settings import COST_COLUMNS, Settings
from pipeline.spaces.constrained import COST_COUNTERS, ConstrainedSpace
from pipeline.storage.bank import write_bank
from pipeline.training.executor import Executor, create_bank
from pipeline.training.halving import count_halving_steps, run_successive_halving
from pipeline.training.standalone import TrainingJob
from pipeline.training.timing import Deadline

MIN_FAILURES_TO_STOP = 4
WINNER_LATENCY_RUNS = 51


class Search:
    def __init__(
        self,
        checkpoint: SearchCheckpoint,
        executor: Executor,
        latency_function: Callable[..., float] | None = None,
        deadline: Deadline | None = None,
    ) -> None:
        """Continue from `checkpoint`. With a `deadline`, the remaining work adapts to it."""
        self.state, self.trainings, self.executor = checkpoint.state, checkpoint.trainings, executor
        self.pending_children, self.pretrained = checkpoint.pending_children, checkpoint.pretrained
        state, device = self.state, executor.trainer.device
        self.latency_function = latency_function or make_latency_function(state.settings.budget, device)
        self.space = state.make_space()
        self.constrained_space = ConstrainedSpace(
            self.space, state.settings.budget, state.settings.objective, self.latency_function, checkpoint.latencies
        )
        self.pacer = DeadlinePacer(state, self.constrained_space, executor, deadline) if deadline else SearchPacer()
        settings = state.settings
        self.founders = find_founders(settings.search, self.constrained_space)
        self.strategy = make_strategy(settings.search, self.constrained_space, settings.seed)
        if checkpoint.strategy_state:
            self.strategy.load_state_dict(checkpoint.strategy_state)
        self.bank = create_bank(settings.search, settings.seed, device)
        self.bank.pretrained = self.pretrained.tensors
        self.bank.load_entries(checkpoint.entries)
        self.evaluator = EVALUATORS[settings.search.evaluator](checkpoint, self.constrained_space, executor, self.bank)
        self._require_trained_entries()

    @property
    def settings(self) -> Settings:
        return self.state.settings

    @property
    def finalist_step_count(self) -> int:
        return self.executor.trainer.count_steps(self.settings.finalists, self.settings.retrain)

    def run(self) -> Iterator[bool | None]:
        """Yield whenever the search can be checkpointed: True after a generation and at the end, else a false value."""
        state = self.state
        while state.phase is SearchPhase.EVOLUTION and self._propose_children():
            births = self.strategy.select_children_to_rescore() if state.supports_rescoring else []
            children = self.pending_children + [state.history[birth] for birth in births]
            yield from self._count_steps(self.evaluator.evaluate_children([c for c in children if not c.failure]))
            self._complete_generation(children, self.evaluator.take_results())
            yield True
            self._require_successful_children()
        if state.phase is SearchPhase.FINAL_SCORING:
            yield from self._run_final_scoring()
            state.phase = SearchPhase.FINALISTS
        if state.phase is SearchPhase.FINALISTS:
            ranking = prefer_best_founder(state, self.founders, self.evaluator.estimate_selection_bias())
            best_finalists = yield from self._halve_finalists(ranking)
            self._record_winner(self._confirm_winner([*best_finalists, *ranking]))
        yield True

    def create_checkpoint(self) -> SearchCheckpoint:
        return SearchCheckpoint(
            self.state,
            self.pending_children,
            self.constrained_space.latencies,
            self.strategy.state_dict(),
            self.evaluator.state.model_dump(mode="json"),
            self.trainings,
            self.bank.get_entries(),
            self.pretrained,
        )

    @property
    def checkpoint_name(self) -> str:
        return f"generation-{self.state.generation:06d}.safetensors"

    def write_checkpoint(self, path: Path) -> None:
        write_bank(path, self.create_checkpoint())

    def get_progress(self) -> tuple[int, int]:
        """Return the completed and the total number of steps."""
        state, completed = self.state, self.state.steps + sum_steps(self.trainings)
        remaining = self.evaluator.count_remaining_steps() if state.phase is SearchPhase.EVOLUTION else 0
        if state.phase is not SearchPhase.FINISHED:
            remaining += round(count_halving_steps(state.count_finalists(), self.finalist_step_count))
        scored, to_score = self.evaluator.get_scoring_progress()
        return completed + scored, max(completed, state.steps + remaining) + to_score

    def _count_steps(self, step_counts: Iterator[int]) -> Iterator[bool]:
        """Run the evaluator. At the end of the phase's time, stop it if it is scoring one child after another."""
        can_stop = self.state.phase is SearchPhase.FINAL_SCORING or not self.evaluator.trains
        for step_count in step_counts:
            self.state.steps += step_count
            yield False
            if can_stop and self.pacer.is_phase_over():
                return

    def _stop_evolution(self, reason: str) -> None:
        self.state.stop_reason, self.state.phase = reason, SearchPhase.FINAL_SCORING

    def _propose_children(self) -> bool:
        """Fill `pending_children` unless a generation is in progress. Return False if the evolution has stopped."""
        if self.pending_children:
            return True
        search = self.settings.search
        if self.state.generation >= search.generations:
            self._stop_evolution("all generations ran")
        elif proposals := self.strategy.ask(1 if self.state.skips_evolution else search.children_per_generation):
            self.pending_children = [
                self._create_child(*pair) for pair in enumerate(proposals, len(self.state.history))
            ]
        else:
            self._stop_evolution("the space has no more children to try")
        return bool(self.pending_children)

    def _create_child(self, birth: int, proposal: Proposal) -> Child:
        chromosome, space = proposal.chromosome, self.constrained_space
        create = partial(
            Child, birth=birth, generation=self.state.generation + 1, chromosome=chromosome, parents=proposal.parents
        )
        if reason := self.space.find_infeasibility(chromosome):
            return create(failure=f"infeasible: {reason}")
        names = [*COST_COUNTERS, *["latency_ms"] * space.measures_latency]
        costs: dict[str, Any] = {COST_COLUMNS[name]: space.compute_cost(chromosome, name) for name in names}
        return create(**costs)

    def _complete_generation(self, children: list[Child], results: dict[int, EvaluationResult]) -> None:
        """Tell the strategy the `results` of `children`, add the new ones to the history, and check the early stops."""
        state, search = self.state, self.settings.search
        children = list(itertools.takewhile(lambda child: child.failure or child.birth in results, children))
        observations = []
        for child in children:
            accuracy = None if child.failure else results[child.birth].value
            objective = None if accuracy is None else state.compute_objective(child, accuracy)
            observations.append(self.evaluator.make_observation(child, objective))
        self.strategy.tell(observations)
        previous_best, first_birth = self._find_best_objective(), len(state.history)
        state.history += self.pending_children[: len(children)]
        for birth, result in results.items():
            if birth >= first_birth:
                state.update_child(
                    birth, **{"failure": result.failure.value} if result.failure else {"fitness": result.value}
                )
        state.generation += 1
        postponed = self.pending_children[len(children) :]  # by a deadline; an extension evaluates them first
        self.pending_children = [child.model_copy(update={"generation": state.generation + 1}) for child in postponed]
        initial_count = max(search.population, len(self.founders))
        if self._find_best_objective() > previous_best or len(state.history) <= initial_count:
            state.last_improved_generation = state.generation
        stagnant_count = state.generation - state.last_improved_generation
        if search.target and any(child.fitness >= search.target for child in state.history[first_birth:]):
            self._stop_evolution(f"a child reached the target of {search.target}")
        elif search.plateau and stagnant_count >= search.plateau * search.generations:
            self._stop_evolution(f"no better child in {stagnant_count} generations")
        elif state.skips_evolution or not self.pacer.replan_generations():
            self._stop_evolution("its time ran out")

    def _find_best_objective(self) -> float:
        scored = (child for child in self.state.history if not child.failure)
        return max((self.state.compute_objective(child, child.fitness) for child in scored), default=-math.inf)

    def _run_final_scoring(self) -> Iterator[bool]:
        """Rescore the last population, the strategy's best children and a sample of the Pareto front."""
        state, search = self.state, self.settings.search
        best = [state.history[birth] for birth in self.strategy.get_best_indices(search.population)]
        front = state.find_pareto_front()
        front = front[:: max(1, -(-len(front) // search.population))]
        children = {c.birth: c for c in best + state.history[-search.population :] + front if not c.failure}
        max_images = search.score_images and FINAL_SCORE_FACTOR * search.score_images
        seed = derive_seed(self.settings.seed, "score", state.generation)
        yield from self._count_steps(self.evaluator.rescore_children(list(children.values()), max_images, seed))
        for birth, result in self.evaluator.take_results().items():
            state.update_child(birth, final_fitness=result.value)

    def _halve_finalists(self, prior_ranking: list[Child]) -> Generator[None, None, list[Child]]:
        """Return those in the last rung, best first."""
        state, trainings = self.state, self.trainings
        selected = select_finalists(prior_ranking, state.count_finalists(), self.space, self.founders)
        finalists = {str(child.birth): child for child in selected}
        image_count = self.executor.trainer.batches.count_images("validation")
        if len(finalists) < 2 or image_count < self.evaluator.min_finalist_images:
            return []
        networks = {name: self.space.decode_chromosome(child.chromosome) for name, child in finalists.items()}
        self.pacer.start_finalists(list(networks.values()))
        fields = self.settings.retrain, self.finalist_step_count, derive_seed(self.settings.seed, "finalists")
        jobs = {name: TrainingJob(networks[name], *fields, pretrained=self.pretrained.tensors) for name in networks}
        penalties = {name: self.settings.objective.compute_cost_penalty(child) for name, child in finalists.items()}
        ranking = yield from run_successive_halving(
            self.executor, jobs, trainings, penalties, self.pacer.replan_finalist_steps
        )
        for name in jobs.keys() & trainings.keys():
            state.update_child(int(name), finalist_accuracy=trainings[name].require_result().value)
        state.steps += sum_steps(trainings)
        trainings.clear()
        return [finalists[name] for name in ranking]

    def _record_winner(self, winner: Child) -> None:
        state = self.state
        founder = find_best_founder([winner, *state.rank_by_fitness()], self.founders)
        state.best_founder = founder.birth if founder else None
        state.winner, state.phase = winner.birth, SearchPhase.FINISHED

    def _confirm_winner(self, ranking: list[Child]) -> Child:
        """Return the first child whose latency is still within the budget in a longer measurement."""
        for child in {child.birth: child for child in ranking}.values():
            if not self.constrained_space.measures_latency:
                return child
            latency_ms = self.latency_function(self.space.decode_chromosome(child.chromosome), runs=WINNER_LATENCY_RUNS)
            self.state.update_child(child.birth, latency_ms=latency_ms)
            if latency_ms <= (self.settings.budget.latency_ms or math.inf):
                return child
        raise _make_failure_error(self.state.history)

    def _require_successful_children(self) -> None:
        count = max(MIN_FAILURES_TO_STOP, self.settings.search.children_per_generation)
        trained = [child for child in self.state.history[-4 * count :] if child.macs][-count:]
        if len(trained) == count and all(child.failure for child in trained):
            raise _make_failure_error(trained)

    def _require_trained_entries(self) -> None:
        """The bank would silently initialise a missing entry, for example after a unit is renamed."""
        recent = self.state.history[-self.settings.search.population :] if self.state.shares_weights else []
        for *_, entry_slice in iterate_slices(self.evaluator.decode_child(child) for child in recent if child.macs):
            if entry_slice.name not in self.bank.layout:
                raise InputError(f"The bank lacks the entry {entry_slice.name}, which a child in its history trained.")


def _make_failure_error(children: list[Child]) -> ExecutionError:
    reasons = sorted({child.failure or "its latency was over budget when measured again" for child in children})
    return ExecutionError(
        f"Every one of the last {len(children)} children failed ({'; '.join(reasons)})."
        " Lower search.learning_rate if values were not finite, or search.batch_size if memory ran out."
    )
