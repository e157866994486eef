"""Models of server responses.

The responses of every route, streamed or not, are normalized to a chat completion chunk.
"""

import math
from decimal import Decimal
from typing import Any

import pydantic
from pydantic import AliasChoices, AliasPath, Field

from constrain.backends.openai.schemas import Json
from constrain.errors import BackEndFailed
from constrain.results import Spoil

_FINISH_REASONS = {"completed": "stop", "incomplete": "length"}


class _ProtocolModel(pydantic.BaseModel):
    """A base model that treats a null field as absent."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _remove_null_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class ResponseFunction(_ProtocolModel):
    name: str = ""
    arguments: str = ""


class ResponseToolCall(_ProtocolModel):
    index: int | None = None
    id: str | None = None
    function: ResponseFunction = ResponseFunction()


class ResponseMessage(_ProtocolModel):
    content: str = ""
    reasoning: str = Field(
        default="", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    refusal: str = ""
    tool_calls: tuple[ResponseToolCall, ...] = ()


class ResponseDistortion(_ProtocolModel):
    """The wire format of a `Spoil`."""

    pointer: str
    meant: Any = None
    is_number: bool
    written: Any = None
    reason: str
    bounds: tuple[float, ...] = ()
    remedy: str = ""

    def to_distortion(self) -> Spoil:
        unconstrained_value = Decimal(self.meant) if self.is_number else self.meant
        return Spoil(
            self.pointer, unconstrained_value, self.written, self.reason, self.bounds, self.remedy
        )


class ConstrainExtension(_ProtocolModel):
    """The additional response fields that only the constrain server sends."""

    closed: bool = False
    free_answer: str | None = None
    overruled: dict[str, float] = Field(default_factory=dict)
    spoils: tuple[ResponseDistortion, ...] = ()


class ResponseToken(_ProtocolModel):
    token: str = ""
    data: tuple[int, ...] | None = Field(None, validation_alias="bytes")
    logprob: float = -math.inf
    top_logprobs: tuple[ResponseToken, ...] = ()

    @property
    def piece(self) -> bytes:
        return self.token.encode(errors="replace") if self.data is None else bytes(self.data)


class ResponseChoice(_ProtocolModel):
    tokens: tuple[ResponseToken, ...] | None = Field(
        default=(), validation_alias=AliasPath("logprobs", "content")
    )
    index: int = 0
    message: ResponseMessage = Field(
        default=ResponseMessage(), validation_alias=AliasChoices("message", "delta")
    )
    text: str = ""
    finish_reason: str | None = None
    constrain: ConstrainExtension = ConstrainExtension()


def _create_count_field(*paths: str) -> Any:
    """Return a field that reads the first of the dotted `paths` that is present, or else 0."""
    return Field(0, validation_alias=AliasChoices(*(AliasPath(*path.split(".")) for path in paths)))


class Usage(_ProtocolModel):
    input_token_count: int = _create_count_field("prompt_tokens", "input_tokens")
    generated_token_count: int = _create_count_field("completion_tokens", "output_tokens")
    cached_token_count: int | None = _create_count_field(
        "prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens"
    )
    reasoning_token_count: int | None = _create_count_field(
        "completion_tokens_details.reasoning_tokens", "output_tokens_details.reasoning_tokens"
    )

    def add(self, other: Usage) -> Usage:
        """Return the sum of this request's usage and `other`."""
        counts = {name: (count or 0) + (getattr(other, name) or 0) for name, count in self}
        return self.model_copy(update=counts)

    def add_to_response(self, response: Json) -> bool:
        """Add the token counts to the `usage` of a response. Return True if that changed it."""
        usage = response.get("usage") or {}
        counts = {
            **dict.fromkeys(("prompt_tokens", "input_tokens"), self.input_token_count),
            **dict.fromkeys(("completion_tokens", "output_tokens"), self.generated_token_count),
            "total_tokens": self.input_token_count + self.generated_token_count,
        }
        totals = {
            name: usage[name] + count for name, count in counts.items() if count and usage.get(name)
        }
        usage.update(totals)
        return bool(totals)


class ResponseChunk(_ProtocolModel):
    system_fingerprint: str = ""
    model: str = ""
    choices: tuple[ResponseChoice, ...] = ()
    usage: Usage | None = None


def parse_response_chunk(payload: Any) -> ResponseChunk:
    """Parse a response or a stream event. Raise `BackEndFailed` if `payload` is malformed."""
    try:
        if isinstance(payload, dict) and payload.get("object") == "response":
            return ResponseChunk.model_validate(_convert_to_chat_completion(payload))
        if isinstance(payload, dict) and payload.get("type", "").startswith("response."):
            # The final event repeats the content of all previous events.
            is_final_event = payload["type"].removeprefix("response.") in _FINISH_REASONS
            return parse_response_chunk(payload["response"]) if is_final_event else ResponseChunk()
        return ResponseChunk.model_validate(payload)
    except (pydantic.ValidationError, LookupError, TypeError, AttributeError) as error:
        raise BackEndFailed(
            f"the server's response is not in the OpenAI format: {payload!r:.200}"
        ) from error


def _convert_to_chat_completion(response: Json) -> Json:
    """Convert a response of /responses to the format of a chat completion."""
    texts = {"output_text": "", "reasoning_text": "", "refusal": ""}
    calls = []
    for item in response["output"]:
        if item["type"] == "function_call":
            calls.append({"id": item["call_id"], "function": item})
        for part in item.get("content") or ():
            if part["type"] in texts:
                texts[part["type"]] += part.get("text") or part.get("refusal") or ""
    message = {
        "content": texts["output_text"],
        "reasoning": texts["reasoning_text"],
        "refusal": texts["refusal"],
        "tool_calls": calls,
    }
    choice = {
        "message": message,
        "finish_reason": _FINISH_REASONS.get(response["status"], response["status"]),
        "constrain": response.get("constrain"),
    }
    return response | {"choices": [choice]}
