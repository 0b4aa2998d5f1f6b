"""Tells the program its element's row and column."""

from tilewright.kernels.tma.epilogue.base import EpilogueOp


class Indices(EpilogueOp):
    device_type = "Indices"
