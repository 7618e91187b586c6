"""Shared test helpers: small settings, commands in their own processes, and queries of the tracking store."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from random import Random

ROOT = Path(__file__).parents[1]
EBLOCK = [sys.executable, "-m", "pipeline"]
SMALL_SETTINGS = (
    "space.depth=2 space.growth=4,8 budget.macs=100k search.generations=3 search.population=4 search.steps=4"
    " search.batch_size=16 search.warmup=1 search.score_images=64 finalists.steps=3 retrain.steps=12 retrain.seeds=1"
    " retrain.batch_size=16 audit.steps=4 audit.children=4"
)


def make_small_settings(changes=""):
    """Return settings for a search of about a second."""
    return dict(assignment.split("=") for assignment in f"{SMALL_SETTINGS} {changes}".split())


def make_small_settings_text(changes=""):
    return " ".join(f"{key}={value}" for key, value in make_small_settings(changes).items())


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.05)
    return value


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Command:
    """A command in its own process group, which is killed when the block ends."""

    def __init__(self, *arguments, **options):
        self.process = subprocess.Popen(
            arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True, **options
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal_group(signal.SIGKILL)
        self.process.wait()

    def signal_group(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def wait_for_exit(self):
        """Return the exit code, once every process that shares the output pipes has ended."""
        self.out, self.err = self.process.communicate(timeout=300)
        return self.process.returncode

    def read_result(self):
        assert self.wait_for_exit() == 0, self.err
        return json.loads(self.out)


def find_runs(client, step=None):
    """Return the runs of `step`, or else the child runs, oldest first."""
    tag = f"tags.`eblock.step` = '{step}'" if step else "tags.`eblock.child` LIKE '%'"
    return client.search_runs([client.experiment_id], tag, order_by=["start_time ASC"], max_results=5000)


def list_births(client):
    return sorted(int(run.data.tags["eblock.child"].partition("-")[0]) for run in find_runs(client))


def download_last_checkpoint(client, run_id, directory="bank"):
    return Path(
        client.download_artifacts(run_id, max(entry.path for entry in client.list_artifacts(run_id, directory)))
    )


def are_tensors_equal(actual, expected):
    return actual.keys() == expected.keys() and all(actual[name].equal(expected[name]) for name in actual)


def read_history_rows(client, run_id):
    import pyarrow.parquet as pq

    return pq.read_table(client.download_artifacts(run_id, "history.parquet")).to_pylist()


def interrupt_call(
    monkeypatch, owner, name, should_interrupt=lambda *args, **kwargs: True, signal_number=signal.SIGINT
):
    """Raise a signal in this process at the first call of `owner.name` whose arguments satisfy `should_interrupt`."""
    original = getattr(owner, name)

    def call_with_signal(*args, **kwargs):
        if should_interrupt(*args, **kwargs):
            monkeypatch.setattr(owner, name, original)
            signal.raise_signal(signal_number)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, call_with_signal)


def write_image_classes(directory, *class_names):
    """Write 12 small noise images for each class, and return `directory`."""
    from PIL import Image

    for name in class_names:
        (directory / name).mkdir(parents=True)
        for index in range(12):
            pixels = Random(f"{name} {index}").randbytes(8 * 8 * 3)
            Image.frombytes("RGB", (8, 8), pixels).save(directory / name / f"{index}.png")
    return directory
