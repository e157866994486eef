"""Token masking that keeps an output completable within the remaining token budget."""

import copy
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from constrain.errors import GenerationFailed
from constrain.matchers.base import (
    NEGLIGIBLE_LOGIT_MARGIN,
    CompletionFailure,
    Matcher,
    iterate_top_tokens,
)
from constrain.matchers.vocabulary import LogitsArray

# Evaluating a token costs one search for a completion suffix. These limits trade that time against
# the number of candidates that the sampler has near the token limit.
_MAX_EXHAUSTIVE_TOKENS = 48
"""If at most this many tokens are allowed, all of them are evaluated."""
_MAX_EXHAUSTIVE_UNRANKED_TOKENS = 512
"""The corresponding limit if the logits do not rank the tokens."""
_TARGET_CANDIDATE_COUNT = 6
_TARGET_CANDIDATE_COUNT_NEAR_LIMIT = 24
_MAX_REJECTIONS = 64
_MAX_INCONCLUSIVE_SEARCHES = 3
_AMPLE_TOKEN_COUNT = 128
"""With more remaining tokens than this, a token stays allowed after an inconclusive search."""
_BACKOFF_STEP_COUNT = 64
"""The steps to skip after an inconclusive search (the slowest case), if the budget is ample."""
_TOKEN_LIMIT_MARGIN = 6
"""With at most this many spare tokens, unevaluated tokens may overrun the budget and are masked."""


class CompletionPlan(NamedTuple):
    """A completion suffix. `tokens` is None while the budget allows one token per byte."""

    text: bytes
    tokens: tuple[int, ...] | None = None

    @property
    def token_count(self) -> int:
        return len(self.text if self.tokens is None else self.tokens)


@dataclass
class _CandidateEvaluation:
    """The result of evaluating the top tokens of one decoding step."""

    valid_tokens: list[int] = field(default_factory=list)
    """The tokens after which a suffix is within the budget, in descending logit order."""
    dead_end_tokens: list[int] = field(default_factory=list)
    """The tokens after which no completion suffix exists."""
    rejection_count: int = 0
    inconclusive_count: int = 0
    """The number of rejections caused by an inconclusive search."""
    is_near_token_limit: bool = False
    preferred_tokens: set[int] | None = None
    """The tokens ranked above the top rejected token, or None if no token was rejected."""
    can_force_completion: bool = True

    def record_rejection(self) -> None:
        self.rejection_count += 1
        self.is_near_token_limit = True
        if self.preferred_tokens is None:
            self.preferred_tokens = set(self.valid_tokens)

    @property
    def has_enough_candidates(self) -> bool:
        target_count = (
            _TARGET_CANDIDATE_COUNT_NEAR_LIMIT
            if self.is_near_token_limit
            else _TARGET_CANDIDATE_COUNT
        )
        return (
            len(self.valid_tokens) >= target_count
            or self.rejection_count + len(self.dead_end_tokens) >= _MAX_REJECTIONS
        )


