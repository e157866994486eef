"""The decoding state of one output, shared by the backend hooks and the scheduler."""

import copy
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from constrain.constraints.reply import ReplySpec
from constrain.decoding import digits, repeated_tool_calls
from constrain.decoding.masked_steps import DecodingPosition, MaskedStep
from constrain.decoding.masking import mask_logits
from constrain.errors import BackEndFailed, GenerationFailed
from constrain.matchers.base import OutputParts
from constrain.matchers.completion.budget import TokenBudget
from constrain.matchers.leading_space import allow_leading_space
from constrain.matchers.vocabulary import (
    LogitsArray,
    TokenBitmask,
    TokenMask,
    Vocabulary,
    set_token_bit,
)


class ReplyCursor[T = Any]:
    """Internal: masks logits and enforces the token budget. See `Cursor` for the arguments."""

    def __init__(
        self,
        reply: ReplySpec[T],
        vocabulary: Vocabulary,
        max_tokens: int | None,
        *,
        may_close: bool,
        end_tokens: Iterable[int] | None = None,
        spare_step: bool = False,
        banned_tokens: Iterable[int] = (),
        leading_space: bool = False,
        prompt: Sequence[int] = (),
    ) -> None:
        self.prompt = prompt
        self.reply = reply
        self.vocabulary = vocabulary
        self.max_tokens = max_tokens
        self.end_tokens = list(end_tokens or vocabulary.end_tokens)
        self.may_close = may_close
        self.tokens: list[int] = []
        """The generated tokens, without the end token."""
        self.data = b""
        self.ended = False
        self.steered = False
        self.byte_count_before_completion = 0
        """The length of `data` before the token budget first changed the output."""
        self.token_count_before_completion = 0
        """The length of `tokens` at the same point."""
        self.is_trimmed = False
        self.masked_steps: tuple[MaskedStep, ...] = ()
        self.matcher = reply.create_matcher(vocabulary, max_tokens)
        if leading_space and self._can_have_leading_space():
            self.matcher = allow_leading_space(self.matcher)
        self._banned_tokens = frozenset(banned_tokens)
        self._reserve_end_token = spare_step
        self.budget = self._create_budget()
        self._fallback_reply = reply.exclude_repeated_tools()

    def _create_budget(self) -> TokenBudget | None:
        if self.max_tokens is None or self.matcher.is_unconstrained:
            return None
        budget = TokenBudget(self.max_tokens - len(self.tokens), self._banned_tokens)
        budget.initialize_plan(self.matcher, reserve_end_token=self._reserve_end_token)
        if self.may_close:
            return budget
        # An unlimited budget forces no completion, but still masks dead ends.
        budget.remaining_token_count = math.inf
        return budget if self.matcher.has_dead_ends else None

    def _can_have_leading_space(self) -> bool:
        if self.reply.has_segments or self.matcher.is_unconstrained:
            return False
        # An opening brace is unaffected by a leading space, and forcing it saves a forward pass.
        return not (
            self.reply.constraint.is_json and self.matcher.compute_forced_token() is not None
        )

    @functools.cached_property
    def prompt_text(self) -> str:
        return self.vocabulary.shown(self.prompt)

    def get_parts(self, is_final: bool = True) -> OutputParts:
        return self.matcher.split_output(self.data, is_final)

    @property
    def answer(self) -> bytes:
        """The constrained part of the output generated so far."""
        return self.get_parts().answer or b""

    @property
    def text(self) -> str:
        """`answer`, decoded as UTF-8."""
        return self.answer.decode(errors="replace")

    def reasoning(self) -> bytes | None:
        """Return the reasoning generated so far, without a possible prefix of its end marker."""
        return self.get_parts(is_final=self.ended).reasoning

    @property
    def closing(self) -> bool:
        """True if the token budget has changed the output, or will change its next token."""
        return self.steered or (self.budget is not None and self.budget.is_top_token_rejected)

    @property
    def out_of_tokens(self) -> bool:
        """True if the output has reached `max_tokens`."""
        return self.max_tokens is not None and len(self.tokens) >= self.max_tokens

    def fork(self) -> Self:
        """Return an independent copy, for example for a beam or a draft."""
        forked_cursor = copy.copy(self)
        forked_cursor.tokens = list(self.tokens)
        forked_cursor.matcher = self.matcher.fork()
        forked_cursor.budget = self.budget and self.budget.fork()
        return forked_cursor

    def rollback(self, checkpoint: Self) -> None:
        """Restore the state of `checkpoint`, a previous fork of this cursor."""
        vars(self).update(vars(checkpoint.fork()))

    def reduce_max_tokens(self, max_tokens: int) -> None:
        if self.max_tokens is not None and max_tokens < self.max_tokens:
            self.max_tokens = max_tokens
            self.budget = self._create_budget()

    def can_end(self) -> bool:
        """Return True if the output satisfies the constraint without further tokens."""
        return self.matcher.is_accepting()

    def must_end(self) -> bool:
        """Return True if the output satisfies the constraint and no further text is allowed."""
        return self.matcher.is_terminated() and self.matcher.is_accepting()

    def create_error(self, reason: str) -> GenerationFailed:
        return GenerationFailed(reason, self.data.decode(errors="replace"))

    def restrict(self, scores: LogitsArray, *, ranked: bool = True) -> LogitsArray:
        """Return a copy of the logits `scores` with every forbidden token set to minus infinity.

        Pass `ranked=False` if `scores` are not the model's logits, so that its preference is not
        inferred from them. Raises `GenerationFailed` if no token is allowed.
        """
        if self.matcher.is_unconstrained:
            return scores.copy()
        end_tokens = self.position.get_end_tokens_in_range(scores)
        if ranked and self._is_eos_during_reasoning(scores):
            self.matcher.force_reasoning_end()
        if ranked and self._can_exclude_repeated_tools() and not self.allows(int(scores.argmax())):
            self._exclude_repeated_tools()
        mask, masked_logits = self._mask_logits(scores, end_tokens)
        if ranked:
            if repeated_tool_calls.can_answer_tool_result(self.reply, self.matcher, self.data):
                repeated_tool_calls.redistribute_probability_to_answer(
                    self.reply, self.vocabulary, scores, masked_logits
                )
            self._mask_non_ascii_digits(scores, masked_logits)
            self.masked_steps += self.position.redistribute_probability(scores, masked_logits)
        if self.budget is not None and masked_logits.max() > -np.inf:
            self.budget.mask_logits(self.matcher, masked_logits, scores, end_tokens, ranked)

        max_logit = masked_logits.max()
        if np.isnan(max_logit):
            generated_text = self.data.decode(errors="replace")
            raise BackEndFailed("the model's logits contain NaN", generated_text)
        if max_logit == -np.inf:
            if not self.can_end():
                raise self._create_dead_end_error(mask, scores)
            # An option such as min_new_tokens has banned the end token, the only valid token.
            masked_logits[end_tokens[0]] = 0
        return masked_logits

    def _mask_non_ascii_digits(self, logits: LogitsArray, masked_logits: LogitsArray) -> None:
        if digits.should_mask_non_ascii_digits(self.matcher, logits, masked_logits):
            has_non_ascii_context = digits.has_non_ascii_digits(
                self.prompt_text + self.data.decode(errors="ignore")
            )
            if not has_non_ascii_context:
                digits.mask_non_ascii_digits(self.vocabulary, masked_logits)

    def _is_eos_during_reasoning(self, logits: LogitsArray) -> bool:
        """Return True if the top token is a forbidden end token inside the reasoning.

        If that token were only masked, the model would continue and never generate the end marker.
        """
        if not self.matcher.is_reasoning:
            return False
        return int(logits.argmax()) in self.end_tokens and not self.can_end()

    def _can_exclude_repeated_tools(self) -> bool:
        return self._fallback_reply is not None and repeated_tool_calls.is_at_tool_call_start(
            self.reply, self.matcher, self.data
        )

    def _exclude_repeated_tools(self) -> None:
        """Switch to a matcher without the tools that were just called.

        A model that is forced to call a tool against its preference tends to repeat its last call.
        """
        assert self._fallback_reply is not None
        self.matcher = self._fallback_reply.create_matcher(self.vocabulary, self.max_tokens)
        self._fallback_reply = None
        for token in self.tokens:
            self.matcher.accept_bytes(self.matcher.get_token_piece(token) or b"")
        self.budget = self._create_budget()

    def compute_packed_mask(self) -> TokenBitmask:
        """Return the allowed tokens. Confirm the sampled one with `can_accept_without_mask`."""
        try:
            mask = self.matcher.compute_bitmask()
        except GenerationFailed as error:
            raise self.create_error(str(error)) from None
        can_end = self.can_end()
        for token in self.end_tokens:
            set_token_bit(mask, token, can_end)
        return mask

    def can_accept_without_mask(self, token: int) -> bool:
        """Return True if `restrict` would not mask `token`, without computing the mask."""
        if not self.allows(token):
            return False
        if token in self.end_tokens:
            return True
        if self.matcher.compute_forced_token() not in (None, token):
            return False
        if digits.is_non_ascii_digit_candidate(self.matcher, token):
            return False
        return self.budget is None or self.budget.can_accept_token(
            self.matcher, token, has_alternatives=True
        )

    def _mask_logits(
        self, logits: LogitsArray, end_tokens: list[int]
    ) -> tuple[TokenMask, LogitsArray]:
        try:
            return mask_logits(self.matcher, logits, end_tokens)
        except GenerationFailed as error:
            raise self.create_error(str(error)) from None

    @property
    def position(self) -> DecodingPosition:
        is_json = self.reply.constraint.is_json
        return DecodingPosition(self.matcher, self.data, len(self.tokens), self.end_tokens, is_json)

    def _create_dead_end_error(self, mask: TokenMask, logits: LogitsArray) -> GenerationFailed:
        if mask.any() and not (logits[mask] > -np.inf).any():
            return self.create_error(
                "an option or a logits processor has banned every token that the constraint "
                "allows; check banned_tokens, logit_bias and the logits processors"
            )
        return self.create_error(
            f"dead end: no token of this vocabulary can follow {self.text[-60:]!r}"
        )

    def allows(self, token: int) -> bool:
        """Return True if the constraint allows `token` next, ignoring the token budget."""
        if self.ended:
            return False
        if token in self.end_tokens:
            return self.matcher.is_accepting()
        piece = self.matcher.get_token_piece(token)
        return piece is not None and self.matcher.can_accept_bytes(piece)

    def forced(self) -> int | None:
        """Return the next token if the constraint forces it, otherwise None."""
        if self.must_end():
            return self.end_tokens[0]
        if self._can_exclude_repeated_tools():
            # The model's top token determines which tools are allowed here.
            return None
        token = None if self.can_end() else self.matcher.compute_forced_token()
        if token is None or not self.allows(token):
            return None
        is_within_budget = self.budget is None or self.budget.can_accept_forced_token(
            self.matcher, token
        )
        return token if is_within_budget else None

    def is_allowed_within_budget(self, token: int) -> bool:
        """Return True if both the constraint and the token budget allow the text token `token`."""
        if not self.allows(token):
            return False
        return self.budget is None or self.budget.can_accept_token(self.matcher, token)

    def advance(self, token: int) -> None:
        """Append the sampled `token`. Raises `GenerationFailed` if the constraint forbids it."""
        if not self.allows(token):
            raise self.create_error(
                f"token {token} was sampled although the constraint forbids it; "
                "an option or a logits processor has overridden the mask"
            )
        self.accept_token(token)

    def accept_token(self, token: int) -> None:
        """Append `token`, which the caller has verified to be allowed."""
        if not self.steered:
            self.byte_count_before_completion = len(self.data)
            self.token_count_before_completion = len(self.tokens)
        if self.budget is not None:
            self.steered |= self.budget.accept_token(token)
        if token in self.end_tokens:
            self.ended = True
            return
        piece = self.matcher.get_token_piece(token) or b""
        self.tokens.append(token)
        self.data += piece
        try:
            self.matcher.accept_bytes(piece)
        except GenerationFailed as error:
            raise self.create_error(str(error)) from None

    def trim(self, size: int) -> None:
        """Truncate the output to `size` bytes at a stop string. No further token may follow."""
        self.data = self.data[:size]
        self.steered &= size > self.byte_count_before_completion
        self.is_trimmed = True
