"""Conversion of safetensors weights to GGUF, without torch."""

import ctypes
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import llama_cpp
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from tqdm import tqdm

from constrain.backends.model_loader.convert_tokenizer import write_tokenizer
from constrain.backends.model_loader.native_log import capture_native_errors
from constrain.errors import UnsupportedModel

type _ModelConfig = dict[str, Any]

GGUF_DOWNLOAD_HINT = (
    "load a GGUF instead: search huggingface.co for the model's name and 'GGUF', or create one "
    "with llama.cpp's convert_hf_to_gguf.py. backend='transformers' needs no conversion"
)
QUANTIZATIONS = (
    *("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS"),
    *("Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16", "F32"),
)
_SUPPORTED_ARCHITECTURES_MESSAGE = "only Llama, dense Granite and SmolLM3 weights can be converted"
_FUSED_GATE_UP_NAME = "shared_mlp.input_linear"
_GgmlType = gguf.GGMLQuantizationType
_GGML_TYPES_BY_DTYPE = {"F32": _GgmlType.F32, "F16": _GgmlType.F16, "BF16": _GgmlType.BF16}
_SMOLLM3_ROPE_PERIOD = 4
"""llama.cpp omits RoPE in every fourth layer, regardless of the GGUF metadata."""


class _Architecture(NamedTuple):
    """A convertible architecture. Each is a variant of Llama."""

    gguf_architecture: gguf.MODEL_ARCH
    find_unsupported_feature: Callable[[_ModelConfig], str | None] = lambda config: None
    """Returns the feature of a config that prevents conversion, or None."""
    write_extra_metadata: Callable[[gguf.GGUFWriter, _ModelConfig], None] = lambda *_: None


def _find_unsupported_granite_feature(config: _ModelConfig) -> str | None:
    if config.get("num_local_experts"):
        return "experts"
    if not {"attention", "full_attention"}.issuperset(config.get("layer_types") or ["mamba"]):
        return "Mamba layers"
    return None if config.get("position_embedding_type") == "rope" else "no RoPE"


def _write_granite_scales(writer: gguf.GGUFWriter, config: _ModelConfig) -> None:
    writer.add_attention_scale(config.get("attention_multiplier", 1.0))
    writer.add_embedding_scale(config.get("embedding_multiplier", 1.0))
    writer.add_residual_scale(config.get("residual_multiplier", 1.0))
    writer.add_logit_scale(config.get("logits_scaling", 1.0))


def _find_unsupported_smollm3_feature(config: _ModelConfig) -> str | None:
    if config.get("use_sliding_window"):
        return "a sliding window"
    layer_numbers = range(1, config["num_hidden_layers"] + 1)
    period = config.get("no_rope_layer_interval", _SMOLLM3_ROPE_PERIOD)
    has_rope = config.get("no_rope_layers") or [number % period > 0 for number in layer_numbers]
    expected_has_rope = [number % _SMOLLM3_ROPE_PERIOD > 0 for number in layer_numbers]
    return None if has_rope == expected_has_rope else "RoPE in other layers than llama.cpp's"


_ARCHITECTURES_BY_MODEL_TYPE = {
    "llama": _Architecture(gguf.MODEL_ARCH.LLAMA),
    "granite": _Architecture(gguf.MODEL_ARCH.GRANITE, write_extra_metadata=_write_granite_scales),
    # Granite 4 has this model_type even if it has only attention and no experts.
    "granitemoehybrid": _Architecture(
        gguf.MODEL_ARCH.GRANITE, _find_unsupported_granite_feature, _write_granite_scales
    ),
    "smollm3": _Architecture(gguf.MODEL_ARCH.SMOLLM3, _find_unsupported_smollm3_feature),
}


