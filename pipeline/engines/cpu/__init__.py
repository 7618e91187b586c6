"""The CPU engine: Numba kernels that are compiled once and run any chromosome. See docs/speed.md."""

from pipeline.engines.cpu.engine import NumbaEngine

__all__ = ["NumbaEngine"]
