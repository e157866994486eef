"""Adapters that support `constrain.activate` on LangChain's models.

The wrapped model enforces the constraint. The wrapper is hooked only for calls that it defers or
runs in another thread. A wrapper is a Pydantic model, so the hooks are installed by replacing its
class with a subclass for the duration of the activation.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import constrain

_PIPELINE_CLASS_NAME = "HuggingFacePipeline"
_MODEL_FIELD_BY_CLASS_NAME = {
    "ChatConstrained": "llm",
    "ChatLlamaCpp": "client",
    "LlamaCpp": "client",
    "ChatHuggingFace": "llm",
    _PIPELINE_CLASS_NAME: "pipeline",
}
_WRAPPER_PACKAGES = ("constrain_langchain", "langchain_community", "langchain_huggingface")
_STREAM_METHOD_NAME = "_stream"
"""The private streaming method that LangChain requires each model to implement."""
_DEFERRED_METHOD_NAMES = ("stream", "astream", "ainvoke", "abatch", "agenerate")


def _find_wrapper_class_name(llm: Any) -> str | None:
    """Return the name of the supported wrapper class that `llm` derives from, or None.

    Classes are matched by name, so langchain_community and langchain_huggingface are optional.
    """
    wrapper_classes = (
        base for base in type(llm).__mro__ if base.__module__.startswith(_WRAPPER_PACKAGES)
    )
    return next(
        (base.__name__ for base in wrapper_classes if base.__name__ in _MODEL_FIELD_BY_CLASS_NAME),
        None,
    )


class LangChainAdapter(constrain.Adapter):
    name = "LangChain's ChatLlamaCpp, LlamaCpp, ChatHuggingFace and HuggingFacePipeline"

    def supports(self, llm: Any) -> bool:
        return _find_wrapper_class_name(llm) is not None

    def unwrap(self, llm: Any) -> tuple[Any, Any] | None:
        wrapped_model = getattr(
            llm, _MODEL_FIELD_BY_CLASS_NAME[_find_wrapper_class_name(llm) or ""]
        )
        return wrapped_model, getattr(llm, "options", {}).get("tokenizer")

    def install(self, llm: Any, dispatcher: constrain.Dispatcher) -> Callable[[], None]:
        original_class: type = type(llm)
        object.__setattr__(
            llm,
            "__class__",
            _create_hooked_class(
                original_class, _find_wrapper_class_name(llm) == _PIPELINE_CLASS_NAME
            ),
        )
        return functools.partial(object.__setattr__, llm, "__class__", original_class)


class ChatOpenAIAdapter(LangChainAdapter):
    name = "LangChain's ChatOpenAI"

    def supports(self, llm: Any) -> bool:
        module = sys.modules.get("langchain_openai.chat_models.base")
        return module is not None and isinstance(llm, module.BaseChatOpenAI)

    def unwrap(self, llm: Any) -> None:
        return None

    def clients(self, llm: Any) -> list[Any]:
        client_pairs = ((llm.async_client, llm.root_async_client), (llm.client, llm.root_client))
        if any(client is not None and root_client is None for client, root_client in client_pairs):
            raise constrain.UnsupportedModel(
                "this ChatOpenAI has a client or async_client without the matching root_client or "
                "root_async_client, so constrain.activate cannot intercept its calls; pass both"
            )
        return [root_client for _, root_client in client_pairs if root_client is not None]


@functools.cache
def _create_hooked_class(original_class: Any, is_pipeline: bool) -> type:
    """Return a subclass of `original_class` whose deferred calls retain their activation."""
    hooked_class = type(
        original_class.__name__, (original_class,), {"__module__": original_class.__module__}
    )
    for name in _DEFERRED_METHOD_NAMES:
        setattr(hooked_class, name, _wrap_with_context_propagation(getattr(original_class, name)))
    if is_pipeline:
        setattr(
            hooked_class,
            _STREAM_METHOD_NAME,
            _wrap_with_thread_monitor(getattr(original_class, _STREAM_METHOD_NAME)),
        )
    return hooked_class


def _wrap_with_context_propagation(method: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(method)(
        lambda *args, **kwargs: constrain.Dispatcher.carry(method(*args, **kwargs))
    )


def _wrap_with_thread_monitor(stream: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    """Wrap `stream` to re-raise errors from its generation thread and to stop that thread on close.

    `HuggingFacePipeline` streams from a thread, but does neither.
    """

    @functools.wraps(stream)
    def stream_with_monitor(llm: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        monitored_pipeline = _MonitoredPipeline(llm.pipeline)
        try:
            yield from stream(
                llm.model_copy(update={"pipeline": monitored_pipeline}), *args, **kwargs
            )
            monitored_pipeline.finished.wait()
        finally:
            monitored_pipeline.is_abandoned = True
        if monitored_pipeline.error is not None:
            raise monitored_pipeline.error

    return stream_with_monitor


class _MonitoredPipeline:
    """A pipeline proxy that can be stopped, and that stores its error for the stream's consumer."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self.tokenizer = pipeline.tokenizer
        self.finished = threading.Event()
        self.is_abandoned = False
        self.error: BaseException | None = None

    def __call__(self, **options: Any) -> None:
        options["stopping_criteria"].append(lambda *_, **__: self.is_abandoned)
        try:
            self._pipeline(**options)
        except BaseException as error:
            self.error = error
            options["streamer"].end()
        finally:
            self.finished.set()
