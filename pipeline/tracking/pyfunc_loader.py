"""The loader module of a logged model's `python_function` flavor.

This file is copied into every logged model, so it imports the other copied files by relative path.
"""

from typing import Any

import mlflow
import numpy as np
import pandas as pd
import torch
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from ..export.serving import convert_batch


class PyfuncClassifier:
    """The model's `pytorch` flavor, preceded by input validation and preprocessing."""

    def __init__(self, model_directory: str) -> None:
        self.module = mlflow.pytorch.load_model(model_directory)
        self.preprocessing = (Model.load(model_directory).metadata or {})["preprocessing"]

    def get_raw_model(self) -> torch.nn.Module:
        return self.module

    @torch.no_grad()
    def predict(self, data: Any) -> np.ndarray:
        if isinstance(data, pd.DataFrame):
            data = data.squeeze("columns")
        try:
            images = convert_batch(data.tolist() if isinstance(data, pd.Series) else data, self.preprocessing)
        except ValueError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None  # HTTP 400 with this message
        return self.module(torch.from_numpy(images)).numpy()


_load_pyfunc = PyfuncClassifier  # the entry point that MLflow calls
