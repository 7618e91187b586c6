"""The test accuracy of timm's frozen MobileNetV3 with logistic regression, on the split that `eblock run` uses.

    python benchmarks/frozen_mobilenet.py trash.zip

It is the largest input within 15M MACs. The regularization is chosen on the validation split.
"""

import argparse
import json

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pipeline.analysis.accuracy import compute_accuracy
from pipeline.data import prepare
from pipeline.models.resizing import resize_images
from pipeline.settings import DataSettings

NAME, SIDE = "mobilenetv3_small_050.lamb_in1k", 160
INVERSE_PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 1)


@torch.no_grad()
def extract_features(network: torch.nn.Module, images: np.ndarray) -> np.ndarray:
    mean, std = (255 * torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
    batches = (torch.tensor(images[start : start + 64]) for start in range(0, len(images), 64))
    inputs = ((resize_images(batch, (SIDE, SIDE)) - mean) / std for batch in batches)
    return torch.cat([network(batch.permute(0, 3, 1, 2)) for batch in inputs]).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--resize", choices=("stretch", "crop"), default="stretch")
    options = parser.parse_args()
    data = prepare(options.data, DataSettings(resize=options.resize))
    network = timm.create_model(NAME, pretrained=True, num_classes=0).eval()
    train, validation, (features, labels) = (
        (extract_features(network, data.split(name).images), data.split(name).labels)
        for name in ("train", "validation", "test")
    )
    models = [
        make_pipeline(StandardScaler(), LogisticRegression(C=value, max_iter=1000)).fit(*train)
        for value in INVERSE_PENALTIES
    ]
    best = max(models, key=lambda model: model.score(*validation))
    predictions = best.predict(features)
    accuracies = {
        "validation_accuracy": best.score(*validation),
        "test_accuracy": compute_accuracy(predictions, labels),
        "test_balanced_accuracy": compute_accuracy(predictions, labels, balanced=True),
    }
    print(json.dumps({"data": data.name, "digest": data.digest, "test_images": len(labels)} | accuracies))


if __name__ == "__main__":
    main()
