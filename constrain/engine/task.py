"""The scheduler's unit of work: one token sequence."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from constrain.decoding.logits import Logits
from constrain.decoding.logprobs import log_softmax
from constrain.decoding.protocols import Feed, LoraScales, Session
from constrain.decoding.speculative.proposers import SpeculationContext
from constrain.matchers.base import Matcher
from constrain.results import FinishReason


class Task(ABC):
    """A sequence to evaluate, which the scheduler owns from submission until `is_done`."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.sequence = list(prompt)
        self.prompt_token_count = len(prompt)
        self.computed_token_count = 0
        """The number of tokens of `sequence` that are in the KV cache."""
        self.cached_token_count: int | None = None
        """The number of prompt tokens that were already cached when the task was first admitted."""
        self.cache_salt: str | None = None
        self.lora: LoraScales = {}
        self.open_dedicated_session: Callable[[], Session] | None = None
        """Set for a prompt with images, which runs alone in a dedicated session."""
        self.batch_size = 1
        """The number of tasks that the caller runs concurrently."""
        self.cancel_event: threading.Event | None = None
        self.finish_reason = FinishReason.NOT_FINISHED
        self.error: Exception | None = None
        self.has_session_failed = False
        """True if `error` came from the session rather than from this task."""
        self.is_done = False

    @property
    def is_finished(self) -> bool:
        return self.finish_reason is not FinishReason.NOT_FINISHED

    def set_error(self, error: Exception) -> None:
        self.error = error
        self.finish_reason = FinishReason.ERROR

    def publish_progress(self) -> None:
        """Publish the task's progress to other threads. The scheduler calls it after each step."""
        self.is_done = self.is_finished

    @property
    def cacheable_token_count(self) -> int:
        """The number of leading tokens that need no logits, so a prefix cache can supply them."""
        return len(self.sequence) - 1

    def estimate_remaining_cells(self, typical_output_length: int) -> int:
        """Return the estimated number of additional KV cache cells that the task will use."""
        return max(len(self.sequence) - self.computed_token_count, 0)

    @abstractmethod
    def advance_without_logits(self) -> None:
        """Do the work that needs no forward pass, which may finish the task."""

    @abstractmethod
    def plan_feed(self, slot: int, speculation_context: SpeculationContext | None) -> Feed:
        """Return the next feed. `speculation_context` is None if the session cannot rewind."""

    @property
    def matcher_to_mask(self) -> Matcher | None:
        """The matcher whose mask `update_from_output` will need, for prefetching."""
        return None

    def request_candidates(self, logits: list[Logits]) -> None:  # noqa: B027
        """Request top candidates from `logits`, before any task in the batch reads its rows."""

    @abstractmethod
    def update_from_output(self, feed: Feed, logits: list[Logits]) -> None:
        """Consume `logits`, which has one row for each position in `feed.outputs`."""


class ScoringTask(Task):
    """Computes the log probability of `answer_tokens` and an end token after `prompt`."""

    def __init__(
        self, prompt: Sequence[int], answer_tokens: Sequence[int], end_tokens: Sequence[int]
    ) -> None:
        super().__init__(prompt)
        self.sequence += answer_tokens
        self.logprob = 0.0
        self._end_tokens = list(end_tokens)

    @property
    def cacheable_token_count(self) -> int:
        return self.prompt_token_count - 1

    def advance_without_logits(self) -> None:
        """Do nothing, because every token of the answer requires logits."""

    def plan_feed(self, slot: int, speculation_context: SpeculationContext | None) -> Feed:
        outputs = list(range(self.cacheable_token_count, len(self.sequence)))
        return Feed(
            slot, self.computed_token_count, self.sequence[self.computed_token_count :], outputs
        )

    def update_from_output(self, feed: Feed, logits: list[Logits]) -> None:
        *answer_logits, end_logits = (row.to_array() for row in logits)
        for token, token_logits in zip(
            self.sequence[self.prompt_token_count :], answer_logits, strict=True
        ):
            self.logprob += float(log_softmax(token_logits)[token])
        self.logprob += float(np.logaddexp.reduce(log_softmax(end_logits)[self._end_tokens]))
        self.finish_reason = FinishReason.EOS_TOKEN
