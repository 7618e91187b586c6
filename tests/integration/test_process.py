"""The start and the exit of the command's process, and the worker that preloads a module."""

import gc
import os
import signal
import sys
from textwrap import dedent, indent

import pytest

from pipeline.runtime.preloading import call_function, preload_module
from pipeline.runtime.process import freeze_new_objects
from tests.support import ROOT, Command, wait_until

PRELOADED_MODULE = """
import os, pathlib, time
from pipeline.errors import InputError

def warm_up():
    print("warm")

def get_pid(data):
    return os.getpid(), data

def reject_input():
    raise InputError("rejected")

def crash():
    os._exit(3)

def block():
    pathlib.Path("started").touch()
    time.sleep(600)
"""
PREAMBLE = """
import atexit, gc, os, signal, sys, threading, time
from pipeline.runtime.preloading import call_function, preload_module
from pipeline.runtime.process import freeze_new_objects, own_process
os.process_cpu_count = lambda: 2
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
with own_process():
"""


@pytest.fixture
def start_program(tmp_path):
    (tmp_path / "preloaded.py").write_text(PRELOADED_MODULE)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": ""}
    return lambda body: Command(
        sys.executable, "-c", PREAMBLE + indent(dedent(body), "    "), cwd=tmp_path, env=environment
    )


def test_exit_joins_threads_runs_handlers_and_flushes_without_freeing_modules(start_program):
    body = """
        instance = type("Finalized", (), {"__del__": lambda self, write=os.write: write(1, b"freed")})()
        atexit.register(print, "handler")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        sys.exit(2)
    """
    with start_program(body) as program:
        assert (program.wait_for_exit(), program.out.split()) == (2, ["thread", "handler"])


def test_collector_is_paused_only_inside_the_block(start_program):
    body = """
        with freeze_new_objects():
            with freeze_new_objects():
                cycle = []
            assert not gc.isenabled()
        assert gc.isenabled() and not any(tracked is cycle for tracked in gc.get_objects())
    """
    with start_program(body) as program:
        assert program.wait_for_exit() == 0, program.err


def test_python_api_keeps_its_collector_and_its_process():
    freeze_count = gc.get_freeze_count()
    with freeze_new_objects(), preload_module("os"):
        assert gc.isenabled() and call_function("os", "getpid") == os.getpid()
    assert gc.get_freeze_count() == freeze_count


@pytest.mark.parametrize("core_count", [1, 2])
def test_worker_imports_the_module_if_there_is_a_core_for_it(start_program, core_count):
    body = f"""
        os.process_cpu_count = lambda: {core_count}
        with preload_module("preloaded"):
            pid, data = call_function("preloaded", "get_pid", bytes(1 << 20))
        assert data == bytes(1 << 20)
        assert (pid == os.getpid()) == ("preloaded" in sys.modules) == ({core_count} == 1)
    """
    with start_program(body) as program:
        assert program.wait_for_exit() == 0, program.err
    assert (program.out + program.err).split() == ["warm"]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("call_function('preloaded', 'reject_input')", "InputError: rejected"),
        ("call_function('preloaded', 'crash')", "ExecutionError: The worker process for crash exited with code 3."),
        ("raise OSError('before the call')", "OSError: before the call"),
    ],
)
def test_error_reaches_the_caller_and_ends_the_worker(start_program, statement, message):
    with start_program(f"with preload_module('preloaded'): {statement}") as program:
        assert program.wait_for_exit() == 1
    assert message in program.err and "During handling" not in program.err


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_busy_worker_ends_with_its_parent(start_program, tmp_path, signal_number):
    with start_program("with preload_module('preloaded'): call_function('preloaded', 'block')") as program:
        wait_until((tmp_path / "started").exists)
        program.signal_group(signal_number)
        assert program.wait_for_exit() == -signal_number  # which also waits for the worker to close stderr
    assert "in block" not in program.err


@pytest.mark.parametrize(("path", "expected"), [("photo.jpg", True), ("/dev/stdin", False), ("/dev/fd/63", False)])
def test_predict_reads_a_file_descriptor_in_its_own_process(start_program, path, expected):
    body = f"""
        from pipeline import cli
        cli.LABELING_MODULE = "preloaded"
        with cli._preload_for_step("predict", {{"model": "latest", "images": [{path!r}]}}):
            assert (call_function("preloaded", "get_pid", None)[0] != os.getpid()) == {expected}
    """
    with start_program(body) as program:
        assert program.wait_for_exit() == 0, program.err
