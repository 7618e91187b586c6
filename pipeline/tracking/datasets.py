"""Prepared data in MLflow: its files are logged once for each digest, and other runs refer to them."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from mlflow.entities import Dataset, DatasetInput, InputTag, Run
from mlflow.exceptions import MlflowException

from pipeline.data import PreparedDataset, find_prepared, import_into_cache
from pipeline.errors import InputError
from pipeline.runtime.cache import get_cache_directory
from pipeline.tracking import links
from pipeline.tracking.runs import StepRun, open_step_run
from pipeline.tracking.store import TrackingStore
from pipeline.tracking.tags import DATA_RUN, DIGEST, SOURCE, STEP

HOLDS_DATA = "eblock.holds_data"
DATA_DIRECTORY = "data"
MAX_LISTED_CLASSES = 30


class DataReference(NamedTuple):
    """The data of a run. `digest` is None if the run stopped before its data was prepared."""

    run_id: str
    source: str
    digest: str | None


def _make_reference(run: Run) -> DataReference:
    return DataReference(run.info.run_id, run.data.tags[SOURCE], run.data.tags.get(DIGEST))


def find_latest_data(store: TrackingStore) -> DataReference | None:
    """Return the data that this user last worked on in this experiment."""
    return next(map(_make_reference, store.find_own_runs({SOURCE: None})), None)


def get_data_reference(store: TrackingStore, run_id: str) -> DataReference:
    run = store.get_run(run_id)
    if run.data.tags.get(STEP) != "prepare-data":
        raise InputError(f"Run {run_id} is not a prepare-data run.")
    if DIGEST not in run.data.tags:
        raise InputError(f"The prepare-data run {run_id} did not finish. Give --data the path of the images.")
    return _make_reference(run)


def _find_holder_id(store: TrackingStore, digest: str, all_experiments: bool = False) -> str | None:
    """Return the id of the run whose artifacts hold the data with `digest`."""
    return next((run.info.run_id for run in store.find_runs({HOLDS_DATA: digest}, all_experiments, page_size=1)), None)


def fetch_dataset(store: TrackingStore, digest: str) -> PreparedDataset | None:
    """Return the data from the local cache, or else download it from the run that holds it."""
    if dataset := find_prepared(digest):
        return dataset
    if holder_id := _find_holder_id(store, digest, all_experiments=True):
        with tempfile.TemporaryDirectory(dir=get_cache_directory()) as directory:
            return import_into_cache(Path(store.client.download_artifacts(holder_id, DATA_DIRECTORY, directory)))
    return None


def fetch_run_dataset(store: TrackingStore, run_id: str) -> PreparedDataset | None:
    """Return the data that the run `run_id` used, if `store` has that run and the data is available."""
    run = store.find_run(run_id)
    return fetch_dataset(store, run.data.tags[DIGEST]) if run and DIGEST in run.data.tags else None


def ensure_data_run(store: TrackingStore, dataset: PreparedDataset, source: str) -> str:
    """Return the id of this experiment's prepare-data run that holds `dataset`, creating the run if needed."""
    if holder_id := _find_holder_id(store, dataset.digest):
        return holder_id
    with open_step_run("prepare-data") as run:
        return log_dataset(run, dataset, source)


def log_input(run: StepRun, dataset: PreparedDataset, holder_id: str, context: str) -> None:
    """Record `dataset` as an MLflow dataset, whose source is the run `holder_id`."""
    source = json.dumps({"tags": {"artifact": f"runs:/{holder_id}/{DATA_DIRECTORY}"}})
    entity = Dataset(dataset.name[:200], dataset.digest, "code", source, profile=json.dumps(dataset.counts))
    inputs = [DatasetInput(entity, [InputTag("mlflow.data.context", context)])]
    try:
        run.client.log_inputs(run.id, inputs)
    except MlflowException:  # MLflow selects and then inserts, which races with runs on any machine
        run.client.log_inputs(run.id, inputs)


def log_dataset(run: StepRun, dataset: PreparedDataset, source: str) -> str:
    """Fill a prepare-data run, and return the id of the run that holds the files."""
    run.start_run(f"data {dataset.name}", {DIGEST: dataset.digest, SOURCE: source})
    settings = {f"data.{key}": value for key, value in dataset.settings}
    run.log_params(settings | {"data.shape": "x".join(map(str, dataset.shape))})
    counts = {f"{split}_images": count for split, count in dataset.counts.items()}
    run.log_metrics(counts | {"classes": len(dataset.classes)})
    with run.store.create_lock(dataset.digest):
        holder_id = _find_holder_id(run.store, dataset.digest) or run.id
        if holder_id == run.id:
            run.client.log_artifacts(run.id, str(dataset.directory), DATA_DIRECTORY)
            run.set_tags({HOLDS_DATA: dataset.digest})  # last, as the upload of a directory is not atomic
    log_input(run, dataset, holder_id, "prepared")
    run.set_tags({DATA_RUN: holder_id})
    run.set_description(_format_description(run.store, dataset, holder_id))
    return holder_id


def _format_description(store: TrackingStore, dataset: PreparedDataset, holder_id: str) -> str:
    rows = [["Class", *dataset.class_counts], ["---"] * (1 + len(dataset.class_counts))]
    for index, name in enumerate(dataset.classes[:MAX_LISTED_CLASSES]):
        rows.append([links.escape_markdown(name[:40]), *(str(row[index]) for row in dataset.class_counts.values())])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    artifacts = {"Contact sheet": "contact-sheet.png", "All class counts": "class-counts.json"}
    pages = {
        title: links.build_run_link(store, holder_id, f"{DATA_DIRECTORY}/{name}") for title, name in artifacts.items()
    }
    notes = [links.escape_markdown(note[:200]) for note in dataset.notes[:5]]
    return links.format_description(pages, *notes, table)[:8000]
