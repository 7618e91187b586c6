"""The root of the settings, and the sections for the budget, the search and the trainings."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from pipeline.settings.data import DataSettings
from pipeline.settings.section import ByteCount, Count, Fraction, ListOf, Section
from pipeline.settings.space import SpaceSettings

# The column of a search's history that each key of a budget or an objective refers to.
COST_COLUMNS = {
    "params": "param_count",
    "macs": "macs",
    "latency_ms": "latency_ms",
    "flash": "flash_bytes",
    "ram": "ram_bytes",
}
MAX_STEPS, MAX_GENERATIONS = 10**9, 1_000_000
OPTIMIZER_KEYS = ("learning_rate", "weight_decay")  # whose defaults depend on the optimizer
OPTIMIZER_DEFAULTS = {
    "sgd": {"learning_rate": 0.1, "weight_decay": 5e-4},
    "adamw": {"learning_rate": 0.003, "weight_decay": 0.05},
    "muon": {"learning_rate": 0.025, "weight_decay": 0.01},
}


class Budget(Section):
    params: Count | None = None
    """Maximum parameter count of the final network, such as `250k`."""
    macs: Count | None = None
    """Maximum multiply-accumulates for one image, such as `15M`."""
    latency_ms: float | None = Field(None, gt=0)
    """Maximum milliseconds for one image, measured on this machine in `latency_format`."""
    flash: ByteCount | None = None
    """Maximum size of the `tflite-int8` file, such as `180kB` or `1MiB`."""
    ram: ByteCount | None = None
    """Maximum tensor arena of the `tflite-int8` file in TensorFlow Lite Micro, such as `256kB`."""
    latency_format: Literal["onnx", "onnx-int8", "tflite", "tflite-int8", "torch"] | None = None
    """The export format that is timed, or `torch` for the module. Unset: one whose runtime is installed."""

    @property
    def limits(self) -> dict[str, float]:
        return self.model_dump(exclude={"latency_format"}, exclude_none=True)

    @property
    def export_format(self) -> str:
        """The format that these limits describe, or else `onnx`."""
        if self.ram or self.flash:
            return "tflite-int8"
        return "onnx" if self.latency_format in (None, "torch") else str(self.latency_format)


class Objective(Section):
    params: float = Field(0, ge=0, le=1)
    """Accuracy penalty for each doubling of the parameter count: 0.01 is one percentage point."""
    macs: float = Field(0, ge=0, le=1)
    """Accuracy penalty for each doubling of the MACs."""
    latency_ms: float = Field(0, ge=0, le=1)
    """Accuracy penalty for each doubling of the measured latency."""
    flash: float = Field(0, ge=0, le=1)
    """Accuracy penalty for each doubling of the `tflite-int8` file's size."""
    ram: float = Field(0, ge=0, le=1)
    """Accuracy penalty for each doubling of its tensor arena."""

    @property
    def weights(self) -> dict[str, float]:
        return self.model_dump(exclude_defaults=True)

    def compute_cost_penalty(self, child: Any) -> float:
        """Return the accuracy penalty for the `COST_COLUMNS` of `child`."""
        return sum(weight * math.log2(getattr(child, COST_COLUMNS[name])) for name, weight in self.weights.items())


class Length(Section):
    epochs: float | None = Field(None, gt=0, le=100_000)
    """Length of the training in epochs. If `steps` is also set, the shorter applies."""
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    """Length of the training in steps."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.epochs is None and self.steps is None:
            raise ValueError("give epochs or steps")
        return self

    def count_steps(self, images: int, batch_size: int) -> int:
        by_epochs = self.epochs and math.ceil(self.epochs * max(1, images // batch_size))
        return min(steps for steps in (by_epochs, self.steps) if steps)


class Recipe(Length):
    batch_size: int = Field(64, ge=2, le=65_536)
    """Images in a step."""
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    """The update rule: `sgd`, `adamw` or `muon`. Changing it resets `learning_rate` and `weight_decay`."""
    learning_rate: float = Field(0.1, gt=0)
    """Peak learning rate. The default is 0.003 for `adamw` and 0.025 for `muon`."""
    fine_tune_factor: float = Field(1.0, gt=0, le=1000)
    """Factor on `learning_rate` with a pretrained backbone. It falls with the square root of parameters over 100k."""
    momentum: float = Field(0.9, gt=0, lt=1)
    """Decay of the momentum."""
    weight_decay: float = Field(5e-4, ge=0)
    """Weight decay, applied only to the weights that a step uses. 0.05 for `adamw`, 0.01 for `muon`."""
    schedule: Literal["linear", "steps", "constant"] = "linear"
    """`linear` warms up, then decays to zero. `steps` divides the learning rate by 10 at 50% and 75%."""
    clip: float | None = Field(5.0, gt=0)
    """Maximum norm of a step's gradient."""
    label_smoothing: Fraction = 0.1
    """Fraction of each label that is spread over all classes."""
    shift: Fraction = 0.0625
    """Maximum random shift, as a fraction of the image's side."""
    crop: float = Field(1.0, gt=0, le=1)
    """Minimum area of a random crop, as a fraction of the image. At 1 there is no crop."""
    cutout: Fraction = 0.0
    """Side of a randomly erased square, as a fraction of the image's side."""
    distort: bool | Literal["always"] = False
    """Whether TrivialAugment changes each image's colours or shape: if the data allows mirroring, or `always`."""
    start_resolution: float = Field(1.0, gt=0, le=1)
    """Input side at the start of a `mobile` network's own training, as a fraction. It rises to 1 in five stages."""
    init: Literal["he", "uniform"] = "he"
    """`uniform` draws convolution and linear weights from ±0.08."""

    @model_validator(mode="before")
    @classmethod
    def _fill_optimizer_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        defaults = OPTIMIZER_DEFAULTS.get(str(values.get("optimizer", cls.model_fields["optimizer"].default)), {})
        return defaults | {
            key: value for key, value in values.items() if value is not None or key not in OPTIMIZER_KEYS
        }


