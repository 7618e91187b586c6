"""DenseNet-BC as a reference: the baseline at a budget, and the scale of the elastic space's default choices."""

import bisect
import math

from pipeline.architecture.description import DenseArchitecture, Shape
from pipeline.settings import Budget, Settings, SpaceSettings, change_settings
from pipeline.settings.space import MAX_GROWTH
from pipeline.spaces.base import find_size_violation
from pipeline.spaces.constrained import MIN_SAMPLE_UTILIZATION, LatencyFunction, compute_cost
from pipeline.spaces.ops import OpsSpace

CONV_3X3 = 5
GRID_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16)
GRID_SIZE = 4
MIN_GROWTH_PER_DEPTH = 12 / 16  # as in DenseNet-BC-100; thinner networks are slow for their MACs
# (depth, growth), in increasing order of cost
REFERENCE_SIZES = (
    (2, 4),
    (3, 4),
    (3, 6),
    (4, 8),
    (4, 12),
    (6, 12),
    (8, 12),
    (10, 14),
    (12, 16),
    (12, 24),
    (16, 32),
    (16, 48),
)
GROWTH_STEPS = (2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128)


def make_densenet(depth: int, growth: int, image: Shape, classes: int, blocks: int = 3) -> DenseArchitecture:
    space = OpsSpace(SpaceSettings(kind="ops", growth=(growth,), blocks=blocks), image, classes)
    return space.decode_chromosome((CONV_3X3,) * depth)


def _compute_utilization(architecture: DenseArchitecture, budget: Budget, latency_function: LatencyFunction) -> float:
    if find_size_violation(architecture):
        return math.inf  # before a latency measurement allocates the network
    return max(compute_cost(architecture, name, latency_function) / limit for name, limit in budget.limits.items())


def make_densenet_grid(
    budget: Budget, image: Shape, classes: int, latency_function: LatencyFunction
) -> list[tuple[int, int]]:
    """Return up to `GRID_SIZE` (depth, growth) pairs by increasing depth, each with the largest growth in `budget`."""
    utilizations = {}
    for depth in GRID_DEPTHS:

        def compute_utilization(growth: int, depth: int = depth) -> float:
            return _compute_utilization(make_densenet(depth, growth, image, classes), budget, latency_function)

        max_growth = next((growth for growth in GROWTH_STEPS if compute_utilization(growth) > 1), MAX_GROWTH)
        growth = bisect.bisect(range(1, max_growth + 1), 1.0, key=compute_utilization)
        if growth >= MIN_GROWTH_PER_DEPTH * depth:
            utilizations[depth, growth] = compute_utilization(growth)
    pairs = [pair for pair in utilizations if utilizations[pair] >= MIN_SAMPLE_UTILIZATION * max(utilizations.values())]
    if len(pairs) <= GRID_SIZE:
        return pairs
    return [pairs[round(index * (len(pairs) - 1) / (GRID_SIZE - 1))] for index in range(GRID_SIZE)]


def resolve_space_defaults(
    settings: Settings, image: Shape, classes: int, latency_function: LatencyFunction
) -> Settings:
    """Derive the elastic space's unset depth and growths from the largest DenseNet-BC that fits the budget."""
    space = settings.space
    if space.kind != "elastic" or (space.growth and space.depth):
        return settings
    depth, growth = REFERENCE_SIZES[0] if settings.budget.limits else (6, 12)
    for size in REFERENCE_SIZES if settings.budget.limits else ():
        if (
            _compute_utilization(make_densenet(*size, image, classes, space.blocks), settings.budget, latency_function)
            > 1
        ):
            break
        depth, growth = size
    # Under a limit on MACs the late blocks are cheap, so they may be much wider than DenseNet's.
    max_growth = growth * (3 if settings.budget.params else 6)
    growths = [step for step in GROWTH_STEPS if growth / 2 <= step <= max_growth]
    depth = space.depth or len(space.interfaces or ()) or depth + 2
    return change_settings(settings, {"space.depth": depth, "space.growth": space.growth or growths})
