"""Pipeline hooks that encode messages with `constrain.chat` and add tool calls to replies."""

import functools
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from transformers import BatchEncoding

from constrain.activation.activation import Activation
from constrain.activation.dispatcher import Dispatcher
from constrain.activation.hooks import override_methods
from constrain.backends.transformers.host import TransformersHost
from constrain.chat import reasoning
from constrain.constraints.tools import ToolsConstraint
from constrain.errors import UnsupportedModel
from constrain.results import Generation

_TOKENIZER_OPTIONS = ("tokenizer_encode_kwargs", "truncation", "handle_long_generation")

# A pipeline passes each output of `generate` to `postprocess` in order, in the same thread.
_pending_results: ContextVar[deque[Generation] | None] = ContextVar(
    "constrain_outputs", default=None
)


def record_results(results: list[Generation]) -> None:
    """Store the `results` of the latest `generate` call for `postprocess`, if they use tools."""
    _pending_results.set(deque(results) if any(result.tool_format for result in results) else None)


def install_text_pipeline_hooks(pipeline: Any, dispatcher: Dispatcher) -> Callable[[], None]:
    """Hook a text-generation `pipeline`. Return the uninstall function."""
    original_preprocess = pipeline.preprocess
    original_postprocess = pipeline.postprocess

    @functools.wraps(original_preprocess)
    def preprocess_prompt(prompt: Any, *args: Any, **options: Any) -> Any:
        activation = dispatcher.current()
        if activation is None or not _should_encode_chat(prompt, options):
            return original_preprocess(prompt, *args, **options)
        return _encode_chat(pipeline, activation, prompt, options)

    @functools.wraps(original_postprocess)
    def postprocess_outputs(outputs: Any, *args: Any, **options: Any) -> Any:
        records = original_postprocess(outputs, *args, **options)
        results = _pending_results.get()
        for record in records if results and dispatcher.current() else ():
            assert results is not None
            result = results.popleft()
            if isinstance(record.get("generated_text"), list):
                record["generated_text"][-1] = result.message
        return records

    return override_methods(pipeline, preprocess=preprocess_prompt, postprocess=postprocess_outputs)


def _should_encode_chat(prompt: Any, options: dict[str, Any]) -> bool:
    """Return True if `prompt` requests a new assistant message and no tokenizer option is set."""
    if not hasattr(prompt, "messages") or any(map(options.get, _TOKENIZER_OPTIONS)):
        return False
    is_continuation = options.get("continue_final_message")
    return (
        prompt.messages[-1]["role"] != "assistant"
        if is_continuation is None
        else not is_continuation
    )


def _encode_chat(
    pipeline: Any, activation: Activation, prompt: Any, options: dict[str, Any]
) -> Any:
    """Return the model inputs for a chat `prompt`, in the format of `pipeline.preprocess`."""
    assert activation.vocabulary is not None
    host = TransformersHost(pipeline.model, activation.tokenizer, activation.vocabulary)
    encoder = activation.create_prompt_encoder(
        host, tools=options.get("tools"), documents=options.get("documents")
    )
    input_ids = torch.tensor([list(encoder.encode_messages(prompt.messages))])
    inputs = BatchEncoding({"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)})
    inputs["prompt_text"] = prompt
    return inputs


def install_image_pipeline_hooks(pipeline: Any, dispatcher: Dispatcher) -> Callable[[], None]:
    """Hook an image-text-to-text `pipeline`. Return the uninstall function.

    This pipeline renders the prompt itself, so the hook passes it the activation's chat settings.
    """
    original_preprocess = pipeline.preprocess

    @functools.wraps(original_preprocess)
    def preprocess_prompt(prompt: Any, *args: Any, **options: Any) -> Any:
        activation = dispatcher.current()
        if activation is not None and hasattr(prompt, "messages"):
            settings = activation.settings
            options |= settings.chat_template_kwargs or {}
            if settings.thinking is not None:
                options |= reasoning.create_reasoning_variables(settings.thinking)
            if isinstance(activation.constraint, ToolsConstraint):
                raise UnsupportedModel(
                    "an image-text-to-text pipeline cannot return tool calls; "
                    "use constrain.generate"
                )
        return original_preprocess(prompt, *args, **options)

    return override_methods(pipeline, preprocess=preprocess_prompt)
