"""The registry that resolves an LLM object to its adapters."""

import functools
import importlib.metadata
import sys
from typing import Any, NamedTuple

from constrain.backends.adapter import Adapter, RemoteAdapter
from constrain.errors import UnsupportedModel
from constrain.matchers.vocabulary import Vocabulary

_BUILTIN_ADAPTER_NAMES = (
    "llama_cpp.Llama",
    "a transformers model or text-generation pipeline",
    "an mlx-lm model",
    "openai.OpenAI and AsyncOpenAI",
)
_registered_adapters: list[Adapter] = []


def register_adapter(adapter: Adapter) -> None:
    """Register `adapter`, with priority over the built-in and previously registered adapters."""
    if not isinstance(adapter, Adapter):
        raise TypeError(f"adapter must be an instance of constrain.Adapter, not {adapter!r}")
    _registered_adapters.insert(0, adapter)


@functools.cache
def _load_entry_point_adapters() -> list[Adapter]:
    return [
        entry_point.load()()
        for entry_point in importlib.metadata.entry_points(group="constrain.adapters")
    ]


def _find_builtin_adapter(llm: Any) -> Adapter | None:
    """Return the built-in adapter for `llm`, or None.

    Only imported libraries are checked, because `llm` cannot come from any other.
    """
    if "llama_cpp" in sys.modules and isinstance(llm, sys.modules["llama_cpp"].Llama):
        from constrain.backends.llama_cpp.adapter import LlamaAdapter

        return LlamaAdapter()
    if any(base.__module__.startswith(("transformers.", "torch.")) for base in type(llm).__mro__):
        from constrain.backends.transformers.adapter import find_transformers_adapter

        return find_transformers_adapter(llm)
    if "mlx_lm" in sys.modules:
        from constrain.backends.mlx.adapter import MlxModelAdapter

        if MlxModelAdapter().supports(llm):
            return MlxModelAdapter()
    openai = sys.modules.get("openai")
    if openai is not None and isinstance(llm, openai.OpenAI | openai.AsyncOpenAI):
        from constrain.backends.openai.adapter import ClientAdapter

        return ClientAdapter()
    return None


def _resolve_adapter(llm: Any) -> Adapter:
    """Return the highest-priority adapter for `llm`, or raise `UnsupportedModel`."""
    matching_adapter = (
        next((adapter for adapter in _registered_adapters if adapter.supports(llm)), None)
        or _find_builtin_adapter(llm)
        or next(
            (adapter for adapter in _load_entry_point_adapters() if adapter.supports(llm)), None
        )
    )
    if matching_adapter is None:
        adapter_names = [
            *_BUILTIN_ADAPTER_NAMES,
            *(adapter.name for adapter in _load_entry_point_adapters() + _registered_adapters),
        ]
        raise UnsupportedModel(
            f"cannot constrain a {type(llm).__name__}. Supported: {'; '.join(adapter_names)}. "
            "To support another type, use constrain.register_adapter"
        )
    return matching_adapter


class AdapterLayer(NamedTuple):
    """One object in a chain of model wrappers, with its adapter and tokenizer."""

    adapter: Adapter
    llm: Any
    tokenizer: Any

    @property
    def is_remote(self) -> bool:
        return isinstance(self.adapter, RemoteAdapter)

    def get_vocabulary(self) -> Vocabulary:
        return self.adapter.vocabulary(self.llm, self.tokenizer)


def resolve_adapter_layers(llm: Any, tokenizer: Any = None) -> list[AdapterLayer]:
    """Return a layer for `llm` and for each object that it wraps, with the model last."""
    layers = [AdapterLayer(_resolve_adapter(llm), llm, tokenizer)]
    while unwrapped := layers[-1].adapter.unwrap(layers[-1].llm):
        tokenizer = unwrapped[1] if tokenizer is None else tokenizer
        layers.append(AdapterLayer(_resolve_adapter(unwrapped[0]), unwrapped[0], tokenizer))
    clients = layers[-1].adapter.clients(layers[-1].llm)
    return layers + [AdapterLayer(_resolve_adapter(client), client, None) for client in clients]


def resolve_hook_vocabulary(llm_or_tokenizer: Any) -> Vocabulary:
    """Return the vocabulary for a logits processor, from a model, tokenizer or `Vocabulary`."""
    if isinstance(llm_or_tokenizer, Vocabulary):
        return llm_or_tokenizer
    if hasattr(llm_or_tokenizer, "convert_ids_to_tokens"):
        from constrain.backends.transformers.vocabulary import get_tokenizer_vocabulary

        return get_tokenizer_vocabulary(llm_or_tokenizer)
    model_layer = resolve_adapter_layers(llm_or_tokenizer)[-1]
    if getattr(model_layer.llm, "draft_model", None) is not None:
        raise UnsupportedModel(
            "a Llama with a draft_model passes unverified tokens to logits processors; "
            "load it without draft_model, and pass draft= to constrain.generate"
        )
    return model_layer.get_vocabulary()
