"""`export`."""

from functools import partial
from pathlib import Path

import numpy as np

from pipeline.analysis.accuracy import compute_accuracy
from pipeline.data import PreparedDataset
from pipeline.data.source import format_truncated_list
from pipeline.errors import InputError
from pipeline.export.classifier import Classifier
from pipeline.export.conversion import convert_classifier, predict_with_file, predict_with_module
from pipeline.export.formats import FORMATS, ExportFormat
from pipeline.export.latency import measure_median_ms
from pipeline.runtime.console import print_status
from pipeline.settings import SettingsOverrides
from pipeline.steps._labeling import MAX_CLASSES_SHOWN, read_classifier
from pipeline.steps._options import PathOrId, Result
from pipeline.steps._predict import locate_model
from pipeline.steps._prepare import choose_data
from pipeline.storage.model import ModelMetadata
from pipeline.tracking import links
from pipeline.tracking.datasets import fetch_run_dataset
from pipeline.tracking.model_download import read_source_run_id
from pipeline.tracking.retry import call_with_retry
from pipeline.tracking.runs import StepRun, open_step_run
from pipeline.tracking.store import TrackingStore
from pipeline.tracking.tags import MODEL_URI

HEADER_SUFFIX = ".h"
DEFAULT_FORMATS = {".onnx": "onnx", ".tflite": "tflite", HEADER_SUFFIX: "tflite-int8"}  # by the suffix of --out
MAX_FINE_TUNE_STEPS = 100_000
LATENCY_RUNS = 101


def export(
    model: str | Path = "latest",
    *,
    format: str | None = None,
    out: PathOrId = None,
    data: PathOrId = None,
    fine_tune_steps: int | None = None,
) -> Result:
    """Write a model as an ONNX or TFLite file, test the file in its runtime, and log it."""
    with open_step_run("export") as run:
        path = None if out is None else Path(out).expanduser().absolute()
        export_format = _choose_format(format, path)
        _check_fine_tune_steps(fine_tune_steps, export_format)
        classifier, uri, source_run_id = _resolve_model(model)
        metadata = classifier.metadata
        dataset = _resolve_data(run.store, metadata, source_run_id, data)
        if dataset is None and export_format.scheme:
            raise InputError(
                f"{export_format.name} needs images to calibrate, and this store lacks the model's. Give --data."
            )
        run.start_run(f"export {metadata.data_name or 'model'}, {export_format.name}", {MODEL_URI: uri})
        content, step_count = convert_classifier(classifier, export_format, dataset, fine_tune_steps)
        figures = _measure_file(classifier, export_format, content, dataset) | {"fine_tune_steps": step_count}
        files = {f"model.{export_format.container}": content}
        path = path or Path(f"model-{run.id[:8]}.{export_format.container}").absolute()
        if path.suffix.lower() == HEADER_SUFFIX:
            from pipeline.export.c_array import format_c_header

            content = files[f"model{HEADER_SUFFIX}"] = format_c_header(content, metadata, figures["ram_bytes"]).encode()
        path.write_bytes(content)
        result = {"run_id": run.id, "model_uri": uri, "format": export_format.name, "path": str(path)} | figures
        call_with_retry(run.store, partial(_log_export, run, files, figures, export_format, source_run_id))
        _print_summary(result)
        return run.log_result(
            result | {"input_shape": list(metadata.architecture.image), "classes": list(metadata.classes)}
        )


def _choose_format(name: str | None, path: Path | None) -> ExportFormat:
    """Return the format `name`, or else the default for the suffix of `path`, after checking both."""
    suffix = path.suffix.lower() if path else ""
    name = name or DEFAULT_FORMATS.get(suffix, "onnx")
    if name not in FORMATS:
        raise InputError(f"--format must be one of {', '.join(FORMATS)}, not {name[:40]!r}.")
    export_format = FORMATS[name]
    if path:
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"--out {path}: the path must be a file in an existing directory.")
        suffixes = [
            key for key, default in DEFAULT_FORMATS.items() if FORMATS[default].container == export_format.container
        ]
        if suffix not in suffixes:  # which also protects the user's other files
            raise InputError(
                f"--out {path}: the name of a file in the format {name} must end in {' or '.join(suffixes)}."
            )
    export_format.require_installation(f"--format {name}")
    return export_format


