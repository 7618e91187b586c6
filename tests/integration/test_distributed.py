"""Real Ray on loopback: a cluster of two nodes with a core each, and the private Ray of `--workers`."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from contextlib import closing, suppress
from multiprocessing import resource_tracker
from pathlib import Path

import psutil
import pytest
import ray
import torch

from pipeline.architecture import Shape
from pipeline.data import prepare
from pipeline.distributed import RayExecutor
from pipeline.distributed.connection import allocate_workers, start_private_ray
from pipeline.errors import ExecutionError, InputError
from pipeline.models.bank import Bank
from pipeline.models.pretrained import load_pretrained_weights
from pipeline.records.evaluation import Failure
from pipeline.search import create_search
from pipeline.settings import Recipe, SettingsOverrides, SpaceSettings
from pipeline.spaces import make_space
from pipeline.spaces.mobile import MobileSpace
from pipeline.training.batches import BatchLoader
from pipeline.training.executor import BankTrainingSpec, LocalExecutor, create_bank
from pipeline.training.halving import run_successive_halving
from pipeline.training.standalone import TrainingJob
from pipeline.training.trainer import Trainer
from tests.backbones import write_timm_weights

pytestmark = pytest.mark.xdist_group("ray")

CPU = torch.device("cpu")
SMALL_SETTINGS = (
    "space.kind=ops space.depth=2 space.blocks=1 space.growth=4 space.dropout=0.1 precision=fp32 search.batch_size=16"
    " search.generations=2 search.population=4 search.steps=5 search.warmup=1 finalists.steps=4"
)
SETTINGS = SettingsOverrides.read("demo", SMALL_SETTINGS).resolve_settings("demo")
RECIPE = SETTINGS.search
A, B, C, UNUSED = map(make_space(SETTINGS, (8, 8, 1), 10).decode_chromosome, [(5, 4), (5, 6), (1, 6), (2, 2)])

SECOND_NODE = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams
options = dict(num_cpus=1, num_gpus=0, resources={"TPU": 0}, object_store_memory=10**8, include_log_monitor=False)
node = Node(RayParams(gcs_address=sys.argv[1], min_worker_port=0, max_worker_port=0, **options))
print("up", flush=True)
sys.stdin.read()
"""

