"""Times `prepare` on a directory of small files against one pass of torchvision's ImageFolder, and at a tenth the size.

    python benchmarks/prepare_data.py cifar10 --json prepare.json

The images of any built-in data set or path are written as PNG files. Every run is a new process with an empty cache
of prepared data. Imports are not timed on either side; starting worker processes is.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

from pipeline.data import prepare
from pipeline.data.workers import count_cores
from pipeline.settings.schema import DataSettings
from pipeline.storage.dataset import SPLITS

CASES = {
    "prepare-tenth": "prepare, a tenth of the files",
    "prepare": "prepare",
    "loader": "ImageFolder, default DataLoader",
    "tuned-loader": "ImageFolder, all cores, batches of 256",
}


def write_files(data: str, count: int, work_directory: Path) -> None:
    prepared = prepare(data, DataSettings())
    pairs = chain.from_iterable(zip(*prepared.split(name), strict=True) for name in SPLITS)
    for index, (pixels, label) in enumerate(islice(cycle(pairs), count)):
        paths = [work_directory / size / str(label) / f"{index}.png" for size in ("all", "tenth")]
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.squeeze()).save(paths[0], compress_level=1)
        if index % 10 == 0:
            paths[1].hardlink_to(paths[0])


def create_job(case: str, work_directory: Path) -> Callable[[], int]:
    """Return the function to time, with its imports done. It returns the image count."""
    directory = str(work_directory / ("tenth" if case == "prepare-tenth" else "all"))
    if case.startswith("prepare"):

        def run_prepare() -> int:
            counts = prepare(directory, DataSettings()).counts
            return sum(counts.values())

        return run_prepare
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import PILToTensor, ToTensor

    tuned = case == "tuned-loader"
    transform = PILToTensor() if tuned else ToTensor()
    options: dict[str, Any] = {"batch_size": 256, "num_workers": count_cores()} if tuned else {}
    return lambda: sum(len(labels) for _, labels in DataLoader(ImageFolder(directory, transform), **options))


def measure_case(case: str, work_directory: Path) -> dict[str, float]:
    """Return one run's wall and CPU seconds, and the peak resident memory of all its processes."""
    with tempfile.TemporaryDirectory(dir=work_directory) as cache:
        command = [sys.executable, __file__, str(work_directory), "--case", case]
        process = psutil.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "EBLOCK_DATA_DIR": cache})
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    peak, sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
                )
            time.sleep(0.1)
        return {**json.loads(process.communicate()[0]), "peak_mib": peak / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", default="cifar10", help="a built-in data set or a path (default: cifar10)")
    parser.add_argument("--files", type=int, default=60_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, nargs="?", const="-", help="write all figures to this file, or print them")
    parser.add_argument("--case", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        job, start = create_job(options.case, Path(options.data)), os.times()
        image_count, stop = job(), os.times()
        user, system, child_user, child_system, seconds = (end - begin for begin, end in zip(start, stop, strict=True))
        cpu_seconds = {"main_cpu_seconds": user + system, "worker_cpu_seconds": child_user + child_system}
        print(json.dumps({"images": image_count, "seconds": seconds, **cpu_seconds}))
        return

    with tempfile.TemporaryDirectory() as work_directory:
        write_files(options.data, options.files, Path(work_directory))
        rounds = [{case: measure_case(case, Path(work_directory)) for case in CASES} for _ in range(options.repeats)]
    seconds = {case: [result[case]["seconds"] for result in rounds] for case in CASES}
    median = {case: statistics.median(times) for case, times in seconds.items()}
    memory = {case: max(result[case]["peak_mib"] for result in rounds) for case in CASES}
    ratios = {
        "speedup_over_default_loader": median["loader"] / median["prepare"],
        "speedup_over_tuned_loader": median["tuned-loader"] / median["prepare"],
        "time_for_ten_times_the_files": median["prepare"] / median["prepare-tenth"],
        "memory_for_ten_times_the_files": memory["prepare"] / memory["prepare-tenth"],
    }
    versions = {name: version(name) for name in ("pillow", "pyarrow", "torch", "torchvision")}
    machine = {"cores": count_cores(), "processor": platform.machine(), "python": platform.python_version(), **versions}
    figures = json.dumps({"data": options.data, "machine": machine, **ratios, "rounds": rounds}, indent=1)
    if options.json == Path("-"):
        print(figures)
        return
    if options.json:
        options.json.write_text(figures)
    for case, title in CASES.items():
        spread = f"({min(seconds[case]):.2f} to {max(seconds[case]):.2f})"
        images = rounds[0][case]["images"]
        print(f"{title:40}{images:9,} files {median[case]:7.2f} s {spread:18}{memory[case]:6.0f} MiB")
    for name, ratio in ratios.items():
        print(f"{name.replace('_', ' '):40}{ratio:9.2f}x")


if __name__ == "__main__":
    main()
