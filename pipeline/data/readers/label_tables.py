"""Reads image files that are labelled by one table, or by a table for each split."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.data.readers.columns import LabelColumn, find_label_column, find_split_column
from pipeline.data.readers.csv_table import read_csv_table, read_workbook
from pipeline.data.readers.json_table import read_json_table
from pipeline.data.readers.labels import create_multi_label_error
from pipeline.data.readers.names import assign_splits, find_split, is_container_name, is_plain_split_name
from pipeline.data.readers.parquet import read_parquet_table
from pipeline.data.readers.path_resolution import PathResolver, count_common_parts
from pipeline.data.readers.rows import select_labelled_rows
from pipeline.data.readers.table import Table
from pipeline.data.readers.tree import get_relative_path, matches_any_pattern
from pipeline.data.source import (
    TRAIN,
    AmbiguousSourceError,
    Source,
    check_image_count,
    encode_labels,
    format_list_notes,
    format_truncated_list,
)
from pipeline.errors import InputError
from pipeline.settings.data import DataSettings

TABLE_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".lst", ".list"), read_csv_table),
    **dict.fromkeys((".jsonl", ".ndjson", ".json", ".manifest"), read_json_table),
    **dict.fromkeys((".xlsx", ".xlsm"), read_workbook),
    ".parquet": read_parquet_table,
}
MAX_CONFLICT_FRACTION = 0.01
"""Files that are listed with two labels count as label noise up to this fraction, and as multi-label data above it."""


@dataclass
class ImageTable:
    table: Table
    name: str
    """The path relative to the source, with the sheet."""
    file_column: int
    split_column: int | None
    labels: LabelColumn | None

    @property
    def split_name(self) -> str:
        """The innermost part of `name` that names a split, or else an empty string."""
        parts = [self.table.sheet, *reversed(os.path.splitext(self.name.partition(":")[0])[0].split("/"))]  # noqa: PTH122
        return next((part for part in parts if find_split(part) is not None), "")


def load_image_tables(path: Path, root: Path, settings: DataSettings) -> list[ImageTable]:
    """Return the tables in the file `path` that name images."""
    result = []
    for table in TABLE_READERS[path.suffix.lower()](path, settings.file_column):
        file_column = table.find_file_column(settings.file_column)
        if file_column is None or (table.sheet and matches_any_pattern(table.sheet, settings.exclude)):
            continue
        name = get_relative_path(str(path), str(root)) + (table.sheet and f":{table.sheet}")
        result.append(entry := ImageTable(table, name, file_column, None, None))
        is_held_out = find_split(entry.split_name) not in (None, TRAIN)
        entry.split_column = find_split_column(table, file_column, settings)
        if not (is_held_out and settings.label_column and not table.has_column(settings.label_column)):
            entry.labels = find_label_column(table, (file_column, entry.split_column), settings)
        entry.labels = entry.labels or get_directory_labels(entry)
    return result


def get_directory_labels(entry: ImageTable) -> LabelColumn | None:
    """Return the name of each listed file's directory, if those look like classes."""
    cells = [
        name.replace("\\", "/").rpartition("/")[0].rpartition("/")[2] for name in entry.table.columns[entry.file_column]
    ]
    names = set(cells)
    if (
        len(names) < 2
        or "" in names
        or any(map(is_container_name, names))
        or all(find_split(n) is not None for n in names)
    ):
        return None
    return LabelColumn(cells, "the directories of the paths", True, is_declared=True)


def read_label_tables(entries: list[ImageTable], root: Path, settings: DataSettings) -> Source:
    """The images may be anywhere below `root`."""
    selected = _select_tables(entries, root, settings)
    unused = [entry for entry in entries if not any(entry is used for used, _ in selected)]
    notes = format_list_notes(
        {
            "Tables without labels were left out": [entry.name for entry in unused if not entry.labels],
            "Other tables were not used": [entry.name for entry in unused if entry.labels],
        }
    )
    files: list[str] = []
    labels: list[str] = []
    splits: list[int] = []
    label_origins, split_origin = [], f"the tables {format_truncated_list([entry.name for entry, _ in selected])}"
    for entry, table_split in selected:
        assert entry.labels
        table, names = entry.table, entry.table.columns[entry.file_column]
        check_image_count(len(files) + len(names), table)
        default_splits = [table_split] * len(names)
        infers_splits = settings.infer_splits and entry.split_column is None and len(selected) == 1
        if infers_splits and (path_splits := _infer_path_splits(names, entry.labels.cells, table, settings)):
            default_splits, split_origin = path_splits, f"the paths in {entry.name}"
        rows = select_labelled_rows(table, entry.labels, entry.split_column, default_splits, settings)
        if nameless := [index for index in rows.indices if not names[index]]:
            raise InputError(f"{table.describe_row(nameless[0])} has no file name. Fill it in or remove the row.")

        resolver, paths = PathResolver(table, str(root), settings.exclude), np.empty(len(rows.indices), object)
        for split in set(rows.splits):
            members = np.flatnonzero(np.equal(rows.splits, split))
            # A lone table is unsplit data, but its name still says where its files are.
            location = find_split(entry.split_name) if len(set(rows.splits)) == 1 and entry.split_name else split
            paths[members] = resolver.resolve_names([names[rows.indices[i]] for i in members], location or TRAIN)
        _check_single_label(table, paths.tolist(), rows.labels, rows.splits)
        if not {*zip(files, splits, strict=True)}.isdisjoint(zip(paths, rows.splits, strict=True)):
            raise _create_table_choice_error([entry for entry, split in selected if split == table_split], root)
        files += paths.tolist()
        labels += rows.labels
        splits += rows.splits
        notes += filter(None, [table.note, *rows.notes])
        label_origins.append(f"{entry.labels.description} of {entry.name}")
        if entry.split_column is not None:
            split_origin = f"the column {table.headings[entry.split_column]} of {entry.name}"
        elif infers_splits and not any(rows.splits):
            relative_paths = [get_relative_path(path, str(root)) for path in files]
            if path_splits := _infer_path_splits(relative_paths, labels, table, settings):
                splits, split_origin = path_splits, "the directories of the files"

    if settings.exclude:
        kept = [
            i for i, file in enumerate(files) if not _is_path_excluded(get_relative_path(file, str(root)), settings)
        ]
        files, labels, splits = [files[i] for i in kept], [labels[i] for i in kept], [splits[i] for i in kept]
    classes, codes = encode_labels(labels, selected[0][0].table)
    return Source(
        classes=classes,
        labels=codes,
        splits=np.array(splits, np.int8),
        iterate_images=lambda: iter(files),
        get_name=lambda index: get_relative_path(files[index], str(root)),
        label_origin=format_truncated_list(label_origins, 3),
        split_origin=split_origin,
        files=files,
        notes=notes,
    )


