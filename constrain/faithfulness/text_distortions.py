"""Detects distorted values under a regex or a grammar.

Such a constraint has no fields, so its values are the numbers, words and signs that the model has
started. All text between them counts as formatting.
"""

import re
from collections.abc import Iterator, Sequence

from constrain.constraints.base import Constraint
from constrain.faithfulness import equivalence
from constrain.faithfulness.steps import (
    EOS_MARKER,
    DivergentStep,
    allows_character_class,
    count_allowed_characters,
    create_matcher_at_prefix,
    has_unconstrained_character,
)
from constrain.matchers.base import Matcher
from constrain.results import Spoil
from constrain.utils.numbers import GROUPED_INTEGER, PARTIAL_GROUP_SEPARATOR

_MIN_TOP_PROBABILITY = 0.5
"""A top token with a lower probability does not indicate an intended word."""
_LOOKBEHIND_BYTES = 200
"""The number of bytes before a step that are searched for the start of a number or word."""

_NUMBER_PREFIX = re.compile(r"(?:(?<!\w)-)?[0-9]+(?:[.,][0-9]+)*[.,]?\Z")
_NUMBER = re.compile(rf"-?(?:{GROUPED_INTEGER}|[0-9]+)(?:[.,][0-9]+)*")
_TERMINATED_NUMBER = re.compile(
    rb" ?-?+(?:[0-9]++(?:[.,]|" + PARTIAL_GROUP_SEPARATOR + rb")?+)*+[^0-9]"
)
# Excludes scripts without spaces, which have no word boundaries.
_LETTER = r"[^\W\d_\u0e00-\u0eff\u2e80-\U0010ffff]"
_WORD_PREFIX = re.compile(rf"{_LETTER}+\Z")
_WORD = re.compile(rf"{_LETTER}+")
_SIGNS = "-+*/%<>=!&|^~#≤≥≠±"
_SIGN = re.compile(f"[{_SIGNS}]*")
_TERMINATED_SIGN = re.compile(rb" ?[-+*/%<>=!&|^~#\x80-\xff]*+.", re.DOTALL)
_SUFFIX = re.compile(r"(\++|#|-)(?![-\w])")
"""Matches the suffix of C++, C# and A-."""
_TERMINATED_WORD = re.compile(rb" ?[A-Za-z\x80-\xff]++.", re.DOTALL)


def find_text_distortions(
    constraint: Constraint, text: bytes, steps: Sequence[DivergentStep], forced_offsets: set[int]
) -> Iterator[tuple[Spoil, DivergentStep]]:
    """Yield the first distortion in `text`. `forced_offsets` locate mask-selected tokens."""
    matcher = create_matcher_at_prefix(constraint, b"")
    consumed_count = 0
    for step in steps:
        # Align to a character boundary, since a token may end inside a character.
        start = max(step.offset - _LOOKBEHIND_BYTES, consumed_count)
        while start > consumed_count and text[start] & 0xC0 == 0x80:
            start -= 1
        matcher.accept_bytes(text[consumed_count:start])
        consumed_count = start
        checker = _TextStepChecker(matcher, text, start, step, forced_offsets)
        if (
            distortion := checker.find_number_distortion()
            or checker.find_word_distortion()
            or checker.find_sign_distortion()
        ):
            yield distortion, step
            return


