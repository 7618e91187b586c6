from random import Random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pipeline import steps
from pipeline.architecture import Shape, count_macs, count_params, get_backbone
from pipeline.architecture.backbones import BACKBONES
from pipeline.errors import InputError
from pipeline.evolution import Observation, make_strategy
from pipeline.models.module import Network
from pipeline.settings import Budget, Objective, SearchSettings, SettingsOverrides, SpaceSettings
from pipeline.spaces.constrained import ConstrainedSpace
from pipeline.spaces.mobile import MobileSpace
from pipeline.steps._compute import ComputeConfig

SETTINGS = SpaceSettings(kind="mobile", backbones=tuple(BACKBONES))


def constrain_space(image=(192, 192, 3), settings=SETTINGS, **budget):
    return ConstrainedSpace(MobileSpace(settings, Shape(*image), 5), Budget(**budget), Objective(), None)


@pytest.mark.parametrize("image", [(8, 8, 1), (21, 34, 2), (32, 32, 3)])
@pytest.mark.parametrize("backbones", [(), tuple(BACKBONES)])
def test_costs_equal_those_of_the_module(image, backbones):
    space, random = MobileSpace(SpaceSettings(kind="mobile", backbones=backbones), Shape(*image), 5), Random(0)
    for _ in range(3):
        architecture = space.decode_chromosome(space.sample_chromosome(random))
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            network = Network(architecture).eval()
            assert network(torch.zeros(1, *architecture.image).permute(0, 3, 1, 2)).shape == (1, 5)
        assert count_macs(architecture) == counter.get_total_flops() // 2
        assert count_params(architecture) == sum(parameter.numel() for parameter in network.parameters())


def test_canonical_chromosomes_round_trip_through_text():
    space, random = constrain_space().space, Random(0)
    for _ in range(200):
        raw = tuple(random.choice(gene.choices) for gene in space.genes)
        canonical = space.canonicalize_chromosome(raw)
        assert space.canonicalize_chromosome(canonical) == canonical
        assert all(value in gene.choices for gene, value in zip(space.genes, canonical, strict=True))
        assert space.parse_chromosome(space.format_chromosome(canonical)) == canonical


def test_a_mutation_that_changes_the_chromosome_changes_the_network():
    space, random = constrain_space().space, Random(1)
    for _ in range(300):
        parent, index = space.sample_chromosome(random), random.randrange(len(space.genes))
        raw = (*parent[:index], random.choice(space.genes[index].choices), *parent[index + 1 :])
        mutant = space.canonicalize_chromosome(raw)
        if mutant != parent and not space.genes[index].name.split(".")[-1].startswith(("exp", "head")):  # these round
            assert space.decode_chromosome(mutant) != space.decode_chromosome(parent)


def test_founders_cover_every_backbone_and_scratch_at_the_largest_resolution():
    space = constrain_space(macs=15_000_000)
    texts = list(map(space.space.format_chromosome, space.founders))
    assert "mobilenetv3_small_050,160" in texts
    assert {text.partition(",")[0] for text in texts} == {"scratch", *BACKBONES}
    assert all(map(space.is_within_budget, space.founders))


def test_without_backbones_the_founders_start_with_two_blocks_and_then_three():
    space = constrain_space((32, 32, 3), SpaceSettings(kind="mobile", backbones=()), macs=15_000_000)
    assert list(map(space.space.format_chromosome, space.founders[:2])) == [
        "scratch,32,24,4,0/32,2,0,1,3,1,3,1,3/64,2,0,4,3,4,3,4,3,4,3,4,3,4,3",
        "scratch,32,16,4,0/16,1,0,1,3,1,3/32,2,0,1,3,1,3,1,3/64,2,0,1,3,1,3,1,3",
    ]


@pytest.mark.parametrize("image", [(8, 8, 1), (32, 32, 3), (192, 192, 3)])
def test_regular_scratch_networks_are_in_order_of_cost(image):
    space = MobileSpace(SpaceSettings(kind="mobile", backbones=()), Shape(*image), 5)
    for sequence in space.list_regular_chromosomes():
        for count_cost in count_macs, count_params:
            costs = [count_cost(space.decode_chromosome(chromosome)) for chromosome in sequence]
            assert costs == sorted(costs)


