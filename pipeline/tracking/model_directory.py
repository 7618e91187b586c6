"""The files of an MLflow model that loads without this package."""

import hashlib
from importlib.metadata import version
from pathlib import Path

import mlflow
import numpy as np
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec

from pipeline.export.classifier import Classifier, save_classifier
from pipeline.export.formats import FORMATS

BUNDLED_SOURCES = ("data/pixels.py", "export/serving.py", "tracking/pyfunc_loader.py")
CODE_DIRECTORY = "code"
ONNX_FILE_NAME = "model.onnx"
REQUIREMENTS = ("mlflow", "torch", "pillow")


def _copy_sources(code_directory: Path) -> str:
    """Copy `BUNDLED_SOURCES` into a package in `code_directory`, and return the package's name.

    The name contains their hash, so that models of different releases do not share entries of `sys.modules`.
    """
    sources = {name: (Path(__file__).parents[1] / name).read_bytes() for name in BUNDLED_SOURCES}
    package = f"eblock_model_{hashlib.sha256(b''.join(sources.values())).hexdigest()[:12]}"
    for name, source in sources.items():
        path = code_directory / package / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source)
    return package


def save_model_directory(classifier: Classifier, directory: Path, onnx: bool) -> Model:
    """Write the `pytorch` and `python_function` flavors, the weights file and, if `onnx`, the ONNX graph."""
    metadata, model = classifier.metadata, Model()
    inputs = Schema([TensorSpec(np.dtype("uint8"), (-1, *metadata.prepared_shape))])
    outputs = Schema([TensorSpec(np.dtype("float32"), (-1, len(metadata.classes)))])
    mlflow.pytorch.save_model(
        classifier,
        str(directory),
        mlflow_model=model,
        signature=ModelSignature(inputs, outputs),
        input_example=classifier.make_example_input(metadata.prepared_shape).numpy(),
        serialization_format="pt2",
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in REQUIREMENTS],
        metadata=metadata.model_dump(mode="json", exclude={"architecture"}),
    )
    # MLflow's server casts a request to the input schema's dtype before the model can validate it, which turns
    # floats from 0 to 1 into zeros. So the input schema is used only for tracing.
    model.signature = ModelSignature(outputs=outputs)
    loader_module = f"{_copy_sources(directory / CODE_DIRECTORY)}.tracking.pyfunc_loader"
    mlflow.pyfunc.add_to_model(
        model, loader_module, code=CODE_DIRECTORY, conda_env="conda.yaml", python_env="python_env.yaml"
    )
    model.save(str(directory / "MLmodel"))
    save_classifier(classifier, directory)
    if onnx:
        content = FORMATS["onnx"].serialize_model(FORMATS["onnx"].fold_classifier(classifier), metadata)
        (directory / ONNX_FILE_NAME).write_bytes(content)
    return model
