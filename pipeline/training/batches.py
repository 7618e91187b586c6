"""Batches and augmentation on the device. A batch depends on the seed and the step alone."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pipeline.data import PreparedDataset
from pipeline.engines.selection import MIN_KERNEL_PIXELS, can_run_numba
from pipeline.models.resizing import resize_images
from pipeline.settings import Recipe
from pipeline.training.augmentation.tones import LEVEL_COUNT, compute_tone_curves
from pipeline.training.augmentation.transforms import Transforms, sample_transforms
from pipeline.training.augmentation.warping import cut_out_squares, warp_images

RESIDENT_FRACTION = 0.25  # of a GPU's free memory; larger data stays in its memory map
MAX_WARP_REDUCTION = 1.6  # the warp has no antialiasing, so larger images are resized first


class BatchLoader:
    def __init__(
        self,
        splits: Mapping[str, tuple[np.ndarray, np.ndarray]],
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        *,
        mirror: bool = False,
        unbalanced: bool = False,
    ) -> None:
        """A split is uint8 images, N x H x W x C, and their labels."""
        self.device, self.mirror, self.unbalanced = device, mirror, unbalanced
        self.use_kernel = can_run_numba(device)
        self.labels = {name: torch.tensor(labels, device=device) for name, (_, labels) in splits.items()}
        self.pixels: dict[str, np.ndarray | Tensor] = {name: images for name, (images, _) in splits.items()}
        size = sum(images.nbytes for images, _ in splits.values())
        if device.type == "cuda" and size < RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]:
            self.pixels = {name: torch.tensor(images, device=device) for name, (images, _) in splits.items()}
        _, self.height, self.width, self.channels = splits["train"][0].shape
        self.mean = torch.tensor(mean, dtype=torch.float32, device=device)
        self.scale = 1 / torch.tensor(std, dtype=torch.float32, device=device)
        self._row_statistics: dict[int, tuple[Tensor, Tensor]] = {}  # by image width
        self._epoch: tuple[object, Tensor, Transforms] | None = None

    @classmethod
    def from_dataset(cls, data: PreparedDataset, device: torch.device) -> Self:
        splits = {name: data.split(name) for name in data.counts}
        arrays = {name: (split.images, split.labels) for name, split in splits.items()}
        return cls(arrays, data.mean, data.std, device, mirror=data.mirror, unbalanced=data.unbalanced)

    def count_images(self, split: str) -> int:
        return len(self.labels[split])

    def count_epoch_steps(self, batch_size: int) -> int:
        return max(1, self.count_images("train") // batch_size)

    def _gather_images(self, split: str, rows: Tensor) -> Tensor:
        pixels = self.pixels[split]
        if isinstance(pixels, Tensor):
            return pixels[rows]
        return torch.from_numpy(pixels[rows.cpu().numpy()]).to(self.device)

    def _normalise_images(self, images: Tensor) -> Tensor:
        if (width := images.shape[2]) not in self._row_statistics:
            # Repeated along a row, so that the innermost loop is long enough to vectorise.
            self._row_statistics[width] = self.mean.repeat(width), self.scale.repeat(width)
        mean, scale = self._row_statistics[width]
        return images.flatten(2).float().sub_(mean).mul_(scale).view(images.shape)

    def _get_epoch_samples(self, seed: int, epoch: int, recipe: Recipe) -> tuple[Tensor, Transforms]:
        """Return the epoch's permutation of the images, and a transform for each of its entries."""
        key = seed, epoch, recipe, self.mirror
        if self._epoch is None or self._epoch[0] != key:
            random, count = np.random.default_rng([seed, epoch]), self.count_images("train")
            order = random.permutation(count)
            # Each image is mirrored in every second epoch (Jordan, 2024).
            mirrored = self.mirror & ((np.random.default_rng(seed).integers(2, size=count)[order] + epoch) % 2 == 1)
            distort = self._should_distort(recipe)
            transforms = sample_transforms(mirrored, (self.height, self.width), recipe, distort, random, self.device)
            self._epoch = key, torch.tensor(order, device=self.device), transforms
        return self._epoch[1:]

    def _should_distort(self, recipe: Recipe) -> bool:
        return recipe.distort == "always" or bool(recipe.distort and self.mirror)

    def load_training_batch(
        self, seed: int, step: int, recipe: Recipe, augment: bool, size: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return normalised images, N x H x W x C, resized to `size`, and labels. An epoch drops its partial batch."""
        epoch, batch_index = divmod(step, self.count_epoch_steps(recipe.batch_size))
        window = slice(batch_index * recipe.batch_size, (batch_index + 1) * recipe.batch_size)
        order, transforms = self._get_epoch_samples(seed, epoch, recipe)
        images, size = self._gather_images("train", order[window]), size or (self.height, self.width)
        if augment:
            images = self._augment_images(images, transforms.select_rows(window), recipe, size)
        else:
            images = self._normalise_images(resize_images(images, size))
        return images, self.labels["train"][order[window]]

    def _augment_images(self, images: Tensor, transforms: Transforms, recipe: Recipe, size: Sequence[int]) -> Tensor:
        """Padding and the cutout region take the mean colour."""
        if self._should_distort(recipe):
            curves = compute_tone_curves(images, transforms)
        else:
            curves = torch.arange(LEVEL_COUNT, device=self.device).expand(len(images), self.channels, -1)
        if size[0] * MAX_WARP_REDUCTION < self.height:
            images = resize_images(images, [round(side * recipe.crop**-0.25) for side in size[:2]])
        warp = warp_images
        if self.use_kernel and size[0] * size[1] >= MIN_KERNEL_PIXELS:
            from pipeline.training.augmentation import warp_kernel  # imports Numba

            warp = warp_kernel.warp_images if warp_kernel.supports_images(images) else warp
        normalised_curves = (curves - self.mean[:, None]) * self.scale[:, None]
        images = warp(images, transforms.matrices, transforms.saturation, normalised_curves, size)
        if recipe.cutout:
            cut_out_squares(images, transforms.cutout_centres, recipe.cutout)
        return images

    def sample_rows(self, split: str, max_count: int | None = None, seed: int = 0) -> Tensor:
        """Return all row indices of `split`, or a sorted random sample of `max_count`."""
        count = self.count_images(split)
        if max_count is None or max_count >= count:
            return torch.arange(count, device=self.device)
        return torch.tensor(
            np.sort(np.random.default_rng(seed).choice(count, max_count, replace=False)), device=self.device
        )

    def iterate_batches(
        self, split: str, rows: Tensor, batch_size: int, size: Sequence[int] | None = None
    ) -> Iterator[Tensor]:
        """Yield the normalised images of `rows`, resized to `size`, without augmentation."""
        for batch_rows in rows.split(batch_size):
            images = self._gather_images(split, batch_rows)
            yield self._normalise_images(resize_images(images, size) if size else images)
