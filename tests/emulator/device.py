"""A stand-in for `driver.Device` whose memory is the host's."""

import ctypes
import random
from contextlib import contextmanager
from threading import Lock

from emulator import tensor_maps
from emulator.build import kernel_library, machine_library
from emulator.errors import EmulationError
from tilewright.kernels.errors import DriverError
from tilewright.kernels.gpu import H100, RESERVED_SMEM_BYTES, Gpu

SMALL_H100 = Gpu("Emulated H100", 90, sm_count=8, smem_per_sm_bytes=H100.smem_per_sm_bytes)  # so that loops turn
_ONE_LAUNCH = Lock()  # the machine's state is global


class _Launch(ctypes.Structure):
    """`Launch` of `cpp/machine.h`."""

    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("entry", "module", "parameters", "allocations")),
        *(
            (name, ctypes.c_uint)
            for name in (
                "allocation_count",
                "grid",
                "threads",
                "smem_bytes",
                "cluster",
                "resident",
                "capability",
                "seed",
            )
        ),
    ]


class EmulatedDevice:
    """Launches run at once, each under a new schedule."""

    def __init__(self, gpu=SMALL_H100, seed=0):
        self.gpu = gpu
        self._allocations = []
        self._libraries = {}
        self.reset(seed)

    def reset(self, seed):
        self.compiles = False  # whether loading a kernel also builds its real cubin
        self.launched = []  # (kernel, grid) pairs
        self.suspicions = []  # what may explain a wrong result, without being an error by itself
        self._random = random.Random(seed)

    @contextmanager
    def confined_to(self, allocations):
        """Within it, touching global memory outside these (address, bytes) pairs is an error."""
        self._allocations = [(address, address + length) for address, length in allocations]
        self.suspicions.clear()
        try:
            yield
        finally:
            self._allocations = []

    def load(self, kernel, cubins):
        if self.compiles or cubins.frozen:
            cubins.get(kernel)
        if kernel in self._libraries:
            return
        if kernel.smem_bytes > self.gpu.smem_per_cta_bytes():
            raise DriverError(f"{kernel.name} asks for {kernel.smem_bytes} bytes of shared memory, which is too much.")
        self._libraries[kernel] = kernel_library(kernel, self.gpu.capability)

    def resident_ctas(self, kernel):
        by_registers = self._launch_bounds(kernel)[1] or 2
        by_smem = self.gpu.smem_per_sm_bytes // (kernel.smem_bytes + RESERVED_SMEM_BYTES)
        ctas = self.gpu.sm_count * min(by_registers, by_smem, 2048 // kernel.threads)
        return ctas - ctas % kernel.cluster

    def map_writer(self, tensor_map, destination):
        return lambda address: ctypes.memmove(destination, tensor_maps.encode(tensor_map, address, destination), 128)

    def launcher(self, kernel, grid, parameters, pdl):
        library, machine = self._libraries[kernel], machine_library()

        def launch(stream):
            if (
                grid < 1
                or grid % kernel.cluster
                or kernel.cluster > 8
                or kernel.threads > self._launch_bounds(kernel)[0]
            ):
                raise DriverError(f"{kernel} cannot be launched on a grid of {grid}.")
            bounds = [bound for allocation in self._allocations for bound in allocation]
            allocations = (ctypes.c_uint64 * len(bounds))(*bounds)
            description = _Launch(
                ctypes.cast(library[kernel.name], ctypes.c_void_p),
                ctypes.cast(library.emulated_module, ctypes.c_void_p),
                ctypes.c_void_p.from_address(parameters),
                ctypes.addressof(allocations),
                len(self._allocations),
                grid,
                kernel.threads,
                kernel.smem_bytes,
                kernel.cluster,
                self.resident_ctas(kernel),
                self.gpu.capability,
                self._random.getrandbits(32),
            )
            with _ONE_LAUNCH:
                failure, suspicion = machine.launch(ctypes.byref(description)), machine.suspicion()
            self.launched.append((kernel, grid))
            self.suspicions += [suspicion.decode()] if suspicion else []
            if failure:
                raise EmulationError(f"{kernel.name} on a grid of {grid}: {failure.decode()}")

        return launch

    def _launch_bounds(self, kernel):
        return (ctypes.c_int * 2).in_dll(self._libraries[kernel], "emulated_module")
