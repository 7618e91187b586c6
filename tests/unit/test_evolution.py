import itertools
import json
from random import Random

import numpy as np
import pytest
from scipy import optimize, stats

from pipeline.evolution import STRATEGIES, Observation
from pipeline.evolution.base import StoredObservation
from pipeline.evolution.surrogate import GaussianProcessSurrogate
from tests.strategies import ToySpace, create_strategy, run_generations

parametrize_strategies = pytest.mark.parametrize("name", STRATEGIES)


@parametrize_strategies
def test_proposals_satisfy_the_choices_and_the_budget(name):
    space = ToySpace(budget=14)
    children, _ = run_generations(create_strategy(name, space), 12)
    for birth, (chromosome, parents) in enumerate(children):
        assert all(value in gene.choices for value, gene in zip(chromosome, space.genes, strict=True))
        assert sum(chromosome) <= 14 if space.is_feasible(chromosome) else name == "genetic"
        assert all(parent < birth and space.is_feasible(children[parent].chromosome) for parent in parents)


@parametrize_strategies
@pytest.mark.parametrize("rescore", [False, True])
def test_a_reloaded_strategy_makes_identical_proposals(name, rescore):
    def reload_through_json(strategy):
        other = create_strategy(name, strategy.space, seed=99)
        other.load_state_dict(json.loads(json.dumps(strategy.state_dict(), allow_nan=False)))
        return other

    def evaluate_child(chromosome, generation):
        return (
            float("nan")
            if sum(chromosome) % 7 == 0
            else ToySpace().compute_fitness(chromosome) + Random(generation).random()
        )

    uninterrupted, first = run_generations(create_strategy(name, ToySpace()), 8, evaluate_child, rescore)
    resumed, second = run_generations(
        create_strategy(name, ToySpace()), 8, evaluate_child, rescore, reload_through_json
    )
    assert resumed == uninterrupted
    assert second.state_dict() == first.state_dict()


class SpaceWithFounder(ToySpace):
    founders = ((2,) * 10 + (0,),)

    def is_near_budget(self, chromosome):
        return 18 <= sum(chromosome) <= 20


@parametrize_strategies
@pytest.mark.parametrize("founder", [False, True])
def test_only_guided_proposes_the_founder_when_enabled(name, founder):
    chromosomes = [
        child.chromosome
        for child in run_generations(create_strategy(name, SpaceWithFounder(), population=6, founder=founder), 6)[0]
    ]
    founder_births = [birth for birth, chromosome in enumerate(chromosomes) if chromosome in SpaceWithFounder.founders]
    assert founder_births == ([0] if name == "guided" and founder else [])


def test_a_founder_keeps_mutants_near_the_budget_even_if_smaller_ones_score_higher():
    def list_mutant_sizes(founder):
        strategy = create_strategy("guided", SpaceWithFounder(), population=8, founder=founder)
        children, _ = run_generations(strategy, 8, lambda chromosome, _: -sum(chromosome))
        return [sum(child.chromosome) for child in children if child.parents]

    assert min(list_mutant_sizes(True)) >= 18 > max(list_mutant_sizes(False)[-4:])


@parametrize_strategies
def test_different_seeds_give_different_proposals(name):
    assert create_strategy(name, ToySpace(), seed=1).ask(4) != create_strategy(name, ToySpace(), seed=2).ask(4)


@parametrize_strategies
@pytest.mark.parametrize("failure", [None, float("nan")])
def test_failed_children_are_never_selected(name, failure):
    space = ToySpace()
    children, strategy = run_generations(
        create_strategy(name, space), 8, lambda c, _: failure if c[2] % 2 else space.compute_fitness(c)
    )
    selected_births = [*strategy.get_best_indices(1000), *(parent for child in children for parent in child.parents)]
    assert selected_births
    assert all(children[birth].chromosome[2] % 2 == 0 for birth in selected_births)


@parametrize_strategies
def test_proposals_continue_when_every_child_fails(name):
    children, strategy = run_generations(create_strategy(name, ToySpace()), 5, lambda *_: None, rescore=True)
    assert len(children) == 5 * strategy.settings.children_per_generation
    assert strategy.get_best_indices(3) == []


