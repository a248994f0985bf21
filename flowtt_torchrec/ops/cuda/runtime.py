"""Loads and launches kernels through the CUDA driver, on PyTorch's current stream."""

import copy
import ctypes
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from ctypes import c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowtt_torchrec import internals
from flowtt_torchrec.ops.cuda.compiler import SOURCES, checked, compile_cubin, nvrtc_version
from flowtt_torchrec.ops.cuda.notices import Notice, NoticeBoard

# Asynchronous copies and bf16 tensor cores start with Ampere.
MIN_ARCHITECTURE = 80


class Kernel(NamedTuple):
    """A compiled kernel, with the size of its blocks and how many of them the GPU runs at once."""

    function: Any
    threads: int
    shared_bytes: int
    resident_blocks: int


class Launch(NamedTuple):
    """`arguments` are `ctypes` objects, one for each parameter of the kernel."""

    kernel: Kernel
    blocks: int
    arguments: Sequence[Any]


# Makes a launch on the stream that it is given.
BoundLaunch = Callable[[Any], None]


class _LaunchConfig(ctypes.Structure):
    """The driver's CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("num_attributes", c_uint),
    )


class _LaunchAttribute(ctypes.Structure):
    """The driver's CUlaunchAttribute."""

    _fields_ = (("name", c_uint), ("padding", c_uint), ("value", c_uint * 16))


# CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION. With it a kernel may start before the one before it has ended,
# so each begins with `await_previous_kernel` of csrc/common/hardware.cuh.
_EARLY_START = _LaunchAttribute(6, 0, (1,))
EARLY_START_ARCHITECTURE = 90


def addresses_of(arguments: Sequence[Any]) -> Any:
    """`arguments` as the driver takes them. The result does not keep them alive."""
    return (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))


class Clear(NamedTuple):
    address: int
    size: int


# The driver's functions that every step calls, with the types of their arguments.
_FREQUENT_CALLS = {
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuLaunchKernelEx": [c_void_p] * 4,
    "cuMemsetD32Async": [c_void_p, c_uint, c_size_t, c_void_p],
    "cuGraphLaunch": [c_void_p, c_void_p],
}


@functools.cache
def _frequent_calls(keeps_interpreter: bool) -> ctypes.CDLL:
    """`cuda.bindings` has them too, but lets other Python threads run during each."""
    library = (ctypes.PyDLL if keeps_interpreter else ctypes.CDLL)("libcuda.so.1")
    for name, arguments in _FREQUENT_CALLS.items():
        getattr(library, name).argtypes = arguments
    return library


