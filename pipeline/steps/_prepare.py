"""`prepare-data`, and how the other steps resolve their data."""

import os
from pathlib import Path
from typing import NamedTuple

from pipeline.data import BUILTIN_DATASETS, PreparedDataset
from pipeline.errors import InputError
from pipeline.records.dataset import DatasetInfo
from pipeline.runtime.console import print_status, show_progress
from pipeline.settings import DataSettings, SettingsOverrides
from pipeline.steps._options import Overrides, PathOrId, Result
from pipeline.tracking.datasets import fetch_dataset, find_latest_data, get_data_reference, log_dataset
from pipeline.tracking.runs import open_step_run
from pipeline.tracking.store import TrackingStore, is_run_id


class ResolvedDataset(NamedTuple):
    prepared: PreparedDataset
    source: str

    @property
    def info(self) -> DatasetInfo:
        data = self.prepared
        return DatasetInfo(
            name=data.name, digest=data.digest, shape=data.shape, classes=data.classes, source=self.source
        )

    @property
    def result(self) -> Result:
        return {"classes": list(self.prepared.classes), "counts": self.prepared.counts}


def prepare_data(
    *, data: PathOrId = None, params: PathOrId = None, set: Overrides = None, seed: int | None = None
) -> Result:
    """Read, split and store labelled images."""
    with open_step_run("prepare-data") as run:
        overrides = SettingsOverrides.read(params, set, seed)
        run.record_start(normalize_source(data))
        dataset = choose_data(run.store, data, overrides)
        log_dataset(run, dataset.prepared, dataset.source)
        print_status(f"Next: eblock search --data {run.id}")
        prepared = dataset.prepared
        return {"run_id": run.id, "digest": prepared.digest, "shape": list(prepared.shape)} | dataset.result


def _is_data_run_id(data: PathOrId) -> bool:
    return is_run_id(str(data)) and not Path(str(data)).exists()


def normalize_source(data: PathOrId) -> str | None:
    """Return a `--data` value that does not depend on the working directory."""
    if data is None or str(data) in BUILTIN_DATASETS or _is_data_run_id(data):
        return None if data is None else str(data)
    return os.path.abspath(Path(data).expanduser())  # noqa: PTH100


def _prepare_source(source: str, settings: DataSettings) -> ResolvedDataset:
    from pipeline.data import prepare  # slow to import, and stored data does not need it

    with show_progress("Preparing") as update_progress:
        return ResolvedDataset(prepare(source, settings, update_progress), str(normalize_source(source)))


def choose_data(store: TrackingStore, data: PathOrId, overrides: SettingsOverrides) -> ResolvedDataset:
    """Return `data`, or else the data that the user last worked on, or else the digits."""
    reference = find_latest_data(store) if data is None else None
    if reference and reference.digest is None:
        return choose_data(store, reference.source, overrides)
    if _is_data_run_id(data):
        reference = get_data_reference(store, str(data))
    source = reference.source if reference else str(data or "digits")
    settings = overrides.resolve_settings("demo" if source == "digits" else "cpu").data  # `gpu` has the same
    if reference is None:
        return _print_summary(_prepare_source(source, settings))
    stored = fetch_dataset(store, str(reference.digest))
    if stored is None:
        raise InputError(f"The data of run {reference.run_id} is neither cached nor in the store. Give --data.")
    changes = {key: value for key, value in settings if f"data.{key}" in overrides.values_with_profile}
    settings = stored.settings.model_copy(update=changes)
    dataset = ResolvedDataset(stored, source)
    if settings != stored.settings:
        dataset = _prepare_source(source, settings)
    elif data is None:  # a run id asks for that run's copy
        dataset = refresh_data(dataset)
    return _print_summary(dataset, f" (from run {reference.run_id})" * (dataset.prepared.digest == stored.digest))


def refresh_data(stored: ResolvedDataset) -> ResolvedDataset:
    """Prepare the source of `stored` again if its files have changed."""
    if stored.source in BUILTIN_DATASETS:
        return stored
    if not (stored.source and Path(stored.source).exists()):
        print_status(f"{stored.source} does not exist here, so its stored copy is used.")
        return stored
    current = _prepare_source(stored.source, stored.prepared.settings)
    if current.prepared.digest != stored.prepared.digest:
        print_status(f"{stored.source} has changed, so it was prepared again.")
    return current


def _print_summary(dataset: ResolvedDataset, origin: str = "") -> ResolvedDataset:
    prepared = dataset.prepared
    shape = "x".join(map(str, prepared.shape))
    counts = ", ".join(f"{count:,} {split}" for split, count in prepared.counts.items())
    print_status(f"Data: {dataset.source}{origin}, {len(prepared.classes)} classes, {shape}; {counts}.")
    for line in prepared.summary_lines:
        print_status(f"  {line}")
    return dataset


def resolve_stored_data(
    store: TrackingStore, info: DatasetInfo, settings: DataSettings, data: PathOrId = None
) -> ResolvedDataset:
    """Return the data of a run that is being continued. `data` may give its new location, but not other data."""
    if _is_data_run_id(data):
        dataset = choose_data(store, data, SettingsOverrides())
    elif data is not None:
        dataset = _prepare_source(str(data), settings)
    elif prepared := fetch_dataset(store, info.digest):
        dataset = ResolvedDataset(prepared, info.source)
    elif info.source in BUILTIN_DATASETS or (info.source and Path(info.source).exists()):
        dataset = _prepare_source(info.source, settings)
    else:
        raise InputError(f"The data {info.name} ({info.digest}) is neither cached nor in the store. Give --data.")
    if dataset.prepared.digest != info.digest:
        raise InputError(
            f"The run being continued used the data {info.name} (digest {info.digest}), and {dataset.prepared.name}"
            f" (digest {dataset.prepared.digest}) is other data. To search on it from these weights, use --warm-start."
        )
    return dataset
