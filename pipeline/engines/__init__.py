"""Engines that compute logits and gradients from flat weights: stock PyTorch, Numba and Triton."""
