"""The `Engine` protocol: run one architecture on flat weights."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from pipeline.engines.prefix_cache import PrefixCache


class SharedImages(NamedTuple):
    """A batch on which many networks run. An engine may take their first layers from `cache`, and skip `load`."""

    key: str  # identifies the batch within `cache`
    shape: tuple[int, ...]
    load: Callable[[], Tensor]
    cache: PrefixCache


Images = Tensor | SharedImages


def load_images(images: Images) -> Tensor:
    pixels = images.load() if isinstance(images, SharedImages) else images
    if pixels.shape != images.shape:
        raise ValueError(f"The loaded images have the shape {tuple(pixels.shape)}, not {images.shape}.")
    return pixels


class Engine(Protocol):
    """`weights` and `statistics` are laid out as in `models.parameters`. `images` are normalised fp32, N x H x W x C.

    Engines may share working memory: `backward` must follow its own `forward` with no other call between them.
    """

    def forward(self, weights: Tensor, statistics: Tensor, images: Tensor, momentum: float) -> Tensor:
        """Return the logits in training mode, and update the running `statistics` in place with `momentum`."""

    def backward(self, logit_gradient: Tensor) -> Tensor:
        """Return the gradient of the `weights` that the last `forward` received."""

    def extract_features(self, weights: Tensor, statistics: Tensor, images: Images, calibrate: bool = False) -> Tensor:
        """Return the classifier's fp32 input, N x channels, without dropout.

        With `calibrate`, BN uses the statistics of `images`, and they overwrite `statistics`.
        """

    def predict(self, weights: Tensor, statistics: Tensor, images: Images) -> Tensor:
        """Return the logits in eval mode."""
