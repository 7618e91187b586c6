import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

from pipeline.analysis.statistics import Agreement
from pipeline.report.genes import compute_gene_frequencies
from pipeline.report.history import History
from pipeline.report.mistakes import compute_confusion, encode_thumbnail, list_mistakes
from pipeline.report.network import summarize_dense_blocks
from tests.reports import add_retraining, make_network, make_record, make_state, prepare_noise, render_page

MARKUP_NAMES = ("<script>", "=1+1", "a'b", "$x$", "猫と犬", '"><img src=x>', "{{ 7 * 7 }}", "</title>&amp;")


def list_ranked_births(page):
    table = page.html.split("The best children")[1].split("</table>")[0]
    return list(map(int, re.findall(r'<td class="text">(\d+)', table)))


@pytest.mark.parametrize("kind", ["ops", "wired", "elastic"])
def test_drawing_shows_the_winners_connections(kind):
    record = make_record(changes={"space.kind": kind})
    architecture = record.state.make_space().decode_chromosome(record.state.history[-1].chromosome)
    attributes = [values["data-inputs"] for _, values in render_page(record).tags if "data-inputs" in values]
    assert [tuple(map(int, text.split())) for text in attributes] == [
        layer.inputs for block in architecture.blocks for layer in block
    ]


def test_block_inputs_are_the_outputs_of_the_stem_and_the_transitions():
    state = make_state(prepare_noise(), 1)
    architecture = state.make_space().decode_chromosome(state.history[0].chromosome)
    blocks = summarize_dense_blocks(architecture)
    assert [block.input_shape.height for block in blocks] == [8, 4, 2]
    assert blocks[0].input_shape.channels == architecture.stem


@pytest.mark.parametrize(
    ("accuracy", "seed_count", "expected"),
    [
        (0.9, 4, "The winner is better than DenseNet"),
        (0.7, 4, "The winner is worse than DenseNet"),
        (0.95, 1, "Too little evidence to tell the winner from DenseNet"),
    ],
)
def test_headline_states_the_verdict(accuracy, seed_count, expected):
    data = prepare_noise()
    networks = [make_network("winner", data, accuracy, seed_count), make_network("densenet", data, 0.8)]
    assert expected in render_page(add_retraining(make_record(child_count=1), *networks)).text


def test_user_text_is_escaped_and_no_resource_is_loaded():
    record = add_retraining(make_record(prepare_noise(MARKUP_NAMES, 20), name=MARKUP_NAMES[7]))
    record.state.data.name, record.state.hardware = MARKUP_NAMES[5], "<script>"
    page = render_page(record, record, with_charts=True)
    assert all(name in page.text for name in MARKUP_NAMES)
    assert not {"script", "link", "iframe", "a"} & {tag for tag, _ in page.tags}
    assert all(values["src"].startswith("data:image/") for _, values in page.tags if "src" in values)
    assert {values["title"] for _, values in page.tags if values.get("scope") == "row"} == set(MARKUP_NAMES)
    assert "url(" not in page.html


@pytest.mark.parametrize(("child_count", "expected"), [(0, "No child has been scored"), (20, "no winner yet")])
def test_interrupted_search_shows_the_resume_command(child_count, expected):
    record = make_record(child_count=child_count, run_state="interrupted")
    record.state.winner = None
    text = render_page(record, with_charts=True).text
    assert expected in text and "eblock search --resume 0123abcd" in text


@pytest.mark.parametrize(
    ("births", "expected"), [([3], "1 \u00d7 no input"), (range(8), "Every child so far has failed")]
)
def test_infeasible_children_are_counted_and_not_decoded(births, expected):
    record = make_record(changes={"space.kind": "wired"})
    record.state.winner = None
    for birth in births:
        cleared = dict.fromkeys(["final_fitness", "macs", "param_count"])
        record.state.update_child(birth, chromosome=(0, 1), fitness=-1.0, failure="no input", **cleared)
    assert expected in render_page(record).text


def test_table_follows_the_ranking_of_the_search():
    record = make_record(child_count=24, changes={"objective.macs": 0.1})
    record.state.update_child(20, finalist_accuracy=0.1)
    assert list_ranked_births(render_page(record)) == [child.birth for child in record.state.rank_children()[:10]]