def _is_path_excluded(relative_path: str, settings: DataSettings) -> bool:
    parts = relative_path.split("/")
    return any(matches_any_pattern("/".join(parts[: depth + 1]), settings.exclude) for depth in range(len(parts)))


def _select_tables(entries: list[ImageTable], root: Path, settings: DataSettings) -> list[tuple[ImageTable, int]]:
    """Return the tables to read, each with its split."""
    training = [entry.labels for entry in entries if entry.labels and find_split(entry.split_name) in (TRAIN, None)]
    for entry in entries:
        # The only other column of a held-out table is a label only if the training table has that column too.
        if training and entry.labels and not entry.labels.is_named and find_split(entry.split_name):
            entry.labels = entry.labels if any(entry.labels.heading == own.heading for own in training) else None
    labelled = [entry for entry in entries if entry.labels]
    if not labelled:
        table = entries[0].table
        raise InputError(
            f"{table} has no column of labels among {format_truncated_list(table.headings, 20)}. "
            "Add one named label, or set data.label_column."
        )
    if len(labelled) == 1:
        return [(labelled[0], TRAIN)]
    splits = assign_splits([entry.split_name for entry in labelled], root, settings)
    if TRAIN not in splits.values() or (len(set(splits.values())) == 1 and not all(e.split_name for e in labelled)):
        raise _create_table_choice_error(labelled, root)
    return [(entry, splits[entry.split_name]) for entry in labelled if entry.split_name in splits]


def _create_table_choice_error(entries: list[ImageTable], root: Path) -> AmbiguousSourceError:
    return AmbiguousSourceError(
        f"{root} has several tables of labels: {format_truncated_list([entry.name for entry in entries])}. "
        "Give the path of one, or leave the others out with data.exclude."
    )


def _infer_path_splits(paths: list[str], labels: list[str], table: Table, settings: DataSettings) -> list[int] | None:
    """Return the split that a directory in each path names, if the paths name the training split and another."""
    directories = [tuple(path.replace("\\", "/").split("/")[:-1]) for path in paths]
    distinct = set(directories)
    common_depth = count_common_parts(distinct)
    classes = set(labels)
    names = {
        parts: next((part for part in parts[common_depth:] if find_split(part) is not None), "") for parts in distinct
    }
    if not all(names.values()):  # Then `test tube` or `train` is more likely a class than a split.
        names = {
            parts: name if is_plain_split_name(name) and name not in classes else "" for parts, name in names.items()
        }
    elif set(names.values()) <= classes:
        return None
    if len({find_split(name) or TRAIN for name in names.values()}) < 2:
        return None
    included = {name for name in names.values() if name and not matches_any_pattern(name, settings.exclude)}
    splits = assign_splits(included, table, settings)
    rejected = sorted(included - set(splits))
    if rejected:
        raise AmbiguousSourceError(
            f"{table} has paths in {format_truncated_list(sorted(splits))}, and also in "
            f"{format_truncated_list(rejected)}. Leave those out with data.exclude, or set data.merge_splits=true."
        )
    result = [splits.get(names[parts], TRAIN) for parts in directories]
    return result if TRAIN in result else None


def _check_single_label(table: Table, paths: list[str], labels: list[str], splits: list[int]) -> None:
    if len(set(paths)) == len(paths):
        return
    labels_by_file = defaultdict(set)
    for path, label, split in zip(paths, labels, splits, strict=True):
        labels_by_file[path, split].add(label)
    conflicts = [(path, names) for (path, _), names in labels_by_file.items() if len(names) > 1]
    if len(conflicts) > MAX_CONFLICT_FRACTION * len(labels_by_file):
        raise create_multi_label_error(f"In {table}, {Path(conflicts[0][0]).name}", sorted(conflicts[0][1]))
