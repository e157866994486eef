"""Serialization of generations and chunks as OpenAI chat and completion responses."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from constrain import Chunk, FinishReason, Generation, Token, ToolCallDelta
from constrain_server.bodies import GenerationBody
from constrain_server.errors import ApiError

type JsonDict = dict[str, Any]

_TOKEN_LIMIT_REASONS = (FinishReason.MAX_TOKENS, FinishReason.TOKEN_LIMIT)
_MIN_LOGPROB = -9999.0
"""OpenAI's substitute for a log probability that is missing or too low to represent in JSON."""


class ServerSentEvent(NamedTuple):
    """The `data` and optional `event` fields of a server-sent event."""

    data: JsonDict | str
    name: str | None = None


class ResponseBuilder(Protocol):
    """A serializer for one response, either as a JSON body or as a stream of events."""

    def build_response(self, generations: Sequence[Generation]) -> JsonDict: ...

    def build_chunk_events(self, output_index: int, chunk: Chunk) -> Iterator[ServerSentEvent]: ...

    def build_final_events(self) -> Iterator[ServerSentEvent]: ...

    def build_error_event(self, error: ApiError) -> ServerSentEvent: ...


def has_reached_token_limit(generation: Generation) -> bool:
    return generation.closed or generation.finish_reason in _TOKEN_LIMIT_REASONS


def build_extension_fields(generation: Generation) -> JsonDict:
    """Return the non-standard `constrain` field of a finished output."""
    fields = {"closed": generation.closed, "overruled": generation.overruled}
    free_answer_field = (
        {} if generation.free_answer is None else {"free_answer": generation.free_answer}
    )
    return {"constrain": fields | free_answer_field}


def _build_finish_fields(generation: Generation) -> JsonDict:
    default_reason = "tool_calls" if generation.tool_calls else "stop"
    finish_reason = "length" if has_reached_token_limit(generation) else default_reason
    return {"finish_reason": finish_reason} | build_extension_fields(generation)


def _clamp_logprob(token: Token) -> float:
    return _MIN_LOGPROB if token.logprob is None else max(token.logprob, _MIN_LOGPROB)


class _ChoiceResponseBuilder:
    """The base builder of responses that have `n` consecutive choices for each prompt."""

    _id_prefix: str
    _object_type: str
    _chunk_object_type: str

    def __init__(self, model: str, body: GenerationBody) -> None:
        self._common_fields = {
            "id": self._id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model,
        }
        self._choices_per_prompt = body.n
        self._has_logprobs = body.has_logprobs
        self._include_stream_usage = body.stream_options.include_usage
        self._finished_generations: dict[int, Generation] = {}

    def build_response(self, generations: Sequence[Generation]) -> JsonDict:
        self._finished_generations = dict(enumerate(generations))
        choices = [
            self._build_choice(index, self._build_content(generation), generation.tokens or ())
            | _build_finish_fields(generation)
            for index, generation in self._finished_generations.items()
        ]
        return self._common_fields | {
            "object": self._object_type,
            "choices": choices,
            "usage": self._build_usage(),
        }

    def build_chunk_events(self, output_index: int, chunk: Chunk) -> Iterator[ServerSentEvent]:
        yield self._build_chunk_event(
            self._build_choice(output_index, self._build_delta(chunk), chunk.tokens)
        )
        if chunk.generation is not None:
            self._finished_generations[output_index] = chunk.generation
            # Some clients ignore the text of a chunk with a finish_reason, so send that separately.
            yield self._build_chunk_event(
                self._build_choice(output_index, self._build_delta(None), ())
                | _build_finish_fields(chunk.generation)
            )

    def build_final_events(self) -> Iterator[ServerSentEvent]:
        if self._include_stream_usage:
            yield self._build_chunk_event(usage=self._build_usage())
        yield ServerSentEvent("[DONE]")

    def build_error_event(self, error: ApiError) -> ServerSentEvent:
        return ServerSentEvent(error.body)

    def _build_chunk_event(self, *choices: JsonDict, **extra_fields: JsonDict) -> ServerSentEvent:
        return ServerSentEvent(
            self._common_fields
            | {"object": self._chunk_object_type, "choices": list(choices), **extra_fields}
        )

    def _build_usage(self) -> JsonDict:
        generations = [
            self._finished_generations[index] for index in sorted(self._finished_generations)
        ]
        choices_by_prompt = [
            generations[start : start + self._choices_per_prompt]
            for start in range(0, len(generations), self._choices_per_prompt)
        ]
        prompt_token_count = sum(choices[0].input_token_count for choices in choices_by_prompt)
        # The first choice to start evaluates the prompt, and the others copy its KV cache.
        cached_token_count = sum(
            min(generation.cached_token_count for generation in choices)
            for choices in choices_by_prompt
        )
        completion_token_count = sum(generation.generated_token_count for generation in generations)
        reasoning_token_count = sum(generation.reasoning_token_count for generation in generations)
        return {
            "prompt_tokens": prompt_token_count,
            "completion_tokens": completion_token_count,
            "total_tokens": prompt_token_count + completion_token_count,
            "prompt_tokens_details": {"cached_tokens": cached_token_count},
            "completion_tokens_details": {"reasoning_tokens": reasoning_token_count},
        }

    def _build_choice(self, index: int, content: JsonDict, tokens: Sequence[Token]) -> JsonDict:
        logprobs = self._build_logprobs(index, tokens) if self._has_logprobs else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": None}

    def _build_content(self, generation: Generation) -> JsonDict:
        raise NotImplementedError

    def _build_delta(self, chunk: Chunk | None) -> JsonDict:
        raise NotImplementedError

    def _build_logprobs(self, index: int, tokens: Sequence[Token]) -> JsonDict:
        raise NotImplementedError


