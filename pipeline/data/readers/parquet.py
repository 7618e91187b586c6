"""Reads Parquet files that hold image files' bytes, as Hugging Face stores them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.readers.columns import LABEL_HEADINGS, find_label_column, find_split_column
from pipeline.data.readers.json_table import format_cell
from pipeline.data.readers.names import assign_splits, find_split
from pipeline.data.readers.rows import LabelledRows, select_labelled_rows
from pipeline.data.readers.table import Table, normalize_heading
from pipeline.data.source import (
    TRAIN,
    AmbiguousSourceError,
    Source,
    SourceImage,
    check_image_count,
    describe_class_order,
    encode_labels,
    format_list_notes,
    format_truncated_list,
    map_labels_to_names,
)
from pipeline.errors import InputError
from pipeline.settings.data import DataSettings

BATCH_IMAGES = 32


@dataclass
class _Shard:
    path: Path
    image_column: str
    rows: LabelledRows
    label_origin: str
    split_heading: str | None
    declared_names: list[str]
    image_paths: list[str | None]
    """The path that is stored with each row's image, if any."""


def has_image_column(path: Path) -> bool:
    with _open_file(path) as file:
        return any(_is_image_type(field.type) for field in file.schema_arrow)


def read_parquet_table(path: Path, file_heading: str | None = None) -> list[Table]:
    """Return the scalar and label columns as text, with declared class names in place of their indices."""
    with _open_file(path) as file:
        check_image_count(file.metadata.num_rows, path)
        declared = _get_declared_names(file.schema_arrow)
        headings = [
            field.name
            for field in file.schema_arrow
            if not _is_image_type(field.type)
            and (
                not pa.types.is_nested(field.type)
                or field.name in declared
                or any(normalize_heading(field.name) in names for names in LABEL_HEADINGS)
            )
        ]
        columns = [_format_column(file.read([name])[0].to_pylist(), declared.get(name), path) for name in headings]
        return [Table(path, headings, columns, list(range(file.metadata.num_rows)), "row", has_nulls=True)]


def read_parquet_images(paths: list[Path], root: Path, settings: DataSettings) -> Source:
    """`paths` are below `root`, and their relative paths may name their splits."""
    split_names = {path: _get_split_name(path.relative_to(root)) for path in paths}
    configurations = {
        "/".join(p for p in path.relative_to(root).parts[:-1] if p != split_names[path]) for path in paths
    }
    if len(configurations) > 1 and not settings.merge_splits:
        raise _create_configuration_error(root, sorted(name or "." for name in configurations))
    splits = assign_splits(split_names.values(), root, settings)
    if len(set(map(find_split, split_names.values()))) == 1:  # Files that are all of one split are unsplit data.
        splits = dict.fromkeys(splits or [""], TRAIN)
    unused = [path.name for path, name in split_names.items() if name not in splits]
    notes = format_list_notes({"Files that are not the train, validation or test split were left out": unused})

    shards = [_read_shard(path, splits[name], settings) for path, name in split_names.items() if name in splits]
    declared = {tuple(shard.declared_names): shard.path.name for shard in shards if shard.declared_names}
    if len(declared) > 1 and len({frozenset(names) for names in declared}) > 1 and not settings.merge_splits:
        raise _create_configuration_error(root, list(declared.values()))
    classes, labels = encode_labels((label for shard in shards for label in shard.rows.labels), root)
    notes += [note for shard in shards for note in shard.rows.notes]
    notes += describe_class_order(shards[0].declared_names, classes)
    starts = np.cumsum([0, *(len(shard.rows.indices) for shard in shards)])
    shard_names = [shard.path.relative_to(root).as_posix() for shard in shards]

    def get_name(index: int) -> str:
        part = int(starts.searchsorted(index, side="right")) - 1
        row = shards[part].rows.indices[index - starts[part]]
        image_path = shards[part].image_paths[row] if shards[part].image_paths else None
        return f"{shard_names[part]} row {row}" + (f" ({image_path})" if image_path else "")

    listed = format_truncated_list(shard_names)
    return Source(
        classes=classes,
        labels=labels,
        splits=np.array([split for shard in shards for split in shard.rows.splits], np.int8),
        iterate_images=lambda: (image for shard in shards for image in _iterate_images(shard)),
        get_name=get_name,
        label_origin=f"{next(filter(None, (shard.label_origin for shard in shards)), 'no column')} of {listed}",
        split_origin=f"the column {shards[0].split_heading}" if shards[0].split_heading else "the files' names",
        files=[str(s.path.parent / name) for s in shards for name in (s.path.name, *filter(None, s.image_paths))],
        notes=notes,
    )


