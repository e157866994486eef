"""The public cursor, for backends that run their own decoding loop without the scheduler."""

import copy
import functools
import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from constrain.chat.prompts import infer_reply_format, is_chat_prompt
from constrain.constraints.base import Constraint
from constrain.constraints.reply import ReplySpec
from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.options import parse_options
from constrain.decoding.timer import GenerationTimer
from constrain.decoding.truncation import (
    TRUNCATION_MESSAGES,
    OnBudget,
    OnSpoiled,
    warn_closed_early,
)
from constrain.engine.output_processor import OutputProcessor, ToolCallIds, create_raw_result
from constrain.faithfulness.detection import find_distortions
from constrain.faithfulness.resolution import requires_resolution
from constrain.matchers.vocabulary import Vocabulary
from constrain.results import FinishReason, Generation, Timings


class Cursor[T = Any](ReplyCursor[T]):
    """The state of one output, for a host that runs its own decoding loop.

    Call `restrict` on each step's logits, `advance` with the sampled token, and finally `result`.

    Args:
        constraint: The constraint that the output must satisfy.
        vocabulary: The model's vocabulary.
        max_tokens: The output's token budget.
        on_budget: "raise" if the budget runs out, or "close" to force a valid suffix in time.
        on_spoiled: "raise" if the mask has distorted a value, or "keep" the value.
        answer_first: A cursor cannot run answer resolution. Unless this is False, a chat answer
            whose first token is forbidden is therefore reported as distorted.
        time_limit: Seconds after which `advance` raises `GenerationFailed`.
        end_tokens: The tokens that end an output. The default is the vocabulary's end tokens.
        spare_step: Reserve one token of the budget for the end token.
        banned_tokens: Tokens that a forced suffix must not contain.
        leading_space: Allow a leading space, which is excluded from the output's text.
        prompt: The prompt's tokens. If they end by opening a reasoning block, the model can
            generate the reasoning.
    """

    def __init__(
        self,
        constraint: Constraint[T],
        vocabulary: Vocabulary,
        max_tokens: int | None = None,
        *,
        on_budget: OnBudget = "raise",
        on_spoiled: OnSpoiled = "raise",
        answer_first: bool | Literal["auto"] = "auto",
        time_limit: float | None = None,
        end_tokens: Iterable[int] | None = None,
        spare_step: bool = False,
        banned_tokens: Iterable[int] = (),
        leading_space: bool = False,
        prompt: Sequence[int] = (),
    ) -> None:
        parse_options({"on_budget": on_budget, "on_spoiled": on_spoiled, "max_tokens": max_tokens})
        super().__init__(
            ReplySpec.from_constraint(constraint, infer_reply_format(vocabulary, prompt)),
            vocabulary,
            max_tokens,
            may_close=on_budget == "close",
            end_tokens=end_tokens,
            spare_step=spare_step,
            banned_tokens=banned_tokens,
            leading_space=leading_space,
            prompt=prompt,
        )
        self.constraint = constraint
        self.warned = False
        """True if `ClosedEarlyWarning` was already issued, so that `result` does not repeat it."""
        self._on_spoiled = on_spoiled
        self._is_chat = answer_first is True or is_chat_prompt(vocabulary, prompt)
        self._is_unresolved = self._is_chat and requires_resolution(self.reply, answer_first)
        self._deadline = None if time_limit is None else time.monotonic() + time_limit
        self._timer = GenerationTimer()

    def advance(self, token: int) -> None:
        """Append the sampled `token`. Raises `GenerationFailed` if the constraint forbids it."""
        if self._deadline is not None and time.monotonic() >= self._deadline:
            raise self.create_error(
                f"the output is unfinished: {TRUNCATION_MESSAGES[FinishReason.TIME_LIMIT]}"
            )
        super().advance(token)
        # Copy before updating, because forks share the timer.
        self._timer = copy.copy(self._timer)
        self._timer.record_token()

    def timings(self) -> Timings:
        """Return the seconds from the cursor's creation to its first and its last token."""
        return self._timer.get_timings()

    def result(
        self, cut_by: FinishReason = FinishReason.MAX_TOKENS, **details: Any
    ) -> Generation[T]:
        """Validate the output and return it as a `Generation`.

        Args:
            cut_by: The finish reason to use if the output did not reach an end token.
            details: Additional fields of the `Generation`.
        """
        details.setdefault("timings", self.timings())
        details.setdefault("prompt", self.prompt_text)
        find_output_distortions = functools.partial(
            find_distortions,
            self,
            None,
            None,
            is_chat=self._is_chat,
            is_unresolved=self._is_unresolved,
        )
        raw_result = create_raw_result(
            self, cut_by, ToolCallIds(), details, find_output_distortions
        )
        processor = OutputProcessor(self.reply, self._on_spoiled)
        generation = processor.process(raw_result, enable_warning=False)
        # Warning from this frame attributes the warning to the caller.
        if generation.closed and not self.warned:
            warn_closed_early()
        return generation
