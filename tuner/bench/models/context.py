"""What timing a whole step asks of torch.cuda, beyond what timing a product does."""

import gc
from collections.abc import Callable, Sequence

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from tilewright.tuner.measure.context import CudaContext


class StepContext(CudaContext):
    def finish(self) -> None:
        torch.cuda.synchronize()

    def extra_bytes(self, step: Callable[[], Sequence[torch.Tensor]]) -> int:
        """The peak of one call, above what is still held when it has returned."""
        torch.cuda.reset_peak_memory_stats()
        outputs = step()
        held = torch.cuda.memory_allocated()
        del outputs
        return torch.cuda.max_memory_allocated() - held

    def give_back_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def kernel_spans(self, work: Callable[[], object]) -> list[tuple[str, float, float]]:
        """The name, start and end of each kernel and copy, in microseconds."""
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            work()
            self.finish()
        events = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
        return [(event.name, event.time_range.start, event.time_range.end) for event in events]