class _TextStepChecker:
    """Checks one masked step, split at the first character that the mask rejected."""

    def __init__(
        self,
        matcher: Matcher,
        text: bytes,
        start: int,
        step: DivergentStep,
        forced_offsets: set[int],
    ) -> None:
        self._matcher = matcher
        self._text = text
        self._start = start
        self._step = step
        self._forced_offsets = forced_offsets
        prefix = text[start : step.offset]
        piece = step.piece
        # An optional leading space is not part of the answer.
        self._has_leading_space = (
            not step.offset and piece[:1] == b" " and not matcher.can_accept_bytes(b" ")
        )
        continuation = _decode_text(prefix + (piece[1:] if self._has_leading_space else piece))
        self._generated_length = len(prefix.decode(errors="ignore"))
        generated_text = continuation[: self._generated_length]
        length = self._generated_length + count_allowed_characters(
            self._fork_matcher(generated_text), continuation[len(generated_text) :]
        )
        self._allowed_text = continuation[:length]
        self._rejected_text = continuation[length:]

    def _fork_matcher(self, text: str) -> Matcher:
        matcher = self._matcher.fork()
        matcher.accept_bytes(text.encode())
        return matcher

    def _get_byte_offset(self, index: int) -> int:
        return self._start + len(self._allowed_text[:index].encode())

    def _get_unconstrained_text(self, index: int, end_pattern: re.Pattern[bytes]) -> str:
        offset = self._get_byte_offset(index)
        prefix = self._text[offset : self._step.offset]
        skipped_count = max(offset - self._step.offset, 0) + self._has_leading_space
        stop_pattern = re.compile(b".{%d}" % skipped_count + end_pattern.pattern, re.DOTALL)
        continuation = self._step.get_unconstrained_text(prefix, stop_pattern)
        return _decode_text(continuation[skipped_count:]).lstrip(" ")

    def _get_generated_text(self, index: int) -> str:
        return _decode_text(self._text[min(self._get_byte_offset(index), self._step.offset) :])

    def _has_forced_token(self, index: int) -> bool:
        """Return True if the mask selected any token of the value at `index` before this step."""
        # The value's first token may include a leading space.
        offsets = range(self._get_byte_offset(index) - 1, self._step.offset)
        has_leading_space = self._text[offsets.start : offsets.start + 1] == b" "
        return not self._forced_offsets.isdisjoint(offsets if has_leading_space else offsets[1:])

    def find_number_distortion(self) -> Spoil | None:
        prefix = _NUMBER_PREFIX.search(self._allowed_text)
        index = prefix.start() if prefix else len(self._allowed_text)
        matcher = self._fork_matcher(self._allowed_text[:index])
        if prefix is None:
            is_after_word = self._allowed_text[-1:].isalnum()
            is_sign = re.match(r" ?-(?![^0-9])", self._rejected_text) and not is_after_word
            if not (is_sign or re.match(" ?[0-9]", self._rejected_text)):
                return None
        elif self._has_forced_token(index):
            is_confident = self._step.top_token.probability > _MIN_TOP_PROBABILITY
            if not (self._rejected_text[:1].isdigit() and is_confident):
                return None
        actual = self._get_generated_text(index).lstrip(" ")
        actual_number = _NUMBER.match(actual)
        was_unconstrained = (
            actual_number is not None
            and matcher.can_accept_bytes(actual_number[0].encode())
            and has_unconstrained_character(matcher, actual_number[0])
        )
        if not (was_unconstrained or (prefix is None and allows_character_class(matcher, "0"))):
            return None

        continuation = self._get_unconstrained_text(index, _TERMINATED_NUMBER)
        expected = _NUMBER.match(continuation)
        if expected is None:
            # Without lookahead text after a dash, treat it as a minus sign.
            return _create_distortion("-", actual) if continuation == "-" else None
        if (
            continuation == f"{expected[0]}."
            and not self._fork_matcher(self._allowed_text).is_terminated()
        ):
            # Likewise, a trailing point may start a fraction.
            return _create_distortion(continuation, actual)
        if equivalence.contains_numeral(actual, expected[0]):
            return None
        return _create_distortion(expected[0], actual_number[0] if actual_number else actual)

    def find_word_distortion(self) -> Spoil | None:
        prefix = _WORD_PREFIX.search(self._allowed_text)
        if prefix is None or self._step.top_token.probability <= _MIN_TOP_PROBABILITY:
            return None
        if self._has_forced_token(prefix.start()):
            return None
        matcher = self._fork_matcher(self._allowed_text[: prefix.start()])
        if not has_unconstrained_character(matcher, prefix[0]):
            return None
        expected = _WORD.match(self._get_unconstrained_text(prefix.start(), _TERMINATED_WORD))
        actual = self._get_generated_text(prefix.start())
        if expected is None:
            return None
        words = [word.casefold() for word in _WORD.findall(actual)]
        joined_words = {"".join(words[:count]) for count in range(1, len(words) + 1)}
        if expected[0].casefold() in joined_words:
            return None
        first_word = _WORD.search(actual)
        return _create_distortion(expected[0], first_word[0] if first_word else actual)

    def find_sign_distortion(self) -> Spoil | None:
        """Detect a replaced operator, or a sign that was dropped from the end of a word."""
        index = len(self._allowed_text.rstrip(_SIGNS))
        has_sign_prefix = index < len(self._allowed_text)
        is_at_sign = has_sign_prefix or _match_sign(self._rejected_text)
        if (
            not is_at_sign
            or self._step.top_token.probability <= _MIN_TOP_PROBABILITY
            or self._has_forced_token(index)
        ):
            return None
        actual = _match_sign(_decode_text(self._text[self._get_byte_offset(index) :]))
        if not (actual or self._is_after_free_word(index)):
            return None
        continuation = self._get_unconstrained_text(index, _TERMINATED_SIGN)
        expected = _match_sign(continuation)
        # "-" and "/" are interchangeable as date separators.
        if not expected or expected == actual or {expected, actual} <= {"-", "/"}:
            return None
        is_distorted = actual or _SUFFIX.match(continuation)
        return _create_distortion(expected, actual) if is_distorted else None

    def _is_after_free_word(self, index: int) -> bool:
        word = re.search(r"\w+\Z", self._allowed_text[:index])
        is_joined = index < len(self._allowed_text) or self._rejected_text[:1] in "+#-"
        return word is not None and is_joined and not self._has_forced_token(word.start())


def _match_sign(text: str) -> str:
    sign = _SIGN.match(text.lstrip(" "))
    return sign[0] if sign else ""


def _decode_text(data: bytes) -> str:
    """Decode `data`, replacing a partial character with a letter, which it most likely is."""
    return data.decode(errors="replace").replace("\ufffd", "ǂ")


def _create_distortion(expected: str, actual: str) -> Spoil:
    expected = expected.removesuffix(EOS_MARKER.decode()).replace("ǂ", "…")
    reason = f"the model was writing {expected!r}, but the constraint made it {actual[:40]!r}"
    return Spoil("", expected, actual, reason)
