"""Reads what a report shows from the tracking store."""

import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime

import yaml
from mlflow.exceptions import MlflowException

from pipeline.analysis.statistics import Agreement
from pipeline.data import PreparedDataset
from pipeline.records.pretrained import BackboneSource
from pipeline.records.search import SearchState
from pipeline.report import ModelRecord, RetrainingRecord, SearchRecord
from pipeline.settings import Settings, SettingsOverrides, change_settings
from pipeline.settings.files import KEYS
from pipeline.storage.results import AUDIT_FILE, RESULTS_FILE, read_audit_result, read_results
from pipeline.tracking.liveness import get_effective_state
from pipeline.tracking.store import Run, TrackingStore
from pipeline.tracking.tags import LINEAGE, MODEL_URI, SEARCH, STATE, STEP

RETRAIN_KEYS = [key for key in KEYS if key.startswith("retrain.") or "." not in key]


def load_search_record(store: TrackingStore, run: Run, state: SearchState, data: PreparedDataset) -> SearchRecord:
    # A finished retraining can be resumed, to export its model again. Only the newest run of each counts.
    retrain_runs = {run.data.tags[LINEAGE]: run for run in reversed(list(_find_finished_runs(store, "retrain", state)))}
    return SearchRecord(
        run_id=run.info.run_id,
        name=run.info.run_name,
        run_state=get_effective_state(run),
        state=state,
        data=data,
        retrainings=[_load_retraining(store, retrain_run, state) for retrain_run in retrain_runs.values()],
        audit=_load_audit(store, state),
    )


def _find_finished_runs(store: TrackingStore, step: str, state: SearchState) -> Iterator[Run]:
    """Yield the search's runs of `step`, newest first."""
    return store.find_runs({STEP: step, STATE: "finished", SEARCH: state.id}, all_experiments=True)


def _load_retraining(store: TrackingStore, run: Run, state: SearchState) -> RetrainingRecord:
    with store.download_artifact(run.info.run_id, RESULTS_FILE) as path:
        networks = list(read_results(path).values())
    return RetrainingRecord(
        run_id=run.info.run_id,
        end_time=datetime.fromtimestamp(run.info.end_time / 1000, UTC),
        settings=_read_settings(run, state.settings),
        networks=networks,
        model=_find_model(store, run.data.tags[MODEL_URI]),
    )


def _read_settings(run: Run, search_settings: Settings) -> Settings:
    """Parse the run's params. A key that is newer than the run keeps the search's migrated value."""
    params = {key: run.data.params.get(key if "." in key else f"run.{key}") for key in RETRAIN_KEYS}
    values = SettingsOverrides.read(set={key: text for key, text in params.items() if text is not None}).options
    return change_settings(search_settings, {"retrain.clip": None, "gpu_kernels": None} | values)  # None has no param


def _find_model(store: TrackingStore, uri: str) -> ModelRecord | None:
    try:
        model = store.client.get_logged_model(uri.removeprefix("models:/"))
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    has_onnx = any(file.path.endswith(".onnx") for file in store.client.list_logged_model_artifacts(model.model_id))
    with tempfile.TemporaryDirectory() as directory:
        path = store.download_uri(f"{model.artifact_location}/MLmodel", directory, "model")
        backbone = yaml.safe_load(path.read_bytes())["metadata"].get("backbone")
    return ModelRecord(uri, has_onnx, backbone and BackboneSource(**backbone))


def _load_audit(store: TrackingStore, state: SearchState) -> dict[str, Agreement] | None:
    for run in _find_finished_runs(store, "audit", state):
        with store.download_artifact(run.info.run_id, AUDIT_FILE) as path:
            return read_audit_result(path).tau
    return None
