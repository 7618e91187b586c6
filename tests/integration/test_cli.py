"""The `eblock` command, called in this process."""

import inspect
import json
import sys

import pytest

from pipeline import cli, steps
from pipeline.errors import InputError
from tests.support import ROOT, Command, write_image_classes

REQUIRED_OPTIONS = {"describe": {"chromosome": "5,5"}, "predict": {"model": "latest", "images": "photo.png"}}


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["eblock", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run_main


@pytest.mark.parametrize(
    "arguments",
    [
        ("search", "--data", ""),
        ("run", "--data= "),
        ("search", "--set", "", "--set", "seed=1"),
        ("report", "--search", ","),
        ("retrain", "--seed", ""),
    ],
)
def test_an_empty_option_in_a_shell_exits_2_before_a_store_is_opened(run_cli, tmp_path, arguments):
    exit_code, _, stderr = run_cli(*arguments)
    assert exit_code == 2 and ("is empty" in stderr or "Invalid value for '--seed'" in stderr)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", steps.__all__)
def test_the_python_api_refuses_an_empty_string_for_every_option(name):
    step = getattr(steps, name)
    for option in inspect.signature(step).parameters:
        with pytest.raises(InputError, match=f"{option.replace('_', '-')} is empty"):
            step(**REQUIRED_OPTIONS.get(name, {}) | {option: ""})


def test_describe_prints_a_table_whose_rows_add_up_to_its_totals(run_cli):
    exit_code, stdout, _ = run_cli("describe", "--chromosome", "5,6")
    header, *rows, totals = stdout.splitlines()
    result = json.loads(run_cli("describe", "--chromosome", "5,6", "--json")[1])
    assert exit_code == 0 and header.split()[:2] == ["Layer", "Operation"]
    assert [row.split()[0] for row in rows] == [layer["name"] for layer in result["layers"]]
    column_end = header.index("MACs") + len("MACs")
    assert sum(int(row[:column_end].split()[-1].replace(",", "")) for row in rows) == result["macs"]
    assert totals.startswith(f"ops space: param_count {result['param_count']:,}, macs {result['macs']:,}; in int8")


def test_predict_prints_the_probability_label_and_path_of_each_image(run_cli, tmp_path):
    model, photos = ROOT / "tests/fixtures/version-1/model", write_image_classes(tmp_path / "photos", "new")
    exit_code, stdout, _ = run_cli("predict", model, photos)
    rows = steps.predict(model, photos)["predictions"]
    assert exit_code == 0 and len(rows) == 12
    assert [line.split() for line in stdout.splitlines()] == [
        [f"{row['probability']:.1%}", *row["label"].split(), row["path"]] for row in rows
    ]


def test_an_oversized_space_is_refused_before_torch_is_imported():
    script = "import sys; sys.modules['torch'] = None; from pipeline.cli import main; main()"
    with Command(
        sys.executable, "-c", script, "search", "--set", "space.depth=64 space.blocks=8 space.growth=512"
    ) as command:
        assert command.wait_for_exit() == 2
    assert "The bank of this space can reach" in command.err
