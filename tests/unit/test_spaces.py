import itertools
import re
from random import Random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pipeline.architecture import Shape, UnitRole, count_block_macs, count_macs, count_params, lower_architecture
from pipeline.architecture.summary import format_layer_table, summarize_layers
from pipeline.errors import InputError
from pipeline.models.module import Network
from pipeline.settings import Budget, SettingsOverrides
from pipeline.settings.files import PROFILES
from pipeline.settings.limits import MAX_MACS, MAX_PARAM_COUNT
from pipeline.spaces import make_space
from pipeline.spaces.constrained import COST_COUNTERS, ConstrainedSpace
from pipeline.spaces.densenet import make_densenet, make_densenet_grid, resolve_space_defaults
from pipeline.spaces.limits import check_space_size, count_max_bank_params
from pipeline.spaces.wired import Wiring
from pipeline.steps import describe

KINDS = ["ops", "wired", "elastic"]
CIFAR = Shape(32, 32, 3)


def make_constrained_space(text, image=CIFAR, classes=10, latency_function=None):
    settings = SettingsOverrides.read(set=text if "budget" in text else f"budget.macs=none {text}").resolve_settings(
        "cpu-elastic"
    )
    return ConstrainedSpace(make_space(settings, image, classes), settings.budget, settings.objective, latency_function)


def measure_module_costs(architecture):
    network = Network(architecture).eval()
    height, width, channels = architecture.image
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        assert network(torch.ones(1, channels, height, width)).shape == (1, architecture.classes)
    return sum(parameter.numel() for parameter in network.parameters()), counter.get_total_flops() // 2


@pytest.mark.parametrize(
    ("chromosome", "growth", "classes", "expected"),
    [
        ((5,) * 16, 12, 10, (769_162, 287_929_692)),
        ((5,) * 16, 12, 100, (800_032, 287_960_472)),
        ((5,) * 6, 48, 10, (2_733_130, 1_149_867_168)),
        ((1, 2, 3, 4, 5, 6, 7, 8, 1, 3, 5, 7), 16, 10, (722_090, 271_977_840)),
    ],
)
def test_computed_and_measured_costs_equal_the_known_values(chromosome, growth, classes, expected):
    architecture = make_constrained_space(
        f"space.kind=ops space.growth={growth}", classes=classes
    ).space.decode_chromosome(chromosome)
    assert (count_params(architecture), count_macs(architecture)) == measure_module_costs(architecture) == expected


def test_the_elastic_space_contains_densenet():
    assert make_constrained_space("").space.decode_chromosome((12, 4, *[5] * 16) * 3) == make_densenet(
        16, 12, CIFAR, 10
    )


def test_the_2019_papers_example_decodes_to_its_layer():
    space = make_constrained_space("space.kind=wired").space
    assert len(space.genes) == 162
    chromosome = space.split_genes("0100110" * 12 + "1" * 78)
    assert space.decode_wirings(chromosome)[0] == Wiring(kernel=3, filters=12, compression=1, stride=1, inputs=(0,))
    assert (len(space.decode_proxy(chromosome).blocks), len(space.decode_chromosome(chromosome).blocks)) == (1, 3)


def test_infeasible_wiring_reports_the_reason():
    space = make_constrained_space("space.kind=wired space.depth=2").space
    assert space.find_infeasibility(space.split_genes("0100110 0100110 1 00")) == "layer 2 has no input"
    assert "meets a 1x1 map" in space.find_infeasibility(space.split_genes("0100111 0100111 1 01"))
    assert space.find_infeasibility(space.split_genes("0100111 0100110 1 01")) is None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(8))
def test_a_sampled_chromosome_round_trips_to_a_module_with_the_computed_costs(kind, seed):
    random = Random(seed)
    genes = (
        "space.kernels=1,3,5,7,average,maximum" if kind == "wired" else "space.operations=1,2,3,4,5,6,7,8,9,10,11,12"
    )
    constrained = make_constrained_space(
        f"space.kind={kind} space.depth={random.randint(1, 4)} space.blocks={random.randint(1, 4)}"
        f" {genes if seed % 2 else ''} space.transition={random.choice(['densenet', 'paper'])}"
        f" space.activation={random.choice(['relu', 'gelu', 'none'])} space.batch_norm={seed != 3} space.dropout=0.1",
        Shape(random.choice([2, 5, 17, 32, 100]), random.choice([2, 7, 32, 200]), random.choice([1, 3])),
        random.randint(2, 20),
    )
    for _ in range(3):
        chromosome = constrained.sample(random)
        assert constrained.space.parse_chromosome(constrained.space.format_chromosome(chromosome)) == chromosome
        assert all(value in gene.choices for value, gene in zip(chromosome, constrained.genes, strict=True))
        assert (
            kind != "wired"
            or constrained.space.encode_wirings(constrained.space.decode_wirings(chromosome)) == chromosome
        )
        architecture = constrained.space.decode_chromosome(chromosome)
        assert measure_module_costs(architecture) == (count_params(architecture), count_macs(architecture))


