"""Logging and registering MLflow models."""

import re
import tempfile
from pathlib import Path

import mlflow
from mlflow.entities import LoggedModel, LoggedModelOutput, Metric

from pipeline.errors import InputError
from pipeline.export.classifier import Classifier
from pipeline.tracking.model_directory import save_model_directory
from pipeline.tracking.retry import call_with_retry
from pipeline.tracking.runs import StepRun
from pipeline.tracking.store import TrackingStore, get_data_name

MAX_NAME_LENGTH = 256  # of the registry's name column


def check_model_name(name: str) -> None:
    """Refuse a name that the registry rejects, or that `models:/NAME/VERSION` would not parse back to."""
    if match := re.search(r"[/:?#@\x00-\x1f\ud800-\udfff]", name):
        raise InputError(f"--register {name!r}: a name in a models:/ URI cannot contain {match[0]!r}.")
    if name.strip() in ("", ".") or name.startswith(".."):
        raise InputError(f"--register {name!r}: the name cannot be blank, be '.' or start with '..'.")
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(f"--register: the name has {len(name)} characters, and the limit is {MAX_NAME_LENGTH}.")


def log_model(run: StepRun, name: str, classifier: Classifier, metrics: dict[str, float], onnx: bool) -> str:
    """Log `classifier` as an output of `run`, and return its URI.

    The run gets `metrics` as they are. The model gets them without the prefix `{name}.`.
    """
    client, store = run.client, run.store
    data_name = classifier.metadata.data_name = get_data_name(client.get_run(run.id))
    param_count = sum(parameter.numel() for parameter in classifier.parameters())
    display_name = run.format_name(f"{(data_name or '')[:100]} {name}, {param_count:,} parameters".lstrip())
    display_name = re.sub("[/:.%\"']", "_", display_name)  # MLflow refuses these characters
    params = {"chromosome": classifier.metadata.chromosome}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory) / "model"
        model = save_model_directory(classifier, directory, onnx)
        logged = client.create_logged_model(store.experiment_id, display_name, run.id, params=params)
        model.run_id, model.model_id, model.artifact_path = run.id, logged.model_id, logged.artifact_location
        model.save(str(directory / "MLmodel"))
        client.log_model_artifacts(logged.model_id, str(directory))
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run.id, [LoggedModelOutput(logged.model_id, 0)])
    _log_model_metrics(run, logged, metrics, f"{name}.")
    return logged.model_uri


def _log_model_metrics(run: StepRun, model: LoggedModel, metrics: dict[str, float], prefix: str) -> None:
    client, store = run.client, run.store
    points = [
        Metric(key.removeprefix(prefix), value, model.creation_timestamp, 0, model_id=model.model_id)
        for key, value in metrics.items()
    ]
    if not any(key.startswith(prefix) for key in metrics):
        client.log_batch(run.id, points)
        return
    # MLflow also writes a model's metric to the run that logs it. A nested run keeps `run`'s own plain names intact.
    tags = {"mlflow.parentRunId": run.id, "mlflow.user": store.user}
    nested_run = client.create_run(store.experiment_id, tags=tags, run_name=model.name)
    client.set_terminated(nested_run.info.run_id)
    client.log_batch(nested_run.info.run_id, points)
    run.log_metrics(metrics)


def register_model(store: TrackingStore, uri: str, name: str) -> str:
    """Register the logged model at `uri` as a new version of `name`, and return that version's URI."""
    return f"models:/{name}/{call_with_retry(store, lambda: mlflow.register_model(uri, name)).version}"
