"""Finds the image files that a table names."""

# Paths stay strings here, because a Path object costs more than decoding a small image.
# ruff: noqa: PTH112, PTH113, PTH118, PTH119
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from urllib.parse import unquote

from pipeline.data.listing import is_image_name, list_directory
from pipeline.data.readers.names import find_split, is_plain_split_name
from pipeline.data.readers.table import Table
from pipeline.data.readers.tree import get_relative_path, matches_any_pattern
from pipeline.data.source import AmbiguousSourceError, format_truncated_list

SAMPLE_NAMES = 50
MAX_DEPTH = 3
MAX_DIRECTORIES = 2000
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
"""Label Studio puts this before an uploaded file's name."""


class PathResolver:
    """Resolves names that may lack an extension, or differ in case or accents as Windows and macOS allow."""

    def __init__(self, table: Table, search_root: str, exclude: tuple[str, ...] | None) -> None:
        """Images are looked for in the table's directory, and at most MAX_DEPTH levels below it or `search_root`."""
        self.table, self.home, self.search_root, self.exclude = table, str(table.path.parent), search_root, exclude
        self._entries: dict[str, dict[str, list[str]]] = {}

    def resolve_names(self, names: list[str], split: int) -> list[str]:
        """Return the path of each of one split's `names`. A missing file gets the path where it was expected."""
        names = [name.replace("\\", "/") for name in names]
        base = self._choose_base(names, split)
        paths = [self._find_file(base, name) for name in names]
        if None in paths:
            paths = self._match_path_endings(names, split, any(paths)) or paths
        return [path or os.path.join(base, name) for path, name in zip(paths, names, strict=True)]

    @cached_property
    def _directories(self) -> list[str]:
        found: list[str] = []
        for top in dict.fromkeys((self.home, self.search_root)):
            level = [top]
            for _ in range(MAX_DEPTH + 1):
                found += level
                level = [inner for directory in level for inner in self._list(directory)[0]][:MAX_DIRECTORIES]
        return list(dict.fromkeys(found))

    def _list(self, directory: str) -> tuple[list[str], list[str]]:
        with suppress(OSError, ValueError):
            directories, files = list_directory(directory)
            relative_paths = {path: get_relative_path(path, self.search_root) for path in directories}
            return [path for path in directories if not matches_any_pattern(relative_paths[path], self.exclude)], files
        return [], []

    def _index_entries(self, directory: str) -> dict[str, list[str]]:
        """Return the entries of `directory` by their folded names, with and without an image extension."""
        if directory not in self._entries:
            entries = self._entries[directory] = {}
            for path in (path for paths in self._list(directory) for path in paths):
                name = _fold_name(os.path.basename(path))
                for key in (name, name.rpartition(".")[0]) if is_image_name(name) else (name,):
                    entries.setdefault(key, []).append(path)
        return self._entries[directory]

    def _find_file(self, base: str, name: str) -> str | None:
        if os.path.isfile(path := os.path.join(base, name)):
            return path
        path = os.sep if name.startswith("/") else base
        for part in name.split("/"):
            exact = os.path.join(path, part)
            matches = [exact] if os.path.isdir(exact) else self._index_entries(path).get(_fold_name(part), [])
            if len(matches) > 1:
                listed = format_truncated_list(matches)
                raise AmbiguousSourceError(f"{name} in {self.table} could be any of {listed}. Write its exact name.")
            if not matches:
                return None
            path = matches[0]
        return path if os.path.isfile(path) else None

    def _choose_base(self, names: list[str], split: int) -> str:
        """Return the directory from which the most `names` resolve, preferring the table's own."""
        sample = names[:: max(1, len(names) // SAMPLE_NAMES)]

        def count_files(base: str) -> int:
            return sum(self._find_file(base, name) is not None for name in sample)

        if 2 * count_files(self.home) > len(sample):
            return self.home
        counts = {base: count_files(base) for base in self._directories}
        # A directory that is named for the split wins even if it lacks some files, which are then reported.
        bases = self._prefer_split([base for base, count in counts.items() if 2 * count > len(sample)], split)
        max_count = max(counts[base] for base in bases or counts)
        bases = [base for base in bases or counts if counts[base] == max_count]
        if self.home in bases or 2 * max_count <= len(sample):
            return self.home if self.home in bases else bases[0]
        if len(bases) > 1:
            raise self._create_ambiguity_error(bases)
        return bases[0]

    def _match_path_endings(self, names: list[str], split: int, has_fallback: bool) -> list[str | None] | None:
        """Match each name to the file whose path has the longest common ending with it.

        This finds files that are spread over directories, and files named by a URL or by a path on another machine.
        Return None if the matches are not one to one.
        """
        files_by_name: dict[str, list[str]] = defaultdict(list)
        for directory in self._directories:
            for key, entries in self._index_entries(directory).items():
                files_by_name[key] += filter(is_image_name, entries)
        paths: dict[str, str | None] = {}
        for name in dict.fromkeys(names):
            parts = _split_reference(name)
            matches = files_by_name.get(parts[0]) or files_by_name.get(_UPLOAD_PREFIX.sub("", parts[0]), [])
            named_split = _find_path_split(parts[1:])
            if named_split is not None:
                matches = [path for path in matches if self._find_directory_split(path) in (named_split, None)]
            if len(matches) > 1:
                lengths = {path: count_common_parts([parts[1:], _split_reference(path)[1:]]) for path in matches}
                matches = self._prefer_split([p for p in matches if lengths[p] == max(lengths.values())], split)
            if len(matches) > 1:
                if has_fallback:
                    return None
                raise self._create_ambiguity_error([os.path.dirname(path) for path in matches])  # noqa: PTH120
            paths[name] = matches[0] if matches else None
        found = [path for path in paths.values() if path]
        # A file that is missing from its directory must not be replaced by another image of the same name.
        directories = {os.path.dirname(path) for path in found}  # noqa: PTH120
        keys = [_fold_name(os.path.basename(path)) for path in found]
        has_bare_names = not any("/" in name for name in paths)
        has_twins = has_bare_names and any(
            sum(os.path.dirname(path) in directories for path in files_by_name[key]) > 1  # noqa: PTH120
            for key in keys
        )
        return None if has_twins or len(set(found)) < len(found) else [paths[name] for name in names]

    def _find_directory_split(self, path: str) -> int | None:
        return _find_path_split(_split_reference(get_relative_path(path, self.search_root))[1:])

    def _prefer_split(self, paths: list[str], split: int) -> list[str]:
        return [path for path in paths if find_split(get_relative_path(path, self.search_root)) == split] or paths

    def _create_ambiguity_error(self, directories: list[str]) -> AmbiguousSourceError:
        return AmbiguousSourceError(
            f"{self.table} names files that are in each of {format_truncated_list(directories)}. "
            "Put the directory before each name, or leave the others out with data.exclude."
        )


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _split_reference(reference: str) -> list[str]:
    """Return the folded components of a path or a URL, the file name first."""
    if "://" in reference or reference.startswith("/data/"):
        address, _, query = unquote(reference).partition("?")
        reference = query.rpartition("=")[2] if is_image_name(query) else address
    return _fold_name(reference.replace(os.sep, "/")).split("/")[::-1]


def _find_path_split(directory_names: list[str]) -> int | None:
    return next((find_split(name) for name in directory_names if is_plain_split_name(name)), None)


def count_common_parts(paths: Iterable[Sequence[str]]) -> int:
    """Return the number of leading components that all `paths` share."""
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))
