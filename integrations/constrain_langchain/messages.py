"""Conversion between LangChain's messages and constrain's messages and results."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    UsageMetadata,
    convert_to_openai_messages,
)
from langchain_core.messages.tool import tool_call, tool_call_chunk

import constrain

# These content parts are dropped: the chat template renders them from the message's other fields.
_NON_CONTENT_PART_TYPES = ("reasoning", "thinking", "tool_call")
_FINISH_REASONS = {
    constrain.FinishReason.MAX_TOKENS: "length",
    constrain.FinishReason.TOKEN_LIMIT: "length",
    constrain.FinishReason.TIME_LIMIT: "length",
}


def convert_messages(messages: Sequence[BaseMessage]) -> list[dict[str, Any]]:
    """Convert LangChain `messages` to OpenAI's chat format."""
    return [_convert_message(message) for message in messages]


def _convert_message(message: BaseMessage) -> dict[str, Any]:
    if isinstance(message.content, list):
        parts = [
            part
            for part in message.content
            if isinstance(part, str) or part.get("type") not in _NON_CONTENT_PART_TYPES
        ]
        message = message.model_copy(update={"content": parts})
    chat_message: dict[str, Any] = convert_to_openai_messages(message)
    if chat_message.get("tool_calls"):
        chat_message["reasoning_content"] = message.additional_kwargs.get("reasoning_content")
    return chat_message


def _build_reasoning_fields(reasoning: str | None) -> dict[str, Any]:
    return {"reasoning_content": reasoning} if reasoning else {}


def _build_metadata_fields(generation: constrain.Generation) -> dict[str, Any]:
    """Return the `response_metadata` and `usage_metadata` arguments of an `AIMessage`."""
    default_finish_reason = "tool_calls" if generation.tool_calls else "stop"
    metadata = {
        "model_name": generation.producer.model,
        "finish_reason": _FINISH_REASONS.get(generation.finish_reason, default_finish_reason),
        "closed": generation.closed,
        "overruled": generation.overruled,
    }
    if generation.tool_format is not None:
        metadata["tool_format"] = generation.tool_format
    usage = UsageMetadata(
        input_tokens=generation.input_token_count,
        output_tokens=generation.generated_token_count,
        total_tokens=generation.input_token_count + generation.generated_token_count,
    )
    return {"response_metadata": metadata, "usage_metadata": usage}


def to_ai_message(generation: constrain.Generation) -> AIMessage:
    calls = [
        tool_call(name=call.name, args=call.json_arguments, id=call.id)
        for call in generation.tool_calls
    ]
    return AIMessage(
        generation.text,
        tool_calls=calls,
        additional_kwargs=_build_reasoning_fields(generation.reasoning),
        **_build_metadata_fields(generation),
    )


def to_ai_message_chunk(chunk: constrain.Chunk) -> AIMessageChunk:
    calls = [
        tool_call_chunk(name=delta.name, args=delta.arguments, id=delta.id, index=delta.index)
        for delta in chunk.tool_calls
    ]
    final_chunk_fields: dict[str, Any] = {}
    if chunk.generation is not None:
        final_chunk_fields = _build_metadata_fields(chunk.generation) | {"chunk_position": "last"}
    return AIMessageChunk(
        content=chunk.text,
        tool_call_chunks=calls,
        additional_kwargs=_build_reasoning_fields(chunk.reasoning),
        **final_chunk_fields,
    )
