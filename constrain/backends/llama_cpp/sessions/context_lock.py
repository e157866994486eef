"""Mutual exclusion for the native context of a `Llama`, with preemption of paused calls."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator

from constrain.errors import GenerationFailed
from constrain.utils.fork_safety import ForkDuringGeneration, ForkSafeLock, register_fork_listener


class ContextLock:
    """A FIFO queue of leases. The lease at the head owns the native context."""

    def __init__(self) -> None:
        self.lease_queue: deque[ContextLease] = deque()
        self.queue_lock = ForkSafeLock()
        self.is_forked_during_call = False
        self._thread_state = threading.local()
        register_fork_listener(self)

    def after_fork(self) -> None:
        self.is_forked_during_call = bool(self.lease_queue)

    @property
    def is_held_by_current_thread(self) -> bool:
        """True if the current thread is running under a lease."""
        return getattr(self._thread_state, "is_held", False)

    @property
    def is_generating(self) -> bool:
        """True if the current thread is inside a generation, and not merely in a chat handler."""
        return getattr(self._thread_state, "is_generating", False)

    def mark_held(self) -> contextlib.AbstractContextManager[None]:
        return self._set_thread_flag("is_held")

    def mark_generating(self) -> contextlib.AbstractContextManager[None]:
        return self._set_thread_flag("is_generating")

    @contextlib.contextmanager
    def _set_thread_flag(self, name: str) -> Iterator[None]:
        setattr(self._thread_state, name, True)
        try:
            yield
        finally:
            setattr(self._thread_state, name, False)


class ContextLease:
    """One caller's use of the native context. It can pause, as a stream does between chunks.

    A paused lease holds no lock. The next caller runs its `on_preempt` callback and releases it.
    """

    def __init__(self, context_lock: ContextLock, on_preempt: Callable[[], None]) -> None:
        self._context_lock = context_lock
        self._on_preempt: Callable[[], None] | None = on_preempt
        self._run_lock = threading.Lock()
        self._was_enqueued = False

    @property
    def is_released(self) -> bool:
        return self._on_preempt is None

    def acquire(self) -> None:
        with self.use_context():
            pass

    def try_acquire(self) -> bool:
        """Acquire the context if no other lease is queued. Return True on success."""
        with self._context_lock.queue_lock:
            if self._context_lock.lease_queue:
                return False
            self._was_enqueued = True
            self._context_lock.lease_queue.append(self)
            return True

    @contextlib.contextmanager
    def use_context(self) -> Iterator[None]:
        """Acquire the context on first use, and block preemption inside the `with` statement.

        The lease may have been preempted since its last use, so check `is_released` inside.
        """
        if self._context_lock.is_held_by_current_thread:
            raise GenerationFailed("a Llama cannot be called from inside its own generation")
        with self._run_lock:
            if not self._was_enqueued:
                self._wait_for_context()
            with self._context_lock.mark_held():
                yield

    def _wait_for_context(self) -> None:
        """Enqueue this lease, and preempt the preceding leases until it is at the head."""
        if self._context_lock.is_forked_during_call:
            raise ForkDuringGeneration
        self._was_enqueued = True
        try:
            with self._context_lock.queue_lock:
                self._context_lock.lease_queue.append(self)
            while (head_lease := self._context_lock.lease_queue[0]) is not self:
                head_lease.preempt()
        except BaseException:
            self.release()
            raise

    def preempt(self) -> None:
        """Wait until this lease is paused, then call `on_preempt` and release it."""
        with self._run_lock:
            on_preempt = self._on_preempt
            if on_preempt is not None:
                on_preempt()
                self.release()

    def release_if_idle(self) -> None:
        """Release this lease, unless another thread is preempting it and will release it."""
        if self._run_lock.acquire(blocking=False):
            self.release()
            self._run_lock.release()

    def release(self) -> None:
        with self._context_lock.queue_lock:
            self._on_preempt = None
            if self in self._context_lock.lease_queue:
                self._context_lock.lease_queue.remove(self)


@contextlib.contextmanager
def hold_context_lease(context_lock: ContextLock) -> Iterator[None]:
    """Hold a lease, without pausing, for the duration of the `with` statement."""
    lease = ContextLease(context_lock, on_preempt=lambda: None)
    with lease.use_context():
        try:
            yield
        finally:
            lease.release()


class _BufferedStream[T]:
    """An iterator's items, buffered so that a preempting thread can exhaust the iterator."""

    def __init__(self, context_lock: ContextLock, source: Iterator[T]) -> None:
        self._context_lock = context_lock
        self.source: Iterator[T] | None = source
        self.buffered_items: deque[T] = deque()
        self.error: Exception | None = None

    def buffer_next_item(self) -> None:
        """Buffer one item. An exception is stored in `error`, for the stream's consumer."""
        source = self.source
        try:
            if source is not None:
                self.buffered_items.append(next(source))
        except StopIteration:
            self.source = None
        except Exception as error:
            self.error = error
            self.source = None
        except BaseException:
            self.error = GenerationFailed("the stream was interrupted")
            self.source = None
            raise

    def buffer_remaining_items(self) -> None:
        with self._context_lock.mark_held():
            while self.source is not None:
                self.buffer_next_item()


def stream_with_context_lease[T](context_lock: ContextLock, source: Iterator[T]) -> Generator[T]:
    """Yield from `source` under a lease. On preemption, its remaining items are buffered."""
    stream = _BufferedStream(context_lock, source)
    lease = ContextLease(context_lock, on_preempt=stream.buffer_remaining_items)
    try:
        while stream.source is not None or stream.buffered_items:
            if stream.buffered_items:
                yield stream.buffered_items.popleft()
            else:
                with lease.use_context():
                    if not stream.buffered_items:
                        stream.buffer_next_item()
        if stream.error is not None:
            raise stream.error
    finally:
        stream.source = None
        lease.release_if_idle()
