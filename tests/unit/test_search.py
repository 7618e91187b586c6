"""The search without MLflow."""

import itertools

import pytest
import torch

from pipeline.architecture import count_macs
from pipeline.engines.reference import ReferenceEngine
from pipeline.errors import ExecutionError
from pipeline.records.evaluation import Failure
from pipeline.records.search import SearchPhase
from pipeline.search.finalists import select_finalists
from pipeline.settings import change_settings
from pipeline.training.trainer import Trainer
from tests.searches import assert_resumes_exactly, create_small_search, run_small_search

SPACES = {
    "elastic": "space.blocks=2",
    "ops": "space.kind=ops space.growth=4 space.blocks=1 space.dropout=0.1",
    "wired": "space.kind=wired space.blocks=2 budget.macs=200k",
}


@pytest.fixture
def trained_architectures(monkeypatch):
    """The architecture of every step."""
    architectures, step = [], Trainer.run_step

    def record_call(self, store, child, *rest):
        architectures.append(child)
        return step(self, store, child, *rest)

    monkeypatch.setattr(Trainer, "run_step", record_call)
    return architectures


@pytest.mark.parametrize("evaluator", ["bank", "bank-in-turn", "scratch"])
@pytest.mark.parametrize("strategy", ["guided", "regularized", "genetic", "random"])
@pytest.mark.parametrize("space", SPACES)
def test_every_combination_resumes_exactly_and_stays_within_its_budget(
    space, strategy, evaluator, tmp_path, monkeypatch, trained_architectures
):
    changes = f"{SPACES[space]} search.strategy={strategy} search.evaluator={evaluator}"
    changes += " search.steps=2 search.population=3 search.children=2 search.newcomers=1 finalists.steps=2"
    search = assert_resumes_exactly(changes, tmp_path, monkeypatch)
    assert bool(search.bank.get_entries()) == (evaluator != "scratch")
    limit = search.settings.budget.macs
    assert max(map(count_macs, trained_architectures)) <= limit and all(
        (child.macs or 0) <= limit for child in search.state.history
    )


def test_the_default_search_warms_up_switches_child_and_halves_the_finalists(trained_architectures):
    search = run_small_search("search.steps=8 search.generations=4 finalists.count=3 finalists.steps=5")
    state, children = search.state, {search.space.decode_chromosome(child.chromosome) for child in search.state.history}
    warmup, first = trained_architectures[:8], trained_architectures[8:16]
    assert len(set(warmup)) == 8 and not set(warmup) & children
    assert (
        all(one != other for one, other in itertools.pairwise(first))
        and set(first) - children
        and set(first) & children
    )
    assert all(child.final_fitness is not None for child in state.history[-4:])
    ranked = sorted(
        (child for child in state.history if child.final_fitness is not None),
        key=lambda c: (-c.final_fitness, -c.fitness),
    )
    assert [child for child in state.history if child.finalist_accuracy is not None] == sorted(
        ranked[:3], key=lambda c: c.birth
    )
    assert search.space.decode_chromosome(state.history[state.winner].chromosome) in trained_architectures[-4:]
    assert state.steps == len(trained_architectures) == 5 * 8 + 3 * 3 + 2 * 2


@pytest.mark.parametrize(
    ("changes", "founder_steps"), [("", 32), ("search.strategy=regularized", 0), ("search.random_share=1", 0)]
)
def test_the_founder_takes_all_of_the_warm_up_but_the_random_share(changes, founder_steps, trained_architectures):
    search = run_small_search(f"search.founder=true search.steps=43 search.generations=1 {changes}")
    assert (
        trained_architectures[:43].count(search.space.decode_chromosome(search.constrained_space.founder))
        == founder_steps
    )


def test_the_best_founder_is_a_finalist_however_low_its_fitness():
    search = run_small_search("search.founder=true search.generations=4 finalists.count=0")
    state = search.state
    state.winner, state.settings = None, change_settings(state.settings, {"finalists.count": 2})
    state.update_child(0, fitness=0.0, final_fitness=None)
    assert state.history[0].chromosome == search.constrained_space.founder
    assert select_finalists(state.rank_children(), state.count_finalists(), search.space, search.founders) == [
        state.rank_children()[0],
        state.history[0],
    ]


def test_in_the_2020_loop_the_first_population_only_writes_to_the_bank(monkeypatch):
    inherited, run_steps = [], Trainer.run_steps
    search = create_small_search(
        f"{SPACES['ops']} search.evaluator=bank-in-turn search.strategy=regularized search.generations=6"
    )

    def record_call(self, store, get_architecture, *rest):
        inherited.append(store.rows[0].equal(search.bank.read_parameters(get_architecture(0))[0]))
        return run_steps(self, store, get_architecture, *rest)

    monkeypatch.setattr(Trainer, "run_steps", record_call)
    list(search.run())
    assert inherited[:6] == [False] * 4 + [True] * 2


