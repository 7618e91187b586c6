"""The kernel that runs an operator. It is one function, so that the code that the operators share is compiled once."""

from pipeline.engines.cpu.arguments import CONV, DEPTHWISE, Batch, Step, get_range
from pipeline.engines.cpu.convolution import run_convolution_backward, run_convolution_forward
from pipeline.engines.cpu.depthwise import run_depthwise_backward, run_depthwise_forward
from pipeline.engines.cpu.elementwise import clear_sums
from pipeline.engines.cpu.launch import Kernel
from pipeline.engines.cpu.pooling import run_pooling
from pipeline.engines.cpu.small_depthwise import BLOCK_IMAGES, run_small_depthwise_backward
from pipeline.engines.cpu.winograd import run_winograd


@Kernel
def run_operator(step: Step, batch: Batch, thread: int, thread_count: int) -> None:
    """Run the forward or the backward pass of `step` on the images of `thread`, which are from `first` to `end`."""
    (first, end), sums = get_range(batch.image_count, thread, thread_count), clear_sums(step, batch, thread)
    if step.segment_width:
        run_winograd(step, batch, thread, first, end, sums)
    elif step.kind == CONV and batch.is_backward:
        run_convolution_backward(step, batch, thread, first, end, sums)
    elif step.kind == CONV:
        run_convolution_forward(step, batch, thread, first, end, sums)
    elif step.is_small_depthwise and batch.is_backward and end - first >= BLOCK_IMAGES:
        run_small_depthwise_backward(step, batch, thread, first, end, sums)
    elif step.kind == DEPTHWISE and batch.is_backward:
        run_depthwise_backward(step, batch, thread, first, end, sums)
    elif step.kind == DEPTHWISE:
        run_depthwise_forward(step, batch, thread, first, end, sums)
    else:
        run_pooling(step, batch, thread, first, end, sums)
