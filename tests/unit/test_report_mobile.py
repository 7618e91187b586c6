"""The report on the `mobile` space, pretrained weights and the `probe` evaluator."""

from dataclasses import replace

import pytest

from pipeline.architecture import count_macs
from pipeline.report.diagnostics import assess_evolution
from pipeline.report.genes import MAX_LEGEND_SIZE, compute_gene_frequencies
from pipeline.report.history import History
from pipeline.report.network import summarize_mobile_network
from pipeline.report.results import Results
from pipeline.spaces.constrained import ConstrainedSpace
from tests.reports import add_retraining, make_network, make_record, render_page

SMALL = "mobilenetv3_small_050"
CUT = f"{SMALL},32,16,0,0/8,2,0,1,8/16,2,0,1,4/24,2,0,1,8,0,8,1,8"
SCRATCH = "scratch,32,8,2,0/8,1,0,1,2,1,2/16,2,1,3,2,5,2"


def make_mobile_record(chromosome, child_count=2, changes=None):
    """The winner has `chromosome`."""
    settings = {"space.kind": "mobile", "space.depth": None, "space.backbones": [SMALL], "budget.macs": "2M"}
    record = make_record(child_count=child_count, changes=settings | {"search.evaluator": "probe"} | (changes or {}))
    state = record.state
    state.shares_weights = state.supports_rescoring = state.fitness_is_accuracy = False
    for child in state.history:
        state.update_child(child.birth, final_fitness=None, macs=1000, latency_ms=0.5)
    state.update_child(state.winner, chromosome=state.make_space().parse_chromosome(chromosome))
    return record


def test_summary_marks_dropped_layers_blocks_and_channels():
    space = make_mobile_record(CUT).state.make_space()
    architecture = space.decode_chromosome(space.parse_chromosome(CUT))
    summary = summarize_mobile_network(architecture)
    assert [[row.layer is not None for row in block.rows] for block in summary.blocks] == [
        [True],
        [True, False],
        [True, False, True],
    ]
    narrowed = summary.blocks[1].rows[0]
    assert (narrowed.layer.expansion_width, narrowed.original.expansion_width) == (24, 40)
    assert summary.dropped_block_count == 2


@pytest.mark.parametrize("chromosome", [CUT, f"{SMALL},32", SCRATCH])
def test_only_a_network_without_a_backbone_is_said_to_be_from_scratch(chromosome):
    record = make_mobile_record(chromosome)
    networks = (make_network(role, record.data, 0.9) for role in ("winner", "mobilenet"))
    text = render_page(add_retraining(record, *networks)).text
    assert ("from scratch" in text, "fine-tuned" in text) == (chromosome == SCRATCH, chromosome != SCRATCH)


def test_published_table_labels_a_pretrained_model():
    record = add_retraining(make_mobile_record(CUT))
    record.state.data.name = "cifar10"
    assert "This model, pretrained" in render_page(record).text


def test_probe_fitness_is_not_shown_as_an_accuracy():
    text = render_page(make_mobile_record(CUT), with_charts=True).text
    assert "0.550" in text and "55.00%" not in text and "on the validation images" not in text


@pytest.mark.parametrize("budget", [{}, {"budget.macs": None, "budget.latency_ms": 1}])
def test_starting_network_is_the_best_founder(budget):
    record = make_mobile_record(CUT, 40, {"search.founder": True, "search.population": 2} | budget)
    state = record.state
    founders = ConstrainedSpace(
        state.make_space(), state.settings.budget, state.settings.objective, lambda network: count_macs(network) / 3e5
    ).founders
    for birth, chromosome in enumerate(founders):
        state.update_child(birth, chromosome=chromosome, parents=())
    state.update_child(len(founders) - 1, fitness=0.99)
    state.update_child(0, finalist_accuracy=0.5)  # ranked higher, though its fitness is lower
    history = History(state)
    assert len(history.founders) == len(founders) > 2
    assert assess_evolution(history, Results(record, history)).start.birth == len(founders) - 1


def test_mobilenet_baseline_gives_the_verdict_if_it_is_the_starting_network():
    record, whole = make_mobile_record(CUT), f"{SMALL},32"
    record.state.update_child(0, chromosome=record.state.make_space().parse_chromosome(whole))
    baseline = replace(make_network("mobilenet", record.data, 0.7), chromosome=whole)
    add_retraining(record, make_network("winner", record.data, 0.9), baseline)
    assert "Evolution improved on the starting network" in render_page(record).text


def test_many_numeric_choices_are_merged_into_ranges():
    families = compute_gene_frequencies(History(make_mobile_record(CUT, 400).state))
    assert max(len(family.legend) for family in families) > MAX_LEGEND_SIZE
    assert max(len(family.legend_entries) for family in families) <= MAX_LEGEND_SIZE


def test_settings_omit_what_the_space_and_the_probe_do_not_use():
    settings = render_page(make_mobile_record(CUT)).text.split("All settings")[1]
    assert "backbones" in settings and "transition" not in settings and "learning_rate" not in settings
