"""Times the `eblock` commands from outside, with trainings of one step, so that what remains is their overhead.

    python benchmarks/commands.py digits flowers.zip --json commands.json
    python benchmarks/commands.py digits --baseline ../older-checkout --full-run

Each round starts with an empty store and an empty cache of prepared data. `search start` ends at the line that
announces the search, just before its first checkpoint and its first step. CPU seconds are user plus system time, of all
processes. Bytecode is compiled first. The first round may also download weights and compile kernels, so the median
of the rounds is reported.
"""

import argparse
import compileall
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import psutil
from PIL import Image

from pipeline.data import BUILTIN_DATASETS, PreparedDataset
from pipeline.data.workers import count_cores

SHORTEST_PLAN = (
    "search.generations=1 search.population=4 search.steps=1 search.warmup=0 search.score_images=64 finalists.count=0"
    " retrain.steps=1 retrain.seeds=1"
)
SEARCH_ANNOUNCEMENT = re.compile(r"Search [0-9a-f]{32}: ")


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float


class Measurement(NamedTuple):
    total: Timing
    until_search: Timing | None


def measure_command(checkout: Path, directory: Path, *arguments: str) -> Measurement:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    environment |= {"PYTHONPATH": str(checkout), "EBLOCK_DATA_DIR": str(directory / "cache")}
    command, lines, until_search = [sys.executable, "-m", "pipeline", *arguments], [], None
    start_time, start_cpu_seconds = time.monotonic(), sum(os.times()[2:4])
    with psutil.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        for line in process.stderr:
            lines.append(line)
            if SEARCH_ANNOUNCEMENT.match(line):
                until_search = Timing(time.monotonic() - start_time, sum(process.cpu_times()[:4]))
    if process.returncode:
        sys.exit(f"`eblock {' '.join(arguments)}` exited with code {process.returncode}:\n{''.join(lines)}")
    return Measurement(Timing(time.monotonic() - start_time, sum(os.times()[2:4]) - start_cpu_seconds), until_search)


def write_images(directory: Path, file_count: int) -> None:
    """Write the prepared training images to `directory`/images as JPEG files."""
    (prepared_directory,) = (directory / "cache" / "prepared").iterdir()
    images = PreparedDataset.open(prepared_directory).split("train").images
    (directory / "images").mkdir()
    for index, pixels in enumerate(islice(cycle(images), file_count)):
        Image.fromarray(pixels.squeeze()).save(directory / "images" / f"{index}.jpg", quality=90)


def measure_round(checkout: Path, data: str, file_count: int, full_run: bool) -> Iterator[tuple[str, Timing]]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if full_run:
            yield "run", measure_command(checkout, directory, "run", "--data", data).total
        else:
            yield "prepare-data", measure_command(checkout, directory, "prepare-data", "--data", data).total
            search = measure_command(checkout, directory, "search", "--set", SHORTEST_PLAN)
            assert search.until_search, "the search did not print SEARCH_ANNOUNCEMENT"
            yield "search start", search.until_search
            yield "search, shortest plan", search.total
            yield "retrain, 1 step", measure_command(checkout, directory, "retrain").total
        write_images(directory, file_count)
        yield "report", measure_command(checkout, directory, "report").total
        for case, path in (("predict, 1 file", "images/0.jpg"), (f"predict, {file_count:,} files", "images")):
            yield case, measure_command(checkout, directory, "predict", "latest", path).total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="*", default=["digits"], help="`digits` (the default) or paths")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--files", type=int, default=1000, help="the larger file count of `predict`")
    parser.add_argument("--baseline", type=Path, help="another checkout, whose commands alternate with this one's")
    parser.add_argument("--full-run", action="store_true", help="time the default `run` in place of its first steps")
    parser.add_argument("--json", type=Path, help="write all figures to this file")
    options = parser.parse_args()
    checkouts = {"baseline": options.baseline.resolve()} if options.baseline else {}
    checkouts["current"] = Path(__file__).resolve().parents[1]
    for checkout in checkouts.values():
        compileall.compile_dir(checkout / "pipeline", quiet=1)

    timings: dict[tuple[str, str, str], list[Timing]] = {}
    for data in options.data * options.repeats:
        source = data if data in BUILTIN_DATASETS else str(Path(data).resolve())
        rounds = [measure_round(checkout, source, options.files, options.full_run) for checkout in checkouts.values()]
        for results in zip(*rounds, strict=True):
            for side, (case, timing) in zip(checkouts, results, strict=True):
                timings.setdefault((Path(data).name, case, side), []).append(timing)

    rows = []
    for (data, case, side), rounds_of_case in timings.items():
        median = Timing(*map(statistics.median, zip(*rounds_of_case, strict=True)))
        print(f"{data:14}{case:24}{side:10}{median.seconds:7.2f} s {median.cpu_seconds:7.2f} CPU s")
        rounds_as_json = [timing._asdict() for timing in rounds_of_case]
        rows.append({"data": data, "case": case, "side": side, **median._asdict(), "rounds": rounds_as_json})
    if options.json:
        versions = {name: version(name) for name in ("mlflow", "torch")} | {"python": platform.python_version()}
        machine = {"cores": count_cores(), "processor": platform.machine(), **versions}
        options.json.write_text(json.dumps({"machine": machine, "timings": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
