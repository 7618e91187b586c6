from random import Random

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from pipeline.architecture import lower_architecture
from pipeline.models.bank import Bank
from pipeline.models.parameters import build_module, get_named_views
from pipeline.settings import Recipe, SettingsOverrides
from pipeline.spaces import make_space
from pipeline.spaces.constrained import ConstrainedSpace
from pipeline.training.batches import BatchLoader
from pipeline.training.trainer import Trainer

CPU = torch.device("cpu")
RECIPE = Recipe(steps=1, clip=None, label_smoothing=0)


def make_bank_setup(text):
    settings = SettingsOverrides.read(set=f"precision=fp32 budget.macs=none {text}").resolve_settings("cpu")
    random = np.random.default_rng(0)
    split = random.integers(0, 256, (8, 8, 8, 3), np.uint8), random.integers(0, 4, 8)
    trainer = Trainer(BatchLoader({"train": split}, [128] * 3, [64] * 3, CPU), settings)
    return make_space(settings, (8, 8, 3), 4), trainer, Bank(0, "he", CPU), settings


def run_step(trainer, bank, child):
    bank.allocate_entries([child])
    return trainer.run_step(bank, child, *trainer.batches.load_training_batch(0, 0, RECIPE, False), RECIPE, 0.1).loss


def get_parameters(bank, child):
    return {
        name: view
        for name, view in get_named_views(child, *bank.read_parameters(child)).items()
        if "running" not in name
    }


def test_a_child_inherits_exactly_the_entries_that_it_shares():
    space, trainer, bank, _ = make_bank_setup("space.kind=ops space.depth=3 space.growth=4")
    parent, child = space.decode_chromosome((5, 1, 7)), space.decode_chromosome((5, 3, 7))
    bank.allocate_entries([parent, child])
    before = get_parameters(bank, child)
    run_step(trainer, bank, parent)
    trained, after = get_parameters(bank, parent), get_parameters(bank, child)
    assert {name for name in after if name not in trained} == {name for name in after if "layer2_op3" in name} != set()
    for name, value in after.items():
        assert value.equal(trained.get(name, before[name])), name
        assert value.equal(before[name]) == (name not in trained), name


def test_entries_are_created_on_first_use():
    space, _, bank, _ = make_bank_setup("space.kind=ops space.depth=1")
    bank.allocate_entries([space.decode_chromosome((5,))])
    assert any("op5" in name for name in bank.get_entries()) and not any("op3" in name for name in bank.get_entries())


@pytest.mark.parametrize("kind", ["ops", "wired", "elastic"])
def test_a_step_on_a_slice_is_a_stand_alone_step_and_no_other_weight_changes(kind):
    space, trainer, bank, settings = make_bank_setup(f"space.kind={kind} space.depth=3")
    constrained_space, random = ConstrainedSpace(space, settings.budget, settings.objective, None), Random(0)
    children = [space.decode_chromosome(constrained_space.sample(random)) for _ in range(5)]
    for child in children:
        run_step(trainer, bank, child)
    for child in children:
        network = build_module(child, *bank.read_parameters(child)).train()
        optimizer = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=RECIPE.weight_decay, nesterov=True)
        momenta = get_named_views(child, bank.read_rows(child)[1], bank.read_parameters(child)[1])
        for name, parameter in network.named_parameters():
            optimizer.state[parameter]["momentum_buffer"] = momenta[name]
        images, labels = trainer.batches.load_training_batch(0, 0, RECIPE, False)
        expected = cross_entropy(network(images.permute(0, 3, 1, 2)), labels)
        expected.backward()
        optimizer.step()
        before = bank.values.clone()
        torch.testing.assert_close(run_step(trainer, bank, child), expected.detach())
        torch.testing.assert_close(get_parameters(bank, child), dict(network.named_parameters()), atol=1e-4, rtol=1e-4)
        unused = torch.ones(len(bank.weights), dtype=torch.bool).index_fill(0, bank.get_indices(child), False)
        assert before[1, unused].abs().sum() > 0  # momentum that would have moved them
        assert bank.values[:, unused].equal(before[:, unused])
        assert len(bank.get_indices(child).unique()) == sum(unit.param_count for unit in lower_architecture(child))


def test_a_channel_keeps_its_meaning_when_an_earlier_layer_is_dropped_or_a_block_narrows():
    space, trainer, bank, _ = make_bank_setup("space.blocks=1 space.depth=3")
    narrow, full = space.decode_chromosome((4, 2, 0, 5, 5)), space.decode_chromosome((8, 2, 5, 5, 5))
    run_step(trainer, bank, narrow)
    name = "block1_layer3_bottleneck.operator.weight"
    before = get_parameters(bank, narrow)[name]
    bank.allocate_entries([full])  # widens the entries
    assert get_parameters(bank, narrow)[name].equal(before)
    columns = [*range(8), *range(24, 28)]  # half of the stem's 16, none of layer 1's 8, half of layer 2's 8
    assert get_parameters(bank, full)[name][:8, columns].equal(before)


def test_a_step_that_is_not_finite_changes_nothing():
    space, trainer, bank, _ = make_bank_setup("space.kind=ops space.depth=2 space.growth=4")
    child = space.decode_chromosome((5, 6))
    run_step(trainer, bank, child)
    before = bank.values.clone()
    images, labels = trainer.batches.load_training_batch(0, 0, RECIPE, False)
    assert trainer.run_step(bank, child, images * torch.inf, labels, RECIPE, 0.1).loss.isnan()
    assert bank.values.equal(before)
