"""The mixin that implements `FunctionCallingLLM` for a view."""

import contextlib
import json
import typing
from collections.abc import AsyncGenerator, Generator, Sequence
from typing import Any, NamedTuple

import pydantic
from llama_index.core.base.llms.types import ThinkingBlock, ToolCallBlock
from llama_index.core.llms import ChatMessage, ChatResponse, TextBlock
from llama_index.core.llms.callbacks import llm_chat_callback
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection
from llama_index.core.tools import BaseTool, FunctionTool

import constrain
from constrain_llama_index import internals
from constrain_llama_index.adapter import (
    HUGGING_FACE_CLASS_PATH,
    get_current_activation,
    is_instance_by_path,
)
from constrain_llama_index.messages import convert_messages
from constrain_llama_index.views import LLMMixinBase

_TYPED_ARGUMENTS_KEY = "typed_arguments"
"""The key in a response's `additional_kwargs` that maps call IDs to converted arguments.

These are not stored in the message, because an agent's memory serializes messages as JSON.
"""
_TRANSFORMERS_OPTION_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "typical_p": "typical_p",
    "repetition_penalty": "repeat_penalty",
}
_IGNORED_OPTIONS = ("stream", "do_sample", "pad_token_id", "eos_token_id", "use_cache")


class _AgentToolDefinition(dict[str, Any]):
    """A tool definition that retains its function, but is a dict to callbacks and traces."""

    def __init__(self, tool: BaseTool) -> None:
        metadata = tool.metadata
        super().__init__(
            name=metadata.get_name(),
            description=metadata.description,
            parameters=metadata.get_parameters_dict(),
        )
        self.function = tool.real_fn if isinstance(tool, FunctionTool) else None


def _convert_arguments(call: constrain.ToolCall, definitions: Sequence[Any]) -> dict[str, Any]:
    """Return the arguments of `call`, converted to the annotated types of the tool's function.

    LlamaIndex would pass the JSON values unconverted.
    """
    tools = (
        definition for definition in definitions if isinstance(definition, _AgentToolDefinition)
    )
    function = next((tool.function for tool in tools if tool["name"] == call.name), None)
    if function is None:
        return call.arguments
    return {
        name: _convert_argument(function, name, value) for name, value in call.arguments.items()
    }


def _convert_argument(function: Any, name: str, value: Any) -> Any:
    annotation = getattr(function, "__annotations__", {}).get(name, Any)
    try:
        if isinstance(annotation, str):
            annotation = typing.get_type_hints(function)[name]
        type_adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(annotation)
    except NameError, pydantic.PydanticSchemaGenerationError:
        # The type has no JSON representation, so the tool has a custom schema for this argument.
        return value
    value_json = json.dumps(value)
    try:
        return type_adapter.validate_json(value_json)
    except pydantic.ValidationError as error:
        raise constrain.InvalidOutput(
            f"invalid tool argument {name!r}: {error}", value_json
        ) from error


def _get_generate_options(llm: Any) -> dict[str, Any]:
    """Convert the `generate_kwargs` of `llm` to options of `constrain.generate`.

    An unsupported setting is passed through unchanged, so that `generate` rejects it by name.
    """
    generate_kwargs = llm.generate_kwargs
    options = {
        name: value for name, value in generate_kwargs.items() if name not in _IGNORED_OPTIONS
    }
    if not is_instance_by_path(llm, HUGGING_FACE_CLASS_PATH):
        if (options.get("max_tokens") or 0) <= 0:
            options["max_tokens"] = None
        return options

    config = internals.get_model(llm).generation_config
    converted_options = {
        "max_tokens": llm.max_new_tokens,
        "temperature": 1.0,
        "top_p": 1.0,
        "min_p": 0.0,
    }
    for name, option_name in _TRANSFORMERS_OPTION_NAMES.items():
        value = options.pop(name, getattr(config, name))
        if value is not None:
            converted_options[option_name] = value
    if not generate_kwargs.get("do_sample", config.do_sample):
        converted_options["temperature"] = 0
    return converted_options | options


class _ToolCallRequest(NamedTuple):
    """The arguments of one generation with tools, and the destination of its result."""

    definitions: Sequence[Any]
    constraint: constrain.Constraint
    options: dict[str, Any]
    results: list[constrain.Generation]
    """The `results` of the current activation, or a temporary list if there is none."""

    def build_response(self, generation: constrain.Generation, **fields: Any) -> ChatResponse:
        """Append `generation` to `results`, and convert it to a `ChatResponse` with `fields`."""
        self.results.append(generation)
        blocks: list[Any] = (
            [ThinkingBlock(content=generation.reasoning)] if generation.reasoning else []
        )
        if generation.text or not generation.tool_calls:
            blocks.append(TextBlock(text=generation.text))
        blocks += [
            ToolCallBlock(
                tool_call_id=call.id, tool_name=call.name, tool_kwargs=call.json_arguments
            )
            for call in generation.tool_calls
        ]
        message = ChatMessage(role="assistant", blocks=blocks)
        response = ChatResponse(message=message, raw=generation.to_dict(), **fields)
        if generation.tool_calls:
            response.additional_kwargs[_TYPED_ARGUMENTS_KEY] = {
                call.id: _convert_arguments(call, self.definitions)
                for call in generation.tool_calls
            }
        return response


def _convert_tool_choice(tool_choice: Any, is_required: bool) -> str:
    """Convert LlamaIndex's `tool_choice` to the `choice` argument of `constrain.tools`."""
    if isinstance(tool_choice, dict):
        return str(tool_choice.get("function", tool_choice)["name"])
    return tool_choice or ("required" if is_required else "auto")


