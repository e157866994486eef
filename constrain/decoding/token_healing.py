"""Token healing, for a prompt that ends inside what would normally be one token.

A model is trained on " blue" after "The sky is", never on "blue" after "The sky is ". The prompt's
last token is therefore resampled, from itself and the longer tokens whose suffix the constraint
allows.
"""

import functools

import numpy as np

from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.masked_steps import MaskedStep, MaskedTopToken
from constrain.matchers.base import NEGLIGIBLE_LOGIT_MARGIN, iterate_top_tokens
from constrain.matchers.vocabulary import LogitsArray, Vocabulary

_MAX_CANDIDATE_COUNT = 24
"""More candidates give the sampler more choice, at the cost of one cursor fork each."""


def is_missing_trailing_space(vocabulary: Vocabulary, prompt: list[int]) -> bool:
    """Return True if `prompt` ends in non-whitespace text, so the output may start with a space."""
    last_piece = vocabulary.text_of(prompt[-1])
    return bool(last_piece) and not last_piece[-1:].isspace()


class TokenHealer:
    """Resamples the prompt's last token under the output's constraint."""

    def __init__(self, cursor: ReplyCursor, last_token: int) -> None:
        self._cursor = cursor
        self._vocabulary = cursor.vocabulary
        self.last_token = last_token
        self._last_piece = self._vocabulary.text_of(last_token)
        # A chat prompt ends in a line break or a special token, which is a real token boundary.
        is_boundary = not self._last_piece or b"\n" in self._last_piece
        tokens = [] if is_boundary else self._vocabulary.starting_with(self._last_piece)
        self._longer_tokens = [token for token in tokens if token != last_token]
        # Half of the vocabulary starts with a space, and the next byte excludes most of it.
        self._can_accept_byte = functools.cache(cursor.matcher.can_accept_bytes)

    @property
    def is_needed(self) -> bool:
        return any(map(self._is_suffix_allowed, self._longer_tokens))

    def _get_suffix(self, token: int) -> bytes:
        return self._vocabulary.pieces[token][len(self._last_piece) :]

    def _is_suffix_allowed(self, token: int) -> bool:
        suffix = self._get_suffix(token)
        if suffix[:1].isspace() or not self._can_accept_byte(suffix[:1]):
            return False
        return self._cursor.matcher.can_accept_bytes(suffix)

    def get_output_tokens(self, token: int) -> tuple[int, ...] | None:
        """Return the tokens of the longer `token`'s suffix, if constraint and budget allow them."""
        if not self._is_suffix_allowed(token):
            return None
        tokens = self._vocabulary.spell(self._get_suffix(token))
        cursor = self._cursor.fork()
        for suffix_token in tokens or ():
            if cursor.out_of_tokens or not cursor.is_allowed_within_budget(suffix_token):
                return None
            cursor.advance(suffix_token)
        return tokens

    def mask_logits(self, logits: LogitsArray) -> LogitsArray:
        """Return `logits` masked to the valid replacements, and record a `MaskedStep` for that."""
        prefixed_tokens = [
            token for token in (self.last_token, *self._longer_tokens) if token < len(logits)
        ]
        prefixed_logits = np.full_like(logits, -np.inf)
        prefixed_logits[prefixed_tokens] = logits[prefixed_tokens]
        total_logit = np.logaddexp.reduce(logits[prefixed_tokens])
        # The original prompt is always a candidate, even if its last token is banned.
        masked_logits = np.full_like(logits, -np.inf)
        masked_logits[self.last_token] = max(logits[self.last_token], np.finfo(np.float32).min)
        max_logit = masked_logits[self.last_token]
        candidate_count = 0
        for token in iterate_top_tokens(prefixed_logits):
            if (
                candidate_count == _MAX_CANDIDATE_COUNT
                or logits[token] < max_logit - NEGLIGIBLE_LOGIT_MARGIN
            ):
                break
            if token != self.last_token and self.get_output_tokens(token):
                masked_logits[token] = logits[token]
                max_logit = max(max_logit, logits[token])
                candidate_count += 1
        retained_logprob = np.logaddexp.reduce(masked_logits[prefixed_tokens]) - total_logit
        retained_probability = float(np.exp(min(retained_logprob, 0)))
        top_token = max(prefixed_tokens, key=logits.__getitem__)
        masked_top_token = None
        if masked_logits[top_token] == -np.inf:
            probability = float(np.exp(logits[top_token] - total_logit))
            masked_top_token = MaskedTopToken(
                None, self._get_suffix(top_token), probability, retained_probability
            )
        self._cursor.masked_steps += (
            MaskedStep(0, "", 0, retained_probability, top_token=masked_top_token),
        )
        return masked_logits