class ChatResponseBuilder(_ChoiceResponseBuilder):
    _id_prefix = "chatcmpl-"
    _object_type = "chat.completion"
    _chunk_object_type = "chat.completion.chunk"

    def __init__(self, model: str, body: GenerationBody) -> None:
        super().__init__(model, body)
        self._started_indices: set[int] = set()

    def build_chunk_events(self, output_index: int, chunk: Chunk) -> Iterator[ServerSentEvent]:
        if output_index not in self._started_indices:
            self._started_indices.add(output_index)
            # Start with an empty chunk: OpenAI's client duplicates the first chunk's logprobs.
            yield self._build_chunk_event(
                self._build_choice(output_index, {"delta": {"role": "assistant"}}, ())
            )
        yield from super().build_chunk_events(output_index, chunk)

    def _build_content(self, generation: Generation) -> JsonDict:
        message = generation.message | {"refusal": None}
        if generation.reasoning:
            message["reasoning_content"] = generation.reasoning
        return {"message": message}

    def _build_delta(self, chunk: Chunk | None) -> JsonDict:
        if chunk is None:
            return {"delta": {}}
        parts = {
            "content": chunk.text,
            "reasoning_content": chunk.reasoning,
            "tool_calls": [_serialize_tool_call_delta(call) for call in chunk.tool_calls],
        }
        return {"delta": {key: part for key, part in parts.items() if part}}

    def _build_logprobs(self, index: int, tokens: Sequence[Token]) -> JsonDict:
        return {"content": serialize_logprobs(tokens), "refusal": None}


def serialize_logprobs(tokens: Sequence[Token]) -> list[JsonDict]:
    return [
        _serialize_token(token) | {"top_logprobs": list(map(_serialize_token, token.top))}
        for token in tokens
    ]


def _serialize_token(token: Token) -> JsonDict:
    return {"token": token.text, "logprob": _clamp_logprob(token), "bytes": list(token.bytes)}


def _serialize_tool_call_delta(call: ToolCallDelta) -> JsonDict:
    if call.id is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


class CompletionResponseBuilder(_ChoiceResponseBuilder):
    _id_prefix = "cmpl-"
    _object_type = "text_completion"
    _chunk_object_type = "text_completion"

    def __init__(self, model: str, body: GenerationBody) -> None:
        super().__init__(model, body)
        self._text_lengths: Counter[int] = Counter()

    def _build_content(self, generation: Generation) -> JsonDict:
        return self._build_text_fields(generation)

    def _build_delta(self, chunk: Chunk | None) -> JsonDict:
        return {"text": ""} if chunk is None else self._build_text_fields(chunk)

    def _build_text_fields(self, source: Generation | Chunk) -> JsonDict:
        reasoning_fields = {"reasoning_content": source.reasoning} if source.reasoning else {}
        return {"text": source.text, **reasoning_fields}

    def _build_logprobs(self, index: int, tokens: Sequence[Token]) -> JsonDict:
        offsets = []
        for token in tokens:
            offsets.append(self._text_lengths[index])
            self._text_lengths[index] += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [_clamp_logprob(token) for token in tokens],
            "top_logprobs": [
                {candidate.text: _clamp_logprob(candidate) for candidate in token.top}
                for token in tokens
            ],
            "text_offset": offsets,
        }
