"""One output of `generate` and its kin, from a server."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from typing import Any

import openai

from constrain.activation import context, threads
from constrain.backends.openai import request_builder, server, transport
from constrain.backends.openai.driver import RemoteTask
from constrain.backends.openai.parameters import serialize_options
from constrain.backends.openai.protocol import ResponseToken, parse_response_chunk
from constrain.backends.openai.response_parser import ResponseAccumulator, ResponseExpectations
from constrain.backends.openai.schemas import Json
from constrain.chat.messages import Messages
from constrain.constraints.base import Constraint
from constrain.constraints.tools import ToolsConstraint
from constrain.decoding.options import Dialect, Options
from constrain.engine.output_processor import create_empty_failure
from constrain.engine.request import BaseOutput
from constrain.errors import InvalidOption
from constrain.results import Chunk, Generation, Producer

_ROUTE = "/chat/completions"


@dataclasses.dataclass(frozen=True)
class RemoteTarget:
    client: server.Client
    model: str | None
    dialect: Dialect | None
    extra_body: Mapping[str, Any]
    enable_rate_limit_retry: bool = False

    @property
    def has_model_and_dialect(self) -> bool:
        return self.model is not None and self.dialect is not None

    def require_sync_client(self) -> openai.OpenAI:
        if isinstance(self.client, openai.AsyncOpenAI):
            raise InvalidOption(
                "an AsyncOpenAI belongs to an event loop; use the async form of this call, "
                "or an OpenAI client"
            )
        return self.client


class RemoteOutput(BaseOutput):
    def __init__(
        self, target: RemoteTarget, constraint: Constraint, messages: Messages, options: Options
    ) -> None:
        self._target = target
        self._constraint = constraint
        self._messages = messages
        self._options = options
        self._reading = ResponseAccumulator(constraint, options, ResponseExpectations())
        self._has_shown_text = False
        self._error: Exception | None = None
        answer = (
            constraint.answer_constraint if isinstance(constraint, ToolsConstraint) else constraint
        )
        self._partial = answer.create_partial_parser()

    def _requests(
        self, listing: server.ServerModelList, is_streamed: bool
    ) -> request_builder.RequestSequence:
        model = listing.resolve_model(self._target.model)
        dialect = self._target.dialect or listing.detect_dialect(model)
        body = {
            "model": model,
            "messages": self._messages,
            **serialize_options(self._options, dialect),
        }
        if dialect == "constrain":
            # As on a local model, the prompt is the caller's.
            body["show_schema"] = False
        if is_streamed:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        body = request_builder.merge_bodies(body, dict(self._target.extra_body))
        return request_builder.create_request_sequence(
            body, self._constraint, self._options, dialect, "chat"
        )

    def _arguments(self, last: request_builder.FinalRequest) -> Json:
        self._reading = ResponseAccumulator(self._constraint, self._options, last.expectations)
        fields = dict(last.body)
        own = {name: fields.pop(name) for name in ("model", "messages", "stream") if name in fields}
        return own | {"extra_body": fields}

    def validate_request(self) -> None:
        """Raise what the server's dialect cannot take, and send no prompt."""
        listing = server.fetch_model_list(self._target.require_sync_client())
        next(self._requests(listing, is_streamed=False), None)

    def _send(self, is_streamed: bool) -> Any:
        client = self._target.require_sync_client()
        listing = (
            server.EMPTY_MODEL_LIST
            if self._target.has_model_and_dialect
            else server.fetch_model_list(client)
        )
        last = transport.send_preliminary_requests(
            self._requests(listing, is_streamed), client, _ROUTE, {}
        )
        with context.ActivationOverride(()):
            return client.chat.completions.create(**self._arguments(last))

    async def _send_async(self, client: openai.AsyncOpenAI, is_streamed: bool) -> Any:
        listing = (
            server.EMPTY_MODEL_LIST
            if self._target.has_model_and_dialect
            else await server.fetch_model_list_async(client)
        )
        last = await transport.send_preliminary_requests_async(
            self._requests(listing, is_streamed), client, _ROUTE, {}
        )
        with context.ActivationOverride(()):
            return await client.chat.completions.create(**self._arguments(last))

    @contextlib.contextmanager
    def _keeping_own_errors(self) -> Iterator[None]:
        """They belong to the `result`. All others are the client's, and pass."""
        try:
            yield
        except openai.APIError as error:
            self._error = self._reading.convert_server_error(error.body)
            if self._error is None:
                raise

    def run(self) -> None:
        with self._keeping_own_errors():
            send = functools.partial(self._send, is_streamed=False)
            self._take(
                transport.retry_on_rate_limit(send)
                if self._target.enable_rate_limit_retry
                else send()
            )

    async def run_async(self) -> None:
        client = self._target.client
        if isinstance(client, openai.OpenAI):
            await threads.run_in_dedicated_thread(self.run)
            return
        with self._keeping_own_errors():
            self._take(await self._send_async(client, is_streamed=False))

    def run_as_job(self) -> Generator[Any, None, Generation]:
        task = RemoteTask(self)
        yield task
        if isinstance(task.error, Exception):
            return create_empty_failure(task.error, Producer())
        return self._get_result_or_failure()

    def get_result(self) -> Generation:
        if self._error is not None:
            raise self._error
        return next(iter(self._reading.get_results().values()))

    def create_failure(self, error: Exception) -> Generation:
        return self._reading.create_failure(error)

    @property
    def tokens(self) -> list[ResponseToken]:
        return self._reading.tokens

    def iter_chunks(self) -> Generator[Chunk]:
        with self._keeping_own_errors(), self._send(is_streamed=True) as pieces:
            for piece in pieces:
                yield from self._news(self._take(piece))
        yield self._last_chunk()

    async def iter_chunks_async(self) -> AsyncGenerator[Chunk]:
        client = self._target.client
        if isinstance(client, openai.OpenAI):
            chunks = threads.iterate_in_thread(self.iter_chunks(), close_on_exit=True)
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
            return
        with self._keeping_own_errors():
            async with await self._send_async(client, is_streamed=True) as pieces:
                async for piece in pieces:
                    for chunk in self._news(self._take(piece)):
                        yield chunk
        yield await threads.run_in_dedicated_thread(self._last_chunk)

    def _take(self, sent: object) -> list[Chunk]:
        plain = sent.to_dict(warnings=False) if isinstance(sent, openai.BaseModel) else sent
        return self._reading.add_chunk(parse_response_chunk(plain))

    def _news(self, chunks: list[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            text = "" if self._reading.has_scalar_wrapper else chunk.text
            self._has_shown_text |= bool(text)
            if text or chunk.reasoning or chunk.tool_calls:
                yield dataclasses.replace(chunk, text=text, partial=self._partial_after(text))

    def _partial_after(self, text: str, is_last: bool = False) -> Any:
        try:
            return self._partial.feed_text(text, is_last) if self._partial else None
        except ValueError, RecursionError:
            # The text has left the constraint. Unless calls follow, the last chunk raises.
            self._partial = None
            return None

    def _last_chunk(self) -> Chunk:
        generation = self.get_result()
        text = "" if self._has_shown_text else generation.text
        return Chunk(text, (), self._partial_after(text, is_last=True), "", generation)
