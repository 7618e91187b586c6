import numpy as np
import pytest
import torch

from pipeline.analysis.accuracy import compute_accuracy, compute_recalls
from pipeline.architecture import Shape
from pipeline.data import prepare
from pipeline.engines.selection import choose_device
from pipeline.errors import InputError
from pipeline.models.parameters import get_named_views, initialize_weights
from pipeline.settings import DataSettings, Recipe, Settings
from pipeline.spaces import make_space
from pipeline.spaces.densenet import make_densenet
from pipeline.training.batches import BatchLoader
from pipeline.training.loss import compute_loss
from pipeline.training.schedules import compute_fine_tune_factor, compute_learning_rate
from pipeline.training.standalone import TrainingJob, initialize_training, train_standalone
from pipeline.training.trainer import Trainer

CPU = torch.device("cpu")


def test_the_papers_schedule_and_initialisation():
    rates = [compute_learning_rate(Recipe(steps=1, schedule="steps"), step, 100) for step in (49, 50, 74, 75)]
    assert rates == pytest.approx([0.1, 0.01, 0.01, 0.001])
    network = make_densenet(2, 8, Shape(8, 8, 1), 10)
    views = get_named_views(network, initialize_weights(network, "uniform", 0), torch.zeros(2, 1000))
    assert all(0.07 < view.abs().max() <= 0.08 for name, view in views.items() if name.endswith("operator.weight"))


def test_predicting_the_majority_class_has_a_balanced_accuracy_of_chance():
    labels = np.array([0] * 18 + [2] * 2)
    assert compute_accuracy(np.zeros(20), labels, balanced=False) == 0.9
    assert compute_accuracy(np.zeros(20), labels, balanced=True) == 0.5


def test_a_small_network_learns_the_digits():
    data = prepare("digits", DataSettings())
    job = TrainingJob(make_densenet(1, 8, Shape(*data.shape), 10), Recipe(steps=150), 150, seed=0, final=True)
    training = initialize_training(job)
    list(train_standalone(Trainer(BatchLoader.from_dataset(data, CPU), Settings()), job, training))
    assert training.result.value > 0.9
    assert (training.tensors["predictions"].numpy() == data.split("test").labels).mean() > 0.9
    assert training.curve[-1][1] < training.curve[0][1] / 2


def test_an_absent_device_is_refused():
    with pytest.raises(InputError, match="no device 'cuda:99'"):
        choose_device("cuda:99")


@pytest.mark.parametrize("class_count", [2, 10, 100])
@pytest.mark.parametrize("ratio", [2, 10, 100])
def test_the_optimal_logits_on_unbalanced_data_rank_classes_by_likelihood(class_count, ratio):
    generator = torch.Generator().manual_seed(0)
    prior = ratio ** torch.linspace(0, 1, class_count).double()
    prior /= prior.sum()
    likelihoods = torch.rand(class_count, generator=generator).double() ** 4
    posterior = likelihoods * prior / (likelihoods @ prior)
    logits = (0.9 * posterior / prior + 0.1).log().requires_grad_()  # increasing in the likelihood, whatever the prior
    losses = torch.stack([compute_loss(logits[None], label[None], 0.1, prior) for label in torch.arange(class_count)])
    assert torch.autograd.grad(losses @ posterior, logits)[0].abs().max() < 1e-6


@pytest.mark.parametrize(("counts", "noise"), [((1000, 10), 30), ((1000, 300, 100, 30, 10), 15)])
def test_the_default_recipe_recalls_every_class_of_unbalanced_data(counts, noise):
    random = np.random.default_rng(0)
    colours = 128 + 6 * np.array([(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1)])

    def make_split(class_counts):
        labels = random.permutation(np.repeat(np.arange(len(counts)), class_counts))
        images = random.normal(colours[labels, None, None], noise, (len(labels), 6, 6, 3))
        return images.clip(0, 255).astype(np.uint8), labels

    splits = {"train": make_split(counts), "validation": make_split(10), "test": make_split(200)}
    trainer = Trainer(BatchLoader(splits, [128] * 3, [noise] * 3, CPU, unbalanced=True), Settings())
    job = TrainingJob(make_densenet(1, 4, Shape(6, 6, 3), len(counts), 1), Recipe(steps=400), 400, seed=0, final=True)
    training = initialize_training(job)
    list(train_standalone(trainer, job, training))
    recalls = compute_recalls(training.tensors["predictions"].numpy(), splits["test"][1])
    assert recalls.min() > 0.4 and recalls.mean() > 0.75


@pytest.mark.parametrize(
    ("chromosome", "expected"),
    [
        ("scratch,32,16,4,0/16,1,0,1,3/32,2,0,1,3", 1.0),
        ("mobilenetv3_small_050,32,16,8,0/8,2,0,1,8/16,2,0,1,8", 0.4),
        ("mobilenetv3_small_050,32", 0.4 / 5.78**0.5),
    ],
)
def test_the_fine_tuning_rate_falls_with_the_square_root_of_the_parameter_count(chromosome, expected):
    space = make_space(Settings.model_validate({"space": {"kind": "mobile"}}), Shape(32, 32, 3), 10)
    network = space.decode_chromosome(space.parse_chromosome(chromosome))
    assert compute_fine_tune_factor(Recipe(steps=1, fine_tune_factor=0.4), network) == pytest.approx(expected, rel=0.01)
