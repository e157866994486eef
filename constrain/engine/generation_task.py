"""The scheduler task that decodes one output: it plans each feed and consumes the logits."""

import enum
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from constrain.decoding.constrained_sampler import ConstrainedSampler
from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.jump_forward import (
    JumpForwardStep,
    JumpForwardVerifier,
    can_hide_distortion,
)
from constrain.decoding.logits import Logits
from constrain.decoding.options import Options
from constrain.decoding.prompt_scoring import PromptScorer
from constrain.decoding.protocols import Feed
from constrain.decoding.speculative.drafter import DraftPlanner
from constrain.decoding.speculative.proposers import Draft, SpeculationContext
from constrain.decoding.stop_strings import find_stop_string
from constrain.decoding.token_healing import TokenHealer
from constrain.engine.generation_statistics import GenerationStatistics
from constrain.engine.local_resolution import LocalResolution, Resolver
from constrain.engine.slots import get_common_prefix_length
from constrain.engine.task import Task
from constrain.faithfulness.repairs import StringRepairer
from constrain.faithfulness.resolution import MAX_VALUE_TOKENS, Resolution
from constrain.matchers.base import Matcher, RawToolCall
from constrain.results import FinishReason

type StopPredicate = Callable[[ReplyCursor], bool]

_MIN_RESERVED_CELLS = 16
"""Reserved even for an output that already exceeds the typical length."""
_MAX_VERIFIED_FORCED_TOKENS = 10
"""The number of forced tokens that get logits while the output can still be rolled back."""


class Phase(enum.Enum):
    """The purpose of a generation task's next logits."""

    SCORING_PROMPT = enum.auto()
    HEALING = enum.auto()
    """Resampling the prompt's last token."""
    DECODING = enum.auto()
    """Sampling the output's tokens under the mask."""
    RESOLVING = enum.auto()
    """Running a request of answer resolution, whose tokens are not part of the output."""
    FORCING = enum.auto()
    """Scoring tokens that are already decided, for processors or log probabilities."""
    VERIFYING_JUMP = enum.auto()
    """Checking whether the model would have continued past the forced end of the output."""


class OutputSnapshot(NamedTuple):
    """The published state of an output, which other threads can read during decoding."""

    token_count: int = 0
    answer: bytes = b""
    reasoning: bytes = b""
    calls: tuple[RawToolCall, ...] = ()


