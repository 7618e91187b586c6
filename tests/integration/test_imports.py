"""Most of a short command's time goes to imports, so each module may import only the slow libraries that it needs."""

import subprocess
import sys

import pytest

from tests.support import ROOT

UNUSED_AT_START = {"matplotlib", "scipy.stats", "sklearn", "joblib", "torchvision", "torch._dynamo"}


@pytest.mark.parametrize(
    ("modules", "forbidden"),
    [
        ("cli", {"numpy", "pydantic", "mlflow", "torch"}),
        ("report.page evolution", {"torch", "mlflow", "scipy.stats"}),
        (
            "steps._report steps._prepare steps._predict tracking.model_download",
            UNUSED_AT_START | {"torch", "sqlalchemy"},
        ),
        ("steps._labeling", UNUSED_AT_START | {"mlflow", "pandas"}),
        ("steps._run", UNUSED_AT_START),
    ],
)
def test_modules_do_not_import_heavy_libraries(modules, forbidden):
    script = f"import sys, {', '.join(f'pipeline.{name}' for name in modules.split())}; print(*sys.modules)"
    assert not forbidden & set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split())
