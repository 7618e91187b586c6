import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource
from pipeline.runtime.allocator import retain_freed_memory
retain_freed_memory()
bytearray(100_000_000)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
bytearray(100_000_000)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("variables", "is_reused"), [({}, True), ({"MALLOC_ARENA_MAX": "2"}, False)])
def test_a_freed_buffer_is_reused_unless_the_user_tunes_malloc(variables, is_reused):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")} | variables
    fault_count = int(subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment))
    assert (fault_count < 20) == is_reused
