"""Application of a matcher's token mask to a full row of logits."""

import numpy as np

from constrain.decoding.logits import TokenIds
from constrain.matchers.base import NEGLIGIBLE_LOGIT_MARGIN, Matcher, iterate_top_tokens
from constrain.matchers.vocabulary import LogitsArray, TokenMask

_MAX_VERIFIED_TOKENS = 16
"""Verifying more tokens gives the sampler more candidates, at the cost of one validation each."""


def mask_logits(
    matcher: Matcher, logits: LogitsArray, end_tokens: list[int]
) -> tuple[TokenMask, LogitsArray]:
    """Return the grammar's mask, and a copy of `logits` masked by it and the residual checks."""
    mask, unverified_mask = matcher.compute_token_masks()
    mask = _resize_mask(mask, len(logits))
    mask[end_tokens] = matcher.is_accepting()
    masked_logits = _apply_mask(mask, logits)
    if unverified_mask is not None:
        unverified_mask = _resize_mask(unverified_mask, len(logits)) & mask
        unverified_mask[end_tokens] = False
        _verify_tokens(matcher, masked_logits, np.flatnonzero(unverified_mask))
    return mask, masked_logits


def create_single_token_logits(token: int, token_count: int) -> LogitsArray:
    logits = np.full(token_count, -np.inf, np.float32)
    logits[token] = 0
    return logits


def _verify_tokens(
    matcher: Matcher, masked_logits: LogitsArray, unverified_tokens: TokenIds
) -> None:
    """Verify tokens in descending order of logit, and mask the invalid or improbable ones."""
    if not len(unverified_tokens):
        return
    unverified_logits = masked_logits[unverified_tokens]
    masked_logits[unverified_tokens] = -np.inf
    max_logit = float(masked_logits.max())
    verified_count = 0
    for index in iterate_top_tokens(unverified_logits.copy()):
        logit = float(unverified_logits[index])
        token = int(unverified_tokens[index])
        if logit < max_logit - NEGLIGIBLE_LOGIT_MARGIN or (
            verified_count >= _MAX_VERIFIED_TOKENS and logit < max_logit
        ):
            return
        if matcher.can_accept_bytes(matcher.vocabulary.pieces[token]):
            masked_logits[token] = logit
            max_logit = max(max_logit, logit)
            verified_count += 1


def _apply_mask(mask: TokenMask, logits: LogitsArray) -> LogitsArray:
    # Several times faster than np.where, whose branches the CPU cannot predict.
    upper_bounds: LogitsArray = mask.astype(np.float32)
    upper_bounds -= 0.5
    upper_bounds *= np.inf
    return np.minimum(upper_bounds, logits, out=upper_bounds)


def _resize_mask(mask: TokenMask, token_count: int) -> TokenMask:
    """Pad or truncate `mask`, since a row of logits may differ in length from the vocabulary."""
    return (
        mask[:token_count]
        if len(mask) >= token_count
        else np.pad(mask, (0, token_count - len(mask)))
    )
