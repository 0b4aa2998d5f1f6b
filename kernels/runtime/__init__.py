"""From a kernel's source to its launch: NVRTC, the cubin cache, the driver, and plans bound to a device."""
