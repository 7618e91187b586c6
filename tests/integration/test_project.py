"""The project as users launch it."""

import inspect
import os
import subprocess
import sys
import tomllib

import mlflow
import pytest
import yaml

from pipeline import cli
from tests.support import EBLOCK, ROOT, Command, find_runs, make_small_settings_text


def test_conda_installs_what_pip_does():
    python, *_, pip = yaml.safe_load((ROOT / "conda.yaml").read_text())["dependencies"]
    assert python == f"python={(ROOT / '.python-version').read_text().strip()}"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert pip["pip"] == project["dependencies"] + extras["onnx"] + extras["tflite"]


@pytest.mark.parametrize("entry", ["main", "prepare-data", "search", "retrain", "report", "audit"])
def test_an_entry_point_passes_every_option_of_its_command_and_empty_means_not_given(entry):
    entry_point = yaml.safe_load((ROOT / "MLproject").read_text())["entry_points"][entry]
    command = getattr(cli, "run" if entry == "main" else entry.replace("-", "_"))
    assert set(entry_point["parameters"]) == set(inspect.signature(command).parameters) - {"as_json"}
    assert all(f"--{name.replace('_', '-')} {{{name}}}" in entry_point["command"] for name in entry_point["parameters"])
    arguments = entry_point["command"].split()[3:]
    defaults = {name: parameter["default"] for name, parameter in entry_point["parameters"].items()}
    assert cli.remove_unset_options([argument.format(**defaults) for argument in arguments]) == arguments[:1]


def test_export_entry_point_passes_every_option_and_defaults_to_the_latest_model():
    entry_point = yaml.safe_load((ROOT / "MLproject").read_text())["entry_points"]["export"]
    assert set(entry_point["parameters"]) == set(inspect.signature(cli.export).parameters) - {"as_json"}
    defaults = {name: parameter["default"] for name, parameter in entry_point["parameters"].items()}
    arguments = [argument.format(**defaults) for argument in entry_point["command"].split()[3:]]
    assert cli.remove_unset_options(arguments) == ["export", "latest"]


def test_flags_take_true_and_false_from_mlflow_run():
    assert cli.remove_unset_options(["run", "--onnx", "true", "--json", "False", "--seed", "0"]) == [
        "run",
        "--onnx",
        "--seed",
        "0",
    ]


@pytest.mark.parametrize(
    ("variables", "spin_count"), [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "passive"}, "0")]
)
@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP")
def test_the_openmp_spin_count_is_lowered_unless_the_user_set_a_policy(variables, spin_count):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= variables | {"OMP_DISPLAY_ENV": "verbose"}
    command = [sys.executable, "-c", "import pipeline, torch"]
    stderr = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    assert f"GOMP_SPINCOUNT = '{spin_count}'" in stderr


def test_bad_input_exits_2_with_a_message_and_no_traceback():
    with Command(*EBLOCK, "describe", "--chromosome", "5,5", "--set", "space.growht=3") as command:
        assert command.wait_for_exit() == 2
    assert (
        command.out == ""
        and command.err == "Error: --set: There is no setting 'space.growht'. Did you mean space.growth?\n"
    )


def test_main_runs_from_a_git_url_and_keeps_paths_and_artifacts_in_the_callers_directory(tmp_path):
    project, caller = tmp_path / "project", tmp_path / "caller"
    project.mkdir()
    caller.mkdir()
    subprocess.run(["cp", "-r", "MLproject", "conda.yaml", "pipeline", "params", project], cwd=ROOT, check=True)
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
    subprocess.run(commit, shell=True, cwd=project, check=True)
    (caller / "my params.yaml").write_text("search: {sample: 3}")
    launch = [sys.executable, "-m", "mlflow", "run", f"file://{project}", "--env-manager", "local"]
    parameters = [
        f"-Pset={make_small_settings_text()}",
        "-Pparams=my params.yaml",
        "-Pout=report.html",
        "-Pseed=4",
        "-Pjson=true",
    ]
    with Command(*launch, *parameters, cwd=caller, env=os.environ | {"TMPDIR": str(tmp_path)}) as command:
        result = command.read_result()
    client = mlflow.MlflowClient(f"sqlite:///{caller}/mlflow.db")
    client.experiment_id = "0"
    (search,) = find_runs(client, "search")
    assert (search.data.params["search.sample"], search.data.params["run.seed"]) == ("3", "4")
    assert client.get_run(result["run_id"]).data.tags["eblock.state"] == "finished"
    assert (caller / "report.html").is_file()
    assert [len(list(caller.glob(f"mlruns/**/{name}"))) for name in ("history.parquet", "MLmodel")] == [1, 1]
