"""The exported files of random children, in their real runtimes."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from tflite_micro.python.tflite_micro.runtime import Interpreter as MicroInterpreter

from pipeline.architecture import DenseArchitecture, Layer, LayerOptions, Shape
from pipeline.architecture.graph import NodeType
from pipeline.architecture.memory import estimate_flash_bytes, estimate_ram_bytes
from pipeline.export.folding import compute_logits
from pipeline.export.formats import FORMATS
from tests.children import SPACES, sample_classifier, serialize_classifier
from tests.classifiers import CLASSES, compute_probabilities, make_classifier, make_images
from tests.support import ROOT

# Pools of 5 x 6 maps by 4, maximum pools with a stride, and 12 inputs to a concatenation
STRIDED_LAYERS = Layer(1, (0,), 4, 10, 4, 2), Layer(2, (1,), 4, 9, 4, 2), Layer(3, (0, 2), 4, 4, 4)
IRREGULAR = DenseArchitecture(
    Shape(5, 6, 1), 3, 4, (STRIDED_LAYERS, tuple(Layer(i, (0,), 2, 4, 2) for i in range(1, 12)))
)


def assert_matches_module(classifier, format_name, float_tolerance=1e-5):
    """An int8 file's error must be a small part of the variation between images."""
    images = make_images(classifier.metadata.architecture.image, 16)
    predict_image = FORMATS[format_name].load_predictor(serialize_classifier(classifier, format_name))
    actual = np.concatenate([predict_image(image[None]) for image in images])
    expected = compute_probabilities(classifier, images)
    if FORMATS[format_name].scheme:
        assert np.abs(actual - expected).mean() < 0.25 * expected.std(0).mean()
    else:
        np.testing.assert_allclose(actual, expected, atol=float_tolerance)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("space", SPACES)
def test_random_child_matches_its_module(space, format_name):
    assert_matches_module(sample_classifier(space), format_name)


@pytest.mark.parametrize("format_name", FORMATS)
def test_irregular_windows_and_long_concatenations_match_the_module(format_name):
    assert_matches_module(make_classifier(IRREGULAR._replace(layer_options=LayerOptions("none")), {}), format_name)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("activation", ["silu", "gelu", "hardswish"])
def test_smooth_activation_matches_the_module(activation, format_name):
    architecture = DenseArchitecture(Shape(6, 6, 3), 3, 8, ((Layer(1, (0,), 8, 6, 8),),), LayerOptions(activation))
    assert_matches_module(make_classifier(architecture, {}), format_name, float_tolerance=3e-4)


