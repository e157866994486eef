"""Async LLM methods that run the model in worker threads, so that calls can be concurrent.

LlamaIndex's implementations run the model on the event loop and block it.
"""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable
from typing import Any

import constrain

_END_OF_STREAM = object()


def _create_async_method(method_name: str) -> Callable[..., Any]:
    """Return an async method that calls the synchronous method `method_name` in a thread."""

    async def call_in_thread(self: Any, *args: Any, **kwargs: Any) -> Any:
        def call_sync_method() -> Any:
            # The activation that hooked the model may belong to another task and end at any time.
            with constrain.shared(self):
                return getattr(self, method_name)(*args, **kwargs)

        return await constrain.Dispatcher.in_thread(call_sync_method)

    return call_in_thread


def _create_async_stream_method(method_name: str) -> Callable[..., Any]:
    """Return an async method that iterates the stream of the method `method_name` in a thread."""

    async def stream_from_thread(self: Any, *args: Any, **kwargs: Any) -> AsyncGenerator[Any]:
        return _iterate_in_thread(self, lambda: getattr(self, method_name)(*args, **kwargs))

    return stream_from_thread


async def _iterate_in_thread(llm: Any, start_stream: Callable[[], Any]) -> AsyncGenerator[Any]:
    """Yield the responses of `start_stream()`, which runs in a worker thread.

    The thread writes to an unbounded queue, so a slow consumer does not keep it from other calls.
    """
    loop = asyncio.get_running_loop()
    queue: asyncio.Queue[Any] = asyncio.Queue()
    abandoned = threading.Event()

    def produce_responses() -> None:
        with constrain.shared(llm), contextlib.closing(start_stream()) as responses:
            for response in responses:
                if abandoned.is_set():
                    return
                loop.call_soon_threadsafe(queue.put_nowait, response)

    producer_task = asyncio.ensure_future(constrain.Dispatcher.in_thread(produce_responses))
    producer_task.add_done_callback(lambda _: queue.put_nowait(_END_OF_STREAM))
    try:
        while (response := await queue.get()) is not _END_OF_STREAM:
            yield response
        await producer_task
    finally:
        abandoned.set()
        producer_task.cancel()


ASYNC_METHODS = {
    "acomplete": _create_async_method("complete"),
    "achat": _create_async_method("chat"),
    "astream_complete": _create_async_stream_method("stream_complete"),
    "astream_chat": _create_async_stream_method("stream_chat"),
}
