"""Search CIFAR-10 with the `gpu-elastic` profile, and train the winner and its baselines. Needs no MLflow.

    python benchmarks/cifar10.py search OUTPUT_DIRECTORY
    python benchmarks/cifar10.py winner OUTPUT_DIRECTORY      # reads search.json
    python benchmarks/cifar10.py founder OUTPUT_DIRECTORY
    python benchmarks/cifar10.py densenet OUTPUT_DIRECTORY    # DenseNet-BC-100

Each command writes one JSON file, and reports its progress on standard error.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

from pipeline.analysis.accuracy import compute_accuracy
from pipeline.architecture import Architecture, Shape, count_macs, count_params
from pipeline.data import PreparedDataset, prepare
from pipeline.engines.selection import choose_device, describe_hardware
from pipeline.errors import ExecutionError, InputError
from pipeline.export.latency import make_latency_function
from pipeline.records.training import TrainingStates
from pipeline.runtime.seeds import derive_seed
from pipeline.search import create_search
from pipeline.settings import Settings, SettingsOverrides
from pipeline.spaces import make_space
from pipeline.spaces.constrained import ConstrainedSpace
from pipeline.spaces.densenet import make_densenet, resolve_space_defaults
from pipeline.training.executor import Executor, create_local_executor
from pipeline.training.standalone import TrainingJob

PROFILE = "gpu-elastic"
DENSENET_BC_100 = {"depth": 16, "growth": 12}
Result = dict[str, Any]


def report_progress(step: int, step_count: int, seconds: float) -> None:
    print(f"Step {step} of {step_count} after {seconds:.2f} s", file=sys.stderr, flush=True)


def run_search(settings: Settings, data: PreparedDataset, executor: Executor) -> Result:
    start_time = time.monotonic()
    search = create_search(settings, data, executor)
    for _ in filter(None, search.run()):
        report_progress(*search.get_progress(), time.monotonic() - start_time)
    state, winner = search.state, search.state.rank_children()[0]
    return {
        "chromosome": search.space.format_chromosome(winner.chromosome),
        "params": winner.param_count,
        "macs": winner.macs,
        "children": len(state.history),
        "steps": state.steps,
        "seconds": time.monotonic() - start_time,
        "details": state.model_dump(mode="json", include={"settings", "data", "history", "winner"}),
    }


def select_network(
    name: str, output_directory: Path, settings: Settings, data: PreparedDataset, device: torch.device
) -> tuple[Architecture, str | None]:
    """Return the network `name` and its chromosome, if it has one in the space."""
    image, class_count = Shape(*data.shape), len(data.classes)
    if name == "densenet":
        return make_densenet(**DENSENET_BC_100, image=image, classes=class_count), None
    latency_function = make_latency_function(settings.budget, device)
    space = make_space(resolve_space_defaults(settings, image, class_count, latency_function), image, class_count)
    if name == "founder":
        chromosome = ConstrainedSpace(space, settings.budget, settings.objective, latency_function).founder
        if not chromosome:
            raise InputError("The space has no founder under this budget.")
    elif (path := output_directory / "search.json").exists():
        chromosome = space.parse_chromosome(json.loads(path.read_bytes())["chromosome"])
    else:
        raise InputError(f"{path} does not exist. Run the search first.")
    return space.decode_chromosome(chromosome), space.format_chromosome(chromosome)


def run_training(network: Architecture, settings: Settings, executor: Executor, use_test_split: bool) -> Result:
    trainer, recipe = executor.trainer, settings.retrain
    seed = derive_seed(settings.seed, "retrain", 0)
    job = TrainingJob(network, recipe, trainer.count_steps(recipe, recipe), seed, final=use_test_split)
    trainings: TrainingStates = {}
    for _ in executor.run_jobs({"network": job}, trainings):
        report_progress(trainings["network"].step, job.steps, trainings["network"].seconds)
    training, validation = trainings["network"], trainings["network"].require_result()
    if validation.value is None:
        raise ExecutionError(f"The training failed at step {training.step}: {validation.failure}.")
    result: Result = {"validation_error": 1 - validation.value}
    if use_test_split:
        predictions, labels = training.tensors["predictions"].numpy(), trainer.batches.labels["test"].cpu().numpy()
        result["test_error"] = 1 - compute_accuracy(predictions, labels, balanced=False)
    return result | {
        "params": count_params(network),
        "macs": count_macs(network),
        "steps": training.step,
        "epochs": training.curve[-1][0],
        "training_seconds": training.seconds,
        "details": {"recipe": recipe.model_dump(mode="json"), "seed": settings.seed, "curve": training.curve},
    }


def run_benchmark(arguments: argparse.Namespace) -> None:
    settings = SettingsOverrides.read(arguments.params, arguments.set).resolve_settings(PROFILE)
    device, data = choose_device(arguments.device), prepare(arguments.data, settings.data)
    executor = create_local_executor(data, settings, device)
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    result: Result = {"hardware": describe_hardware(device), "torch": torch.__version__}
    result |= {"params_file": arguments.params, "set": arguments.set, "images": data.counts}
    if arguments.task == "search":
        result |= run_search(settings, data, executor)
    else:
        network, chromosome = select_network(arguments.task, arguments.output_directory, settings, data, device)
        result |= {"chromosome": chromosome} | run_training(network, settings, executor, not arguments.validation_only)
    (arguments.output_directory / f"{arguments.name or arguments.task}.json").write_text(json.dumps(result) + "\n")
    print(json.dumps({key: value for key, value in result.items() if key != "details"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("search", "winner", "founder", "densenet"))
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--name", help="of the JSON file, without its suffix; the default is the task")
    parser.add_argument("--data", default="cifar10", help="a data set's name or path")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--params", help="a profile or a params file, such as benchmarks/cifar10_muon.yaml")
    parser.add_argument("--set", help="changes to the profile, such as 'retrain.epochs=30 seed=1'")
    parser.add_argument("--validation-only", action="store_true", help="do not evaluate on the test split")
    try:
        run_benchmark(parser.parse_args())
    except (InputError, ExecutionError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
