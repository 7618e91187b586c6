"""`run`: prepare the data, search, retrain and report."""

from dataclasses import replace
from typing import Any

from pipeline.runtime import clock
from pipeline.runtime.console import print_status
from pipeline.search.pacing import SEARCH_FRACTION
from pipeline.steps._options import Overrides, PathOrId, Result
from pipeline.steps._report import report, resolve_report_path
from pipeline.steps._retrain import check_exports, retrain
from pipeline.steps._search import search
from pipeline.tracking.main_runs import MainRun
from pipeline.tracking.runs import open_step_run
from pipeline.training.timing import Deadline

SETTINGS_OPTIONS = ("params", "set", "seed")
SEARCH_OPTIONS = ("data", "minutes", "warm_start", *SETTINGS_OPTIONS)
EXPORT_OPTIONS = ("register", "onnx")
Options = dict[str, Any]


def run(
    *,
    data: PathOrId = None,
    minutes: float | None = None,
    resume: PathOrId = None,
    warm_start: PathOrId = None,
    register: str | None = None,
    onnx: bool = False,
    out: PathOrId = None,
    params: PathOrId = None,
    set: Overrides = None,
    seed: int | None = None,
    device: str | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
) -> Result:
    """Prepare the data, search, retrain the winner beside a baseline, and report."""
    compute = {"device": device, "workers": workers, "ray_address": ray_address}
    given = {"data": data, "minutes": minutes, "warm_start": warm_start, "params": params, "set": set, "seed": seed}
    deadline = Deadline.from_option(minutes)
    with open_step_run("run") as step_run:
        main_run = MainRun(
            step_run, str(resume) if resume else None, given | {"register": register, "onnx": onnx, "out": out}
        )
        options = main_run.options
        deadline = deadline or Deadline.from_option(options["minutes"])
        deadline = deadline and replace(deadline, is_shared=True)
        check_exports(options["register"], options["onnx"])
        resolve_report_path(options["out"])
        main_run.start_run()
        search_result = _complete_search(main_run, deadline, compute)
        retrain_result = _complete_retraining(main_run, search_result, deadline, compute)
        report_result = report(search=search_result["run_id"], out=options["out"])
        results = {"search": search_result, "retrain": retrain_result, "report": report_result}
        main_run.log_steps({step: result["run_id"] for step, result in results.items()})
        run_ids = {f"{step}_run_id": result["run_id"] for step, result in results.items()}
        return search_result | retrain_result | report_result | run_ids | {"run_id": step_run.id}


def _select_options(options: Options, names: tuple[str, ...]) -> Options:
    return {name: options[name] for name in names if name in options}


def _complete_search(main_run: MainRun, deadline: Deadline | None, compute: Options) -> Result:
    """Start, resume or skip the search. A bank holds the settings and the fitted plan, so it needs only changes."""
    progress = main_run.search_progress
    options = _select_options(main_run.changes if progress.resume else main_run.options, SEARCH_OPTIONS)
    if progress.result and not options:
        print_status(f"Search {progress.resume} is finished.")
        return progress.result
    options["minutes"] = options.get("minutes") and deadline
    return search(resume=progress.resume, **options, **compute)


def _complete_retraining(
    main_run: MainRun, search_result: Result, deadline: Deadline | None, compute: Options
) -> Result:
    """Resume or skip the previous retraining, unless its winner or its settings have changed."""
    options, changes = main_run.options, main_run.changes
    progress = main_run.get_retrain_progress(search_result["run_id"])
    if progress.resume and not _select_options(changes, ("minutes", *SETTINGS_OPTIONS)):
        if progress.result and not _select_options(changes, EXPORT_OPTIONS):
            print_status(f"Retraining {progress.resume} is finished.")
            return progress.result
        return retrain(resume=progress.resume, **_select_options(options, EXPORT_OPTIONS), **compute)
    if deadline and main_run.search_progress.resume and "minutes" not in changes:  # the search had its own share
        deadline = replace(deadline, end_time=clock.read_clock() + 60 * (1 - SEARCH_FRACTION) * options["minutes"])
    retrain_options = _select_options(options, (*SETTINGS_OPTIONS, *EXPORT_OPTIONS))
    return retrain(search=search_result["run_id"], minutes=deadline, **retrain_options, **compute)
