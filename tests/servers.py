"""Real servers on loopback: MLflow, PostgreSQL and an S3-compatible object store."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support import find_free_port, is_port_open, wait_until

PASSWORD = "password-for-tests"


class Server:
    """A process that listens on the port given after `port_option`, and logs to server.log in `directory`."""

    def __init__(self, directory, command, port_option, environment=None, **process_options):
        self.directory, self.port = directory, find_free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self.command = [*command, port_option, str(self.port)]
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("MLFLOW_", "AWS_"))}
        self.process_options = process_options | {"env": inherited | (environment or {}), "cwd": directory}

    def start(self):
        log_path = self.directory / "server.log"
        with log_path.open("a") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, start_new_session=True, **self.process_options
            )
        wait_until(lambda: is_port_open(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, log_path.read_text()

    def stop(self, signal_number=signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal_number)
        self.process.wait()
        wait_until(lambda: not is_port_open(self.port))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


def create_mlflow_server(directory, *options, **environment):
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--workers", "1", *options]
    defaults = {
        "MLFLOW_BACKEND_STORE_URI": f"sqlite:///{directory}/server.db",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    return Server(directory, command, "--port", defaults | environment)


def find_postgres_directory():
    """Return the directory of PostgreSQL's server programs, which Debian does not put on PATH."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return initdb and Path(initdb).resolve().parent


@contextmanager
def run_postgres():
    """Yield the URI of an empty database."""
    programs, user = find_postgres_directory(), "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as directory:
        shutil.chown(directory, user or os.geteuid())
        initdb = [programs / "initdb", "--username=mlflow", "--auth=trust", "--no-sync", "--encoding=UTF8", "data"]
        subprocess.run(initdb, cwd=directory, user=user, check=True, capture_output=True)
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-k", "", "-F"]
        with Server(Path(directory), command, "-p", user=user) as server:
            try:
                probe = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(server.port), "-U", "mlflow"]
                wait_until(lambda: subprocess.run(probe).returncode == 0)
                yield f"postgresql+psycopg2://mlflow@127.0.0.1:{server.port}/postgres"
            finally:
                server.stop(signal.SIGINT)  # its workers have process groups of their own


@contextmanager
def run_team_server(directory):
    """Yield an MLflow server with the login `admin`, runs in PostgreSQL and artifacts in `server.bucket` (S3)."""
    import boto3

    with ExitStack() as stack:
        s3 = stack.enter_context(Server(directory, [sys.executable, "-m", "moto.server", "-H", "127.0.0.1"], "-p"))
        credentials = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
        bucket = boto3.resource("s3", "us-east-1", endpoint_url=s3.uri, **credentials).create_bucket(Bucket="artifacts")
        (directory / "auth.ini").write_text(
            "[mlflow]\ndefault_permission = NO_PERMISSIONS\ndatabase_uri = sqlite:///auth.db\nadmin_username = admin\n"
            "authorization_function = mlflow.server.auth:authenticate_request_basic_auth\n"
            "auth_cache_ttl_seconds = 600\n"
        )
        server = create_mlflow_server(
            directory,
            "--app-name=basic-auth",
            "--artifacts-destination=s3://artifacts",
            MLFLOW_BACKEND_STORE_URI=stack.enter_context(run_postgres()),
            MLFLOW_AUTH_CONFIG_PATH=str(directory / "auth.ini"),
            MLFLOW_AUTH_ADMIN_PASSWORD=PASSWORD,
            MLFLOW_FLASK_SERVER_SECRET_KEY="key-for-tests",
            MLFLOW_S3_ENDPOINT_URL=s3.uri,
            AWS_EC2_METADATA_DISABLED="true",
            AWS_DEFAULT_REGION="us-east-1",
            **{name.upper(): value for name, value in credentials.items()},
        )
        server.bucket = bucket
        yield stack.enter_context(server)
