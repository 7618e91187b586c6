"""A reader for each form of data, and the choice between them."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.data.readers.image_directory import read_image_directory
from pipeline.data.readers.label_tables import (
    TABLE_READERS,
    ImageTable,
    get_directory_labels,
    load_image_tables,
    read_label_tables,
)
from pipeline.data.readers.names import find_split, split_words
from pipeline.data.readers.npz import read_npz
from pipeline.data.readers.parquet import has_image_column, read_parquet_images
from pipeline.data.readers.table import MissingColumnError
from pipeline.data.readers.tree import DirectoryTree, scan_directory
from pipeline.data.source import AmbiguousSourceError, Source, format_list_notes, resolve_spellings
from pipeline.errors import InputError
from pipeline.settings.data import DataSettings

SUPPORTED_FORMS = (
    "a directory with a directory for each class, a table of file names and labels (.csv, .tsv, .txt, .jsonl, .json, "
    ".xlsx), Parquet files, an .npz file, or a .zip or .tar archive of one of these"
)
MAX_TABLE_FILES = 50
"""More files than this with one extension, at one depth, are per-image or per-class annotations."""
GENERIC_SUFFIXES = (".txt", ".json")
TABLE_DIRECTORY_NAMES = ("annotations", "csv", "labels", "lists", "meta", "metadata", "splits")
"""The images of a table in such a directory may be beside that directory."""


def read_path(path: Path, settings: DataSettings) -> Source:
    try:
        source = _read_directory(path, settings) if path.is_dir() else _read_file(path, settings)
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror or error}.") from error
    return resolve_spellings(source, settings.merge_spellings)


def _read_file(path: Path, settings: DataSettings) -> Source:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return read_npz(path, settings)
    if suffix == ".parquet" and has_image_column(path):
        return read_parquet_images([path], path.parent, settings)
    if suffix not in TABLE_READERS:
        raise InputError(f"{path} is not in a supported form. Give {SUPPORTED_FORMS}.")
    root = path.parent.parent if path.parent.name.casefold() in TABLE_DIRECTORY_NAMES else path.parent
    tables = load_image_tables(path, root, settings)
    if not tables:
        raise InputError(f"{path} needs a column of image file names. Name it file, or set data.file_column.")
    return read_label_tables(tables, root, settings)


def _read_directory(root: Path, settings: DataSettings) -> Source:
    """Class directories give the labels, unless there are none or a column setting asks for a table."""
    tree = scan_directory(root, settings.exclude)
    directory_error = None
    if not (settings.file_column or settings.label_column or settings.split_column):
        try:
            source = read_image_directory(tree, settings)
        except InputError as error:
            directory_error = error
        else:
            return _reconcile_with_tables(source, tree, settings)

    if shards := [path for path in tree.find_files((".parquet",)) if has_image_column(path)]:
        return read_parquet_images(shards, root, settings)
    try:
        if tables := _load_tables(tree, settings):
            return _add_unlisted_note(read_label_tables(tables, root, settings), tree)
    except InputError as error:
        if isinstance(directory_error, AmbiguousSourceError):
            raise InputError(f"{error}\nIts directories do not give the labels either. {directory_error}") from error
        raise
    if not tree.root.image_count and len(arrays := tree.find_files((".npz",))) == 1:
        return read_npz(arrays[0], settings)
    if directory_error is None:
        raise InputError(f"data.file_column, data.label_column or data.split_column is set, but {root} has no table.")
    raise directory_error if tree.root.image_count else InputError(f"{root} has no images. Give {SUPPORTED_FORMS}.")


def _find_table_files(tree: DirectoryTree) -> list[Path]:
    paths = [path for path in tree.find_files(tuple(TABLE_READERS)) if "submission" not in split_words(path.name)]
    counts = Counter((path.suffix, len(path.parts)) for path in paths)
    return [path for path in paths if counts[path.suffix, len(path.parts)] <= MAX_TABLE_FILES]


def _load_tables(tree: DirectoryTree, settings: DataSettings) -> list[ImageTable]:
    """The error of a file that may be unrelated counts only if no other file is a table of images."""
    tables, errors = [], []
    for path in _find_table_files(tree):
        try:
            tables += load_image_tables(path, Path(tree.root.path), settings)
        except InputError as error:
            names_split = find_split(tree.get_relative_path(str(path))) is not None
            if names_split or not (path.suffix.lower() in GENERIC_SUFFIXES or isinstance(error, MissingColumnError)):
                raise
            errors.append(error)
    if errors and not tables:
        raise errors[0]
    return tables


def _reconcile_with_tables(source: Source, tree: DirectoryTree, settings: DataSettings) -> Source:
    """Compare `source`, from class directories, with the tables beside them, which may add splits or disagree."""
    paths = [path for path in _find_table_files(tree) if path.suffix.lower() not in GENERIC_SUFFIXES]
    listed = None
    if settings.class_level is None:
        with suppress(InputError):
            tables = _load_tables(tree, settings)
            for table in tables:
                if table.labels and not table.labels.is_named:
                    table.labels = get_directory_labels(table)
            listed = read_label_tables(tables, Path(tree.root.path), settings) if tables else None
    if listed is not None and listed.files:
        row_by_file = {os.path.normpath(file): row for row, file in enumerate(listed.files)}
        rows = np.array([row_by_file.get(file, -1) for file in source.files])
        pairs = np.unique(np.stack([source.labels, listed.labels[rows]])[:, rows >= 0], axis=1)
        if any(len(set(labels)) < len(labels) for labels in pairs):
            raise AmbiguousSourceError(
                f"In {tree.root.path}, the directory names disagree with {listed.label_origin}. Set data.class_level=1 "
                "to use the directories. To use the table, give its path or set data.label_column."
            )
        if settings.infer_splits and (rows >= 0).any() and len(set(listed.splits)) > len(set(source.splits)):
            if (rows >= 0).all() and len(rows) == len(listed.files):
                return replace(source, splits=listed.splits[rows], split_origin=listed.split_origin)
            return _add_unlisted_note(listed, tree)
    names = [tree.get_relative_path(str(path)) for path in paths]
    source.notes += format_list_notes({"These tables were not used; to use one, give its path": names})
    return source


def _add_unlisted_note(source: Source, tree: DirectoryTree) -> Source:
    listed = set(map(os.path.normpath, source.files))
    counts = {d.path: sum(image not in listed for image in d.images) for d in tree.directories}
    unlisted = [
        f"{count:,} in {'.' if path == tree.root.path else tree.get_relative_path(path)}"
        for path, count in counts.items()
        if count
    ]
    source.notes += format_list_notes({"Images that no table labels were left out": unlisted})
    return source
