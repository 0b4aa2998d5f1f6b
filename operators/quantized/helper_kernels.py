"""Loading a kernel that is no product."""

from collections.abc import Callable, Sequence

from tilewright.kernels.errors import NotCompiledError
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.plan import Kernel, Plan, Residency
from tilewright.kernels.runtime.executable import Executable
from tilewright.operators import devices, settings


def bound(plan: Callable[[Gpu, Residency], Plan], slots: Sequence[str], index: int) -> Executable | None:
    """None where it has no cubin, and torch may do its work."""
    device, options = devices.open_device(index), settings.current()

    def resident(kernel: Kernel) -> int:
        device.load(kernel, settings.cubins(options))
        return min(device.resident_ctas(kernel), options.sm_limit or device.resident_ctas(kernel))

    try:
        return Executable(plan(device.gpu, resident), list(slots), device, options.pdl)
    except NotCompiledError:
        if not options.may_fall_back:
            raise
        return None
