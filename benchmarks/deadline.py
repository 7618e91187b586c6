"""Time `eblock run --minutes` from outside, alone and beside processes that each keep a core busy.

    python benchmarks/deadline.py flowers.zip                                  # 28 minutes
    python benchmarks/deadline.py flowers.zip --minutes 2 --busy-processes 0
    python benchmarks/deadline.py fashion-sample --minutes 3 --busy-processes 0

`fashion-sample` is 3,000 training images of Fashion-MNIST, a tenth of them for validation, with its whole test split.
Each run has a new tracking store and a new cache, so its time includes the data's preparation.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from pipeline.data import prepare
from pipeline.settings import DataSettings

FASHION_IMAGE_COUNT = 3000


def write_fashion_sample(path: Path) -> Path:
    train, test = map(prepare("fashion-mnist", DataSettings()).split, ("train", "test"))
    sample = {"x_train": train.images[:FASHION_IMAGE_COUNT], "y_train": train.labels[:FASHION_IMAGE_COUNT]}
    np.savez(path, **sample, x_test=test.images, y_test=test.labels)
    return path


def time_run(source: str, minutes: float, busy_count: int) -> tuple[float, dict]:
    """Return the wall-clock seconds and the result."""
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        if source == "fashion-sample":
            source = str(write_fashion_sample(Path(directory, "fashion-sample.npz")))
        for _ in range(busy_count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        command = [sys.executable, "-m", "pipeline", "run", "--data", source, "--minutes", str(minutes), "--json"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
        start_time = time.monotonic()
        output = subprocess.check_output(command, cwd=directory, env=environment | {"EBLOCK_DATA_DIR": directory})
        return time.monotonic() - start_time, json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--minutes", type=float, nargs="+", default=[1, 3, 10])
    parser.add_argument("--busy-processes", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    source = str(Path(options.data).resolve()) if Path(options.data).exists() else options.data
    print(
        "| Minutes | Busy processes | Seconds | Deviation | Children | Networks | Test accuracy |\n" + "|---" * 7 + "|"
    )
    for minutes in options.minutes:
        for busy_count in options.busy_processes:
            seconds, result = time_run(source, minutes, busy_count)
            timing = f"{minutes:g} | {busy_count} | {seconds:.1f} | {seconds / (60 * minutes) - 1:+.1%}"
            work = f"{result['children']} | {len(result['networks'])} | {result['test_accuracy']:.1%}"
            print(f"| {timing} | {work} |", flush=True)


if __name__ == "__main__":
    main()
