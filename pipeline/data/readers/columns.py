"""Selects the columns of a table that hold the labels and the splits."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pipeline.data.readers.labels import MISSING_MARKERS, create_multi_label_error
from pipeline.data.readers.names import assign_splits, find_split, is_plain_split_name, split_words
from pipeline.data.readers.table import SAMPLE_ROWS, Table, normalize_heading
from pipeline.data.readers.tree import matches_any_pattern
from pipeline.data.source import TRAIN, AmbiguousSourceError, format_truncated_list, normalize_class_name
from pipeline.errors import InputError
from pipeline.settings.data import DataSettings
from pipeline.storage.dataset import SPLITS

LABEL_HEADINGS = (
    ("label", "labels"),
    ("finelabel", "class", "classname", "labelname", "category", "target"),
    ("classid", "labelid", "categoryid", "y"),
    ("classes", "categoryname", "classlabel", "classindex", "classidx", "labelindex", "labelidx", "groundtruth"),
    ("choice", "choices", "classification", "displayname", "tag", "tags"),
)
"""In order of preference."""
SPLIT_HEADINGS = ("split", "set", "subset", "partition", "dataset")
METADATA_WORDS = {
    *("id", "ids", "idx", "index", "uid", "uuid", "key", "row", "unnamed", "hash", "url", "path", "filename"),
    *("width", "height", "size", "bytes", "date", "time", "timestamp", "created", "updated", "caption"),
    *("annotator", "author", "license", "score", "confidence", "fold", "xmin", "xmax", "ymin", "ymax"),
}
"""A column whose heading has one of these words is the label only if the user names it."""
BOOLEANS = {"0": 0, "1": 1, "false": 0, "true": 1, "": 0}
MIN_ROWS_FOR_ID_CHECK = 3


class LabelColumn(NamedTuple):
    cells: list[str]
    description: str
    is_named: bool
    """Whether a heading, a setting or the file's metadata identifies it, and not just the lack of other columns."""
    heading: str = ""
    is_declared: bool = False
    """Whether the cells are class names from the file's metadata, which need no interpretation."""


def find_label_column(
    table: Table, excluded: Collection[int | None], settings: DataSettings, declared: Collection[str] = ()
) -> LabelColumn | None:
    """Return the labels, or None if the table has none. `declared` lists the headings that the file marks as labels."""

    def get_column(index: int, is_named: bool) -> LabelColumn:
        heading = table.headings[index]
        return LabelColumn(table.columns[index], f"the column {heading}", is_named, heading, heading in declared)

    if settings.label_column:
        return get_column(table.find_column(settings.label_column, "label_column"), True)
    candidates = [index for index, heading in enumerate(table.headings) if heading and index not in excluded]
    marked = [index for index in candidates if table.headings[index] in declared]
    tiers = (
        [i for i in marked or candidates if normalize_heading(table.headings[i]) in names] for names in LABEL_HEADINGS
    )
    named = next(filter(None, tiers), marked)
    plausible = [index for index in candidates if not _is_metadata(table, index)]
    if not marked and (one_hot := _find_one_hot_labels(table, plausible, named)):
        return one_hot
    varying = [index for index in plausible if len(set(table.columns[index])) > 1]
    choices = named or varying or plausible
    if len(choices) > 1:
        _check_one_hot_cells(table, choices)
        listed = format_truncated_list([table.headings[index] for index in choices], 10)
        raise AmbiguousSourceError(f"{table} could have its labels in: {listed}. Set data.label_column to one.")
    return get_column(choices[0], bool(named)) if choices else None


def _is_metadata(table: Table, index: int) -> bool:
    cells = table.columns[index]
    is_unique = len(cells) > MIN_ROWS_FOR_ID_CHECK and len(set(cells)) == len(cells)
    is_binary = _is_boolean(cells)  # A one-hot class may be called `key`.
    words = split_words(table.headings[index].rpartition("/")[2])
    is_measurement = any(re.fullmatch(r"-?\d*[.]\d*[1-9]\d*", cell) for cell in cells[:SAMPLE_ROWS])
    return is_unique or is_measurement or "id" in words or (not is_binary and not METADATA_WORDS.isdisjoint(words))