@pytest.mark.parametrize("space", SPACES)
def test_int8_graph_equals_the_module_before_rounding(space):
    classifier = sample_classifier(space)
    images = torch.tensor(make_images(classifier.metadata.architecture.image, 4))
    logits = compute_logits(FORMATS["tflite-int8"].fold_classifier(classifier), images)
    torch.testing.assert_close(logits, classifier.logits(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("format_name", ["tflite", "tflite-int8"])
@pytest.mark.parametrize("space", SPACES)
def test_micro_interpreter_agrees_with_litert_in_the_estimated_arena(space, format_name):
    classifier, export_format = sample_classifier(space), FORMATS[format_name]
    architecture, content = classifier.metadata.architecture, serialize_classifier(classifier, format_name)
    interpreter = MicroInterpreter.from_bytes(content, arena_size=export_format.estimate_ram_bytes(architecture))
    predict_image = export_format.load_predictor(content)
    for image in make_images(architecture.image, 16)[:2, None]:
        interpreter.set_input(image, 0)
        interpreter.invoke()
        actual = (interpreter.get_output(0) + 128.0) / 256 if export_format.scheme else interpreter.get_output(0)
        np.testing.assert_allclose(actual, predict_image(image), atol=0.03 if export_format.scheme else 1e-5)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("space", SPACES)
def test_memory_estimates_are_at_most_15_percent_over(space, seed):
    classifier = sample_classifier(space, seed)
    architecture, content = classifier.metadata.architecture, serialize_classifier(classifier, "tflite-int8")
    assert len(content) <= estimate_flash_bytes(architecture) <= 1.15 * len(content)
    MicroInterpreter.from_bytes(content, arena_size=estimate_ram_bytes(architecture))
    with pytest.raises(RuntimeError, match="failed to allocate"):
        MicroInterpreter.from_bytes(content, arena_size=round(estimate_ram_bytes(architecture) / 1.15))


def test_graph_under_a_ram_budget_has_channel_groups_and_no_explicit_pad():
    architecture = sample_classifier("backbone_ram").metadata.architecture
    kinds = {node.kind for node in FORMATS["tflite-int8"].lower_graph(architecture)}
    assert NodeType.CONCATENATE in kinds and NodeType.ZERO_PAD not in kinds
    assert estimate_ram_bytes(architecture) < 0.9 * estimate_ram_bytes(architecture._replace(minimizes_ram=False))


def test_onnx_layout_changes_no_probability(monkeypatch):
    classifier = make_classifier(
        sample_classifier("backbone").metadata.architecture._replace(image=Shape(30, 32, 3)), {}
    )
    images, export_format = make_images((30, 32, 3), 4), FORMATS["onnx-int8"]
    contents = [serialize_classifier.__wrapped__(classifier, export_format.name)]
    monkeypatch.setattr("pipeline.export.onnx.pad_channels", lambda model: model)
    monkeypatch.setattr("pipeline.export.onnx.count_merged_columns", lambda *_: 1)
    contents.append(serialize_classifier.__wrapped__(classifier, export_format.name))
    assert contents[0] != contents[1]
    np.testing.assert_allclose(*(export_format.load_predictor(content)(images) for content in contents), atol=1e-6)


@pytest.mark.parametrize("space", SPACES)
def test_tflite_int8_has_only_integer_tensors(space):
    model = schema.ModelT.InitFromPackedBuf(serialize_classifier(sample_classifier(space), "tflite-int8"))
    types = {tensor.type for tensor in model.subgraphs[0].tensors}
    assert types == {schema.TensorType.UINT8, schema.TensorType.INT8, schema.TensorType.INT32}


@pytest.mark.parametrize("space", SPACES)
def test_onnx_runtime_dequantizes_only_the_logits(space, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 3
    onnxruntime.InferenceSession(serialize_classifier(sample_classifier(space), "onnx-int8"), options)
    operators = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    assert "QuantizeLinear" not in operators
    assert operators.count("DequantizeLinear") == 1


@pytest.mark.parametrize("format_name", ["onnx", "onnx-int8"])
def test_onnx_file_is_valid_and_takes_any_batch_size(format_name):
    classifier = sample_classifier("backbone")
    content = serialize_classifier(classifier, format_name)
    onnx.checker.check_model(content, full_check=True)
    images = make_images(classifier.metadata.architecture.image, 3)
    predict_images = FORMATS[format_name].load_predictor(content)
    np.testing.assert_allclose(predict_images(images)[2:], predict_images(images[2:]), atol=1e-5)


@pytest.mark.parametrize("format_name", FORMATS)
def test_file_has_its_classes_and_preprocessing_and_no_local_path(format_name):
    classifier = sample_classifier("mobile")
    content = serialize_classifier(classifier, format_name)
    if FORMATS[format_name].container == "onnx":
        text = {entry.key: entry.value for entry in onnx.load_from_string(content).metadata_props}["eblock"]
    else:
        model = schema.ModelT.InitFromPackedBuf(content)
        text = bytes(model.buffers[{entry.name: entry.buffer for entry in model.metadata}[b"eblock"]].data)
    assert json.loads(text) == {
        "classes": list(CLASSES),
        "input_shape": list(classifier.metadata.architecture.image),
        "preprocessing": classifier.metadata.preprocessing,
    }
    assert str(ROOT).encode() not in content
    assert b".py" not in content
