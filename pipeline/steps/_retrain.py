"""`retrain`."""

import torch

from pipeline.errors import InputError
from pipeline.experiments.pacing import fit_total_steps
from pipeline.experiments.retraining import Retraining
from pipeline.export.formats import FORMATS
from pipeline.settings import SettingsOverrides
from pipeline.steps._candidates import SEARCH_KEYS, NetworkSelection, plan_retraining
from pipeline.steps._compute import ComputeConfig
from pipeline.steps._options import Overrides, PathOrId, Result
from pipeline.steps._prepare import ResolvedDataset, normalize_source, resolve_stored_data
from pipeline.steps._publish import publish_results
from pipeline.storage.plans import read_retraining
from pipeline.tracking.checkpoints import find_run_of_lineage, load_checkpoint
from pipeline.tracking.models import check_model_name
from pipeline.tracking.retrainings import RetrainLogger, format_run_name
from pipeline.tracking.runs import StepRun, open_step_run
from pipeline.tracking.store import Run
from pipeline.tracking.tasks import TaskMetadata, run_tracked_task
from pipeline.training.timing import Deadline

# A comparison is fair only if every network had the same recipe.
FIXED_KEYS = (*SEARCH_KEYS, "retrain.", "finalists.", "seed", "augment")


def retrain(
    *,
    search: str | None = None,
    top: int | None = None,
    child: str | None = None,
    chromosome: str | None = None,
    data: PathOrId = None,
    resume: PathOrId = None,
    minutes: float | Deadline | None = None,
    register: str | None = None,
    onnx: bool = False,
    params: PathOrId = None,
    set: Overrides = None,
    seed: int | None = None,
    device: str | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
) -> Result:
    """Train networks fully, test them once, and log them as models."""
    deadline, source = Deadline.from_option(minutes), None
    selection = NetworkSelection(search, top, child, chromosome)
    with open_step_run("retrain") as run:
        overrides, compute = SettingsOverrides.read(params, set, seed), ComputeConfig(device, workers, ray_address)
        check_exports(register, onnx)
        if resume:
            if any(option is not None for option in (*selection, minutes)):
                raise InputError("--resume excludes --search, --top, --child, --chromosome and --minutes.")
            (plan, trainings), source = load_checkpoint(
                run.store, "retrain", str(resume), read_retraining, for_resume=True
            )
            source = source or find_run_of_lineage(run.store, plan.id)
            plan.settings = overrides.resolve_for_resume(plan.settings, FIXED_KEYS)
            dataset = resolve_stored_data(run.store, plan.data, plan.settings.data, data)
        else:
            run.record_start(normalize_source(data))
            (plan, dataset), trainings = plan_retraining(run, selection, data, overrides, compute), {}
            if deadline is None:
                fit_total_steps(plan, dataset.prepared.counts["train"], overrides.explicit_values)
            elif not deadline.is_shared:
                deadline.require_time("loading the data and the weights")
        plan.onnx, plan.register_as = onnx or plan.onnx, register or plan.register_as
        with compute.open_executor(dataset.prepared, plan.settings) as executor:
            deadline = deadline and deadline.with_explicit_keys(overrides.explicit_values)
            if deadline:
                load_model_exporter()
            task = Retraining(plan, trainings, executor, deadline)
            _run_retraining(run, task, dataset, source)
        return run.log_result(publish_results(run, task, dataset.prepared) | dataset.result)


def load_model_exporter() -> None:
    """The first export takes seconds of imports. Under a deadline they come first, so that they need no estimate."""
    torch.export.export(torch.nn.ReLU(), (torch.zeros(1),))


def check_exports(register: str | None, onnx: bool) -> None:
    if register is not None:
        check_model_name(register)
    if onnx:
        FORMATS["onnx"].require_installation("--onnx")


def _run_retraining(run: StepRun, task: Retraining, dataset: ResolvedDataset, source: Run | None) -> None:
    plan, seed_count = task.plan, task.settings.retrain.seeds
    name = format_run_name(plan)
    summary = f"{task.step_count:,} steps for each network and seed, with {seed_count} seed{'s' * (seed_count > 1)}."
    metadata = TaskMetadata(
        name, summary, plan.id, *dataset, source, search_lineage=plan.search_id, search_run_id=plan.search_run_id
    )
    if task.pacer:
        metadata.summary += " The length follows the pace."
        metadata.deferred_keys = ("retrain.steps",)
    run_tracked_task(run, task, metadata, RetrainLogger(run, task))