class _StreamResponseBuilder:
    """A converter from the chunks of one stream to cumulative `ChatResponse` objects.

    Tool calls appear only in the final response, after validation.
    """

    def __init__(self, request: _ToolCallRequest) -> None:
        self._request = request
        self._text = ""

    def add_chunk(self, chunk: constrain.Chunk) -> ChatResponse:
        self._text += chunk.text
        extra_fields = {"thinking_delta": chunk.reasoning} if chunk.reasoning else {}
        if chunk.generation is not None:
            return self._request.build_response(
                chunk.generation, delta=chunk.text, additional_kwargs=extra_fields
            )
        message = ChatMessage(role="assistant", content=self._text)
        return ChatResponse(message=message, delta=chunk.text, additional_kwargs=extra_fields)


class ToolCallingMixin(LLMMixinBase):  # type: ignore[misc]
    """A mixin that routes chats with tools to `constrain.generate`, which parses the tool calls."""

    constrain_bases = (FunctionCallingLLM,)

    @property
    def metadata(self) -> Any:
        return super().metadata.model_copy(
            update={"is_function_calling_model": self.constrain_settings["has_template"]}
        )

    def _prepare_chat_with_tools(
        self,
        tools: Sequence[BaseTool],
        user_msg: str | ChatMessage | None = None,
        chat_history: list[ChatMessage] | None = None,
        verbose: bool = False,
        allow_parallel_tool_calls: bool = False,
        tool_required: bool = False,
        tool_choice: Any = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        messages = list(chat_history or ())
        if isinstance(user_msg, str):
            user_msg = ChatMessage(role="user", content=user_msg)
        if user_msg is not None:
            messages.append(user_msg)
        if not tools:
            return {"messages": messages, **kwargs}
        return {
            "messages": messages,
            "tools": [_AgentToolDefinition(tool) for tool in tools],
            "tool_choice": _convert_tool_choice(tool_choice, tool_required),
            "parallel_tool_calls": allow_parallel_tool_calls,
            **kwargs,
        }

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True, **kwargs: Any
    ) -> list[ToolSelection]:
        calls: list[Any] = [
            block for block in response.message.blocks if isinstance(block, ToolCallBlock)
        ]
        if not calls and error_on_no_tool_call:
            raise ValueError(
                f"expected a tool call, but the model answered {response.message.content!r}"
            )
        typed_arguments = response.additional_kwargs.get(_TYPED_ARGUMENTS_KEY, {})
        return [
            ToolSelection(
                tool_id=call.tool_call_id,
                tool_name=call.tool_name,
                tool_kwargs=typed_arguments.get(call.tool_call_id, call.tool_kwargs),
            )
            for call in calls
        ]

    def _build_tool_request(
        self, tools: Any, tool_choice: Any = None, parallel_tool_calls: bool = True, **options: Any
    ) -> _ToolCallRequest:
        """Return the request for a chat with `tools`.

        The constraint of an activation or of `bind` applies to a response without tool calls.
        """
        with self.enter_constraint_context():
            activation = get_current_activation(internals.get_model(self))
        constraint = constrain.tools(
            tools,
            choice=_convert_tool_choice(tool_choice, is_required=False),
            parallel=parallel_tool_calls,
            answer=activation.constraint if activation else None,
        )
        default_options = _get_generate_options(self) | self.constrain_settings["failure_options"]
        options = default_options | (activation.options if activation else {}) | options
        return _ToolCallRequest(
            tools, constraint, options, activation.results if activation else []
        )

    @llm_chat_callback()
    def _chat_with_tools(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        request = self._build_tool_request(**kwargs)
        generation = constrain.generate(
            self, request.constraint, convert_messages(messages), **request.options
        )
        return request.build_response(generation)

    @llm_chat_callback()
    async def _achat_with_tools(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> ChatResponse:
        request = self._build_tool_request(**kwargs)
        generation = await constrain.agenerate(
            self, request.constraint, convert_messages(messages), **request.options
        )
        return request.build_response(generation)

    @llm_chat_callback()
    def _stream_chat_with_tools(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> Generator[ChatResponse]:
        request = self._build_tool_request(**kwargs)
        chunks = constrain.stream(
            self, request.constraint, convert_messages(messages), **request.options
        )

        def iterate_responses() -> Generator[ChatResponse]:
            with contextlib.closing(chunks):
                yield from map(_StreamResponseBuilder(request).add_chunk, chunks)

        return iterate_responses()

    @llm_chat_callback()
    async def _astream_chat_with_tools(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> AsyncGenerator[ChatResponse]:
        request = self._build_tool_request(**kwargs)
        chunks = constrain.astream(
            self, request.constraint, convert_messages(messages), **request.options
        )

        async def iterate_responses() -> AsyncGenerator[ChatResponse]:
            response_builder = _StreamResponseBuilder(request)
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    yield response_builder.add_chunk(chunk)

        return iterate_responses()

    def chat(self, messages: Any, **kwargs: Any) -> Any:
        return (self._chat_with_tools if kwargs.get("tools") else super().chat)(messages, **kwargs)

    def stream_chat(self, messages: Any, **kwargs: Any) -> Any:
        method = self._stream_chat_with_tools if kwargs.get("tools") else super().stream_chat
        return method(messages, **kwargs)

    def achat(self, messages: Any, **kwargs: Any) -> Any:
        method = self._achat_with_tools if kwargs.get("tools") else super().achat
        return constrain.Dispatcher.carry(method(messages, **kwargs))

    def astream_chat(self, messages: Any, **kwargs: Any) -> Any:
        method = self._astream_chat_with_tools if kwargs.get("tools") else super().astream_chat
        return constrain.Dispatcher.carry(method(messages, **kwargs))
