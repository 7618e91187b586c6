"""Shared views of the runs table. They are experiment tags, as a link alone cannot select columns."""

import json
from collections.abc import Sequence
from typing import Any

from pipeline.records.search import SearchState
from pipeline.settings import COST_COLUMNS
from pipeline.tracking import links
from pipeline.tracking.standings import SORT_KEY
from pipeline.tracking.store import TrackingStore
from pipeline.tracking.tags import CHILD, SEARCH, STEP

VIEW_PREFIX = "mlflow.sharedViewState."
STEPS_VIEW = "eblock-steps"
STEPS_FILTER = f"tags.`{STEP}` != ''"  # excludes the children, which would fill the table
NAME_COLUMN, DATE_COLUMN = "attributes.`Run Name`", "runDateAndNestInfo"


def _save_view(store: TrackingStore, key: str, columns: Sequence[str], name_width: int, **facets: Any) -> None:
    order, widths = [NAME_COLUMN, DATE_COLUMN, *columns], {NAME_COLUMN: name_width}
    view = facets | {"selectedColumns": columns, "columnOrder": order, "columnWidths": widths}
    store.client.set_experiment_tag(store.experiment_id, VIEW_PREFIX + key, json.dumps(view))


def _format_metric_columns(*names: str) -> list[str]:
    return [f"metrics.`{name}`" for name in names]


def save_leaderboard(store: TrackingStore, state: SearchState) -> None:
    """MLflow lists the children without a sort key last."""
    names = ["finalist_accuracy", "final_fitness", "fitness", *COST_COLUMNS.values()]
    logged_names = [name for name in names if any(getattr(child, name) is not None for child in state.history)]
    _save_view(
        store,
        state.id,
        [*_format_metric_columns(*logged_names), "params.`chromosome`"],
        name_width=260,
        searchFilter=f"tags.`{SEARCH}` = '{state.id}' and tags.`{CHILD}` != ''",
        orderByKey=f"metrics.`{SORT_KEY}`",
        orderByAsc=False,
    )


def save_steps_view(store: TrackingStore) -> None:
    columns = _format_metric_columns("test_accuracy", "param_count", "macs")
    _save_view(store, STEPS_VIEW, [*columns, "attributes.`Models`"], name_width=360, searchFilter=STEPS_FILTER)


def build_steps_link(store: TrackingStore) -> str:
    """Link to the runs of all steps, with their accuracies once a retraining has saved the view."""
    if VIEW_PREFIX + STEPS_VIEW in store.client.get_experiment(store.experiment_id).tags:
        return links.build_view_link(store, STEPS_VIEW)
    return links.build_runs_link(store, STEPS_FILTER)
