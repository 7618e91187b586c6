"""What Triton needs from the machine: a C toolchain for its launcher, and a writable cache."""

import atexit
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path


def find_missing_build_tool() -> str | None:
    """Name what Triton lacks to compile its launcher, a C extension, or return None. This follows Triton's lookup."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"a C compiler ({' or '.join(compilers)})"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's has no headers
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    return None if header.is_file() else f"the Python development headers ({header})"


def ensure_writable_triton_cache() -> None:
    """Point Triton at a temporary directory if its own cache is not writable. It cannot compile without one."""
    from triton import knobs

    try:
        Path(knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=knobs.cache.dir).close()
    except OSError:
        directory = os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(prefix="triton")
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
