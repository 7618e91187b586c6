"""Data-parallel training of the bank. Every worker holds a replica, and all replicas receive the same updates."""

import os
import socket
import tempfile
import time
import uuid
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import ray
import torch
from torch import Tensor, distributed

from pipeline.architecture import Architecture
from pipeline.distributed.worker import Worker
from pipeline.models.bank import Bank, UpdateFunction
from pipeline.records.evaluation import EvaluationResult
from pipeline.training.executor import BankTrainingSpec, create_bank

COLLECTIVE_TIMEOUT = timedelta(minutes=10)  # the slowest worker's step may have to compile kernels


class ChunkResult(NamedTuple):
    losses: list[EvaluationResult]  # of this worker's steps
    seconds: float
    bank_values: np.ndarray | None  # from rank 0 only


class DataParallelBank:
    """A `ParameterStore` in which N workers run N consecutive steps from the same weights.

    Each value then changes by the mean of the changes of the workers that used it. That needs nothing of the optimizer.
    """

    def __init__(self, bank: Bank, spec: BankTrainingSpec) -> None:
        self.replica, self.spec = bank, spec
        self.pending_steps = range(0)  # of all workers
        self.layouts: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}  # by the indices of the architectures

    def read_parameters(self, architecture: Architecture) -> tuple[Tensor, Tensor]:
        return self.replica.read_parameters(architecture)

    def apply_update(self, architecture: Architecture, update: UpdateFunction, skip: Tensor) -> None:
        old_rows = torch.stack(self.replica.read_rows(architecture))
        new_rows = old_rows.clone()
        update(new_rows.unbind())
        self.reduce_changes(torch.cat([new_rows - old_rows, (1 - skip).expand_as(old_rows[:1])]))

    def _compute_layout(self, architecture_indices: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Return the bank columns that any of the architectures uses, and this worker's positions among those."""
        indices = [self.replica.get_indices(self.spec.architectures[index]) for index in architecture_indices]
        is_used = torch.zeros_like(self.replica.weights, dtype=torch.bool).index_fill_(0, torch.cat(indices), True)
        union, rank = is_used.nonzero().flatten(), distributed.get_rank()
        return union, (is_used.cumsum(0) - 1)[indices[rank]] if rank < len(indices) else union[:0]

    def reduce_changes(self, changes: Tensor | None = None) -> None:
        """Apply the next N steps. `changes` ends with a row of use counts, and is None for a worker without a step."""
        world_size, values = distributed.get_world_size(), self.replica.values
        steps, self.pending_steps = self.pending_steps[:world_size], self.pending_steps[world_size:]
        key = tuple(step % len(self.spec.architectures) for step in steps)
        if key not in self.layouts:
            self.layouts[key] = self._compute_layout(key)
        union, own_positions = self.layouts[key]
        sums = values.new_zeros(len(values) + 1, len(union))
        if changes is not None:
            for row, change in zip(sums, changes, strict=True):
                row.index_copy_(0, own_positions, change)
        distributed.all_reduce(sums)
        for row, mean_change in zip(values, sums[:-1] / sums[-1].clamp(min=1), strict=True):
            row.index_add_(0, union, mean_change)


def create_rendezvous_url(worker: Worker) -> str:
    """On loopback all workers share a machine, so a file serves and no port is opened."""
    address = ip_address(ray.util.get_node_ip_address())
    if address.is_loopback:
        return (Path(tempfile.gettempdir()) / f"eblock-rendezvous-{uuid.uuid4().hex}").as_uri()
    with socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET) as probe:
        probe.bind((str(address), 0))
        return f"tcp://{f'[{address}]' if address.version == 6 else address}:{probe.getsockname()[1]}"


def join_process_group(worker: Worker, rendezvous_url: str, rank: int, world_size: int) -> None:
    """Use the network interface that Ray uses."""
    address = ray.util.get_node_ip_address()
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                if ip_address(address).is_loopback or variable not in os.environ:
                    os.environ[variable] = interface
    if distributed.is_initialized():
        distributed.destroy_process_group()
    backend = distributed.get_default_backend_for_device(worker.trainer.device)
    distributed.init_process_group(backend, rendezvous_url, COLLECTIVE_TIMEOUT, world_size, rank)


def load_replica(worker: Worker, entries: dict[str, np.ndarray], spec: BankTrainingSpec) -> None:
    bank = create_bank(spec.recipe, spec.seed, worker.trainer.device)
    bank.load_entries({name: torch.tensor(entry) for name, entry in entries.items()})
    worker.bank = DataParallelBank(bank, spec)


def train_chunk(worker: Worker, steps: range) -> ChunkResult:
    bank, rank, start_time = worker.bank, distributed.get_rank(), time.monotonic()
    spec, bank.pending_steps = bank.spec, steps
    own_steps = steps[rank :: distributed.get_world_size()]
    chunks = worker.trainer.run_steps(bank, spec.get_architecture, spec.recipe, spec.seed, own_steps, spec.step_count)
    losses = [loss for chunk in chunks for loss in chunk]
    if bank.pending_steps:
        bank.reduce_changes()
    return ChunkResult(losses, time.monotonic() - start_time, None if rank else bank.replica.values.cpu().numpy())
