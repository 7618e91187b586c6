"""The MLflow run of the `run` command: its stored options, and the progress of its steps for a resume."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mlflow.entities import Run

from pipeline.errors import InputError
from pipeline.report import REPORT_FILE
from pipeline.settings.files import PROFILES
from pipeline.tracking import links
from pipeline.tracking.checkpoints import find_run_of_location, has_checkpoint, is_run_reference
from pipeline.tracking.latest import describe_run
from pipeline.tracking.runs import StepRun, read_result
from pipeline.tracking.store import get_data_name
from pipeline.tracking.tags import LINEAGE, MAIN_RUN, MODEL_URI, RESUMED_FROM, SEARCH, SEARCH_RUN, STATE, STEP

OPTION_PREFIX = "eblock.option."
WINNER_PARAM = "winner.chromosome"


class StepProgress(NamedTuple):
    """`resume` is the step's `--resume` value if it has a checkpoint, and `result` is its result if it finished."""

    resume: str | None = None
    result: dict[str, Any] | None = None


class MainRun:
    """`resume` refers to the previous `run` directly, or through one of its searches or banks.

    `options` are the previous run's options, overridden by `changes`: the `given_options` that differ from them.
    """

    def __init__(self, run: StepRun, resume: str | None, given_options: Mapping[str, Any]) -> None:
        self.run, self.store = run, run.store
        self.bank_location = resume if resume and not is_run_reference(resume) else None
        self.previous: Run | None = None
        self.search_progress = StepProgress(self.bank_location)
        if self.bank_location:
            self.previous = self._find_main_run(find_run_of_location(self.store, self.bank_location))
        elif resume:
            self._resolve_previous(resume)
        stored = self._read_stored_options()
        if resume and not self.search_progress.resume:  # the previous run stopped before its search saved a bank
            self.bank_location = stored.get("resume")
            self.search_progress = StepProgress(self.bank_location)
        given = json.loads(json.dumps(given_options, default=str))
        if self.previous and self.previous.data.tags[STATE] == "finished" and given["minutes"]:
            stored["minutes"] = None  # the same --minutes continues an unfinished run, but extends a finished one
        self.changes = {
            name: value for name, value in given.items() if value is not None and value is not False
            if value != stored.get(name)
        }  # fmt: skip
        self.options = given | stored | self.changes | {"resume": self.bank_location}

    def _resolve_previous(self, reference: str) -> None:
        if reference == "latest":
            run = self.store.get_latest_run("search", "run", for_resume=True)
        else:
            run = self.store.get_run(reference)
        if run.data.tags.get(STEP) == "run":
            self.previous = self.store.follow_resumes(run)
            search = self.store.find_step_of_main_run(self.previous, "search")
        else:
            search = self.store.resolve_step_run("search", run.info.run_id)
            self.previous = self._find_main_run(search)
        self.search_progress = self._get_progress(search)
        if not (self.search_progress.resume or self._read_stored_options()):
            raise InputError(f"Run {describe_run(run)} has no checkpoint. Repeat its command without --resume.")

    def _find_main_run(self, search: Run | None) -> Run | None:
        for ancestor in self.store.list_resume_chain(search) if search else ():
            if main_run := self.store.find_run(ancestor.data.tags.get(MAIN_RUN, "")):
                return self.store.follow_resumes(main_run)
        return None

    def _read_stored_options(self) -> dict[str, Any]:
        options = {
            key.removeprefix(OPTION_PREFIX): json.loads(value)
            for key, value in (self.previous.data.tags if self.previous else {}).items()
            if key.startswith(OPTION_PREFIX)
        }
        if self.previous and not self.store.is_own_run(self.previous):
            options.pop("out", None)  # another user must not choose a file to overwrite here
        params = options.get("params")
        if self.search_progress.resume and params and params not in PROFILES and not Path(params).expanduser().exists():
            del options["params"]  # the bank has the file's values
        return options

    def _get_progress(self, run: Run | None) -> StepProgress:
        run = run and self.store.follow_resumes(run)
        if run is None or not has_checkpoint(self.store, run):
            return StepProgress()
        return StepProgress(run.info.run_id, read_result(self.store, run))

    def start_run(self) -> None:
        """A run that resumes from a bank's location may start a branch, so it has a lineage of its own."""
        tags = {f"{OPTION_PREFIX}{name}": json.dumps(value) for name, value in self.options.items()}
        source = None if self.bank_location else self.previous
        search_id = None if self.bank_location else self.search_progress.resume
        self.run.start_run("run", tags | {RESUMED_FROM: source and source.info.run_id, SEARCH_RUN: search_id})
        self.run.claim_lineage(source.data.tags.get(LINEAGE, source.info.run_id) if source else self.run.id)

    def get_retrain_progress(self, search_id: str) -> StepProgress:
        """Return the progress of the previous retraining, if it has the lineage and the winner of `search_id`."""
        retrain = self.previous and self.store.find_step_of_main_run(self.previous, "retrain")
        if retrain is None or SEARCH not in retrain.data.tags:
            return StepProgress()
        old, new = (self.store.get_run(run_id).data for run_id in (retrain.data.tags[SEARCH_RUN], search_id))
        is_same = (old.tags[LINEAGE], old.params.get(WINNER_PARAM)) == (new.tags[LINEAGE], new.params[WINNER_PARAM])
        return self._get_progress(retrain if is_same else None)

    def log_steps(self, run_ids: Mapping[str, str]) -> None:
        """Link to the runs in `run_ids`, which maps step names to ids, and copy the retraining's results."""
        store, retrain = self.store, self.store.get_run(run_ids["retrain"])
        self.run.set_tags({f"eblock.{step}_run": run_id for step, run_id in run_ids.items()})
        self.run.log_metrics({name: retrain.data.metrics[name] for name in ("test_accuracy", "param_count", "macs")})
        self.run.set_name(f"run {get_data_name(retrain)}: {retrain.data.metrics['test_accuracy']:.2%}")
        pages = {
            "Report": links.build_run_link(store, run_ids["report"], REPORT_FILE),
            "Model": links.build_model_link(store, retrain.data.tags[MODEL_URI]),
            "Leaderboard": links.build_view_link(store, store.get_run(run_ids["search"]).data.tags[LINEAGE]),
            "Search": links.build_run_link(store, run_ids["search"]),
            "Retraining": links.build_run_link(store, run_ids["retrain"]),
        }
        self.run.set_description(links.format_description(pages))
