"""One GPU through the CUDA driver: loading kernels, encoding tensor maps and launching."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CDLL, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from tilewright.kernels.errors import DriverError, SetupError
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.plan import Kernel, TensorMap
from tilewright.kernels.runtime.cache import CubinCache

_MAP_ELEMENTS = {"bf16": "BFLOAT16", "fp16": "FLOAT16", "fp32": "FLOAT32", "tf32": "TFLOAT32", "int32": "INT32"}
_MAP_SWIZZLES = {16: "NONE", 32: "32B", 64: "64B", 128: "128B"}


@cache
def _cuda() -> Any:
    try:
        from cuda.bindings import driver  # loaded on first use, to keep the package's import quick

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError) as error:
        raise SetupError("The NVIDIA driver (libcuda.so.1) was not found, so no kernel can be launched.") from error
    if status:
        raise SetupError(f"The NVIDIA driver found no usable GPU: cuInit returned {status.name}.")
    return driver


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_cuda(), function)(*arguments)
    if status:
        raise DriverError(f"{function} failed with {status.name}.")
    return results[0] if results else None


def driver_version() -> str:
    major, minor = divmod(_call("cuDriverGetVersion"), 1000)
    return f"{major}.{minor // 10}"


def device_count() -> int:
    return _call("cuDeviceGetCount")


@cache
def describe(index: int) -> Gpu:
    """The card's facts, read without creating a context on it."""
    if index >= (count := device_count()):
        raise SetupError(f"Expected GPU {index}, but this host has {count}.")
    handle, attributes = _call("cuDeviceGet", index), _cuda().CUdevice_attribute

    def attribute(name: str) -> int:
        return _call("cuDeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)

    return Gpu(
        name=_call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(),
        capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        sm_count=attribute("MULTIPROCESSOR_COUNT"),
        smem_per_sm_bytes=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
    )


class Device:
    """A card's primary context, which torch shares, and the kernels loaded into it."""

    def __init__(self, index: int) -> None:
        self.gpu = describe(index)
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))
        self._functions: dict[Kernel, Any] = {}
        self._resident: dict[Kernel, int] = {}

    def load(self, kernel: Kernel, cubins: CubinCache) -> None:
        if kernel in self._functions:
            return
        image = cubins.get(kernel).image
        with self._current(), _outside_capture():
            function = _call("cuModuleGetFunction", _call("cuModuleLoadData", image), kernel.name.encode())
            smem_limit = _cuda().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", function, smem_limit, kernel.smem_bytes)
            if kernel.cluster > 1:  # a cluster lives inside one GPC, so some SMs may be left over
                config = _launch_config(kernel, kernel.cluster * self.gpu.sm_count, pdl=False)
                resident = kernel.cluster * _call("cuOccupancyMaxActiveClusters", function, config)
            else:
                occupancy = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
                resident = self.gpu.sm_count * _call(occupancy, function, kernel.threads, kernel.smem_bytes)
        self._resident[kernel], self._functions[kernel] = resident, function

    def resident_ctas(self, kernel: Kernel) -> int:
        """How many CTAs of a loaded kernel fit on the card at once."""
        return self._resident[kernel]

    def map_writer(self, tensor_map: TensorMap, destination: int) -> Callable[[int], None]:
        """A function that makes the 128 bytes at `destination` describe the tensor at a given address."""
        cuda = _cuda()
        target, replace_address, encoded = cuda.CUtensorMap(_ptr=destination), cuda.cuTensorMapReplaceAddress, None

        def write(address: int) -> None:
            nonlocal encoded
            if address == encoded:  # weights stay put, and the allocator repeats itself
                return
            if encoded is None or replace_address(target, address)[0]:  # replacing fails on a thread with no context
                encoded = None
                with self._current():
                    _encode(tensor_map, address, destination)
            encoded = address

        return write

    def launcher(self, kernel: Kernel, grid: int, parameters: int, pdl: bool) -> Callable[[int], None]:
        """A function that launches a loaded kernel on a given stream. `parameters` points to its list of arguments."""
        cuda, function, context = _cuda(), self._functions[kernel], self.context
        config = self.raw_launch(kernel, grid, pdl)[1]
        launch_kernel, current_context, bound_stream = cuda.cuLaunchKernelEx, cuda.cuCtxGetCurrent, None
        is_only_card = device_count() == 1

        def launch(stream: int) -> None:
            nonlocal bound_stream
            if stream != bound_stream:
                config.hStream, bound_stream = cuda.CUstream(stream), stream
            # With one card only a new thread lacks the context, and that launch fails before it does anything.
            if is_only_card or int(current_context()[1]) == context:
                (status,) = launch_kernel(config, function, parameters, 0)
                if not status:
                    return
            with self._current():
                (status,) = launch_kernel(config, function, parameters, 0)
            if status:
                raise DriverError(f"Launching {kernel.name} failed with {status.name}.")

        return launch

    @property
    def context(self) -> int:
        return int(self._context)

    def raw_launch(self, kernel: Kernel, grid: int, pdl: bool) -> tuple[int, Any]:
        """A loaded kernel's `CUfunction`, and a `CUlaunchConfig` whose address is its `getPtr()`."""
        return int(self._functions[kernel]), _launch_config(kernel, grid, pdl and self.gpu.capability >= 90)

    @contextmanager
    def _current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")


@cache
def open_device(index: int) -> Device:
    return Device(index)


@contextmanager
def _outside_capture() -> Iterator[None]:
    """Lets this thread load a module while a CUDA graph is being captured."""
    relaxed = _cuda().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = _call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", previous)


@cache
def library() -> CDLL:
    return CDLL("libcuda.so.1")


def _encode(tensor_map: TensorMap, address: int, destination: int) -> None:
    """Through ctypes, since the bindings encode into an object of their own that lacks the 64-byte alignment due."""
    cuda, rank, element = _cuda(), len(tensor_map.extents), _MAP_ELEMENTS.get(tensor_map.element, "UINT8")
    status = library().cuTensorMapEncodeTiled(
        c_void_p(destination),
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        rank,
        c_void_p(address),
        (c_uint64 * rank)(*tensor_map.extents),
        (c_uint64 * rank)(*tensor_map.strides_bytes),
        (c_uint32 * rank)(*tensor_map.box),
        (c_uint32 * rank)(*[1] * rank),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_MAP_SWIZZLES[tensor_map.swizzle_bytes]}"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise DriverError(f"Encoding {tensor_map} at {address:#x} failed with {cuda.CUresult(status).name}.")


def _launch_config(kernel: Kernel, grid: int, pdl: bool) -> Any:
    cuda = _cuda()
    attributes = []
    if pdl:
        attributes.append(overlap := cuda.CUlaunchAttribute())
        overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
    if kernel.cluster > 1:
        attributes.append(cluster := cuda.CUlaunchAttribute())
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = kernel.cluster, 1, 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = kernel.smem_bytes, attributes, len(attributes)
    return config
