"""The main loop that accumulates all of K inside the tensor cores."""

from tilewright.kernels.hopper.mainloops.wgmma import WgmmaMainLoop


class PipelinedMainLoop(WgmmaMainLoop):
    device_type = "PipelinedMainLoop"
