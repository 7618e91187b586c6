"""Small searches on the digits, without MLflow."""

import functools
import itertools

from pipeline.data import prepare
from pipeline.search import Search, create_search
from pipeline.settings import SettingsOverrides
from pipeline.storage.bank import read_bank
from pipeline.training.executor import create_local_executor
from tests.support import are_tensors_equal, make_small_settings


@functools.cache
def prepare_digits(settings):
    return prepare("digits", settings)


def create_small_search(changes="", latency_function=None):
    settings = SettingsOverrides.read(set=make_small_settings(changes)).resolve_settings("demo")
    data = prepare_digits(settings.data)
    return create_search(settings, data, create_local_executor(data, settings), latency_function=latency_function)


def run_small_search(changes="", latency_function=None):
    search = create_small_search(changes, latency_function)
    list(search.run())
    return search


def assert_resumes_exactly(changes, tmp_path, monkeypatch):
    expected = run_small_search(changes)
    monkeypatch.setattr("pipeline.training.trainer.CHUNK_SECONDS", 0)  # yield after every step
    search, resume_count = create_small_search(changes), 0
    while search.state.winner is None:
        list(itertools.islice(search.run(), 3 + resume_count % 4))
        search.write_checkpoint(tmp_path / "bank")
        search, resume_count = Search(read_bank(tmp_path / "bank"), search.executor), resume_count + 1
    assert resume_count > 2 and len(search.state.history) == 6
    assert search.state.model_dump(exclude={"id"}) == expected.state.model_dump(exclude={"id"})
    assert are_tensors_equal(search.bank.get_entries(), expected.bank.get_entries())
    return search
