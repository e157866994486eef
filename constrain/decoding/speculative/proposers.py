"""Draft tokens for speculative decoding, which the model verifies in one forward pass."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.speculative.acceptance_statistics import AcceptanceStatistics
from constrain.errors import InvalidOption
from constrain.matchers.vocabulary import LogitsArray, Vocabulary


class SpeculationCosts(NamedTuple):
    """The estimated costs and benefit of one draft token, in seconds."""

    step_seconds: float
    """The time that an accepted draft token saves its output."""
    token_seconds: float
    """The time that each token of a rejected draft wastes."""
    proposal_seconds: float
    """The time to propose one draft token."""

    def is_profitable(self, acceptance_probability: float, token_count: int) -> bool:
        """Return True if drafting `token_count` tokens reduces the expected latency.

        `acceptance_probability` is cumulative over the draft, including these tokens.
        """
        return (
            acceptance_probability * self.step_seconds
            > (1 - acceptance_probability) * token_count * self.token_seconds
            + self.proposal_seconds
        )


class SpeculationContext(NamedTuple):
    """The per-model state that determines the draft length."""

    costs: SpeculationCosts
    acceptance_statistics: AcceptanceStatistics
    record_proposal_duration: Callable[[int, float], None]
    """Receives the number of attempted proposals and their total duration in seconds."""
    clock: Callable[[], float]
    cache_salt: str | None = None
    """The output's `cache_salt`. A predictor must not use state from outputs with another salt."""


class Draft:
    """A sequence of draft tokens. It enforces the constraint and appends forced text itself."""

    def __init__(
        self,
        cursor: ReplyCursor,
        context: Sequence[int],
        slot: int,
        stakes: SpeculationContext,
        notes: dict[str, Any],
    ) -> None:
        self.context = list(context)
        """The tokens of the prompt, the output and the draft."""
        self._committed_token_count = len(context)
        self.slot = slot
        """The session slot, which identifies the output within its batch."""
        self.vocabulary: Vocabulary = cursor.vocabulary
        self.guessed = 0
        """The number of pushed tokens."""
        self.notes = notes
        """Storage for the predictor's state. All drafts of one output share this dict."""
        self.speculation_context = stakes
        """Internal: the costs and statistics that limit the draft length."""
        self.cursor = cursor
        """Internal: the state of the output after the draft tokens."""
        self._is_forked = False
        self._acceptance_probability = 1.0
        self._listeners: dict[int, Callable[[int], None]] = {}
        self.guessed_at: set[int] = set()
        """The positions in `context` of the pushed tokens."""

    @property
    def done(self) -> bool:
        """True if the draft has reached the end of the output or its token budget."""
        return self.cursor.ended or self.cursor.out_of_tokens

    def allows(self, token: int) -> bool:
        """Return True if `token` can be pushed."""
        return not self.done and self.cursor.allows(token)

    def restrict(self, scores: LogitsArray) -> LogitsArray:
        """Return a copy of the logits `scores` with every forbidden token set to minus infinity."""
        return self._get_forked_cursor().restrict(scores)

    def _get_forked_cursor(self) -> ReplyCursor:
        if not self._is_forked:
            self.cursor = self.cursor.fork()
            self._is_forked = True
        return self.cursor

    def push(self, token: int) -> bool:
        """Append `token` and the tokens that it forces. Return False if `token` is forbidden."""
        if not self.allows(token):
            return False
        self.guessed += 1
        self.guessed_at.add(len(self.context))
        self._append_token(token)
        self.add_forced()
        return True

    def push_if_profitable(self, token: int, acceptance_probability: float) -> bool:
        """Internal: `push` `token`, unless it and its forced text raise the expected latency."""
        self._acceptance_probability *= acceptance_probability
        if not self.speculation_context.costs.is_profitable(self._acceptance_probability, 1):
            return False
        previous_length = len(self.context)
        previous_cursor = self.cursor
        self._is_forked = False
        if not self.push(token):
            return False
        if self.speculation_context.costs.is_profitable(
            self._acceptance_probability, len(self.context) - previous_length
        ):
            return True
        del self.context[previous_length:]
        self.guessed_at.remove(previous_length)
        self.guessed -= 1
        self.cursor = previous_cursor
        self._is_forked = False
        return False

    def add_token_listener(self, listener: Callable[[int], None]) -> None:
        """Internal: call `listener` with the next sampled token, if the draft matches so far."""
        self._listeners[len(self.context)] = listener

    def notify_listener(self, position: int, token: int) -> None:
        """Internal: pass the sampled `token` to the listener at `position`, if there is one."""
        if position in self._listeners:
            self._listeners[position](token)

    def get_positions_to_verify(self, max_verified_forced_tokens: float) -> list[int]:
        """Internal: return the positions whose logits verify the token at the next position.

        Only the first `max_verified_forced_tokens` forced tokens are verified.
        """
        last_committed_position = self._committed_token_count - 1
        last_position = len(self.context) - 1
        positions = [last_committed_position]
        for position in range(last_committed_position + 1, last_position):
            is_adjacent_to_proposal = not self.guessed_at.isdisjoint((position, position + 1))
            if (
                is_adjacent_to_proposal
                or position <= last_committed_position + max_verified_forced_tokens
            ):
                positions.append(position)
        if last_position > last_committed_position and not self.done:
            positions.append(last_position)
        return positions

    def add_forced(self) -> None:
        """Append the tokens that the constraint forces at the end of the draft."""
        while not self.done and (token := self.cursor.forced()) is not None:
            self._append_token(token)

    def _append_token(self, token: int) -> None:
        self._get_forked_cursor().advance(token)
        self.context.append(token)


