"""The model's logits at one position.

Most steps need only the top token, or the top few that a mask allows. The logits therefore stay in
the backend's memory, and a full row is read only on demand.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrain.matchers.vocabulary import LogitsArray, TokenBitmask

type TokenIds = NDArray[np.intp]

_MAX_SPARSE_WORD_COUNT = 128
"""With at most this many nonzero 64-bit words, enumerating a mask is faster than a block search."""
_BLOCK_SIZE = 512
"""Smaller blocks estimate the top-k logit threshold more tightly, but take longer to scan."""


class TokenCandidates(NamedTuple):
    """The top tokens that a mask allows, sorted by token id."""

    tokens: TokenIds
    logits: LogitsArray


class Logits:
    """A row of logits in an array, valid until the session's next forward pass.

    A session that stores logits elsewhere, such as on a GPU, returns a subclass.
    """

    top_token: int | None
    """The token with the highest logit, or None if that logit is not finite."""
    _pending_mask_request: tuple[TokenBitmask, int] | None = None

    def __init__(self, logits: LogitsArray) -> None:
        self._logits = logits
        top_token = int(logits.argmax())
        self.top_token = top_token if math.isfinite(logits[top_token]) else None

    def to_array(self) -> LogitsArray:
        """Return the full row of logits, which the caller must not modify."""
        return self._logits

    def has_top_token_margin(self, margin: float) -> bool:
        return has_logit_margin(self._logits, self.top_token, margin)

    def request_candidates(self, packed_mask: TokenBitmask, candidate_count: int) -> None:
        """Set the arguments of `get_candidates` in advance, so that a device can batch its rows."""
        self._pending_mask_request = (packed_mask, candidate_count)

    def get_candidates(self) -> TokenCandidates:
        """Return the top allowed tokens, as specified by `request_candidates`."""
        assert self._pending_mask_request is not None
        packed_mask, candidate_count = self._pending_mask_request
        tokens = _find_candidate_tokens(
            self._logits, resize_packed_mask(packed_mask, len(self._logits)), candidate_count
        )
        if len(tokens) > candidate_count:
            tokens = np.sort(
                tokens[np.argpartition(self._logits[tokens], -candidate_count)[-candidate_count:]]
            )
        return TokenCandidates(tokens, self._logits[tokens])


def has_logit_margin(logits: LogitsArray, top_token: int | None, margin: float) -> bool:
    """Return True if the logit of `top_token` exceeds every other by more than `margin`."""
    if top_token is None:
        return False
    runner_up_logit = max(
        logits[:top_token].max(initial=-np.inf), logits[top_token + 1 :].max(initial=-np.inf)
    )
    return bool(logits[top_token] - runner_up_logit > margin)


def resize_packed_mask(mask: TokenBitmask, token_count: int) -> TokenBitmask:
    """Pad or truncate `mask` to the 64-bit words that cover `token_count` tokens.

    A row of logits can be longer than the tokenizer's vocabulary.
    """
    byte_count = math.ceil(token_count / 64) * 8
    return (
        mask[:byte_count] if len(mask) >= byte_count else np.pad(mask, (0, byte_count - len(mask)))
    )


def _find_candidate_tokens(
    logits: LogitsArray, packed_mask: TokenBitmask, candidate_count: int
) -> TokenIds:
    """Return a set of allowed tokens that includes the top `candidate_count` allowed tokens."""
    words = packed_mask.view(np.uint64)
    nonzero_word_indexes = np.flatnonzero(words)
    block_count = len(logits) // _BLOCK_SIZE
    if len(nonzero_word_indexes) > _MAX_SPARSE_WORD_COUNT and block_count > 2 * candidate_count:
        # At least 2 * candidate_count tokens reach this threshold, and most of them are allowed.
        block_maxima = logits[: block_count * _BLOCK_SIZE].reshape(block_count, -1).max(axis=1)
        top_tokens = np.flatnonzero(
            logits >= np.partition(block_maxima, -2 * candidate_count)[-2 * candidate_count]
        )
        allowed_top_tokens: TokenIds = top_tokens[
            (packed_mask[top_tokens // 8] >> (top_tokens % 8)) & 1 == 1
        ]
        if len(allowed_top_tokens) >= candidate_count:
            return allowed_top_tokens
    bit_indexes = np.flatnonzero(
        np.unpackbits(words[nonzero_word_indexes].view(np.uint8), bitorder="little")
    )
    tokens = nonzero_word_indexes[bit_indexes // 64] * 64 + bit_indexes % 64
    tokens_in_range: TokenIds = tokens[tokens < len(logits)]
    return tokens_in_range