DRIVER = """
import signal, sys, torch
from tests.integration.test_distributed import *
signals = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: signals.append(number))
data = prepare("digits", SETTINGS.data)
executor = RayExecutor(Trainer(BatchLoader.from_dataset(data, CPU), SETTINGS), data, SETTINGS, 1, None)
print("up", flush=True)
seen = 0
for losses in executor.train_bank(make_bank(), BankTrainingSpec([A], RECIPE, 0, 10**6), range(10**6)):
    seen += bool(losses) and len(signals) == 2
    if seen == 2:
        print("still training", flush=True)
        sys.stdin.read()
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EBLOCK_DATA_DIR", str(tmp_path_factory.mktemp("cache")))
        yield prepare("digits", SETTINGS.data)


@pytest.fixture(scope="module")
def trainer(data):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield Trainer(BatchLoader.from_dataset(data, CPU), SETTINGS)
    torch.set_num_threads(threads)


def start_python(script, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", script, *arguments], env=environment, process_group=0, **pipes)


def make_bank():
    bank = Bank(0, "he", CPU)
    bank.allocate_entries([A, B, C, UNUSED])
    return bank


def collect_losses(chunks):
    return [loss for chunk in chunks for loss in chunk or ()]


def run_on_workers(executor, task):
    return ray.get([worker.run_task.remote(task) for worker in executor.pool.workers.values()])


def find_live_processes(processes):
    """Return the processes that are still running after a timeout."""
    for _ in range(300):
        running = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                running += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        if not running:
            break
        time.sleep(0.1)
    return running


def train_in_pairs(trainer, bank, architectures, steps, step_count):
    """The expected result of two workers, computed in one process."""
    spec, losses = BankTrainingSpec(architectures, RECIPE, 0, step_count), []
    for start in range(0, len(steps), 2):
        sums, counts = torch.zeros_like(bank.values), torch.zeros_like(bank.weights)
        for step in steps[start : start + 2]:
            replica = make_bank()
            replica.values.copy_(bank.values)
            losses += collect_losses(LocalExecutor(trainer).train_bank(replica, spec, range(step, step + 1)))
            sums += replica.values - bank.values
            counts[bank.get_indices(spec.get_architecture(step))] += not losses[-1].failure
        bank.values += sums / counts.clamp(min=1)
    return losses


def test_workers_get_equal_shares_of_the_nodes():
    assert allocate_workers([8], 0, 3, "here") == (3, 2, False)
    assert allocate_workers([3, 3], 0, None, "here") == (6, 1, False)
    assert allocate_workers([3, 3], 0, 3, "here") == (3, 1, False)
    assert allocate_workers([16, 16], 4, None, "here") == (4, 8, True)
    with pytest.raises(InputError, match="each needs a GPU, and here has 4"):
        allocate_workers([16], 4, 5, "here")


@pytest.mark.parametrize("workers", [0, 100_000])
def test_an_impossible_number_of_workers_is_refused(trainer, data, workers):
    with pytest.raises(InputError, match=f"cannot be {workers} workers"):
        RayExecutor(trainer, data, SETTINGS, workers, None)


def test_an_address_with_no_cluster_is_refused(trainer, data):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{closed.getsockname()[1]}", "127.0.0.1", "127.0.0.1:port"):
            with pytest.raises(InputError, match="cannot be reached"):
                RayExecutor(trainer, data, SETTINGS, None, address)


def test_a_missing_ray_names_the_extra():
    script = "import sys; sys.modules['ray'] = None; import pipeline.distributed"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert "InputError" in done.stderr
    assert "pip install '.[ray]'" in done.stderr


@pytest.mark.slow
def test_local_workers_survive_signals_to_the_group_but_not_a_killed_driver(data):
    with start_python(DRIVER) as driver:
        try:
            assert driver.stdout.readline() == "up\n"
            processes = psutil.Process(driver.pid).children(recursive=True)
            assert any("ray::Worker" in process.name() for process in processes)
            assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes)
            addresses = {link.laddr.ip for process in processes for link in process.net_connections("tcp")}
            assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
            os.killpg(driver.pid, signal.SIGINT)
            os.killpg(driver.pid, signal.SIGTERM)
            assert driver.stdout.readline() == "still training\n"
        finally:
            driver.kill()
    assert not find_live_processes(processes)


@pytest.fixture(scope="class")
def executor(trainer, data):
    resource_tracker.ensure_running()  # it lives as long as this process, and Numba would start it during a test
    before = set(psutil.Process().children(recursive=True))
    with start_private_ray(1, 0) as address, start_python(SECOND_NODE, address) as node:
        assert node.stdout.readline() == "up\n"
        with pytest.raises(InputError, match="the cluster has 2"):
            RayExecutor(trainer, data, SETTINGS, 3, address)
        with closing(RayExecutor(trainer, data, SETTINGS, None, address)) as executor:
            yield executor
            processes = set(psutil.Process().children(recursive=True)) - before
    assert not [process.cmdline() for process in find_live_processes(processes)]


class TestTwoNodes:
    def test_each_node_has_a_worker_that_never_imports_mlflow(self, executor):
        reports = run_on_workers(executor, lambda _: (ray.get_runtime_context().get_node_id(), "mlflow" in sys.modules))
        assert len(set(reports)) == executor.worker_count == 2
        assert not any(imported for _, imported in reports)

    def test_standalone_trainings_in_time_slices_match_one_process(self, executor, trainer, monkeypatch):
        monkeypatch.setattr("pipeline.distributed.executor.TIME_SLICE_SECONDS", 0)
        diverging = RECIPE.model_copy(update={"learning_rate": 1e30})
        jobs = {
            "a": TrainingJob(A, RECIPE, 4, 1, final=True),
            "b": TrainingJob(B, RECIPE, 9, 2),
            "c": TrainingJob(C, diverging, 9, 3),
        }
        local, remote = {}, {}
        collect_losses(LocalExecutor(trainer).run_jobs(jobs, local))
        for _ in executor.run_jobs(jobs, remote):
            if "a" in remote:
                break
        assert 0 < remote["a"].step < 4
        collect_losses(executor.run_jobs(jobs, remote))
        assert [(name, t.result, t.curve) for name, t in remote.items()] == [
            (name, t.result, t.curve) for name, t in local.items()
        ]
        assert remote["c"].result.failure is Failure.NOT_FINITE
        torch.testing.assert_close(remote["a"].tensors, local["a"].tensors, rtol=0, atol=0)

    def test_paused_trainings_and_successive_halving_match_one_process(self, executor, trainer):
        jobs = {name: TrainingJob(network, RECIPE, 6, 1) for name, network in zip("abc", (A, B, C), strict=True)}
        local, remote = {}, {}
        collect_losses(run_successive_halving(LocalExecutor(trainer), jobs, local))
        collect_losses(executor.run_jobs({"a": jobs["a"]._replace(steps=3, pause_step=2)}, remote))
        assert (remote["a"].step, remote["a"].result) == (2, None)
        collect_losses(run_successive_halving(executor, jobs, remote))
        assert {name: t.curve for name, t in remote.items()} == {name: t.curve for name, t in local.items()}
        assert sorted(training.step for training in remote.values()) == [3, 6, 6]

    def test_scores_match_one_process(self, executor, trainer):
        bank, children = make_bank(), {7: A, 3: B, 5: C}
        train_in_pairs(trainer, bank, [A, B, C], range(20), 20)
        assert list(executor.score_on_bank(bank, children, 100, 1)) == list(
            LocalExecutor(trainer).score_on_bank(bank, children, 100, 1)
        )

    @pytest.mark.parametrize("seconds", [0, 100])
    def test_the_bank_averages_over_the_workers_that_used_a_weight(self, executor, trainer, monkeypatch, seconds):
        monkeypatch.setattr("pipeline.distributed.executor.CHUNK_SECONDS", seconds)
        monkeypatch.setattr(executor, "_updates_per_chunk", 1)
        bank, expected, architectures, steps, done = make_bank(), make_bank(), [A, B, C], range(3, 14), 0
        for losses in executor.train_bank(bank, BankTrainingSpec(architectures, RECIPE, 0, 20), steps):
            assert losses == train_in_pairs(trainer, expected, architectures, steps[done : done + len(losses)], 20)
            assert torch.equal(bank.values, expected.values)
            done += len(losses)
        assert done == len(steps)
        assert (bank.weights == make_bank().weights).any()

    def test_a_skipped_step_counts_as_unused(self, executor, trainer):
        bank, expected = make_bank(), make_bank()
        only_b = sorted(set(bank.get_indices(B).tolist()) - set(bank.get_indices(A).tolist()))
        bank.weights[only_b] = expected.weights[only_b] = 1e38
        losses = collect_losses(executor.train_bank(bank, BankTrainingSpec([A, B], RECIPE, 0, 4), range(4)))
        assert losses == train_in_pairs(trainer, expected, [A, B], range(4), 4)
        assert [loss.failure is Failure.NOT_FINITE for loss in losses] == [False, True, False, True]
        assert torch.equal(bank.values, expected.values)

    def test_a_search_with_a_killed_worker_ends_like_an_uninterrupted_one(self, executor, data):
        expected, interrupted = (create_search(SETTINGS, data, executor) for _ in range(2))
        deque(expected.run(), 0)
        victim = psutil.Process(run_on_workers(executor, lambda _: os.getpid())[1])
        for _ in interrupted.run():
            if victim and interrupted.state.steps:
                victim.kill()
                victim = None
        assert victim is None
        assert interrupted.state.winner is not None
        assert interrupted.state.history == expected.state.history
        assert torch.equal(interrupted.bank.values, expected.bank.values)

    @pytest.mark.parametrize("optimizer", ["muon", "adamw"])
    def test_a_pretrained_mobile_network_trains_as_in_one_process(self, executor, trainer, optimizer, tmp_path):
        name = "mobilenetv3_small_050"
        pretrained = load_pretrained_weights([str(write_timm_weights(name, tmp_path))], 1).tensors
        space = MobileSpace(SpaceSettings(kind="mobile"), Shape(8, 8, 1), 10)
        network = space.decode_chromosome(space.parse_chromosome(f"{name},32,16,2,0/8,2,0,1,8/16,2,0,1,4"))
        recipe = Recipe(steps=3, batch_size=8, optimizer=optimizer, crop=0.5)
        jobs, local, remote = {"a": TrainingJob(network, recipe, 3, 1, final=True, pretrained=pretrained)}, {}, {}
        collect_losses(LocalExecutor(trainer).run_jobs(jobs, local))
        collect_losses(executor.run_jobs(jobs, remote))
        torch.testing.assert_close(remote["a"].tensors, local["a"].tensors, rtol=0, atol=0)
        banks = [create_bank(recipe, 0, CPU) for _ in range(2)]
        for bank, runner in zip(banks, (executor, LocalExecutor(trainer)), strict=True):
            bank.pretrained = pretrained
            bank.allocate_entries([network])
            collect_losses(runner.train_bank(bank, BankTrainingSpec([network], recipe, 0, 3), range(1)))
        assert banks[0].values[2].any()
        torch.testing.assert_close(banks[0].values, banks[1].values)

    def test_a_lost_workers_training_is_run_again(self, executor, trainer):
        jobs = {"a": TrainingJob(A, RECIPE, 5, 1), "b": TrainingJob(B, RECIPE, 5, 2)}
        local, remote = {}, {}
        psutil.Process(run_on_workers(executor, lambda _: os.getpid())[0]).kill()
        collect_losses(executor.run_jobs(jobs, remote))
        collect_losses(LocalExecutor(trainer).run_jobs(jobs, local))
        assert [t.curve for t in remote.values()] == [t.curve for t in local.values()]

    @pytest.mark.parametrize("for_memory", [True, False])
    def test_a_task_that_keeps_killing_its_worker_is_not_retried_forever(self, executor, monkeypatch, for_memory):
        monkeypatch.setattr("pipeline.distributed.pool.MAX_ATTEMPTS", 2)
        monkeypatch.setattr("pipeline.distributed.pool.is_memory_kill", lambda _: for_memory)
        monkeypatch.setattr("pipeline.distributed.executor.train_time_slice", lambda *_: os._exit(1))
        trainings = {}
        work = executor.run_jobs({"a": TrainingJob(A, RECIPE, 5, 1)}, trainings)
        if for_memory:
            collect_losses(work)
            assert trainings["a"].result.failure is Failure.OUT_OF_MEMORY
        else:
            with pytest.raises(ExecutionError, match="A worker was lost"):
                collect_losses(work)
