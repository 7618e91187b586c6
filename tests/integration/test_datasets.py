from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

from pipeline.tracking.datasets import log_input


def test_concurrent_runs_all_record_a_new_dataset(client):
    run_ids = [client.create_run(client.experiment_id).info.run_id for _ in range(4)]
    names, barrier = [f"data {index}" for index in range(10)], Barrier(len(run_ids), timeout=60)

    def record_input(run_id, name):
        barrier.wait()
        dataset = SimpleNamespace(name=name, digest="0" * 32, counts={})
        log_input(SimpleNamespace(id=run_id, client=client), dataset, run_id, "search")

    with ThreadPoolExecutor(len(run_ids)) as pool:
        for name in names:
            list(pool.map(record_input, run_ids, [name] * len(run_ids)))
    for run_id in run_ids:
        assert sorted(entry.dataset.name for entry in client.get_run(run_id).inputs.dataset_inputs) == names
