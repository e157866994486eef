"""Execution of one generation request, from its parsed body to the end of its response."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Awaitable, Coroutine, Iterable, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

import constrain
from constrain_server import errors
from constrain_server.bodies import GenerationBody
from constrain_server.constraints import compile_requested_constraint
from constrain_server.metrics import Metrics
from constrain_server.replies import ResponseBuilder, ServerSentEvent

type ChunkStream = AsyncGenerator[constrain.Chunk]

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


@contextlib.asynccontextmanager
async def _cancel_on_exit(tasks: Iterable[asyncio.Future[Any]]) -> AsyncGenerator[None]:
    """Cancel and await all `tasks` when the context exits, with or without an exception."""
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def run_until_disconnect(coroutine: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run `coroutine`, and cancel it if the client disconnects.

    The request body must already be consumed, so that `receive` can only return `http.disconnect`.
    """
    handler_task = asyncio.create_task(coroutine)
    tasks: list[asyncio.Future[Any]] = [handler_task, asyncio.ensure_future(receive())]
    async with _cancel_on_exit(tasks):
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    if not handler_task.cancelled():
        handler_task.result()


async def _merge_streams(
    streams: Sequence[ChunkStream],
) -> AsyncGenerator[tuple[int, constrain.Chunk]]:
    """Yield `(stream index, chunk)` pairs from `streams` as the chunks arrive.

    If any stream fails before its first chunk, the error is raised before anything is yielded.
    """
    pending_reads = {
        asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)
    }
    async with contextlib.AsyncExitStack() as stack:
        for stream in streams:
            stack.push_async_callback(stream.aclose)
        await stack.enter_async_context(_cancel_on_exit(pending_reads))
        await asyncio.gather(*pending_reads)
        while pending_reads:
            completed_reads, _ = await asyncio.wait(
                pending_reads, return_when=asyncio.FIRST_COMPLETED
            )
            for task in sorted(completed_reads, key=pending_reads.__getitem__):
                index = pending_reads.pop(task)
                chunk = task.result()
                if chunk.generation is None:
                    pending_reads[asyncio.ensure_future(anext(streams[index]))] = index
                yield index, chunk


async def _await_allowing_truncation(
    pending_generation: Awaitable[constrain.Generation],
) -> constrain.Generation:
    """Await `pending_generation`, and return its partial output if it raises `OutOfTokens`.

    OpenAI clients expect truncated text with a `finish_reason`, not an error.
    """
    try:
        return await pending_generation
    except constrain.OutOfTokens as error:
        return error.generation


async def _stream_allowing_truncation(stream: ChunkStream) -> ChunkStream:
    """Yield the chunks of `stream`, converting `OutOfTokens` to a final chunk."""
    sent_text_length = 0
    sent_reasoning_length = 0
    try:
        async with contextlib.aclosing(stream):
            async for chunk in stream:
                sent_text_length += len(chunk.text)
                sent_reasoning_length += len(chunk.reasoning)
                yield chunk
    except constrain.OutOfTokens as error:
        truncated = error.generation
        yield constrain.Chunk(
            truncated.text[sent_text_length:],
            (),
            None,
            (truncated.reasoning or "")[sent_reasoning_length:],
            truncated,
        )


class GenerationRequestHandler:
    def __init__(
        self,
        llm: constrain.LLM,
        body: GenerationBody,
        response_builder: ResponseBuilder,
        metrics: Metrics,
    ) -> None:
        self._llm = llm
        self._body = body
        self._response_builder = response_builder
        self._metrics = metrics
        self._is_streaming = False

    async def send_response(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._generate_and_send(scope, receive, send)
        except Exception as error:
            api_error = errors.convert_exception(error)
            if not self._is_streaming:
                raise api_error from None
            self._metrics.record_error(api_error)
            # The status is already sent. OpenAI's clients raise an exception on an error event.
            await _send_events(
                send, [self._response_builder.build_error_event(api_error)], is_last=True
            )

    async def _generate_and_send(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self._body
        requested_constraint = await asyncio.to_thread(compile_requested_constraint, body)
        constraint = requested_constraint.constraint
        if body.max_reasoning_tokens is not None:
            constraint = constrain.as_constraint(
                constraint, max_reasoning_tokens=body.max_reasoning_tokens
            )
        options_by_choice = [
            body.build_options(index, requested_constraint) for index in range(body.n)
        ]
        calls = [
            (prompt, options) for prompt in body.get_prompts() for options in options_by_choice
        ]
        if body.stream:
            streams = [
                _stream_allowing_truncation(
                    constrain.astream(self._llm, constraint, prompt, **options)
                )
                for prompt, options in calls
            ]
            await self._send_stream(streams, send)
            return
        tasks = [
            asyncio.create_task(
                _await_allowing_truncation(
                    constrain.agenerate(self._llm, constraint, prompt, **options)
                )
            )
            for prompt, options in calls
        ]
        async with _cancel_on_exit(tasks):
            generations = await asyncio.gather(*tasks)
        self._metrics.record_generations(generations)
        content = json.dumps(self._response_builder.build_response(generations))
        await Response(content, media_type="application/json")(scope, receive, send)

    async def _send_stream(self, streams: list[ChunkStream], send: Send) -> None:
        async with contextlib.aclosing(_merge_streams(streams)) as chunks:
            async for index, chunk in chunks:
                # Send the status with the first chunk, so that an earlier error can be a 400.
                if not self._is_streaming:
                    await send(
                        {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                    )
                    self._is_streaming = True
                if chunk.generation is not None:
                    self._metrics.record_generations([chunk.generation])
                await _send_events(send, self._response_builder.build_chunk_events(index, chunk))
        await _send_events(send, self._response_builder.build_final_events(), is_last=True)


async def _send_events(
    send: Send, events: Iterable[ServerSentEvent], is_last: bool = False
) -> None:
    text = ""
    for data, name in events:
        if name is not None:
            text += f"event: {name}\n"
        # Escape non-ASCII characters, because some clients treat U+2028 as a line break.
        text += f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
    await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
