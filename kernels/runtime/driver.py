"""One GPU through the CUDA driver: loading kernels, encoding tensor maps and launching."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from ctypes import CDLL, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from functools import cache
from typing import Any

from tilewright.kernels.errors import DriverError, SetupError
from tilewright.kernels.gpu import H100, Gpu
from tilewright.kernels.plan import Kernel, TensorMap
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.kernels.runtime.capture import follows_ordinary_work

_MAP_ELEMENTS = {"bf16": "BFLOAT16", "fp16": "FLOAT16", "fp32": "FLOAT32", "tf32": "TFLOAT32", "int32": "INT32"}
_MAP_SWIZZLES = {16: "NONE", 32: "32B", 64: "64B", 128: "128B"}
_EMPTY_PTX = ".version 7.8\n.target sm_90\n.address_size 64\n.entry probe() { ret; }\n"

_primary_contexts: set[int] = set()
_our_functions: set[int] = set()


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

    # Under MIG and MPS these are of the part that this process has. Memory moves a word on both edges of its clock.
    dram_bytes_per_s = attribute("MEMORY_CLOCK_RATE") * 1e3 * 2 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    gpu = Gpu(
        name=_call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(),
        capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        sm_count=attribute("MULTIPROCESSOR_COUNT"),
        smem_per_sm_bytes=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        clock_mhz=attribute("CLOCK_RATE") // 1000 or H100.clock_mhz,
        l2_bytes=attribute("L2_CACHE_SIZE") or H100.l2_bytes,
        dram_tb_s=float(f"{dram_bytes_per_s / 1e12:.3g}") or H100.dram_tb_s,
    )
    return replace(gpu, sm_count=gpu.whole_sm_count).part(gpu.sm_count)


class Device:
    """A card's primary context, which torch shares, and the kernels loaded into it."""

    is_whole = True

    def __init__(self, index: int) -> None:
        gpu = describe(index)  # first, since its error names a card that is not there
        self._handle = _call("cuDeviceGet", index)
        self._context = _call("cuDevicePrimaryCtxRetain", self._handle)
        self._functions: dict[Kernel, Any] = {}
        self._ctas_per_sm: dict[Kernel, int] = {}
        self._resident: dict[Kernel, int] = {}
        self._parts: dict[int, Device] = {}
        self.gpu = self._with_clusters(gpu, self._context)
        _primary_contexts.add(self.context)

    def load(self, kernel: Kernel, cubins: CubinCache) -> None:
        if kernel in self._functions:
            return
        image = cubins.get(kernel).image
        with self._current(), _outside_capture():
            function = _load(image, kernel)
            occupancy = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            self._ctas_per_sm[kernel] = _call(occupancy, function, kernel.threads, kernel.smem_bytes)
            if kernel.cluster > 1:
                self._resident[kernel] = _clustered_ctas(function, kernel, self.gpu)
        self._functions[kernel] = function
        _our_functions.add(int(function))

    def resident_ctas(self, kernel: Kernel) -> int:
        """How many CTAs of a loaded kernel fit at once, in whole clusters."""
        sms = self.gpu.sm_count if self.is_whole else self.gpu.clustered_sms[kernel.cluster - 1]
        most = sms * self._ctas_per_sm[kernel] // kernel.cluster * kernel.cluster
        return min(most, self._resident.get(kernel, most))

    def part_for(self, stream: int) -> "Device":
        """Itself, or if the stream runs in a green context of this card, the same with that context's SMs."""
        if not (identity := partition_of(stream)):
            return self
        if identity not in self._parts:
            context, part = _call("cuStreamGetCtx", stream), self
            with _pushed(context):
                is_ours = self._is_current()
            if is_ours and (gpu := self.gpu.part(_sm_count_of(context) or self.gpu.sm_count)) is not self.gpu:
                part = copy(self)  # a green context runs the primary context's kernels
                part.gpu, part.is_whole = self._with_clusters(gpu, context), False
            self._parts[identity] = part
        return self._parts[identity]

    def _with_clusters(self, gpu: Gpu, context: Any) -> Gpu:
        """GPCs differ from chip to chip. The driver tells how many clusters fit only for a loaded kernel."""
        if gpu.capability < 90:
            return gpu
        probe = Kernel("probe", _EMPTY_PTX, gpu.arch, threads=32, smem_bytes=gpu.smem_per_cta_bytes())
        try:
            with _pushed(context), _outside_capture():
                function = _load(probe.source.encode() + b"\0", probe)
                sizes = range(2, len(gpu.clustered_sms) + 1)
                clustered = [_clustered_ctas(function, replace(probe, cluster=size), gpu) for size in sizes]
        except DriverError:  # a container may lack the driver's PTX compiler
            return gpu
        return replace(gpu, cluster_sms=(gpu.sm_count, *clustered))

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
        usual, alone = (self.raw_launch(kernel, grid, overlaps)[1] for overlaps in (pdl, False))
        launch_kernel, current_context, is_capturing = (
            cuda.cuLaunchKernelEx,
            cuda.cuCtxGetCurrent,
            cuda.cuStreamIsCapturing,
        )
        is_only_card, bound_stream, handle = device_count() == 1, None, None

        def launch(stream: int) -> None:
            nonlocal bound_stream, handle
            if stream != bound_stream:
                bound_stream, handle = stream, cuda.CUstream(stream)
                usual.hStream = alone.hStream = handle
            is_captured = stream and pdl and is_capturing(handle)[1]  # the default stream never is
            config = alone if is_captured and follows_ordinary_work(library(), stream, _our_functions) else usual
            # With one card only a new thread lacks the context, and that launch fails before it does anything.
            if is_only_card or int(current_context()[1]) == context or self._is_current():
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

    def _current(self) -> AbstractContextManager[None]:
        return _pushed(self._context)

    def _is_current(self) -> bool:
        """Whether this thread's context is on this card. A green one has its own default stream, so it must stay."""
        status, handle = _cuda().cuCtxGetDevice()
        return not status and int(handle) == int(self._handle)


