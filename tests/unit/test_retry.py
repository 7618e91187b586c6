"""Retries and the background uploader, against a loopback HTTP server that answers with a chosen status."""

import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import requests
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository

from pipeline.errors import ExecutionError
from pipeline.tracking import retry
from pipeline.tracking.uploader import BackgroundUploader
from tests.support import find_free_port


class StatusHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(self.server.statuses.pop(0) if len(self.server.statuses) > 1 else self.server.statuses[0])
        self.server.request_count += 1
        self.end_headers()

    do_DELETE = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_INTERVAL_SECONDS", 0.01)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with HTTPServer(("127.0.0.1", 0), StatusHandler) as server:
        server.request_count = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        uri = f"http://127.0.0.1:{server.server_port}"
        yield SimpleNamespace(uri=uri, is_server=True, has_responded=True, server=server)
        server.shutdown()


def call_rest_api(store):
    MlflowClient(store.uri).get_metric_history("0" * 32, "loss")


def call_artifact_api(store):
    HttpArtifactRepository(f"{store.uri}/api/2.0/mlflow-artifacts/artifacts/0").delete_artifacts("bank")


@pytest.mark.parametrize("call", [call_rest_api, call_artifact_api])
@pytest.mark.parametrize("status", [429, 500, 502, 503])
def test_a_transient_status_is_retried(store, call, status):
    store.server.statuses = [status, status, 200]
    retry.call_with_retry(store, lambda: call(store))
    assert store.server.request_count == 3


@pytest.mark.parametrize("call", [call_rest_api, call_artifact_api])
@pytest.mark.parametrize("status", [400, 401, 403, 404, 413])
def test_a_permanent_status_is_raised_after_one_request(store, call, status):
    store.server.statuses = [status, 200]
    with pytest.raises((MlflowException, requests.HTTPError), match=str(status)):
        retry.call_with_retry(store, lambda: call(store))
    assert store.server.request_count == 1


def test_a_download_from_a_closed_port_is_transient(store, tmp_path, monkeypatch):
    repository = HttpArtifactRepository(f"http://127.0.0.1:{find_free_port()}/api/2.0/mlflow-artifacts/artifacts/0")
    monkeypatch.setattr(repository, "list_artifacts", lambda path: [])
    with pytest.raises(MlflowException, match="failures occurred while downloading") as caught:
        repository.download_artifacts("bank", str(tmp_path))
    assert retry.is_transient(caught.value)


def test_a_store_that_has_never_answered_is_not_retried(store):
    store.server.statuses, store.has_responded = [503, 200], False
    with pytest.raises(MlflowException, match="503"):
        retry.call_with_retry(store, lambda: call_rest_api(store))


def test_the_uploader_gives_up_after_the_retry_timeout(store, monkeypatch):
    monkeypatch.setattr(retry, "SERVER_TIMEOUT_SECONDS", 0.05)
    store.server.statuses = [503]
    with closing(BackgroundUploader(store, lambda: None)) as uploader:
        uploader.submit_upload(lambda: call_artifact_api(store))
        with pytest.raises(ExecutionError, match=r"tracking store is unavailable .*503"):
            uploader.flush()


def test_the_uploader_reports_a_permanent_error_at_the_next_checkpoint(store):
    store.server.statuses = [403, 200]
    with closing(BackgroundUploader(store, lambda: None)) as uploader:
        uploader.submit_upload(lambda: call_artifact_api(store))
        uploader.wait_until_idle()
        with pytest.raises(requests.HTTPError, match="403"):
            uploader.submit_upload(lambda: None)


def test_the_uploader_replaces_a_failing_upload_with_the_newest(store):
    store.server.statuses, uploaded = [503], []
    with closing(BackgroundUploader(store, lambda: None)) as uploader:
        uploader.submit_upload(lambda: call_artifact_api(store))
        uploader.submit_upload(lambda: uploaded.append("newest"))
        uploader.flush()
    assert uploaded == ["newest"]
