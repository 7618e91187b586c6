"""Kill searches with SIGKILL at random times, resume them, and compare each with the reference search.

python benchmarks/faults.py --kills 50 --json
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from random import Random

os.environ["OMP_NUM_THREADS"] = "1"

import mlflow

from pipeline import steps
from pipeline.errors import InputError
from pipeline.records.search import SearchCheckpoint
from pipeline.storage.bank import read_bank

# Short generations and frequent checkpoints, so that many kills land in writing, pruning and logging.
SETTINGS = (
    "space.depth=2 space.growth=4,8 budget.macs=100k search.generations=8 search.population=4 search.steps=6"
    " search.batch_size=16 search.warmup=1 search.score_images=64 search.keep_banks=2 finalists.steps=8"
    " checkpoint_seconds=0.1"
)
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pipeline.steps._search"])  # so that no kill lands in an import


def run_search(experiment_id: str) -> None:
    os.environ["MLFLOW_EXPERIMENT_ID"] = experiment_id
    steps.search(data="digits", set=SETTINGS)


class Experiment:
    def __init__(self, name: str) -> None:
        self.client = mlflow.MlflowClient()
        self.id = os.environ["MLFLOW_EXPERIMENT_ID"] = self.client.create_experiment(name)

    def run_search_until_killed(self, timeout: float | None) -> bool:
        """Search in a new process, kill it after `timeout` seconds, and return whether it was still running."""
        process = PROCESSES.Process(target=run_search, args=(self.id,))
        process.start()
        process.join(timeout)
        process.kill()
        process.join()
        if process.exitcode not in (0, -signal.SIGKILL):
            raise SystemExit("The search failed before it was killed.")
        return bool(process.exitcode)

    def read_newest_bank(self) -> SearchCheckpoint:
        (run,) = self.client.search_runs([self.id], "tags.`eblock.step` = 'search'", max_results=1)
        newest = max(entry.path for entry in self.client.list_artifacts(run.info.run_id, "bank"))
        return read_bank(Path(self.client.download_artifacts(run.info.run_id, newest)))

    def list_differences(self, reference: SearchCheckpoint) -> list[str]:
        actual = self.read_newest_bank()
        children = self.client.search_runs([self.id], "tags.`eblock.child` LIKE '%'")
        logged = sorted(
            (int(run.data.tags["eblock.child"].split("-")[0]), run.data.metrics.get("fitness")) for run in children
        )
        checks = {
            "history": (actual.state.history, actual.state.winner) == (reference.state.history, reference.state.winner),
            "weights": actual.entries.keys() == reference.entries.keys()
            and all(entry.equal(reference.entries[name]) for name, entry in actual.entries.items()),
            "logged children": logged == [(child.birth, child.fitness) for child in reference.state.history],
            "runs left running": not self.client.search_runs([self.id], "status = 'RUNNING'"),
        }
        return [name for name, passed in checks.items() if not passed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    random, trials = Random(options.seed), []
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ.update(MLFLOW_TRACKING_URI=f"sqlite:///{directory}/mlflow.db", EBLOCK_DATA_DIR=directory)
        reference_experiment = Experiment("reference")
        for _ in range(2):  # the first also prepares the data and starts the fork server
            start_time = time.monotonic()
            reference_experiment.run_search_until_killed(None)
        seconds = time.monotonic() - start_time
        reference = reference_experiment.read_newest_bank()
        while len(trials) < options.kills:
            experiment, kill_time = Experiment(f"kill at {time.time()}"), random.uniform(0, seconds)
            if not experiment.run_search_until_killed(kill_time):
                continue
            restarted = False
            try:
                steps.search(resume="latest")
            except InputError:  # killed before there was anything to save
                restarted = True
                run_search(experiment.id)
            trials.append(
                {"moment": kill_time, "restarted": restarted, "differences": experiment.list_differences(reference)}
            )
    exact_count = sum(not trial["differences"] for trial in trials)
    restart_count = sum(trial["restarted"] for trial in trials)
    summary = f"{exact_count} of {len(trials)} matched the reference; {restart_count} had no bank yet."
    print(json.dumps({"kills": len(trials), "exact": exact_count, "trials": trials}) if options.json else summary)
    sys.exit(exact_count < len(trials))


if __name__ == "__main__":
    main()
