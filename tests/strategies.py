"""A synthetic search space, and a search loop without training, for the strategy tests."""

import itertools

from pipeline.evolution import Observation, make_strategy
from pipeline.settings import SearchSettings
from pipeline.spaces import Gene


class ToySpace:
    """Larger gene values have a higher fitness and cost. A chromosome that starts 1, 1 is infeasible."""

    founders = ()

    def __init__(self, genes=10, choices=4, budget=20):
        self.genes = (*(Gene(f"g{index}", tuple(range(choices))) for index in range(genes)), Gene("fixed", (0,)))
        self.budget, self.budget_check_count = budget, 0

    def sample(self, random):
        while True:
            chromosome = tuple(random.choice(gene.choices) for gene in self.genes)
            if self.is_feasible(chromosome) and sum(chromosome) <= self.budget:
                return chromosome

    def canonicalize_chromosome(self, chromosome):
        return chromosome

    def is_within_budget(self, chromosome):
        self.budget_check_count += 1
        return not self.is_feasible(chromosome) or sum(chromosome) <= self.budget

    def is_feasible(self, chromosome):
        return chromosome[:2] != (1, 1)

    def compute_features(self, chromosome):
        assert self.is_feasible(chromosome)
        return [sum(chromosome[::2]), sum(chromosome[1::2])]

    def compute_fitness(self, chromosome):
        return sum(gene * (1 + index) for index, gene in enumerate(chromosome)) / 100 - 2


def create_strategy(name, space, seed=0, **settings):
    return make_strategy(SearchSettings(epochs=1, strategy=name, **settings), space, seed)


def run_generations(strategy, generations, evaluate_child=None, rescore=False, reload=lambda strategy: strategy):
    """Return all proposals and the final strategy. `reload` is applied after each `ask` and `tell`."""
    space, children = strategy.space, []
    evaluate_child = evaluate_child or (lambda chromosome, generation: space.compute_fitness(chromosome))
    for generation in range(generations):
        proposals = strategy.ask(strategy.settings.children_per_generation)
        if not proposals:
            break
        strategy = reload(strategy)
        rescored_births = strategy.select_children_to_rescore()
        assert len(set(rescored_births)) == len(rescored_births) <= strategy.settings.population
        assert all(birth < len(children) for birth in rescored_births)
        births = [*range(len(children), len(children) + len(proposals)), *(rescored_births if rescore else [])]
        children += proposals
        chromosomes = [children[birth].chromosome for birth in births]
        values = [evaluate_child(c, generation) if space.is_feasible(c) else None for c in chromosomes]
        strategy.tell(
            list(map(Observation, births, chromosomes, values, itertools.repeat(generation if rescore else 0)))
        )
        strategy = reload(strategy)
    return children, strategy
