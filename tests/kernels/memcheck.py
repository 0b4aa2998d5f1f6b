"""Launches each pickled (config, problem) with every tensor in an allocation of its own, then one kernel that overruns.

It runs under compute-sanitizer, where importing torch would take most of the time.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
from cuda.bindings import driver as cuda

from tilewright.kernels.operands import operands, typical_placement
from tilewright.kernels.plan import Address, Launch, Plan
from tilewright.kernels.runtime.driver import open_device
from tilewright.kernels.runtime.executable import Executable, bind


def call(function, *arguments):
    status, *results = function(*arguments)
    assert not status, f"{function.__name__} returned {status.name}"
    return results[0] if results else None


def allocate(size_bytes):
    address = call(cuda.cuMemAlloc, size_bytes)
    call(cuda.cuMemsetD8, address, 0, size_bytes)
    return int(address)


def value(slot, operand, problem):
    if operand is None:
        return 1.0
    last = sum((extent - 1) * stride for extent, stride in zip(operand.shape, operand.strides, strict=True))
    address = allocate((last + 1) * operand.dtype.bytes)
    if slot == "offsets":
        ends = np.linspace(0, problem.m, problem.batch + 1)[1:].astype(np.int32)
        call(cuda.cuMemcpyHtoD, address, ends.ctypes.data, ends.nbytes)
    return address


def main(cubins, cases, overrunning):
    card = open_device(0)
    call(cuda.cuCtxPushCurrent, call(cuda.cuDevicePrimaryCtxRetain, call(cuda.cuDeviceGet, 0)))
    for name, (config, problem) in cases.items():
        executable = bind(config, problem, typical_placement(problem), card, cubins, sm_limit=16)
        values = [value(slot, operand, problem) for slot, operand in operands(problem).items()]
        executable(0, *values, *([allocate(executable.workspace_bytes)] if executable.workspace_bytes else []))
        call(cuda.cuStreamSynchronize, 0)
        print(f"Ran {name}.", flush=True)
    card.load(overrunning, cubins)
    Executable(Plan((Launch(overrunning, 1, (Address("out"),)),)), ["out"], card, pdl=False)(0, allocate(100))
    cuda.cuStreamSynchronize(0)


if __name__ == "__main__":
    main(*pickle.loads(Path(sys.argv[1]).read_bytes()))
