"""`describe`."""

from pipeline.architecture import count_macs, count_params
from pipeline.architecture.memory import estimate_flash_bytes, estimate_ram_bytes
from pipeline.architecture.summary import format_layer_table, summarize_layers
from pipeline.settings import SettingsOverrides
from pipeline.spaces import make_space
from pipeline.spaces.detection import infer_overrides, infer_space_settings
from pipeline.steps._options import Overrides, PathOrId, Result


def describe(*, chromosome: str, data: PathOrId = None, params: PathOrId = None, set: Overrides = None) -> Result:
    """A chromosome's layers and costs, for 32x32 RGB and 10 classes unless data is given."""
    overrides, image, classes = SettingsOverrides.read(params, set), (32, 32, 3), 10
    settings = overrides.resolve_settings("cpu")
    if data is not None:
        from pipeline.steps._prepare import choose_data
        from pipeline.tracking.store import TrackingStore

        prepared = choose_data(TrackingStore(), data, overrides).prepared
        image, classes = prepared.shape, len(prepared.classes)
    elif side := settings.data.image_size:
        image = side, side, 3
    settings = infer_overrides(chromosome, overrides, image, classes).resolve_settings("cpu")
    space = make_space(infer_space_settings(chromosome, settings, image, classes), image, classes)
    genes = space.parse_chromosome(chromosome)
    architecture = space.decode_chromosome(genes)
    return {
        "chromosome": space.format_chromosome(genes),
        "space": space.settings.kind,
        "layers": summarize_layers(architecture),
        "param_count": count_params(architecture),
        "macs": count_macs(architecture),
        "flash_bytes": estimate_flash_bytes(architecture),
        "ram_bytes": estimate_ram_bytes(architecture),
    }


def format_description_table(result: Result) -> str:
    totals = f"{result['space']} space: param_count {result['param_count']:,}, macs {result['macs']:,}"
    memory = f"in int8: flash_bytes {result['flash_bytes']:,}, ram_bytes {result['ram_bytes']:,}"
    return f"{format_layer_table(result['layers'])}\n{totals}; {memory}"
