"""Validation, normalization and construction of chat messages."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic
import pydantic_core

from constrain.chat import images
from constrain.errors import InvalidOption

type Message = Mapping[str, Any]
"""A mapping with a `role` and its `content`, as in the OpenAI API."""
type Messages = Sequence[Message]

_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_TEXT_KEY_BY_PART_TYPE = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
}
_IMAGES_KEY = f"images{images.MEDIA_MARKER}"
_UNSUPPORTED_MESSAGE_KEYS = ("audio", "function_call", "images")


def create_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_message_list(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, Mapping | pydantic.BaseModel) for item in value)


def normalize_messages(messages: Messages) -> list[Message]:
    """Return `messages` in the form that templates expect: str content and dict arguments.

    Raises `InvalidOption`, with the message's index, if a message is malformed or unsupported.
    """
    if not is_message_list(messages):
        raise InvalidOption(f"messages must be a list of one or more dicts, not {messages!r:.80}")
    normalized_messages = []
    tool_names: dict[str | None, str] = {}
    for index, raw_message in enumerate(messages):
        try:
            message = _normalize_message(raw_message, index)
        except InvalidOption as error:
            raise InvalidOption(f"messages[{index}]: {error}") from None
        for call in message.get("tool_calls", ()):
            tool_names[call["id"]] = call["function"]["name"]
        if message["role"] == "tool" and message.get("tool_call_id") in tool_names:
            message.setdefault("name", tool_names[message["tool_call_id"]])
        normalized_messages.append(message)
    return list(normalized_messages)


def _normalize_message(raw_message: Any, index: int) -> dict[str, Any]:
    fields = (
        raw_message.model_dump() if isinstance(raw_message, pydantic.BaseModel) else raw_message
    )
    message = {key: value for key, value in fields.items() if value is not None}
    role = message.get("role")
    if not isinstance(role, str) or not ("content" in fields or "tool_calls" in message):
        raise InvalidOption(
            f"a message requires 'role' and 'content', but has the keys {list(fields)}"
        )
    for key in filter(message.get, _UNSUPPORTED_MESSAGE_KEYS):
        raise InvalidOption(f"the key {key!r} is not supported; use 'content' or 'tool_calls'")
    message["role"] = _ROLE_ALIASES.get(role, role)
    content = message.get("content", message.get("refusal", ""))
    message["content"] = _flatten_content(content, message["role"])
    parts = () if isinstance(content, str) else content
    if encoded_images := [images.parse_image_part(part) for part in parts if _is_image_part(part)]:
        if message["role"] not in ("user", "tool"):
            raise InvalidOption(f"an image requires role='user' or role='tool', not role={role!r}")
        message[_IMAGES_KEY] = encoded_images
    for key in ("reasoning", "thinking"):
        if isinstance(message.get(key), str):
            message.setdefault("reasoning_content", message.pop(key))
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise InvalidOption(f"tool_calls must be a list, not {calls!r:.80}")
    if calls:
        message["tool_calls"] = [
            _normalize_tool_call(call, f"call_{index}_{call_index}")
            for call_index, call in enumerate(calls)
        ]
    return message


def _is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in images.IMAGE_PART_TYPES


def collect_images(messages: Messages) -> list[images.EncodedImage]:
    """Return the images in `messages`, which must be a result of `normalize_messages`."""
    return [image for message in messages for image in message.get(_IMAGES_KEY, ())]


def _flatten_content(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        text = "\n".join(map(_extract_part_text, content))
        # The template determines the whitespace around an image.
        return re.sub(f"\n?{images.MEDIA_MARKER}\n?", images.MEDIA_MARKER, text)
    raise _create_content_error(content, role)


def _create_content_error(content: object, role: str) -> InvalidOption:
    hint = ("; serialize the tool result with json.dumps") if role == "tool" else ""
    return InvalidOption(f"content must be a str or a list of parts, not {content!r:.80}{hint}")


def _extract_part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping) or not isinstance(part.get("type"), str):
        raise InvalidOption(f"a content part requires a string 'type', but got {part!r:.80}")
    if _is_image_part(part):
        return images.MEDIA_MARKER
    if part["type"] not in _TEXT_KEY_BY_PART_TYPE:
        raise InvalidOption(
            f"the content part type {part['type']!r} is not supported; use 'text' or 'image_url'"
        )
    text = part.get(_TEXT_KEY_BY_PART_TYPE[part["type"]])
    if not isinstance(text, str):
        raise InvalidOption(f"a content part of type {part['type']!r} has no text")
    return text


def _normalize_tool_call(call: Any, default_id: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidOption(f"a tool call requires a 'function' with a name, not {call!r:.80}")
    name = function["name"]
    arguments = _parse_arguments(name, function.get("arguments") or {})
    return {
        "id": call.get("id") or default_id,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _parse_arguments(tool_name: str, raw_arguments: object) -> dict[str, Any]:
    """Return `raw_arguments` as a dict, which templates require.

    Truncated or malformed JSON from a previous model output is wrapped under "invalid_json".
    """
    try:
        text = raw_arguments if isinstance(raw_arguments, str) else json.dumps(raw_arguments)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidOption(f"the arguments of {tool_name} are not JSON: {error}") from None
    try:
        arguments = pydantic_core.from_json(text.encode(errors="replace"))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InvalidOption(f"the arguments of {tool_name} are nested too deeply") from None
        arguments = None
    return arguments if isinstance(arguments, dict) else {"invalid_json": text}


def serialize_message(raw_message: Any) -> Message:
    """Convert `raw_message`, a mapping or a client's Pydantic object, to a dict for a server."""
    fields = (
        raw_message.model_dump(exclude_none=True)
        if isinstance(raw_message, pydantic.BaseModel)
        else raw_message
    )
    if not isinstance(fields.get("role"), str) or not fields.keys() & {"content", "tool_calls"}:
        raise InvalidOption(
            f"a message requires 'role' and 'content', but has the keys {list(fields)}"
        )
    if not isinstance(fields.get("content") or "", str | list | tuple):
        raise _create_content_error(fields["content"], fields["role"])
    return dict(fields)


