"""Selection of the thread that runs a scheduler's steps.

A thread that waits for a result runs the steps. A single call therefore runs in its caller's
thread, and an unread stream uses no CPU. One worker thread waits on behalf of all async callers.
"""

import asyncio
import contextlib
import contextvars
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from constrain.engine.model_settings import ModelSettings
from constrain.engine.scheduler import Scheduler, SessionFactory
from constrain.engine.task import Task
from constrain.errors import GenerationFailed
from constrain.utils.fork_safety import ForkDuringGeneration, register_fork_listener

type ReadyPredicate = Callable[[], bool]
type _SignalHandler = Callable[[int, FrameType | None], Any]

_WORKER_IDLE_TIMEOUT_SECONDS = 0.05
"""A longer timeout avoids starting a thread per async stream chunk, but delays process exit."""


_leaked_drivers: list[SchedulerDriver] = []


class _DeferredInterrupt:
    """A SIGINT handler that postpones the original `handler` until `deliver_signal` is called."""

    def __init__(self, handler: _SignalHandler) -> None:
        self._handler = handler
        self._is_pending = False

    def handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self._is_pending:
            # A second SIGINT is delivered immediately, so that it can abort a step that hangs.
            self.deliver_signal()
        else:
            self._is_pending = True

    def deliver_signal(self) -> None:
        if self._is_pending:
            self._is_pending = False
            self._handler(signal.SIGINT, None)


