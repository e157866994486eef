"""Adapters for transformers models and their wrappers."""

from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin, ImageTextToTextPipeline, TextGenerationPipeline

from constrain.activation.dispatcher import Dispatcher
from constrain.activation.hooks import uninstall_noop
from constrain.backends.adapter import Adapter
from constrain.backends.transformers import hooks, internals, pipelines
from constrain.backends.transformers.host import TransformersHost
from constrain.backends.transformers.vocabulary import get_tokenizer_vocabulary
from constrain.decoding.protocols import Host
from constrain.errors import UnsupportedModel
from constrain.matchers.vocabulary import Vocabulary


class TransformersModelAdapter(Adapter):
    name = "a transformers model"

    def supports(self, llm: Any) -> bool:
        return isinstance(llm, GenerationMixin)

    def vocabulary(self, llm: Any, tokenizer: Any) -> Vocabulary:
        if tokenizer is None:
            raise UnsupportedModel("a transformers model requires its tokenizer; pass tokenizer=")
        return get_tokenizer_vocabulary(tokenizer, hooks.get_end_tokens(llm.generation_config))

    def install(self, llm: Any, dispatcher: Dispatcher) -> Callable[[], None]:
        return hooks.install_model_hooks(llm, dispatcher)

    def host(self, llm: Any, tokenizer: Any) -> Host:
        return TransformersHost(llm, tokenizer, self.vocabulary(llm, tokenizer))


class TransformersWrapperAdapter(Adapter):
    """Handles pipelines, PEFT models and compiled models, which call an inner `generate`."""

    name = "a text-generation or image-text-to-text pipeline"

    def supports(self, llm: Any) -> bool:
        return self.unwrap(llm) is not None

    def unwrap(self, llm: Any) -> tuple[Any, Any] | None:
        if isinstance(llm, TextGenerationPipeline):
            return llm.model, llm.tokenizer
        if isinstance(llm, ImageTextToTextPipeline):
            return llm.model, llm.processor
        if (inner_model := internals.unwrap_compiled_model(llm)) is not None:
            return inner_model, None
        return (llm.get_base_model(), None) if hasattr(llm, "get_base_model") else None

    def install(self, llm: Any, dispatcher: Dispatcher) -> Callable[[], None]:
        if isinstance(llm, TextGenerationPipeline):
            return pipelines.install_text_pipeline_hooks(llm, dispatcher)
        if isinstance(llm, ImageTextToTextPipeline):
            return pipelines.install_image_pipeline_hooks(llm, dispatcher)
        return uninstall_noop


def find_transformers_adapter(llm: Any) -> Adapter | None:
    return next(
        (
            adapter
            for adapter in (TransformersModelAdapter(), TransformersWrapperAdapter())
            if adapter.supports(llm)
        ),
        None,
    )
