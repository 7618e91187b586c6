"""Augmentation. All that happens to an image is one affine warp, one saturation change and one tone curve."""
