"""The GPU engine: Triton kernels that run any chromosome, replayed from CUDA graphs. See docs/gpu.md."""

from pipeline.engines.cuda.engine import CudaEngine

__all__ = ["CudaEngine"]
