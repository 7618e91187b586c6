"""Runs a pass: kernel by kernel the first time, and from a captured CUDA graph afterwards."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from triton import AsyncCompileMode

from pipeline.engines.cuda.passes import Launch

_COMPILED_VARIANTS: set[object] = set()


@cache
def _get_streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """Return the main stream and the side stream. The main one is the critical path, so it has the higher priority."""
    return torch.cuda.Stream(device, priority=-1), torch.cuda.Stream(device)


def compile_in_parallel(steps: Sequence[Callable[[], object]]) -> None:
    """Compile the new kernel variants in `steps` on all cores. Launching would compile them one at a time."""
    uncompiled = {
        step.variant: step for step in steps if isinstance(step, Launch) and step.variant not in _COMPILED_VARIANTS
    }
    if uncompiled:
        with ThreadPoolExecutor() as pool, AsyncCompileMode(pool):
            for launch in uncompiled.values():
                launch.compile()
        _COMPILED_VARIANTS.update(uncompiled)


class GraphRunner:
    def __init__(self, steps: Sequence[Callable[[], object]], device: torch.device) -> None:
        self.steps, self.device, self.has_run = steps, device, False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self.device.type != "cuda":  # Triton's interpreter
            self._launch_steps()
            return
        with torch.cuda.device(self.device):
            if not self.has_run:
                compile_in_parallel(self.steps)
                self._launch_steps()
                self.has_run = True
            else:
                self.graph = self.graph or self._capture_graph()
                self.graph.replay()

    def _launch_steps(self) -> None:
        for step in self.steps:
            step()

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        """No step allocates, so this avoids `torch.cuda.graph`, which synchronises and empties the memory cache."""
        graph, (main, side) = torch.cuda.CUDAGraph(), _get_streams(self.device)
        with torch.cuda.stream(main):
            graph.capture_begin(capture_error_mode="relaxed")
            side.wait_stream(main)
            try:
                for step in self.steps:
                    if isinstance(step, Launch) and step.uses_side_stream:
                        side.wait_stream(main)
                        with torch.cuda.stream(side):
                            step()
                    else:
                        step()
            finally:
                main.wait_stream(side)
                graph.capture_end()
        return graph
