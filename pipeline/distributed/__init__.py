"""Workers on this machine or on a cluster, through Ray. Nothing else imports Ray."""

from importlib.util import find_spec

from pipeline.errors import InputError

if find_spec("ray") is None:
    raise InputError("--workers and --ray-address need the ray extra. In the checkout, run: pip install '.[ray]'")

from pipeline.distributed.executor import RayExecutor

__all__ = ["RayExecutor"]
