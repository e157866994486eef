"""Constrained `create_chat_completion` calls, with prompts that `constrain.chat` encodes."""

from collections.abc import Iterator
from typing import Any

from llama_cpp import Llama

from constrain.activation.activation import Activation
from constrain.backends.llama_cpp import internals
from constrain.backends.llama_cpp.hooks.completion import CONSTRAINT_CONFLICT_MESSAGE
from constrain.backends.llama_cpp.hooks.split_completion import EXTRA_CHOICE_KEYS
from constrain.backends.llama_cpp.host import LlamaHost
from constrain.chat import escaping
from constrain.constraints.tools import ToolsConstraint
from constrain.errors import InvalidOption, UnsupportedModel
from constrain.matchers.vocabulary import Vocabulary
from constrain.utils.annotations import get_signature

_COMPLETION_PARAMETERS = get_signature(Llama.create_completion).parameters
_TEMPLATE_ARGUMENTS = ("tools", "tool_choice", "functions", "function_call")


def create_chat_completion(
    llm: Llama,
    host: LlamaHost,
    activation: Activation,
    template: str | None,
    arguments: dict[str, Any],
) -> Any:
    """Render the messages with `template`, run a completion, and return it in chat format."""
    _reject_conflicting_arguments(arguments)
    variables = {name: arguments[name] for name in _TEMPLATE_ARGUMENTS}
    # The default template is passed as None, so that the model's tool-use template can replace it.
    is_default_template = template == host.chat_templates.get("default")
    encoder = activation.create_prompt_encoder(
        host, None if is_default_template else template, **variables
    )
    options = {name: value for name, value in arguments.items() if name in _COMPLETION_PARAMETERS}
    options["logprobs"] = arguments["top_logprobs"] if arguments["logprobs"] else None
    completion: Any = llm.create_completion(
        encoder.encode_messages(arguments["messages"]), **options
    )
    return _convert_stream(completion) if arguments["stream"] else _convert_response(completion)


def _reject_conflicting_arguments(arguments: dict[str, Any]) -> None:
    is_json_mode = (arguments["response_format"] or {}).get("type") == "json_object"
    tool_choices = (arguments["tool_choice"], arguments["function_call"])
    if is_json_mode or any(isinstance(choice, dict) for choice in tool_choices):
        raise InvalidOption(CONSTRAINT_CONFLICT_MESSAGE)


def _get_extra_fields(completion: Any) -> dict[str, Any]:
    (choice,) = completion["choices"]
    return {key: choice[key] for key in EXTRA_CHOICE_KEYS if key in choice}


def _convert_response(completion: Any) -> Any:
    """Convert `completion` to a chat response, preserving its reasoning and tool calls."""
    response = internals.convert_completion_to_chat(completion)
    message = response["choices"][0]["message"]
    message |= _get_extra_fields(completion)
    if "tool_calls" in message:
        message["content"] = message["content"] or None
    return response


def _convert_stream(completions: Iterator[Any]) -> Iterator[Any]:
    """Convert completion chunks to chat chunks, preserving their reasoning and tool calls."""
    extra_fields: dict[str, Any] = {}

    def record_extra_fields() -> Iterator[Any]:
        nonlocal extra_fields
        for completion in completions:
            extra_fields = _get_extra_fields(completion)
            yield completion

    for chunk in internals.convert_completion_to_chat(record_extra_fields(), stream=True):
        delta = chunk["choices"][0]["delta"]
        if "content" in delta:
            delta |= extra_fields
        yield chunk


def list_template_dependent_settings(activation: Activation) -> list[str]:
    """Return the names of the settings of `activation` that require a Jinja chat template."""
    return [
        *activation.chat_settings,
        *["tools"] * isinstance(activation.constraint, ToolsConstraint),
    ]


def build_chat_handler_arguments(
    llm: Llama, vocabulary: Vocabulary, activation: Activation, arguments: dict[str, Any]
) -> dict[str, Any]:
    """Return `arguments` with escaped messages, for a chat handler without a Jinja template."""
    if setting_names := list_template_dependent_settings(activation):
        handler_description = (
            "a chat_handler" if llm.chat_handler else f"the chat_format {llm.chat_format!r}"
        )
        raise UnsupportedModel(
            f"{setting_names[0]} requires a chat template, but this Llama uses "
            f"{handler_description} instead; load it without that option, or use constrain.generate"
        )
    messages = escaping.escape_for_external_tokenizer(
        escaping.escape_special_tokens(arguments["messages"], vocabulary)
    )
    return arguments | {"messages": messages}
