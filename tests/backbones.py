"""timm networks with random weights, which stand in for pretrained ones."""

import functools

import safetensors.torch
import timm
import torch


@functools.cache
def make_timm_network(name):
    """Its BN parameters and statistics are random too, so that a misplaced one changes the output."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        network = timm.create_model(name, num_classes=10)
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.uniform_(0.5, 1.5)
                module.bias.uniform_(-0.3, 0.3)
                module.momentum = 1.0
            elif isinstance(module, torch.nn.Conv2d) and module.bias is not None:
                module.bias.uniform_(-0.3, 0.3)
        network(torch.randn(8, 3, 64, 64))
    return network.eval()


def write_timm_weights(name, directory):
    path = directory / f"{name}.safetensors"
    safetensors.torch.save_file(make_timm_network(name).state_dict(), path)
    return path
