"""One scan of a source directory, which all readers share."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from pipeline.data.listing import is_image_name, walk_directories
from pipeline.data.source import check_image_count


@dataclass(eq=False)
class Directory:
    path: str
    images: list[str]
    other_files: list[str]
    children: list["Directory"] = field(default_factory=list)
    """The subdirectories that have images at some depth."""
    image_count: int = 0
    """At any depth."""

    @property
    def name(self) -> str:
        return self.path.rpartition(os.sep)[2]

    def walk(self) -> Iterator["Directory"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def skip_wrappers(self) -> "Directory":
        """Descend while there is one subdirectory, and it has most of the images."""
        is_wrapper = len(self.children) == 1 and self.children[0].image_count >= len(self.images)
        return self.children[0].skip_wrappers() if is_wrapper else self


@dataclass
class DirectoryTree:
    root: Directory
    directories: list[Directory]
    """Every directory, with or without images."""

    def get_relative_path(self, path: str) -> str:
        return get_relative_path(path, self.root.path)

    def find_files(self, suffixes: tuple[str, ...]) -> list[Path]:
        files = (file for directory in self.directories for file in directory.other_files)
        return [Path(file) for file in files if file.lower().endswith(suffixes)]


def get_relative_path(path: str, root: str) -> str:
    """Return `path` with forward slashes, and without the prefix `root` if it has that."""
    return path.removeprefix(root.rstrip(os.sep) + os.sep).replace(os.sep, "/")


def matches_any_pattern(relative_path: str, patterns: tuple[str, ...] | None) -> bool:
    """Whether a pattern equals or matches the end of `relative_path`, from the start of a component."""
    path = f"/{relative_path}"
    return any(path.endswith(f"/{p.strip('/')}") or fnmatchcase(path, f"*/{p.strip('/')}") for p in patterns or ())


def scan_directory(root: Path, exclude: tuple[str, ...] | None) -> DirectoryTree:
    def is_excluded(path: str) -> bool:
        return matches_any_pattern(get_relative_path(path, str(root)), exclude)

    directories: dict[str, Directory] = {}
    image_count = 0
    for path, files in walk_directories(root, is_excluded if exclude else None):
        directory = directories[path] = Directory(path, [], [])
        for file in files:
            (directory.images if is_image_name(file) else directory.other_files).append(file)
        image_count += len(directory.images)
        check_image_count(image_count, root)
    for path, directory in reversed(directories.items()):  # Children come before their parent.
        directory.children.reverse()
        directory.image_count = len(directory.images) + sum(child.image_count for child in directory.children)
        if directory.image_count and path != str(root):
            directories[str(Path(path).parent)].children.append(directory)
    return DirectoryTree(directories[str(root)], list(directories.values()))
