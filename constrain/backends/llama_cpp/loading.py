"""Loading of `Llama` models, and inspection of the llama.cpp build and of GGUF metadata."""

import contextlib
import logging
import os
import typing
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import llama_cpp
import psutil
from llama_cpp import Llama

from constrain.backends.llama_cpp import devices, internals
from constrain.backends.llama_cpp.devices import can_offload
from constrain.backends.llama_cpp.hyperparameters import read_hyperparameters
from constrain.backends.llama_cpp.layer_memory import estimate_layer_bytes
from constrain.backends.llama_cpp.sessions.resources import mmproj_finders
from constrain.backends.model_loader import files
from constrain.backends.model_loader.native_log import capture_native_errors
from constrain.decoding.options import create_unknown_option_error
from constrain.errors import InvalidOption, UnsupportedModel
from constrain.utils.annotations import get_signature

_logger = logging.getLogger("constrain")

GPU_INSTALL_COMMAND = (
    'CMAKE_ARGS="-DGGML_CUDA=on" pip install --force-reinstall --no-cache-dir --no-deps '
    '"llama-cpp-python>=0.3.38,<0.4"'
)
_DEFAULT_CONTEXT_SIZE = 4096
_FILE_OPTIONS = ("revision", "filename", "mmproj")
_LLAMA_OPTIONS = [
    name
    for name, parameter in get_signature(Llama.__init__).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
]


def _count_usable_cores() -> int:
    """Return the number of physical cores, limited by the process's CPU affinity."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpu_count or 1, psutil.cpu_count(logical=False) or cpu_count or 1)


def validate_load_options(options: Mapping[str, Any]) -> None:
    """Raise `InvalidOption` for an unknown option, or a non-numeric value of a numeric option."""
    type_hints = typing.get_type_hints(Llama.__init__)
    for name, value in options.items():
        if name not in (*_LLAMA_OPTIONS, *_FILE_OPTIONS):
            raise create_unknown_option_error(name, [*_LLAMA_OPTIONS, *_FILE_OPTIONS])
        expected_type = type_hints.get(name)
        # The error that ctypes raises for these values does not name the option.
        if expected_type in (int, float, bool, int | None) and isinstance(value, str | list | dict):
            raise InvalidOption(f"{name} must be a number, true or false, not {value!r}")


def load_llama(model: str, options: dict[str, Any]) -> Llama:
    """Resolve `model` to a GGUF file and load it, with hardware-dependent default `options`."""
    validate_load_options(options)
    internals.set_verbose(options.get("verbose", False))
    is_gpu_selected = options.get("main_gpu", 0) > 0 or options.get("tensor_split")
    if not can_offload() and (options.get("n_gpu_layers") or is_gpu_selected):
        warnings.warn(
            "n_gpu_layers, main_gpu or tensor_split requests a GPU, but this build of "
            "llama-cpp-python cannot offload to one, so the model runs on the CPU. "
            f"For NVIDIA, run: {GPU_INSTALL_COMMAND} "
            "(for other GPUs, use -DGGML_METAL=on, -DGGML_HIP=on or -DGGML_VULKAN=on)",
            RuntimeWarning,
            stacklevel=3,
        )
    thread_count = options.get("n_threads") or _count_usable_cores()
    defaults: dict[str, Any] = {
        "flash_attn": devices.should_enable_flash_attention(),
        "n_threads": thread_count,
        "n_threads_batch": thread_count,
        "verbose": False,
    }
    if lora_path := options.get("lora_path"):
        if not Path(lora_path).is_file():
            raise InvalidOption(f"lora_path={os.fspath(lora_path)!r} does not exist")
        options["lora_path"] = os.fspath(lora_path)
    revision, filename, mmproj = (options.pop(name, None) for name in _FILE_OPTIONS)
    if mmproj is not None and not Path(mmproj).is_file():
        raise InvalidOption(f"mmproj={os.fspath(mmproj)!r} does not exist")
    gguf = files.resolve_gguf(model, revision, filename)
    options = defaults | options
    _set_default_sizes(gguf.path, options)
    _logger.info("loading %s with a context of %d tokens", gguf.path, options["n_ctx"])
    with _translate_load_errors(gguf.path, options["verbose"]):
        llm = Llama(str(gguf.path), **options)
    if internals.has_broken_lora(llm):
        llm.close()
        raise InvalidOption(f"{lora_path} is not a GGUF LoRA adapter for this model")
    mmproj_finders[llm] = gguf.fetch_mmproj if mmproj is None else lambda: Path(mmproj)
    return llm


def _set_default_sizes(path: Path, options: dict[str, Any]) -> None:
    """Add `n_ctx` and `n_gpu_layers` to `options` if they are missing."""
    if not can_offload():
        options.setdefault("n_gpu_layers", 0)
    if "n_ctx" in options and "n_gpu_layers" in options:
        return
    metadata = _read_metadata(path)
    architecture = metadata["general.architecture"]
    trained_length = int(metadata.get(f"{architecture}.context_length", 0))
    # Beyond its trained context length, a model's output degrades without an error.
    options.setdefault("n_ctx", min(trained_length or _DEFAULT_CONTEXT_SIZE, _DEFAULT_CONTEXT_SIZE))
    if "n_gpu_layers" not in options:
        options["n_gpu_layers"] = _estimate_gpu_layer_count(path, architecture, options)


def _estimate_gpu_layer_count(path: Path, architecture: str, options: Mapping[str, Any]) -> int:
    """Return the number of layers that fit the GPUs' free memory, or -1 if all of them fit."""
    gpus = devices.select_gpus(options)
    if not gpus and options.get("main_gpu", 0) < 0:
        return 0
    hyperparameters = read_hyperparameters(path, architecture) | {
        key.removeprefix(f"{architecture}."): value
        for key, value in (options.get("kv_overrides") or {}).items()
    }
    layer_bytes = estimate_layer_bytes(
        architecture, hyperparameters, files.get_gguf_byte_count(path), options
    )
    gpu_layer_count = devices.count_offloadable_layers(
        layer_bytes, gpus, options.get("tensor_split")
    )
    is_complete = gpu_layer_count == len(layer_bytes)
    _logger.log(
        logging.INFO if is_complete else logging.WARNING,
        "%d of %d layers of %s fit the GPU's free memory",
        gpu_layer_count,
        len(layer_bytes),
        path.name,
    )
    return -1 if is_complete else gpu_layer_count


