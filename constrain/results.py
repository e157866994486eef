"""The result types of the public API."""

import dataclasses
import enum
import functools
import importlib.metadata
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import pydantic_core


@functools.cache
def get_library_version() -> str:
    return importlib.metadata.version("constrain-llm")


class FinishReason(enum.StrEnum):
    """The reason that generation stopped."""

    NOT_FINISHED = enum.auto()
    MAX_TOKENS = enum.auto()
    EOS_TOKEN = enum.auto()
    CANCELLED = enum.auto()
    TIME_LIMIT = enum.auto()
    STOP_SEQUENCE = enum.auto()
    TOKEN_LIMIT = enum.auto()
    """The context is full."""
    ERROR = enum.auto()


@dataclass(frozen=True)
class Token:
    """A token with its log probability and rank before masking and sampling."""

    id: int
    text: str
    logprob: float | None = None
    rank: int | None = None
    """The rank by probability, where 1 is the most probable token."""
    top: tuple[Token, ...] = ()
    constrained_logprob: float | None = None
    """The log probability among the tokens that the constraint allowed: 0 for a forced token."""
    bytes: tuple[int, ...] = ()
    """The token's UTF-8 bytes, which can be an incomplete character."""


@dataclass(frozen=True)
class Producer:
    model: str = ""
    library_version: str = dataclasses.field(default_factory=get_library_version)


@dataclass(frozen=True)
class Timings:
    first_token_seconds: float = 0.0
    total_seconds: float = 0.0


@dataclass(frozen=True)
class ToolCall:
    """A tool call that the model requested. The tool exists, and the arguments match its schema."""

    id: str
    """The `tool_call_id` for the message that contains the call's result."""
    name: str
    arguments: dict[str, Any] = dataclasses.field(hash=False)
    """The arguments. For a Python function they have its parameter types and include its defaults.
    For any other tool they are JSON values."""
    json_arguments: dict[str, Any] = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )
    """The arguments as the model generated them, as JSON values."""


@dataclass(frozen=True)
class ToolCallDelta:
    """An incremental update to one tool call in a stream."""

    index: int
    """The index of the call among the reply's tool calls."""
    id: str | None
    """The call's ID. Like `name`, it is set on the call's first delta."""
    name: str | None
    arguments: str
    """The next fragment of the arguments' JSON text."""


@dataclass(frozen=True)
class Spoil:
    """A distortion: a value that the token mask truncated, padded or altered."""

    pointer: str
    meant: Any
    """The value that the model was generating, as far as known. For a list, its generated items."""
    written: Any
    """The value in the output."""
    reason: str
    bounds: tuple[float, ...] = ()
    """For a number, the schema's minimum and maximum, if specified."""
    remedy: str = ""
    """A remedy that is specific to the cause, or an empty string."""

    def prefix_pointer(self, parent_pointer: str) -> Spoil:
        """Internal: return a copy for an enclosing output, with `parent_pointer` prepended."""
        return dataclasses.replace(self, pointer=parent_pointer + self.pointer)

    def __str__(self) -> str:
        return f"{self.pointer}: {self.reason}" if self.pointer else self.reason