@pytest.mark.parametrize("kind", KINDS)
def test_samples_satisfy_the_interfaces_and_the_budget(kind):
    rows = [[1], [0, 1], [1, 0, 1], [0, 1, 1, 0]]
    constrained, random = (
        make_constrained_space(f"space.kind={kind} space.interfaces={rows} budget.macs=25M budget.params=70k"),
        Random(0),
    )
    children = {constrained.sample(random) for _ in range(30)}
    assert len(children) > 10
    for architecture in map(constrained.space.decode_chromosome, children):
        assert count_macs(architecture) <= 25e6 and count_params(architecture) <= 70e3
        for layer in itertools.chain(*architecture.blocks):
            assert layer.inputs and all(rows[layer.position - 1][source] for source in layer.inputs)


@pytest.mark.parametrize("name", COST_COUNTERS)
@pytest.mark.parametrize(
    "text",
    [
        "space.kind=ops space.depth=2",
        "space.kind=wired space.depth=2 space.kernels=3,1 space.growth=36,12 space.compressions=0.5",
        "space.blocks=2 space.depth=1 space.growth=4,8 space.ratios=2,1 space.operations=4,5,6",
    ],
)
def test_an_impossible_budget_is_refused_with_the_true_minimum(text, name):
    unconstrained = make_constrained_space(text)
    chromosomes = filter(unconstrained.is_feasible, itertools.product(*(gene.choices for gene in unconstrained.genes)))
    min_cost = min(unconstrained.compute_cost(chromosome, name) for chromosome in chromosomes)
    with pytest.raises(InputError, match=f"the smallest possible is {min_cost:,}"):
        make_constrained_space(f"{text} budget.{name}={min_cost - 1}")
    tight = make_constrained_space(f"{text} budget.{name}={min_cost}")
    assert tight.compute_cost(tight.sample(Random(0)), name) == min_cost


@pytest.mark.parametrize("budget", ["macs=3M", "macs=15M", "macs=600M", "params=20k", "params=960k"])
def test_samples_from_the_default_choices_use_80_percent_of_the_budget(budget):
    settings = resolve_space_defaults(
        SettingsOverrides.read(set=f"budget.{budget}").resolve_settings("cpu-elastic"), CIFAR, 10, None
    )
    constrained, random = (
        ConstrainedSpace(make_space(settings, CIFAR, 10), settings.budget, settings.objective, None),
        Random(0),
    )
    ((name, limit),) = settings.budget.limits.items()
    assert all(0.8 * limit <= constrained.compute_cost(constrained.sample(random), name) <= limit for _ in range(8))


def test_the_founder_is_the_regular_depthwise_network_whose_blocks_share_the_budget():
    constrained = make_constrained_space("budget.macs=15M space.depth=5 space.growth=4,8,12,16,24,32")
    assert constrained.founder == (8, 2, 6, 6, 6, 6, 6, 16, 2, 6, 6, 6, 6, 6, 32, 2, 6, 6, 6, 6, 6)
    narrower, wider = ((growth, *constrained.founder[1:]) for growth in (4, 12))
    assert list(map(constrained.is_near_budget, [narrower, constrained.founder, wider])) == [False, True, False]


@pytest.mark.parametrize("seed", range(20))
def test_the_founder_is_the_deepest_valid_network_of_its_widths(seed):
    random = Random(seed)
    growths, ratios = random.sample(range(2, 20), 3), random.sample(range(1, 5), 1)
    depth, blocks, operations = random.randint(1, 4), random.randint(1, 4), [5, 6, *[0] * (seed % 2)]
    assignments = f"space.depth={depth} space.blocks={blocks} space.growth={growths} space.ratios={ratios}"
    assignments = f"{assignments} space.operations={operations}".replace(", ", ",")
    name, regular = random.choice(["macs", "params"]), (random.choice(growths), *ratios, *[6] * depth) * blocks
    limit = int(1.1 * make_constrained_space(assignments).compute_cost(regular, name))
    constrained = make_constrained_space(f"{'budget.macs=none' * (name != 'macs')} budget.{name}={limit} {assignments}")
    founder = constrained.founder
    assert all(value in gene.choices for value, gene in zip(founder, constrained.genes, strict=True))
    assert constrained.compute_cost(founder, name) <= limit
    if 0 in founder:
        deeper = tuple(6 if n % (depth + 2) == founder.index(0) else gene for n, gene in enumerate(founder))
        assert constrained.compute_cost(deeper, name) > limit


