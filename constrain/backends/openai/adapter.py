"""The adapter that applies activations to the requests of an `openai` client."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import openai

from constrain.activation import threads
from constrain.activation.activation import Activation
from constrain.activation.dispatcher import Dispatcher
from constrain.activation.patches import AnyCallable, Patch, PatchSet
from constrain.backends.adapter import RemoteAdapter
from constrain.backends.openai import constraint_serialization, internals, routes, server
from constrain.backends.openai.intercepted_request import (
    InterceptedRequestBody,
    create_activation_requests,
)
from constrain.backends.openai.request_builder import FinalRequest, RequestSequence
from constrain.backends.openai.schemas import Json
from constrain.backends.openai.transport import Transport
from constrain.constraints.base import Constraint
from constrain.decoding.protocols import Host
from constrain.errors import UnsupportedModel
from constrain.matchers.vocabulary import Vocabulary

_NO_LOGITS_MESSAGE = (
    "this function requires the model's vocabulary and logits, which a remote server does not "
    "expose; use a local model"
)

_dispatchers = WeakKeyDictionary[server.Client, Dispatcher]()


class ClientAdapter(RemoteAdapter):
    name = "an openai client"

    def supports(self, llm: Any) -> bool:
        return isinstance(llm, server.Client)

    def validate_constraint(self, constraint: Constraint) -> None:
        constraint_serialization.validate_remote_constraint(constraint)

    def vocabulary(self, llm: Any, tokenizer: Any) -> Vocabulary:
        raise UnsupportedModel(_NO_LOGITS_MESSAGE)

    def host(self, llm: Any, tokenizer: Any) -> Host:
        raise UnsupportedModel(_NO_LOGITS_MESSAGE)

    def install(self, llm: Any, dispatcher: Dispatcher) -> Callable[[], None]:
        """Patch the client classes, and return the function that removes the patches.

        Patching only `llm` would miss the copies that `with_options` has already created.
        """
        lease = _PATCHES.hold()
        _dispatchers[llm] = dispatcher

        def uninstall_hooks() -> None:
            for client in [key for key, value in _dispatchers.items() if value is dispatcher]:
                del _dispatchers[client]
            lease.release()

        return uninstall_hooks


def _find_activation(client: server.Client) -> Activation | None:
    """Return the activation that constrains `client` or the client that it was copied from."""
    if client in _dispatchers and (activation := _dispatchers[client].current()):
        return activation
    for original_client, dispatcher in list(_dispatchers.items()):
        activation = (
            dispatcher.current() if internals.has_same_connection(original_client, client) else None
        )
        # The clients of two wrappers can share a connection without being copies.
        if activation is not None and activation.model_targets[0].llm is original_client:
            return activation
    return None


def _copy_client(original_copy: AnyCallable, client: server.Client, /, **kwargs: Any) -> Any:
    """Copy `client`, and keep its activation on the copy even if the base URL differs."""
    client_copy = original_copy(client, **kwargs)
    if client in _dispatchers and _dispatchers[client].current() is not None:
        _dispatchers[client_copy] = _dispatchers[client]
    return client_copy


def _get_request_body(options: Any) -> Json:
    """Return the JSON body in `options`, including `extra_body` and without omitted fields."""
    fields = {**options.json_data, **(options.extra_json or {})}
    return {key: value for key, value in fields.items() if not isinstance(value, openai.Omit)}


def _find_request_activation(client: server.Client, options: Any) -> Activation | None:
    """Return the activation for the request `options`. Raise if the request would bypass it."""
    activation = _find_activation(client) if routes.is_generation_request(options) else None
    if activation is not None:
        routes.validate_route(options)
    return activation


def _prepare_requests(
    activation: Activation, client: server.Client, options: Any, model_list: server.ServerModelList
) -> tuple[RequestSequence, Transport]:
    """Return the request sequence, and a transport with the caller's HTTP options."""
    body = _get_request_body(options)
    route = routes.get_route(options)
    assert route is not None
    requests, user_fields = create_activation_requests(
        activation, body, activation.dialect or model_list.detect_dialect(body.get("model")), route
    )
    request_options = {name: getattr(options, name) for name in ("params", "timeout", "security")}
    headers = (options.headers or {}).items()
    # An x-stainless header can make the client return the response unparsed.
    request_options["headers"] = {
        name: value for name, value in headers if "x-stainless" not in name.lower()
    }
    return requests, Transport(client, options.url, user_fields, request_options)


def _replace_request_body(activation: Activation, options: Any, final_request: FinalRequest) -> Any:
    """Return a copy of `options` whose body is that of `final_request`."""
    body = InterceptedRequestBody(activation, _get_request_body(options), final_request)
    return options.model_copy(update={"json_data": body, "extra_json": None})


