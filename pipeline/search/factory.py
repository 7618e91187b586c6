"""Creation of a new search."""

import uuid
from collections.abc import Callable

from torch import Tensor

from pipeline.architecture import Shape
from pipeline.data import PreparedDataset
from pipeline.errors import InputError
from pipeline.export.latency import choose_latency_format, make_latency_function
from pipeline.models.pretrained import load_pretrained_weights
from pipeline.records.dataset import DatasetInfo
from pipeline.records.pretrained import PretrainedWeights
from pipeline.records.search import SearchCheckpoint, SearchState
from pipeline.search.evaluators import EVALUATORS
from pipeline.search.loop import Search
from pipeline.settings import Settings, change_settings
from pipeline.spaces.densenet import resolve_space_defaults
from pipeline.spaces.limits import check_space_size
from pipeline.training.executor import Executor
from pipeline.training.timing import Deadline


def load_backbones(settings: Settings, channel_count: int, warm_start: SearchCheckpoint | None) -> PretrainedWeights:
    if settings.space.kind != "mobile":
        return PretrainedWeights()
    is_reusable = warm_start and warm_start.pretrained.sources and warm_start.state.data.shape[2] == channel_count
    existing = warm_start.pretrained if warm_start and is_reusable else None
    return load_pretrained_weights(settings.space.pretrained, channel_count, existing)


def create_search(
    settings: Settings,
    data: PreparedDataset | DatasetInfo,
    executor: Executor,
    *,
    source: str = "",
    warm_start: SearchCheckpoint | None = None,
    pretrained: PretrainedWeights | None = None,
    latency_function: Callable[..., float] | None = None,
    deadline: Deadline | None = None,
) -> Search:
    """`executor` must train on `data`. `source` is stored so that `data` can be prepared again."""
    if settings.measures_latency:  # stored, so that a resume on another machine times the same format
        settings = change_settings(settings, {"budget.latency_format": choose_latency_format(settings.budget)})
    latency_function = latency_function or make_latency_function(settings.budget, executor.trainer.device)
    pretrained = pretrained or load_backbones(settings, data.shape[2], warm_start)
    if settings.space.kind == "mobile":
        settings = change_settings(settings, {"space.backbones": list(pretrained.sources)})
    if settings.search.evaluator == "probe" and not pretrained.sources:
        raise InputError("search.evaluator=probe needs pretrained backbones, and this search has none. Use bank.")
    evaluator = EVALUATORS[settings.search.evaluator]
    state = SearchState(
        id=uuid.uuid4().hex,
        settings=resolve_space_defaults(settings, Shape(*data.shape), len(data.classes), latency_function),
        data=DatasetInfo(name=data.name, digest=data.digest, shape=data.shape, classes=data.classes, source=source),
        is_warm_start=warm_start is not None,
        shares_weights=evaluator.shares_weights,
        fitness_is_accuracy=evaluator.fitness_is_accuracy,
        supports_rescoring=evaluator.supports_rescoring,
    )
    check_space_size(state.make_space(), state.settings.budget)
    entries = _inherit_weights(warm_start, state.data) if warm_start else {}
    return Search(SearchCheckpoint(state, entries=entries, pretrained=pretrained), executor, latency_function, deadline)


def _inherit_weights(checkpoint: SearchCheckpoint, data: DatasetInfo) -> dict[str, Tensor]:
    """Return the entries without optimizer state, and without a classifier or stem that does not suit `data`."""
    old_data = checkpoint.state.data
    dropped = ("classifier.",) * (old_data.classes != data.classes) + ("stem.",) * (old_data.shape != data.shape)
    return {name: entry[:1] for name, entry in checkpoint.entries.items() if not any(part in name for part in dropped)}