@pytest.mark.parametrize(
    "text",
    [
        "",
        "budget.macs=15M objective.macs=0.01",
        "budget.macs=15M budget.latency_ms=1000",
        "budget.macs=15M space.operations=0,1,5",
        "budget.macs=900M space.kind=ops",
    ],
)
def test_unsupported_settings_have_no_founder(text):
    assert make_constrained_space(text, latency_function=lambda _: 1.0).founder is None


def test_each_densenet_of_the_grid_is_the_widest_that_fits():
    grid = make_densenet_grid(Budget(macs=15_000_000), CIFAR, 10, None)
    assert len(grid) == 4
    assert grid[-1] == (6, 5)  # deeper ones would be thinner than DenseNet-BC-100
    for depth, growth in grid:
        assert (
            count_macs(make_densenet(depth, growth, CIFAR, 10))
            <= 15e6
            < count_macs(make_densenet(depth, growth + 1, CIFAR, 10))
        )


@pytest.mark.parametrize(
    ("chromosome", "kind"),
    [("1,2,3,4,5,6,7,8,1,3,5,7", "ops"), ("[8, 2, 5, 16, 4, 0, 24, 1, 6]", "elastic"), ("01001100100110111", "wired")],
)
def test_describe_infers_the_space_from_the_chromosome(chromosome, kind):
    result = describe(chromosome=chromosome)
    assert result["space"] == kind
    assert sum(layer["macs"] for layer in result["layers"]) == result["macs"]
    assert sum(layer["param_count"] for layer in result["layers"]) == result["param_count"]


@pytest.mark.parametrize(
    ("chromosome", "kind", "message"),
    [
        ("5,x,5", "ops", "Gene 2 of the chromosome is 'x'"),
        ("5,99", "ops", "layer 2 has operation 99"),
        ("5,0", "ops", "layer 2 has operation 0"),
        ("8,2,5,8", "elastic", "4 genes do not make 3 equal blocks"),
        ("8,2,5,9999,2,5,8,2,5", "elastic", "growth 9999"),
        ("0102", "wired", "Bit 4"),
        ("0101", "wired", "it has 4 bits"),
    ],
)
def test_an_invalid_chromosome_is_refused_with_the_reason(chromosome, kind, message):
    with pytest.raises(InputError, match=re.escape(message)):
        describe(chromosome=chromosome, set=f"space.kind={kind}")


def test_a_chromosome_that_is_valid_in_two_spaces_is_refused():
    with pytest.raises(InputError, match="is valid in two spaces"):
        describe(chromosome="8,4,5,5,8,4,5,5,8,4,5,5")
    assert describe(chromosome="8,5,5,5,8,4,5,5,8,4,5,5")["space"] == "ops"


def test_units_have_their_role_block_index_and_layer_index():
    space = make_constrained_space("space.blocks=2 space.depth=2").space
    units = lower_architecture(space.decode_chromosome((4, 1, 0, 6, 4, 1, 5, 0)))
    assert [(unit.name, unit.role, unit.block_index, unit.layer_index) for unit in units] == [
        ("stem", UnitRole.STEM, None, None),
        ("block1_layer2_bottleneck", UnitRole.BOTTLENECK, 0, 0),
        ("block1_layer2_op6a", UnitRole.OPERATION, 0, 0),
        ("block1_layer2_op6b", UnitRole.OPERATION, 0, 0),
        ("transition1", UnitRole.TRANSITION, 0, None),
        ("transition1_pool", UnitRole.TRANSITION, 0, None),
        ("block2_layer1_bottleneck", UnitRole.BOTTLENECK, 1, 0),
        ("block2_layer1_op5a", UnitRole.OPERATION, 1, 0),
        ("head", UnitRole.HEAD, None, None),
        ("classifier", UnitRole.CLASSIFIER, None, None),
    ]


def test_block_macs_exclude_the_transitions():
    first, second = 32 * 32 * (8 * 16 + 9 * 16 * 4), 16 * 16 * (6 * 16 + 9 * 16 * 4)
    assert count_block_macs(make_densenet(1, 4, CIFAR, 10, blocks=2)) == [first, second]


