"""The stored formats: integrity, strict records, and the fixtures that each release wrote."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from pipeline.data import PreparedDataset
from pipeline.errors import CorruptCheckpointError, InputError
from pipeline.experiments.audit import Audit
from pipeline.experiments.retraining import Retraining
from pipeline.records.search import SearchPhase, SearchState
from pipeline.search import Search
from pipeline.storage.bank import read_bank
from pipeline.storage.history import read_history, write_history
from pipeline.storage.plans import read_audit, read_retraining
from pipeline.storage.results import dump_audit_result, read_audit_result, read_results
from pipeline.storage.versioning import parse_record
from pipeline.training.executor import create_local_executor
from tests.support import are_tensors_equal

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version-1"
EXPECTED = json.loads((VERSION_1 / "expected.json").read_bytes())
EXPECTED_TENSORS = safetensors.torch.load_file(VERSION_1 / "expected.safetensors")
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}  # for another CPU's rounding
PHASES = {
    "training": SearchPhase.EVOLUTION,
    "in-turn": SearchPhase.EVOLUTION,
    "scratch": SearchPhase.EVOLUTION,
    "final-scoring": SearchPhase.FINAL_SCORING,
    "finalists": SearchPhase.FINALISTS,
}


@pytest.fixture(scope="module")
def data():
    return PreparedDataset.open(VERSION_1 / "data")


@pytest.fixture
def bank_path(tmp_path, data):
    resume_search(read_released_bank("training"), data).write_checkpoint(tmp_path / "bank")
    return tmp_path / "bank"


def read_released_bank(name):
    return read_bank(VERSION_1 / "banks" / f"{name}.safetensors")


def resume_search(checkpoint, data):
    return Search(checkpoint, create_local_executor(data, checkpoint.state.settings))


def run_to_next_milestone(checkpoint, data):
    search = resume_search(checkpoint, data)
    assert any(search.run())
    return search


@pytest.mark.parametrize("name", PHASES)
def test_a_version_1_bank_continues_as_it_did_in_the_release(name, data):
    checkpoint = read_released_bank(name)
    assert checkpoint.state.phase is PHASES[name]
    search = run_to_next_milestone(checkpoint, data)
    rounded = {"parse_float": lambda text: round(float(text), 6)}
    new_fields = {"history": {"__all__": {"flash_bytes", "ram_bytes"}}}
    state = json.loads(search.state.model_dump_json(include=set(EXPECTED[name]), exclude=new_fields), **rounded)
    assert state == json.loads(json.dumps(EXPECTED[name]), **rounded)
    torch.testing.assert_close(search.bank.values, EXPECTED_TENSORS.get(name, torch.zeros(2, 0)), **TOLERANCE)


@pytest.mark.parametrize("row", [0, 1], ids=["weights", "momentum"])
def test_the_continuation_depends_on_the_stored_tensors(row, data):
    checkpoint = read_released_bank("training")
    for entry in checkpoint.entries.values():
        entry[row] = 0
    assert not run_to_next_milestone(checkpoint, data).bank.values.allclose(EXPECTED_TENSORS["training"], **TOLERANCE)


def test_a_bank_with_a_renamed_entry_is_refused(data):
    checkpoint = read_released_bank("training")
    checkpoint.entries = {name.replace("stem", "first"): entry for name, entry in checkpoint.entries.items()}
    with pytest.raises(InputError, match="lacks the entry stem"):
        resume_search(checkpoint, data)


def test_a_version_1_bank_between_generations_finishes(data):
    search = resume_search(read_bank(VERSION_1 / "bank.safetensors"), data)
    chromosomes = [child.chromosome for child in search.state.history]
    list(search.run())
    assert [child.chromosome for child in search.state.history[:4]] == chromosomes
    assert (search.state.generation, search.state.phase) == (3, SearchPhase.FINISHED)


@pytest.mark.parametrize("name", PHASES)
def test_a_migrated_bank_survives_a_round_trip(name, data, tmp_path):
    expected = read_released_bank(name)
    resume_search(read_released_bank(name), data).write_checkpoint(tmp_path / "bank")
    actual = read_bank(tmp_path / "bank")
    assert are_tensors_equal(actual.entries, expected.entries)
    for field in ("state", "pending_children", "latencies", "strategy_state", "evaluator_state"):
        assert getattr(actual, field) == getattr(expected, field)


@pytest.mark.parametrize(
    ("name", "read", "task_class"), [("retraining", read_retraining, Retraining), ("audit", read_audit, Audit)]
)
def test_an_unfinished_version_1_plan_ends_as_it_did_in_the_release(name, read, task_class, data, tmp_path):
    plan, trainings = read(VERSION_1 / f"{name}.safetensors")
    executor = create_local_executor(data, plan.settings)
    task_class(plan, trainings, executor).write_checkpoint(tmp_path / "migrated")
    task = task_class(*read(tmp_path / "migrated"), executor)
    assert task.plan == plan and not all(training.result for training in task.trainings.values())
    list(task.run())
    assert task.trainings.keys() == EXPECTED[name].keys() - {"DenseNet-BC-10, growth 1"}  # which needs no selection
    for job, training in task.trainings.items():
        torch.testing.assert_close(training.curve, EXPECTED[name][job]["curve"], **TOLERANCE)
        torch.testing.assert_close(training.tensors.get("weights"), EXPECTED_TENSORS.get(f"{name}/{job}"), **TOLERANCE)


def test_a_version_1_history_gives_the_winner_and_the_pareto_front(tmp_path):
    state, expected = read_history(VERSION_1 / "history.parquet"), EXPECTED["search"]
    winner = state.rank_children()[0]
    assert (winner.birth, state.winner, len(state.history)) == (
        expected["birth"],
        expected["birth"],
        expected["children"],
    )
    assert state.make_space().format_chromosome(winner.chromosome) == expected["chromosome"]
    assert [child.birth for child in state.find_pareto_front()] == expected["pareto"]
    write_history(tmp_path / "history", state)
    assert read_history(tmp_path / "history") == state


def test_version_1_results_give_each_seeds_accuracy(data):
    labels, networks = data.split("test").labels, read_results(VERSION_1 / "results.parquet").values()
    assert {network.name: (network.predictions == labels).mean(1).tolist() for network in networks} == EXPECTED[
        "results"
    ]


def test_a_version_1_audit_result_loads_completely():
    path = VERSION_1 / "audit.json"
    expected = json.loads(path.read_bytes()) | {"format_version": 2}
    expected["children"] = [child | {"param_count": None} for child in expected["children"]]
    assert dump_audit_result(read_audit_result(path)) == expected


@pytest.mark.parametrize(
    "path", [["last_improved_generation"], ["settings", "search", "warmup"], ["history", 0, "fitness"]]
)
@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_missing_or_renamed_field_is_refused(path, is_renamed):
    document = parent = read_released_bank("training").state.model_dump(mode="json")
    for key in path[:-1]:
        parent = parent[key]
    value = parent.pop(path[-1])
    parent |= {"renamed": value} if is_renamed else {}
    with pytest.raises(InputError, match="renamed" if is_renamed else path[-1]):
        parse_record(SearchState, document, "state")


def test_truncation_and_bit_flips_are_detected(bank_path):
    content = bank_path.read_bytes()
    for offset in range(0, len(content), len(content) // 20):
        for corrupt in (content[:offset], content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]):
            bank_path.write_bytes(corrupt)
            with pytest.raises(CorruptCheckpointError):
                read_bank(bank_path)


def test_a_later_format_version_asks_for_an_upgrade(bank_path):
    bank_path.write_bytes(bank_path.read_bytes().replace(b'"format_version":"2"', b'"format_version":"9"'))
    with pytest.raises(InputError, match=r"format version 9.*Upgrade"):
        read_bank(bank_path)


def test_a_pickle_is_not_executed(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    torch.save(Payload(), tmp_path / "bank.safetensors")
    with pytest.raises(CorruptCheckpointError):
        read_bank(tmp_path / "bank.safetensors")
    assert not (tmp_path / "executed").exists()
