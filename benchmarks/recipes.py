"""Compare training recipes for one network, on validation images.

    python benchmarks/recipes.py flowers.zip mobilenetv3_small_050,128 "retrain.steps=300" "retrain.steps=600"

Each recipe is a change to the profile. Results are appended to --results, and those already there are skipped.
With --time, nothing is trained to the end. A sample of each training's steps runs on the kernels and on the stock
modules in turn, and the whole training's time is extrapolated from it.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median

from pipeline.analysis.accuracy import compute_accuracy
from pipeline.architecture import get_backbone
from pipeline.data import prepare
from pipeline.engines.selection import choose_device, describe_hardware
from pipeline.models.pretrained import load_pretrained_weights
from pipeline.records.training import TrainingState
from pipeline.settings import SettingsOverrides
from pipeline.spaces import make_space
from pipeline.training.executor import create_local_executor
from pipeline.training.schedules import list_resolution_stages
from pipeline.training.standalone import StandaloneStore, TrainingJob, initialize_training, train_standalone
from pipeline.training.trainer import Trainer

ROUND_COUNT, STEPS_PER_ROUND = 5, 4


def create_job(options: argparse.Namespace, recipe: str) -> tuple[Trainer, TrainingJob]:
    settings = SettingsOverrides.read(options.params, recipe).resolve_settings(options.params)
    data = prepare(options.data, settings.data.model_copy(update={"validation_share": options.validation_share}))
    space = make_space(settings, data.shape, len(data.classes))
    network = space.decode_chromosome(space.parse_chromosome(options.chromosome))
    pretrained = load_pretrained_weights(list(filter(None, [get_backbone(network)])), data.shape[2])
    trainer = create_local_executor(data, settings, choose_device()).trainer
    step_count = trainer.count_steps(settings.retrain, settings.retrain)
    job = TrainingJob(network, settings.retrain, step_count, options.seed, pretrained=pretrained.tensors)
    return trainer, job._replace(final=options.test, curve_point_count=1)


def measure_recipe(trainer: Trainer, job: TrainingJob) -> dict[str, object]:
    training: TrainingState = initialize_training(job)
    list(train_standalone(trainer, job, training))
    result: dict[str, object] = {"validation_accuracy": training.require_result().value}
    if job.final:
        predictions, labels = training.tensors["predictions"].numpy(), trainer.batches.labels["test"].cpu().numpy()
        result["test_accuracy"] = compute_accuracy(predictions, labels, trainer.batches.unbalanced)
    return result | {
        "validation_images": trainer.batches.count_images("validation"),
        "hardware": describe_hardware(trainer.device),
        "retrain": job.recipe.model_dump(mode="json"),
    }


def estimate_training_seconds(trainer: Trainer, job: TrainingJob) -> float:
    """Time a few steps at each resolution, with their augmentation and updates, after one step of warm-up."""
    store, stages = (
        StandaloneStore(initialize_training(job), job.recipe),
        list_resolution_stages(job.architecture, job.recipe),
    )
    seconds = {}
    for stage in dict.fromkeys(stages):
        for steps in range(1), range(1, 1 + STEPS_PER_ROUND):
            start_time = time.perf_counter()
            list(trainer.run_steps(store, lambda _, stage=stage: stage, job.recipe, job.seed, steps, job.steps))
        seconds[stage] = (time.perf_counter() - start_time) / STEPS_PER_ROUND
    return job.steps * sum(map(seconds.__getitem__, stages)) / len(stages)


def time_recipes(options: argparse.Namespace) -> None:
    sides = {
        (recipe, side): create_job(options, f"{recipe} kernels={side == 'kernels'}")
        for recipe in options.recipes
        for side in ("kernels", "stock")
    }
    for trainer, _ in sides.values():
        trainer.batches.use_kernel = True  # both sides get the faster augmentation
    rounds = [{key: estimate_training_seconds(*side) for key, side in sides.items()} for _ in range(ROUND_COUNT)]
    for recipe, side in sides:
        seconds = [times[recipe, side] for times in rounds]
        print(f"{median(seconds):.0f} s ({min(seconds):.0f} to {max(seconds):.0f}), {side}, {recipe}")


def compare_recipes(options: argparse.Namespace) -> None:
    options.results.touch()
    for recipe in options.recipes:
        key = {"data": Path(options.data).name, "chromosome": options.chromosome, "recipe": recipe}
        key |= {"params": options.params, "seed": options.seed, "test": options.test}
        rows = map(json.loads, options.results.read_text().splitlines())
        if not (row := next((row for row in rows if key.items() <= row.items()), None)):
            row = key | measure_recipe(*create_job(options, recipe))
            with options.results.open("a") as file:
                print(json.dumps(row), file=file)
        print(row["validation_accuracy"], row.get("test_accuracy", ""), recipe, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("chromosome")
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--params", default="cpu", help="the profile")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validation-share", type=float, default=0.3, help="larger than usual, to reduce the noise")
    parser.add_argument("--test", action="store_true", help="also evaluate on the test split, for a chosen recipe")
    parser.add_argument("--time", action="store_true", help="time the recipes on a CPU")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "recipes.jsonl")
    options = parser.parse_args()
    (time_recipes if options.time else compare_recipes)(options)


if __name__ == "__main__":
    main()
