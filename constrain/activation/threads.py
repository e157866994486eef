"""Runs blocking backend calls in threads, on behalf of async callers."""

import asyncio
import contextvars
import functools
import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from constrain.decoding.options import DEFAULT_BATCH_SIZE

_EXHAUSTED = object()

_cancel_event: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "constrain_cancel_event", default=None
)


@functools.cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the thread pool of the process `process_id`, with enough threads to fill a batch.

    Further calls wait in the pool's queue, without occupying a thread.
    """
    return ThreadPoolExecutor(DEFAULT_BATCH_SIZE, thread_name_prefix="constrain-call")


def get_cancel_event() -> threading.Event | None:
    """Return the event that is set when the caller of `run_in_thread_pool` stops waiting.

    Return None outside such a call.
    """
    return _cancel_event.get()


async def run_in_thread_pool[T](function: Callable[[], T]) -> T:
    """Run `function` in the shared thread pool, in a copy of the current context."""
    cancel_event = threading.Event()
    # The worker pops the context, so that the pool's work item does not retain any activation.
    contexts = [contextvars.copy_context()]
    contexts[0].run(_cancel_event.set, cancel_event)
    try:
        future = _get_thread_pool(os.getpid()).submit(lambda: contexts.pop().run(function))
        return await asyncio.wrap_future(future)
    finally:
        cancel_event.set()


async def run_in_dedicated_thread[T](function: Callable[..., T], *arguments: object) -> T:
    """Run `function` in a new thread, so that I/O-bound work does not exhaust a shared pool."""
    executor = ThreadPoolExecutor(1)
    try:
        future = executor.submit(contextvars.copy_context().run, function, *arguments)
        return await asyncio.wrap_future(future)
    finally:
        executor.shutdown(wait=False)


async def iterate_in_thread[T](
    items: Iterable[T], close_on_exit: bool = False
) -> AsyncGenerator[T]:
    """Yield `items`, advancing the iterator in a dedicated thread because it can block.

    With `close_on_exit`, a generator is closed afterwards, so it must have no other consumer.
    """
    loop = asyncio.get_running_loop()
    executor = ThreadPoolExecutor(1)
    try:
        iterator = await loop.run_in_executor(executor, iter, items)
        while True:
            item: Any = await loop.run_in_executor(executor, next, iterator, _EXHAUSTED)
            if item is _EXHAUSTED:
                return
            yield item
    finally:
        if close_on_exit and isinstance(items, Generator):
            executor.submit(items.close)
        executor.shutdown(wait=False)
