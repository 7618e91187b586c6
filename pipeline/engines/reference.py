"""`ReferenceEngine`: supports every architecture and device, and defines what the other engines must compute."""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from pipeline.architecture import Architecture
from pipeline.engines.base import Images, load_images
from pipeline.models.module import Network
from pipeline.models.parameters import get_named_views


class ReferenceEngine:
    """Runs the stock PyTorch modules under autograd, channels-last, with autocast for bf16."""

    def __init__(self, architecture: Architecture, bf16: bool) -> None:
        self.architecture, self.bf16 = architecture, bf16
        with torch.device("meta"):
            self.network = Network(architecture)
        self.batch_norms = [module for module in self.network.modules() if isinstance(module, nn.BatchNorm2d)]
        for norm in self.batch_norms:
            norm.num_batches_tracked = None
        self.dropouts = [module for module in self.network.modules() if isinstance(module, nn.Dropout)]
        self.saved_tensors: list[Tensor] = []

    def _compute_logits(
        self, weights: Tensor, statistics: Tensor, images: Images, momentum: float | None, dropout: bool = False
    ) -> Tensor:
        """A `momentum` of None makes BN use the running `statistics`."""
        training, images = momentum is not None, load_images(images)
        for norm in self.batch_norms:
            norm.training, norm.momentum = training, momentum
        for module in self.dropouts:
            module.training = dropout
        views = get_named_views(self.architecture, weights, statistics)
        # cuDNN crashes on parameters and statistics whose addresses are not aligned.
        copies = {name: view.clone() for name, view in views.items() if view.is_cuda and view.data_ptr() % 16}
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            logits = functional_call(self.network, views | copies, images.permute(0, 3, 1, 2), tie_weights=False)
        for name, copy in copies.items():
            if training and "running" in name:
                views[name].copy_(copy)
        return logits.float()

    def forward(self, weights: Tensor, statistics: Tensor, images: Tensor, momentum: float) -> Tensor:
        leaf = weights.detach().requires_grad_()
        logits = self._compute_logits(leaf, statistics, images, momentum, dropout=True)
        self.saved_tensors = [logits, leaf]
        return logits.detach()

    def backward(self, logit_gradient: Tensor) -> Tensor:
        (logits, leaf), self.saved_tensors = self.saved_tensors, []
        return torch.autograd.grad(logits, leaf, logit_gradient)[0]

    @torch.no_grad()
    def extract_features(self, weights: Tensor, statistics: Tensor, images: Images, calibrate: bool = False) -> Tensor:
        features: list[Tensor] = []
        classifier = self.network.get_submodule("classifier.operator")
        with classifier.register_forward_pre_hook(lambda _, inputs: features.extend(inputs)):
            self._compute_logits(weights, statistics, images, 1.0 if calibrate else None)
        return features[0].float()

    @torch.no_grad()
    def predict(self, weights: Tensor, statistics: Tensor, images: Images) -> Tensor:
        return self._compute_logits(weights, statistics, images, None)
