"""`audit`."""

import json

from pipeline.errors import InputError
from pipeline.experiments.audit import Audit, create_audit_plan
from pipeline.runtime.console import print_status
from pipeline.settings import SettingsOverrides
from pipeline.steps._candidates import SEARCH_KEYS
from pipeline.steps._compute import ComputeConfig
from pipeline.steps._options import Overrides, PathOrId, Result
from pipeline.steps._prepare import ResolvedDataset, resolve_stored_data
from pipeline.steps._retrain import FIXED_KEYS
from pipeline.storage.bank import read_bank
from pipeline.storage.plans import read_audit
from pipeline.storage.results import AUDIT_FILE, dump_audit_result
from pipeline.tracking.checkpoints import find_run_of_lineage, load_checkpoint
from pipeline.tracking.runs import StepRun, open_step_run
from pipeline.tracking.store import Run
from pipeline.tracking.tasks import TaskLogger, TaskMetadata, run_tracked_task

PREDICTOR_LABELS = {
    "bank": "fitness",
    "seeds": "one seed against the other",
    "macs": "MACs alone",
    "params": "parameters alone",
}


def audit(
    *,
    search: str | None = None,
    resume: PathOrId = None,
    params: PathOrId = None,
    set: Overrides = None,
    seed: int | None = None,
    device: str | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
) -> Result:
    """Measure how well a search's fitness ranks children that are trained standalone."""
    with open_step_run("audit") as run:
        overrides, compute = SettingsOverrides.read(params, set, seed), ComputeConfig(device, workers, ray_address)
        if resume and search:
            raise InputError("--resume excludes --search: an audit keeps its search and its children.")
        if resume:
            return _resume_audit(run, str(resume), overrides, compute)
        return _start_audit(run, search, overrides, compute)


def _start_audit(run: StepRun, search: str | None, overrides: SettingsOverrides, compute: ComputeConfig) -> Result:
    run.record_start()
    search_run_id = run.store.resolve_step_run("search", search).info.run_id
    bank, _ = load_checkpoint(run.store, "search", search_run_id, read_bank)
    settings = overrides.resolve_for_resume(bank.state.settings, (*SEARCH_KEYS, "search.evaluator"), lenient=True)
    dataset = resolve_stored_data(run.store, bank.state.data, settings.data)
    with compute.open_executor(dataset.prepared, settings) as executor:
        plan = create_audit_plan(bank, search_run_id, settings, executor)
        return _run_audit(run, Audit(plan, {}, executor), dataset, None)


def _resume_audit(run: StepRun, reference: str, overrides: SettingsOverrides, compute: ComputeConfig) -> Result:
    (plan, trainings), source = load_checkpoint(run.store, "audit", reference, read_audit, for_resume=True)
    plan.settings = overrides.resolve_for_resume(plan.settings, (*FIXED_KEYS, "audit."))
    dataset = resolve_stored_data(run.store, plan.data, plan.settings.data)
    with compute.open_executor(dataset.prepared, plan.settings) as executor:
        source = source or find_run_of_lineage(run.store, plan.id)
        return _run_audit(run, Audit(plan, trainings, executor), dataset, source)


def _run_audit(run: StepRun, task: Audit, dataset: ResolvedDataset, source: Run | None) -> Result:
    plan = task.plan
    name = f"audit {plan.data.name}"
    summary = f"{len(plan.samples)} children of search {plan.search_run_id}, twice each, for {task.step_count:,} steps."
    metadata = TaskMetadata(
        name, summary, plan.id, *dataset, source, search_lineage=plan.search_id, search_run_id=plan.search_run_id
    )
    run_tracked_task(run, task, metadata, TaskLogger())
    result = dump_audit_result(task.compute_result())
    print_status("Kendall tau with accuracy after standalone training, and its 95% interval:")
    for predictor, tau in result["tau"].items():
        interval = "undefined" if None in tau.values() else "{tau:.2f} ({low:.2f} to {high:.2f})".format(**tau)
        print_status(f"  {PREDICTOR_LABELS[predictor]}: {interval}")
        run.log_metrics({f"{predictor}.{key}": value for key, value in tau.items()})
    run.log_text(AUDIT_FILE, json.dumps(result, indent=1))
    return {"run_id": run.id, "search_run_id": plan.search_run_id} | result
