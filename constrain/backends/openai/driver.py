"""A task driver that sends requests concurrently, where a local driver would batch them."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from constrain.decoding.options import MAX_BATCH_SIZE


class RemoteTask:
    """The task that runs one remote output. An error that escapes from it stops the batch."""

    future: concurrent.futures.Future[None]
    batch_size = 1

    def __init__(
        self,
        run: Callable[[], None],
        run_async: Callable[[], Coroutine[Any, Any, None]],
        cancel_event: threading.Event,
    ) -> None:
        self.run = run
        self.run_async = run_async
        self.cancel_event = cancel_event

    @property
    def is_done(self) -> bool:
        return self.future.done()

    @property
    def error(self) -> BaseException | None:
        return self.future.exception()

    @property
    def has_session_failed(self) -> bool:
        return self.error is not None


class RemoteDriver:
    def __init__(self, event_loop: asyncio.AbstractEventLoop | None) -> None:
        self._event_loop = event_loop
        """The event loop of an async caller. If set, the requests run on it instead of threads."""
        self._executor = concurrent.futures.ThreadPoolExecutor(MAX_BATCH_SIZE, "constrain-request")
        self._pending_futures: list[concurrent.futures.Future[None]] = []

    def submit_task(self, task: Any) -> None:
        if self._event_loop is None:
            task.future = self._executor.submit(task.run)
        else:
            task.future = asyncio.run_coroutine_threadsafe(task.run_async(), self._event_loop)
        self._pending_futures = [
            *(future for future in self._pending_futures if not future.done()),
            task.future,
        ]

    def cancel_task(self, task: Any) -> None:
        task.cancel_event.set()
        task.future.cancel()

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        pending_futures = [future for future in self._pending_futures if not future.done()]
        if not is_ready():
            concurrent.futures.wait(pending_futures, return_when=concurrent.futures.FIRST_COMPLETED)

    async def wait_until_async(self, tasks: Sequence[Any], is_ready: Callable[[], bool]) -> None:
        loop = asyncio.get_running_loop()
        completion_event = asyncio.Event()
        for task in tasks:
            task.future.add_done_callback(
                lambda _: loop.is_closed() or loop.call_soon_threadsafe(completion_event.set)
            )
        await completion_event.wait()
