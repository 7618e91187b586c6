"""The Optuna arm of `search_quality.py`: TPE with pruning, in our space and from our founders."""

import math
from collections import deque
from random import Random

import optuna

from pipeline.records.training import TrainingStates
from pipeline.search import Search
from pipeline.spaces import Chromosome
from pipeline.spaces.constrained import ConstrainedSpace
from pipeline.training.executor import Executor
from pipeline.training.halving import make_rung_recipe
from pipeline.training.standalone import TrainingJob
from pipeline.training.timing import measure_step_seconds

RUNG_ENDS = 1, 3, 9  # in stages; the pruner keeps a third of the trials after each
FULL_TRIAL_COUNT = 20  # that would take the whole time, which pruning makes about 70 trials
CATEGORICAL_GENES = ("backbone", "op")


def _suggest_chromosome(trial: optuna.Trial, space: ConstrainedSpace) -> Chromosome:
    """Backbones and operations are categorical parameters, and the others ordinal."""
    return tuple(
        gene.choices[
            trial.suggest_categorical(gene.name, range(len(gene.choices)))
            if any(name in gene.name for name in CATEGORICAL_GENES)
            else trial.suggest_int(gene.name, 0, len(gene.choices) - 1)
        ]
        for gene in space.genes
    )


def run_optuna_search(search: Search, executor: Executor, seconds: float) -> tuple[str, int]:
    """Return the best chromosome and the trial count. Trials train as our finalists do, and have our budget repair."""
    space, seed = search.constrained_space, search.settings.seed
    recipe, random = make_rung_recipe(search.settings.retrain), Random(seed)
    step_seconds = measure_step_seconds(executor, [space.space.decode_chromosome(search.founders[0])], recipe)
    stage_steps = math.ceil(seconds / (FULL_TRIAL_COUNT * RUNG_ENDS[-1] * step_seconds))

    def run_trial(trial: optuna.Trial) -> float:
        chromosome = _suggest_chromosome(trial, space)
        if chromosome not in search.founders:
            repaired = space.repair_chromosome(space.canonicalize_chromosome(chromosome), random)
            chromosome = space.canonicalize_chromosome(repaired)
        if not (space.is_feasible(chromosome) and space.is_within_budget(chromosome)):
            raise optuna.TrialPruned
        trial.set_user_attr("chromosome", space.space.format_chromosome(chromosome))
        network, options = space.space.decode_chromosome(chromosome), {"pretrained": search.pretrained.tensors}
        trainings: TrainingStates = {}
        for stage in RUNG_ENDS:
            job = TrainingJob(network, recipe, stage * stage_steps, seed, is_candidate=True, **options)
            deque(executor.run_jobs({"": job}, trainings), 0)
            accuracy = trainings[""].require_result().value
            trial.report(accuracy or 0, stage)
            if accuracy is None or (stage < RUNG_ENDS[-1] and trial.should_prune()):
                raise optuna.TrialPruned
            trainings[""].promote_to_next_rung()
        return accuracy

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True)
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    for chromosome in search.founders:
        genes = zip(space.genes, chromosome, strict=True)
        study.enqueue_trial({gene.name: gene.choices.index(value) for gene, value in genes})
    study.optimize(run_trial, timeout=seconds)
    return study.best_trial.user_attrs["chromosome"], sum(trial.state.is_finished() for trial in study.trials)
