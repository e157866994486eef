"""The numeric hyperparameters of a GGUF file, including the per-layer arrays.

llama.cpp's metadata functions omit arrays, and `gguf.GGUFReader` takes seconds to parse a large
vocabulary, so this module calls ggml's reader.
"""

import ctypes
import os
from pathlib import Path
from typing import Any

from constrain.backends.llama_cpp.internals import bind_ggml_function
from constrain.backends.model_loader.native_log import capture_native_errors
from constrain.errors import UnsupportedModel

type Hyperparameters = dict[str, float | list[float]]

_GGUF_TYPE_ARRAY = 9
_C_TYPE_BY_GGUF_TYPE: dict[int, Any] = {
    0: ctypes.c_uint8,
    1: ctypes.c_int8,
    2: ctypes.c_uint16,
    3: ctypes.c_int16,
    4: ctypes.c_uint32,
    5: ctypes.c_int32,
    6: ctypes.c_float,
    7: ctypes.c_bool,
    10: ctypes.c_uint64,
    11: ctypes.c_int64,
    12: ctypes.c_double,
}


class _GgufInitParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


def read_hyperparameters(path: Path, architecture: str) -> Hyperparameters:
    """Return the numbers and numeric arrays under `architecture`, with that key prefix removed."""
    open_file = bind_ggml_function(
        "gguf_init_from_file", ctypes.c_void_p, ctypes.c_char_p, _GgufInitParams
    )
    with capture_native_errors() as errors:
        context = open_file(os.fsencode(path), _GgufInitParams(no_alloc=True))
    if not context:
        raise UnsupportedModel(f"llama.cpp cannot read the metadata of {path}: {errors}")
    try:
        hyperparameters = {}
        entry_count = bind_ggml_function("gguf_get_n_kv", ctypes.c_int64, ctypes.c_void_p)(context)
        for index in range(entry_count):
            key = _query_entry("key", ctypes.c_char_p, context, index).decode(errors="replace")
            prefix, _, name = key.partition(".")
            if prefix == architecture and (value := _read_value(context, index)) is not None:
                hyperparameters[name] = value
        return hyperparameters
    finally:
        bind_ggml_function("gguf_free", None, ctypes.c_void_p)(context)


def _query_entry(field: str, result_type: Any, context: int, index: int) -> Any:
    """Call `gguf_get_<field>` for the metadata entry at `index`."""
    function = bind_ggml_function(f"gguf_get_{field}", result_type, ctypes.c_void_p, ctypes.c_int64)
    return function(context, index)


def _read_value(context: int, index: int) -> Any:
    """Return the number or the list of numbers at `index`, or None for strings."""
    value_type = _query_entry("kv_type", ctypes.c_int, context, index)
    is_array = value_type == _GGUF_TYPE_ARRAY
    if is_array:
        value_type = _query_entry("arr_type", ctypes.c_int, context, index)
    if value_type not in _C_TYPE_BY_GGUF_TYPE:
        return None
    pointer_type = ctypes.POINTER(_C_TYPE_BY_GGUF_TYPE[value_type])
    if not is_array:
        return _query_entry("val_data", pointer_type, context, index)[0]
    length = _query_entry("arr_n", ctypes.c_size_t, context, index)
    return _query_entry("arr_data", pointer_type, context, index)[:length]