def test_child_that_failed_the_latency_check_is_not_ranked():
    record = make_record(child_count=3, changes={"budget.latency_ms": 1})
    for birth, latency_ms in enumerate([1.5, 0.9, 0.8]):
        record.state.update_child(birth, latency_ms=latency_ms, chromosome=(birth + 1, 5, 5, 5, 5))
    page = render_page(record)
    assert list_ranked_births(page) == [2, 1]
    assert "1 \u00d7 over the latency budget" in page.text


def test_lineage_changes_transform_the_first_child_into_the_winner():
    history = History(make_state(prepare_noise(), 24, {"space.kind": "elastic"}))
    lineage = history.trace_lineage()
    traits = history.get_traits(lineage[0].child)
    for ancestor in lineage:
        for trait, before, after in ancestor.changes:
            assert traits[trait] == before
            traits[trait] = after
    assert [ancestor.child.birth for ancestor in lineage] == list(range(24))
    assert traits == history.get_traits(history.best)


def test_gene_bands_show_the_frequency_of_each_choice():
    state = make_state(prepare_noise(), 16)
    for birth in range(16):
        state.update_child(birth, chromosome=(1 if birth < 6 else 2, 5, 5, 5, 5))
    (family,) = compute_gene_frequencies(History(state))
    assert family.panels[0].bands == [
        (family.legend[2][1], "0,100 0,0 100,0 100,100"),
        (family.legend[1][1], "0,100 0,25 100,100 100,100"),
    ]


def test_verdict_on_unbalanced_data_uses_balanced_accuracy():
    data = prepare_noise(("a", "b"), (100, 900))
    constant = replace(make_network("winner", data, 0.9), predictions=np.ones((4, 500), int))
    densenet = make_network("densenet", data, 0.8)
    text = render_page(add_retraining(make_record(data, 1), constant, densenet)).text
    expected = np.mean([balanced_accuracy_score(data.split("test").labels, row) for row in densenet.predictions])
    assert "worse than DenseNet" in text and f"50.00% against {expected:.2%}" in text
    assert "plain test accuracy is 90.00%. It is the first" in text
    assert "Always predicting the largest class, b50.00%90.00%" in text


@pytest.mark.parametrize("class_count", [8, 40])
def test_confusion_matrix_matches_scikit_learn(class_count):
    data = prepare_noise(tuple(f"c{index}" for index in range(class_count)), 20)
    network = make_network("winner", data, 0.7)
    confusion = compute_confusion(network, data)
    expected = confusion_matrix(data.split("test").labels, network.predictions[0])
    indices = list(map(data.classes.index, confusion.classes))
    assert np.array_equal(confusion.counts[:, : len(indices)], expected[np.ix_(indices, indices)])
    assert np.array_equal(confusion.counts.sum(axis=1), expected[indices].sum(axis=1))


def test_first_mistake_is_the_most_confident():
    data = prepare_noise()
    network, labels = make_network("winner", data, 0.9), data.split("test").labels
    index = np.argmax(network.confidence * (network.predictions[0] != labels))
    mistake = list_mistakes(network, data)[0]
    assert (mistake.image_index, mistake.true_class) == (index, data.classes[labels[index]])


@pytest.mark.parametrize(("channel_count", "shown_count"), [(1, 1), (2, 1), (3, 3), (4, 3)])
def test_thumbnail_has_the_colour_channels(channel_count, shown_count):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 6, channel_count), np.uint8)
    image = Image.open(io.BytesIO(base64.b64decode(encode_thumbnail(pixels).split(",")[1])))
    assert np.array_equal(np.atleast_3d(image), pixels[..., :shown_count])


def test_audit_shows_intervals_and_undefined_values():
    audit = {"bank": Agreement(0.5, 0.1, 0.8), "seeds": Agreement(0.7, None, None), "macs": Agreement(None, None, None)}
    text = render_page(make_record(child_count=0, audit=audit)).text
    assert "+0.50+0.10 to +0.80" in text and "undefined" in text


@pytest.mark.parametrize("name", ["cifar10", "flowers"])
def test_published_results_appear_only_for_cifar(name):
    record = add_retraining(make_record(child_count=1))
    record.state.data.name = name
    assert ("95.78%95.31%published" in render_page(record).text.replace(" ", "")) == (name == "cifar10")


def test_page_size_is_bounded_with_many_children_and_classes():
    data = prepare_noise(tuple(f"class {index}" for index in range(300)), 6)
    assert len(render_page(add_retraining(make_record(data, 2000)), with_charts=True).html) < 600_000