@contextlib.contextmanager
def _translate_load_errors(path: Path, is_verbose: bool = False) -> Iterator[None]:
    """Convert a failure to load `path` into `UnsupportedModel`, with llama.cpp's error log."""
    with capture_native_errors(is_verbose) as errors:
        try:
            yield
        except (ValueError, RuntimeError) as error:
            reason = errors or f"{error}; the file may be truncated, or memory insufficient"
            raise UnsupportedModel(f"llama.cpp cannot load {path}: {reason}") from error


def get_build_info() -> dict[str, str]:
    """Return the version, devices, GPU support and default thread count, for `constrain info`."""
    internals.set_verbose(False)
    device_descriptions = [
        f"{device.name}: {device.description}"
        + f" ({device.free_byte_count >> 20:,} MB free)" * device.is_gpu
        for device in devices.list_devices()
    ]
    offload_status = (
        "as many layers as fit"
        if can_offload()
        else f"not in this build; use {GPU_INSTALL_COMMAND}"
    )
    return {
        "llama-cpp-python": llama_cpp.__version__,
        "devices": "; ".join(device_descriptions),
        "GPU offload": offload_status,
        "threads": str(_count_usable_cores()),
    }


def read_gguf_metadata(path: Path) -> dict[str, str]:
    """Return the path and metadata of a GGUF file, without loading its weights."""
    internals.set_verbose(False)
    return {"path": str(path), **_read_metadata(path)}


def _read_metadata(path: Path) -> dict[str, str]:
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    with _translate_load_errors(path):
        model = internals.NativeModel(path_model=str(path), params=params)
    with contextlib.closing(model):
        return model.metadata()
