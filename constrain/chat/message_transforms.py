"""Equivalent rewrites of a conversation, for templates that reject or drop parts of it."""

import copy
import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from constrain.chat.messages import Message, create_message
from constrain.matchers.segments.formats import ToolCallFormat

_MISTRAL_CALL_ID_LENGTH = 9


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]
    call_format: ToolCallFormat


type MessageTransform = Callable[[Conversation], Conversation]


def _serialize_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _merge_same_role_messages(messages: list[Message]) -> list[Message]:
    merged_messages: list[Message] = []
    for message in messages:
        has_same_role = merged_messages and merged_messages[-1]["role"] == message["role"] != "tool"
        if has_same_role and "tool_calls" not in merged_messages[-1]:
            message = {
                **message,
                "content": _join_paragraphs(merged_messages.pop()["content"], message["content"]),
            }
        merged_messages.append(message)
    return merged_messages


def merge_adjacent_messages(conversation: Conversation) -> Conversation:
    return conversation._replace(messages=_merge_same_role_messages(conversation.messages))


def shorten_call_ids(conversation: Conversation) -> Conversation:
    """Replace each call ID with nine alphanumeric characters, as Mistral's templates require."""

    def shorten_id(call_id: object) -> str:
        return hashlib.sha256(str(call_id).encode()).hexdigest()[:_MISTRAL_CALL_ID_LENGTH]

    messages: list[Message] = []
    for message in conversation.messages:
        if "tool_calls" in message:
            calls = [{**call, "id": shorten_id(call["id"])} for call in message["tool_calls"]]
            message = {**message, "tool_calls": calls}
        if message["role"] == "tool":
            message = {**message, "tool_call_id": shorten_id(message.get("tool_call_id"))}
        messages.append(message)
    return conversation._replace(messages=messages)


def split_parallel_calls(conversation: Conversation) -> Conversation:
    """Give each call its own message followed by its result, and separate any preceding text."""
    messages: list[Message] = []
    pending_messages = list(conversation.messages)
    while pending_messages:
        message = pending_messages.pop(0)
        if "tool_calls" not in message:
            messages.append(message)
            continue
        if message["content"]:
            messages.append(create_message("assistant", message["content"]))
        for call in message["tool_calls"]:
            messages.append({**message, "content": "", "tool_calls": [call]})
            message = {key: value for key, value in message.items() if key != "reasoning_content"}
            result = next(
                (
                    candidate
                    for candidate in pending_messages
                    if candidate.get("tool_call_id") == call["id"]
                ),
                None,
            )
            if result is not None:
                pending_messages.remove(result)
                messages.append(result)
    return conversation._replace(messages=messages)


def convert_tools_to_text(conversation: Conversation) -> Conversation:
    """Move the tool definitions and call instructions into the system message."""
    if not conversation.tools:
        return conversation
    tool_definitions = "\n".join(_serialize_json(tool["function"]) for tool in conversation.tools)
    call_format = conversation.call_format
    arguments = "<JSON object>"
    if call_format.argument_format is not None:
        arguments = call_format.serialize_arguments({"<parameter>": "<value>"})
    example = call_format.serialize_calls([("<tool name>", arguments)])
    instruction = (
        f"You have these tools:\n{tool_definitions}\n\n"
        f"To call a tool, reply with nothing but:\n{example}\n"
        "You will be given its result. If no tool is needed, answer as usual."
    )
    first_message, *other_messages = conversation.messages
    if first_message["role"] == "system":
        messages = [
            create_message("system", _join_paragraphs(first_message["content"], instruction)),
            *other_messages,
        ]
    else:
        messages = [create_message("system", instruction), first_message, *other_messages]
    return conversation._replace(messages=messages, tools=[])


def convert_calls_to_text(conversation: Conversation) -> Conversation:
    """Serialize each message's tool calls into its content."""
    messages: list[Message] = []
    for message in conversation.messages:
        if "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            serialize_arguments = conversation.call_format.serialize_arguments
            calls = [
                (function["name"], serialize_arguments(function["arguments"]))
                for function in functions
            ]
            calls_text = conversation.call_format.serialize_calls(calls)
            message = {**message, "content": _join_paragraphs(message["content"], calls_text)}
            del message["tool_calls"]
        messages.append(message)
    return conversation._replace(messages=messages)


