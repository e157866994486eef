"""Serialization of a generation as a Responses API response or event stream."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence

from constrain import Chunk, Generation, ToolCallDelta
from constrain_server.errors import ApiError
from constrain_server.replies import (
    JsonDict,
    ServerSentEvent,
    build_extension_fields,
    has_reached_token_limit,
)
from constrain_server.responses import items
from constrain_server.responses.body import ResponsesBody, convert_input_items
from constrain_server.responses.store import ResponseStore

_ECHOED_PARAMETERS = {
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
    "truncation",
}


class ResponsesApiBuilder:
    """The `ResponseBuilder` of `/v1/responses`. It also stores the finished response."""

    def __init__(self, model: str, body: ResponsesBody, store: ResponseStore) -> None:
        previous_messages = store.get_conversation(body.previous_response_id)
        self._conversation = previous_messages + convert_input_items(body.input, store)
        self.chat_body = body.to_chat_body(self._conversation)
        self._store = store if body.store else None
        # The ID grants access to the stored conversation, so it must be unguessable.
        self._id = f"resp_{secrets.token_hex(24)}"
        self._common_fields = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "incomplete_details": None,
            **body.model_dump(include=_ECHOED_PARAMETERS),
        }
        self._reasoning_kind = (
            items.REASONING_SUMMARY_KIND if body.reasoning.summary else items.REASONING_KIND
        )
        self._output_items: list[items.OutputItem] = []
        self._text_items: dict[items.TextItemKind, items.TextItem] = {}
        self._call_items: dict[int, items.FunctionCallItem] = {}
        self._sequence_numbers = itertools.count()
        self._has_started = False

    def build_response(self, generations: Sequence[Generation]) -> JsonDict:
        (generation,) = generations
        calls = tuple(
            ToolCallDelta(index, call["id"], **call["function"])
            for index, call in enumerate(generation.message.get("tool_calls", ()))
        )
        reasoning = generation.reasoning or ""
        chunk = Chunk(generation.text, generation.tokens or (), None, reasoning, generation, calls)
        *_, final_event = self._emit_events(chunk)
        response: JsonDict = final_event["response"]
        return response

    def build_chunk_events(self, output_index: int, chunk: Chunk) -> Iterator[ServerSentEvent]:
        return map(self._create_numbered_event, self._emit_events(chunk))

    def build_final_events(self) -> Iterator[ServerSentEvent]:
        return iter(())

    def build_error_event(self, error: ApiError) -> ServerSentEvent:
        # The protocol specifies top-level fields, but OpenAI's client raises only on "error".
        fields = {"code": error.code, "message": str(error), "param": error.param}
        return self._create_numbered_event({"type": "error", **fields, **error.body})

    def _create_numbered_event(self, event: JsonDict) -> ServerSentEvent:
        return ServerSentEvent(
            event | {"sequence_number": next(self._sequence_numbers)}, event["type"]
        )

    def _emit_events(self, chunk: Chunk) -> Iterator[JsonDict]:
        if not self._has_started:
            self._has_started = True
            for name in ("response.created", "response.in_progress"):
                yield {"type": name, "response": self._serialize_response("in_progress")}
        generation = chunk.generation
        if chunk.reasoning:
            yield from self._ensure_text_item(self._reasoning_kind)
            yield self._text_items[self._reasoning_kind].append_text(chunk.reasoning)
        if chunk.text or (generation is not None and not (self._call_items or chunk.tool_calls)):
            yield from self._ensure_text_item(items.ANSWER_KIND)
            tokens = chunk.tokens if self.chat_body.has_logprobs else ()
            yield self._text_items[items.ANSWER_KIND].append_text(chunk.text, tokens)
        for delta in chunk.tool_calls:
            yield from self._append_tool_call_delta(delta)
        if generation is not None:
            yield from self._emit_finish_events(generation)

    def _ensure_text_item(self, kind: items.TextItemKind) -> Iterator[JsonDict]:
        if kind not in self._text_items:
            self._text_items[kind] = items.TextItem(len(self._output_items), kind)
            yield from self._start_item(self._text_items[kind])

    def _append_tool_call_delta(self, delta: ToolCallDelta) -> Iterator[JsonDict]:
        if delta.id is not None and delta.name is not None:
            self._call_items[delta.index] = items.FunctionCallItem(
                len(self._output_items), delta.id, delta.name
            )
            yield from self._start_item(self._call_items[delta.index])
        yield self._call_items[delta.index].append_arguments(delta.arguments)

    def _start_item(self, item: items.OutputItem) -> Iterator[JsonDict]:
        # Only the reasoning item is completed here. An answer or a tool call stays open, because a
        # distortion can still be detected in it.
        if (reasoning_item := self._text_items.get(self._reasoning_kind)) in self._output_items:
            yield from _end_open_items([reasoning_item], "completed")
        self._output_items.append(item)
        yield from item.emit_start_events()

    def _emit_finish_events(self, generation: Generation) -> Iterator[JsonDict]:
        status = "incomplete" if has_reached_token_limit(generation) else "completed"
        yield from _end_open_items(self._output_items, status)
        response = (
            self._serialize_response(status)
            | {"usage": _build_usage(generation)}
            | build_extension_fields(generation)
        )
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._store is not None:
            self._store.add_response(response, [*self._conversation, generation.message])
        yield {"type": f"response.{status}", "response": response}

    def _serialize_response(self, status: str) -> JsonDict:
        return self._common_fields | {
            "status": status,
            "output": [item.to_json() for item in self._output_items],
        }


def _end_open_items(
    output_items: Iterable[items.OutputItem | None], status: str
) -> Iterator[JsonDict]:
    for item in output_items:
        if item is not None and item.is_open:
            yield from item.emit_end_events(status)


def _build_usage(generation: Generation) -> JsonDict:
    input_token_count = generation.input_token_count
    output_token_count = generation.generated_token_count
    cache_details = {"cached_tokens": generation.cached_token_count, "cache_write_tokens": 0}
    return {
        "input_tokens": input_token_count,
        "input_tokens_details": cache_details,
        "output_tokens": output_token_count,
        "output_tokens_details": {"reasoning_tokens": generation.reasoning_token_count},
        "total_tokens": input_token_count + output_token_count,
    }
