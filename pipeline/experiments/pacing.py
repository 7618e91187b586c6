"""Fits a retraining to a deadline or to `retrain.total_steps`. Every decision goes into the plan's checkpoint."""

import bisect
import math
from collections.abc import Callable, Collection

from pipeline.architecture import lower_architecture
from pipeline.records.plans import RetrainPlan
from pipeline.runtime.console import print_status
from pipeline.settings import change_settings
from pipeline.settings.schema import MAX_STEPS
from pipeline.training.executor import Executor
from pipeline.training.halving import count_halving_steps
from pipeline.training.schedules import count_full_steps, list_resolution_stages
from pipeline.training.standalone import CURVE_POINT_COUNT
from pipeline.training.timing import (
    Deadline,
    Pace,
    avoid_slow_compilation,
    count_scoring_steps,
    measure_interpreter_slowdown,
    measure_step_seconds,
    measure_test_seconds,
)

# On the reference machine of `measure_interpreter_slowdown`
MODEL_SECONDS, SECONDS_PER_UNIT, ONNX_SECONDS, REPORT_SECONDS = 1.0, 0.05, 1.0, 2.0
MIN_STEP_COUNT, FULL_RATE_STEP_COUNT, SHORT_STEP_COUNT = 10, 50, 150
SHORT_EPOCH_COUNT, SHORT_MIN_CROP = 12, 0.6
MAX_SELECTION_FRACTION = 0.25  # of a training's steps, for each candidate for a baseline
MIN_CURVE_INTERVAL = 20  # times the steps that take as long as the validation split
ROUND_FRACTION, MIN_ROUND_SECONDS, MAX_ROUND_SECONDS = 0.02, 2.0, 60.0  # the fraction is of the remaining time
LAST_ROUND_SECONDS = 1.0


def drop_comparisons(plan: RetrainPlan, explicit_keys: Collection[str], fits: Callable[[], bool], limit: str) -> None:
    """Drop the founder, further seeds and then the baseline until the plan `fits`, unless the user set them."""
    dropped, retrain = [], plan.settings.retrain
    if retrain.baselines is None and any(c.role == "founder" for c in plan.candidates) and not fits():
        plan.candidates = [candidate for candidate in plan.candidates if candidate.role != "founder"]
        dropped.append("the best founder")
    if "retrain.seeds" not in explicit_keys and retrain.seeds > 1 and not fits():
        plan.candidates = [candidate for candidate in plan.candidates if not candidate.seed]
        plan.settings = change_settings(plan.settings, {"retrain.seeds": 1})
        dropped.append("the second seed" if retrain.seeds == 2 else "all seeds but one")
    if retrain.baselines is None and plan.baseline_candidates and not fits():
        plan.baseline_candidates = []
        dropped.append("the baseline")
    if dropped:
        print_status(f"To train the first network fully within {limit}, the retraining omits {', '.join(dropped)}.")


def fit_total_steps(plan: RetrainPlan, image_count: int, explicit_keys: Collection[str]) -> None:
    recipe = plan.settings.retrain
    step_count, limit = recipe.count_steps(image_count, recipe.batch_size), recipe.total_steps or math.inf
    drop_comparisons(plan, explicit_keys, lambda: plan.count_trainings() * step_count <= limit, "retrain.total_steps")


