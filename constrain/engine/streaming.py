"""Incremental conversion of an output to stream chunks of complete characters."""

import codecs

from constrain.decoding.logprobs import describe_token
from constrain.engine.generation_task import GenerationTask, OutputSnapshot
from constrain.engine.output_processor import ToolCallIds
from constrain.matchers.base import RawToolCall, strip_partial_marker
from constrain.results import Chunk, Generation, Token, ToolCallDelta


class _DeltaDecoder:
    """Decodes the newly appended bytes of a growing UTF-8 text."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._consumed_byte_count = 0

    def decode_delta(self, data: bytes, is_final: bool) -> str:
        new_bytes = data[self._consumed_byte_count :]
        self._consumed_byte_count += len(new_bytes)
        return self._decoder.decode(new_bytes, is_final)


class OutputStreamer:
    """One consumer's read position in an output. A slow consumer receives longer chunks."""

    def __init__(self, task: GenerationTask, call_ids: ToolCallIds) -> None:
        self._task = task
        self._call_ids = call_ids
        self._stop_strings = [stop.encode() for stop in task.options.stop]
        self._last_snapshot = OutputSnapshot()
        self._answer_decoder = _DeltaDecoder()
        self._reasoning_decoder = _DeltaDecoder()
        self._argument_decoders: list[_DeltaDecoder] = []
        self._partial_parser = task.cursor.reply.constraint.create_partial_parser()
        self._emitted_token_count = 0

    def has_pending_delta(self) -> bool:
        return self._task.is_done or self._task.snapshot != self._last_snapshot

    def read_chunk(self) -> Chunk | None:
        """Return the output since the previous chunk, or None if it has no complete character."""
        chunk = self._create_chunk(None)
        return chunk if chunk.text or chunk.reasoning or chunk.tool_calls else None

    def read_final_chunk(self, generation: Generation) -> Chunk:
        return self._create_chunk(generation)

    def _create_chunk(self, generation: Generation | None) -> Chunk:
        is_final = generation is not None
        snapshot = self._last_snapshot = self._task.snapshot
        answer = (
            snapshot.answer
            if is_final
            else strip_partial_marker(snapshot.answer, self._stop_strings)
        )
        text = self._answer_decoder.decode_delta(answer, is_final)
        reasoning = self._reasoning_decoder.decode_delta(snapshot.reasoning, is_final)
        calls = self._read_call_deltas(snapshot.calls, is_final)
        has_delta = text or reasoning or calls or is_final
        tokens = self._read_new_tokens(snapshot.token_count) if has_delta else ()
        partial_value = (
            self._partial_parser.feed_text(text, is_final) if self._partial_parser else None
        )
        return Chunk(text, tokens, partial_value, reasoning, generation, calls)

    def _read_call_deltas(
        self, calls: tuple[RawToolCall, ...], is_final: bool
    ) -> tuple[ToolCallDelta, ...]:
        deltas = []
        for index, call in enumerate(calls):
            is_new = index == len(self._argument_decoders)
            if is_new:
                self._argument_decoders.append(_DeltaDecoder())
            arguments = self._argument_decoders[index].decode_delta(call.arguments, is_final)
            if is_new:
                call_id = self._call_ids[index]
                deltas.append(ToolCallDelta(index, call_id, call.name, arguments))
            elif arguments:
                deltas.append(ToolCallDelta(index, None, None, arguments))
        return tuple(deltas)

    def _read_new_tokens(self, token_count: int) -> tuple[Token, ...]:
        new_token_slice = slice(self._emitted_token_count, token_count)
        self._emitted_token_count = token_count
        if self._task.options.logprobs is not None:
            return tuple(self._task.sampler.token_logprobs[new_token_slice])
        cursor = self._task.cursor
        return tuple(
            describe_token(cursor.vocabulary, token) for token in cursor.tokens[new_token_slice]
        )
