"""The choice of the children that are trained to decide the winner."""

from collections.abc import Callable, Collection, Hashable

from pipeline.architecture import get_backbone
from pipeline.records.search import Child, SearchState
from pipeline.spaces import Chromosome, Space

MIN_COUNT_WITH_SCRATCH = 5


def find_best_founder(ranking: list[Child], founders: Collection[Chromosome]) -> Child | None:
    return next((child for child in ranking if child.chromosome in founders), None)


def prefer_best_founder(state: SearchState, founders: Collection[Chromosome], margin: float) -> list[Child]:
    """Return the ranking of the children, with the best founder ahead of those that lead it by less than `margin`."""
    ranking = state.rank_by_fitness()
    if not (margin and (founder := find_best_founder(ranking, founders))):
        return ranking
    return sorted(
        ranking, key=lambda child: -state.compute_objective(child, child.fitness + margin * (child == founder))
    )


def interleave_groups(ranking: list[Child], get_group: Callable[[Chromosome], Hashable]) -> list[Child]:
    """Return the best child of each group, then the second best of each, and so on."""
    counts: dict[Hashable, int] = {}
    positions = {}
    for child in ranking:
        group = get_group(child.chromosome)
        positions[child.birth] = counts[group] = counts.get(group, 0) + 1
    return sorted(ranking, key=lambda child: positions[child.birth])


def select_finalists(ranking: list[Child], count: int, space: Space, founders: Collection[Chromosome]) -> list[Child]:
    """Return the best child, the best founder and the best of other families and resolutions, in `ranking`'s order.

    Fitness underestimates a network without pretrained weights, so the best one is included if there are enough slots.
    """

    def get_group(chromosome: Chromosome) -> Hashable:
        return space.get_family(chromosome), space.decode_chromosome(chromosome).image

    scratch = (child for child in ranking if not get_backbone(space.decode_chromosome(child.chromosome)))
    required = [*ranking[:1], find_best_founder(ranking, founders)]
    required += [next(scratch, None)] if count >= MIN_COUNT_WITH_SCRATCH else []
    selected = list(dict.fromkeys(filter(None, [*required, *interleave_groups(ranking, get_group)])))[:count]
    return [child for child in ranking if child in selected]