class RetrainPacer:
    """All trainings advance in rounds, and their common length is planned again before each round.

    They therefore share one learning rate schedule, which reaches its end at the deadline whatever the pace.
    """

    def __init__(self, plan: RetrainPlan, executor: Executor, deadline: Deadline) -> None:
        self.plan, self.deadline, trainer, recipe = plan, deadline, executor.trainer, plan.settings.retrain
        network, planned_steps = plan.candidates[0].architecture, trainer.count_steps(recipe, recipe)
        avoid_slow_compilation(trainer, network, deadline)
        self.max_steps = planned_steps if deadline.has_explicit_length("retrain") else math.inf
        step_seconds, scoring_steps = (
            measure_step_seconds(executor, [network], recipe),
            count_scoring_steps(trainer, recipe),
        )
        # For a training. It is in steps, so that it follows the pace.
        self.closing_steps = scoring_steps + measure_test_seconds(trainer, network) / step_seconds
        models = [c.architecture for c in plan.candidates if c.role in ("winner", "child") and not c.seed]
        self.reserved_seconds = REPORT_SECONDS * deadline.is_shared + sum(
            MODEL_SECONDS + ONNX_SECONDS * plan.onnx + SECONDS_PER_UNIT * len(lower_architecture(model))
            for model in models
        )
        self.slowdown = Pace(measure_interpreter_slowdown())
        self.pace = Pace(step_seconds)  # for a step of one training, at full resolution
        self.stages = list_resolution_stages(network, recipe)

        def count_selection_steps() -> int:
            finalist_steps = trainer.count_steps(plan.settings.finalists, recipe)
            return math.ceil(min(finalist_steps, MAX_SELECTION_FRACTION * self._count_affordable_steps()))

        def fits() -> bool:
            steps = count_halving_steps(len(plan.baseline_candidates), count_selection_steps(), scoring_steps)
            full_steps = count_full_steps(self.stages, range(planned_steps), planned_steps)
            return self._count_affordable_steps() - steps / plan.count_trainings() >= full_steps

        drop_comparisons(plan, deadline.explicit_keys, fits, "--minutes")
        plan.settings = change_settings(plan.settings, {"finalists.steps": count_selection_steps()})
        short_steps = max(SHORT_STEP_COUNT, SHORT_EPOCH_COUNT * trainer.batches.count_epoch_steps(recipe.batch_size))
        if (step_count := self._replan_steps(0)) < min(short_steps, planned_steps):
            self._shorten_recipe(step_count)
            step_count = self._replan_steps(0)
        plan.curve_point_count = max(1, min(CURVE_POINT_COUNT, int(step_count / (MIN_CURVE_INTERVAL * scoring_steps))))
        if step_count < self.max_steps < math.inf:
            print_status(f"--minutes allows only about {step_count:,} of the {planned_steps:,} steps that were set.")
        self.round_full_steps = 0.0

    def _shorten_recipe(self, step_count: int) -> None:
        """Strong augmentation harms a training of few epochs, and a high learning rate one of very few steps."""
        recipe = self.plan.settings.retrain
        values = {"distort": False, "crop": max(recipe.crop, SHORT_MIN_CROP)}
        if step_count < SHORT_STEP_COUNT:
            factor = recipe.fine_tune_factor * min(1, step_count / FULL_RATE_STEP_COUNT) ** 2
            values |= {"crop": 1.0, "start_resolution": 1.0, "fine_tune_factor": factor}
        changes = {
            f"retrain.{key}": values[key] for key in values if f"retrain.{key}" not in self.deadline.explicit_keys
        }
        self.plan.settings = change_settings(self.plan.settings, changes)
        self.stages = list_resolution_stages(self.stages[-1], self.plan.settings.retrain)

    def _count_affordable_steps(self) -> float:
        """Return the steps at full resolution that each training can still take."""
        plan = self.plan
        seconds = self.deadline.get_remaining_seconds() - self.reserved_seconds * self.slowdown.seconds
        return max(1, seconds / (plan.count_trainings() * self.pace.seconds) - self.closing_steps)

    def _replan_steps(self, step: int) -> int:
        """Store and return the greatest length whose remaining steps are affordable."""
        affordable_count = bisect.bisect(
            range(step + 1, MAX_STEPS),
            self._count_affordable_steps(),
            key=lambda length: count_full_steps(self.stages, range(step, length), length),
        )
        step_count = int(min(self.max_steps, max(MIN_STEP_COUNT, step + max(1, affordable_count))))
        self.plan.settings = change_settings(self.plan.settings, {"retrain.steps": step_count})
        return step_count

    def plan_round(self, step: int) -> int | None:
        """All trainings are at `step`. Return the step at which the next round pauses them, or None for the last."""
        training_count = self.plan.count_trainings()
        if self.round_full_steps:
            self.pace.end_sample(training_count * self.round_full_steps)
            self.slowdown.samples.append(measure_interpreter_slowdown())
        steps = range(step, self._replan_steps(step))
        seconds = training_count * self.pace.seconds * count_full_steps(self.stages, steps, steps.stop)
        if seconds <= LAST_ROUND_SECONDS or len(steps) == 1:
            return None
        fraction = min(1 / 2, MAX_ROUND_SECONDS / seconds, max(MIN_ROUND_SECONDS / seconds, ROUND_FRACTION))
        round_steps = steps[: max(1, int(fraction * len(steps)))]
        self.round_full_steps = count_full_steps(self.stages, round_steps, steps.stop)
        self.pace.start_sample()
        return round_steps.stop
