import os
import shutil
import sys
import uuid
from pathlib import Path

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
for name in [name for name in os.environ if name.startswith(("MLFLOW_TRACKING_", "MLFLOW_RUN_", "MLFLOW_EXPERIMENT_"))]:
    del os.environ[name]
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    os.environ["EBLOCK_DATA_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def use_store(monkeypatch, tmp_path):
    """Return a function that points this process and its children at a new experiment in the store at `uri`."""
    import mlflow

    def create_client(uri):
        client = mlflow.MlflowClient(uri)
        location = None if uri.startswith("http") else str(tmp_path / "artifacts")
        client.experiment_id = client.create_experiment(uuid.uuid4().hex, location)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.experiment_id)
        return client

    monkeypatch.chdir(tmp_path)
    return create_client


@pytest.fixture
def client(use_store, database):
    return use_store(database)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    from tests.servers import create_mlflow_server

    with create_mlflow_server(tmp_path_factory.mktemp("server")) as server:
        yield server
