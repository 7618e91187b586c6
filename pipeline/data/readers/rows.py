"""Gives each row of a table its label and split, and decides which rows are left out."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from pipeline.data.readers.columns import LabelColumn, read_split_column
from pipeline.data.readers.labels import parse_labels
from pipeline.data.readers.names import find_split
from pipeline.data.readers.table import Table
from pipeline.data.source import TRAIN, format_list_notes, normalize_class_name
from pipeline.errors import InputError
from pipeline.settings.data import DataSettings

PLACEHOLDER_LABELS = {"", "-1", "?", "-", "NA", "None"}
"""A held-out split that has one of these in every row is unlabelled."""


@dataclass
class LabelledRows:
    indices: list[int] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    splits: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def select_labelled_rows(
    table: Table, labels: LabelColumn, split_column: int | None, default_splits: list[int], settings: DataSettings
) -> LabelledRows:
    """`default_splits` gives each row's split if `split_column` is None."""
    given_splits: list[int | None] = list(default_splits)
    if split_column is not None:
        given_splits = [find_split(cell) for cell in table.columns[split_column]]
    cells_by_split = defaultdict(set)
    for split, cell in zip(given_splits, labels.cells, strict=True):
        cells_by_split[split].add(cell)
    unlabelled_splits = {
        split
        for split, cells in cells_by_split.items()
        if split != TRAIN and len(cells) == 1 and set(map(normalize_class_name, cells)) <= PLACEHOLDER_LABELS
    }
    cells = ["" if split in unlabelled_splits else cell for split, cell in zip(given_splits, labels.cells, strict=True)]
    names = cells if labels.is_declared else parse_labels(table, cells, labels.heading, settings)
    row_splits = given_splits
    if split_column is not None:
        row_splits = read_split_column(table, split_column, list(map(bool, names)), settings)

    rows, unlabelled, other_splits = LabelledRows(), Counter[str](), Counter[str]()
    allows_empty = table.has_nulls or bool(settings.missing_labels)
    for index, (name, split) in enumerate(zip(names, row_splits, strict=True)):
        if name and split is not None:
            rows.indices.append(index)
            rows.labels.append(name)
            rows.splits.append(split)
        elif name and split_column is not None:
            other_splits[table.columns[split_column][index]] += 1
        elif name is None or allows_empty or given_splits[index] in unlabelled_splits:
            unlabelled[labels.cells[index] or "empty"] += 1
        else:
            content = " ".join(column[index] for column in table.columns).strip()
            raise InputError(
                f"{table.describe_row(index)} ({content[:200]}) has no label. Fill it in, remove the row, "
                "or set data.missing_labels=\"['']\" to leave such rows out."
            )
    rows.notes = format_list_notes(
        {
            f"Rows of {table.path.name} {reason} were left out": [f"{n:,} ({value})" for value, n in counts.items()]
            for reason, counts in (("without a label", unlabelled), ("in other splits", other_splits))
        }
    )
    return rows