@parametrize_strategies
@pytest.mark.parametrize("space", [ToySpace(4, 3, budget=5), ToySpace(3, 1)], ids=["small", "single"])
def test_an_exhausted_space_stops_only_the_strategies_without_repeats(name, space):
    chromosomes = itertools.product(*(gene.choices for gene in space.genes))
    allowed = sorted(c for c in chromosomes if space.is_feasible(c) and space.is_within_budget(c))
    children, strategy = run_generations(create_strategy(name, space), 12)
    if name in ("guided", "random"):
        assert sorted(child.chromosome for child in children) == allowed
        assert strategy.ask(3) == []
    else:
        assert len(children) == 12 * strategy.settings.children_per_generation


@parametrize_strategies
def test_best_indices_are_distinct_chromosomes_starting_with_a_top_one(name):
    space = ToySpace()
    children, strategy = run_generations(create_strategy(name, space), 10)
    best_chromosomes = [children[birth].chromosome for birth in strategy.get_best_indices(10)]
    fitnesses = sorted(
        {space.compute_fitness(child.chromosome) for child in children if space.is_feasible(child.chromosome)}
    )
    assert len(set(best_chromosomes)) == 10
    assert space.compute_fitness(best_chromosomes[0]) >= fitnesses[-3 if name == "guided" else -1]


@parametrize_strategies
def test_a_population_of_one_proposes_one_child_per_generation(name):
    children, _ = run_generations(
        create_strategy(name, ToySpace(), population=1, parents=1, newcomers=0), 6, rescore=True
    )
    assert len(children) == 6


def test_regularized_mutates_one_gene_of_the_tournament_winner():
    space = ToySpace()
    children, _ = run_generations(create_strategy("regularized", space, population=6, children=1, sample=200), 60)
    assert not any(child.parents for child in children[:6])
    for birth, (chromosome, (parent,)) in enumerate(children[6:], 6):
        population_fitnesses = [space.compute_fitness(child.chromosome) for child in children[birth - 6 : birth]]
        assert birth - 6 <= parent < birth
        assert space.compute_fitness(children[parent].chromosome) == max(population_fitnesses)
        assert sum(a != b for a, b in zip(chromosome, children[parent].chromosome, strict=True)) == 1


def test_genetic_generation_has_offspring_of_the_top_n_then_random_children():
    space = ToySpace(30, 2, budget=30)
    children, _ = run_generations(create_strategy("genetic", space, population=10, parents=4, newcomers=2), 6)
    for first in range(10, 60, 10):
        fitnesses = [
            space.compute_fitness(c.chromosome) if space.is_feasible(c.chromosome) else -9 for c in children[:first]
        ]
        generation = children[first : first + 10]
        assert [len(child.parents) for child in generation] == [2] * 8 + [0] * 2
        assert all(fitnesses[parent] >= sorted(fitnesses)[-4] for child in generation for parent in child.parents)


@parametrize_strategies
def test_the_state_grows_only_by_a_short_hash_for_each_child(name):
    space, sizes = ToySpace(genes=20, budget=60), []
    strategy = create_strategy(name, space)
    for first in range(0, 1200, 400):
        children = [child.chromosome for child in strategy.ask(400)]
        values = [space.compute_fitness(child) if space.is_feasible(child) else None for child in children]
        strategy.tell(list(map(Observation, itertools.count(first), children, values)))
        sizes.append(len(json.dumps(strategy.state_dict())))
    assert sizes[2] - sizes[0] < 800 * 20


def test_guided_is_invariant_to_the_offset_and_scale_of_each_bank_version():
    def evaluate_stationary(chromosome, generation):
        return ToySpace().compute_fitness(chromosome) + Random(f"{chromosome}{generation}").gauss(0, 0.05)

    def evaluate_drifting(chromosome, generation):
        return 10 * generation + evaluate_stationary(chromosome, generation) * 0.5 ** (generation % 4)

    stationary, first = run_generations(create_strategy("guided", ToySpace()), 8, evaluate_stationary, rescore=True)
    drifted, second = run_generations(create_strategy("guided", ToySpace()), 8, evaluate_drifting, rescore=True)
    assert drifted == stationary
    assert second.get_best_indices(16) == first.get_best_indices(16)


