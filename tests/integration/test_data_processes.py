"""The cache under concurrency, SIGKILL, a full disk and no write access, and the decoding processes."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from pipeline.data import decoding, prepare
from pipeline.settings.schema import DataSettings

SCRIPT_HEADER = """
import os, signal, sys
from pipeline.data import decoding, prepare
from pipeline.settings.schema import DataSettings
"""
WITH_PROCESSES = "decoding.MIN_FILES_FOR_PROCESSES, decoding.count_cores = 1, lambda: 2\n"


@pytest.fixture(autouse=True)
def write_source(tmp_path, monkeypatch):
    monkeypatch.setenv("EBLOCK_DATA_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)):
        Path(f"pets/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"pets/{index % 2}/{index}.bmp")


def start_script(script, name="script.py"):
    Path(name).write_text(SCRIPT_HEADER + script)
    return subprocess.Popen([sys.executable, name], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_concurrent_processes_share_one_directory():
    script = "data = prepare('pets', DataSettings(skip_unreadable={}))\ndata.verify()\nprint(data.directory)"
    processes = [start_script(script.format(index % 2), f"{index}.py") for index in range(4)]
    outputs = {process.communicate() for process in processes}
    assert outputs == {(f"{directory.resolve()}\n", "") for directory in Path("cache/prepared").iterdir()}
    assert len(outputs) == 1 and not any(Path("cache/preparing").iterdir())


def test_an_unguarded_script_that_used_torch_threads_decodes_in_processes(monkeypatch):
    script = (
        "import torch\ntorch.set_num_threads(2)\ntorch.ones(512, 512) @ torch.ones(512, 512)\nprint('once')\n"
        "print(prepare('pets', DataSettings()).digest)"
    )
    output = start_script(WITH_PROCESSES + script).communicate()
    monkeypatch.setenv("EBLOCK_DATA_DIR", "other")
    assert decoding.MIN_FILES_FOR_PROCESSES > 40
    assert output == (f"once\n{prepare('pets', DataSettings()).digest}\n", "")


def test_sigkill_leaves_no_worker_and_no_partial_data():
    script = "prepare('pets', DataSettings(), lambda *_: (print(flush=True), signal.pause()))"
    with start_script(WITH_PROCESSES + script) as process:
        process.stdout.readline()
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
        process.communicate(timeout=60)  # The pipes close only when the last worker has gone.
    assert len(workers) >= 2 and any(Path("cache/preparing").iterdir())
    assert not list(Path("cache").glob("prepared/*"))
    prepare("pets", DataSettings(split_seed=1)).verify()
    assert not any(Path("cache/preparing").iterdir())


@pytest.mark.parametrize(
    ("limit", "fails_in_contact_sheet"), [(1_000, False), (3_500, True)], ids=["decoding", "contact-sheet"]
)
def test_a_full_disk_is_reported_and_the_cache_is_left_clean(limit, fails_in_contact_sheet):
    """The pixels take 1,920 bytes. The sheet's size depends on Pillow's compression, and is well over that."""
    script = f"import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))\n"
    errors = start_script(script + "prepare('pets', DataSettings(image_size=4))").communicate()[1]
    assert ("draw_contact_sheet" in errors) == fails_in_contact_sheet
    assert "ExecutionError: There is no space" in errors and "EBLOCK_DATA_DIR" in errors
    assert not list(Path("cache").glob("prepar*/*"))


def test_imports_do_not_load_heavy_packages():
    script = (
        "import sys, pipeline.data.prepared\nheavy = {'torch', 'torchvision', 'sklearn', 'mlflow'}\n"
        "print(set(sys.modules) & {*heavy, 'PIL', 'joblib', 'filelock'})\n"
        "from pipeline.data import *\nprint(set(sys.modules) & heavy)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\nset()\n"


@pytest.mark.skipif(sys.platform != "linux", reason="drops Linux capabilities")
def test_prepared_data_opens_from_a_read_only_cache():
    shutil.copytree("pets", "copy")
    expected = prepare("pets", DataSettings())
    prepare("copy", DataSettings())  # The shared directory now has the other source's metadata.
    for path in (Path("cache"), *Path("cache").rglob("*")):
        path.chmod(0o555)
    script = f"""
import ctypes
from pipeline.data import find_prepared
# capset(2) with empty sets: without capabilities, file modes bind root too.
assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
for data in prepare('pets', DataSettings()), prepare({str(expected.directory)!r}, DataSettings()):
    print(data.name, data.digest, len(data.get_file_names('test')))
print(find_prepared(data.digest).digest)
prepare('pets', DataSettings(split_seed=1))
"""
    output, errors = start_script(script).communicate()
    assert output.split() == ["pets", expected.digest, "8", "copy", expected.digest, "8", expected.digest], errors
    assert "cannot be written (Permission denied). Set EBLOCK_DATA_DIR" in errors
