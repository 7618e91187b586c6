"""Applying transforms to a batch, on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

LUMA_WEIGHTS = 0.299, 0.587, 0.114  # ITU-R BT.601


def _get_pixel_centres(side: int, device: torch.device) -> Tensor:
    return torch.linspace(1 / side - 1, 1 - 1 / side, side, device=device)


def warp_images(images: Tensor, matrices: Tensor, saturation: Tensor, curves: Tensor, size: Sequence[int]) -> Tensor:
    """Sample N x H x W x C `images` bilinearly at `size`, saturate RGB, and look the rounded levels up in `curves`.

    Points outside an image become 0.
    """
    rows, columns = (_get_pixel_centres(side, images.device) for side in size[:2])
    by_column, by_row, offset = matrices[:, None, None].unbind(-1)
    grid = torch.addcmul(offset + by_column * columns[:, None], by_row, rows[:, None, None])
    values = grid_sample(images.permute(0, 3, 1, 2).float(), grid, padding_mode="border", align_corners=False)
    if images.shape[3] == len(LUMA_WEIGHTS):
        red, green, blue = (values[:, channel, None] * weight for channel, weight in enumerate(LUMA_WEIGHTS))
        values = (red + green + blue).lerp(values, saturation[:, None, None, None])
    levels = values.round_().clamp_(0, curves.shape[2] - 1).long()
    looked_up = curves.gather(2, levels.flatten(2)).view(levels.shape).permute(0, 2, 3, 1)
    return looked_up.contiguous().masked_fill_(grid.abs().amax(3, keepdim=True) > 1, 0)


def cut_out_squares(images: Tensor, centres: Tensor, side_fraction: float) -> None:
    """Set a square around each of `centres` to 0."""
    rows, columns = (
        (_get_pixel_centres(side, images.device) - centre[:, None]).abs() < side_fraction
        for side, centre in zip(images.shape[1:3], centres.flip(1).T, strict=True)
    )
    images.flatten(2).masked_fill_(rows[:, :, None] & columns.repeat_interleave(images.shape[3], 1)[:, None], 0)
