"""Schedules of the learning rate and of the input resolution."""

import math

from pipeline.architecture import Architecture, count_params, get_backbone, lower_architecture
from pipeline.settings import Recipe

WARMUP_FRACTION = 0.15
FULL_RATE_PARAM_COUNT = 100_000
STAGE_COUNT, SIDE_MULTIPLE, MIN_SIDE = 5, 8, 24
FIXED_STEP_COST = 0.1  # the fraction of a step's time that does not depend on the resolution


def compute_learning_rate(recipe: Recipe, step: int, step_count: int) -> float:
    """Return the learning rate at the middle of `step`, in a training of `step_count` steps."""
    progress = min(1, (step + 0.5) / step_count)
    if recipe.schedule == "linear":
        return recipe.learning_rate * min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
    if recipe.schedule == "steps":
        return recipe.learning_rate * 0.1 ** ((progress >= 0.5) + (progress >= 0.75))
    return recipe.learning_rate


def compute_fine_tune_factor(recipe: Recipe, network: Architecture) -> float:
    """Return the factor on the learning rate. A wider network keeps more of its backbone, and needs a lower rate."""
    if not get_backbone(network):
        return 1.0
    return recipe.fine_tune_factor * min(1, math.sqrt(FULL_RATE_PARAM_COUNT / count_params(network)))


def _list_weight_shapes(network: Architecture) -> list[dict[str, tuple[int, ...]]]:
    """A dense network's stem depends on the size of its input."""
    return [unit.parameters for unit in lower_architecture(network)]


def list_resolution_stages(network: Architecture, recipe: Recipe) -> list[Architecture]:
    """Return the networks that train for equal parts of the steps. They have one layout of weights."""
    if recipe.start_resolution == 1:
        return [network]
    stages: list[Architecture] = []
    for stage in range(STAGE_COUNT - 1):
        fraction = recipe.start_resolution + (1 - recipe.start_resolution) * stage / (STAGE_COUNT - 1)
        height, width = (
            min(side, max(MIN_SIDE, SIDE_MULTIPLE * round(fraction * side / SIDE_MULTIPLE)))
            for side in network.image[:2]
        )
        smaller = network._replace(image=network.image._replace(height=height, width=width))
        stages.append(smaller if _list_weight_shapes(smaller) == _list_weight_shapes(network) else network)
    return [*stages, network]


def count_full_steps(stages: list[Architecture], steps: range, step_count: int) -> float:
    """Return the steps at full resolution that take as long as `steps` of a training of `step_count` steps."""
    total, stage_steps, full_image = 0.0, step_count / len(stages), stages[-1].image
    for index, stage in enumerate(stages):
        overlap = min(steps.stop, (index + 1) * stage_steps) - max(steps.start, index * stage_steps)
        area = stage.image.height * stage.image.width / (full_image.height * full_image.width)
        total += max(0, overlap) * (FIXED_STEP_COST + (1 - FIXED_STEP_COST) * area)
    return total