def convert_results_to_user_messages(conversation: Conversation) -> Conversation:
    messages = [
        create_message(
            "user", f"The result of {message.get('name', 'the tool')}:\n{message['content']}"
        )
        if message["role"] == "tool"
        else message
        for message in conversation.messages
    ]
    return conversation._replace(messages=_merge_same_role_messages(messages))


def merge_system_messages(conversation: Conversation) -> Conversation:
    messages = sorted(conversation.messages, key=lambda message: message["role"] != "system")
    return conversation._replace(messages=_merge_same_role_messages(messages))


def convert_system_to_user_messages(conversation: Conversation) -> Conversation:
    messages = [
        create_message("user", message["content"]) if message["role"] == "system" else message
        for message in conversation.messages
    ]
    return conversation._replace(messages=_merge_same_role_messages(messages))


def convert_content_to_parts(conversation: Conversation) -> Conversation:
    messages: list[Message] = [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        for message in conversation.messages
    ]
    return conversation._replace(messages=messages)


def merge_all_messages(conversation: Conversation) -> Conversation:
    turns = [f"{message['role']}: {message['content']}" for message in conversation.messages]
    return conversation._replace(messages=[create_message("user", _join_paragraphs(*turns))])


def convert_calls_to_openai_format(conversation: Conversation) -> Conversation:
    """Serialize call arguments as JSON text, and set the empty content of calls to None."""
    messages: list[Message] = []
    for message in conversation.messages:
        if "tool_calls" in message:
            calls = copy.deepcopy(message["tool_calls"])
            for call in calls:
                call["function"]["arguments"] = _serialize_json(call["function"]["arguments"])
            message = {**message, "content": message["content"] or None, "tool_calls": calls}
        messages.append(message)
    return conversation._replace(messages=messages)


def add_empty_reasoning(conversation: Conversation) -> Conversation:
    messages = [
        {"reasoning_content": "", **message} if message["role"] == "assistant" else message
        for message in conversation.messages
    ]
    return conversation._replace(messages=messages)


def _create_reasoning_key_transform(key: str) -> MessageTransform:
    """Return a transform that copies each message's `reasoning_content` to `key`."""

    def copy_reasoning(conversation: Conversation) -> Conversation:
        messages = [
            {**message, key: message["reasoning_content"]}
            if message.get("reasoning_content")
            else message
            for message in conversation.messages
        ]
        return conversation._replace(messages=messages)

    return copy_reasoning


def _convert_reasoning_to_parts(conversation: Conversation) -> Conversation:
    messages: list[Message] = []
    for message in conversation.messages:
        if message.get("reasoning_content") and isinstance(message["content"], str):
            reasoning_part = {"type": "thinking", "thinking": message["reasoning_content"]}
            message = {
                **message,
                "content": [reasoning_part, {"type": "text", "text": message["content"]}],
            }
        messages.append(message)
    return conversation._replace(messages=messages)


TOOL_CALL_TRANSFORM_CHAINS: tuple[tuple[MessageTransform, ...], ...] = (
    (),
    (add_empty_reasoning,),
    (convert_calls_to_openai_format,),
)
REASONING_TRANSFORMS: tuple[MessageTransform, ...] = (
    *map(
        _create_reasoning_key_transform, ("reasoning_content", "thinking", "reasoning", "tool_plan")
    ),
    _convert_reasoning_to_parts,
)
TOOL_TO_TEXT_TRANSFORMS: tuple[MessageTransform, ...] = (
    convert_tools_to_text,
    convert_calls_to_text,
    convert_results_to_user_messages,
)
TRANSFORMS_BY_PRIORITY: tuple[MessageTransform, ...] = (
    shorten_call_ids,
    add_empty_reasoning,
    split_parallel_calls,
    convert_calls_to_openai_format,
    *TOOL_TO_TEXT_TRANSFORMS,
    merge_adjacent_messages,
    merge_system_messages,
    convert_system_to_user_messages,
    convert_content_to_parts,
)
FALLBACK_TRANSFORMS: tuple[MessageTransform, ...] = (*TOOL_TO_TEXT_TRANSFORMS, merge_all_messages)
