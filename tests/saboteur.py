"""A real card on which some configs launch a kernel that traps, or one that never ends."""

from fake_card import SCRIPT

from tilewright.kernels.operands import operands
from tilewright.kernels.plan import Kernel, Launch, Plan
from tilewright.kernels.runtime.executable import Executable, bind
from tilewright.tuner.measure import harness
from tilewright.tuner.measure.context import CudaContext

BODIES = {"traps": 'asm volatile("trap;");', "spins": "while (clock64() != never.clock) {}"}


def kernel(act, gpu):
    source = f'struct Never {{ int clock; }};\nextern "C" __global__ void saboteur(Never never) {{ {BODIES[act]} }}'
    return Kernel("saboteur", source, gpu.arch, threads=32)


def sabotaged_bind(config, problem, placement, device, cubins, **options):
    if config not in SCRIPT:
        return bind(config, problem, placement, device, cubins, **options)
    device.load(bad := kernel(SCRIPT[config], device.gpu), cubins)
    return Executable(Plan((Launch(bad, 1, (-1,)),)), list(operands(problem)), device, pdl=False)


def open_context(index):
    harness.bind = sabotaged_bind
    return CudaContext(index)
