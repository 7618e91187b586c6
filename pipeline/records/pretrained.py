"""Pretrained weights, as banks and retraining checkpoints carry them."""

from typing import Any

from pydantic import BaseModel, Field


class BackboneSource(BaseModel):
    name: str  # a timm name, or the name of a local file
    license: str


class PretrainedWeights(BaseModel):
    sources: dict[str, BackboneSource] = {}  # by key of `BACKBONES`
    # By `UNIT.PARAMETER`. Channels are sorted by importance, so that a narrower network takes the leading slice.
    tensors: dict[str, Any] = Field(default_factory=dict, exclude=True)

    def select_backbones(self, *backbones: str | None) -> "PretrainedWeights":
        sources = {name: source for name, source in self.sources.items() if name in backbones}
        prefixes = tuple(f"{name}_" for name in sources)
        tensors = {name: tensor for name, tensor in self.tensors.items() if name.startswith(prefixes)}
        return PretrainedWeights(sources=sources, tensors=tensors)
