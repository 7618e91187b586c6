"""Loading of pretrained backbones from the Hugging Face Hub or from local safetensors files."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
from torch import Tensor

from pipeline.architecture.backbones import BACKBONES
from pipeline.errors import InputError
from pipeline.models.timm_weights import convert_state_dict
from pipeline.records.pretrained import BackboneSource, PretrainedWeights
from pipeline.runtime.console import print_status

AUTO_NAMES = (
    "mobilenetv3_small_050.lamb_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv2_100.ra_in1k",
    "mobilenetv4_conv_small.e2400_r224_in1k",
)
DEFAULT_NAMES = {
    name.partition(".")[0]: name
    for name in (*AUTO_NAMES, "mobilenetv3_small_075.lamb_in1k", "mobilenetv3_large_100.ra_in1k")
}
MAX_FILE_BYTES = 200_000_000


class DownloadError(InputError):
    """Weights are not in the local cache, and the Hub does not provide them."""


def _download_backbone(name: str) -> tuple[Path, BackboneSource]:
    """Files in the local cache are used without a request."""
    from huggingface_hub import ModelCard, hf_hub_download, try_to_load_from_cache

    repository = f"timm/{name}"
    try:
        weights, card = (
            Path(
                cached
                if isinstance(cached := try_to_load_from_cache(repository, file), str)
                else hf_hub_download(repository, file)
            )
            for file in ("model.safetensors", "README.md")
        )
    except (OSError, ValueError) as error:
        raise DownloadError(f"{name} could not be downloaded from huggingface.co ({type(error).__name__}).") from None
    return weights, BackboneSource(name=name, license=ModelCard.load(card).data.get("license") or "unknown")


def _load_backbone(name: str) -> tuple[str, BackboneSource, dict[str, Tensor]]:
    if name.endswith(".safetensors"):
        path = Path(name).expanduser()
        source = BackboneSource(name=path.name, license="unknown")
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"space.pretrained: {name} is not a file of at most {MAX_FILE_BYTES:,} bytes.")
    elif (timm_name := name.removeprefix("timm/")).partition(".")[0] in BACKBONES:
        path, source = _download_backbone(DEFAULT_NAMES.get(timm_name, timm_name))
    else:
        raise InputError(
            f"space.pretrained: {name!r} is neither a .safetensors file nor one of {', '.join(BACKBONES)}."
        )
    try:
        state = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"space.pretrained: {name} is not a safetensors file ({error}).") from None
    for backbone, architecture in BACKBONES.items():
        if tensors := convert_state_dict(architecture, state):
            return backbone, source, tensors
    raise InputError(f"space.pretrained: {name} has the timm weights of none of {', '.join(BACKBONES)}.")


def _adapt_stem(weight: Tensor, channel_count: int) -> Tensor:
    """Return an RGB stem for other channels. On an image whose channels are all equal, its output is unchanged."""
    if channel_count == 3:
        return weight
    return weight.sum(1, keepdim=True).repeat(1, channel_count, 1, 1) / channel_count


def load_pretrained_weights(
    names: Sequence[str] | str, channel_count: int, existing: PretrainedWeights | None = None
) -> PretrainedWeights:
    """Load the backbones of `space.pretrained`. For `auto`, use `existing` if given, and skip failed downloads."""
    weights, skipped = PretrainedWeights(), []
    if names == "auto" and existing:
        return existing
    for name in AUTO_NAMES if names == "auto" else () if names == "none" else names:
        try:
            backbone, source, tensors = _load_backbone(name)
        except DownloadError:
            if names != "auto":
                raise
            skipped.append(name)
            continue
        if backbone in weights.sources:
            raise InputError(f"space.pretrained lists two sets of weights for {backbone}. A search can use one.")
        stem = f"{backbone}_stem.operator.weight"
        weights.sources[backbone] = source
        weights.tensors |= {key: tensor for key, tensor in tensors.items() if ".running_" not in key}
        weights.tensors[stem] = _adapt_stem(tensors[stem], channel_count)
    if skipped:
        outcome = "Continuing without them." if weights.sources else "Searching from scratch."
        print_status(f"Pretrained weights could not be downloaded from huggingface.co: {', '.join(skipped)}. {outcome}")
    return weights