def _find_one_hot_labels(table: Table, candidates: list[int], named: list[int]) -> LabelColumn | None:
    """Return the labels from columns of 0 and 1 that are headed by class names."""
    binary = [index for index in candidates if _is_boolean(table.columns[index])]
    if len(binary) < 2 or not set(named) <= set(binary):
        return None
    matrix = np.array([[_parse_boolean(cell) for cell in table.columns[index]] for index in binary], np.int8)
    counts = matrix.sum(axis=0)
    # A binary column called `label` or `target` is the label, unless it is evidently one class among others.
    is_label_named = any(normalize_heading(table.headings[index]) != "y" for index in named)
    if is_label_named and not (len(binary) > 2 and (counts == 1).all()):
        return None
    names = [table.headings[index] for index in binary]
    if all(re.fullmatch(r"column \d+", name) for name in names):  # The table has no header.
        names = list(map(str, range(len(names))))
    if (counts > 1).any():
        row = int(np.argmax(counts > 1))
        active = [name for name, value in zip(names, matrix[:, row], strict=True) if value]
        raise create_multi_label_error(table.describe_row(row), active, " To learn one column, set data.label_column.")
    if 2 * np.count_nonzero(counts) < len(counts) or (len(binary) < len(candidates) and not counts.all()):
        return None  # These are sparse flags, or flags beside another candidate.
    cells = [names[index] if count else "" for index, count in zip(matrix.argmax(axis=0), counts, strict=True)]
    return LabelColumn(cells, f"the one-hot columns {format_truncated_list(names)}", True)


def _check_one_hot_cells(table: Table, columns: list[int]) -> None:
    """Raise for the first cell that is not 0 or 1, if the `columns` are otherwise binary."""
    is_valid = np.array([[_parse_boolean(cell) is not None for cell in table.columns[index]] for index in columns])
    if not is_valid.all() and is_valid.mean(axis=1).min() > 0.8:
        row, column = np.argwhere(~is_valid.T)[0]
        heading, cell = table.headings[columns[column]], table.columns[columns[column]][row]
        raise InputError(f"{table.describe_row(row)} has {cell!r} in the one-hot column {heading}. Write 0 or 1.")


def find_split_column(table: Table, file_column: int | None, settings: DataSettings) -> int | None:
    """Return the column headed `split`, or one whose values name the training split and another."""
    if settings.split_column:
        return table.find_column(settings.split_column, "split_column")
    candidates = []
    for index, (heading, cells) in enumerate(zip(table.headings, table.columns, strict=True)):
        name = normalize_heading(heading)
        is_label = heading == settings.label_column or any(name in names for names in LABEL_HEADINGS)
        if index == file_column or is_label or not cells:
            continue
        if name == "split" or (name in SPLIT_HEADINGS and is_plain_split_name(cells[0])):
            return index
        if settings.infer_splits and len(values := set(cells)) <= 10:
            splits = [find_split(value) for value in values]
            if _is_split_flag(table, index) or (TRAIN in splits and len(set(splits) - {None}) > 1):
                candidates.append(index)
    if len(candidates) > 1:
        listed = format_truncated_list([table.headings[index] for index in candidates])
        raise AmbiguousSourceError(f"{table} could have its splits in: {listed}. Set data.split_column to one.")
    return candidates[0] if candidates else None


def _is_split_flag(table: Table, index: int) -> bool:
    """Whether the column is a boolean such as `is_valid`. A bare `train` is a one-hot class unless a label is named."""
    words = split_words(table.headings[index])
    has_label = any(table.has_column(heading) for heading in LABEL_HEADINGS[0] + LABEL_HEADINGS[1])
    name = " ".join(words[1:] if words[:1] == ("is",) else words if has_label else ())
    return is_plain_split_name(name) and _is_boolean(table.columns[index])


def _is_boolean(cells: list[str]) -> bool:
    return any(cells) and all(_parse_boolean(cell) is not None for cell in set(cells))


@lru_cache(256)
def _parse_boolean(cell: str) -> int | None:
    return BOOLEANS.get(normalize_class_name(cell).lower())


def read_split_column(table: Table, index: int, is_labelled: list[bool], settings: DataSettings) -> list[int | None]:
    """Return each row's split, or None for a row that is left out."""
    heading, cells = table.headings[index], table.columns[index]
    if _is_split_flag(table, index):
        names = ("test", "train") if find_split(heading) == TRAIN else ("train", SPLITS[find_split(heading) or TRAIN])
        cells = [names[bool(_parse_boolean(cell))] for cell in cells]
    values = dict.fromkeys(cell for cell, is_used in zip(cells, is_labelled, strict=True) if is_used)
    values = {value: None for value in values if not matches_any_pattern(value, settings.exclude)}
    for value in values:
        if find_split(value) is None:
            advice = "" if value.casefold() in MISSING_MARKERS or not value else ", or leave it out with data.exclude"
            row = table.describe_row(cells.index(value))
            raise InputError(f"{row} has the split {value!r}. Write train, validation or test{advice}.")
    splits = assign_splits(values, f"The column {heading} of {table}", settings)
    return [splits.get(cell) for cell in cells]