class SearchSettings(Recipe):
    strategy: Literal["guided", "regularized", "genetic", "random"] = "guided"
    """The algorithm that proposes children."""
    evaluator: Literal["bank", "bank-in-turn", "scratch", "probe"] = "bank"
    """How fitness is measured. The training's length is per generation for `bank`, else per child. `probe` has none."""
    generations: int = Field(20, ge=1, le=MAX_GENERATIONS)
    """Generations in the whole search."""
    population: int = Field(16, ge=1, le=10_000)
    """Children that compete to be parents."""
    children: int | None = Field(None, ge=1, le=10_000)
    """Children per generation. Unset: `population` for `genetic` or `scratch`, 1 for `bank-in-turn`, else half."""
    sample: int = Field(4, ge=1)
    """Size of a tournament in `regularized`."""
    parents: int = Field(4, ge=1)
    """Number of best children from which `genetic` draws parents."""
    newcomers: int = Field(2, ge=0)
    """Random children in each generation of `genetic`."""
    founder: bool = False
    """Whether `guided` starts from regular networks and backbones, and prefers mutants that nearly fill the budget."""
    warmup: int = Field(4, ge=0, le=10_000)
    """Length of the `bank`'s warm-up, in generations. It trains the founder, or else random children."""
    random_share: float = Field(0.25, ge=0, le=1)
    """Fraction of the `bank`'s steps that train random children instead of the founder or the population."""
    score_images: int | None = Field(None, ge=1)
    """Maximum images in a child's first score. Final scores use five times as many. Unset: all (`probe`: 4,000)."""
    plateau: float | None = Field(None, gt=0, le=1)
    """Stop after this fraction of the planned generations with no better child."""
    target: float | None = Field(None, gt=0, le=1)
    """Stop when a child reaches this fitness."""
    keep_banks: Annotated[int, Field(ge=1)] | Literal["all"] = 3
    """Number of most recent banks that the run keeps, or `all`."""

    @property
    def children_per_generation(self) -> int:
        """`children`, or its default."""
        if self.children:
            return self.children
        if self.strategy == "genetic" or self.evaluator == "scratch":
            return self.population
        return 1 if self.evaluator == "bank-in-turn" else max(1, self.population // 2)


class Finalists(Length):
    count: int = Field(3, ge=0, le=1000)
    """Children that enter successive halving, which chooses the winner. The last two reach the full length."""


class Retrain(Recipe):
    seeds: int = Field(1, ge=1, le=100)
    """Trainings of each network."""
    baselines: ListOf[Literal["mobilenet", "densenet", "random", "founder"]] | None = None
    """Any of `mobilenet`, `densenet`, `random` and `founder`. Unset: none, but `run` chooses its own."""
    min_steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    """Lower limit on the steps that `epochs` gives, for small data."""
    total_steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    """Steps of all trainings, above which the seeds and baselines that you did not set are dropped."""

    def count_steps(self, images: int, batch_size: int) -> int:
        return min(self.steps or MAX_STEPS, max(self.min_steps or 1, super().count_steps(images, batch_size)))


class Audit(Length):
    children: int = Field(12, ge=4, le=10_000)
    """Children that the audit trains from scratch, twice each, by the `retrain` recipe."""


class Settings(Section):
    seed: int = Field(0, ge=0, lt=2**32)
    """Seed of everything except the data split."""
    augment: bool = True
    """Whether training images are cropped, shifted, cut out, distorted and, where the data allows it, mirrored."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` trains in bf16 where the hardware supports it."""
    kernels: bool = True
    """Whether to train with the fused CPU kernels, where they support the network and the machine."""
    gpu_kernels: bool | None = None
    """Whether a GPU trains with the Triton kernels and CUDA graphs. Unset: on Hopper, but not in `mobile`."""
    checkpoint_seconds: float = Field(60, gt=0)
    """Maximum time between checkpoints inside a generation, a retraining or an audit."""
    data: DataSettings = DataSettings()
    space: SpaceSettings = SpaceSettings()
    budget: Budget = Budget()
    objective: Objective = Objective()
    search: SearchSettings = SearchSettings(epochs=1)
    finalists: Finalists = Finalists(epochs=2)
    retrain: Retrain = Retrain(epochs=30)
    audit: Audit = Audit(epochs=4)

    @property
    def measures_latency(self) -> bool:
        return bool(self.budget.latency_ms or self.objective.latency_ms)

    @property
    def primary_cost(self) -> str:
        """The cost axis of the Pareto front."""
        return next(iter(self.budget.limits | self.objective.weights), "macs")
