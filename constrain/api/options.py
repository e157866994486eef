"""The keyword options of the public functions, for type checkers and the API reference."""

import os
from collections.abc import Mapping
from typing import Any, TypedDict

from constrain.backends.protocols import Tokenizer
from constrain.decoding.options import DecodingOptions, Dialect, ReplyOptions


class BlockOptions(ReplyOptions, total=False):
    """The options of `activate` and `constrained`."""

    tokenizer: Tokenizer | None
    """The tokenizer, if `llm` is a transformers model and not a pipeline."""
    dialect: Dialect | None
    """The request format of a remote server. By default it is detected from the model list."""


class GenerateOptions(BlockOptions, DecodingOptions, total=False):
    """The options of `generate`, `stream`, `generate_many` and their async versions."""

    model: str | None
    """The model name, for a remote server that lists several models."""
    extra_body: Mapping[str, Any] | None
    """Additional fields for the body of each request to a remote server."""


class FunctionOptions(GenerateOptions, total=False):
    """The options of `returns`, and of a decorated function's `with_options`."""

    retries: int
    """The maximum number of retries after a `SpoiledValue` or a validator error.

    Each retry includes the error in the prompt. The default is 2.
    """
    context: Any
    """The value that Pydantic validators receive as `info.context`."""


MODEL_SELECTION_OPTIONS = ("tokenizer", "dialect", "model", "extra_body")
"""The options that select the model, as opposed to those that control decoding."""


class LoadOptions(TypedDict, total=False):
    """The options of `load` for llama.cpp. Most are keyword arguments of `llama_cpp.Llama`."""

    revision: str | None
    """The branch, tag or commit of the repository."""
    filename: str | None
    """The name of one GGUF file in the repository or directory."""
    mmproj: str | os.PathLike[str] | None
    """The multimodal projector for image input. The default is the one in the model's directory."""
    n_gpu_layers: int
    split_mode: int
    main_gpu: int
    tensor_split: list[float] | None
    vocab_only: bool
    use_mmap: bool
    use_mlock: bool
    kv_overrides: dict[str, bool | int | float | str] | None
    seed: int
    n_ctx: int
    n_batch: int
    n_ubatch: int
    n_threads: int | None
    n_threads_batch: int | None
    rope_scaling_type: int | None
    pooling_type: int
    attention_type: int
    rope_freq_base: float
    rope_freq_scale: float
    yarn_ext_factor: float
    yarn_attn_factor: float
    yarn_beta_fast: float
    yarn_beta_slow: float
    yarn_orig_ctx: int
    logits_all: bool
    embedding: bool
    offload_kqv: bool
    flash_attn: bool
    op_offload: bool | None
    swa_full: bool | None
    no_perf: bool
    last_n_tokens_size: int
    lora_base: str | None
    lora_scale: float
    lora_path: str | None
    numa: bool | int
    chat_format: str | None
    chat_handler: Any
    draft_model: Any
    tokenizer: Any
    type_k: int | None
    type_v: int | None
    spm_infill: bool
    verbose: bool
