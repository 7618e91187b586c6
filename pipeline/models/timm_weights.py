"""Conversion of a timm state dict to the unit names of a backbone, with its channels sorted by importance."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pipeline.architecture import lower_architecture
from pipeline.architecture.mobile import (
    EXPAND,
    PROJECT,
    MobileArchitecture,
    MobileLayer,
    get_layer_name,
    get_unit_prefix,
)
from pipeline.models.module import BATCH_NORM_EPSILON

BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")
WEIGHT_RMS = 0.4  # of each convolution before a BN; timm's files range from 0.04 to 10
V4_NAMES = {"start": "dw_start", EXPAND: "pw_exp", "depthwise": "dw_mid", PROJECT: "pw_proj"}


def _list_layer_modules(layer: MobileLayer, block_path: str, is_v4: bool) -> list[tuple[str, str]]:
    """Return timm's paths of the convolution and the BN for each of `layer.convolutions`."""
    path = f"{block_path}.{layer.position - 1}"
    if layer.convolutions[0].name == EXPAND and layer.convolutions[0].kernel > 1:  # two layers in timm
        return [(f"{block_path}.{index}.conv", f"{block_path}.{index}.bn1") for index in range(2)]
    if is_v4:
        return [(f"{path}.{V4_NAMES[c.name]}.conv", f"{path}.{V4_NAMES[c.name]}.bn") for c in layer.convolutions]
    names = ("conv_pw", "conv_dw", "conv_pwl") if layer.expansion_width else ("conv_dw", "conv_pw")
    return [(f"{path}.{name}", f"{path}.bn{number}") for number, name in enumerate(names, 1)]


def _list_modules(backbone: MobileArchitecture) -> Iterator[tuple[str, str, str]]:
    """Yield the name of each unit with weights, and timm's paths of its convolution and BN."""
    yield "stem", "conv_stem", "bn1"
    for index, layers in enumerate(backbone.blocks):
        for layer in layers:
            modules = _list_layer_modules(layer, f"blocks.{index}", "v4" in str(backbone.backbone))
            for conv, paths in zip(layer.convolutions, modules, strict=True):
                name = f"{get_layer_name(index, layer)}_{conv.name}"
                yield name, *paths
                if conv.squeeze_width:
                    yield f"{name}_reduce", f"blocks.{index}.{layer.position - 1}.se.conv_reduce", ""
                    yield f"{name}_excite", f"blocks.{index}.{layer.position - 1}.se.conv_expand", ""
    if backbone.hidden:
        yield "head", f"blocks.{len(backbone.blocks)}.0.conv", f"blocks.{len(backbone.blocks)}.0.bn1"
        yield "hidden", "conv_head", "norm_head"
    else:
        yield "head", "conv_head", "bn2"


def convert_state_dict(backbone: MobileArchitecture, state: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """Return the tensors by `UNIT.PARAMETER`, or None unless `state` has every parameter in the expected shape."""
    prefix = get_unit_prefix(backbone.backbone)
    tensors: dict[str, Tensor] = {}
    for name, conv_path, norm_path in _list_modules(backbone):
        keys = {f"operator.{key}": f"{conv_path}.{key}" for key in ("weight", "bias")}
        keys |= {f"output_norm.{key}": f"{norm_path}.{key}" for key in BATCH_NORM_TENSORS}
        tensors |= {f"{prefix}{name}.{ours}": state[key].float() for ours, key in keys.items() if key in state}
    for unit in lower_architecture(backbone)[:-1]:
        for parameter, shape in unit.parameters.items():
            if getattr(tensors.get(f"{unit.name}.{parameter}"), "shape", None) != shape:
                return None
    for index, layers in enumerate(backbone.blocks):
        for layer in (layer for layer in layers if layer.expansion_width):
            name = prefix + get_layer_name(index, layer)
            producers = [f"{name}_{unit}" for unit in ("depthwise_excite", EXPAND, "depthwise")]
            _sort_channels(tensors, producers, [f"{name}_{PROJECT}", f"{name}_depthwise_reduce"])
    # The last features are ranked by the original classifier, if the file has one.
    names = [f"{prefix}{conv.name}" for conv in backbone.head + backbone.hidden]
    if "classifier.weight" in state:
        tensors["classifier.operator.weight"] = state["classifier.weight"].float()
    for producer, consumer in zip(names, [*names[1:], "classifier"], strict=True):
        _sort_channels(tensors, [producer], [consumer])
    tensors.pop("classifier.operator.weight", None)
    for unit in lower_architecture(backbone):
        if unit.output_norm:
            _normalize_weight(tensors, unit.name)
    return tensors


def _normalize_weight(tensors: dict[str, Tensor], name: str) -> None:
    """Scale the convolution of the unit `name` to `WEIGHT_RMS`, and its BN statistics to match.

    The function does not change. Adam's step does not depend on the scale, so one learning rate then suits all files.
    """
    factor = WEIGHT_RMS / (tensors[f"{name}.operator.weight"].square().mean().sqrt().item() or WEIGHT_RMS)
    tensors[f"{name}.operator.weight"] = tensors[f"{name}.operator.weight"] * factor
    if (mean := f"{name}.output_norm.running_mean") in tensors:
        tensors[mean] = tensors[mean] * factor
    if (variance := f"{name}.output_norm.running_var") in tensors:
        tensors[variance] = (tensors[variance] + BATCH_NORM_EPSILON) * factor**2 - BATCH_NORM_EPSILON


def _sort_channels(tensors: dict[str, Tensor], producers: list[str], consumers: list[str]) -> None:
    """Permute the output channels of `producers` and the input channels of `consumers`. Absent units are skipped.

    A channel's importance is the scale of the last producer times the norm of its weights in the first consumer.
    """
    consumer_keys = [key for name in consumers if (key := f"{name}.operator.weight") in tensors]
    if not consumer_keys:
        return
    weight = tensors[consumer_keys[0]].flatten(1)
    if (variance := tensors.get(f"{consumers[0]}.output_norm.running_var")) is not None:
        gains = tensors[f"{consumers[0]}.output_norm.weight"] / (variance + BATCH_NORM_EPSILON).sqrt()
        weight = weight * gains[:, None]
    last = [name for name in producers if f"{name}.operator.weight" in tensors][-1]
    scale = tensors.get(f"{last}.output_norm.weight", tensors[f"{last}.operator.weight"].flatten(1).norm(dim=1))
    order = torch.argsort(scale.abs() * weight.norm(dim=0), descending=True, stable=True)
    for key in [key for key in tensors if key.partition(".")[0] in producers]:
        tensors[key] = tensors[key][order]
    for key in consumer_keys:
        tensors[key] = tensors[key][:, order]
