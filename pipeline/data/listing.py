"""Lists directories. Paths stay strings, because a Path object costs more than decoding a small image."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pipeline.errors import InputError

SUPPORTED_SUFFIXES = (
    "png apng jpg jpeg jpe jfif mpo bmp dib gif tif tiff webp ppm pgm pbm pnm jp2 j2k avif heic heif hif"
)
# These are images too, so they are reported as unreadable instead of being ignored.
UNSUPPORTED_SUFFIXES = "jxl dcm svg psd tga ico exr dng cr2 cr3 nef arw"
IMAGE_SUFFIXES = frozenset(f"{SUPPORTED_SUFFIXES} {UNSUPPORTED_SUFFIXES}".split())
SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def is_image_name(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return bool(dot) and suffix.lower() in IMAGE_SUFFIXES


def list_directory(directory: Path | str) -> tuple[list[str], list[str]]:
    """Return the sorted paths of the subdirectories and of the files, without hidden, system and lock files."""
    directories: list[str] = []
    files: list[str] = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if not entry.name.startswith((".", "~$")) and entry.name.lower() not in SYSTEM_NAMES:
                (directories if entry.is_dir() else files).append(entry.path)
    return sorted(directories), sorted(files)


def walk_directories(
    directory: Path | str, is_excluded: Callable[[str], bool] | None = None, ancestors: tuple[Path, ...] = ()
) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory with its files, parents first. Symbolic links are followed, except in cycles."""
    real_path = Path(directory).resolve()
    if real_path not in ancestors:
        subdirectories, files = list_directory(directory)
        yield str(directory), [file for file in files if not is_excluded(file)] if is_excluded else files
        for subdirectory in subdirectories:
            if not (is_excluded and is_excluded(subdirectory)):
                yield from walk_directories(subdirectory, is_excluded, (*ancestors, real_path))


def list_images(paths: Sequence[Path]) -> list[Path]:
    """Return the files in `paths`, and the images at any depth in its directories."""
    result: list[Path] = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise InputError(f"There is no image or directory {path}.")
        images = [path]
        if path.is_dir():
            images = [Path(file) for _, files in walk_directories(path) for file in files if is_image_name(file)]
        if not images:
            raise InputError(f"{path} has no images.")
        result += images
    return result