def test_the_layer_table_shows_outputs_before_their_alignment():
    space = make_constrained_space("space.kind=wired space.depth=2 space.blocks=1").space
    architecture = space.decode_chromosome(space.split_genes("0100111 0000110 1 11"))
    assert [line.split() for line in format_layer_table(summarize_layers(architecture)).splitlines()[1:]] == [
        ["stem", "32x32x24", "648", "663,552"],
        ["block1_layer1", "3x3", "24", "16x16x12", "3,264", "1,253,376", "0"],
        ["block1_layer2", "1x1", "36", "16x16x12", "1,872", "442,368", "0,1"],
        ["head", "1x1x48", "96", "0"],
        ["classifier", "1x1x10", "490", "480"],
    ]


def check_space_of_profile(profile, assignments="", image=CIFAR, classes=10):
    settings = SettingsOverrides.read(profile, assignments).resolve_settings("cpu")
    settings = resolve_space_defaults(settings, image, classes, None)
    space = make_space(settings, image, classes)
    check_space_size(space, settings.budget)
    return space


@pytest.mark.parametrize(
    ("profile", "assignments"),
    [*((name, "") for name in PROFILES), ("gpu", "budget.params=500M"), ("gpu", "budget.macs=200G space.blocks=4")],
)
def test_profiles_and_the_largest_budgets_are_within_the_size_limits_on_imagenet(profile, assignments):
    space = check_space_of_profile(profile, assignments, Shape(224, 224, 3), 1000)
    assert count_max_bank_params(space) < MAX_PARAM_COUNT


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        ("space.depth=64 space.blocks=8 space.growth=512", "bank .* limit is 500,000,000"),
        ("space.kind=ops space.depth=64 space.blocks=8 space.growth=512", "bank .* limit is 500,000,000"),
        ("space.kind=wired space.depth=64 space.blocks=8 space.growth=512", "bank .* limit is 500,000,000"),
        ("space.kind=wired space.depth=36 space.blocks=8", "parameters, and the limit is 500,000,000"),
        ("space.kind=ops space.depth=4 space.blocks=1 space.growth=512 space.operations=12", "MACs, and the limit"),
        ("space.kind=wired space.depth=64 space.blocks=1 space.growth=256 space.compressions=0.001", "activations"),
    ],
)
def test_an_oversized_space_is_refused_with_the_keys_to_lower(assignments, message):
    with pytest.raises(InputError, match=f"{message}.*space.depth"):
        check_space_of_profile("cpu", assignments)


@pytest.mark.parametrize("budget", ["budget.macs=100M", "budget.params=100k"])
def test_a_budget_that_excludes_the_oversized_networks_makes_a_space_valid(budget):
    space = check_space_of_profile("cpu", f"space.kind=wired space.depth=36 space.blocks=8 {budget}")
    assert max(map(count_params, space.list_largest_architectures())) > MAX_PARAM_COUNT


@pytest.mark.parametrize("kind", KINDS)
def test_the_largest_architectures_bound_every_sample(kind):
    constrained, random = make_constrained_space(f"space.kind={kind} space.depth=3"), Random(0)
    largest = list(constrained.space.list_largest_architectures())
    for _ in range(20):
        architecture = constrained.space.decode_chromosome(constrained.sample(random))
        for count in (count_params, count_macs):
            assert count(architecture) <= max(map(count, largest))


@pytest.mark.parametrize(
    ("chromosome", "assignments", "message"),
    [
        (",".join(["512,16" + ",5" * 64] * 3), "", "parameters, and the limit is 500,000,000"),
        ("12,12,12,12", "space.kind=ops space.blocks=1 space.growth=512", "MACs, and the limit is 200,000,000,000"),
        ("5," * 20_000, "", "40,000 characters, and the limit is 20,000"),
        ("01" * 20_000, "", "40,000 characters, and the limit is 20,000"),
    ],
    ids=["parameters", "macs", "length", "bit count"],
)
def test_describe_refuses_an_oversized_chromosome(chromosome, assignments, message):
    with pytest.raises(InputError, match=f"The chromosome.*{message}"):
        describe(chromosome=chromosome, set=assignments or None)


def test_the_densenet_grid_never_measures_an_oversized_network():
    measured = []
    assert make_densenet_grid(Budget(latency_ms=1000), CIFAR, 10, lambda network: measured.append(network) or 1.0)
    assert max(map(count_macs, measured)) <= MAX_MACS
