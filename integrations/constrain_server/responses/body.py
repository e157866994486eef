"""The Responses API request body, and its conversion to an equivalent chat request."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, PositiveInt

from constrain_server.bodies import ChatBody, CommonChatParameters, ReasoningEffort, RequestModel
from constrain_server.errors import create_invalid_value_error
from constrain_server.responses.store import ResponseStore

JsonDict = dict[str, Any]
_Content = str | list[JsonDict]
_IncludeOption = Literal["reasoning.encrypted_content", "message.output_text.logprobs"]
_INCLUDE_LOGPROBS = "message.output_text.logprobs"


class _MessageInput(pydantic.BaseModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _FunctionCallInput(pydantic.BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _FunctionCallOutput(pydantic.BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class _TextPart(pydantic.BaseModel):
    text: str


class _ReasoningInput(pydantic.BaseModel):
    type: Literal["reasoning"]
    summary: list[_TextPart] | None = None
    content: list[_TextPart] | None = None


class _ItemReference(pydantic.BaseModel):
    type: Literal["item_reference"]
    id: str


def _add_default_type(item: Any) -> Any:
    """Return `item` with a `type`, which is optional for messages and item references."""
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "message" if "role" in item else "item_reference"}


InputItem = Annotated[
    _MessageInput | _FunctionCallInput | _FunctionCallOutput | _ReasoningInput | _ItemReference,
    Field(discriminator="type"),
    pydantic.BeforeValidator(_add_default_type),
]
_INPUT_ITEM_ADAPTER: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(InputItem)


class _FunctionTool(RequestModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonDict | None = None
    strict: bool | None = None
    defer_loading: Literal[False] = False

    def to_chat_format(self) -> JsonDict:
        function = self.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        return {"type": "function", "function": function}


class _FunctionChoice(RequestModel):
    type: Literal["function"]
    name: str

    def to_chat_format(self) -> JsonDict:
        return {"type": "function", "function": {"name": self.name}}


class _AllowedFunctionsChoice(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[_FunctionChoice] = Field(min_length=1)

    def to_chat_format(self) -> JsonDict:
        allowed_tools = {"mode": self.mode, "tools": [tool.to_chat_format() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed_tools}


class _TextOptions(RequestModel):
    format: JsonDict = Field(default_factory=lambda: {"type": "text"})


class _ReasoningParameter(RequestModel):
    effort: ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesBody(CommonChatParameters):
    input: list[InputItem] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: PositiveInt | None = None
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningParameter = _ReasoningParameter()
    tools: list[_FunctionTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _FunctionChoice | _AllowedFunctionsChoice = (
        "auto"
    )
    include: frozenset[_IncludeOption] = frozenset()
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _wrap_string_input(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    def to_chat_body(self, conversation: list[JsonDict]) -> ChatBody:
        """Return the equivalent chat request.

        `conversation` contains the stored previous messages, followed by those of `input`.
        """
        if not conversation:
            raise create_invalid_value_error(
                "input", "the conversation is empty; send a message or previous_response_id"
            )
        system_messages = (
            [{"role": "system", "content": self.instructions}] if self.instructions else []
        )
        choice = self.tool_choice
        common_parameters = {
            name: getattr(self, name) for name in CommonChatParameters.model_fields
        }
        converted_parameters = {
            "messages": system_messages + conversation,
            "max_tokens": self.max_output_tokens,
            "response_format": self.text.format,
            "reasoning_effort": self.reasoning.effort,
            "tools": [tool.to_chat_format() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.to_chat_format(),
            "logprobs": _INCLUDE_LOGPROBS in self.include,
        }
        return ChatBody.model_validate(common_parameters | converted_parameters)


def convert_input_items(items: list[InputItem], store: ResponseStore) -> list[JsonDict]:
    """Convert `items` to chat messages, resolving item references in `store`.

    Consecutive reasoning, assistant text and function call items form one assistant message.
    """
    messages: list[JsonDict] = []
    assistant_message: JsonDict | None = None
    for input_item in items:
        item = (
            _INPUT_ITEM_ADAPTER.validate_python(store.get_item(input_item.id))
            if isinstance(input_item, _ItemReference)
            else input_item
        )
        if isinstance(item, _FunctionCallOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            assistant_message = None
        elif isinstance(item, _MessageInput) and item.role != "assistant":
            messages.append({"role": item.role, "content": item.content})
            assistant_message = None
        else:
            if assistant_message is None or _requires_new_message(assistant_message, item):
                assistant_message = {"role": "assistant", "content": None}
                messages.append(assistant_message)
            _merge_item(assistant_message, item)
    return messages


def _requires_new_message(assistant_message: JsonDict, item: InputItem) -> bool:
    """Return True if `item` cannot be merged into `assistant_message`."""
    if isinstance(item, _ReasoningInput):
        return True
    return isinstance(item, _MessageInput) and assistant_message["content"] is not None


def _merge_item(
    assistant_message: JsonDict, item: _MessageInput | _FunctionCallInput | _ReasoningInput
) -> None:
    if isinstance(item, _MessageInput):
        assistant_message["content"] = item.content
    elif isinstance(item, _ReasoningInput):
        parts = item.content or item.summary or ()
        assistant_message["reasoning_content"] = "\n".join(part.text for part in parts)
    else:
        function = {"name": item.name, "arguments": item.arguments}
        assistant_message.setdefault("tool_calls", []).append(
            {"id": item.call_id, "function": function}
        )