def _get_split_name(relative_path: Path) -> str:
    parts = reversed(relative_path.with_suffix("").parts)
    return next((part for part in parts if find_split(part) is not None), "")


def _create_configuration_error(root: Path, names: list[str]) -> AmbiguousSourceError:
    return AmbiguousSourceError(
        f"{root} has Parquet files of several configurations: {format_truncated_list(names)}. Give the path of one, "
        "leave the others out with data.exclude, or set data.merge_splits=true."
    )


@contextmanager
def _open_file(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with path.open("rb") as raw, pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is truncated, corrupt or not a Parquet file ({error}). Download it again.") from error


def _is_image_type(data_type: pa.DataType) -> bool:
    return (
        "bytes" in data_type.names if pa.types.is_struct(data_type) else data_type in (pa.binary(), pa.large_binary())
    )


def _get_declared_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each column that is a Hugging Face ClassLabel, or a list of them."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    scalars = {name: feature.get("feature", feature) for name, feature in features.items() if isinstance(feature, dict)}
    return {name: item["names"] for name, item in scalars.items() if isinstance(item, dict) and item.get("names")}


def _format_column(values: list[object], declared_names: list[str] | None, path: Path) -> list[str]:
    if not declared_names or any(isinstance(value, list) and len(value) > 1 for value in values):
        return [format_cell(value if isinstance(value, list) else [value]) for value in values]
    scalars = [next(iter(value), None) if isinstance(value, list) else value for value in values]
    # Hugging Face marks an image without a label by -1.
    indices = [value for value in dict.fromkeys(scalars) if value == value and value not in (None, -1)]
    names = dict(zip(indices, map_labels_to_names(np.array(indices), declared_names, path), strict=True))
    return [str(names.get(value, "")) for value in scalars]


def _read_shard(path: Path, split: int, settings: DataSettings) -> _Shard:
    with _open_file(path) as file:
        schema = file.schema_arrow
        images = [field for field in schema if _is_image_type(field.type)]
        preferred_names = (settings.file_column,) if settings.file_column else ("image", "img")
        images = [field for field in images if field.name in preferred_names] or (
            [] if settings.file_column else images
        )
        if len(images) != 1:
            raise InputError(
                f"{path} has the columns {format_truncated_list(schema.names, 20)}. It needs one with image files' "
                "bytes, named image or by data.file_column."
            )
        image, image_paths = images[0], []
        if pa.types.is_struct(image.type) and "path" in image.type.names:
            image_paths = [cell and cell["path"] for cell in file.read([f"{image.name}.path"])[0].to_pylist()]
    (table,), declared = read_parquet_table(path), _get_declared_names(schema)
    split_column = find_split_column(table, None, settings)
    labels = None
    if split == TRAIN or not settings.label_column or table.has_column(settings.label_column):
        labels = find_label_column(table, [split_column], settings, declared)
    if labels is None:
        if split == TRAIN:
            raise InputError(
                f"{path} has no column of labels among {format_truncated_list(schema.names, 20)}. "
                "Add one named label, or set data.label_column."
            )
        return _Shard(
            path, image.name, LabelledRows(notes=[f"{path.name} has no labels and was left out."]), "", None, [], []
        )
    names = declared.get(labels.heading, [])
    labels = labels._replace(is_declared=labels.is_declared and set(labels.cells) <= {"", *names})
    rows = select_labelled_rows(table, labels, split_column, [split] * len(table.row_numbers), settings)
    split_heading = None if split_column is None else table.headings[split_column]
    return _Shard(path, image.name, rows, labels.description, split_heading, names, image_paths)


def _iterate_images(shard: _Shard) -> Iterator[SourceImage]:
    with _open_file(shard.path) as file:
        batches = file.iter_batches(BATCH_IMAGES, columns=[shard.image_column], use_threads=False)
        is_selected = np.bincount(np.array(shard.rows.indices, int)) > 0
        for cell in compress((cell for batch in batches for cell in batch[0].to_pylist()), is_selected):
            if isinstance(cell, dict):
                cell = cell["bytes"] or (cell.get("path") and str(shard.path.parent / cell["path"]))
            yield cell or b""
