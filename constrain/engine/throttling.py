"""Throttling of tasks with slow constraints, which would otherwise delay the entire batch."""

import time
from collections import Counter
from collections.abc import Callable, Collection

from constrain.engine.task import Task

SLOW_STEP_THRESHOLD_SECONDS = 0.02
"""A typical step takes about 1% of this, excluding the forward pass."""
_MAX_TOLERATED_SLOW_STEPS = 2
"""This many slow steps may be caused by garbage collection or a cold cache."""
_BACKOFF_FACTOR = 4
"""Limits a slow task to 20% of the time. A larger factor delays that task further."""


class SlowTaskThrottler:
    """Excludes a repeatedly slow task from forward passes, in proportion to its step duration."""

    def __init__(self) -> None:
        self._slow_step_counts = Counter[Task]()
        self._backoff_deadlines: dict[Task, float] = {}

    def select_clock(self, task: Task) -> Callable[[], float]:
        """Return the clock for `task`. Thread time excludes other threads but is slow to read."""
        return time.thread_time if task in self._slow_step_counts else time.perf_counter

    def record_slow_step(self, task: Task, seconds: float) -> None:
        self._slow_step_counts[task] += 1
        if self.is_slow(task):
            self._backoff_deadlines[task] = time.monotonic() + _BACKOFF_FACTOR * seconds

    def is_slow(self, task: Task) -> bool:
        return self._slow_step_counts[task] > _MAX_TOLERATED_SLOW_STEPS

    def get_throttled_tasks(self, running_tasks: Collection[Task]) -> set[Task]:
        """Return the tasks to skip in this step, which are never all of `running_tasks`."""
        now = time.monotonic()
        throttled_tasks = {
            task for task, deadline in self._backoff_deadlines.items() if deadline > now
        }
        return throttled_tasks if len(throttled_tasks) < len(running_tasks) else set()

    def remove_task(self, task: Task) -> None:
        self._slow_step_counts.pop(task, None)
        self._backoff_deadlines.pop(task, None)
