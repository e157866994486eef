"""A step at which the model's top token was masked, and its unconstrained continuation."""

import re
import string
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from constrain.constraints.base import Constraint
from constrain.decoding.masked_steps import MaskedStep, MaskedTopToken
from constrain.matchers.base import Matcher
from constrain.matchers.vocabulary import get_byte_vocabulary

EOS_MARKER = b"\0"
"""Represents the end token in an unconstrained continuation."""

type LookaheadStopPredicate = Callable[[bytes], bool]
type LookaheadFunction = Callable[[MaskedStep, LookaheadStopPredicate], bytes]


@dataclass
class DivergentStep:
    masked_step: MaskedStep
    top_token: MaskedTopToken
    lookahead: LookaheadFunction | None

    @property
    def offset(self) -> int:
        return self.masked_step.offset

    @property
    def piece(self) -> bytes:
        return self.top_token.piece or EOS_MARKER

    def get_unconstrained_text(self, prefix: bytes, stop_pattern: re.Pattern[bytes]) -> bytes:
        """Return `prefix` and the unconstrained continuation, up to a `stop_pattern` match."""
        text = prefix + self.piece
        if stop_pattern.match(text) or not self.top_token.piece:
            return text
        if self.lookahead is None or self.top_token.token is None:
            return text
        return text + self.lookahead(
            self.masked_step, lambda continuation: bool(stop_pattern.match(text + continuation))
        )


def create_matcher_at_prefix(constraint: Constraint, prefix: bytes) -> Matcher:
    matcher = constraint.create_matcher(get_byte_vocabulary())
    matcher.accept_bytes(prefix)
    return matcher


def count_allowed_characters(matcher: Matcher, text: str) -> int:
    """Return the number of leading characters of `text` that `matcher` allows."""
    rejected_indexes = (
        index
        for index in range(len(text))
        if not matcher.can_accept_bytes(text[: index + 1].encode())
    )
    return next(rejected_indexes, len(text))


def allows_character_class(matcher: Matcher, char: str) -> bool:
    """Return True if `matcher` allows most characters of the same class as `char` next.

    If it allows only a few, as in `yes|no`, the model is selecting among enumerated values.
    """
    base_char = unicodedata.normalize("NFKD", char)[0]
    if base_char in string.digits:
        return sum(matcher.can_accept_bytes(digit.encode()) for digit in string.digits) > 1
    if not char.isalpha():
        return False
    if base_char in string.ascii_letters:
        class_chars = string.ascii_uppercase if base_char.isupper() else string.ascii_lowercase
    else:
        class_chars = "".join(map(chr, range(ord(char) - 4, ord(char) + 5)))
    allowed_count = sum(
        matcher.can_accept_bytes(other.encode(errors="replace")) for other in class_chars
    )
    return allowed_count > len(class_chars) / 2


def has_unconstrained_character(matcher: Matcher, text: str) -> bool:
    """Return True if `matcher`, which must accept `text`, leaves any of its characters free."""
    matcher = matcher.fork()
    for char in text:
        if allows_character_class(matcher, char):
            return True
        matcher.accept_bytes(char.encode())
    return False