@contextlib.contextmanager
def _defer_interrupts() -> Iterator[_DeferredInterrupt]:
    """Defer SIGINT until `deliver_signal` is called between steps.

    The main thread may be running another thread's task, which the interrupt must not abort.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main_thread else None
    if not callable(handler):
        yield _DeferredInterrupt(signal.default_int_handler)
        return
    interrupt = _DeferredInterrupt(handler)
    signal.signal(signal.SIGINT, interrupt.handle_signal)
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGINT, handler)
        interrupt.deliver_signal()


@dataclass(eq=False)
class _AsyncWaiter:
    tasks: Sequence[Task]
    is_ready: ReadyPredicate
    future: Future[None] = field(default_factory=Future)


class SchedulerDriver:
    """Lets any number of threads and coroutines submit tasks to one scheduler and wait for them."""

    def __init__(self, open_session: SessionFactory, settings: ModelSettings) -> None:
        self.settings = settings
        self._scheduler = Scheduler(open_session, settings)
        # The lock must be reentrant, because the garbage collector may close a stream under it.
        self._condition = threading.Condition()
        self._owner_thread_id: int | None = None
        self._async_waiters: dict[Task, _AsyncWaiter] = {}
        self._has_worker = False
        self._was_forked_during_call = False
        register_fork_listener(self)

    def after_fork(self) -> None:
        """Reset thread state in a forked child, and disable the driver if a call was running."""
        if self._owner_thread_id is not None or self._scheduler.has_unfinished_tasks:
            self._was_forked_during_call = True
            # Otherwise a new driver would reuse the model's partially written KV cache.
            _leaked_drivers.append(self)
        self._condition = threading.Condition()
        self._has_worker = False

    def submit_task(self, task: Task) -> None:
        """Enqueue `task`, which makes progress whenever any caller waits on this driver."""
        if self._was_forked_during_call:
            raise ForkDuringGeneration
        self._scheduler.submit_task(task)

    def cancel_task(self, task: Task) -> None:
        """Cancel `task` immediately or after the current step, without blocking."""
        if task.is_done or self._was_forked_during_call:
            return
        self._scheduler.cancel_task(task)
        with self._condition:
            if self._owner_thread_id is not None:
                return
            self._owner_thread_id = threading.get_ident()
        self._release_scheduler()

    def run_task(self, task: Task) -> None:
        """Submit `task`, and wait until it is done."""
        self.submit_task(task)
        try:
            self.wait_until(lambda: task.is_done)
        finally:
            self.cancel_task(task)

    async def run_task_async(self, task: Task) -> None:
        self.submit_task(task)
        try:
            await self.wait_until_async([task], lambda: task.is_done)
        finally:
            self.cancel_task(task)

    def wait_until(self, is_ready: ReadyPredicate) -> None:
        """Run scheduler steps, or wait for the thread that runs them, until `is_ready()`."""
        if self._was_forked_during_call:
            raise ForkDuringGeneration
        thread_id = threading.get_ident()
        if self._owner_thread_id == thread_id:
            raise GenerationFailed(
                "a model cannot be called from inside its own generation; "
                "call it after the generation has finished"
            )
        try:
            with self._condition:
                self._condition.wait_for(lambda: self._owner_thread_id is None or is_ready())
                if is_ready():
                    return
                self._owner_thread_id = thread_id
            with _defer_interrupts() as interrupt:
                while not is_ready():
                    self._scheduler.run_step()
                    self._publish_updates()
                    interrupt.deliver_signal()
        finally:
            if self._owner_thread_id == thread_id:
                self._release_scheduler()

    def _release_scheduler(self) -> None:
        """Process pending cancellations and release ownership, as no other thread may take it."""
        try:
            while True:
                self._publish_updates()
                with self._condition:
                    if not self._scheduler.has_cancellations:
                        self._clear_owner()
                        return
        finally:
            if self._owner_thread_id == threading.get_ident():
                self._clear_owner()

    def _clear_owner(self) -> None:
        with self._condition:
            self._owner_thread_id = None
            self._condition.notify_all()

    def _publish_updates(self) -> None:
        """Publish the tasks' progress, and wake the waiters that are ready."""
        updated_tasks = self._scheduler.publish_task_updates()
        if not updated_tasks:
            return
        ready_waiters = []
        with self._condition:
            self._condition.notify_all()
            for task in updated_tasks:
                waiter = self._async_waiters.get(task)
                if waiter is not None and waiter.is_ready():
                    self._remove_waiter(waiter)
                    ready_waiters.append(waiter)
        for waiter in ready_waiters:
            if waiter.future.set_running_or_notify_cancel():
                waiter.future.set_result(None)

    async def wait_until_async(self, tasks: Sequence[Task], is_ready: ReadyPredicate) -> None:
        """Like `wait_until`, without occupying a thread. `is_ready` may depend only on `tasks`."""
        waiter = _AsyncWaiter(tasks, is_ready)
        try:
            with self._condition:
                if is_ready():
                    return
                self._async_waiters.update(dict.fromkeys(tasks, waiter))
                self._ensure_worker()
            await asyncio.wrap_future(waiter.future)
        finally:
            with self._condition:
                self._remove_waiter(waiter)

    def _remove_waiter(self, waiter: _AsyncWaiter) -> None:
        for task in waiter.tasks:
            if self._async_waiters.get(task) is waiter:
                del self._async_waiters[task]

    def _ensure_worker(self) -> None:
        if not self._has_worker:
            # The worker serves every caller, so it must not inherit this caller's context
            # variables.
            worker = threading.Thread(target=self._run_worker, name="constrain-decoding")
            contextvars.Context().run(worker.start)
            self._has_worker = True
        self._condition.notify_all()

    def _run_worker(self) -> None:
        while True:
            with self._condition:
                if not self._condition.wait_for(
                    lambda: self._async_waiters, _WORKER_IDLE_TIMEOUT_SECONDS
                ):
                    self._has_worker = False
                    return
            try:
                self.wait_until(lambda: not self._async_waiters)
            except BaseException as error:
                self._fail_async_waiters(error)

    def _fail_async_waiters(self, cause: BaseException) -> None:
        """Propagate `cause` to all async waiters, since the worker thread has no caller."""
        with self._condition:
            waiters = set(self._async_waiters.values())
            self._async_waiters.clear()
        for waiter in waiters:
            if waiter.future.set_running_or_notify_cancel():
                waiter.future.set_exception(GenerationFailed(f"decoding was stopped by {cause!r}"))
