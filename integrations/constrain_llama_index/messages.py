"""Conversion of LlamaIndex's chat messages to OpenAI's chat format, which constrain accepts."""

from collections.abc import Sequence
from typing import Any

from llama_index.core.base.llms.types import ThinkingBlock, ToolCallBlock
from llama_index.core.llms import ChatMessage, TextBlock

_ROLE_NAMES = {"chatbot": "assistant", "model": "assistant"}
_FORWARDED_KEYS = ("tool_call_id", "name", "tool_calls")


def convert_messages(messages: Sequence[ChatMessage]) -> list[dict[str, Any]]:
    return [_convert_message(message) for message in messages]


def _convert_message(message: ChatMessage) -> dict[str, Any]:
    role = message.role.value
    chat_message: dict[str, Any] = {"role": _ROLE_NAMES.get(role, role), "content": []}
    chat_message |= {
        key: value for key, value in message.additional_kwargs.items() if key in _FORWARDED_KEYS
    }
    tool_calls = []
    for block in message.blocks:
        if isinstance(block, TextBlock):
            chat_message["content"].append({"type": "text", "text": block.text})
        elif isinstance(block, ToolCallBlock):
            function = {"name": block.tool_name, "arguments": block.tool_kwargs}
            tool_calls.append({"id": block.tool_call_id, "function": function})
        elif isinstance(block, ThinkingBlock):
            chat_message["reasoning_content"] = block.content
        elif block.block_type != "cache":
            # Keep the type of an unsupported block, so that the validation error can name it.
            chat_message["content"].append({"type": block.block_type})
    return chat_message | {"tool_calls": tool_calls} if tool_calls else chat_message
