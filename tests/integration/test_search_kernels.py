import functools

import pytest
import torch

from pipeline.engines.cpu import NumbaEngine
from tests.searches import assert_resumes_exactly, create_small_search

SETTINGS = "data.image_size=12 budget.macs=300k search.founder=true"


def test_a_search_on_the_kernels_with_two_threads_resumes_exactly(tmp_path, monkeypatch, request):
    search = create_small_search(SETTINGS)
    trainer, founder = search.executor.trainer, search.space.decode_chromosome(search.constrained_space.founder)
    if not NumbaEngine.supports_architecture(founder, trainer.bf16):
        pytest.skip("the kernels do not support this CPU")
    assert isinstance(trainer.get_engine(founder), NumbaEngine)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    assert_resumes_exactly(SETTINGS, tmp_path, monkeypatch)