class GenerationTask(Task):
    """Decodes one constrained output. `LocalOutput` creates it and documents its arguments."""

    def __init__(
        self,
        prompt: Sequence[int],
        cursor: ReplyCursor,
        sampler: ConstrainedSampler,
        options: Options,
        *,
        context_size: int,
        budget_finish_reason: FinishReason,
        seed: int,
        enable_token_healing: bool,
        should_stop: StopPredicate | None,
        resolver: Resolver | None,
    ) -> None:
        super().__init__(prompt)
        self.cursor = cursor
        self.options = options
        self.context_size = context_size
        self.budget_finish_reason = budget_finish_reason
        """The finish reason to report when the cursor's token budget runs out."""
        self.cache_salt = options.cache_salt
        self.lora = options.lora or {}
        self.cancel_event = options.cancel
        self.snapshot = OutputSnapshot()
        self.sampler = sampler
        self._active_sampler = sampler
        """The sampler of the next token. During answer resolution, it is an auxiliary one."""
        self._truncated_length = math.inf
        """The shortest length that `sequence` was truncated to while consuming the last logits."""
        self._should_stop = should_stop
        self._output_start = len(prompt)
        self.statistics = GenerationStatistics(seed)
        self._stop_strings = [stop.encode() for stop in options.stop]
        self._start_time: float | None = None
        self._prompt_scorer = PromptScorer(prompt, cursor.vocabulary, options.input_logprobs)
        # Logprobs require the logits of forced tokens, so those are evaluated as drafts.
        self._can_jump_forward = options.jump_forward and options.logprobs is None
        self._jump_verifier = JumpForwardVerifier(sampler)
        self._healer = None
        requires_logprobs = options.logprobs is not None or options.input_logprobs is not None
        self.phase = Phase.SCORING_PROMPT if self._prompt_scorer.is_in_progress else Phase.DECODING
        if enable_token_healing and len(prompt) > 1 and not requires_logprobs:
            self._healer = TokenHealer(cursor, prompt[-1])
            if self._healer.is_needed:
                self.phase = Phase.HEALING
        self._resolver = resolver
        self.first_attempt = resolver and resolver.first_attempt
        self._resolution: LocalResolution | None = None
        self._can_rewind = True
        self._repairer = StringRepairer(cursor)
        self._pending_tokens: deque[int] = deque()
        self._draft: Draft | None = None
        self._draft_planner = DraftPlanner(options.draft, options.cache_salt)
        self._unforced_position: int | None = None
        """The sequence length at which the next token was last found not to be forced."""

    @property
    def resolution(self) -> Resolution | None:
        """The result of answer resolution, if that has run and finished."""
        return None if self._resolution is None else self._resolution.result

    @property
    def _rollback_checkpoint(self) -> ReplyCursor | None:
        """The state that the output may be rolled back to, or None if all of it is final."""
        return (self.first_attempt and self.first_attempt.start) or self._repairer.committed_cursor

    @property
    def _should_verify_forced_tokens(self) -> bool:
        attempt = self.first_attempt
        return self._repairer.committed_cursor is not None or bool(
            attempt and attempt.should_verify_forced_tokens
        )

    @property
    def _should_jump_forward(self) -> bool:
        return self._can_jump_forward and not self._should_verify_forced_tokens

    def publish_progress(self) -> None:
        cursor = self.cursor if self.is_finished else self._rollback_checkpoint or self.cursor
        parts = cursor.get_parts(is_final=self.is_finished and self.error is None)
        self.snapshot = OutputSnapshot(
            len(cursor.tokens), parts.answer or b"", parts.reasoning or b"", parts.calls
        )
        super().publish_progress()

    @property
    def cacheable_token_count(self) -> int:
        if self.phase is Phase.SCORING_PROMPT:
            return self._prompt_scorer.get_next_positions().start
        if self.phase is Phase.HEALING:
            return self.prompt_token_count - 2
        if pending_jumps := self._jump_verifier.pending_jumps:
            return pending_jumps[0].position
        return super().cacheable_token_count

    def estimate_remaining_cells(self, typical_output_length: int) -> int:
        generated_count = len(self.cursor.tokens)
        expected_count = max(typical_output_length - generated_count, _MIN_RESERVED_CELLS)
        if self.cursor.max_tokens is not None:
            expected_count = min(expected_count, self.cursor.max_tokens - generated_count)
        return super().estimate_remaining_cells(typical_output_length) + expected_count

    def advance_without_logits(self) -> None:
        if self._start_time is None:
            self._start_time = time.monotonic()
        time_limit = self.options.time_limit
        if time_limit is not None and time.monotonic() - self._start_time >= time_limit:
            self.finish_reason = FinishReason.TIME_LIMIT
        elif self._is_generating:
            self._accept_forced_tokens()

    @property
    def _has_started(self) -> bool:
        return self._start_time is not None

    @property
    def _is_generating(self) -> bool:
        """False while logits are needed only for the prompt or the final jump verification."""
        return self.phase in (Phase.DECODING, Phase.RESOLVING, Phase.FORCING)

    def plan_feed(self, slot: int, speculation_context: SpeculationContext | None) -> Feed:
        self._can_rewind = speculation_context is not None
        if self.phase is Phase.SCORING_PROMPT:
            scored_positions = self._prompt_scorer.get_next_positions()
            tokens = self.sequence[self.computed_token_count : scored_positions.stop]
            return Feed(slot, self.computed_token_count, tokens, list(scored_positions))

        self._draft = None
        last_position = len(self.sequence) - 1
        jump_positions = [jump.position for jump in self._jump_verifier.pending_jumps]
        if self.phase is Phase.HEALING:
            # The last token usually stays, so evaluate it too if the session can rewind.
            outputs = (
                [last_position - 1, last_position] if speculation_context else [last_position - 1]
            )
        elif self.phase is Phase.VERIFYING_JUMP:
            outputs = jump_positions
        else:
            if speculation_context and self.options.jump_forward:
                cursor = self._active_sampler.cursor
                self._draft = self._draft_planner.create_draft(
                    cursor, self.sequence, slot, speculation_context, self._should_jump_forward
                )
            outputs = jump_positions + (
                self._draft.get_positions_to_verify(self._max_verified_forced_tokens)
                if self._draft
                else [last_position]
            )
        tokens = self._draft.context if self._draft else self.sequence
        return Feed(
            slot,
            self.computed_token_count,
            tokens[self.computed_token_count : outputs[-1] + 1],
            outputs,
        )

    @property
    def _max_verified_forced_tokens(self) -> float:
        """The number of a draft's forced tokens that require logits."""
        if not self._can_jump_forward:
            return math.inf
        return _MAX_VERIFIED_FORCED_TOKENS if self._should_verify_forced_tokens else 0

    @property
    def _is_sampling_next_token(self) -> bool:
        """True if the last logits of the planned feed determine the next token of the sequence."""
        has_draft = self._draft is not None and len(self._draft.context) > len(self.sequence)
        return self._is_generating and not has_draft

    @property
    def matcher_to_mask(self) -> Matcher | None:
        return self._active_sampler.matcher_to_mask if self._is_sampling_next_token else None

    def request_candidates(self, logits: list[Logits]) -> None:
        if self._is_sampling_next_token:
            self._active_sampler.request_candidates(logits[-1])

    def update_from_output(self, feed: Feed, logits: list[Logits]) -> None:
        logits_by_position = dict(zip(feed.outputs, logits, strict=True))
        valid_length = feed.start + len(feed.tokens)
        self._truncated_length = math.inf
        if self.phase is Phase.SCORING_PROMPT:
            self._prompt_scorer.update_from_output(logits_by_position)
            if not self._prompt_scorer.is_in_progress:
                self.phase = Phase.DECODING
        elif self.phase is Phase.HEALING:
            assert self._healer is not None
            valid_length = self._heal_last_token(self._healer, logits_by_position)
        else:
            self._verify_jumps(logits_by_position, valid_length=len(self.sequence))
            if self._draft is not None:
                valid_length = min(
                    valid_length, self._verify_draft(self._draft, logits_by_position)
                )
                self._verify_jumps(
                    logits_by_position, valid_length=int(min(valid_length, self._truncated_length))
                )
            elif not self.is_finished:
                self._decode_next_token(logits[-1])
        self.computed_token_count = int(
            min(valid_length, self.cacheable_token_count, self._truncated_length)
        )

    def _heal_last_token(self, healer: TokenHealer, logits_by_position: dict[int, Logits]) -> int:
        """Resample the prompt's last token. Return how many computed tokens stay valid."""
        last_position = self.prompt_token_count - 1
        biased_logits = self.sampler.apply_logit_bias(
            logits_by_position[last_position - 1].to_array()
        )
        token = self.sampler.sampler.pick(healer.mask_logits(biased_logits))
        self.phase = Phase.DECODING
        attempt = self.first_attempt
        if attempt is not None and attempt.check_first_masked_step(self.cursor.masked_steps[-1]):
            self._start_resolution()
            return last_position
        if attempt is not None and attempt.is_committed:
            self.first_attempt = None
        if token == healer.last_token:
            if last_position not in logits_by_position:
                return last_position
            self._accept_forced_tokens()
            if len(self.sequence) == self.prompt_token_count:
                self._decode_next_token(logits_by_position[last_position])
            return last_position + 1
        self.first_attempt = None
        for suffix_token in healer.get_output_tokens(token) or ():
            self.accept_token(suffix_token)
        # The model continues from the healed token, while the output contains only its suffix.
        self.sequence[last_position:] = [token]
        self._output_start = len(self.sequence) - len(self.cursor.tokens)
        self._accept_forced_tokens(is_after_sampling=True)
        return last_position

    def _verify_jumps(self, logits_by_position: dict[int, Logits], valid_length: int) -> None:
        verifier = self._jump_verifier
        if verifier.pending_jumps:
            verifier.verify_jumps(logits_by_position, valid_length)
        if self.phase is Phase.VERIFYING_JUMP and not verifier.pending_jumps:
            self.finish_reason = FinishReason.EOS_TOKEN

    def _verify_draft(self, draft: Draft, logits_by_position: dict[int, Logits]) -> int:
        """Decode while the sampled tokens match `draft`. Return the matching sequence length.

        Tokens are sampled as without a draft and only compared, which preserves the distribution.
        """
        self.statistics.drafted_token_count += draft.guessed
        position = len(self.sequence)
        while True:
            if position == len(self.sequence):
                if self.is_finished or self.cursor.ended or position - 1 not in logits_by_position:
                    return position
                self._decode_next_token(logits_by_position[position - 1])
                if position < min(len(self.sequence), self._truncated_length):
                    draft.notify_listener(position, self.sequence[position])
            if position >= min(len(self.sequence), self._truncated_length):
                return position
            if position == len(draft.context) or self.sequence[position] != draft.context[position]:
                return position
            if position in draft.guessed_at:
                self.statistics.accepted_token_count += 1
            position += 1

    def _decode_next_token(self, logits: Logits) -> None:
        """Sample and accept a token from `logits`, and then the tokens that it forces."""
        if self.phase is Phase.FORCING and self._try_force_next_token(logits):
            return
        if self.phase is Phase.DECODING and self._rollback_checkpoint is not None:
            if self._try_rollback(logits):
                return
            if (
                self._can_jump_forward
                and self.phase is Phase.DECODING
                and not self.cursor.must_end()
            ):
                self.statistics.forced_token_count += self.cursor.forced() is not None
        if self.phase is Phase.RESOLVING:
            self._advance_resolution(logits)
            return
        token = self.sampler.try_sample_from_candidates(logits)
        if token is not None:
            self.accept_token(token, is_verified=True)
        else:
            self.accept_token(self.sampler.sample_token(logits.to_array(), self.sequence))
        self._accept_forced_tokens(is_after_sampling=True)

    def _try_rollback(self, logits: Logits) -> bool:
        """Start answer resolution, or repair a string. Return True if `logits` are now stale."""
        top_token = self.sampler.get_top_token(logits, self.sequence)
        if top_token is None:
            return False
        if self.first_attempt is not None and self.first_attempt.check_top_token(top_token, logits):
            sequence = list(self.sequence)
            self._start_resolution()
            return self.phase is not Phase.RESOLVING or self.sequence != sequence
        repair = None if self.cursor.allows(top_token) else self._repairer.find_repair(top_token)
        if repair is None:
            return False
        self._set_sequence(self.get_sequence_before(len(repair.rollback_cursor.tokens)))
        self._rollback(repair.rollback_cursor)
        self._force_tokens(self.cursor.vocabulary.spell(repair.text) or ())
        return True

    def _rollback(self, checkpoint: ReplyCursor) -> None:
        self.cursor.rollback(checkpoint)
        self.sampler.copy_token_records(self.sampler, len(checkpoint.tokens))

    def _force_tokens(self, tokens: Sequence[int]) -> None:
        """Append `tokens` now, or queue them if each requires logits."""
        if self._can_jump_forward:
            for token in tokens:
                if not self.is_finished:
                    self.accept_token(token)
        elif tokens:
            self._pending_tokens.extend(tokens)
            self.phase = Phase.FORCING

    def _try_force_next_token(self, logits: Logits) -> bool:
        """Accept the next queued token. If it is banned, clear the queue and return False."""
        token = self._pending_tokens.popleft()
        is_allowed = self.sampler.try_force_token(token, logits.to_array(), self.sequence)
        if is_allowed:
            self.accept_token(token)
        else:
            self._pending_tokens.clear()
        if not self._pending_tokens:
            self.phase = Phase.DECODING
        return is_allowed

    def _start_resolution(self) -> None:
        """Roll the output back to the start of the answer, and start answer resolution."""
        assert self._resolver is not None and self.first_attempt is not None
        start_cursor = self.first_attempt.start
        assert start_cursor is not None
        answer_tokens = self.first_attempt.verified_tokens
        self.first_attempt = None
        self._jump_verifier.pending_jumps.clear()
        self._repairer = StringRepairer(self.cursor)
        self._rollback(start_cursor)
        sequence = self.get_sequence_before(len(start_cursor.tokens))
        self._resolution = self._resolver.start_resolution(
            sequence, answer_tokens, self._can_rewind
        )
        self.phase = Phase.RESOLVING
        self._sync_with_resolution(self._resolution)

    def _advance_resolution(self, logits: Logits) -> None:
        """Sample the next token of the current resolution request from `logits`."""
        resolution = self._resolution
        assert resolution is not None
        token = self.sampler.get_biased_top_token(logits) if resolution.is_greedy else None
        if token is not None:
            resolution.record_probability(token, logits.to_array())
        else:
            token = self._active_sampler.try_sample_from_candidates(logits)
            if token is None:
                token = self._active_sampler.sample_token(logits.to_array(), self.sequence)
            self.sampler.sampler.accept(token)
        self.sequence.append(token)
        has_new_context = resolution.accept_token(token)
        self.statistics.resolution_token_count = resolution.token_count
        if has_new_context:
            self._sync_with_resolution(resolution)

    def _sync_with_resolution(self, resolution: LocalResolution) -> None:
        """Switch to the next request of `resolution`, or to generating its result."""
        if resolution.result is None:
            self._set_sequence(resolution.context)
            self._active_sampler = self.sampler.create_auxiliary_sampler(resolution.cursor)
            return
        self._active_sampler = self.sampler
        self.phase = Phase.DECODING
        tokens = resolution.list_output_tokens(self.options.never_sampled)
        self.statistics.resolution_token_count = max(resolution.token_count - len(tokens[:-1]), 0)
        is_final = self._can_jump_forward and bool(tokens) and not resolution.call_tokens
        self._set_sequence(resolution.create_output_context(requires_logits=not is_final))
        self._output_start = len(self.sequence) - len(self.cursor.tokens)
        max_tokens = self.context_size - self._output_start
        if resolution.result.rejection is not None and self.options.on_spoiled == "raise":
            # The output is only reported in the error, so keep it short and force it to complete.
            self.cursor.may_close = True
            grammar = self.cursor.reply.constraint.grammar
            min_length = len(self.cursor.tokens) + len((grammar and grammar.shortest_match) or "")
            max_tokens = min(max_tokens, min_length + MAX_VALUE_TOKENS)
        self.cursor.reduce_max_tokens(max_tokens)
        self._force_tokens(tokens)

    def _accept_forced_tokens(self, is_after_sampling: bool = False) -> None:
        """Accept the tokens that the constraint forces, and queue their verification."""
        if not is_after_sampling and self._unforced_position == len(self.sequence):
            return
        cursor = self._active_sampler.cursor
        jumps = []
        is_first = is_after_sampling
        while self._should_jump_forward and not self.is_finished:
            token = cursor.forced()
            if token is None or self.sampler.logit_bias.get(token) == -np.inf:
                self._unforced_position = len(self.sequence)
                break
            if is_first or cursor.reply.can_distort_value(
                cursor.data, cursor.vocabulary.text_of(token)
            ):
                jumps.append(JumpForwardStep(len(self.sequence) - 1, token, cursor.fork()))
            is_first = False
            self.accept_token(token, is_verified=True)
            if not cursor.ended:
                self.statistics.forced_token_count += 1

        if not self.is_finished:
            # The forced text is evaluated anyway, so each verification costs only a row of logits.
            self._jump_verifier.pending_jumps += jumps
        elif cursor.ended and is_after_sampling and can_hide_distortion(self.cursor, jumps):
            self._jump_verifier.pending_jumps += jumps
            self.phase = Phase.VERIFYING_JUMP
            self.finish_reason = FinishReason.NOT_FINISHED

    def accept_token(self, token: int, is_verified: bool = False) -> None:
        """Append `token` and update `finish_reason`. `is_verified` skips the constraint check."""
        cursor = self.cursor
        previous_byte_count = len(cursor.data)
        self._repairer.observe_token(token)
        if is_verified:
            cursor.accept_token(token)
        else:
            cursor.advance(token)
        self.statistics.timer.record_token()
        self.sampler.sampler.accept(token)
        self.sequence.append(token)
        stop_offset = None
        if self._stop_strings:
            stop_offset = find_stop_string(cursor, self._stop_strings, previous_byte_count)
        if stop_offset is not None:
            cursor.trim(stop_offset)
            self.finish_reason = FinishReason.STOP_SEQUENCE
        elif cursor.ended:
            self.finish_reason = FinishReason.EOS_TOKEN
        elif cursor.out_of_tokens:
            self.finish_reason = self.budget_finish_reason
        elif self._has_started and self._should_stop is not None and self._should_stop(cursor):
            self.finish_reason = FinishReason.CANCELLED
        if self.first_attempt is not None:
            self.first_attempt.update_from_cursor()
            if self.first_attempt.is_committed:
                self.first_attempt = None

    def _set_sequence(self, tokens: list[int]) -> None:
        """Replace the sequence with `tokens`, keeping the computed state of the common prefix."""
        length = get_common_prefix_length(self.sequence, tokens)
        if length < len(self.sequence):
            self._truncated_length = min(self._truncated_length, length)
            self._jump_verifier.truncate_jumps(length)
        self.sequence[:] = tokens
        self._unforced_position = None

    def get_sequence_before(self, step_index: int) -> list[int]:
        """Return the tokens that preceded the output's token at `step_index`."""
        return self.sequence[: self._output_start + step_index]

    def collect_statistics(self) -> dict[str, Any]:
        """Return the fields of the `Generation` that the cursor does not provide."""
        return {
            "input_token_count": self.prompt_token_count,
            "cached_token_count": self.cached_token_count or 0,
            "free_answer": self.resolution and self.resolution.free_answer,
            **self.statistics.collect_fields(self.sampler, self._prompt_scorer, self.options),
        }
