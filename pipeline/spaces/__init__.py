"""Search spaces: genes, their choices, and the decoding of a chromosome to an `Architecture`. No torch."""

from pipeline.architecture import Shape
from pipeline.settings import Settings
from pipeline.spaces.base import Chromosome, Gene, Space, find_mutable_indices
from pipeline.spaces.elastic import ElasticSpace
from pipeline.spaces.mobile import MobileSpace
from pipeline.spaces.ops import OpsSpace
from pipeline.spaces.wired import WiredSpace

__all__ = ["Chromosome", "Gene", "Space", "find_mutable_indices", "make_space"]

SPACES: dict[str, type[Space]] = {"ops": OpsSpace, "wired": WiredSpace, "elastic": ElasticSpace, "mobile": MobileSpace}


def make_space(settings: Settings, image: tuple[int, int, int], classes: int) -> Space:
    minimizes_ram = bool(settings.budget.ram or settings.objective.ram)
    return SPACES[settings.space.kind](settings.space, Shape(*image), classes, settings.augment, minimizes_ram)