def test_from_scratch_a_repeat_gets_its_earlier_fitness_and_on_the_bank_a_new_one(trained_architectures):
    small = f"{SPACES['ops']} space.operations=4,5 search.strategy=genetic search.generations=4 finalists.count=0"
    history = run_small_search(f"{small} search.evaluator=scratch").state.history
    fitness = {child.chromosome: child.fitness for child in history}
    assert len(history) > len(fitness) and all(child.fitness == fitness[child.chromosome] for child in history)
    assert len(trained_architectures) == 4 * len(fitness)
    history = run_small_search(f"{small} search.steps=10").state.history
    assert len({(child.chromosome, child.fitness) for child in history}) > len(fitness)


def test_an_infeasible_child_gets_minus_one_and_a_reason(trained_architectures):
    search = run_small_search(
        f"{SPACES['wired']} search.strategy=genetic search.evaluator=scratch search.generations=12 search.steps=1"
    )
    infeasible = [child for child in search.state.history if search.space.find_infeasibility(child.chromosome)]
    assert infeasible and all(child.fitness == -1 and child.failure.startswith("infeasible: ") for child in infeasible)
    assert search.state.history[search.state.winner].failure is None


@pytest.mark.parametrize("strategy", ["guided", "regularized", "genetic", "random"])
@pytest.mark.parametrize("operations", ["5", "4,5"])
def test_a_space_too_small_for_the_search_ends_cleanly(strategy, operations):
    search = run_small_search(f"{SPACES['ops']} space.depth=1 space.operations={operations} search.strategy={strategy}")
    assert {child.chromosome for child in search.state.history} == {(int(gene),) for gene in operations.split(",")}


def test_a_target_or_a_plateau_stops_the_search_early():
    paper = f"{SPACES['ops']} search.evaluator=bank-in-turn search.strategy=regularized search.generations=40"
    state = run_small_search(f"{paper} search.target=0.05").state
    assert (
        "target" in state.stop_reason
        and [child.fitness >= 0.05 for child in state.history].index(True) == state.generation - 1
    )
    state = run_small_search(f"{paper} search.plateau=0.05").state
    assert state.stop_reason == "no better child in 2 generations"
    assert max(child.fitness for child in state.history[-2:]) <= max(child.fitness for child in state.history[:-2])


def test_the_objective_penalises_cost_and_the_front_is_undominated():
    state = run_small_search("search.evaluator=scratch objective.macs=1 finalists.count=0").state
    children, front = state.history, state.find_pareto_front()
    assert (
        state.history[state.winner].macs
        < 1.2 * min(child.macs for child in children)
        < max(child.macs for child in children)
    )
    is_dominated = [any(o.macs <= c.macs and o.fitness >= c.fitness and o is not c for o in children) for c in children]
    assert front == sorted(
        (c for c, dominated in zip(children, is_dominated, strict=True) if not dominated), key=lambda c: c.macs
    )


def test_a_latency_budget_is_stored_kept_and_checked_again_for_the_winner():
    rechecked = []

    def latency_function(architecture, runs=None):
        rechecked.extend([architecture] if runs else [])
        return count_macs(architecture) / 1e5 * (10 if runs and len(rechecked) == 1 else 1)

    search = run_small_search("budget.macs=none budget.latency_ms=0.6", latency_function)
    state = search.state
    assert all(
        search.constrained_space.latencies[search.space.format_chromosome(child.chromosome)] <= 0.6
        for child in state.history
    )
    assert (
        len(rechecked) == 2 and search.space.decode_chromosome(state.history[state.winner].chromosome) == rechecked[1]
    )


@pytest.mark.parametrize("evaluator", ["bank", "bank-in-turn", "scratch"])
@pytest.mark.parametrize("fault", Failure)
def test_a_failing_child_is_recorded_and_leaves_the_bank_finite(evaluator, fault, monkeypatch):
    forward = ReferenceEngine._compute_logits

    def failing_forward(self, weights, statistics, images, *rest, **options):
        if self.architecture.blocks[0][0].operation == 4:
            weights = weights * torch.nan if fault == Failure.NOT_FINITE else torch.empty(2**58)
        return forward(self, weights, statistics, images, *rest, **options)

    monkeypatch.setattr(ReferenceEngine, "_compute_logits", failing_forward)
    search = run_small_search(
        f"{SPACES['ops']} space.operations=4,5,6 search.evaluator={evaluator} search.strategy=random search.children=3"
    )
    assert len(search.state.history) == 9
    for child in search.state.history:
        assert (child.failure, child.fitness == -1) == ((fault, True) if child.chromosome[0] == 4 else (None, False))
    assert search.bank.values.isfinite().all()


def test_a_search_in_which_every_child_fails_stops_with_the_reason():
    search = create_small_search("search.learning_rate=1e30 search.clip=none search.generations=50")
    with pytest.raises(ExecutionError, match=r"children failed .*not finite.*search\.learning_rate"):
        list(search.run())
    assert search.state.generation < 5


def test_phases_follow_each_other_in_order():
    search = create_small_search()
    assert [phase for phase, _ in itertools.groupby(search.state.phase for _ in search.run())] == list(SearchPhase)
