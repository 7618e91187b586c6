"""The options of the steps that train: the device and the workers."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from pipeline.data import PreparedDataset
from pipeline.engines.selection import choose_device
from pipeline.errors import InputError
from pipeline.runtime.console import print_status
from pipeline.settings import Settings, SettingsOverrides
from pipeline.settings.space import MOBILE_KEYS
from pipeline.training.executor import Executor, create_local_executor


class ComputeConfig:
    def __init__(self, device: str | None, workers: int | None, ray_address: str | None) -> None:
        if workers is not None and workers < 1:
            raise InputError(f"--workers must be at least 1, not {workers}.")
        self.device, self.worker_count, self.ray_address = choose_device(device), workers, ray_address

    def get_default_profile(self, source: str, overrides: SettingsOverrides) -> str:
        """The `mobile` space has not run on a GPU, so there the user must ask for it."""
        if source == "digits" or self.device.type == "cpu":
            return "demo" if source == "digits" else "cpu"
        return "gpu" if any(f"space.{key}" in overrides.explicit_values for key in MOBILE_KEYS) else "gpu-elastic"

    def resolve_settings(self, overrides: SettingsOverrides, dataset: PreparedDataset, source: str) -> Settings:
        """Return the settings of a new run. The default profile depends on `source` and the device."""
        default = self.get_default_profile(source, overrides)
        print_status(f"Profile: {overrides.choose_profile(default)}. Device: {self.device}.")
        if default == "gpu-elastic" and not overrides.profile:
            print_status(
                "It trains from scratch. For pretrained weights, add --params gpu, which is untested on a GPU."
            )
        return overrides.resolve_settings(default).model_copy(update={"data": dataset.settings})

    @contextmanager
    def open_executor(self, dataset: PreparedDataset, settings: Settings) -> Iterator[Executor]:
        executor: Executor = create_local_executor(dataset, settings, self.device)
        if self.worker_count or self.ray_address:
            from pipeline.distributed import RayExecutor

            executor = RayExecutor(executor.trainer, dataset, settings, self.worker_count, self.ray_address)
        with closing(executor):
            yield executor
