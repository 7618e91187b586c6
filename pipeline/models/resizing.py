"""Resizing of image batches to a network's input resolution."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate


def resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize N x H x W x C `images` to the height and width of `size`. uint8 is kept only on the CPU."""
    if tuple(images.shape[1:3]) == tuple(size[:2]):
        return images
    if images.dtype == torch.uint8 and not images.is_cpu:
        images = images.float()
    return interpolate(images.permute(0, 3, 1, 2), list(size[:2]), mode="bilinear", antialias=True).permute(0, 2, 3, 1)
