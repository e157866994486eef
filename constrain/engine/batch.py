"""The running tasks of one session, and their forward passes."""

import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from constrain.decoding.logits import Logits
from constrain.decoding.protocols import Feed, Session
from constrain.engine.model_settings import ModelSettings
from constrain.engine.slots import SlotAllocator, get_common_prefix_length
from constrain.engine.task import Task
from constrain.engine.throttling import SLOW_STEP_THRESHOLD_SECONDS, SlowTaskThrottler
from constrain.errors import GenerationFailed, OutOfMemory
from constrain.matchers.base import Matcher
from constrain.matchers.mask_prefetch import MaskPrefetcher

_MAX_PREFILL_TOKENS_PER_STEP = 512
"""A larger chunk improves throughput, but delays streams and cancellations for longer."""
_MAX_UNCHUNKED_TOKENS = 32
"""Up to this many tokens, such as a run of forced text, are exempt from the prefill budget."""
_MIN_SHARED_PREFIX_LENGTH = 24
"""Recomputing a shorter prefix costs less than waiting one step to copy it."""
_DEFAULT_OUTPUT_LENGTH = 128
"""The tokens reserved per output until finished outputs provide a mean length."""
_OUTPUT_HISTORY_SIZE = 16
_PREFETCH_PAUSE_STEP_COUNT = 8
"""Prefetched masks are timed together, so prefetching pauses to identify the slow task."""


@dataclass
class _SlotAssignment:
    slot: int
    checkpoint: int | None
    """The position at which to cache a copy of the state, in a session that cannot rewind."""


def _count_prefill_tokens(task: Task) -> int:
    return task.cacheable_token_count - task.computed_token_count