@cache
def open_device(index: int) -> Device:
    return Device(index)


def partition_of(stream: int) -> int:
    """0 if the stream's work runs in a primary context, and else a number that no other context will ever have."""
    status, context = _cuda().cuStreamGetCtx(stream) if stream else _cuda().cuCtxGetCurrent()  # the quicker one
    if status or (address := int(context)) in _primary_contexts or not address:
        return 0
    return 1 + _call("cuCtxGetId", context)


def _sm_count_of(context: Any) -> int | None:
    """None under a driver that is older than green contexts."""
    try:
        return _call("cuCtxGetDevResource", context, _cuda().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM).sm.smCount
    except RuntimeError:
        return None


def _load(image: bytes, kernel: Kernel) -> Any:
    function = _call("cuModuleGetFunction", _call("cuModuleLoadData", image), kernel.name.encode())
    smem_limit = _cuda().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _call("cuFuncSetAttribute", function, smem_limit, kernel.smem_bytes)
    return function


def _clustered_ctas(function: Any, kernel: Kernel, gpu: Gpu) -> int:
    """In the current context. None fit where no GPC has the SMs for one cluster."""
    cuda, config = _cuda(), _launch_config(kernel, kernel.cluster * gpu.sm_count, pdl=False)
    status, clusters = cuda.cuOccupancyMaxActiveClusters(function, config)
    if status and status != cuda.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
        raise DriverError(f"cuOccupancyMaxActiveClusters failed with {status.name}.")
    return 0 if status else kernel.cluster * clusters


@contextmanager
def _pushed(context: Any) -> Iterator[None]:
    _call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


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
    promotion_bytes = 128 if tensor_map.short_fetches else 256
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
        getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{promotion_bytes}B"),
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
