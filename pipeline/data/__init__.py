"""From a built-in data set or a user's images to prepared data. Each name is imported on first use."""

from typing import TYPE_CHECKING

from pipeline.runtime.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from pipeline.data._prepare import prepare
    from pipeline.data.cache import find_prepared, import_into_cache
    from pipeline.data.images import load_images
    from pipeline.data.listing import list_images
    from pipeline.data.prepared import PreparedDataset, Split
    from pipeline.data.readers.builtin import BUILTIN_DATASETS

__all__ = [
    "BUILTIN_DATASETS",
    "PreparedDataset",
    "Split",
    "find_prepared",
    "import_into_cache",
    "list_images",
    "load_images",
    "prepare",
]

_MODULES = {
    "BUILTIN_DATASETS": "readers.builtin",
    "PreparedDataset": "prepared",
    "Split": "prepared",
    "find_prepared": "cache",
    "import_into_cache": "cache",
    "list_images": "listing",
    "load_images": "images",
    "prepare": "_prepare",
}
__getattr__ = make_lazy_getattr(__name__, _MODULES)
