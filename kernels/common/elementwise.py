"""What the helper kernels share: each thread takes items in a grid-stride loop."""

from typing import Generic, NamedTuple

from tilewright.kernels.cuda import constants, prelude, read_sources
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.params import C, Params
from tilewright.kernels.plan import Kernel, Launch, Residency

THREADS = 256


class ElementwiseKernel(NamedTuple, Generic[C]):
    kernel: Kernel
    params: Params[C]

    def launch(self, call: C, items: int, resident: Residency) -> Launch:
        return Launch(self.kernel, min(-(-items // THREADS), resident(self.kernel)), self.params.fields(call))


def elementwise_kernel(name: str, definitions: str, params: Params[C], gpu: Gpu) -> ElementwiseKernel[C]:
    """The kernel of the `.cuh` file of this name."""
    pieces = [prelude(), constants(THREADS=THREADS) + definitions, params.source(), read_sources(__file__, name)]
    return ElementwiseKernel(Kernel(f"tilewright_{name}", "\n".join(pieces), gpu.arch, THREADS), params)
