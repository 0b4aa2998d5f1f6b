"""The main loop that accumulates all of K inside the tensor cores."""

from tilewright.kernels.hopper.mainloops.from_smem import SmemMainLoop


class PipelinedMainLoop(SmemMainLoop):
    device_type = "PipelinedMainLoop"
