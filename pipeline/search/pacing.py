"""Fits a search to a deadline as it runs. Every decision goes into the search's state, which a resume then follows."""

import math
from collections.abc import Sequence
from random import Random

from pipeline.architecture import Architecture
from pipeline.evolution import find_founders
from pipeline.records.search import SearchPhase, SearchState
from pipeline.runtime import clock
from pipeline.runtime.console import print_status
from pipeline.search.evaluators import EVALUATORS
from pipeline.settings import change_settings
from pipeline.settings.files import Values
from pipeline.settings.schema import MAX_GENERATIONS
from pipeline.spaces.constrained import ConstrainedSpace
from pipeline.training.executor import Executor
from pipeline.training.halving import compute_rung_end, count_halving_steps, make_rung_recipe
from pipeline.training.timing import (
    Deadline,
    Pace,
    avoid_slow_compilation,
    count_scoring_steps,
    measure_interpreter_slowdown,
    measure_step_seconds,
)

SEARCH_FRACTION = 0.25  # of a deadline that the retraining shares
MAX_SHARED_GROWTH = 2  # times the planned generations and finalists' steps; more time is better spent on the winner
FINALISTS_FRACTION, FINAL_SCORING_FRACTION = 0.5, 0.12  # of the search's time
TRAINING_FRACTION = 0.7  # of the evolution's time, for an evaluator that trains
MIN_RUNG_STEPS = 40
MIN_SEARCH_STEPS = 600  # with fewer, an evaluator that trains ranks worse than the choice of the founder
MIN_PROBE_STEPS = 60  # in the time of fewer, the probe scores too few founders to improve on the first
MIN_SCORE_IMAGES = 256
TIMED_NETWORK_COUNT = 3
SHUTDOWN_SECONDS = 1.5


class SearchPacer:
    """Without a deadline, the search follows its settings."""

    def is_phase_over(self) -> bool:
        return False

    def replan_generations(self) -> bool:
        """Called after each generation. Return False if the time allows none of the remaining ones."""
        return True

    def start_finalists(self, networks: Sequence[Architecture]) -> None:
        """Called before the first rung."""

    def replan_finalist_steps(self, candidate_count: int, step: int) -> int | None:
        """Called before each further rung. Return the new length of the finalists' training, if there is one."""
        return None


