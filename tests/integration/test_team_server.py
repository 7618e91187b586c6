"""An MLflow server with basic-auth logins, PostgreSQL and an S3-compatible artifact store."""

import uuid

import pytest

from pipeline import steps
from pipeline.errors import InputError
from pipeline.tracking.checkpoints import CheckpointManager
from tests.servers import PASSWORD, find_postgres_directory, run_team_server
from tests.support import find_runs, list_births, make_small_settings, write_image_classes


@pytest.fixture(scope="module")
def team_server(tmp_path_factory):
    for module in ("boto3", "flask_wtf", "moto", "psycopg2"):
        pytest.importorskip(module)
    if not find_postgres_directory():
        pytest.skip("PostgreSQL is not installed")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with run_team_server(tmp_path_factory.mktemp("team")) as server:
            yield server


class Team:
    """One experiment, and logins with permissions on it. This process is logged in as the latest one."""

    def __init__(self, server, use_store, monkeypatch):
        from mlflow.server.auth.client import AuthServiceClient

        self.monkeypatch, self.auth_client = monkeypatch, AuthServiceClient(server.uri)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
        self.log_in("admin")
        self.client = use_store(server.uri)

    def log_in(self, name):
        self.monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", name)

    def add_user(self, permission):
        self.log_in("admin")
        name = uuid.uuid4().hex
        self.auth_client.create_user(name, PASSWORD)
        self.auth_client.grant_user_permission(name, "experiment", self.client.experiment_id, permission)
        self.log_in(name)
        return name


@pytest.fixture
def team(team_server, use_store, monkeypatch):
    return Team(team_server, use_store, monkeypatch)


def list_bank_keys(server, run_id):
    return [item.key for item in server.bucket.objects.all() if f"{run_id}/artifacts/bank/" in item.key]


def test_a_user_who_cannot_delete_artifacts_completes_a_run_and_keeps_every_bank(team, team_server, capsys, tmp_path):
    team.add_user("EDIT")
    photos = write_image_classes(tmp_path / "photos", "cat", "dog")
    result = steps.run(data=photos, register=uuid.uuid4().hex, set=make_small_settings("search.keep_banks=1"))
    messages = capsys.readouterr().err
    assert messages.count("Old checkpoints cannot be deleted") == 1 and "unavailable" not in messages
    assert len(list_bank_keys(team_server, result["search_run_id"])) > 1
    assert steps.predict(result["registered_uri"], photos / "cat" / "0.png")["classes"] == ["cat", "dog"]


def test_a_teammate_resumes_from_the_uri_that_the_ui_shows_with_an_empty_cache(
    team, team_server, monkeypatch, tmp_path
):
    team.add_user("EDIT")
    first_id = steps.search(data=write_image_classes(tmp_path / "photos", "a", "b"), set=make_small_settings())[
        "run_id"
    ]
    (tmp_path / "photos").rename(tmp_path / "elsewhere")
    monkeypatch.setenv("EBLOCK_DATA_DIR", str(tmp_path / "cache"))
    team.add_user("MANAGE")
    with pytest.raises(InputError, match="You have no search run"):  # though both have the same OS user name
        steps.search(resume="latest")
    uri = f"{team.client.get_run(first_id).info.artifact_uri}/bank/generation-000003.safetensors"
    assert uri.startswith("mlflow-artifacts:/")
    second_id = steps.search(resume=uri, set="search.generations=5 search.keep_banks=1")["run_id"]
    assert team.client.get_run(second_id).data.tags["eblock.resumed_from"] == first_id
    assert list_births(team.client) == list(range(10))
    assert len(list_bank_keys(team_server, second_id)) == 1


def test_a_read_only_user_is_refused_without_retries(team, capsys):
    team.add_user("READ")
    with pytest.raises(Exception, match="403"):
        steps.search(set=make_small_settings())
    assert "unavailable" not in capsys.readouterr().err


def test_a_permission_revoked_during_a_search_stops_it_without_retries_and_loses_nothing(team, monkeypatch, capsys):
    user, upload_pending = team.add_user("EDIT"), CheckpointManager.upload_pending

    def upload_without_permission(manager):
        team.add_user("READ")
        upload_pending(manager)

    with monkeypatch.context() as patch, pytest.raises(Exception, match="403"):
        patch.setattr(CheckpointManager, "upload_pending", upload_without_permission)
        steps.search(set=make_small_settings())
    messages = capsys.readouterr().err
    assert "unavailable" not in messages and "To resume: eblock search --resume" in messages
    team.log_in(user)
    assert steps.search(resume="latest")["children"] == 6
    assert [run.info.status for run in find_runs(team.client, "search")] == ["KILLED", "FINISHED"]
