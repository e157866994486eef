"""The context size of an MLX model."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from constrain.backends.mlx.lazy_arrays import get_model_arguments

_FALLBACK_CONTEXT_SIZE = 4096
_CONTEXT_SIZE_KEYS = ("max_position_embeddings", "n_positions", "model_max_length")


def read_context_size(model: Any, model_directory: Path) -> int:
    """Return the context size of `model`. `model_directory` may contain its config.json."""
    for config in _iterate_configs(model, model_directory):
        for section in (_get_field(config, "text_config"), config):
            for key in _CONTEXT_SIZE_KEYS:
                if context_size := _get_field(section, key):
                    return int(context_size)
    return _FALLBACK_CONTEXT_SIZE


def _get_field(config: Any, name: str) -> Any:
    return config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)


def _iterate_configs(model: Any, model_directory: Path) -> Iterator[Any]:
    arguments = get_model_arguments(model)
    yield arguments
    # The `ModelArgs` of some architectures, such as gpt-oss and Mixtral, omit the context size.
    config_path = model_directory / "config.json"
    if model_directory != Path() and config_path.is_file():
        yield json.loads(config_path.read_bytes())
    # A multimodal model's language model has the default for a key that `text_config` omits.
    yield get_model_arguments(getattr(model, "language_model", None))
