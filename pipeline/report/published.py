"""CIFAR error rates from the results tables of the two papers. None was measured by this project."""

from typing import NamedTuple

PAPER_2020 = "Gottapu and Dagli 2020, Table 1"
PAPER_2019 = "Gottapu and Dagli 2019, results table"


class Published(NamedTuple):
    name: str
    param_count: float
    error: float  # percent, with augmentation
    error_unaugmented: float | None
    source: str


PUBLISHED = {
    "cifar10": (
        Published("e-block, 2020", 0.96e6, 4.22, 4.69, PAPER_2020),
        Published("DenseNet", 0.8e6, 4.51, 5.92, PAPER_2020),
        Published("e-block@2, 2019", 2.8e6, 4.61, None, PAPER_2019),
        Published("Wide ResNet", 11e6, 4.81, None, PAPER_2020),
        Published("e-block@1, 2019", 1.2e6, 5.23, None, PAPER_2019),
        Published("ResNet, pre-activation", 1.7e6, 5.46, 11.26, PAPER_2020),
    ),
    "cifar100": (
        Published("e-block, 2020", 3.7e6, 20.53, 21.13, PAPER_2020),
        Published("Wide ResNet", 11e6, 22.07, None, PAPER_2020),
        Published("DenseNet", 0.8e6, 22.27, 27.15, PAPER_2020),
        Published("ResNet, pre-activation", 1.7e6, 24.33, 35.58, PAPER_2020),
    ),
}