@contextlib.contextmanager
def _convert_server_errors(body: InterceptedRequestBody) -> Iterator[None]:
    """Re-raise an error of the constrain server as the corresponding `ConstrainError`."""
    try:
        yield
    except openai.APIStatusError as error:
        converted_error = body.accumulator.convert_server_error(error.body)
        if converted_error is None:
            raise
        raise converted_error from None


def _intercept_request(
    original_request: AnyCallable, client: Any, /, cast_to: Any, options: Any, **kwargs: Any
) -> Any:
    """Send a client request, adding the constraint if an activation applies to it."""
    activation = _find_request_activation(client, options)
    if activation is None:
        return original_request(client, cast_to, options, **kwargs)
    model_list = server.EMPTY_MODEL_LIST if activation.dialect else server.fetch_model_list(client)
    requests, transport = _prepare_requests(activation, client, options, model_list)

    def post_final(final_request: FinalRequest) -> Any:
        final_options = _replace_request_body(activation, options, final_request)
        with _convert_server_errors(final_options.json_data):
            return original_request(client, cast_to, final_options, **kwargs)

    return transport.send_requests(requests, post_final)


def _intercept_response(original_process: AnyCallable, client: Any, /, **kwargs: Any) -> Any:
    """Validate the response to an intercepted request before the client parses it."""
    body = kwargs["options"].json_data
    response = kwargs["response"]
    if isinstance(body, InterceptedRequestBody) and kwargs["stream"]:
        original_iter_bytes = response.iter_bytes
        response.iter_bytes = lambda *read_args, **read_kwargs: _validate_stream(
            original_iter_bytes(*read_args, **read_kwargs), body
        )
    elif isinstance(body, InterceptedRequestBody):
        internals.replace_content(response, body.process_response(response.read()))
    return original_process(client, **kwargs)


def _validate_stream(byte_chunks: Iterator[bytes], body: InterceptedRequestBody) -> Iterator[bytes]:
    for data in byte_chunks:
        yield from body.process_stream_data(data)
    yield from body.finish_stream()


async def _intercept_request_async(
    original_request: AnyCallable, client: Any, /, cast_to: Any, options: Any, **kwargs: Any
) -> Any:
    activation = _find_request_activation(client, options)
    if activation is None:
        return await original_request(client, cast_to, options, **kwargs)
    model_list = (
        server.EMPTY_MODEL_LIST
        if activation.dialect
        else await server.fetch_model_list_async(client)
    )
    requests, transport = await threads.run_in_dedicated_thread(
        _prepare_requests, activation, client, options, model_list
    )

    async def post_final(final_request: FinalRequest) -> Any:
        final_options = _replace_request_body(activation, options, final_request)
        with _convert_server_errors(final_options.json_data):
            return await original_request(client, cast_to, final_options, **kwargs)

    return await transport.send_requests_async(requests, post_final)


async def _intercept_response_async(
    original_process: AnyCallable, client: Any, /, **kwargs: Any
) -> Any:
    body = kwargs["options"].json_data
    response = kwargs["response"]
    if isinstance(body, InterceptedRequestBody) and kwargs["stream"]:
        original_iter_bytes = response.aiter_bytes
        response.aiter_bytes = lambda *read_args, **read_kwargs: _validate_stream_async(
            original_iter_bytes(*read_args, **read_kwargs), body
        )
    elif isinstance(body, InterceptedRequestBody):
        internals.replace_content(response, body.process_response(await response.aread()))
    return await original_process(client, **kwargs)


async def _validate_stream_async(
    byte_chunks: AsyncIterator[bytes], body: InterceptedRequestBody
) -> AsyncIterator[bytes]:
    async for data in byte_chunks:
        for event in body.process_stream_data(data):
            yield event
    for event in body.finish_stream():
        yield event


def _intercept_connect(
    path: str, original_connect: AnyCallable, resource: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Raise `UnsupportedModel` if a WebSocket is opened inside an activation."""
    if _find_activation(internals.get_client(resource)) is not None:
        raise routes.create_bypass_error(f"{path}.connect")
    return original_connect(resource, *args, **kwargs)


def _iterate_patches() -> Iterator[Patch]:
    yield openai.OpenAI, "request", _intercept_request
    yield openai.OpenAI, internals.PROCESS_RESPONSE, _intercept_response
    yield openai.AsyncOpenAI, "request", _intercept_request_async
    yield openai.AsyncOpenAI, internals.PROCESS_RESPONSE, _intercept_response_async
    for client_class in (openai.OpenAI, openai.AsyncOpenAI):
        yield from ((client_class, name, _copy_client) for name in ("copy", "with_options"))
    for path, resource_class in routes.iterate_websocket_resources():
        yield resource_class, "connect", functools.partial(_intercept_connect, path)


_PATCHES = PatchSet(_iterate_patches)