def extract_message_text(serialized_message: Message) -> str:
    parts = _convert_to_parts(serialized_message.get("content"))
    return "\n".join(
        str(part.get("text", "") if isinstance(part, Mapping) else part) for part in parts
    )


def _join_contents(first: Any, second: Any) -> Any:
    """Concatenate two message contents, each of which is a str or a list of parts."""
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [*_convert_to_parts(first), *_convert_to_parts(second)]


def _convert_to_parts(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


def prepend_system_prompt(messages: Messages, system_prompt: str) -> list[Message]:
    """Return `messages` with `system_prompt` first, before any existing system content."""
    first_message, *other_messages = messages
    if first_message["role"] == "system":
        return [
            create_message("system", _join_contents(system_prompt, first_message["content"])),
            *other_messages,
        ]
    return [create_message("system", system_prompt), first_message, *other_messages]


def append_instruction(messages: Messages, instruction: str) -> list[Message]:
    """Append `instruction` to the last user message, where small models follow it best.

    Tool calls and results may follow that message. If any other message follows it, `instruction`
    becomes a new user message.
    """
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message["role"] == "user":
            extended_message = {
                **message,
                "content": _join_contents(message["content"], instruction),
            }
            return [*messages[:index], extended_message, *messages[index + 1 :]]
        if message["role"] != "tool" and not message.get("tool_calls"):
            break
    return [*messages, create_message("user", instruction)]


def find_repeated_tools(messages: Messages) -> frozenset[str]:
    """Return the tools whose latest call and result repeat a pair since the last user message."""
    functions_by_call_id: dict[str, Any] = {}
    exchanges: list[tuple[Any, str]] = []
    is_repeated: dict[str, bool] = {}
    for message in messages:
        if message["role"] == "user":
            exchanges = []
            is_repeated = {}
        functions_by_call_id |= {
            call["id"]: call["function"] for call in message.get("tool_calls", ())
        }
        if function := functions_by_call_id.get(message.get("tool_call_id", "")):
            exchange = (function, message["content"])
            is_repeated[function["name"]] = exchange in exchanges
            exchanges.append(exchange)
    return frozenset(name for name in is_repeated if is_repeated[name])


def create_retry_messages(output: str, error_message: str) -> list[Message]:
    """Return the messages that show the rejected `output` and `error_message`, and ask again."""
    request = (
        f"That answer was rejected: {error_message}\nWrite the answer again, with this put right."
    )
    return [create_message("assistant", output), create_message("user", request)]
