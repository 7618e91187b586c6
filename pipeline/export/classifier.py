"""A trained network with its input normalization: uint8 images in, class probabilities out."""

from pathlib import Path

import torch
from torch import Tensor, nn

from pipeline.errors import InputError
from pipeline.models.module import Network
from pipeline.models.resizing import resize_images
from pipeline.storage.model import WEIGHTS_FILE_NAME, ModelMetadata, read_model, write_model


class Classifier(nn.Module):
    """Maps N x H x W x C pixels from 0 to 255 to class probabilities. `network` takes normalized N x C x H x W."""

    mean: Tensor
    scale: Tensor

    def __init__(self, metadata: ModelMetadata, network: Network | None = None) -> None:
        super().__init__()
        self.metadata, self.network = metadata, network or Network(metadata.architecture)
        self.register_buffer("mean", torch.tensor(metadata.mean, dtype=torch.float32))
        self.register_buffer("scale", 1 / torch.tensor(metadata.std, dtype=torch.float32))
        self.eval()

    def logits(self, images: Tensor) -> Tensor:
        normalized = (images.float() - self.mean) * self.scale
        return self.network(resize_images(normalized, self.metadata.architecture.image).permute(0, 3, 1, 2))

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(images).softmax(1)

    def make_example_input(self, shape: tuple[int, int, int]) -> Tensor:
        """Return a batch of 2, because tracing with a batch of 1 makes the batch size static."""
        return torch.zeros(2, *shape, dtype=torch.uint8)


def save_classifier(classifier: Classifier, directory: Path) -> None:
    write_model(directory / WEIGHTS_FILE_NAME, classifier.metadata, classifier.state_dict())


def load_classifier(path: Path, label: str | None = None) -> Classifier:
    """Rebuild the module, in eval mode, from a model directory or its weights file. Errors name it as `label`."""
    label = label or str(path)
    metadata, tensors = read_model(path / WEIGHTS_FILE_NAME if path.is_dir() else path, label)
    classifier = Classifier(metadata)
    try:
        classifier.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"The tensors of {label} do not match its architecture. {error}") from None
    return classifier
