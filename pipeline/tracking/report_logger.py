"""Logs a report's run."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.report import REPORT_FILE, ReportLocation, SearchRecord
from pipeline.tracking import links
from pipeline.tracking.runs import StepRun
from pipeline.tracking.tags import SEARCH_RUN


def start_report_run(run: StepRun, records: Sequence[SearchRecord]) -> ReportLocation:
    store = run.store
    run.start_run(f"report {records[0].state.data.name}", {SEARCH_RUN: ",".join(record.run_id for record in records)})
    search_links = {
        f"Search {number}": links.build_run_link(store, record.run_id) for number, record in enumerate(records, 1)
    }
    run.set_description(links.format_description({"Open the report": build_report_link(run)} | search_links))
    return ReportLocation(run.id, store.uri if store.uri == store.label else None)  # the label hides passwords


def build_report_link(run: StepRun) -> str:
    return links.build_run_link(run.store, run.id, REPORT_FILE)


def log_report(run: StepRun, records: Sequence[SearchRecord], directory: Path) -> str:
    """Log the files in `directory`, link the searches to the page, and return its artifact URI."""
    run.client.log_artifacts(run.id, str(directory))
    for record in records:
        links.add_link(run.store, record.run_id, "Report", build_report_link(run))
    return f"{run.store.get_run(run.id).info.artifact_uri}/{REPORT_FILE}"
