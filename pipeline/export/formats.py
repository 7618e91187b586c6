"""The export formats: each one's graph, quantization scheme, writer and runtime. The runtimes are optional."""

import json
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from pipeline.architecture import Architecture
from pipeline.architecture.graph import Graph, NodeType
from pipeline.architecture.memory import estimate_arena_bytes, lower_export_graph, plan_arena
from pipeline.errors import InputError
from pipeline.export.classifier import Classifier
from pipeline.export.folding import FoldedModel, fold_classifier
from pipeline.export.quantization import QuantizationScheme, QuantizedModel
from pipeline.storage.model import ModelMetadata

METADATA_KEY = "eblock"
REQUIRED_MODULES = {"onnx": ("onnx", "onnxruntime"), "tflite": ("ai_edge_litert",)}
# On x86 without VNNI, ONNX Runtime adds two products in int16, which overflows for weights beyond 64.
ONNX_SCHEME = QuantizationScheme(64, frozenset([NodeType.MAX_POOL]))
TFLITE_SCHEME = QuantizationScheme(
    127, frozenset(map(NodeType, ["max_pool", "average_pool", "concatenate", "zero_pad", "minimum_pad"]))
)

Predictor = Callable[[np.ndarray], np.ndarray]  # from one uint8 image, 1 x H x W x C, to probabilities, 1 x classes


def _load_onnx(content: bytes) -> Predictor:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda image: session.run(None, {"images": image})[0]


def _load_tflite(content: bytes) -> Predictor:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    (images,), (probabilities,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = probabilities["quantization"]

    def predict_image(image: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(images["index"], image)
        interpreter.invoke()
        return (interpreter.get_tensor(probabilities["index"]).astype(np.float32) - zero_point) * (scale or 1)

    return predict_image


class ExportFormat(NamedTuple):
    container: str  # the file suffix, the module of its writer, and the extra that installs its runtime
    scheme: QuantizationScheme | None = None

    @property
    def name(self) -> str:
        return f"{self.container}-int8" if self.scheme else self.container

    @property
    def is_installed(self) -> bool:
        return all(map(find_spec, REQUIRED_MODULES[self.container]))

    def require_installation(self, option: str) -> None:
        if not self.is_installed:
            extra = self.container
            raise InputError(f'{option} needs the {extra} extra. In the checkout, run: pip install ".[{extra}]"')

    def lower_graph(self, architecture: Architecture) -> Graph:
        return lower_export_graph(architecture, self.container == "tflite", self.scheme is not None)

    def fold_classifier(self, classifier: Classifier) -> FoldedModel:
        return fold_classifier(classifier, self.lower_graph(classifier.metadata.architecture))

    def serialize_model(self, model: FoldedModel | QuantizedModel, metadata: ModelMetadata | None) -> bytes:
        entries = {METADATA_KEY: _format_metadata(metadata)} if metadata else {}
        return import_module(f"pipeline.export.{self.container}").serialize_model(model, entries)

    def load_predictor(self, content: bytes) -> Predictor:
        """Load a file into its runtime, on one CPU thread."""
        return _load_onnx(content) if self.container == "onnx" else _load_tflite(content)

    def estimate_ram_bytes(self, architecture: Architecture) -> int:
        """Return the tensor arena of TensorFlow Lite Micro, or for ONNX the peak size of the activations."""
        graph, element_size = self.lower_graph(architecture), 1 if self.scheme else 4
        if self.container == "tflite":
            return estimate_arena_bytes(graph, element_size)
        return plan_arena(graph, element_size).size


def _format_metadata(metadata: ModelMetadata) -> str:
    document = {
        "classes": metadata.classes,
        "input_shape": metadata.architecture.image,
        "preprocessing": metadata.preprocessing,
    }
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


FORMATS = {
    export_format.name: export_format
    for container, scheme in (("onnx", ONNX_SCHEME), ("tflite", TFLITE_SCHEME))
    for export_format in (ExportFormat(container), ExportFormat(container, scheme))
}
