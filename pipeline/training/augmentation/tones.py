"""The colour operations that treat each channel alone, as lookup tables."""

import torch
from torch import Tensor

from pipeline.training.augmentation.transforms import Transforms

LEVEL_COUNT = 256
HISTOGRAM_SIDE = 24  # larger images are subsampled to between this side and twice this side


def _compute_cumulative_histograms(images: Tensor) -> Tensor:
    """Return the fraction of each channel's pixels at or below each level, N x C x 256."""
    row_step, column_step = (max(1, side // HISTOGRAM_SIDE) for side in images.shape[1:3])
    levels = images[:, ::row_step, ::column_step].flatten(1, 2).mT.long()
    counts = levels.new_zeros(*levels.shape[:2], LEVEL_COUNT).scatter_add_(2, levels, torch.ones_like(levels))
    cumulative = counts.cumsum(2)
    return cumulative / cumulative[:, :, -1:]  # CUDA multiplies by a scalar's reciprocal, which may not end at 1


def compute_tone_curves(images: Tensor, transforms: Transforms) -> Tensor:
    """Return the new value of each level, N x C x 256. A constant channel is neither stretched nor equalized."""
    top, cumulative = LEVEL_COUNT - 1, _compute_cumulative_histograms(images)
    _, _, _, brightness, contrast, step, threshold, autocontrast, equalize = (x[:, None, None] for x in transforms)
    levels = torch.arange(LEVEL_COUNT, dtype=torch.float32, device=images.device)
    darkest, brightest = (cumulative == 0).sum(2, keepdim=True), (cumulative < 1).sum(2, keepdim=True)
    darkest_fraction, varies = cumulative.gather(2, darkest), brightest > darkest
    mean = (1 - cumulative).sum(2, keepdim=True).mean(1, keepdim=True)
    curves = torch.where(levels < threshold, levels - levels % step, top - levels)
    curves = curves * (brightness * contrast) + mean * (1 - contrast)
    curves = torch.where(autocontrast * varies > 0, (levels - darkest) * (top / (brightest - darkest)), curves)
    curves = torch.where(
        equalize * varies > 0, (cumulative - darkest_fraction) * (top / (1 - darkest_fraction)), curves
    )
    return curves.clamp_(0, top)
