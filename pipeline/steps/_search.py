"""`search`."""

from dataclasses import replace
from typing import Any

from pipeline.engines.selection import describe_hardware
from pipeline.errors import InputError
from pipeline.records.search import Child, SearchCheckpoint
from pipeline.runtime.console import format_count, print_status
from pipeline.search import Search, create_search
from pipeline.search.factory import load_backbones
from pipeline.search.pacing import DeadlinePacer
from pipeline.settings import Settings, SettingsOverrides
from pipeline.settings.files import PROFILES
from pipeline.steps._compute import ComputeConfig
from pipeline.steps._options import Overrides, PathOrId, Result
from pipeline.steps._prepare import ResolvedDataset, choose_data, normalize_source, refresh_data, resolve_stored_data
from pipeline.storage.bank import read_bank
from pipeline.tracking import links
from pipeline.tracking.checkpoints import find_run_of_lineage, is_run_reference, load_checkpoint
from pipeline.tracking.runs import StepRun, open_step_run
from pipeline.tracking.searches import SearchLogger, branch_if_outdated, format_winner
from pipeline.tracking.store import Run, TrackingStore
from pipeline.tracking.tasks import TaskMetadata, run_tracked_task
from pipeline.training.timing import Deadline

# The history and the bank are valid only under the settings with these prefixes.
FIXED_KEYS = (
    *("space.", "data.", "budget.", "objective.", "retrain.optimizer"),
    *("search.strategy", "search.evaluator", "search.population", "search.optimizer"),
)


def search(
    *,
    data: PathOrId = None,
    minutes: float | Deadline | None = None,
    resume: PathOrId = None,
    warm_start: PathOrId = None,
    params: PathOrId = None,
    set: Overrides = None,
    seed: int | None = None,
    device: str | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
) -> Result:
    """Evolve children and choose a winner."""
    deadline = Deadline.from_option(minutes)
    with open_step_run("search") as run:
        overrides, compute = SettingsOverrides.read(params, set, seed), ComputeConfig(device, workers, ray_address)
        if resume and warm_start:
            raise InputError("Give --resume to continue a search or --warm-start to begin a new one, not both.")
        deadline = deadline and deadline.with_explicit_keys(overrides.explicit_values)
        if resume:
            return _resume_search(run, str(resume), data, overrides, compute, deadline)
        return _start_search(run, warm_start, data, overrides, compute, deadline)


def _load_bank(store: TrackingStore, reference: str, for_resume: bool) -> tuple[SearchCheckpoint, Run | None]:
    bank, source = load_checkpoint(store, "search", reference, read_bank, for_resume)
    source = source or find_run_of_lineage(store, bank.state.id)
    origin = source.info.run_id if source else reference
    print_status(f"Bank: generation {bank.state.generation} of {origin}, on {bank.state.data.name}.")
    return bank, source


def _start_search(
    run: StepRun,
    warm_start: PathOrId,
    data: PathOrId,
    overrides: SettingsOverrides,
    compute: ComputeConfig,
    deadline: Deadline | None,
) -> Result:
    run.record_start(normalize_source(data))
    bank, source = _load_bank(run.store, str(warm_start), for_resume=False) if warm_start else (None, None)
    keeps_space = not any(key.startswith(("space.", "budget.")) for key in overrides.values_with_profile)
    if bank:
        overrides = _default_to_space_kind(overrides, bank.state.settings.space.kind)
    if bank and data is None:
        dataset = refresh_data(resolve_stored_data(run.store, bank.state.data, bank.state.settings.data))
    else:
        dataset = choose_data(run.store, data, overrides)
    settings = _inherit_space(
        overrides.resolve_settings(compute.get_default_profile(dataset.source, overrides)), bank, keeps_space
    )
    pretrained = load_backbones(settings, dataset.prepared.shape[2], bank)
    overrides = replace(overrides, has_backbones=bool(pretrained.sources))
    settings = _inherit_space(compute.resolve_settings(overrides, dataset.prepared, dataset.source), bank, keeps_space)
    if deadline:
        deadline.require_time("loading the data and the weights")
    with compute.open_executor(dataset.prepared, settings) as executor:
        task = create_search(
            settings,
            dataset.prepared,
            executor,
            source=dataset.source,
            warm_start=bank,
            pretrained=pretrained,
            deadline=deadline,
        )
        return _run_search(run, task, dataset, warm_start=source)


def _default_to_space_kind(overrides: SettingsOverrides, kind: str) -> SettingsOverrides:
    """Select the profile variant for `kind`, unless the user's values or profile fix another kind."""
    if overrides.profile and f"{overrides.profile}-elastic" not in PROFILES:
        return overrides
    return replace(overrides, file={"space.kind": kind} | overrides.file)