class RunningBatch:
    """Assigns tasks to the slots of `session`, and runs their forward passes together."""

    def __init__(self, session: Session, settings: ModelSettings, max_running_tasks: int) -> None:
        self.session = session
        self._settings = settings
        self._max_running_tasks = max_running_tasks
        self._slots = SlotAllocator(session, settings.slot_salts)
        # A session has this attribute if the user has configured larger forward passes.
        self._max_prefill_tokens = max(
            getattr(session, "max_forward_pass_token_count", 0), _MAX_PREFILL_TOKENS_PER_STEP
        )
        self._assignments: dict[Task, _SlotAssignment] = {}
        self._recent_output_lengths: deque[int] = deque(maxlen=_OUTPUT_HISTORY_SIZE)
        self._mask_prefetcher = MaskPrefetcher()
        self._throttler = SlowTaskThrottler()
        self._steps_without_prefetch = 0

    @property
    def tasks(self) -> list[Task]:
        """The running tasks, the oldest first."""
        return list(self._assignments)

    def try_admit_task(self, task: Task, upcoming_tasks: Sequence[Task]) -> bool:
        """Assign `task` a slot, or return False if it must wait for capacity or a shared prefix.

        `upcoming_tasks` are the next waiting tasks, which may share a prefix with `task`.
        """
        if len(self._assignments) >= self._max_running_tasks:
            return False
        if (
            not self._slots.has_idle_slot
            or sum(map(_count_prefill_tokens, self._assignments)) >= self._max_prefill_tokens
        ):
            return False
        prefix = task.sequence[: task.cacheable_token_count]
        cache_salt = task.cache_salt
        source_slot, cached_length = self._slots.find_longest_cached_prefix(prefix, cache_salt)
        if (
            self._get_pending_prefix_length(prefix, cache_salt)
            >= cached_length + _MIN_SHARED_PREFIX_LENGTH
        ):
            return False
        checkpoint = self._find_checkpoint(prefix, cache_salt, cached_length, upcoming_tasks)

        slot = self._slots.allocate_slot(source_slot, cached_length, cache_salt)
        task.computed_token_count = cached_length
        cell_count = self._estimate_remaining_cells([*self._assignments, task])
        if self._assignments and not self._slots.try_free_cells(cell_count, preserve_prefixes=True):
            self._slots.release_slot(slot)
            return False
        self._assignments[task] = _SlotAssignment(slot, checkpoint)
        if task.cached_token_count is None:
            task.cached_token_count = min(cached_length, task.prompt_token_count)
        return True

    def remove_task(self, task: Task) -> None:
        assignment = self._assignments.pop(task, None)
        if assignment is None:
            return
        self._slots.release_slot(assignment.slot)
        self._throttler.remove_task(task)
        if task.is_finished:
            self._recent_output_lengths.append(len(task.sequence) - task.prompt_token_count)

    def release_session(self) -> None:
        self._slots.release_session()

    def _estimate_remaining_cells(self, tasks: Sequence[Task]) -> int:
        typical_output_length = round(
            statistics.fmean(self._recent_output_lengths or [_DEFAULT_OUTPUT_LENGTH])
        )
        return sum(task.estimate_remaining_cells(typical_output_length) for task in tasks)

    def _get_pending_prefix_length(self, prefix: Sequence[int], cache_salt: str | None) -> int:
        """Return how many tokens of `prefix` will be cached once the running prefills finish."""
        max_length = 0
        for task, assignment in self._assignments.items():
            if _count_prefill_tokens(task) <= 0 or task.cache_salt != cache_salt:
                continue
            shared_length = get_common_prefix_length(task.sequence, prefix)
            if self.session.can_rewind:
                max_length = max(max_length, shared_length)
            elif assignment.checkpoint is not None and assignment.checkpoint <= shared_length:
                max_length = max(max_length, assignment.checkpoint)
        return max_length

    def _find_checkpoint(
        self,
        prefix: Sequence[int],
        cache_salt: str | None,
        cached_length: int,
        upcoming_tasks: Sequence[Task],
    ) -> int | None:
        """Return the position at which other prompts with `cache_salt` diverge from `prefix`.

        A recurrent state cannot be truncated, so it must be copied at that position.
        """
        if not self._slots.has_prefix_slots:
            return None
        other_sequences = [
            *self._slots.list_cached_sequences(cache_salt),
            *(task.sequence for task in upcoming_tasks if task.cache_salt == cache_salt),
        ]
        lengths = [get_common_prefix_length(prefix, sequence) for sequence in other_sequences]
        # The shortest prefix serves the most prompts. Longer matches may be coincidental.
        return min(
            (length for length in lengths if length >= cached_length + _MIN_SHARED_PREFIX_LENGTH),
            default=None,
        )

    def run_step(self) -> None:
        """Run one forward pass. Unfinished tasks are preempted if the KV cache is full."""
        feeds = self._plan_feeds()
        self._reserve_cells(feeds)
        if not feeds:
            return
        try:
            logits = self._run_forward_pass(feeds)
        except OutOfMemory as error:
            self._reduce_batch_size(error)
            return
        for task, feed in feeds.items():
            if feed.outputs:
                self._call_isolated(task, task.request_candidates, logits[task])
        for task, feed in feeds.items():
            if not feed.outputs:
                self._record_prefill(task, feed)
            elif not task.is_finished:
                self._call_isolated(task, task.update_from_output, feed, logits[task])

    def _reduce_batch_size(self, error: OutOfMemory) -> None:
        """Preempt the newest task after `error`, or fail it if it is the only running task."""
        newest_task = self.tasks[-1]
        self._max_running_tasks = max(len(self._assignments) - 1, 1)
        if len(self._assignments) == 1:
            newest_task.set_error(error)
            # The failed task may have been the only cause, so restore the limit.
            self._max_running_tasks = self.session.slots
        self.remove_task(newest_task)
        self._slots.clear_idle_slots()

    def _run_forward_pass(self, feeds: dict[Task, Feed]) -> dict[Task, list[Logits]]:
        clock = self._settings.clock
        with self._mask_prefetcher.prefetch_masks(self._list_matchers_to_prefetch(feeds)):
            start_time = clock()
            rows = self.session.evaluate(list(feeds.values()))
            seconds = clock() - start_time
        mask_wait_seconds = clock() - start_time - seconds
        if mask_wait_seconds > SLOW_STEP_THRESHOLD_SECONDS * len(feeds):
            self._steps_without_prefetch = _PREFETCH_PAUSE_STEP_COUNT
        # If no logits were read, the GPU may still be running, so the duration is invalid.
        if any(rows):
            self._settings.cost_model.record_pass_duration(
                sum(len(feed.tokens) for feed in feeds.values()), seconds
            )
        return {
            task: [row if isinstance(row, Logits) else Logits(row) for row in task_rows]
            for task, task_rows in zip(feeds, rows, strict=True)
        }

    def _list_matchers_to_prefetch(self, feeds: dict[Task, Feed]) -> list[Matcher]:
        if self._steps_without_prefetch:
            self._steps_without_prefetch -= 1
            return []
        tasks = (task for task, feed in feeds.items() if feed.outputs)
        matchers = (task.matcher_to_mask for task in tasks if not self._throttler.is_slow(task))
        return list(filter(None, matchers))

    def _call_isolated[T](
        self, task: Task, function: Callable[..., T], *arguments: object
    ) -> T | None:
        """Call `function`, attributing an exception or a slow call to `task` alone."""
        clock = self._throttler.select_clock(task)
        start_time = clock()
        try:
            result = function(*arguments)
        except Exception as error:
            task.set_error(error)
            return None
        except BaseException:
            task.set_error(
                GenerationFailed("the thread that was decoding this output was interrupted")
            )
            raise
        if (seconds := clock() - start_time) > SLOW_STEP_THRESHOLD_SECONDS:
            self._throttler.record_slow_step(task, seconds)
        return result

    def _plan_feeds(self) -> dict[Task, Feed]:
        """Return each runnable task's feed, splitting long prefills across steps."""
        feeds = {}
        prefill_budget = self._max_prefill_tokens
        speculation_context = (
            self._settings.create_speculation_context(max(len(self._assignments), 1))
            if self.session.can_rewind
            else None
        )
        throttled_tasks = self._throttler.get_throttled_tasks(self._assignments)
        for task, assignment in self._assignments.items():
            if task in throttled_tasks:
                continue
            self._call_isolated(task, task.advance_without_logits)
            if task.is_finished:
                continue
            if not self._slots.can_resume(assignment.slot, task.computed_token_count):
                # A rejected draft has advanced the sliding window past the required cells.
                task.computed_token_count = 0
                self.session.truncate(assignment.slot, 0)

            end = (
                task.cacheable_token_count
                if assignment.checkpoint is None
                else assignment.checkpoint
            )
            if end - task.computed_token_count > _MAX_UNCHUNKED_TOKENS:
                end = min(end, task.computed_token_count + prefill_budget)
                prefill_budget -= end - task.computed_token_count
            if end == task.cacheable_token_count and assignment.checkpoint is None:
                if feed := self._call_isolated(
                    task, task.plan_feed, assignment.slot, speculation_context
                ):
                    feeds[task] = feed
            elif end > task.computed_token_count:
                tokens = task.sequence[task.computed_token_count : end]
                feeds[task] = Feed(assignment.slot, task.computed_token_count, tokens, outputs=[])
        return feeds

    def _reserve_cells(self, feeds: dict[Task, Feed]) -> None:
        """Free enough KV cells for `feeds`, preempting the newest tasks if necessary."""
        for feed in feeds.values():
            # Tokens after `feed.start` belong to a rejected draft.
            self.session.truncate(feed.slot, feed.start)
        while not self._slots.try_free_cells(sum(len(feed.tokens) for feed in feeds.values())):
            if len(self._assignments) == 1:
                raise GenerationFailed("the model's KV cache is smaller than its context size")
            finished_tasks = [task for task in self._assignments if task.is_finished]
            preempted_task = (finished_tasks or self.tasks)[-1]
            feeds.pop(preempted_task, None)
            self.remove_task(preempted_task)

    def _record_prefill(self, task: Task, feed: Feed) -> None:
        task.computed_token_count = feed.start + len(feed.tokens)
        assignment = self._assignments[task]
        if task.computed_token_count == assignment.checkpoint:
            self._slots.cache_prefix(assignment.slot)
            assignment.checkpoint = None
