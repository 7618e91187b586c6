"""Inputs for the report's tests, and a parser of its page."""

import functools
import os
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory, mkdtemp
from unittest.mock import patch

import numpy as np

from pipeline.architecture import count_macs, count_params
from pipeline.data import prepare
from pipeline.records.dataset import DatasetInfo
from pipeline.records.results import TrainedNetwork
from pipeline.records.search import Child, SearchState
from pipeline.report import (
    REPORT_FILE,
    ModelRecord,
    ReportLocation,
    RetrainingRecord,
    SearchRecord,
    charts,
)
from pipeline.report.page import write_report
from pipeline.settings import DataSettings, Settings, change_settings

GENERATION_SIZE = 8
LOCATION = ReportLocation("4567cdef", "sqlite:////my runs/mlflow.db")
PROGRAMS = ("eblock", "mlflow", "export")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.fragments, self.commands = html, [], [], []
        self.feed(html)
        self.text = " ".join("".join(self.fragments).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.fragments.append(data)
        if self.tags and self.tags[-1] == ("pre", {"class": "shell"}) and data.strip().startswith(PROGRAMS):
            self.commands.append(data)

    def find_command(self, fragment):
        (command,) = {command for command in self.commands if fragment in command}
        return command


def render_page(*records, location=LOCATION, with_charts=False):
    """Charts take most of a page's time, so by default they are empty."""
    skip_charts = patch.multiple(
        charts, **{name: lambda *_, **__: "" for name in vars(charts) if name.startswith("plot_")}
    )
    with TemporaryDirectory() as directory, nullcontext() if with_charts else skip_charts:
        write_report(records, location, Path(directory))
        return Page(Path(directory, REPORT_FILE).read_text())


@functools.cache
def prepare_noise(classes=tuple("abcdefgh"), counts=250, channels=3):
    """Prepare `counts` random images of each class, half of them for testing."""
    labels = np.repeat(classes, counts)
    images = np.random.default_rng(0).integers(0, 256, (len(labels), 8, 8, channels), np.uint8)
    path = Path(mkdtemp(dir=os.environ["EBLOCK_DATA_DIR"])) / "noise.npz"
    np.savez(path, x=images, y=labels)
    return prepare(str(path), DataSettings(test_share=0.5))


def make_state(data, child_count=24, changes=None):
    """Each child is its predecessor with one gene changed. Final fitness reverses the last generation's order."""
    settings = change_settings(
        Settings(), {"space.kind": "ops", "space.depth": 5, "budget.macs": "1G"} | (changes or {})
    )
    info = DatasetInfo(name=data.name, digest=data.digest, shape=data.shape, classes=data.classes)
    state = SearchState(id="lineage", settings=settings, data=info, shares_weights=True, supports_rescoring=True)
    space, random = state.make_space(), Random(0)
    while space.find_infeasibility(chromosome := space.sample_chromosome(random)):
        pass
    for birth in range(child_count):
        index = random.randrange(len(chromosome))
        mutant = (*chromosome[:index], random.choice(space.genes[index].choices), *chromosome[index + 1 :])
        chromosome = chromosome if space.find_infeasibility(mutant) else mutant
        architecture, fitness = space.decode_chromosome(chromosome), 0.4 + 0.3 * birth / child_count
        state.generation = birth // GENERATION_SIZE + 1
        state.history.append(
            Child(
                birth=birth,
                generation=state.generation,
                chromosome=chromosome,
                parents=(birth - 1,) if birth else (),
                param_count=count_params(architecture),
                macs=count_macs(architecture),
                fitness=fitness,
                final_fitness=1.4 - fitness if birth >= child_count - GENERATION_SIZE else None,
            )
        )
    state.winner = child_count - 1 if child_count else None
    return state


def make_network(role, data, accuracy, seed_count=4):
    random, labels, class_count = np.random.default_rng(len(role)), data.split("test").labels, len(data.classes)
    wrong_labels = (labels + random.integers(1, class_count, (seed_count, len(labels)))) % class_count
    return TrainedNetwork(
        role=role,
        name=f"the {role}",
        chromosome="5,5",
        param_count=120_000,
        macs=14_800_000,
        seconds=300,
        predictions=np.where(random.random(wrong_labels.shape) < accuracy, labels, wrong_labels),
        confidence=random.random(len(labels)),
        validation_accuracy=[accuracy] * seed_count,
        curve=[(epoch, 2 / epoch, accuracy - 0.4 / epoch) for epoch in range(1, 21)],
    )


def make_record(data=None, child_count=8, changes=None, **fields):
    data, defaults = data or prepare_noise(), {"run_id": "0123abcd", "name": "a search", "run_state": "finished"}
    return SearchRecord(state=make_state(data, child_count, changes), data=data, **defaults | fields)


def add_retraining(record, *networks, birth=None, changes=None, has_onnx=False):
    """Add the newest retraining. Its first network is the child `birth`, by default the winner."""
    state, number = record.state, len(record.retrainings) + 1
    first, *others = networks or (make_network("winner", record.data, 0.9), make_network("densenet", record.data, 0.8))
    child = state.history[state.winner if birth is None else birth]
    retraining = RetrainingRecord(
        run_id=f"retraining{number}",
        end_time=datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=number),
        settings=change_settings(state.settings, {"retrain.seeds": len(first.predictions)} | (changes or {})),
        networks=[replace(first, chromosome=state.make_space().format_chromosome(child.chromosome)), *others],
        model=ModelRecord(f"models:/m-{number}", has_onnx),
    )
    record.retrainings.append(retraining)
    return record
