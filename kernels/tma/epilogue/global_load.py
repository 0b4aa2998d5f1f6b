"""Loads an input from global memory when the accumulators are ready. It needs no registers or buffers meanwhile."""

from tilewright.kernels.tma.epilogue.load import InputLoad


class GlobalLoad(InputLoad):
    pass
