"""The `space.*` settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pipeline.settings.section import Choices, Fraction, Section

MAX_DEPTH = 64
MAX_GROWTH = 512
MAX_RATIO = 16

Growth = Annotated[int, Field(ge=1, le=MAX_GROWTH)]
Capability = Literal["linear", "nonlinear", "regularization", "scaling"]
Activation = Literal["relu", "relu6", "hardswish", "silu", "gelu", "none"]

MOBILE_KEYS = ("kind", "pretrained", "backbones", "resolutions")
SHARED_KEYS = ("activation", "dropout", "dropout_unaugmented", "capabilities")


class SpaceSettings(Section):
    kind: Literal["mobile", "elastic", "ops", "wired"] = "elastic"
    """The search space."""
    pretrained: Literal["auto", "none"] | Choices[str] = "auto"
    """The backbones of `mobile`: `auto`, `none`, or a list of timm names or local safetensors files."""
    backbones: tuple[str, ...] | None = None
    """The architectures in `pretrained` that loaded. A new search sets it."""
    resolutions: Choices[Annotated[int, Field(ge=2, le=512)]] | None = None
    """Input side choices in `mobile`. Unset: the images' own, and 32 to 224 in steps of 16, up to 5 times that."""
    depth: int | None = Field(None, ge=1, le=MAX_DEPTH)
    """Layers in a block (`elastic`: the maximum). Unset: 12, or for `elastic` derived from the budget."""
    blocks: int = Field(3, ge=1, le=8)
    """Blocks in the final network."""
    growth: Choices[Growth] | None = None
    """Channels that a layer adds: one value for `ops`, the choices for the others. Unset: the space's default."""
    ratios: Choices[Annotated[int, Field(ge=1, le=MAX_RATIO)]] | None = None
    """Bottleneck width / growth: one value for `ops` (unset: 4), the choices for `elastic` (unset: 1, 2, 4)."""
    operations: Choices[Annotated[int, Field(ge=0, le=12)]] | None = None
    """Operation choices in `ops` (unset: 1 to 8) and `elastic` (unset: 0 to 8, where 0 is no layer)."""
    kernels: Choices[Literal[1, 3, 5, 7, "average", "maximum"]] | None = None
    """Choices of kernel size or pooling in `wired`. Unset: 1, 3, 5, 7."""
    compressions: Choices[Annotated[float, Field(gt=0, le=1)]] | None = None
    """Bottleneck width choices in `wired`, as fractions of the input channels. Unset: 0.5, 0.65, 0.75, 1."""
    strides: Choices[Literal[1, 2]] | None = None
    """Stride choices in `wired`. Unset: 1, 2."""
    interfaces: tuple[tuple[Literal[0, 1], ...], ...] | None = None
    """Row t is a 0/1 mask of the allowed inputs of layer t: the block's input, then layers 1 to t-1. Unset: all."""
    transition: Literal["densenet", "paper"] = "densenet"
    """`densenet` is BN, ReLU, 1x1, pool. `paper` is BN, 1x1, ReLU, pool."""
    activation: Activation = "relu"
    """The activation of every layer, except in a pretrained backbone."""
    batch_norm: bool = True
    """Whether layers normalise their inputs."""
    dropout: Fraction = 0.0
    """Dropout after bottlenecks, operations and transitions."""
    dropout_unaugmented: Fraction = 0.0
    """Minimum dropout while `augment` is off."""
    capabilities: Choices[Capability] = ("linear",)
    """Capabilities that every layer must provide (the 2019 paper's Table 1)."""

    @model_validator(mode="after")
    def _check_keys_for_kind(self) -> Self:
        for key, field in type(self).model_fields.items():
            if (
                getattr(self, key) == field.default
                or key in ("kind", *SHARED_KEYS)
                or (key, getattr(self, key)) == ("pretrained", "none")
            ):
                continue
            if (key in MOBILE_KEYS) != (self.kind == "mobile"):
                raise ValueError(f"space.{key} does not apply to the {self.kind} space")
        unsupported_keys = ("ratios", "operations") if self.kind == "wired" else ("kernels", "compressions", "strides")
        for key in unsupported_keys:
            if getattr(self, key) is not None:
                raise ValueError(f"space.{key} is not a gene of the {self.kind} space")
        if self.kind == "ops":
            for key in ("growth", "ratios"):
                if len(getattr(self, key) or ()) > 1:
                    raise ValueError(f"space.{key} takes one value in the ops space; the elastic space searches it")
            if 0 in (self.operations or ()):
                raise ValueError("space.operations holds 0 (no layer), which only the elastic space allows")
        return self

    @model_validator(mode="after")
    def _check_capabilities(self) -> Self:
        violations = {
            "nonlinear": self.activation == "none" and "space.activation is none",
            "regularization": not (self.batch_norm or self.dropout) and "space.batch_norm and space.dropout are off",
            "scaling": not self.batch_norm and "space.batch_norm is off",
        }
        for capability in self.capabilities:
            if reason := violations.get(capability):
                raise ValueError(f"space.capabilities asks for {capability}, but {reason}")
        return self

    @model_validator(mode="after")
    def _check_interfaces(self) -> Self:
        if self.interfaces is None:
            return self
        if not 1 <= len(self.interfaces) <= MAX_DEPTH or self.depth not in (None, len(self.interfaces)):
            expected = self.depth or f"1 to {MAX_DEPTH}"
            raise ValueError(f"space.interfaces has {len(self.interfaces)} rows, but space.depth needs {expected}")
        for layer, row in enumerate(self.interfaces, 1):
            if len(row) < layer:
                raise ValueError(f"space.interfaces row {layer} has {len(row)} entries and needs {layer}")
            if any(row[layer:]):
                raise ValueError(f"space.interfaces row {layer} lets layer {layer} read itself or a later layer")
            if not any(row):
                raise ValueError(f"space.interfaces row {layer} leaves layer {layer} with no input")
        return self
