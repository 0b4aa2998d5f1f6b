"""Runs the kernels' real CUDA source on the CPU, so that they are tested where there is no GPU.

`translate` turns inline PTX into calls of `cpp/ptx.h`, g++ builds the result, and `cpp/` runs each thread as a fiber.
The machine is hostile on purpose: warps run at seeded, uneven speeds, asynchronous work ends late, memory that is in
flight or was never written holds NaNs, and what is undefined on a GPU is an error.

It knows nothing of the project's layouts, so it checks them. It models neither time nor weak memory ordering.
"""

from emulator.device import SMALL_H100, EmulatedDevice
from emulator.errors import EmulationError

__all__ = ["SMALL_H100", "EmulatedDevice", "EmulationError"]