class Gpu:
    """One device. Launches and clears need the stream that `current_stream` gives."""

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        properties = torch.cuda.get_device_properties(device)
        self.device, self.name = device, properties.name
        self.architecture = 10 * properties.major + properties.minor
        if self.architecture < MIN_ARCHITECTURE:
            raise RuntimeError(f"TT tables need sm_{MIN_ARCHITECTURE} or newer; {self.name} is sm_{self.architecture}")
        self.processors = properties.multi_processor_count
        self._driver = driver
        self._context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index))))
        self._modules: dict[tuple[Any, ...], Any] = {}
        self._notices = NoticeBoard(self.pinned)
        self._captured_sources: dict[int, Tensor] = {}
        self._handle, self._calls = int(self._context), _frequent_calls(False)

    def for_requests(self) -> "Gpu":
        """The same device, whose launches keep the interpreter's lock: handing that over takes longer than they do.

        A launch into a full queue waits for the device, so training, whose queue may wait for other ranks, lets go.
        """
        twin = copy.copy(self)
        twin._calls = _frequent_calls(True)
        return twin

    def describe(self) -> str:
        return f"CUDA kernels for sm_{self.architecture} ({self.name}), compiled by NVRTC {nvrtc_version()}"

    def current_stream(self) -> AbstractContextManager[Any]:
        """Make the device current for the driver, which an autograd thread may not have done yet."""
        return self

    def stream_handle(self) -> int:
        """The current stream's handle. A launch needs `current_stream`, which also makes the device current."""
        return internals.raw_stream(self.device)

    def __enter__(self) -> Any:
        self._check(self._calls.cuCtxPushCurrent_v2(self._handle))
        return self.stream_handle()

    def __exit__(self, *_: object) -> None:
        self._calls.cuCtxPopCurrent_v2(None)

    def _check(self, status: int) -> None:
        if status:
            checked((self._driver.CUresult(status),))

    def kernel(
        self, source: str | Path, name: str, constants: Mapping[str, int], threads: int, shared_bytes: int = 0
    ) -> Kernel:
        """The kernel `name` of a source in csrc/, for blocks of `threads` with `shared_bytes` of dynamic memory."""
        driver, key = self._driver, (source, *constants.items())
        with self.current_stream():
            if key not in self._modules:
                cubin = compile_cubin(SOURCES / source, constants, self.architecture)
                self._modules[key] = checked(driver.cuModuleLoadData(cubin))
            function = checked(driver.cuModuleGetFunction(self._modules[key], name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
            blocks = checked(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes))
        return Kernel(int(function), threads, shared_bytes, blocks * self.processors)

    def launch(self, kernel: Kernel, blocks: int, stream: Any, *arguments: Any) -> None:
        """`arguments` are `ctypes` objects, one for each parameter of the kernel."""
        self.bind(kernel, blocks, *arguments)(stream)

    def bind(self, kernel: Kernel, blocks: int, *arguments: Any) -> BoundLaunch:
        """A function, for one thread, that makes this launch quickly with the values that `arguments` then have."""
        config = _LaunchConfig((blocks, 1, 1), (kernel.threads, 1, 1), kernel.shared_bytes)
        if self.architecture >= EARLY_START_ARCHITECTURE:
            config.attributes = ctypes.addressof(_EARLY_START)
            config.num_attributes = 1
        addresses = addresses_of(arguments)
        start = functools.partial(self._calls.cuLaunchKernelEx, ctypes.byref(config), kernel.function, addresses, None)

        def launch(stream: Any, _held: object = arguments) -> None:
            config.stream = stream
            self._check(start())

        return launch

    def clear(self, address: int, size: int, stream: Any) -> None:
        self._check(self._calls.cuMemsetD32Async(address, 0, size // 4, stream))

    def graph(self, *chains: Sequence[Launch | Clear]) -> Callable[[Any], None]:
        """A function that runs `chains` side by side, the steps of each in order, on the stream that it is given."""
        driver = self._driver
        with self.current_stream():
            graph = checked(driver.cuGraphCreate(0))
            for steps in chains:
                last: list[Any] = []
                for step in steps:
                    last = [self._add_node(graph, last, step)]
            executable = checked(driver.cuGraphInstantiate(graph, 0))
            checked(driver.cuGraphDestroy(graph))

        def replay(stream: Any) -> None:
            self._check(self._calls.cuGraphLaunch(int(executable), stream))

        weakref.finalize(replay, driver.cuGraphExecDestroy, executable)
        return replay

    def _add_node(self, graph: Any, after: list[Any], step: Launch | Clear) -> Any:
        if isinstance(step, Clear):
            node = self._driver.CUDA_MEMSET_NODE_PARAMS()
            node.dst, node.elementSize, node.width, node.height = step.address, 4, step.size // 4, 1
            return checked(self._driver.cuGraphAddMemsetNode(graph, after, len(after), node, self._context))
        node = self._driver.CUDA_KERNEL_NODE_PARAMS()
        node.func = self._driver.CUfunction(step.kernel.function)
        node.sharedMemBytes = step.kernel.shared_bytes
        node.gridDimX = step.blocks
        node.blockDimX = step.kernel.threads
        node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
        addresses = addresses_of(step.arguments)
        node.kernelParams = ctypes.addressof(addresses)
        return checked(self._driver.cuGraphAddKernelNode(graph, after, len(after), node))

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def pinned(self, tensor: Tensor) -> Tensor:
        """A copy of a host tensor that the device can reach without the host's help."""
        return tensor.pin_memory()

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def is_capturing(self) -> bool:
        """Whether the current stream's work goes into a CUDA graph, and does not run yet."""
        return torch.cuda.is_current_stream_capturing()

    def new_notice(self) -> Notice | None:
        """None during a capture, since every replay may find another count."""
        return None if self.is_capturing() else self._notices.new_notice()

    def to_device(self, pinned: Tensor) -> Tensor:
        """A copy of pinned bytes that never change, made without waiting."""
        if self.is_capturing():
            # Every replay reads them, and nothing says when the graph is gone.
            self._captured_sources[id(pinned)] = pinned
        return self.allocate(len(pinned)).copy_(pinned, non_blocking=True)

    def upload(self, records: Any, into: Tensor | None = None) -> Tensor:
        """Copy a buffer to the device without waiting. Reusing `into` keeps captured CUDA graphs valid."""
        with torch.inference_mode(False):
            host = self.pinned(torch.frombuffer(bytearray(records), dtype=torch.uint8))
            if into is None or len(into) != len(host):
                into = self.allocate(len(host))
            return into.copy_(host, non_blocking=True)


def gpu_of(device: torch.device) -> Gpu | None:
    """The GPU that serves `device`, or None if it is no CUDA device."""
    if device.type != "cuda":
        return None
    if torch.version.hip:
        raise RuntimeError("TT tables need an NVIDIA GPU; this build of torch is for ROCm")
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu(index: int) -> Gpu:
    return Gpu(torch.device("cuda", index))


def check_operand(tensor: Tensor, gpu: Gpu, what: str) -> None:
    """Kernels take raw addresses, so what they assume about a tensor is checked here."""
    if tensor.device != gpu.device or tensor.dtype != torch.float32:
        raise RuntimeError(f"{what} must be float32 on {gpu.device}, got {tensor.dtype} on {tensor.device}")
    if not tensor.is_contiguous() or tensor.data_ptr() % 16:
        raise RuntimeError(f"{what} must be contiguous and aligned to 16 bytes")