@pytest.mark.parametrize("trend", [1, -1], ids=["later children are better", "later children are worse"])
def test_rescored_children_relate_bank_versions(trend):
    """Fitness is independent of the genes here, so only the rescored children can order the versions."""
    space, random = ToySpace(genes=30, budget=90), Random(0)
    chromosomes = [space.sample(random) for _ in range(32)]
    observations = [
        StoredObservation(birth, chromosomes[birth], 100 * version + trend * birth, version)
        for version in range(3)
        for birth in range(8 * version, 8 * version + 16)
    ]
    fitnesses = GaussianProcessSurrogate(space, observations).compute_posterior_means()
    assert trend * stats.kendalltau(list(fitnesses), list(fitnesses.values())).statistic > 0.8


def test_drift_groups_remove_the_bias_of_guided_towards_late_children():
    strategy = create_strategy("guided", ToySpace(), population=64)
    children = [child.chromosome for child in strategy.ask(64)]
    fitnesses = list(map(ToySpace().compute_fitness, children))
    strategy.tell(
        [
            Observation(birth, children[birth], fitnesses[birth] + birth / 50, drift_group=birth // 8)
            for birth in range(64)
        ]
    )
    assert np.mean([fitnesses[birth] for birth in strategy.get_best_indices(4)]) > np.quantile(fitnesses, 0.85)


def test_guided_finds_the_highest_fitness_under_noise_and_drift():
    def evaluate_child(chromosome, generation):
        return generation + ToySpace().compute_fitness(chromosome) + Random(f"{chromosome}{generation}").gauss(0, 0.05)

    def find_best_fitness(name, seed):
        children, strategy = run_generations(
            create_strategy(name, ToySpace(budget=15), seed), 12, evaluate_child, rescore=True
        )
        return ToySpace().compute_fitness(children[strategy.get_best_indices(1)[0]].chromosome)

    means = {name: np.mean([find_best_fitness(name, seed) for seed in range(3)]) for name in STRATEGIES}
    assert means.pop("guided") > max(means.values())


def test_guided_checks_the_budget_of_few_mutants():
    space = ToySpace(budget=15)
    children, _ = run_generations(create_strategy("guided", space), 8)
    assert space.budget_check_count < 4 * len(children)


def test_surrogate_gradient_matches_finite_differences():
    space, random = ToySpace(), Random(0)
    chromosomes = [space.sample(random) for _ in range(12)]
    surrogate = GaussianProcessSurrogate(
        space, [StoredObservation(n % 12, chromosomes[n % 12], random.random(), n // 10) for n in range(20)]
    )
    z_scores = np.random.default_rng(0).normal(
        0, 0.5, 3 + 4 + 11 + 4 + 2
    )  # variances, encodings, genes, bins, features
    numeric = optimize.approx_fprime(z_scores, lambda point: surrogate.compute_negative_log_posterior(point)[0], 1e-6)
    assert surrogate.compute_negative_log_posterior(z_scores)[1] == pytest.approx(numeric, abs=1e-3)


@pytest.mark.parametrize("name", sorted(set(STRATEGIES) - {"guided"}))
def test_strategies_without_a_surrogate_ignore_drift_groups(name):
    grouped, ungrouped = create_strategy(name, ToySpace()), create_strategy(name, ToySpace())
    for strategy in (grouped, ungrouped):
        proposals = enumerate(strategy.ask(16))
        observations = [Observation(birth, proposal.chromosome, -birth) for birth, proposal in proposals]
        if strategy is grouped:
            observations = [item._replace(drift_group=item.birth // 8) for item in observations]
        strategy.tell(observations)
    assert grouped.state_dict() == ungrouped.state_dict()


@parametrize_strategies
def test_state_dict_has_the_keys_that_banks_store(name):
    extra_keys = {"guided": {"scores"}, "regularized": {"population"}}.get(name, set())
    assert set(create_strategy(name, ToySpace()).state_dict()) == {"random", "born", "seen", "leaders"} | extra_keys