class DeadlinePacer(SearchPacer):
    def __init__(self, state: SearchState, space: ConstrainedSpace, executor: Executor, deadline: Deadline) -> None:
        """Time a few steps, divide the time between the phases, and plan their lengths."""
        self.state, self.deadline, settings, trainer = state, deadline, state.settings, executor.trainer
        self.evaluator_class, self.founders = (
            EVALUATORS[settings.search.evaluator],
            find_founders(settings.search, space),
        )
        random = Random(0)
        samples = self.founders[:1] or [space.sample(random) for _ in range(TIMED_NETWORK_COUNT)]
        self.executor, self.recipe = executor, make_rung_recipe(settings.retrain)
        self.scoring_steps, self.rung_steps = count_scoring_steps(trainer, self.recipe), 0.0
        networks, proxies = (
            list(map(space.space.decode_chromosome, samples)),
            list(map(space.space.decode_proxy, samples)),
        )
        avoid_slow_compilation(trainer, networks[0], deadline)
        self.step_pace = Pace(step_seconds := measure_step_seconds(executor, networks, self.recipe))
        if self.evaluator_class.trains and (proxies, settings.search.batch_size) != (networks, self.recipe.batch_size):
            step_seconds = measure_step_seconds(executor, proxies, settings.search)

        seconds = deadline.get_remaining_seconds() * (SEARCH_FRACTION if deadline.is_shared else 1)
        seconds = max(1e-3, seconds - SHUTDOWN_SECONDS * measure_interpreter_slowdown())
        growth = MAX_SHARED_GROWTH if deadline.is_shared else math.inf
        self.max_generations = state.generation + growth * settings.search.generations
        if "search.generations" in deadline.explicit_keys:
            self.max_generations = settings.search.generations
        finalist_steps = trainer.count_steps(settings.finalists, self.recipe)
        self.max_finalist_steps = finalist_steps * (1 if deadline.has_explicit_length("finalists") else growth)
        has_finalists = trainer.batches.count_images("validation") >= self.evaluator_class.min_finalist_images
        self._plan_finalists(FINALISTS_FRACTION * seconds if has_finalists else 0, finalist_steps)
        evolution_seconds = seconds * (1 - FINALISTS_FRACTION * bool(state.finalist_count))
        evolution_seconds -= seconds * FINAL_SCORING_FRACTION * state.supports_rescoring
        if self.evaluator_class.trains and not state.generation:
            step_count = trainer.count_steps(settings.search, settings.search)
            self._plan_trainings(TRAINING_FRACTION * evolution_seconds / step_seconds, step_count)
        elif deadline.is_shared and self.founders and not state.generation and seconds < MIN_PROBE_STEPS * step_seconds:
            self._skip_evolution()
        if has_finalists and settings.finalists.count > 1 and not (state.finalist_count or state.skips_evolution):
            print_status("There is too little time for finalists, so fitness chooses the winner.")

        self.generation_pace, now = Pace(), clock.read_clock()
        self.end_times = {
            SearchPhase.EVOLUTION: now + evolution_seconds,
            SearchPhase.FINAL_SCORING: now + evolution_seconds + FINAL_SCORING_FRACTION * seconds,
            SearchPhase.FINALISTS: now + seconds,
        }

    def _change_settings(self, changes: Values) -> None:
        self.state.settings = change_settings(self.state.settings, changes)

    def _fit_finalist_steps(self, candidate_count: int, seconds: float, step: int = 0) -> int:
        """Return the length at which `candidate_count` finalists, each now at `step`, end after `seconds`."""
        steps = seconds / self.step_pace.seconds + candidate_count * step
        steps -= count_halving_steps(candidate_count, 0, self.scoring_steps)
        return max(1, int(min(self.max_finalist_steps, steps / count_halving_steps(candidate_count, 1))))

    def _plan_finalists(self, seconds: float, planned_steps: int) -> None:
        """Keep as many finalists as get a first rung that is long enough to compare them."""
        self.state.finalist_count = 0
        for count in range(self.state.settings.finalists.count if seconds else 0, 1, -1):
            steps = self._fit_finalist_steps(count, seconds)
            is_enough = steps >= planned_steps or compute_rung_end(count, steps) >= MIN_RUNG_STEPS
            if is_enough or "finalists.count" in self.deadline.explicit_keys:
                self.state.finalist_count = count
                self._change_settings({"finalists.steps": steps})
                return

    def _plan_trainings(self, available_steps: float, step_count: int) -> None:
        """Divide `available_steps` between the number of generations and `step_count`, the length of a training.

        Trainings keep their length while there is time for three turnovers of the population.
        """
        search, explicit_keys = self.state.settings.search, self.deadline.explicit_keys
        factor = available_steps / (step_count * self.evaluator_class.count_trainings(search))
        if factor < 1 and available_steps < MIN_SEARCH_STEPS and self.founders:
            self._skip_evolution()
            return
        min_factor = min(1, 3 * search.population / (search.children_per_generation * search.generations))
        generation_factor = max(factor, math.sqrt(factor * min_factor))
        if "search.generations" in explicit_keys:
            generation_factor = 1
        elif self.deadline.has_explicit_length("search"):
            generation_factor = factor
        changes = {"search.generations": self._limit_generations(max(1, round(search.generations * generation_factor)))}
        changes["search.warmup"] = math.ceil(search.warmup * min(1, generation_factor))
        if not self.deadline.has_explicit_length("search"):
            changes["search.steps"] = math.ceil(step_count * factor / generation_factor)
        if factor < 1 and (images := search.score_images):
            changes["search.score_images"] = min(images, max(MIN_SCORE_IMAGES, round(images * math.sqrt(factor))))
        self._change_settings({key: value for key, value in changes.items() if key not in explicit_keys})

    def _skip_evolution(self) -> None:
        print_status("There is too little time to search, so the winner is the first founder.")
        self.state.skips_evolution, self.state.finalist_count = True, 0

    def _limit_generations(self, generation_count: int) -> int:
        return int(min(generation_count, self.max_generations, MAX_GENERATIONS))

    def _get_remaining_seconds(self) -> float:
        return self.end_times[self.state.phase] - clock.read_clock()

    def is_phase_over(self) -> bool:
        return self._get_remaining_seconds() <= 0

    def replan_generations(self) -> bool:
        state, search = self.state, self.state.settings.search
        self.generation_pace.end_sample(1 + search.warmup * (state.supports_rescoring and state.generation == 1))
        count = max(0, self._get_remaining_seconds() / self.generation_pace.seconds)
        count = round(count - 0.25) if self.evaluator_class.trains else math.ceil(count)  # the others stop at any child
        if state.finalist_count and len(state.history) < 2:  # the finalists' time would otherwise go unused
            count = max(1, count)
        self._change_settings({"search.generations": self._limit_generations(state.generation + count)})
        if not count and 1 < len(self.founders) >= len(state.history):
            print_status(f"There is no time for evolution, so the winner is one of {len(state.history)} founders.")
        return count > 0 or state.generation >= self.max_generations

    def start_finalists(self, networks: Sequence[Architecture]) -> None:
        self.step_pace = Pace(measure_step_seconds(self.executor, networks[:TIMED_NETWORK_COUNT], self.recipe))
        self._plan_rung(len(networks), 0)

    def replan_finalist_steps(self, candidate_count: int, step: int) -> int:
        self.step_pace.end_sample(self.rung_steps)
        self.step_pace = Pace(self.step_pace.samples[-1])  # a rung is a far better sample than the few timed steps
        return self._plan_rung(candidate_count, step)

    def _plan_rung(self, candidate_count: int, step: int) -> int:
        steps = self._fit_finalist_steps(candidate_count, self._get_remaining_seconds(), step)
        self._change_settings({"finalists.steps": steps})
        self.rung_steps = candidate_count * max(1, compute_rung_end(candidate_count, steps) - step + self.scoring_steps)
        self.step_pace.start_sample()
        return steps
