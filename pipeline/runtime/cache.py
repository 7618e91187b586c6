"""The local cache of downloads, prepared data and checkpoints that await upload."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def get_cache_directory(*parts: str) -> Path:
    """Return a directory under `EBLOCK_DATA_DIR` (default: the user's cache directory), creating it if needed."""
    directory = Path(os.environ.get("EBLOCK_DATA_DIR") or user_cache_path("eblock-nas")).expanduser().joinpath(*parts)
    directory.mkdir(parents=True, exist_ok=True)
    return directory.resolve()
