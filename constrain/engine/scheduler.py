"""Continuous batching: tasks join and leave the batch between forward passes."""

import copy
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import NamedTuple

from constrain.decoding.protocols import LoraScales, Session
from constrain.engine.batch import RunningBatch
from constrain.engine.model_settings import ModelSettings
from constrain.engine.task import Task
from constrain.errors import BackEndFailed, ConstrainError, GenerationFailed
from constrain.results import FinishReason

type SessionFactory = Callable[[int, LoraScales], Session]

_UPCOMING_TASK_COUNT = 4
"""The number of waiting tasks compared with a new task to find a shared prefix to cache."""


class _SessionRequirements(NamedTuple):
    """The settings that tasks must have in common to share a session."""

    lora: LoraScales
    open_dedicated_session: Callable[[], Session] | None


def _get_requirements(task: Task) -> _SessionRequirements:
    return _SessionRequirements(task.lora, task.open_dedicated_session)


class Scheduler:
    """Admits tasks in submission order, and keeps a session open only while it has tasks.

    `submit_task` and `cancel_task` are thread-safe. Only one thread at a time may call `run_step`
    and `publish_task_updates`.
    """

    def __init__(self, open_session: SessionFactory, settings: ModelSettings) -> None:
        self._settings = settings
        self._open_session = open_session
        # These queues need no lock, so even a finalizer that runs during a step can append.
        self._submitted_tasks: deque[Task] = deque()
        self._cancellations: deque[Task] = deque()
        self._unfinished_tasks: set[Task] = set()
        self._waiting_tasks: OrderedDict[Task, None] = OrderedDict()
        self._tasks_with_cancel_event: set[Task] = set()
        self._updated_tasks: dict[Task, None] = {}
        self._batch: RunningBatch | None = None
        self._requested_slot_count = 0
        self._session_requirements = _SessionRequirements({}, None)
        """The requirements that the open session satisfies."""

    def submit_task(self, task: Task) -> None:
        self._submitted_tasks.append(task)

    def cancel_task(self, task: Task) -> None:
        self._cancellations.append(task)

    @property
    def has_cancellations(self) -> bool:
        return bool(self._cancellations)

    @property
    def has_unfinished_tasks(self) -> bool:
        return bool(self._submitted_tasks or self._unfinished_tasks)

    def run_step(self) -> None:
        """Admit waiting tasks and run one forward pass. Call `publish_task_updates` afterwards."""
        self._drain_queues()
        try:
            self._ensure_compatible_session()
            if self._batch is not None:
                self._admit_tasks(self._batch)
                self._run_batch(self._batch)
        except Exception as error:
            self._fail_batch(error)
        except BaseException:
            # Ctrl-C applies only to this thread's call. Other tasks resume from their sequences.
            self._close_session()
            raise

    def publish_task_updates(self) -> list[Task]:
        """Retire finished and cancelled tasks, publish progress, and return the updated tasks."""
        self._drain_queues()
        for task in list(self._updated_tasks):
            if task.is_finished:
                self._retire_task(task)
        if not self._unfinished_tasks:
            self._close_session()
        updated_tasks = list(self._updated_tasks)
        for task in updated_tasks:
            task.publish_progress()
        self._updated_tasks.clear()
        return updated_tasks

    def _drain_queues(self) -> None:
        # Count before draining submissions, so that every counted task is already registered.
        cancellation_count = len(self._cancellations)
        while self._submitted_tasks:
            task = self._submitted_tasks.popleft()
            self._unfinished_tasks.add(task)
            self._waiting_tasks[task] = None
            if task.cancel_event is not None:
                self._tasks_with_cancel_event.add(task)

        cancelled_tasks = [self._cancellations.popleft() for _ in range(cancellation_count)]
        for task in self._tasks_with_cancel_event:
            if task.cancel_event is not None and task.cancel_event.is_set():
                cancelled_tasks.append(task)
        for task in cancelled_tasks:
            if task in self._unfinished_tasks and not task.is_finished:
                task.finish_reason = FinishReason.CANCELLED
                self._retire_task(task)

    def _retire_task(self, task: Task) -> None:
        self._unfinished_tasks.discard(task)
        self._waiting_tasks.pop(task, None)
        self._tasks_with_cancel_event.discard(task)
        if self._batch is not None:
            self._batch.remove_task(task)
        self._updated_tasks[task] = None

    def _ensure_compatible_session(self) -> None:
        """Open or replace the session, if necessary, for the first waiting task."""
        next_task = next(iter(self._waiting_tasks), None)
        if next_task is None:
            return
        slot_count = next_task.batch_size
        if len(self._unfinished_tasks) > slot_count:
            slot_count = max(slot_count, self._settings.batch_size)
        requirements = _get_requirements(next_task)
        if self._batch is not None:
            # LoRA adapters apply to an entire forward pass, so the running tasks must finish first.
            has_incompatible_tasks = (
                requirements != self._session_requirements and self._batch.tasks
            )
            has_enough_slots = (
                slot_count <= self._requested_slot_count
                or requirements.open_dedicated_session is not None
            )
            if (
                requirements == self._session_requirements and has_enough_slots
            ) or has_incompatible_tasks:
                return
        self._close_session()
        self._requested_slot_count = slot_count
        self._session_requirements = requirements
        open_dedicated_session = requirements.open_dedicated_session
        session = (
            open_dedicated_session()
            if open_dedicated_session
            else self._open_session(slot_count, next_task.lora)
        )
        self._batch = RunningBatch(
            session, self._settings, max(slot_count, self._settings.batch_size)
        )

    def _close_session(self) -> None:
        batch = self._batch
        if batch is None:
            return
        self._batch = None
        for task in reversed(batch.tasks):
            self._requeue_task(task)
        batch.release_session()

    def _requeue_task(self, task: Task) -> None:
        if not task.is_finished:
            self._waiting_tasks[task] = None
            self._waiting_tasks.move_to_end(task, last=False)

    def _admit_tasks(self, batch: RunningBatch) -> None:
        while self._waiting_tasks:
            task, *upcoming_tasks = itertools.islice(self._waiting_tasks, 1 + _UPCOMING_TASK_COUNT)
            is_compatible = _get_requirements(task) == self._session_requirements
            if not (is_compatible and batch.try_admit_task(task, upcoming_tasks)):
                return
            del self._waiting_tasks[task]

    def _run_batch(self, batch: RunningBatch) -> None:
        running_tasks = batch.tasks
        self._updated_tasks.update(dict.fromkeys(running_tasks))
        try:
            batch.run_step()
        finally:
            remaining_tasks = set(batch.tasks)
            for task in reversed(running_tasks):
                if task not in remaining_tasks:
                    self._requeue_task(task)

    def _fail_batch(self, error: Exception) -> None:
        """Fail the tasks of the failed session with `error`. Waiting tasks get a new session."""
        running_tasks = self._batch.tasks if self._batch else []
        affected_tasks = running_tasks or [
            task
            for task in self._waiting_tasks
            if _get_requirements(task) == self._session_requirements
        ]
        if type(error) is GenerationFailed:
            error = BackEndFailed(str(error)).with_traceback(error.__traceback__)
        for task in affected_tasks:
            # Each caller's thread adds its traceback to the error, so each needs a copy.
            is_library_error = isinstance(error, ConstrainError)
            task.set_error(
                copy.copy(error) if is_library_error and len(affected_tasks) > 1 else error
            )
            task.has_session_failed = True
            self._retire_task(task)
        self._close_session()