@runtime_checkable
class TokenPredictor(Protocol):
    """A source of drafts for speculative decoding. Pass one as `draft=`."""

    def check(self, vocabulary: Vocabulary) -> None:
        """Raise `UnsupportedModel` if the predictor cannot draft for this vocabulary."""

    def propose(self, draft: Draft) -> None:
        """Call `draft.push` for each token to propose."""


@dataclass(frozen=True)
class PromptLookup:
    """Proposes the tokens that followed the most recent n-gram earlier in the context."""

    max_tokens: int = 8
    min_match: int = 2
    max_match: int = 6

    def __post_init__(self) -> None:
        if not (self.max_tokens >= 0 and 1 <= self.min_match <= self.max_match):
            raise InvalidOption(f"{self} requires max_tokens >= 0 and 1 <= min_match <= max_match")

    def check(self, vocabulary: Vocabulary) -> None:
        """Accept any `vocabulary`."""

    def propose(self, draft: Draft) -> None:
        """Push up to `max_tokens` continuations of matching n-grams to `draft`."""
        while draft.guessed < self.max_tokens:
            match_length, counts = count_ngram_continuations(draft.context, self.max_match)
            allowed_tokens = (token for token, _ in counts.most_common(4) if draft.allows(token))
            token = next(allowed_tokens, None) if match_length >= self.min_match else None
            if token is None or not draft.push(token):
                return


def count_ngram_continuations(context: list[int], max_match: int = 6) -> tuple[int, Counter[int]]:
    """Find the longest suffix of `context`, up to `max_match` tokens, that also occurs earlier.

    Return its length and the counts of the tokens that followed it, the most recent first.
    """
    tokens = np.array(context)
    match_ends = np.arange(len(tokens) - 1)
    match_length = 0
    while match_length < min(max_match, len(tokens)):
        extended_match_ends = match_ends[
            (match_ends >= match_length)
            & (tokens[match_ends - match_length] == tokens[-match_length - 1])
        ]
        if not len(extended_match_ends):
            break
        match_ends = extended_match_ends
        match_length += 1
    return match_length, Counter(tokens[match_ends[::-1] + 1].tolist() if match_length else ())
