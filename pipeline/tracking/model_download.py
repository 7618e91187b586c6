"""Finds and downloads a logged model, without importing torch."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from pipeline.records.model import ModelLocation
from pipeline.tracking.store import TrackingStore, get_data_name, is_run_id
from pipeline.tracking.tags import MODEL_URI


def read_source_run_id(path: Path) -> str | None:
    """Return the id of the run that logged the model whose directory or weights file is `path`."""
    with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):  # only the weights file is required
        return str(yaml.safe_load(((path if path.is_dir() else path.parent) / "MLmodel").read_bytes())["run_id"])
    return None


@contextmanager
def download_model(reference: str) -> Iterator[ModelLocation]:
    """Yield a temporary copy of the model for a model URI, a retrain run id or `latest`."""
    store, uri, data_name = TrackingStore(), reference, None
    if reference == "latest" or is_run_id(reference):
        run = store.resolve_step_run("retrain", reference)
        uri, data_name = run.data.tags[MODEL_URI], get_data_name(run)
    with tempfile.TemporaryDirectory() as directory:
        yield ModelLocation(store.download_uri(uri, directory, "model"), uri, data_name)
