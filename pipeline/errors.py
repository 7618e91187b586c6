"""The errors that users see as a message, without a traceback."""

import errno


class InputError(ValueError):
    """The user's input is invalid. The message names the cause; the command exits 2."""


class CorruptCheckpointError(InputError):
    """A file is truncated, altered, or not a checkpoint of the expected kind."""


class ExecutionError(RuntimeError):
    """A step cannot continue. The message names the cause and the remedy; the command exits 1."""


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports an exhausted disk, quota or file size limit."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
