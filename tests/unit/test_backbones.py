"""The import of timm's weights."""

import huggingface_hub
import pytest
import safetensors.torch
import torch
from torch.utils.flop_counter import FlopCounterMode

from pipeline.architecture import Shape, count_macs, count_params
from pipeline.architecture.backbones import BACKBONES
from pipeline.errors import InputError
from pipeline.models.bank import Bank
from pipeline.models.module import Network
from pipeline.models.parameters import build_module, initialize_statistics, initialize_weights
from pipeline.models.pretrained import load_pretrained_weights
from pipeline.models.timm_weights import convert_state_dict
from pipeline.settings import SpaceSettings
from pipeline.spaces.mobile import MobileSpace
from tests.backbones import make_timm_network, write_timm_weights

SMALL = "mobilenetv3_small_050"
SPACE = MobileSpace(SpaceSettings(kind="mobile"), Shape(64, 64, 3), 10)
IMAGES = torch.randn(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def decode_text(text, space=SPACE):
    return space.decode_chromosome(space.parse_chromosome(text))


def compute_features(network, images=IMAGES):
    network.classifier.operator = torch.nn.Identity()
    return network(images)


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    return str(write_timm_weights(SMALL, tmp_path_factory.mktemp("weights")))


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))


@pytest.mark.parametrize("name", BACKBONES)
@torch.no_grad()
def test_a_whole_backbone_has_the_features_and_costs_of_timm(name):
    expected, architecture = make_timm_network(name), decode_text(f"{name},64")
    network = Network(architecture).eval()
    network.load_state_dict(network.state_dict() | convert_state_dict(BACKBONES[name], expected.state_dict()))
    expected_features = expected.forward_head(expected.forward_features(IMAGES), pre_logits=True)
    assert expected_features.std(0).mean() > 0.01
    torch.testing.assert_close(  # the import permutes the channels
        compute_features(network).sort().values, expected_features.sort().values, atol=1e-4, rtol=1e-4
    )
    with FlopCounterMode(display=False) as counter:
        expected(IMAGES[:1])
    assert count_macs(architecture) == counter.get_total_flops() // 2
    assert count_params(architecture) == sum(parameter.numel() for parameter in expected.parameters())


@torch.no_grad()
def test_a_sliced_child_computes_the_backbone_with_its_least_important_channels_removed(weights_path):
    pretrained = load_pretrained_weights([weights_path], 3).tensors
    blocks = "/8,2,0,1,8/16,2,0,1,{0},1,8/24,2,0,1,8,{1},1,{0}"
    child, parent = (decode_text(f"{SMALL},64,16,8,0{blocks.format(*genes)}") for genes in ((4, "0,8"), (8, "1,8")))
    bank = Bank(0, "he", torch.device("cpu"))
    bank.pretrained = pretrained
    bank.allocate_entries([child])
    expected = build_module(parent, initialize_weights(parent, "he", 0, pretrained), initialize_statistics(parent))
    for layer, kept_count in ("block2_layer1", 24), ("block3_layer3", 72):
        norm = expected.get_submodule(f"{SMALL}_{layer}_depthwise.output_norm")
        norm.weight[kept_count:] = norm.bias[kept_count:] = 0
    for parameter in expected.get_submodule(f"{SMALL}_block3_layer2_project.output_norm").parameters():
        parameter.zero_()
    actual = build_module(child, *bank.read_parameters(child))
    torch.testing.assert_close(
        compute_features(actual.train()), compute_features(expected.train()), atol=1e-4, rtol=1e-4
    )


def test_imported_weights_do_not_depend_on_the_scale_of_a_convolution_before_a_batch_norm():
    state = dict(make_timm_network(SMALL).state_dict())
    scaled_state = state | {"conv_stem.weight": 25 * state["conv_stem.weight"]}
    key = f"{SMALL}_stem.operator.weight"
    torch.testing.assert_close(*(convert_state_dict(BACKBONES[SMALL], each)[key] for each in (state, scaled_state)))


def test_channels_with_no_influence_are_sorted_last():
    state = dict(make_timm_network(SMALL).state_dict())
    state["blocks.1.0.bn2.weight"] = state["blocks.1.0.bn2.weight"] * (torch.arange(40) % 2)
    scales = convert_state_dict(BACKBONES[SMALL], state)[f"{SMALL}_block2_layer1_depthwise.output_norm.weight"]
    assert scales[:20].all() and not scales[20:].any()


@pytest.mark.parametrize("channel_count", [1, 2, 4])
def test_the_stem_treats_equal_channels_as_a_grey_rgb_image(weights_path, channel_count):
    outputs = (
        torch.conv2d(
            IMAGES[:, :1].expand(-1, count, -1, -1),
            load_pretrained_weights([weights_path], count).tensors[f"{SMALL}_stem.operator.weight"],
        )
        for count in (3, channel_count)
    )
    torch.testing.assert_close(*outputs)


def test_auto_without_a_network_reports_once_and_loads_nothing(offline, capsys):
    assert load_pretrained_weights("auto", 3).sources == {}
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("Searching from scratch.")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{SMALL}.lamb_in1k", "could not be downloaded"),
        ("resnet18.a1_in1k", "neither a .safetensors file nor one of mobilenetv3"),
        ("absent.safetensors", "is not a file"),
        ("text.safetensors", "is not a safetensors file"),
        ("other.safetensors", "weights of none of"),
    ],
)
def test_unusable_named_weights_are_refused(name, message, offline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.safetensors").write_text("not tensors")
    safetensors.torch.save_file({"conv_stem.weight": torch.zeros(16, 3, 3, 3)}, "other.safetensors")
    with pytest.raises(InputError, match=message):
        load_pretrained_weights([name], 3)
