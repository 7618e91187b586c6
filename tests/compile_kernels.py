"""Compile the GPU kernels for an H100, with no GPU. Print each kernel's maximum shared memory in bytes, as JSON."""

import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from pipeline.architecture import lower_architecture
from pipeline.engines.cuda.graphs import compile_in_parallel
from pipeline.engines.cuda.layout import Layout
from pipeline.engines.cuda.passes import Launch, Passes
from pipeline.engines.cuda.tiling import DeviceProperties
from tests.engines import EVERY_OPERATION
from tests.gpu.mobile import EVERY_MOBILE_UNIT

HOPPER_DRIVER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0, get_current_stream=lambda _: 0
)


def build_steps(architecture, image_count):
    layout, properties = Layout(lower_architecture(architecture)), DeviceProperties(132, has_large_shared_memory=True)
    passes = Passes(layout, image_count, torch.bfloat16, properties, lambda size: torch.empty(size, dtype=torch.uint8))
    image_step = passes.build_image_step(torch.empty(image_count, *architecture.image))
    return [image_step, *passes.build_forward_steps(training=True), *passes.build_backward_steps()]


if __name__ == "__main__":
    triton.runtime.driver.set_active(HOPPER_DRIVER)
    steps = build_steps(EVERY_OPERATION, 256) + build_steps(EVERY_MOBILE_UNIT, 1024)
    compile_in_parallel(steps)
    shared_memory = {}
    for step in (step for step in steps if isinstance(step, Launch)):
        compiled = step.compile()
        shared_memory[compiled.name] = max(shared_memory.get(compiled.name, 0), compiled.metadata.shared)
    print(json.dumps(shared_memory))
