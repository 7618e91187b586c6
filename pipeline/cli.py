"""The `eblock` command. It imports nothing heavy until a step runs."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Annotated, Any

import typer
from typer import Argument, Option

from pipeline import steps
from pipeline.errors import ExecutionError, InputError
from pipeline.runtime.clock import time_command
from pipeline.runtime.console import escape_control_characters, print_status
from pipeline.runtime.preloading import preload_module
from pipeline.runtime.process import freeze_new_objects
from pipeline.runtime.signals import handle_signals, is_stop_requested
from pipeline.steps._options import LABELING_MODULE, RENDERING_MODULE, Result, check_not_empty, find_local_model

app = typer.Typer(
    help="Find the best convolutional network for your images and your budget. Every step is an MLflow run.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={
        "token_normalize_func": lambda word: word.replace("_", "-"),
        "help_option_names": ["-h", "--help"],
    },
)

Text = str | None
Data = Annotated[
    Text, Option(help="A path, a prepare-data run id, or digits, cifar10, cifar100, mnist, fashion-mnist, svhn.")
]
Params = Annotated[Text, Option(help="A profile's name or a YAML file.")]
Set = Annotated[list[str] | None, Option(help='Settings that override the profile: "a.b=1 c.d=2".')]
Seed = Annotated[int | None, Option(help="Seed of everything but the split.")]
Device = Annotated[Text, Option(help="cpu, cuda, cuda:N, mps or xpu. Default: an NVIDIA GPU, or else the CPU.")]
Minutes = Annotated[float | None, Option(help="A deadline: the lengths adapt to the pace, to end on time.")]
Resume = Annotated[Text, Option(help="Continue from a run id, an artifact URI, a file or `latest`.")]
WarmStart = Annotated[Text, Option(help="Begin a new search from a bank's weights, given as for --resume.")]
Search = Annotated[Text, Option(help="A search's run id. Default: your latest.")]
Workers = Annotated[int | None, Option(help="Spread the work over this many Ray workers.")]
RayAddress = Annotated[Text, Option(help="Use this Ray cluster.")]
Register = Annotated[Text, Option(help="Register the model under this name.")]
Onnx = Annotated[bool, Option("--onnx", help="Add model.onnx to the model.")]
Out = Annotated[Text, Option(help="Also write the report to this file.")]
Json = Annotated[bool, Option("--json", help="Print the results as one JSON object.")]
FLAGS = ("--json", "--onnx")
DESCRIPTOR_PATHS = ("/dev/stdin", "/dev/fd/", "/proc/self/")
STORE_LIBRARIES = ("mlflow", "sqlalchemy", "sqlite3", "boto")  # their errors describe the store, and need no traceback


def _preload_for_step(step: str, options: dict[str, Any]) -> AbstractContextManager[None]:
    if step == "predict":
        # A local model needs no MLflow, so there is no import to overlap. A worker has other file descriptors.
        reads_descriptor = any(path.startswith(DESCRIPTOR_PATHS) for path in options["images"])
        return preload_module(LABELING_MODULE, use_worker=not (find_local_model(options["model"]) or reads_descriptor))
    return preload_module(RENDERING_MODULE) if step == "report" else nullcontext()


def _call_step(step: str, options: dict[str, Any], format_result: Callable[[Result], str] | None = None) -> Result:
    options = dict(options)
    as_json = options.pop("as_json")
    check_not_empty(options)
    if options.get("set"):
        options["set"] = " ".join(options["set"])
    if options.get("params") or options.get("set"):  # refuse invalid settings before the step's slow imports
        from pipeline.settings import SettingsOverrides
        from pipeline.spaces.limits import check_explicit_space_size

        overrides = SettingsOverrides.read(options["params"], options["set"])
        if step in ("search", "run") and not options["resume"]:
            check_explicit_space_size(overrides)
    with redirect_stdout(sys.stderr), _preload_for_step(step, options):  # stdout is for the result alone
        with freeze_new_objects():
            run_step = getattr(steps, step)
        result = run_step(**options)
    if as_json:
        print(json.dumps(result))
    elif format_result:
        print(escape_control_characters(format_result(result)))
    return result


@app.command()
def run(
    data: Data = None,
    minutes: Minutes = None,
    resume: Resume = None,
    warm_start: WarmStart = None,
    register: Register = None,
    onnx: Onnx = False,
    out: Out = None,
    params: Params = None,
    set: Set = None,
    seed: Seed = None,
    device: Device = None,
    workers: Workers = None,
    ray_address: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Prepare the data, search, retrain and report."""
    _call_step("run", locals())


@app.command()
def prepare_data(
    data: Data = None, params: Params = None, set: Set = None, seed: Seed = None, as_json: Json = False
) -> None:
    """Read, split and store labelled images."""
    _call_step("prepare_data", locals())


