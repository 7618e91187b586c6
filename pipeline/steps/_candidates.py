"""Selects the networks that `retrain` trains."""

from typing import NamedTuple

from pipeline.errors import InputError
from pipeline.experiments.baselines import add_baselines, add_founder
from pipeline.experiments.retraining import create_retrain_plan
from pipeline.export.latency import make_latency_function
from pipeline.records.plans import RetrainPlan
from pipeline.records.search import SearchState
from pipeline.runtime.console import print_status
from pipeline.settings import Budget, SettingsOverrides
from pipeline.spaces.detection import infer_overrides, infer_space_settings
from pipeline.steps._compute import ComputeConfig
from pipeline.steps._options import PathOrId
from pipeline.steps._prepare import ResolvedDataset, choose_data, resolve_stored_data
from pipeline.storage.bank import read_bank
from pipeline.tracking.checkpoints import load_checkpoint
from pipeline.tracking.children import get_child_reference
from pipeline.tracking.runs import StepRun
from pipeline.tracking.searches import load_state
from pipeline.tracking.store import TrackingStore

SEARCH_KEYS = ("space.", "data.", "budget.")  # prefixes of the settings that later steps take from a search
BASELINES_UNDER_RUN = ("auto", "founder")  # the default of `retrain.baselines` when `run` calls `retrain`


class NetworkSelection(NamedTuple):
    """The options of `retrain` that select its networks."""

    search: str | None
    top: int | None
    child: str | None
    chromosome: str | None


def plan_retraining(
    run: StepRun, selection: NetworkSelection, data: PathOrId, overrides: SettingsOverrides, compute: ComputeConfig
) -> tuple[RetrainPlan, ResolvedDataset]:
    search, top, child, chromosome = selection
    if sum(option is not None for option in (top, child, chromosome)) > 1 or (child and search):
        raise InputError("Give one of --search (with --top), --child and --chromosome.")
    state = None
    if chromosome and not search:
        plan, dataset = _plan_without_search(run.store, chromosome, data, overrides, compute)
    else:
        plan, dataset, state = _plan_from_search(run.store, selection, data, overrides)
    baselines: tuple[str, ...] | None = plan.settings.retrain.baselines
    if baselines is None:
        baselines = BASELINES_UNDER_RUN if run.main_run else ()
    if state and "founder" in baselines:
        add_founder(plan, state)
    add_baselines(plan, baselines, make_latency_function(plan.settings.budget, compute.device))
    if set(baselines) - {"random", "founder"}:
        names = "; ".join(candidate.name for candidate in plan.baseline_candidates)
        print_status(f"Baseline: the best of {names}." if names else "No baseline fits the budget.")
    return plan, dataset


def _plan_without_search(
    store: TrackingStore, chromosome: str, data: PathOrId, overrides: SettingsOverrides, compute: ComputeConfig
) -> tuple[RetrainPlan, ResolvedDataset]:
    dataset = choose_data(store, data, overrides)
    shape, class_count = dataset.info.shape, len(dataset.info.classes)
    overrides = infer_overrides(chromosome, overrides, shape, class_count)
    settings = compute.resolve_settings(overrides, dataset.prepared, dataset.source)
    settings = infer_space_settings(chromosome, settings, shape, class_count)
    if not any(key.startswith("budget.") for key in overrides.explicit_values):  # a profile's budget is for searches
        settings = settings.model_copy(update={"budget": Budget()})
    print_status(f"Space: {settings.space.kind}.")
    return create_retrain_plan(settings, dataset.info, {"Chromosome": chromosome}, "child"), dataset


def _plan_from_search(
    store: TrackingStore, selection: NetworkSelection, data: PathOrId, overrides: SettingsOverrides
) -> tuple[RetrainPlan, ResolvedDataset, SearchState]:
    search, chromosomes = selection.search, {"Chromosome": selection.chromosome} if selection.chromosome else {}
    if selection.child:
        child = get_child_reference(store, selection.child)
        search, chromosomes = child.search_run_id, {f"Child {child.birth}": child.chromosome}
    search_run = store.resolve_step_run("search", search)
    search_run_id, state = search_run.info.run_id, load_state(store, search_run)
    settings = overrides.resolve_for_resume(state.settings, SEARCH_KEYS, lenient=True)
    selected = chromosomes or _select_best(state, search_run_id, 1 if selection.top is None else selection.top)
    dataset = resolve_stored_data(store, state.data, settings.data, data)
    print_status(f"Search: {search_run_id}, on {state.data.name}.")
    pretrained = (
        load_checkpoint(store, "search", search_run_id, read_bank)[0].pretrained if settings.space.backbones else None
    )
    plan = create_retrain_plan(settings, dataset.info, selected, "child" if chromosomes else "winner", pretrained)
    plan.search_id, plan.search_run_id = state.id, search_run_id
    return plan, dataset, state


def _select_best(state: SearchState, run_id: str, count: int) -> dict[str, str]:
    """Return the best `count` chromosomes by the name of their child, the winner first."""
    if state.winner is None:
        raise InputError(
            f"Search {run_id} has no winner yet. Finish it with `eblock search --resume {run_id}`,"
            " or retrain one of its children with --child."
        )
    ranking = state.rank_children()
    if not 1 <= count <= len(ranking):
        raise InputError(f"--top must be from 1 to {len(ranking)}, the distinct children of this search, not {count}.")
    return {f"Child {child.birth}": state.make_space().format_chromosome(child.chromosome) for child in ranking[:count]}
