"""Compiles and launches CUDA source, with the NVRTC and the bindings that torch's CUDA builds install."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .configs import shared_limit

_REMEDY = "NIBBLEWISE_TRITON_ONLY=1 avoids the CUDA kernel"


class Kernel(NamedTuple):
    name: str  # of the function and of its file
    definitions: str


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise RuntimeError(f"CUDA answered {status.name}; {_REMEDY}")
    return values[0] if values else None


@cache
def has_compiler() -> bool:
    try:
        from cuda.bindings import nvrtc

        return bool(nvrtc.nvrtcVersion()[1:] >= (12, 4))
    except (ImportError, RuntimeError, OSError):
        return False


@cache
def compiled(kernel: Kernel) -> tuple[bytes, str]:
    """The cubin, and NVRTC's log."""
    from cuda.bindings import nvrtc

    folder = Path(__file__).parent
    headers = {path.name.encode(): path.read_bytes() for path in folder.glob("*.cuh")}
    source = kernel.definitions.encode() + (folder / f"{kernel.name}.cu").read_bytes()
    program = _checked(nvrtc.nvrtcCreateProgram(source, b"kernel", len(headers), [*headers.values()], [*headers]))
    flags = [b"-arch=sm_90a", b"-std=c++17", b"-default-device", b"-w", b"--ptxas-options=-v"]
    try:
        failed = int(nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0])
        _checked(nvrtc.nvrtcGetProgramLog(program, log := bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))))
        if failed:
            raise RuntimeError(f"{log.decode()}\n{_REMEDY}")
        _checked(nvrtc.nvrtcGetCUBIN(program, binary := bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))))
        return bytes(binary), log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _loaded(kernel: Kernel, context: int) -> Any:
    from cuda.bindings import driver

    module = _checked(driver.cuModuleLoadData(compiled(kernel)[0]))
    function = _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
    shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, shared, shared_limit(1)))
    # Blocks share an SM only if they divide its memory alike between L1 and shared memory.
    carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    _checked(driver.cuFuncSetAttribute(function, carveout, 100))
    return function


def _context(device: torch.device) -> int:
    from cuda.bindings import driver

    if not (context := int(_checked(driver.cuCtxGetCurrent()))):  # A thread that has not used the card yet.
        _checked(driver.cuCtxSetCurrent(primary := _checked(driver.cuDevicePrimaryCtxRetain(device.index))))
        context = int(primary)
    return context


def tensor_map(x: torch.Tensor, rows: int) -> ctypes.Array[ctypes.c_char]:
    """Tells TMA how to fetch 128 bytes of so many rows. What lies outside x reads as zero."""
    from cuda.bindings import driver

    _context(x.device)
    long, short, types = driver.cuuint64_t, driver.cuuint32_t, driver.CUtensorMapDataType
    encoded = _checked(
        driver.cuTensorMapEncodeTiled(
            types.CU_TENSOR_MAP_DATA_TYPE_UINT8 if x.itemsize == 1 else types.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,
            x.data_ptr(),
            [long(x.shape[1]), long(len(x))],
            [long(x.itemsize * x.shape[1])],
            [short(128 // x.itemsize), short(rows)],
            [short(1), short(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.create_string_buffer(ctypes.string_at(encoded.getPtr(), 128), 128)


def launch(
    kernel: Kernel,
    arguments: Sequence[Any],
    device: torch.device,
    grid: tuple[int, int, int],
    warps: int,
    shared_bytes: int,
) -> None:
    """On the current device, with programmatic dependent launch (PDL). A cluster spans the grid's second axis."""
    from cuda.bindings import driver

    context = _context(device)
    pdl, cluster = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = 1, grid[1], 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = 32 * warps, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, torch.cuda.current_stream(device).cuda_stream
    config.attrs, config.numAttrs = [pdl, cluster], 1 + (grid[1] > 1)
    pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    _checked(driver.cuLaunchKernelEx(config, _loaded(kernel, context), ctypes.addressof(pointers), 0))
