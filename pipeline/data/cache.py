"""The cache of prepared data, which several processes may fill at once. Lookups need no write access.

`prepared/<digest>/` holds the data. `sources/<key>/` holds the manifest and the file names that one state of a
source gave, because sources with different names and notes can have the same digest.
"""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.data.prepared import PreparedDataset
from pipeline.errors import ExecutionError, InputError, is_disk_full
from pipeline.runtime.cache import get_cache_directory
from pipeline.storage.dataset import FILE_NAMES_FILE, MANIFEST_FILE, read_manifest

READ_ONLY_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS)
METADATA_FILES = (FILE_NAMES_FILE, MANIFEST_FILE)


class ReadOnlyCacheError(InputError):
    """The data must be written to the cache, which denies it."""


def find_prepared(digest: str) -> PreparedDataset | None:
    """Return the cached data with `digest`, unless it is absent or structurally corrupt."""
    if re.fullmatch("[0-9a-f]{32}", digest):
        with suppress(InputError):
            prepared = PreparedDataset.open(get_cache_directory() / "prepared" / digest)
            return prepared if prepared.digest == digest else None
    return None


def import_into_cache(directory: Path) -> PreparedDataset:
    """Verify a downloaded copy and move it into the cache."""
    prepared = PreparedDataset.open(directory)
    prepared.verify()
    if prepared.directory == get_cache_directory() / "prepared" / prepared.digest:
        return prepared
    with create_staging_directory(prepared.digest) as staging_directory:
        moved = Path(shutil.move(prepared.directory, staging_directory / "prepared"))
        return publish_dataset(PreparedDataset(moved, prepared.manifest))


def create_lock(name: str) -> FileLock:
    return FileLock(get_cache_directory("locks") / f"{name}.lock")


@contextmanager
def create_staging_directory(key: str) -> Iterator[Path]:
    """Yield an empty directory on the cache's disk. A second process with the same `key` waits for the first."""
    try:
        for directory in get_cache_directory("preparing").iterdir():  # If its lock is free, its process was killed.
            with suppress(Timeout), create_lock(directory.name).acquire(blocking=False):
                shutil.rmtree(directory, ignore_errors=True)
        with create_lock(key):
            shutil.rmtree(get_cache_directory("preparing") / key, ignore_errors=True)
            directory = get_cache_directory("preparing", key)
            try:
                yield directory
            finally:
                shutil.rmtree(directory, ignore_errors=True)
    except OSError as error:
        if is_disk_full(error):
            raise ExecutionError(
                f"There is no space for the data in {get_cache_directory()} ({error.strerror}). "
                "Free some space, or set EBLOCK_DATA_DIR to a directory on a larger disk."
            ) from error
        if error.errno in READ_ONLY_ERRORS:
            raise ReadOnlyCacheError(
                f"The data is not prepared in {get_cache_directory()}, which cannot be written ({error.strerror}). "
                "Set EBLOCK_DATA_DIR to a writable directory."
            ) from error
        raise


def publish_dataset(staged: PreparedDataset) -> PreparedDataset:
    """Rename a directory inside a staging directory into the cache, unless an intact copy is there."""
    target = get_cache_directory("prepared") / staged.digest
    with create_lock("publish"):
        if existing := find_prepared(staged.digest):
            with suppress(InputError):
                existing.verify()
                if staged.manifest.array_format == "arrow":  # Version 1 data has no metadata to add.
                    return existing
                if existing.manifest.array_format == "npy":
                    _copy_metadata(staged.directory, target, staged.directory.parent)
                    return PreparedDataset(target, staged.manifest)
        for path in staged.directory.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if target.exists():
            target.rename(staged.directory.with_name("replaced"))
        staged.directory.rename(target)
    return PreparedDataset(target, staged.manifest)


def write_cache_entry(key: str, staged: PreparedDataset) -> PreparedDataset:
    """Publish `staged`, and record it as the result for `key`."""
    entry = get_cache_directory("sources", key)
    _copy_metadata(staged.directory, entry, staged.directory.parent)
    return PreparedDataset(publish_dataset(staged).directory, staged.manifest, entry)


def read_cache_entry(key: str) -> PreparedDataset | None:
    entry = get_cache_directory() / "sources" / key
    try:
        manifest = read_manifest(entry)
    except InputError:
        return None
    existing = find_prepared(manifest.digest)
    if existing is None or existing.manifest.array_format != manifest.array_format:
        return None
    paths = [[directory / name for name in METADATA_FILES] for directory in (entry, existing.directory)]
    if not all(path.is_file() for path in paths[0] + paths[1]):
        return None
    if any(ours.read_bytes() != theirs.read_bytes() for ours, theirs in zip(*paths, strict=True)):
        # The directory is logged as an artifact, so it should describe the latest source.
        with (
            suppress(ReadOnlyCacheError),
            create_staging_directory(f"{key}-metadata") as staging,
            create_lock("publish"),
        ):
            _copy_metadata(entry, existing.directory, staging)
    return PreparedDataset(existing.directory, manifest, entry)


def _copy_metadata(source_directory: Path, target_directory: Path, staging_directory: Path) -> None:
    for name in METADATA_FILES:
        Path(shutil.copyfile(source_directory / name, staging_directory / name)).replace(target_directory / name)
