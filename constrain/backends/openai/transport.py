"""Sends the requests of one output, and performs the steps that recover from errors."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from typing import Any
from weakref import WeakKeyDictionary

import openai

from constrain.activation import context, threads
from constrain.backends.openai import recovery
from constrain.backends.openai.request_builder import FinalRequest, RequestSequence
from constrain.backends.openai.schemas import Json
from constrain.backends.openai.server import Client

_rejected_fields = WeakKeyDictionary[Client, dict[str, set[str]]]()
"""The added fields that each model has rejected, so that later requests omit them."""


def _get_next_request(requests: RequestSequence, response: Any) -> Json | FinalRequest:
    """Send `response` to `requests`, and return the next request body or the final request."""
    try:
        return requests.send(response)
    except StopIteration as stop:
        final_request: FinalRequest = stop.value
        return final_request


class Transport:
    """The sender of the requests for one output.

    Args:
        client: The sync or async client.
        url: The route of the preliminary requests.
        user_fields: The request fields that the caller passed.
        request_options: The HTTP options of the preliminary requests.
        retries: Set to retry transient errors, in addition to the client's own retries.
    """

    def __init__(
        self,
        client: Client,
        url: str,
        user_fields: Json,
        request_options: Any,
        retries: recovery.RetrySettings | None = None,
    ) -> None:
        self._client = client
        self._url = url
        self._user_fields = user_fields
        self._request_options = request_options
        self._retries = retries

    def _create_steps(self, body: Json) -> recovery.Steps:
        # The fields that a model accepts can depend on its reasoning effort.
        key = f"{self._client.base_url} {body.get('model')} {body.get('reasoning_effort')}"
        rejected_fields = _rejected_fields.setdefault(self._client, {}).setdefault(key, set())
        return recovery.send_with_recovery(body, self._user_fields, rejected_fields, self._retries)

    def _post_preliminary(self, body: Json) -> Any:
        with context.ActivationOverride(()):
            return self._client.post(
                self._url, body=body, cast_to=object, options=self._request_options
            )

    async def _post_preliminary_async(self, body: Json) -> Any:
        with context.ActivationOverride(()):
            return await self._post_preliminary(body)

    def send_requests(
        self, requests: RequestSequence, post_final: Callable[[FinalRequest], Any]
    ) -> Any:
        """Post each body that `requests` yields, and return the response of `post_final`."""
        response = None
        while not isinstance(request := _get_next_request(requests, response), FinalRequest):
            response = self._send_body(request, self._post_preliminary)
        return self._send_body(request.body, lambda body: post_final(request._replace(body=body)))

    async def send_requests_async(
        self, requests: RequestSequence, post_final: Callable[[FinalRequest], Awaitable[Any]]
    ) -> Any:
        response = None
        # Serializing a grammar can be slow, so it must not run on the event loop.
        while not isinstance(
            request := await threads.run_in_dedicated_thread(_get_next_request, requests, response),
            FinalRequest,
        ):
            response = await self._send_body_async(request, self._post_preliminary_async)
        return await self._send_body_async(
            request.body, lambda body: post_final(request._replace(body=body))
        )

    def _wait_for_retry(self, delay: float) -> None:
        assert self._retries is not None
        if self._retries.cancel_event.wait(delay):
            raise CancelledError

    def _send_body(self, body: Json, post: Callable[[Json], Any]) -> Any:
        steps = self._create_steps(body)
        resume = functools.partial(steps.send, None)
        while True:
            try:
                step = resume()
            except StopIteration as stop:
                return stop.value
            try:
                if isinstance(step, dict):
                    result = post(step)
                else:
                    self._wait_for_retry(step)
                    result = None
                resume = functools.partial(steps.send, result)
            except openai.APIError as error:
                resume = functools.partial(steps.throw, error)

    async def _send_body_async(self, body: Json, post: Callable[[Json], Awaitable[Any]]) -> Any:
        steps = self._create_steps(body)
        resume = functools.partial(steps.send, None)
        while True:
            try:
                step = resume()
            except StopIteration as stop:
                return stop.value
            try:
                result = await (post(step) if isinstance(step, dict) else asyncio.sleep(step))
                resume = functools.partial(steps.send, result)
            except openai.APIError as error:
                resume = functools.partial(steps.throw, error)
