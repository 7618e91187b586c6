"""Time per child, memory and disk over a search of thousands of tiny children, where bookkeeping is most of the cost.

python benchmarks/long_search.py --children 5000 --json
"""

import argparse
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

CHILDREN_PER_GENERATION = 8
SETTINGS = (
    "space.depth=3 space.growth=4,8 budget.macs=150k search.population=16 search.steps=4 search.batch_size=16"
    " search.warmup=1 search.score_images=32 finalists.count=0"
)


def count_logged_children(directory: Path) -> int:
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{directory}/mlflow.db?mode=ro", uri=True)) as database:
        return database.execute("select count(*) from tags where key = 'eblock.child'").fetchone()[0]
    return 0


def measure_search(child_count: int, directory: Path) -> dict[str, object]:
    settings = f"{SETTINGS} search.generations={child_count // CHILDREN_PER_GENERATION}"
    command = [sys.executable, "-m", "pipeline", "search", "--data", "digits", "--json", "--set", settings]
    environment = os.environ | {
        "EBLOCK_DATA_DIR": str(directory),
        "MLFLOW_TRACKING_URI": f"sqlite:///{directory}/mlflow.db",
    }
    process = psutil.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE)
    samples = []  # children logged, wall seconds, CPU seconds, resident bytes
    while process.poll() is None:
        with suppress(psutil.Error):
            samples.append(
                (
                    count_logged_children(directory),
                    time.monotonic(),
                    sum(process.cpu_times()[:2]),
                    process.memory_info().rss,
                )
            )
        time.sleep(0.5)
    result, tenths = json.load(process.stdout), []
    for tenth in range(10):
        first, *_, last = (sample for sample in samples if tenth < 10 * sample[0] / child_count < tenth + 1)
        new_child_count = last[0] - first[0]
        tenths.append(
            {
                "children": child_count * (tenth + 1) // 10,
                "ms_per_child": round(1000 * (last[1] - first[1]) / new_child_count, 1),
                "cpu_ms_per_child": round(1000 * (last[2] - first[2]) / new_child_count, 1),
                "memory_mb": round(last[3] / 1e6),
            }
        )
    return {"run_id": result["run_id"], "tenths": tenths, "banks_on_disk": len(list(directory.rglob("*.safetensors")))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--children", type=int, default=5000)
    parser.add_argument("--keep", type=Path, help="a new directory to leave the store in")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (options.keep or Path(temporary_directory)).resolve()
        directory.mkdir(exist_ok=True)
        print(json.dumps(measure_search(options.children, directory), indent=None if options.json else 1))


if __name__ == "__main__":
    main()