def test_a_parameter_budget_below_every_whole_backbone_still_has_pretrained_founders():
    space = constrain_space(macs=15_000_000, params=100_000)
    networks = list(map(space.space.decode_chromosome, space.founders))
    assert any(map(get_backbone, networks)) and max(map(count_params, networks)) <= 100_000


def test_a_cut_with_too_many_parameters_drops_its_widest_residual_layers():
    space = constrain_space(macs=15_000_000, params=100_000)
    expected = "mobilenetv3_small_100,160,16,8,0/16,2,0,1,8/24,2,0,1,8,1,8/40,2,0,1,8/48,1,0,1,8,1,8"
    assert expected in map(space.space.format_chromosome, space.founders)


@pytest.mark.parametrize("strategy", ["guided", "regularized", "genetic", "random"])
def test_every_strategy_proposes_canonical_children_within_the_budget(strategy):
    space = constrain_space(
        settings=SETTINGS.model_copy(update={"backbones": ("mobilenetv3_small_050",)}), macs=5_000_000
    )
    search = make_strategy(SearchSettings(steps=1, strategy=strategy, population=4, newcomers=1), space, 0)
    for generation in range(2):
        chromosomes = [proposal.chromosome for proposal in search.ask(4)]
        assert len(chromosomes) == 4 and all(map(space.is_within_budget, chromosomes))
        assert list(map(space.space.canonicalize_chromosome, chromosomes)) == chromosomes
        search.tell([Observation(4 * generation + i, genes, i / 10) for i, genes in enumerate(chromosomes)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mobilenetv9,64", "starts with one of"),
        ("scratch,32", "write RESOLUTION"),
        ("mobilenetv2_100,9999", "resolution is 9999"),
        ("scratch,32,16,0,0/16,1,0,9,4/16,1,0,1,4", "b1.op1 is 9"),
        ("mobilenetv2_100,64,8,0,0/16,1,0,1,8/24,2,0,1,8", "Did you mean mobilenetv2_100,64,32,0,0/16"),
    ],
)
def test_an_invalid_chromosome_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        steps.describe(chromosome=text)


def test_describe_lists_each_layer_of_a_backbone():
    result = steps.describe(chromosome="mobilenetv3_small_050,160")
    assert (result["space"], len(result["layers"])) == ("mobile", 14)
    assert result["layers"][5].items() >= {"operation": "5x5 dw SE", "bottleneck": 144, "merge": "add"}.items()


@pytest.mark.parametrize("text", ["space.growth=4,8", "space.depth=3", "space.kind=ops"])
@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_settings_of_a_dense_space_select_its_profile(profile, text):
    expected = SettingsOverrides.read(f"{profile}-elastic", text).resolve_settings("demo")
    assert SettingsOverrides.read(set=text).resolve_settings(profile) == expected
    assert SettingsOverrides.read(profile, text).resolve_settings("demo") == expected


@pytest.mark.parametrize("text", ["space.kind=mobile space.growth=4", "space.kind=ops space.resolutions=32"])
def test_a_setting_of_another_space_is_refused(text):
    with pytest.raises(InputError, match="does not apply to the"):
        SettingsOverrides.read(set=text).resolve_settings("cpu")


@pytest.mark.parametrize(
    ("device", "text", "kind"),
    [
        ("cpu", None, "mobile"),
        ("cuda", None, "elastic"),
        ("cuda", "space.pretrained=auto", "mobile"),
        ("cuda", "space.kind=ops", "ops"),
    ],
)
def test_the_mobile_space_is_the_default_only_where_it_has_run(device, text, kind):
    compute, overrides = ComputeConfig("cpu", None, None), SettingsOverrides.read(set=text)
    compute.device = torch.device(device)
    assert overrides.resolve_settings(compute.get_default_profile("photos", overrides)).space.kind == kind
