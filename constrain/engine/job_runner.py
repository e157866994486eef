"""Runs jobs through a driver with bounded concurrency, and yields their results in order."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Sequence
from typing import Any, Protocol

from constrain.engine.task import Task

type Job[R] = Generator[Task, None, R]
"""A generator that yields each task for one result, and is resumed when that task is done."""

MAX_BUFFERED_RESULTS_PER_SLOT = 8
"""A larger buffer lets a batch advance past a slow job, but loses more if the process is killed."""


class TaskDriver(Protocol):
    """The interface shared by the drivers of local and remote models."""

    def submit_task(self, task: Any) -> None: ...

    def cancel_task(self, task: Any) -> None: ...

    def wait_until(self, is_ready: Callable[[], bool], /) -> None: ...

    async def wait_until_async(
        self, tasks: Sequence[Any], is_ready: Callable[[], bool], /
    ) -> None: ...


class _JobState[R]:
    result: R

    def __init__(self, job: Job[R]) -> None:
        self.job = job
        self.is_finished = False


class _JobWindow[R]:
    """The started jobs whose results have not been yielded yet."""

    def __init__(self, driver: TaskDriver, batch_size: int) -> None:
        self._driver = driver
        self._batch_size = batch_size
        self._job_states: deque[_JobState[R]] = deque()
        self._running_jobs: dict[Task, _JobState[R]] = {}
        # An async caller may be cancelled while a worker thread is resuming a job.
        self._lock = threading.RLock()
        self._is_closed = False

    @property
    def tasks(self) -> list[Task]:
        return list(self._running_jobs)

    @property
    def has_capacity(self) -> bool:
        is_buffer_full = len(self._job_states) >= MAX_BUFFERED_RESULTS_PER_SLOT * self._batch_size
        return len(self._running_jobs) < self._batch_size and not is_buffer_full

    def can_resume(self) -> bool:
        return any(task.is_done for task in self.tasks)

    def start_job(self, job: Job[R]) -> None:
        job_state = _JobState(job)
        self._job_states.append(job_state)
        self._resume_job(job_state)

    def resume_ready_jobs(self) -> None:
        """Resume each job whose task is done. Raises the error of a failed session."""
        for task in self.tasks:
            if task.is_done:
                if task.has_session_failed and task.error is not None:
                    raise task.error
                self._resume_job(self._running_jobs.pop(task))

    def _resume_job(self, job_state: _JobState[R]) -> None:
        try:
            task = next(job_state.job)
        except StopIteration as stop:
            job_state.result = stop.value
            job_state.is_finished = True
            return
        # Even a batch of one avoids the model's native cache, which the caller may use between
        # results.
        task.batch_size = max(self._batch_size, 2)
        with self._lock:
            if not self._is_closed:
                self._driver.submit_task(task)
                self._running_jobs[task] = job_state

    def pop_results(self) -> Iterator[R]:
        """Remove and yield the results of the leading finished jobs."""
        while self._job_states and self._job_states[0].is_finished:
            yield self._job_states.popleft().result

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for task in self.tasks:
            self._driver.cancel_task(task)


def run_jobs_in_order[R](
    driver: TaskDriver, jobs: Iterator[Job[R]], batch_size: int
) -> Generator[R]:
    """Run up to `batch_size` of `jobs` at once, and yield their results in order.

    If iterating over `jobs` raises, the started jobs finish before the error propagates.
    """
    window = _JobWindow[R](driver, batch_size)
    has_more_jobs = True
    input_error: Exception | None = None
    try:
        while True:
            yield from window.pop_results()
            if has_more_jobs and window.has_capacity:
                try:
                    job = next(jobs, None)
                except Exception as error:
                    input_error = error
                    job = None
                if job is None:
                    has_more_jobs = False
                else:
                    window.start_job(job)
            elif window.tasks:
                driver.wait_until(window.can_resume)
                window.resume_ready_jobs()
            else:
                break
    finally:
        window.close()
    if input_error is not None:
        raise input_error


async def run_jobs_in_order_async[R](
    driver: TaskDriver, jobs: AsyncIterator[Job[R]], batch_size: int
) -> AsyncGenerator[R]:
    """Like `run_jobs_in_order`, but continue decoding while awaiting the next job."""
    window = _JobWindow[R](driver, batch_size)
    has_more_jobs = True
    input_error: BaseException | None = None
    next_job_future: asyncio.Future[Job[R] | None] | None = None
    try:
        while True:
            for result in window.pop_results():
                yield result
            if next_job_future is None and has_more_jobs and window.has_capacity:
                next_job_future = asyncio.ensure_future(anext(jobs, None))
            if next_job_future is None and not window.tasks:
                break
            await _wait_for_job_or_task(next_job_future, driver, window)

            # Jobs tokenize, compile and validate, which must not block the event loop.
            if window.can_resume():
                await asyncio.to_thread(window.resume_ready_jobs)
            if next_job_future is not None and next_job_future.done():
                input_error = next_job_future.exception()
                job = next_job_future.result() if input_error is None else None
                next_job_future = None
                if job is None:
                    has_more_jobs = False
                else:
                    await asyncio.to_thread(window.start_job, job)
    finally:
        window.close()
        if next_job_future is not None:
            next_job_future.cancel()
    if input_error is not None:
        raise input_error


async def _wait_for_job_or_task[R](
    next_job_future: asyncio.Future[Job[R] | None] | None, driver: TaskDriver, window: _JobWindow[R]
) -> None:
    """Wait until `next_job_future` completes or a task of `window` is done."""
    if next_job_future is not None:
        # A job that is already available should join the batch before the next forward pass.
        await asyncio.wait([next_job_future], timeout=0 if window.tasks else None)
        if next_job_future.done():
            return
    decoding_future = asyncio.ensure_future(
        driver.wait_until_async(window.tasks, window.can_resume)
    )
    try:
        futures: list[asyncio.Future[Any]] = (
            [decoding_future] if next_job_future is None else [decoding_future, next_job_future]
        )
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if decoding_future.done():
            decoding_future.result()
    finally:
        decoding_future.cancel()