class TokenBudget:
    """A mask for tokens after which the output cannot complete within `remaining_token_count`."""

    def __init__(self, remaining_token_count: float, banned_tokens: frozenset[int]) -> None:
        self.remaining_token_count = remaining_token_count
        self._banned_tokens = banned_tokens
        self._plan: CompletionPlan | None = None
        self._plans_by_token: dict[int, CompletionPlan] = {}
        self._preferred_tokens: set[int] | None = None
        self._has_inconclusive_search = False
        self._remaining_backoff_steps = 0

    def initialize_plan(self, matcher: Matcher, reserve_end_token: bool) -> None:
        """Find the initial plan, and raise `GenerationFailed` if it exceeds the budget.

        With `reserve_end_token`, one spare token is reserved for the end token.
        """
        plan = self._find_plan(matcher, b"", self.remaining_token_count)
        if isinstance(plan, CompletionFailure):
            return
        if plan.token_count > self.remaining_token_count:
            plan = self._optimize_first_token(matcher, plan)
        if plan.token_count > self.remaining_token_count:
            raise GenerationFailed(
                f"the shortest valid output needs {plan.token_count} tokens, but max_tokens and "
                f"the context size allow only {self.remaining_token_count}; increase max_tokens "
                "or shorten the prompt"
            )
        self._plan = plan
        if reserve_end_token and plan.token_count < self.remaining_token_count:
            self.remaining_token_count -= 1

    def can_accept_token(
        self, matcher: Matcher, token: int, has_alternatives: bool = False
    ) -> bool:
        """Return True if the output may still complete within the budget after `token`.

        If `has_alternatives`, a token with an unknown suffix requires an ample budget.
        """
        plan = self._find_plan_after_token(matcher, token)
        if isinstance(plan, CompletionFailure):
            return plan is CompletionFailure.UNKNOWN and (
                not has_alternatives or self.remaining_token_count > _AMPLE_TOKEN_COUNT
            )
        return plan.token_count < self.remaining_token_count

    def can_accept_forced_token(self, matcher: Matcher, token: int) -> bool:
        """Return True if the budget allows the forced `token`.

        Every suffix starts with the forced text, so an untokenized plan is reused without a search.
        """
        piece = matcher.vocabulary.pieces[token]
        plan = self._plan
        if plan is None or plan.tokens is not None or not plan.text.startswith(piece):
            return self.can_accept_token(matcher, token)
        self._plans_by_token[token] = CompletionPlan(plan.text[len(piece) :])
        return plan.token_count <= self.remaining_token_count

    def mask_logits(
        self,
        matcher: Matcher,
        masked_logits: LogitsArray,
        logits: LogitsArray,
        end_tokens: list[int],
        is_ranked: bool,
    ) -> None:
        """Mask, in `masked_logits`, the tokens that lead to a dead end or exceed the budget.

        `logits` are the values before the constraint's mask. `is_ranked` is False if they do not
        reflect the model's preferences.
        """
        allowed_count = np.count_nonzero(masked_logits > -np.inf)
        is_exhaustive = bool(
            allowed_count
            <= (_MAX_EXHAUSTIVE_TOKENS if is_ranked else _MAX_EXHAUSTIVE_UNRANKED_TOKENS)
        )
        evaluation = self._evaluate_candidates(matcher, masked_logits, end_tokens, is_exhaustive)
        if evaluation.can_force_completion and (
            evaluation.is_near_token_limit or not evaluation.valid_tokens
        ):
            if not is_ranked and not is_exhaustive:
                # The evaluated tokens were an arbitrary subset, so follow only the plan.
                evaluation.valid_tokens = []
                evaluation.preferred_tokens = set()
            elif not is_ranked and evaluation.preferred_tokens is not None:
                evaluation.preferred_tokens = set()
            self._force_completion(matcher, masked_logits, logits, end_tokens, evaluation)
        masked_logits[evaluation.dead_end_tokens] = -np.inf

    @property
    def is_top_token_rejected(self) -> bool:
        return self._preferred_tokens == set()

    def accept_token(self, token: int) -> bool:
        """Consume `token`, and return True if it replaced a higher-ranked token over the budget."""
        is_substituted = self._preferred_tokens is not None and token not in self._preferred_tokens
        self._plan = self._plans_by_token.get(token)
        if (
            self._plan is None
            and self._has_inconclusive_search
            and self.remaining_token_count > _AMPLE_TOKEN_COUNT
        ):
            self._remaining_backoff_steps = _BACKOFF_STEP_COUNT
        self._remaining_backoff_steps = max(self._remaining_backoff_steps - 1, 0)
        self._has_inconclusive_search = False
        self._plans_by_token = {}
        self._preferred_tokens = None
        self.remaining_token_count -= 1
        return is_substituted

    def fork(self) -> Self:
        clone: Self = copy.copy(self)
        clone._plans_by_token = dict(self._plans_by_token)
        return clone

    def _evaluate_candidates(
        self,
        matcher: Matcher,
        masked_logits: LogitsArray,
        end_tokens: list[int],
        is_exhaustive: bool,
    ) -> _CandidateEvaluation:
        """Evaluate the allowed tokens in descending logit order until enough are classified."""
        evaluation = _CandidateEvaluation()
        for token in iterate_top_tokens(masked_logits.copy()):
            if (
                evaluation.valid_tokens
                and masked_logits[token]
                < masked_logits[evaluation.valid_tokens[0]] - NEGLIGIBLE_LOGIT_MARGIN
            ):
                break
            if evaluation.has_enough_candidates and not is_exhaustive:
                break
            plan = (
                CompletionPlan(b"")
                if token in end_tokens
                else self._find_plan_after_token(matcher, token)
            )
            if plan is CompletionFailure.IMPOSSIBLE:
                evaluation.dead_end_tokens.append(token)
            elif (
                plan is CompletionFailure.UNKNOWN
                and self.remaining_token_count > _AMPLE_TOKEN_COUNT
            ):
                evaluation.valid_tokens.append(token)
            elif isinstance(plan, CompletionFailure):
                if self._plan is None and not evaluation.valid_tokens:
                    evaluation.can_force_completion = False
                    break
                evaluation.record_rejection()
                evaluation.inconclusive_count += 1
                if evaluation.inconclusive_count >= _MAX_INCONCLUSIVE_SEARCHES:
                    break
            elif plan.token_count < self.remaining_token_count or token in end_tokens:
                evaluation.valid_tokens.append(token)
                evaluation.is_near_token_limit |= (
                    self.remaining_token_count - plan.token_count <= _TOKEN_LIMIT_MARGIN
                )
            else:
                evaluation.record_rejection()
        return evaluation

    def _force_completion(
        self,
        matcher: Matcher,
        masked_logits: LogitsArray,
        logits: LogitsArray,
        end_tokens: list[int],
        evaluation: _CandidateEvaluation,
    ) -> None:
        """Mask all tokens except those known to complete within the budget."""
        retained_tokens = list(evaluation.valid_tokens)
        planned_token = self._find_planned_token(matcher, logits)
        if (
            planned_token is not None
            and planned_token not in retained_tokens
            and self.can_accept_token(matcher, planned_token)
        ):
            # llguidance allows only one tokenization of forced text, which can differ from the
            # plan's.
            if not retained_tokens and masked_logits[planned_token] == -np.inf:
                masked_logits[planned_token] = 0
            retained_tokens.append(planned_token)
        retained_tokens += [token for token in end_tokens if masked_logits[token] > -np.inf]
        if retained_tokens:
            retained_logits = masked_logits[retained_tokens]
            masked_logits.fill(-np.inf)
            masked_logits[retained_tokens] = retained_logits
            self._preferred_tokens = evaluation.preferred_tokens

    def _find_planned_token(self, matcher: Matcher, logits: LogitsArray) -> int | None:
        """Return the first token of a suffix that is within the budget and not banned, or None."""
        while True:
            if self._plan is None or self._plan.tokens is None:
                plan = self._find_plan(
                    matcher, b"", min(self.remaining_token_count, _TOKEN_LIMIT_MARGIN - 1)
                )
                self._plan = plan if isinstance(plan, CompletionPlan) else None
            if (
                self._plan is None
                or not self._plan.tokens
                or self._plan.token_count > self.remaining_token_count
            ):
                return None
            token = self._plan.tokens[0]
            if token < len(logits) and logits[token] > -np.inf:
                return token if matcher.can_accept_bytes(matcher.vocabulary.pieces[token]) else None
            # A ban by the caller's logits processor is visible only in the logits.
            self._banned_tokens |= {token}
            self._plan = CompletionPlan(self._plan.text)

    def _find_plan_after_token(
        self, matcher: Matcher, token: int
    ) -> CompletionPlan | CompletionFailure:
        """Find and cache the plan that completes the output after `token`."""
        piece = matcher.vocabulary.pieces[token]
        plan = self._find_plan(matcher, piece, self.remaining_token_count - 1)
        current_plan = self._plan
        if (
            current_plan
            and current_plan.tokens
            and current_plan.tokens[0] == token
            and plan is not CompletionFailure.IMPOSSIBLE
        ):
            # Retokenizing the rest of a plan can take more tokens than reusing its tokenization.
            remaining_plan = CompletionPlan(
                current_plan.text[len(piece) :], current_plan.tokens[1:]
            )
            if isinstance(plan, CompletionFailure) or remaining_plan.token_count < plan.token_count:
                plan = remaining_plan
        if isinstance(plan, CompletionPlan):
            self._plans_by_token[token] = plan
        return plan

    def _find_plan(
        self, matcher: Matcher, piece: bytes, remaining_token_count: float
    ) -> CompletionPlan | CompletionFailure:
        """Find a plan for the output after `piece`, and tokenize it if the budget is near."""
        if self._remaining_backoff_steps and remaining_token_count > _AMPLE_TOKEN_COUNT:
            return CompletionFailure.UNKNOWN
        suffix = matcher.find_completion_suffix(
            piece, remaining_token_count, self._plan.text if self._plan else None
        )
        if isinstance(suffix, CompletionFailure):
            self._has_inconclusive_search |= suffix is CompletionFailure.UNKNOWN
            return CompletionFailure.UNKNOWN if suffix is CompletionFailure.DEFERRED else suffix
        if len(suffix) + _TOKEN_LIMIT_MARGIN <= remaining_token_count:
            return CompletionPlan(suffix)
        tokens = matcher.tokenize_bytes(suffix)
        if tokens is not None and not self._banned_tokens.isdisjoint(tokens):
            tokens = matcher.vocabulary.spell_greedily(suffix, avoid=self._banned_tokens)
        return CompletionFailure.UNKNOWN if tokens is None else CompletionPlan(suffix, tokens)

    def _optimize_first_token(self, matcher: Matcher, plan: CompletionPlan) -> CompletionPlan:
        """Return the plan with the fewest tokens among `plan` and those with another first token.

        The suffix with the fewest characters does not always have the fewest tokens.
        """
        allowed_mask, _ = matcher.compute_token_masks()
        for token in np.flatnonzero(allowed_mask)[:_MAX_EXHAUSTIVE_UNRANKED_TOKENS].tolist():
            piece = matcher.vocabulary.pieces[token]
            if token in self._banned_tokens or not matcher.can_accept_bytes(piece):
                continue
            remaining_plan = self._find_plan(matcher, piece, 0)
            if (
                isinstance(remaining_plan, CompletionPlan)
                and remaining_plan.tokens is not None
                and remaining_plan.token_count + 1 < plan.token_count
            ):
                plan = CompletionPlan(piece + remaining_plan.text, (token, *remaining_plan.tokens))
        return plan