@dataclass(frozen=True, kw_only=True)
class Generation[T = Any]:
    """The result of one generation. Unless `error` is set, `text` satisfies the constraint."""

    text: str
    value: T = None  # type: ignore[assignment]
    """The value parsed from `text`. None, regardless of `T`, if `error` or `tool_calls` is set."""
    finish_reason: FinishReason
    closed: bool = False
    """True if the token budget forced the output's completion, which can add arbitrary values."""
    overruled: dict[str, float] = dataclasses.field(default_factory=dict, hash=False)
    """The probability mass that the token mask retained, by JSON pointer, for each value in which
    it removed most of the mass. The pointer "" refers to the entire text."""
    spoils: tuple[Spoil, ...] = dataclasses.field(default=(), hash=False)
    """The values that the token mask distorted. With `on_spoiled="keep"`, they do not raise."""
    free_answer: str | None = None
    """The model's unconstrained answer, if it generated one before the constrained text."""
    reasoning: str | None = None
    """The model's reasoning, or the unconstrained text before the constraint's `after` marker."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The requested tool calls. If there are any, `text` is only the text that precedes them."""
    tool_format: str | None = None
    """With tools, the name of the model's tool call format, such as "hermes"."""
    error: str | None = None
    """The error message, if this batch row or attempt failed."""
    prompt: str = dataclasses.field(default="", repr=False)
    """The model's input text, after the chat template was applied."""
    input_token_count: int = 0
    cached_token_count: int = 0
    """The number of prompt tokens that were reused from the KV cache."""
    generated_token_count: int = 0
    """The number of generated tokens, including those of `free_answer`."""
    reasoning_token_count: int = 0
    """The number of generated tokens that belong to `reasoning`."""
    forced_token_count: int = 0
    """The number of tokens that the constraint forced."""
    drafted_token_count: int = 0
    """The number of draft tokens proposed in speculative decoding."""
    accepted_token_count: int = 0
    """The number of draft tokens that the model accepted."""
    seed: int | None = None
    """The sampling seed. Pass it as the `seed` option to reproduce the sampling."""
    producer: Producer = dataclasses.field(default_factory=Producer)
    """The `model` and the `library_version` that produced the output."""
    timings: Timings = Timings()
    """`first_token_seconds` and `total_seconds`, both including the time queued for a slot."""
    tokens: tuple[Token, ...] | None = None
    """The output tokens, if the `logprobs` option is set."""
    input_tokens: tuple[Token, ...] | None = None
    """The prompt tokens, if the `input_logprobs` option is set."""

    @property
    def message(self) -> dict[str, Any]:
        """The output as an assistant message that can be appended to the chat history."""
        if not self.tool_calls:
            return {"role": "assistant", "content": self.text}
        calls = []
        for call in self.tool_calls:
            arguments = json.dumps(call.json_arguments, ensure_ascii=False)
            function = {"name": call.name, "arguments": arguments}
            calls.append({"id": call.id, "type": "function", "function": function})
        message = {"role": "assistant", "content": self.text or None, "tool_calls": calls}
        # Some chat templates render the reasoning again, together with the tool results.
        return message | {"reasoning_content": self.reasoning} if self.reasoning else message

    @property
    def acceptance(self) -> float | None:
        """The fraction of draft tokens that the model accepted, or None if there were none."""
        draft_count = self.drafted_token_count
        return self.accepted_token_count / draft_count if draft_count else None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dict."""
        calls = [
            {"id": call.id, "name": call.name, "arguments": call.json_arguments}
            for call in self.tool_calls
        ]
        fields = vars(self) | {"tool_calls": calls}
        json_fields: dict[str, Any] = pydantic_core.to_jsonable_python(fields, inf_nan_mode="null")
        return json_fields

    def to_json(self) -> str:
        """Return the fields as JSON text."""
        return json.dumps(self.to_dict(), ensure_ascii=False)


@dataclass(frozen=True)
class Chunk[T = Any]:
    """The output that a stream generated since its previous chunk."""

    text: str
    """The new text. It contains only complete characters."""
    tokens: tuple[Token, ...]
    partial: Any
    """For JSON or a template, the partial JSON value. Incomplete numbers and enums are omitted."""
    reasoning: str
    generation: Generation[T] | None
    """The final result on the last chunk, and None on every other chunk."""
    tool_calls: tuple[ToolCallDelta, ...] = ()

    @property
    def finish_reason(self) -> FinishReason:
        return self.generation.finish_reason if self.generation else FinishReason.NOT_FINISHED


class Enforcement(enum.StrEnum):
    MASKED = "masked"
    CHECKED_WHILE_DECODING = "checked while decoding"
    CHECKED_AFTERWARDS = "checked afterwards"
    ANNOTATION = "annotation"


class ExplanationRow(NamedTuple):
    pointer: str
    keyword: str
    enforcement: Enforcement


class Explanation(tuple[ExplanationRow, ...]):
    """The enforcement of a schema, with one row per keyword. `str` formats it as a table."""

    def __str__(self) -> str:
        table_rows = [(row.pointer or "(root)", row.keyword, row.enforcement.value) for row in self]
        pointer_width, keyword_width = (
            max((len(row[column]) for row in table_rows), default=0) for column in (0, 1)
        )
        return "\n".join(
            f"{pointer:{pointer_width}}  {keyword:{keyword_width}}  {enforcement}"
            for pointer, keyword, enforcement in table_rows
        )
