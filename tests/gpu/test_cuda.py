"""The training path on CUDA, against the CPU. Needs no MLflow and no data set."""

from collections import deque
from itertools import islice

import pytest
import torch

from pipeline.models.parameters import initialize_statistics, initialize_weights
from pipeline.records.evaluation import Failure
from pipeline.search import Search, create_search
from pipeline.storage.bank import read_bank, write_bank
from pipeline.training.executor import BankTrainingSpec, LocalExecutor
from pipeline.training.optimizers import get_optimizer_class
from pipeline.training.standalone import TrainingJob
from tests.gpu.trainers import (
    CLASS_COUNT,
    CPU,
    DATASET,
    GPU,
    each_optimizer,
    make_bank,
    make_trainer,
    needs_cuda,
    sample_children,
)

pytestmark = needs_cuda
each_space = pytest.mark.parametrize("kind", ["elastic", "mobile"])


def compute_relative_error(value, expected):
    return (value.cpu() - expected).norm() / expected.norm()


@pytest.fixture(autouse=True)
def disable_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("resident_fraction", [0, 0.25])
@pytest.mark.parametrize(
    ("changes", "size"),
    [("", None), ("search.distort=true", None), *(("search.crop=0.4", size) for size in [(4, 6), (7, 9), (20, 30)])],
)
def test_augmented_batches_match_the_cpu(monkeypatch, resident_fraction, changes, size):
    """Rounding can move a value by one level, and the CPU resizes in uint8."""
    monkeypatch.setattr("pipeline.training.batches.RESIDENT_FRACTION", resident_fraction)
    (cpu_trainer, settings), (gpu_trainer, _) = make_trainer(CPU, changes), make_trainer(GPU)
    for step in (0, 9):
        (images, labels), (expected_images, expected_labels) = (
            trainer.batches.load_training_batch(1, step, settings.search, True, size)
            for trainer in (gpu_trainer, cpu_trainer)
        )
        level_differences = ((images.cpu() - expected_images) / cpu_trainer.batches.scale).abs()
        assert (level_differences > 1.5).float().mean() < 0.01
        assert torch.equal(labels.cpu(), expected_labels)


@pytest.mark.parametrize("kind", ["elastic", "ops", "wired"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("bf16", 0.5)])
def test_logits_gradients_and_statistics_match_the_cpu(kind, precision, tolerance):
    cpu_trainer, settings = make_trainer(CPU, f"space.kind={kind}")
    gpu_trainer, _ = make_trainer(GPU, f"space.kind={kind} precision={precision}")
    for child in sample_children(settings, 3):
        results = []
        for trainer in (gpu_trainer, cpu_trainer):
            images, labels = trainer.batches.load_training_batch(0, 0, settings.search, False)
            weights = initialize_weights(child, "he", 0).to(trainer.device)
            statistics, engine = initialize_statistics(child, trainer.device), trainer.get_engine(child)
            logits = engine.forward(weights, statistics, images, 1.0)
            gradient = engine.backward(logits.softmax(1) - torch.nn.functional.one_hot(labels, CLASS_COUNT))
            results.append([logits, gradient, statistics, engine.predict(weights, statistics, images)])
        assert all(compute_relative_error(*pair) < tolerance for pair in zip(*results, strict=True))


def test_bank_updates_match_the_cpu_and_skip_unused_weights():
    banks = []
    for device in (GPU, CPU):
        trainer, settings = make_trainer(device, "space.kind=ops")
        children = sample_children(settings, 3)
        banks.append(make_bank(device, children, settings.search))
        spec = BankTrainingSpec(children[:2], settings.search, 0, 4)
        deque(LocalExecutor(trainer).train_bank(banks[-1], spec, range(4)), 0)
    before = make_bank(CPU, children, settings.search).weights
    assert compute_relative_error(banks[0].weights.cpu() - before, banks[1].weights - before) < 0.05
    used = {index for child in children[:2] for index in banks[1].get_indices(child).tolist()}
    unused = sorted(set(range(len(before))) - used)
    assert unused
    assert torch.equal(banks[0].weights.cpu()[unused], before[unused])