@app.command()
def search(
    data: Data = None,
    minutes: Minutes = None,
    resume: Resume = None,
    warm_start: WarmStart = None,
    params: Params = None,
    set: Set = None,
    seed: Seed = None,
    device: Device = None,
    workers: Workers = None,
    ray_address: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Evolve children and choose a winner."""
    _call_step("search", locals())


@app.command()
def retrain(
    search: Search = None,
    top: Annotated[int | None, Option(help="Train the search's best K.")] = None,
    child: Annotated[Text, Option(help="Train the child with this run id.")] = None,
    chromosome: Annotated[Text, Option(help="Train this chromosome.")] = None,
    data: Data = None,
    resume: Resume = None,
    minutes: Minutes = None,
    register: Register = None,
    onnx: Onnx = False,
    params: Params = None,
    set: Set = None,
    seed: Seed = None,
    device: Device = None,
    workers: Workers = None,
    ray_address: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Train fully, test, and log a model."""
    _call_step("retrain", locals())


@app.command()
def report(
    search: Annotated[list[str] | None, Option(help="Run ids of searches, with commas. Default: your latest.")] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Write one HTML page on a search, or on several."""
    _call_step("report", locals())


@app.command()
def audit(
    search: Search = None,
    resume: Resume = None,
    params: Params = None,
    set: Set = None,
    seed: Seed = None,
    device: Device = None,
    workers: Workers = None,
    ray_address: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Check how well a search's fitness ranks children."""
    _call_step("audit", locals())


@app.command()
def describe(
    chromosome: Annotated[str, Option(help="Integers with commas, or bits for the wired space.")],
    data: Data = None,
    params: Params = None,
    set: Set = None,
    as_json: Json = False,
) -> None:
    """Show a chromosome's layers, parameters, MACs and memory."""
    options = dict(locals())
    from pipeline.steps._describe import format_description_table

    _call_step("describe", options, format_description_table)


@app.command()
def predict(
    model: Annotated[str, Argument(help="A model URI or directory, a retrain run id, or `latest`.")],
    images: Annotated[list[str], Argument(help="Image files or directories.")],
    out: Annotated[Text, Option(help="Also write the labels to this .csv file.")] = None,
    as_json: Json = False,
) -> None:
    """Label image files."""
    options = dict(locals())
    from pipeline.export.predictions import format_predictions

    result = _call_step("predict", options, format_predictions)
    if error_count := len(result["errors"]):
        raise InputError(f"{error_count:,} of {error_count + len(result['predictions']):,} images could not be read.")


@app.command()
def export(
    model: Annotated[str, Argument(help="A model URI or directory, a retrain run id, or `latest`.")] = "latest",
    format: Annotated[Text, Option(help="onnx, onnx-int8, tflite or tflite-int8. Default: by --out, or onnx.")] = None,
    out: Annotated[Text, Option(help="The file to write: .onnx, .tflite, or .h for a C array.")] = None,
    data: Annotated[Text, Option(help="Images to calibrate and test on. Default: the model's own data.")] = None,
    fine_tune_steps: Annotated[
        int | None, Option(help="Steps of int8 fine-tuning. Default: 100 if calibration may lose over a point.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a model as an ONNX or TFLite file, and test that file."""
    _call_step("export", locals())


@app.command()
def ui(
    port: Annotated[int, Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
    browser: Annotated[bool, Option(help="Open a browser.")] = True,
) -> None:
    """Open the MLflow UI on your runs."""
    from pipeline.tracking.ui import open_ui

    open_ui(port, browser)


def remove_unset_options(arguments: list[str]) -> list[str]:
    """`mlflow run` passes a value for every option: empty for "not given", and true or false for a flag."""
    kept: list[str] = []
    for argument in arguments:
        option = kept[-1] if kept and kept[-1].startswith("--") else None
        if option and (argument == "" or (option in FLAGS and argument.lower() in ("false", "no", "0"))):
            kept.pop()
        elif not (option in FLAGS and argument.lower() in ("true", "yes", "1")):
            kept.append(argument)
    return kept


def main() -> None:
    with handle_signals(), time_command():
        try:
            arguments = sys.argv[1:]
            if "MLFLOW_RUN_ID" in os.environ:
                from pipeline.runtime.launcher import attach_to_launcher

                attach_to_launcher()
                arguments = remove_unset_options(arguments)
            app(arguments, prog_name="eblock")
        except Exception as error:
            is_store_error = type(error).__module__.startswith(STORE_LIBRARIES)
            is_expected = is_store_error or isinstance(error, InputError | ExecutionError | OSError)
            print_status(f"Error: {error}" if is_expected else traceback.format_exc())
            sys.exit(2 if isinstance(error, InputError) else 1)
        finally:
            if is_stop_requested():  # all is saved, and the launcher's SIGTERM could interrupt a normal shutdown
                print_status("Stopped.")
                os._exit(130)
