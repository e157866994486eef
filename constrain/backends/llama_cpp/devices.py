"""Discovery of llama.cpp's compute devices, and selection of the layers to offload."""

import ctypes
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import llama_cpp

from constrain.backends.llama_cpp.internals import bind_ggml_function
from constrain.backends.model_loader.native_log import capture_native_errors
from constrain.errors import InvalidOption

_DEVICE_TYPE_DISCRETE_GPU = 1
_DEVICE_TYPE_INTEGRATED_GPU = 2
_RESERVED_GPU_BYTES = 1 << 30
"""Memory reserved per GPU for compute buffers. Less offloads more layers, but risks exhaustion."""


class Device(NamedTuple):
    name: str
    description: str
    is_gpu: bool
    free_byte_count: int
    is_integrated: bool = False
    backend_name: str = ""
    bus_id: bytes | None = None


class _DeviceProperties(ctypes.Structure):
    """ggml's `ggml_backend_dev_props`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("memory_free", ctypes.c_size_t),
        ("memory_total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("device_id", ctypes.c_char_p),
        # ggml has five flags here. The remainder leaves space for those of later versions.
        ("caps", ctypes.c_bool * 256),
    )


def can_offload() -> bool:
    return bool(llama_cpp.llama_supports_gpu_offload())


def _query_device(index: int) -> Device:
    pointer = ctypes.c_void_p
    handle = bind_ggml_function("ggml_backend_dev_get", pointer, ctypes.c_size_t)(index)
    properties = _DeviceProperties()
    query_properties = bind_ggml_function("ggml_backend_dev_get_props", None, pointer, pointer)
    query_properties(handle, ctypes.byref(properties))
    backend = bind_ggml_function("ggml_backend_dev_backend_reg", pointer, pointer)(handle)
    backend_name = bind_ggml_function("ggml_backend_reg_name", ctypes.c_char_p, pointer)(backend)
    return Device(
        name=properties.name.decode().strip(),
        description=properties.description.decode().strip(),
        is_gpu=properties.type in (_DEVICE_TYPE_DISCRETE_GPU, _DEVICE_TYPE_INTEGRATED_GPU),
        free_byte_count=properties.memory_free,
        is_integrated=properties.type == _DEVICE_TYPE_INTEGRATED_GPU,
        backend_name=backend_name.decode(),
        bus_id=properties.device_id,
    )


def list_devices() -> list[Device]:
    with capture_native_errors():
        llama_cpp.llama_backend_init()
        device_count = bind_ggml_function("ggml_backend_dev_count", ctypes.c_size_t)()
        return remove_duplicate_gpus(map(_query_device, range(device_count)))


def remove_duplicate_gpus(devices: Iterable[Device]) -> list[Device]:
    """Return `devices` without the GPUs that llama.cpp skips as another backend's duplicates."""
    unique_devices: list[Device] = []
    for device in devices:
        if not any(_is_duplicate(device, previous_device) for previous_device in unique_devices):
            unique_devices.append(device)
    return unique_devices


def _is_duplicate(device: Device, previous_device: Device) -> bool:
    if not (device.is_gpu and previous_device.is_gpu):
        return False
    if device.is_integrated != previous_device.is_integrated:
        return False
    if device.is_integrated:
        return device.backend_name != previous_device.backend_name
    return device.bus_id is not None and device.bus_id == previous_device.bus_id


def should_enable_flash_attention() -> bool:
    """Return True unless a Vulkan device is present.

    With flash attention, each sequence of a batch reads only its own cells. Vulkan reads the entire
    pool regardless, and Mesa's software driver crashes in that kernel.
    """
    return not any(device.name.startswith("Vulkan") for device in list_devices())


def select_gpus(options: Mapping[str, Any]) -> list[Device]:
    """Return the GPUs that llama.cpp uses with the `Llama` arguments `options`, in its order."""
    all_gpus = [device for device in list_devices() if device.is_gpu]
    # llama.cpp numbers and uses integrated GPUs only if there is no discrete GPU.
    gpus = [gpu for gpu in all_gpus if not gpu.is_integrated] or all_gpus
    if not gpus or options.get("split_mode") != llama_cpp.LLAMA_SPLIT_MODE_NONE:
        return gpus
    main_gpu = options.get("main_gpu", 0)
    if main_gpu >= len(gpus):
        valid_values = ", ".join(f"{index} ({gpu.name})" for index, gpu in enumerate(gpus))
        raise InvalidOption(f"main_gpu={main_gpu} does not exist; the GPUs are {valid_values}")
    return [gpus[main_gpu]] if main_gpu >= 0 else []


def count_offloadable_layers(
    layer_bytes: Sequence[float], gpus: Sequence[Device], tensor_split: Sequence[float] | None
) -> int:
    """Return how many of the last layers, which llama.cpp offloads first, fit in `gpus`."""
    capacities = [max(gpu.free_byte_count - _RESERVED_GPU_BYTES, 0) for gpu in gpus]
    shares = list(tensor_split or ())[: len(gpus)]
    total_capacity: float = sum(capacities)
    if any(shares):
        # With fixed proportions, the first GPU that fills up limits the total.
        total_capacity = sum(shares) * min(
            capacity / share for capacity, share in zip(capacities, shares, strict=False) if share
        )
    cumulative_bytes = itertools.accumulate(reversed(layer_bytes))
    return sum(byte_count < total_capacity for byte_count in cumulative_bytes)
