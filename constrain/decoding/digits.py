"""Masking of non-ASCII digits, which `\\d` matches and a masked model may otherwise sample."""

import functools
import re

import numpy as np

from constrain.compiler.grammar.parser.regexes import get_all_characters
from constrain.decoding.logits import TokenIds
from constrain.decoding.logprobs import log_softmax
from constrain.matchers.base import Matcher
from constrain.matchers.vocabulary import LogitsArray, Vocabulary

_NON_ASCII_DIGIT = re.compile(r"(?![0-9])\d")
_PROBE_DIGIT, _PROBE_LETTER = "५".encode(), "क".encode()
_MIN_DIGIT_PROBABILITY = 0.5


def has_non_ascii_digits(text: str) -> bool:
    return bool(_NON_ASCII_DIGIT.search(text))


@functools.cache
def _get_digit_prefixes() -> frozenset[bytes]:
    """Return the UTF-8 prefixes of non-ASCII digits, since a token may be a partial character."""
    encoded_digits = (digit.encode() for digit in _NON_ASCII_DIGIT.findall(get_all_characters()))
    return frozenset(
        digit[:length] for digit in encoded_digits for length in range(1, len(digit) + 1)
    )


def _get_digit_tokens(vocabulary: Vocabulary) -> TokenIds:
    """Return the ids of the tokens that can contain a non-ASCII digit, cached per vocabulary."""

    def find_tokens() -> TokenIds:
        candidates = np.flatnonzero(vocabulary.matching(rb".*[\xd9-\xf0]"))
        pieces = ((token, vocabulary.pieces[token]) for token in candidates)
        return np.array([token for token, piece in pieces if _can_contain_digit(piece)], np.intp)

    tokens: TokenIds = vocabulary.derived.get_or_create("non-ASCII digits", find_tokens)
    return tokens


def _can_contain_digit(piece: bytes) -> bool:
    return piece.lstrip(b" ") in _get_digit_prefixes() or has_non_ascii_digits(
        piece.decode(errors="ignore")
    )


def _is_digit_expected(matcher: Matcher) -> bool:
    """Return True if `matcher` allows digits of any script next, but not letters."""
    return (
        matcher.can_accept_bytes(_PROBE_DIGIT)
        and matcher.can_accept_bytes(b"5")
        and not matcher.can_accept_bytes(_PROBE_LETTER)
    )


def is_non_ascii_digit_candidate(matcher: Matcher, token: int) -> bool:
    """Return True if `token` is a non-ASCII digit that only the logits can justify allowing."""
    piece = matcher.vocabulary.text_of(token)
    return not piece.isascii() and _is_digit_expected(matcher) and _can_contain_digit(piece)


def should_mask_non_ascii_digits(
    matcher: Matcher, logits: LogitsArray, masked_logits: LogitsArray
) -> bool:
    """Return True if a digit is expected and the model is not confident of a non-ASCII one."""
    if not _is_digit_expected(matcher):
        return False
    top_token = int(logits.argmax())
    is_top_token_digit = masked_logits[top_token] > -np.inf and is_non_ascii_digit_candidate(
        matcher, top_token
    )
    return not (
        is_top_token_digit and np.exp(log_softmax(logits)[top_token]) > _MIN_DIGIT_PROBABILITY
    )


def mask_non_ascii_digits(vocabulary: Vocabulary, masked_logits: LogitsArray) -> None:
    tokens = _get_digit_tokens(vocabulary)
    masked_logits[tokens[tokens < len(masked_logits)]] = -np.inf