def read_config(path: Path) -> _ModelConfig:
    """Read a `config.json`. Raise `UnsupportedModel` if its model cannot be converted."""
    try:
        config: _ModelConfig = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UnsupportedModel(f"cannot read {path}: {error}") from None
    model_type = config.get("model_type")
    if config.get("quantization_config"):
        raise UnsupportedModel(
            f"these {model_type} weights are already quantized; {GGUF_DOWNLOAD_HINT}"
        )
    if model_type not in _ARCHITECTURES_BY_MODEL_TYPE:
        raise UnsupportedModel(
            f"{_SUPPORTED_ARCHITECTURES_MESSAGE}, but model_type is {model_type}; "
            f"{GGUF_DOWNLOAD_HINT}"
        )
    if feature := _ARCHITECTURES_BY_MODEL_TYPE[model_type].find_unsupported_feature(config):
        raise UnsupportedModel(
            f"{_SUPPORTED_ARCHITECTURES_MESSAGE}, but this model is {model_type} with {feature}; "
            f"{GGUF_DOWNLOAD_HINT}"
        )
    return config


def convert_to_gguf(
    source_directory: Path, model_name: str, quantization: str, output_path: Path
) -> None:
    """Convert and quantize a model. An intermediate file is left next to `output_path`."""
    config = read_config(source_directory / "config.json")
    unquantized_path = output_path.with_suffix(".unquantized")
    architecture = _ARCHITECTURES_BY_MODEL_TYPE[config["model_type"]]
    writer = gguf.GGUFWriter(
        unquantized_path, gguf.MODEL_ARCH_NAMES[architecture.gguf_architecture]
    )
    try:
        writer.add_name(model_name)
        _write_hyperparameters(writer, config)
        architecture.write_extra_metadata(writer, config)
        write_tokenizer(writer, source_directory, config)
        _write_tensors(writer, source_directory, config)
    except (KeyError, ValueError) as error:
        if isinstance(error, UnsupportedModel):
            raise
        raise UnsupportedModel(
            f"cannot convert {model_name}: {error!r}; {GGUF_DOWNLOAD_HINT}"
        ) from error
    finally:
        writer.close()
    params = llama_cpp.llama_model_quantize_default_params()
    file_type = "ALL_F32" if quantization == "F32" else f"MOSTLY_{quantization}"
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{file_type}")
    with capture_native_errors() as errors:
        status = llama_cpp.llama_model_quantize(
            bytes(unquantized_path), bytes(output_path), ctypes.byref(params)
        )
    if status:
        raise UnsupportedModel(
            f"llama.cpp could not quantize {model_name} to {quantization} ({errors}); "
            "check the free disk space"
        )


def _get_head_size(config: _ModelConfig) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _get_rope_parameters(config: _ModelConfig) -> dict[str, Any]:
    parameters = config.get("rope_parameters") or config.get("rope_scaling") or {}
    defaults = {
        "rope_theta": config.get("rope_theta", 1e4),
        "rope_type": parameters.get("type", "default"),
    }
    return defaults | parameters


def _write_hyperparameters(writer: gguf.GGUFWriter, config: _ModelConfig) -> None:
    head_count = config["num_attention_heads"]
    rope = _get_rope_parameters(config)
    if config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"hidden_act must be silu, not {config['hidden_act']}")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(
        config.get("shared_intermediate_size") or config["intermediate_size"]
    )
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(head_count)
    writer.add_head_count_kv(config.get("num_key_value_heads") or head_count)
    writer.add_key_length(_get_head_size(config))
    writer.add_value_length(_get_head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(_get_head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] not in ("default", "llama3"):
        raise ValueError(f"rope_type must be default, linear or llama3, not {rope['rope_type']}")


def _compute_llama3_rope_factors(config: _ModelConfig) -> Any:
    """Return each frequency's divisor, from 1 for short wavelengths to `factor` for long ones."""
    rope = _get_rope_parameters(config)
    head_size = _get_head_size(config)
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
    rotation_counts = rope["original_max_position_embeddings"] / wavelengths
    low_factor = rope["low_freq_factor"]
    high_factor = rope["high_freq_factor"]
    smoothing = np.clip((rotation_counts - low_factor) / (high_factor - low_factor), 0, 1)
    return (1 / ((1 - smoothing) / rope["factor"] + smoothing)).astype(np.float32)


class _TensorSlice(NamedTuple):
    """A range of rows of a tensor in a safetensors file."""

    source: LocalTensor
    rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.source.shape[1:])

    @property
    def is_vector(self) -> bool:
        return len(self.shape) == 1

    @property
    def byte_count(self) -> int:
        if self.is_vector:
            return 4 * len(self.rows)
        return self.source.data_range.size // self.source.shape[0] * len(self.rows)