def _check_fine_tune_steps(step_count: int | None, export_format: ExportFormat) -> None:
    if step_count is not None and not 0 <= step_count <= MAX_FINE_TUNE_STEPS:
        raise InputError(f"--fine-tune-steps must be from 0 to {MAX_FINE_TUNE_STEPS:,}, not {step_count}.")
    if step_count and export_format.scheme is None:
        raise InputError(f"--fine-tune-steps applies only to the int8 formats, not to {export_format.name}.")


def _resolve_model(model: str | Path) -> tuple[Classifier, str, str | None]:
    """Return the classifier, its URI and the id of the run that logged it."""
    with locate_model(model) as location:
        return read_classifier(location), location.uri, read_source_run_id(location.path)


def _resolve_data(
    store: TrackingStore, metadata: ModelMetadata, source_run_id: str | None, data: PathOrId
) -> PreparedDataset | None:
    """Return `data`, prepared as the model's own was, or else the data of the run that trained the model."""
    original = fetch_run_dataset(store, source_run_id) if source_run_id else None
    if data is None:
        return original
    options = (
        {f"data.{key}": value for key, value in original.settings}
        if original
        else {"data.resize": metadata.preprocessing["resize"]}
    )
    dataset = choose_data(store, data, SettingsOverrides(options=options)).prepared
    if dataset.classes != metadata.classes:
        raise InputError(
            f"--data {data} must have the model's {len(metadata.classes)} classes, in their order:"
            f" {format_truncated_list(list(metadata.classes), MAX_CLASSES_SHOWN)}."
        )
    if dataset.shape[2] != metadata.prepared_shape[2]:
        raise InputError(
            f"--data {data} has {dataset.shape[2]} channels, and the model takes {metadata.prepared_shape[2]}."
        )
    if dataset.mean != metadata.mean:
        print_status("This is not the training's own split, so its test images may include some that the model saw.")
    return dataset


def _measure_file(
    classifier: Classifier, export_format: ExportFormat, content: bytes, dataset: PreparedDataset | None
) -> Result:
    architecture, predict_image = classifier.metadata.architecture, export_format.load_predictor(content)
    figures: Result = dict.fromkeys(["test_accuracy", "test_balanced_accuracy", "module_test_accuracy"])
    if dataset:
        images, labels = dataset.split("test")
        predictions = predict_with_file(classifier, predict_image, images).argmax(1)
        figures["test_accuracy"] = compute_accuracy(predictions, labels)
        figures["test_balanced_accuracy"] = compute_accuracy(predictions, labels, balanced=True)
        figures["module_test_accuracy"] = compute_accuracy(predict_with_module(classifier, images).argmax(1), labels)
    image = np.full((1, *architecture.image), 128, np.uint8)
    return figures | {
        "size_bytes": len(content),
        "ram_bytes": export_format.estimate_ram_bytes(architecture),
        "latency_ms": measure_median_ms(partial(predict_image, image), LATENCY_RUNS),
    }


def _log_export(
    run: StepRun, files: dict[str, bytes], figures: Result, export_format: ExportFormat, source_run_id: str | None
) -> None:
    for name, content in files.items():
        with run.store.upload_artifact(run.id, name) as path:
            path.write_bytes(content)
    run.log_params({"export.format": export_format.name})
    run.log_metrics(figures)
    if source_run_id and run.store.find_run(source_run_id):
        run.set_description(links.format_description({"Retraining": links.build_run_link(run.store, source_run_id)}))
        title = f"Export as {export_format.name}"
        links.add_link(run.store, source_run_id, title, links.build_run_link(run.store, run.id))


def _print_summary(result: Result) -> None:
    accuracy = "not tested, as this store lacks the model's data (give --data)"
    if result["test_accuracy"] is not None:
        accuracy = f"test accuracy {result['test_accuracy']:.2%} (the module's is {result['module_test_accuracy']:.2%})"
    print_status(
        f"{result['format']}: {accuracy}.\n"
        f"  {result['size_bytes']:,} bytes, {result['ram_bytes']:,} bytes of RAM,"
        f" {result['latency_ms']:.2f} ms for an image on one thread here.\n"
        f"File: {result['path']}"
    )