def _inherit_space(settings: Settings, bank: SearchCheckpoint | None, keeps_space: bool) -> Settings:
    if bank is None:
        return settings
    bank_settings = bank.state.settings
    if keeps_space:
        return settings.model_copy(update={"space": bank_settings.space, "budget": bank_settings.budget})
    if settings.space.kind != bank_settings.space.kind:
        raise InputError(
            f"This bank is of the {bank_settings.space.kind} space, so it cannot warm-start {settings.space.kind}."
        )
    return settings


def _resume_search(
    run: StepRun,
    reference: str,
    data: PathOrId,
    overrides: SettingsOverrides,
    compute: ComputeConfig,
    deadline: Deadline | None,
) -> Result:
    bank, source = _load_bank(run.store, reference, for_resume=True)
    state, follows_run = bank.state, is_run_reference(reference)
    planned_generations = max(state.settings.search.generations, state.generation)
    state.settings = overrides.resolve_for_resume(state.settings, FIXED_KEYS)
    if state.stop_reason and (deadline or state.settings.search.generations > planned_generations):
        bank.reopen_search()
    dataset = resolve_stored_data(run.store, state.data, state.settings.data, data)
    has_new_lineage = branch_if_outdated(run.store, state, source if follows_run else None)
    with compute.open_executor(dataset.prepared, state.settings) as executor:
        task = Search(bank, executor, deadline=deadline)
        # A run whose newest bank is damaged is still continued, though from an older bank.
        return _run_search(run, task, dataset, resumed_from=source, is_branch=has_new_lineage and not follows_run)


def _run_search(run: StepRun, task: Search, dataset: ResolvedDataset, **origin: Any) -> Result:
    """`origin` holds the fields of `TaskMetadata` that name the source run."""
    state, settings, worker_count = task.state, task.settings, task.executor.worker_count
    state.hardware = describe_hardware(task.executor.trainer.device) + (worker_count > 1) * f", {worker_count} workers"
    limits = ", ".join(f"{name} {format_count(limit)}" for name, limit in settings.budget.limits.items())
    summary = (
        f"{settings.search.strategy} strategy, {settings.space.kind} space, budget {limits or 'none'};"
        f" {settings.search.generations} generations of {settings.search.children_per_generation}"
    )
    summary += f", with trainings of {task.evaluator.step_count} steps." if task.evaluator.step_count else "."
    name, logger = f"search {state.data.name}, {settings.space.kind}, seed {settings.seed}", SearchLogger(run, task)
    metadata = TaskMetadata(name, summary, state.id, *dataset, **origin)
    if isinstance(task.pacer, DeadlinePacer):
        metadata.summary += " The lengths follow the pace."
        metadata.deferred_keys = "search.generations", "finalists.steps"
    run_tracked_task(run, task, metadata, logger)
    return run.log_result(_summarize_search(run, logger) | dataset.result)


def _summarize_search(run: StepRun, logger: SearchLogger) -> Result:
    state = logger.state

    def describe_child(child: Child) -> Result:
        return {
            "chromosome": state.make_space().format_chromosome(child.chromosome),
            "child_run_id": logger.children.get_run_id(child),
        } | child.model_dump(exclude={"chromosome", "parents", "failure"}, exclude_none=True)

    winner = describe_child(state.history[state.winner or 0])
    latency = f", {winner['latency_ms']:.2f} ms" if "latency_ms" in winner else ""
    memory = ""
    if "ram_bytes" in winner:
        memory = f"  in int8: {winner['flash_bytes']:,} bytes of flash, {winner['ram_bytes']:,} bytes of RAM\n"
    print_status(
        f"The search ended after {len(state.history)} children: {state.stop_reason}.\n"
        f"{format_winner(state)}\n"
        f"  chromosome {winner['chromosome']}\n"
        f"  {winner['param_count']:,} parameters, {winner['macs']:,} MACs{latency}\n{memory}"
        f"{links.format_link_message(run.store, 'Leaderboard', links.build_view_link(run.store, state.id))}\n"
        f"Next: eblock retrain --search {run.id}"
    )
    totals = {"generations": state.generation, "children": len(state.history), "seconds": state.seconds}
    founder = None if state.best_founder is None else describe_child(state.history[state.best_founder])["chromosome"]
    return (
        {"run_id": run.id, "best_founder": founder}
        | winner
        | totals
        | {"pareto": list(map(describe_child, state.find_pareto_front()))}
    )
