"""Estimation of the GPU memory that each layer of a GGUF model needs.

llama.cpp's own estimator is in its `common` library, which llama-cpp-python does not ship.
"""

from collections.abc import Mapping
from typing import Any

import llama_cpp

from constrain.backends.llama_cpp.hyperparameters import Hyperparameters
from constrain.backends.llama_cpp.sessions.resources import CELLS_PER_SLOT
from constrain.decoding.options import DEFAULT_BATCH_SIZE
from constrain.engine.slots import PREFIX_SLOT_COUNT
from constrain.errors import InvalidOption

_BATCH_SLOT_COUNT = DEFAULT_BATCH_SIZE + PREFIX_SLOT_COUNT
"""The slots of the batch context, if the model has a recurrent state or a window-only cache."""
_CELL_ALIGNMENT = 256
_DEFAULT_MICRO_BATCH_SIZE = 512
_STATE_ELEMENT_BYTES = 4
_DEFAULT_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4}
"""Every n-th layer has full attention in these architectures, whose files state no pattern."""


def estimate_layer_bytes(
    architecture: str,
    hyperparameters: Hyperparameters,
    file_byte_count: int,
    options: Mapping[str, Any],
) -> list[float]:
    """Return the bytes of each layer's weights and caches. The last element is the output layer.

    The caches are those of the native context and the batch context. `options` are the arguments
    of `Llama`. The weights are assumed to be evenly distributed.
    """
    block_count = _Layer(architecture, hyperparameters, 0).get_value("block_count")
    layers = [_Layer(architecture, hyperparameters, index) for index in range(block_count)]
    weight_bytes = file_byte_count / (block_count + 1)
    if not options.get("offload_kqv", True):
        return [weight_bytes] * (block_count + 1)
    # If no layer is purely recurrent, as in Falcon-H1, a state accompanies each attention layer.
    has_recurrent_layers = any(layer.is_recurrent for layer in layers)
    layer_bytes = []
    for layer in layers:
        cache_bytes = layer.compute_cell_bytes(options) * layer.count_cells(options)
        if layer.is_recurrent or not has_recurrent_layers:
            cache_bytes += layer.compute_state_bytes() * (1 + _BATCH_SLOT_COUNT)
        layer_bytes.append(weight_bytes + cache_bytes)
    return [*layer_bytes, weight_bytes]


def _get_element_bytes(options: Mapping[str, Any], name: str) -> float:
    """Return the bytes per element of the ggml type in the option `name`."""
    # The import is lazy because only a GPU build needs it.
    from gguf import GGML_QUANT_SIZES

    ggml_type: Any = llama_cpp.GGML_TYPE_F16 if options.get(name) is None else options[name]
    if ggml_type not in GGML_QUANT_SIZES:
        raise InvalidOption(
            f"{name}={ggml_type!r} is not a ggml type; pass one such as llama_cpp.GGML_TYPE_Q8_0"
        )
    element_count, byte_count = GGML_QUANT_SIZES[ggml_type]
    return byte_count / element_count


def _align_cell_count(cell_count: int) -> int:
    return cell_count + -cell_count % _CELL_ALIGNMENT


class _Layer:
    """The hyperparameters of the layer at `index`, with llama.cpp's defaults."""

    def __init__(self, architecture: str, hyperparameters: Hyperparameters, index: int) -> None:
        self._architecture = architecture
        self._hyperparameters = hyperparameters
        self._index = index

    def get_value(self, key: str, default: int = 0) -> int:
        """Return the value of `key`, or this layer's element if the value is an array."""
        value = self._hyperparameters.get(key, default)
        if isinstance(value, list):
            return int(value[self._index]) if self._index < len(value) else default
        return int(value)

    @property
    def _kv_head_count(self) -> int:
        return self.get_value("attention.head_count_kv", self.get_value("attention.head_count"))

    @property
    def is_recurrent(self) -> bool:
        is_attention_skipped = (self._index + 1) % (self.get_value("full_attention_interval") or 1)
        is_marked = self.get_value("attention.recurrent_layers", is_attention_skipped)
        return bool(is_marked) or not self._kv_head_count

    @property
    def _has_sliding_window(self) -> bool:
        key = "attention.sliding_window_pattern"
        if isinstance(self._hyperparameters.get(key), list):
            return bool(self.get_value(key))
        period = self.get_value(key, _DEFAULT_WINDOW_PERIODS.get(self._architecture, 1))
        return period == 0 or (self._index + 1) % period != 0

    def compute_cell_bytes(self, options: Mapping[str, Any]) -> float:
        """Return the bytes of one token's keys and values in this layer."""
        get_value = self.get_value
        first_shared_index = get_value("block_count") - get_value("attention.shared_kv_layers")
        if self.is_recurrent or self._index >= first_shared_index:
            return 0
        head_size = get_value("embedding_length") // (get_value("attention.head_count") or 1)
        key_size = get_value("attention.key_length", head_size)
        value_size = get_value("attention.value_length", key_size)
        if self._has_sliding_window and get_value("attention.key_length_swa"):
            key_size = get_value("attention.key_length_swa")
            value_size = get_value("attention.value_length_swa", key_size)
        if get_value("attention.key_length_mla"):
            # Multi-head latent attention derives the values from the cached keys.
            value_size = 0
        return self._kv_head_count * (
            key_size * _get_element_bytes(options, "type_k")
            + value_size * _get_element_bytes(options, "type_v")
        )

    def count_cells(self, options: Mapping[str, Any]) -> int:
        """Return this layer's cell count in the native context plus that in the batch context."""
        native_cell_count = _align_cell_count(options["n_ctx"] or self.get_value("context_length"))
        batch_cell_count = native_cell_count + _BATCH_SLOT_COUNT * CELLS_PER_SLOT
        window_size = self.get_value("attention.sliding_window")
        # By default, llama.cpp gives a sliding-window layer as many cells as any other layer.
        if options.get("swa_full") in (None, True) or not (
            window_size and self._has_sliding_window
        ):
            return native_cell_count + batch_cell_count
        micro_batch_size = options.get("n_ubatch", _DEFAULT_MICRO_BATCH_SIZE)
        return sum(
            _align_cell_count(min(cell_count, window_size * slot_count + micro_batch_size))
            for cell_count, slot_count in (
                (native_cell_count, 1),
                (batch_cell_count, _BATCH_SLOT_COUNT),
            )
        )

    def compute_state_bytes(self) -> int:
        """Return the bytes of one sequence's Mamba, delta-net or RWKV state in this layer."""
        get_value = self.get_value
        inner_size = get_value("ssm.inner_size")
        state_size = get_value("ssm.state_size")
        channel_count = inner_size + 2 * get_value("ssm.group_count") * state_size
        element_count = (
            inner_size * state_size
            + channel_count * max(get_value("ssm.conv_kernel") - 1, 0)
            + get_value("kda.head_dim") ** 2 * get_value("attention.head_count")
            + get_value("wkv.head_size") * get_value("embedding_length")
        )
        return element_count * _STATE_ELEMENT_BYTES
