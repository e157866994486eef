"""Structural types for models and tokenizers. None requires its library to be installed."""

from typing import Any, Protocol


class _Llama(Protocol):
    def create_completion(self, *args: Any, **kwargs: Any) -> Any: ...


class _TransformersModel(Protocol):
    def get_input_embeddings(self, *args: Any, **kwargs: Any) -> Any: ...


class _Pipeline(Protocol):
    def postprocess(self, *args: Any, **kwargs: Any) -> Any: ...


class _LlamaIndexLLM(Protocol):
    def stream_complete(self, *args: Any, **kwargs: Any) -> Any: ...


class _LangChainModel(Protocol):
    def generate_prompt(self, *args: Any, **kwargs: Any) -> Any: ...


class _OpenAIClient(Protocol):
    def get_api_list(self, *args: Any, **kwargs: Any) -> Any: ...


class _MlxModel(Protocol):
    def trainable_parameters(self) -> Any: ...


class Adapted:
    """A marker for type checkers. Inherit from it, or cast to it, if a class has an `Adapter`."""


type _ModelWrapper = _LlamaIndexLLM | _LangChainModel
type _LocalModel = _Llama | _TransformersModel | _Pipeline | _MlxModel | tuple[_MlxModel, Any]
LLM = _LocalModel | _OpenAIClient | _ModelWrapper | Adapted
"""The type of a model: a `Llama`, a transformers or MLX model, a client, or a wrapper."""


class Tokenizer(Protocol):
    """A transformers tokenizer."""

    def convert_ids_to_tokens(self, *args: Any, **kwargs: Any) -> Any: ...
