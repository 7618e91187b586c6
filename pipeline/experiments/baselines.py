"""The networks that a retraining is compared with."""

from collections.abc import Collection
from random import Random

from pipeline.architecture import Shape, count_macs, get_backbone
from pipeline.errors import InputError
from pipeline.models.pretrained import load_pretrained_weights
from pipeline.records.plans import RetrainCandidate, RetrainPlan
from pipeline.records.search import SearchState
from pipeline.runtime.seeds import derive_seed
from pipeline.settings import Budget, Objective, SpaceSettings
from pipeline.spaces import make_space
from pipeline.spaces.constrained import ConstrainedSpace, LatencyFunction
from pipeline.spaces.densenet import CONV_3X3, make_densenet, make_densenet_grid, resolve_space_defaults
from pipeline.spaces.mobile import MobileSpace

MAX_DENSENET_SIDE = 64  # in a `mobile` search, whose images are stored larger than a DenseNet can use


def add_baselines(plan: RetrainPlan, baselines: Collection[str], latency_function: LatencyFunction) -> None:
    """Baselines get the plan's budget or, if it has none, the MACs of its first network.

    The baseline `auto` is `mobilenet` if the plan has a whole backbone that fits, and else `densenet`.
    """
    network = plan.candidates[0].architecture
    budget = plan.settings.budget if plan.settings.budget.limits else Budget(macs=count_macs(network))
    if "random" in baselines:
        plan.candidates += _sample_random_candidates(plan, budget, latency_function)
    if "mobilenet" in baselines and not (plan.search_id and plan.pretrained.sources):
        loaded = load_pretrained_weights(plan.settings.space.pretrained, plan.data.shape[2])
        plan.pretrained.sources |= loaded.sources
        plan.pretrained.tensors |= loaded.tensors
    if "mobilenet" in baselines or "auto" in baselines:
        plan.baseline_candidates += _list_mobilenet_candidates(plan, budget, latency_function)
    if "densenet" in baselines or ("auto" in baselines and not plan.baseline_candidates):
        plan.baseline_candidates += _list_densenet_candidates(plan, budget, latency_function)
    networks = (candidate.architecture for candidate in plan.candidates + plan.baseline_candidates)
    plan.pretrained = plan.pretrained.select_backbones(*map(get_backbone, networks))


def add_founder(plan: RetrainPlan, state: SearchState) -> None:
    """Add the best founder of the search, unless the plan already has that network."""
    if state.best_founder is None:
        return
    space, chromosome = state.make_space(), state.history[state.best_founder].chromosome
    if all(candidate.chromosome != space.format_chromosome(chromosome) for candidate in plan.candidates):
        plan.candidates += RetrainCandidate(
            key="founder",
            role="founder",
            name=f"Child {state.best_founder}, the best founder",
            chromosome=space.format_chromosome(chromosome),
            architecture=space.decode_chromosome(chromosome),
        ).replicate_for_seeds(plan.settings.retrain.seeds)


def _sample_random_candidates(
    plan: RetrainPlan, budget: Budget, latency_function: LatencyFunction
) -> list[RetrainCandidate]:
    image, class_count = Shape(*plan.data.shape), len(plan.data.classes)
    settings = plan.settings.model_copy(update={"budget": budget})
    space = make_space(resolve_space_defaults(settings, image, class_count, latency_function), image, class_count)
    constrained_space = ConstrainedSpace(space, budget, Objective(), latency_function)
    random = Random(derive_seed(settings.seed, "baseline"))
    chromosomes = [constrained_space.sample(random) for _ in range(settings.retrain.seeds)]
    return [
        RetrainCandidate(
            key="random",
            role="random",
            name="Random chromosomes",
            chromosome=space.format_chromosome(chromosome),
            architecture=space.decode_chromosome(chromosome),
            seed=seed,
        )
        for seed, chromosome in enumerate(chromosomes)
    ]


def _list_mobilenet_candidates(
    plan: RetrainPlan, budget: Budget, latency_function: LatencyFunction
) -> list[RetrainCandidate]:
    """Return each whole backbone at the largest resolution within `budget`."""
    options = plan.settings.space.model_dump(include={"resolutions", "dropout", "dropout_unaugmented"})
    settings = SpaceSettings(kind="mobile", backbones=tuple(plan.pretrained.sources), **options)
    image, class_count = Shape(*plan.data.shape), len(plan.data.classes)
    space = MobileSpace(settings, image, class_count, plan.settings.augment, minimizes_ram=bool(budget.ram))
    try:
        constrained_space = ConstrainedSpace(space, budget, Objective(), latency_function)
    except InputError:  # the budget of a dense network may be below every network of this space
        return []
    return [
        RetrainCandidate(
            key="mobilenet",
            role="mobilenet",
            name=f"{space.decode_chromosome(chromosome).backbone} at {chromosome[space.resolution_index]} px",
            chromosome=space.format_chromosome(chromosome),
            architecture=space.decode_chromosome(chromosome),
        )
        for chromosome in constrained_space.select_largest_fitting(space.list_whole_backbones())
    ]


def _list_densenet_candidates(
    plan: RetrainPlan, budget: Budget, latency_function: LatencyFunction
) -> list[RetrainCandidate]:
    (height, width, channels), class_count = plan.data.shape, len(plan.data.classes)
    scale = min(1, MAX_DENSENET_SIDE / max(height, width)) if plan.settings.space.kind == "mobile" else 1
    image = Shape(max(1, round(height * scale)), max(1, round(width * scale)), channels)
    return [
        RetrainCandidate(
            key="densenet",
            role="densenet",
            name=f"DenseNet-BC-{6 * depth + 4}, growth {growth}",
            chromosome=",".join([str(CONV_3X3)] * depth),
            architecture=make_densenet(depth, growth, image, class_count),
        )
        for depth, growth in make_densenet_grid(budget, image, class_count, latency_function)
    ]