def _read_tensor_data(name: str, tensor: _TensorSlice, config: _ModelConfig) -> Any:
    """Return the rows of `tensor` in llama.cpp's layout: raw bytes, or float32 for a vector."""
    data = np.asarray(tensor.source.mmap_bytes()).reshape(*tensor.source.shape[:-1], -1)
    if tensor.is_vector:
        data = gguf.dequantize(data, _GGML_TYPES_BY_DTYPE[tensor.source.dtype])
    data = data[tensor.rows.start : tensor.rows.stop]
    if ".q_proj." in name or ".k_proj." in name:
        # transformers rotates the two halves of a head; llama.cpp rotates adjacent pairs.
        head_halves = data.reshape(-1, 2, _get_head_size(config) // 2, *data.shape[1:])
        data = head_halves.swapaxes(1, 2).reshape(data.shape)
    return data


def _read_tensors(directory: Path) -> dict[str, _TensorSlice]:
    """Return the tensors in `directory`, keyed by their names in the Llama architecture."""
    index_path = directory / "model.safetensors.index.json"
    filenames = (
        set(json.loads(index_path.read_bytes())["weight_map"].values())
        if index_path.exists()
        else None
    )
    tensors = {}
    for filename in sorted(filenames or ["model.safetensors"]):
        if not (directory / filename).is_file():
            raise UnsupportedModel(f"the weights file {directory / filename} is missing")
        for name, source in SafetensorsLocal(directory / filename).tensors.items():
            row_count = source.shape[0]
            if _FUSED_GATE_UP_NAME in name:
                gate_projection = _TensorSlice(source, range(row_count // 2))
                up_projection = _TensorSlice(source, range(row_count // 2, row_count))
                tensors[name.replace(_FUSED_GATE_UP_NAME, "mlp.gate_proj")] = gate_projection
                tensors[name.replace(_FUSED_GATE_UP_NAME, "mlp.up_proj")] = up_projection
            elif not name.endswith(".inv_freq"):
                llama_name = name.replace("shared_mlp.output_linear", "mlp.down_proj")
                tensors[llama_name] = _TensorSlice(source, range(row_count))
    return tensors


def _write_tensors(writer: gguf.GGUFWriter, directory: Path, config: _ModelConfig) -> None:
    tensors = _read_tensors(directory)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in tensors.items():
        gguf_name = name_map.get_name(name, try_suffixes=(".weight", ".bias"))
        dtype = tensor.source.dtype
        if gguf_name is None or dtype not in _GGML_TYPES_BY_DTYPE:
            raise ValueError(f"the tensor {name} with dtype {dtype} has no GGUF equivalent")
        ggml_type = _GgmlType.F32 if tensor.is_vector else _GGML_TYPES_BY_DTYPE[dtype]
        writer.add_tensor_info(
            gguf_name, tensor.shape, np.dtype(np.float32), tensor.byte_count, ggml_type
        )
    rope_tensors = (
        [_compute_llama3_rope_factors(config)]
        if _get_rope_parameters(config)["rope_type"] == "llama3"
        else []
    )
    for factors in rope_tensors:
        writer.add_tensor_info("rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tqdm(tensors.items(), "Converting to GGUF", unit="tensor"):
        writer.write_tensor_data(_read_tensor_data(name, tensor, config))
    for factors in rope_tensors:
        writer.write_tensor_data(factors)
