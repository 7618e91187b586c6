"""Renders the templates, and writes the page with its artifacts."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pipeline.analysis.statistics import CONFIDENCE, MARGIN
from pipeline.data import PreparedDataset
from pipeline.report import artifacts, charts, diagnostics, genes, mistakes, network, recipes, style
from pipeline.report.commands import Commands
from pipeline.report.history import History
from pipeline.report.published import PUBLISHED
from pipeline.report.records import REPORT_FILE, ReportLocation, SearchRecord
from pipeline.report.results import BASELINE_NAMES, Results

LISTED_CLASS_COUNT = 20


class SearchView:
    """What the templates show of the search at `index` in a report."""

    def __init__(self, record: SearchRecord, index: int, location: ReportLocation) -> None:
        self.record, self.state, self.data, self.history = record, record.state, record.data, History(record.state)
        self.results = Results(record, self.history)
        self.lead = self.results.lead
        self.artifact_prefix = f"search-{index + 1}-" if index else ""
        self.commands = Commands(record, self.lead, location, self.artifact_prefix)
        self.short_training = self.lead and diagnostics.detect_short_training(self.lead, self.history)

    def summarize_findings(self) -> dict[str, Any]:
        """Return the head of the page as JSON values."""
        lead = self.lead
        return {
            "search_run_id": self.record.run_id,
            "retrain_run_id": lead and lead.record.run_id,
            "model_uri": lead and lead.record.model and lead.record.model.uri,
            "test_accuracy": lead and lead.first.plain_accuracies[0],
            "is_training_too_short": lead and bool(self.short_training),
            "leaked_test_count": self.data.leaked_test_count,
        }


def write_report(records: Sequence[SearchRecord], location: ReportLocation, directory: Path) -> list[dict[str, Any]]:
    """Write `REPORT_FILE` and its artifacts to `directory`, and return the findings on each search."""
    views = [SearchView(record, index, location) for index, record in enumerate(records)]
    page = _create_environment().get_template("page.html").render(searches=views)
    (directory / REPORT_FILE).write_text(page, encoding="utf-8")
    for view in views:
        artifacts.write_artifacts(view.record, view.lead, directory, view.artifact_prefix)
    return [view.summarize_findings() for view in views]


def warm_up() -> None:
    """Do the slow work that needs no records: compile the templates, and load Matplotlib's fonts and SVG back end."""
    environment = _create_environment()
    for name in environment.list_templates():
        environment.get_template(name)
    charts.plot_training_curves([], loss=True)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("pipeline.report"),
        autoescape=True,
        undefined=StrictUndefined,
        lstrip_blocks=True,
    )
    environment.filters.update(style.FILTERS, mean=fmean)
    environment.globals.update(
        artifacts=artifacts,
        charts=charts,
        diagnostics=diagnostics,
        genes=genes,
        mistakes=mistakes,
        network=network,
        recipes=recipes,
        style=style,
        BASELINE_NAMES=BASELINE_NAMES,
        CONFIDENCE=CONFIDENCE,
        MARGIN=MARGIN,
        PUBLISHED=PUBLISHED,
        list_class_counts=_list_class_counts,
    )
    return environment


def _list_class_counts(data: PreparedDataset) -> list[tuple[str, list[int]]]:
    """Return each class's image count by split. Of many classes, keep only the largest and the smallest."""
    rows = [(name, [split[index] for split in data.class_counts.values()]) for index, name in enumerate(data.classes)]
    if len(rows) <= LISTED_CLASS_COUNT:
        return rows
    rows.sort(key=lambda row: -sum(row[1]))
    return rows[: LISTED_CLASS_COUNT // 2] + rows[-LISTED_CLASS_COUNT // 2 :]
