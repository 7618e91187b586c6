"""`prepare`: locate the source, and build its prepared data unless the cache has it."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path

from pipeline.data import cache
from pipeline.data.builder import build_dataset
from pipeline.data.decoding import ProgressCallback
from pipeline.data.prepared import PreparedDataset
from pipeline.data.readers import read_path
from pipeline.data.readers.archive import is_archive_name, read_archive
from pipeline.data.readers.builtin import BUILTIN_DATASETS, read_builtin_dataset
from pipeline.data.source import Source
from pipeline.errors import InputError
from pipeline.settings.data import DataSettings
from pipeline.storage.dataset import DATASET_FORMAT, is_dataset_directory


def prepare(source: str, settings: DataSettings, progress: ProgressCallback | None = None) -> PreparedDataset:
    """Return the prepared data for a built-in name or a path. `progress` receives the images done and the total."""
    if source in BUILTIN_DATASETS:
        return _build_unless_cached(source, "", lambda _: read_builtin_dataset(source), settings, progress)
    path = _resolve_path(str(source))
    if is_dataset_directory(path):
        return _copy_into_cache(path, settings)
    if is_archive_name(path.name) and path.is_file():
        state = _hash_file_states([str(path)])
        return _build_unless_cached(
            path.name, state, lambda staging: read_archive(path, staging / "extracted", settings), settings, progress
        )
    found = read_path(path, settings)
    return _build_unless_cached(path.name, _hash_source(found), lambda _: found, settings, progress)


def _build_unless_cached(
    name: str, state: str, read: Callable[[Path], Source], settings: DataSettings, progress: ProgressCallback | None
) -> PreparedDataset:
    """`state` changes whenever the source does. `read` receives the staging directory."""
    key = hashlib.sha256(ascii((DATASET_FORMAT.version, name, state, settings.model_dump())).encode()).hexdigest()[:32]
    if prepared := cache.read_cache_entry(key):
        return prepared
    with cache.create_staging_directory(key) as staging:
        # Another process may have built the data while this one waited for the lock.
        return cache.read_cache_entry(key) or cache.write_cache_entry(
            key, build_dataset(read(staging), name, settings, staging, progress)
        )


def _resolve_path(source: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111
    if source.strip() and os.path.exists(path):  # noqa: PTH110
        return path
    entries = path.parent.glob("*") if source.strip() and os.path.isdir(path.parent) else ()  # noqa: PTH112
    siblings = {entry.name: str(entry) for entry in entries}
    suggestions = get_close_matches(source.lower(), BUILTIN_DATASETS, 1)
    suggestions = suggestions or [siblings[name] for name in get_close_matches(path.name, siblings, 1)]
    hint = f" Did you mean {suggestions[0]}?" if suggestions else ""
    raise InputError(
        f"The data {source!r} is not one of {', '.join(BUILTIN_DATASETS)}, and there is no such path.{hint}"
    )


def _hash_source(source: Source) -> str:
    texts = source.classes, source.notes, source.label_origin, source.split_origin, _hash_file_states(source.files)
    return hashlib.sha256(ascii(texts).encode() + source.labels.tobytes() + source.splits.tobytes()).hexdigest()


def _hash_file_states(paths: Iterable[str]) -> str:
    """The status change time moves even if an edit restores a file's size and modification time."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116
            state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
        except (OSError, ValueError):
            state = "missing"
        digest.update(f"{path}\0{state}\0".encode(errors="surrogatepass"))
    return digest.hexdigest()


def _copy_into_cache(directory: Path, settings: DataSettings) -> PreparedDataset:
    prepared = PreparedDataset.open(directory)
    for key, requested in settings.model_dump(exclude_defaults=True, exclude={"skip_unreadable"}).items():
        if requested != (stored := getattr(prepared.settings, key)):
            raise InputError(
                f"{directory} is already prepared, with data.{key}={stored}. For {requested}, give the original images."
            )
    prepared.verify()
    try:
        with cache.create_staging_directory(prepared.digest) as staging_directory:
            copy = staging_directory / "prepared"
            copy.mkdir()
            for path in filter(Path.is_file, directory.iterdir()):
                shutil.copyfile(path, copy / path.name)
            return cache.publish_dataset(PreparedDataset(copy, prepared.manifest))
    except cache.ReadOnlyCacheError:
        return prepared
