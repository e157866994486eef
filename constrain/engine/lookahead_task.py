"""Unconstrained greedy lookahead from a step at which the top token was masked.

One token rarely identifies the unconstrained value: "." after "42" may end a sentence or start
".5".
"""

from collections.abc import Callable

from constrain.decoding.logits import Logits
from constrain.decoding.masked_steps import MaskedStep
from constrain.decoding.protocols import Feed
from constrain.decoding.speculative.proposers import SpeculationContext
from constrain.engine.driver import SchedulerDriver
from constrain.engine.generation_task import GenerationTask
from constrain.engine.task import Task
from constrain.faithfulness.steps import EOS_MARKER, LookaheadStopPredicate
from constrain.results import FinishReason

_MAX_LOOKAHEAD_TOKENS = 24
"""More tokens reach the end of longer strings, at the cost of one forward pass each."""


class _LookaheadTask(Task):
    """Greedily continues `prompt` without a mask, in the same kind of session as `parent_task`."""

    def __init__(
        self, prompt: list[int], parent_task: GenerationTask, should_stop: Callable[[bytes], bool]
    ) -> None:
        super().__init__(prompt)
        self.cache_salt = parent_task.cache_salt
        self.lora = parent_task.lora
        self.open_dedicated_session = parent_task.open_dedicated_session
        self.batch_size = parent_task.batch_size
        self.text = b""
        self._cursor = parent_task.cursor
        self._should_stop = should_stop
        self._max_sequence_length = min(
            len(prompt) + _MAX_LOOKAHEAD_TOKENS, parent_task.context_size
        )

    @property
    def has_remaining_tokens(self) -> bool:
        return len(self.sequence) < self._max_sequence_length

    def advance_without_logits(self) -> None:
        """Do nothing, because an unconstrained continuation has no forced tokens."""

    def plan_feed(self, slot: int, speculation_context: SpeculationContext | None) -> Feed:
        return Feed(
            slot,
            self.computed_token_count,
            self.sequence[self.computed_token_count :],
            [len(self.sequence) - 1],
        )

    def update_from_output(self, feed: Feed, logits: list[Logits]) -> None:
        self.computed_token_count = len(self.sequence)
        token = logits[-1].top_token
        piece = b"" if token is None else self._cursor.vocabulary.text_of(token)
        self.text += piece or EOS_MARKER
        if token is not None:
            self.sequence.append(token)
        if not piece or not self.has_remaining_tokens or self._should_stop(self.text):
            self.finish_reason = FinishReason.EOS_TOKEN


def run_lookahead(
    driver: SchedulerDriver,
    task: GenerationTask,
    masked_step: MaskedStep,
    should_stop: LookaheadStopPredicate,
) -> bytes:
    """Return the unconstrained continuation after the top token of `masked_step` in `task`."""
    assert masked_step.top_token is not None and masked_step.top_token.token is not None
    prompt = [*task.get_sequence_before(masked_step.step_index), masked_step.top_token.token]
    lookahead_task = _LookaheadTask(prompt, task, should_stop)
    if lookahead_task.has_remaining_tokens:
        driver.run_task(lookahead_task)
    if lookahead_task.error is not None:
        raise lookahead_task.error
    return lookahead_task.text
