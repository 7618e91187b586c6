"""The `report` step."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import InputError
from pipeline.report import REPORT_FILE, SearchRecord
from pipeline.runtime.console import print_status
from pipeline.runtime.preloading import call_function
from pipeline.steps._options import RENDERING_MODULE, PathOrId, Result
from pipeline.steps._prepare import resolve_stored_data
from pipeline.tracking import links
from pipeline.tracking.report_inputs import load_search_record
from pipeline.tracking.report_logger import build_report_link, log_report, start_report_run
from pipeline.tracking.runs import open_step_run
from pipeline.tracking.searches import load_state
from pipeline.tracking.store import TrackingStore


def report(*, search: str | Sequence[str] | None = None, out: PathOrId = None) -> Result:
    """Write one HTML page on a search, or on several side by side."""
    with open_step_run("report") as run:
        store, path = run.store, resolve_report_path(out)
        run_ids = re.findall(r"[^\s,]+", search if isinstance(search, str) else " ".join(search or ()))
        records = [_load_record(store, run_id) for run_id in dict.fromkeys(run_ids or ["latest"])]
        print_status(f"Search: {', '.join(record.run_id for record in records)}.")
        location, link = start_report_run(run, records), build_report_link(run)
        with tempfile.TemporaryDirectory() as directory:
            findings = call_function(RENDERING_MODULE, "write_report", records, location, Path(directory))
            artifact_uri = log_report(run, records, Path(directory))
            if path:
                shutil.copyfile(Path(directory, REPORT_FILE), path)
        print_status(links.format_link_message(store, "Report", link))
        if path or not store.is_server:
            print_status(f"Report as a file: {path or artifact_uri}")
        return {
            "run_id": run.id,
            "search_run_id": records[0].run_id,
            "report": str(path or artifact_uri),
            "url": links.build_absolute_url(store, link),
            "leaked_test_count": findings[0]["leaked_test_count"],
            "searches": findings,
        }


def resolve_report_path(out: PathOrId) -> Path | None:
    path = Path(out).expanduser().resolve() if out else None
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise InputError(f"--out must name a file in an existing directory, and {path} does not.")
    return path


def _load_record(store: TrackingStore, run_id: str) -> SearchRecord:
    run = store.resolve_step_run("search", run_id)
    state = load_state(store, run)
    return load_search_record(store, run, state, resolve_stored_data(store, state.data, state.settings.data).prepared)