@pytest.mark.parametrize(("optimizer", "tolerance"), [("sgd", 1e-3), ("adamw", 1e-3), ("muon", 0.05)])
@pytest.mark.parametrize("use_graph", [False, True])
@each_space
def test_interleaved_optimizers_match_the_cpu_across_skips_and_evictions(kind, optimizer, tolerance, use_graph):
    _, settings = make_trainer(CPU, f"search.optimizer={optimizer}", kind)
    children, optimizer_class, changes = sample_children(settings, 3), get_optimizer_class(settings.search), []
    for device in (GPU, CPU):
        bank, generator = make_bank(device, children, settings.search), torch.Generator().manual_seed(0)
        optimizers, before = {}, bank.values.clone()
        for step in range(30):
            child, is_skipped = children[step % 3], step % 7 == 6
            if child not in optimizers or step in (12, 13):
                optimizers[child] = optimizer_class(child, settings.search, device, use_graph)
            rows = bank.read_rows(child)
            gradient = torch.randn(len(rows[0]), generator=generator) * (torch.nan if is_skipped else 1)
            skip = torch.tensor(float(is_skipped), device=device)
            optimizers[child].apply_update(rows, gradient.to(device), 0.01 * (1 + step % 4), skip)
            bank.write_rows(child, rows)
        changes.append(bank.values - before)
    assert all(compute_relative_error(*rows) < tolerance for rows in zip(*changes, strict=True))


@pytest.mark.parametrize(
    ("changes", "engine"),
    [("", "CudaEngine"), ("gpu_kernels=false", "ReferenceEngine"), ("space.dropout=0.1", "ReferenceEngine")],
)
@each_space
def test_the_settings_select_the_engine(kind, changes, engine):
    trainer, settings = make_trainer(GPU, f"precision=auto {changes}", kind)
    assert type(trainer.get_engine(sample_children(settings, 1)[0])).__name__ == engine


@each_optimizer
@each_space
def test_a_step_never_synchronises_with_the_gpu(kind, optimizer):
    trainer, settings = make_trainer(GPU, f"precision=auto search.optimizer={optimizer}", kind)
    (child,), recipe = sample_children(settings, 1), settings.search
    bank = make_bank(GPU, [child], recipe)
    try:
        # The first step copies the bank indices and the epoch's samples to the device.
        for step, mode in enumerate(["default", "error", "error"]):
            torch.cuda.set_sync_debug_mode(mode)
            images, labels = trainer.batches.load_training_batch(0, step, recipe, True, child.image)
            loss = trainer.run_step(bank, child, images, labels, recipe, 0.1).loss
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss > 0


@each_optimizer
@each_space
def test_a_non_finite_step_leaves_the_bank_unchanged(kind, optimizer):
    trainer, settings = make_trainer(GPU, f"precision=auto search.optimizer={optimizer}", kind)
    children = sample_children(settings, 1)
    bank = make_bank(GPU, children, settings.search)
    bank.weights[-1] = torch.inf
    before = bank.values.clone()
    ((loss,),) = LocalExecutor(trainer).train_bank(bank, BankTrainingSpec(children, settings.search, 0, 1), range(1))
    assert loss.failure is Failure.NOT_FINITE
    assert torch.equal(bank.values, before)


@each_optimizer
@each_space
@pytest.mark.parametrize("use_graph", [False, True])
def test_a_final_training_classifies_the_test_split(kind, optimizer, use_graph):
    trainer, settings = make_trainer(GPU, f"precision=auto retrain.optimizer={optimizer}", kind)
    trainer.use_optimizer_graphs = use_graph
    trainings, job = {}, TrainingJob(sample_children(settings, 1)[0], settings.retrain, 60, 0, final=True)
    deque(LocalExecutor(trainer).run_jobs({"a": job}, trainings), 0)
    assert trainings["a"].result.value > 0.9
    assert (trainings["a"].tensors["predictions"] == trainer.batches.labels["test"].cpu()).float().mean() > 0.9


@pytest.mark.parametrize("evaluator", ["bank", "bank-in-turn"])
def test_a_bank_moves_between_the_cpu_and_the_gpu(tmp_path, evaluator):
    changes, path = f"search.evaluator={evaluator} precision=auto", tmp_path / "bank.safetensors"
    trainer, settings = make_trainer(CPU, changes)
    checkpoint, values = create_search(settings, DATASET, LocalExecutor(trainer)).create_checkpoint(), torch.empty(2, 0)
    for device, milestone_count in [(GPU, 1), (CPU, 1), (GPU, None)]:
        search = Search(checkpoint, LocalExecutor(make_trainer(device, changes)[0]))
        assert search.bank.values.device.type == device.type
        assert torch.equal(search.bank.values.cpu(), values)
        assert list(islice(filter(None, search.run()), milestone_count))
        write_bank(path, search.create_checkpoint())
        checkpoint, values = read_bank(path), search.bank.values.cpu()
    assert checkpoint.state.winner is not None
    assert not any(child.failure for child in checkpoint.state.history)
