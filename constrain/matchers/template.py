"""The matcher for a template of literal text and placeholders.

The end of a placeholder can be ambiguous: the space after "Ada" may belong to the template or
continue with "Lovelace". The matcher tracks each interpretation until it fails.
"""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrain.matchers.base import CompletionFailure, Matcher
from constrain.matchers.vocabulary import TokenMask, Vocabulary

_MAX_INTERPRETATIONS = 8
"""The limit for each of the two furthest placeholders, and for all previous ones combined.

A higher limit retains more unusual splits, but each interpretation costs one mask per step.
"""
_MAX_TOKENIZED_LITERAL_BYTES = 128
"""Bytes of a literal beyond this length do not affect its first token."""
_MAX_VERIFIED_TOKENS = 64
"""The maximum number of tokens to verify eagerly.

Proving that none of a few tokens is valid saves a forward pass. A larger set usually contains a
valid token.
"""

type ByteSpan = tuple[int, int]


class _TemplateInterpretation(NamedTuple):
    """One possible assignment of the output to literals and placeholders."""

    spans: tuple[ByteSpan, ...]
    """The byte spans of the placeholders that have started."""
    placeholder_matcher: Matcher | None
    """The matcher of the last started placeholder, or None if that placeholder has ended."""
    remaining_literal: bytes = b""
    """The unconsumed part of the literal after that placeholder."""


class TemplateMatcher(Matcher):
    """A matcher in which `literals` precede, separate and follow the placeholders."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        literals: Sequence[bytes],
        placeholder_matchers: Sequence[Matcher],
    ) -> None:
        self.vocabulary = vocabulary
        self.has_dead_ends = any(
            placeholder_matcher.has_dead_ends for placeholder_matcher in placeholder_matchers
        )
        self._literals = literals
        # Forks of this matcher share these matchers, so fork one before advancing it.
        self._placeholder_matchers = placeholder_matchers
        self._boundary_pattern = _build_boundary_pattern(literals)
        self._byte_count = 0
        self._interpretations = [self._start_literal((), 0)]
        self._tail_suffixes: dict[int, bytes | CompletionFailure] = {}

    def _start_literal(self, spans: tuple[ByteSpan, ...], offset: int) -> _TemplateInterpretation:
        """Return the interpretation in which all placeholders in `spans` have ended."""
        return self._normalize_interpretation(
            _TemplateInterpretation(spans, None, self._literals[len(spans)]), offset
        )

    def _normalize_interpretation(
        self, interpretation: _TemplateInterpretation, offset: int
    ) -> _TemplateInterpretation:
        """Advance `interpretation` past terminated placeholders and fully consumed literals."""
        spans, placeholder_matcher, literal = interpretation
        if (
            placeholder_matcher is not None
            and placeholder_matcher.is_terminated()
            and placeholder_matcher.is_accepting()
        ):
            return self._start_literal(spans, offset)
        if (
            placeholder_matcher is None
            and not literal
            and len(spans) < len(self._placeholder_matchers)
        ):
            next_interpretation = _TemplateInterpretation(
                (*spans, (offset, offset)), self._placeholder_matchers[len(spans)]
            )
            return self._normalize_interpretation(next_interpretation, offset)
        return interpretation

    def _expand_placeholder_ends(
        self, interpretations: Iterable[_TemplateInterpretation], offset: int
    ) -> Iterator[_TemplateInterpretation]:
        """Yield each interpretation, preceded by variants whose placeholder ends at `offset`."""
        for interpretation in interpretations:
            if (
                interpretation.placeholder_matcher is not None
                and interpretation.placeholder_matcher.is_accepting()
            ):
                yield from self._expand_placeholder_ends(
                    [self._start_literal(interpretation.spans, offset)], offset
                )
            yield interpretation

    def _advance_interpretation(
        self, interpretation: _TemplateInterpretation, piece: bytes, offset: int
    ) -> _TemplateInterpretation | None:
        """Return `interpretation` advanced by `piece` at `offset`, or None if it is rejected."""
        spans, placeholder_matcher, literal = interpretation
        if placeholder_matcher is not None:
            if not placeholder_matcher.can_accept_bytes(piece):
                return None
            placeholder_matcher = placeholder_matcher.fork()
            placeholder_matcher.accept_bytes(piece)
            end = offset + len(piece)
            return self._normalize_interpretation(
                _TemplateInterpretation((*spans[:-1], (spans[-1][0], end)), placeholder_matcher),
                end,
            )
        literal_part = piece[: len(literal)]
        if not literal or not literal.startswith(literal_part):
            return None
        offset += len(literal_part)
        next_interpretation = self._normalize_interpretation(
            _TemplateInterpretation(spans, None, literal[len(literal_part) :]), offset
        )
        return (
            next_interpretation
            if literal_part == piece
            else self._advance_interpretation(
                next_interpretation, piece[len(literal_part) :], offset
            )
        )

    def _compute_next_interpretations(self, piece: bytes) -> list[_TemplateInterpretation]:
        """Return the interpretations that remain valid after `piece`."""
        interpretations = self._interpretations
        offset = self._byte_count
        for part in filter(None, re.split(b"(?=%s)" % self._boundary_pattern, piece)):
            next_interpretations = (
                self._advance_interpretation(interpretation, part, offset)
                for interpretation in self._expand_placeholder_ends(interpretations, offset)
            )
            interpretations = _prune_interpretations(filter(None, next_interpretations))
            offset += len(part)
        return interpretations

    def can_accept_bytes(self, piece: bytes) -> bool:
        return bool(self._compute_next_interpretations(piece))

    def accept_bytes(self, piece: bytes) -> None:
        self._interpretations = self._compute_next_interpretations(piece)
        self._byte_count += len(piece)

    def _find_complete_interpretation(self) -> _TemplateInterpretation | None:
        interpretations = self._expand_placeholder_ends(self._interpretations, self._byte_count)
        return next(
            (
                interpretation
                for interpretation in interpretations
                if interpretation.placeholder_matcher is None
                and not interpretation.remaining_literal
            ),
            None,
        )

    def is_accepting(self) -> bool:
        return self._find_complete_interpretation() is not None

    def is_terminated(self) -> bool:
        return all(
            interpretation.placeholder_matcher is None and not interpretation.remaining_literal
            for interpretation in self._interpretations
        )

    def get_placeholder_spans(self) -> tuple[ByteSpan, ...]:
        """Return the placeholders' byte spans, preferring short matches from left to right."""
        return (self._find_complete_interpretation() or self._interpretations[0]).spans

    def is_in_placeholder(self) -> bool:
        """Return True if the last span of `get_placeholder_spans` can still grow."""
        return self._interpretations[0].placeholder_matcher is not None

    def compute_token_masks(self) -> tuple[TokenMask, TokenMask | None]:
        mask = np.zeros(len(self.vocabulary), np.bool_)
        if (token := self.compute_forced_token()) is not None:
            mask[token] = True
            return mask, mask.copy()
        for interpretation in self._expand_placeholder_ends(
            self._interpretations, self._byte_count
        ):
            if interpretation.placeholder_matcher is not None:
                mask |= interpretation.placeholder_matcher.compute_token_masks()[0]
                mask |= self.vocabulary.matching(b".+" + self._boundary_pattern)
            elif interpretation.remaining_literal:
                mask[self._find_literal_tokens(interpretation.remaining_literal)] = True
        verified_mask = np.zeros_like(mask)
        for interpretation in self._interpretations:
            if interpretation.placeholder_matcher is not None:
                allowed_mask, unverified_mask = (
                    interpretation.placeholder_matcher.compute_token_masks()
                )
                verified_mask |= (
                    allowed_mask if unverified_mask is None else allowed_mask & ~unverified_mask
                )
        return mask, mask & ~verified_mask

    def _find_literal_tokens(self, literal: bytes) -> list[int]:
        """Return the tokens that are a prefix of `literal` or may validly extend past it."""
        token_of = self.vocabulary.token_of
        prefixes = (literal[:size] for size in range(1, min(len(literal), 256) + 1))
        prefix_tokens = [token_of[prefix] for prefix in prefixes if prefix in token_of]
        return prefix_tokens + self._find_tokens_past_literal(literal)

    def _find_tokens_past_literal(self, literal: bytes) -> list[int]:
        """Return the tokens that extend past `literal` and may be allowed."""
        tokens, next_bytes = _find_extending_tokens(self.vocabulary, literal)
        candidate_bytes = np.unique(next_bytes).tolist()
        allowed_bytes = [
            byte for byte in candidate_bytes if self.can_accept_bytes(literal + bytes([byte]))
        ]
        extending_tokens: list[int] = tokens[np.isin(next_bytes, allowed_bytes)].tolist()
        if len(extending_tokens) > _MAX_VERIFIED_TOKENS:
            return extending_tokens
        return [
            token
            for token in extending_tokens
            if self.can_accept_bytes(self.vocabulary.pieces[token])
        ]

    def compute_forced_token(self) -> int | None:
        (interpretation, *other_interpretations) = self._interpretations
        if other_interpretations:
            return None
        if interpretation.placeholder_matcher is not None:
            return (
                None
                if interpretation.placeholder_matcher.is_accepting()
                else interpretation.placeholder_matcher.compute_forced_token()
            )
        literal_prefix = interpretation.remaining_literal[:_MAX_TOKENIZED_LITERAL_BYTES]
        if len(literal_prefix) < len(interpretation.remaining_literal):
            # Drop the last multi-byte character: if truncated, it would prevent use of the model's
            # tokenizer.
            literal_prefix = re.sub(rb"[\xc0-\xff][\x80-\xbf]*$", b"", literal_prefix)
        tokens = self.vocabulary.spell(literal_prefix)
        # The model would merge a trailing space with the next word, so do not force it.
        if not tokens or (
            len(tokens) == 1 and self._find_tokens_past_literal(interpretation.remaining_literal)
        ):
            return None
        return tokens[0]

    def find_completion_suffix(
        self, piece: bytes, remaining_token_count: float, previous_suffix: bytes | None
    ) -> bytes | CompletionFailure:
        results = [
            self._find_interpretation_suffix(interpretation, remaining_token_count)
            for interpretation in self._compute_next_interpretations(piece)
        ]
        if suffixes := [result for result in results if isinstance(result, bytes)]:
            return min(suffixes, key=len)
        inconclusive_results = (
            result for result in results if result is not CompletionFailure.IMPOSSIBLE
        )
        return next(inconclusive_results, CompletionFailure.IMPOSSIBLE)

    def _find_interpretation_suffix(
        self, interpretation: _TemplateInterpretation, remaining_token_count: float
    ) -> bytes | CompletionFailure:
        placeholder_count = len(interpretation.spans)
        tail_suffix = self._find_tail_suffix(placeholder_count)
        if isinstance(tail_suffix, CompletionFailure):
            return tail_suffix
        if interpretation.placeholder_matcher is None:
            return interpretation.remaining_literal + tail_suffix
        placeholder_suffix = interpretation.placeholder_matcher.find_completion_suffix(
            b"", remaining_token_count - len(tail_suffix), None
        )
        return (
            placeholder_suffix
            if isinstance(placeholder_suffix, CompletionFailure)
            else placeholder_suffix + self._literals[placeholder_count] + tail_suffix
        )

    def _find_tail_suffix(self, placeholder_index: int) -> bytes | CompletionFailure:
        """Return a short text for the template from `placeholder_index` to its end."""
        if placeholder_index not in self._tail_suffixes:
            tail_suffix = b""
            for placeholder_matcher, literal in zip(
                self._placeholder_matchers[placeholder_index:],
                self._literals[placeholder_index + 1 :],
                strict=True,
            ):
                placeholder_suffix = placeholder_matcher.fork().find_completion_suffix(b"", 0, None)
                if isinstance(placeholder_suffix, CompletionFailure):
                    return placeholder_suffix
                tail_suffix += placeholder_suffix + literal
            self._tail_suffixes[placeholder_index] = tail_suffix
        return self._tail_suffixes[placeholder_index]


def _build_boundary_pattern(literals: Sequence[bytes]) -> bytes:
    """Return a regex that matches each byte before which a placeholder can end."""
    has_adjacent_placeholders = not all(literals[1:-1])
    if has_adjacent_placeholders:
        return rb"[^\x80-\xbf]"
    first_bytes = b"".join(re.escape(literal[:1]) for literal in literals[1:])
    return b"[%s]" % first_bytes if first_bytes else b"(?!)"


def _prune_interpretations(
    interpretations: Iterable[_TemplateInterpretation],
) -> list[_TemplateInterpretation]:
    """Deduplicate `interpretations` and limit their number.

    Interpretations at the same position in a literal accept the same continuations, so only the
    first is retained.
    """
    counts: collections.Counter[tuple[int, int | None]] = collections.Counter()
    leading: list[_TemplateInterpretation] = []
    lagging: list[_TemplateInterpretation] = []
    for interpretation in interpretations:
        is_in_literal = interpretation.placeholder_matcher is None
        state_key = (
            len(interpretation.spans),
            len(interpretation.remaining_literal) if is_in_literal else None,
        )
        counts[state_key] += 1
        is_lagging = bool(leading) and len(interpretation.spans) < len(leading[0].spans) - 1
        if counts[state_key] <= (1 if is_in_literal else _MAX_INTERPRETATIONS):
            (lagging if is_lagging else leading).append(interpretation)
    # Retain the last interpretation, in which the earliest placeholder consumes all the text.
    del lagging[_MAX_INTERPRETATIONS - 1 : -1]
    return leading + lagging


def _find_extending_tokens(
    vocabulary: Vocabulary, text: bytes
) -> tuple[NDArray[np.intp], NDArray[np.uint8]]:
    """Return the tokens that have `text` as a proper prefix, and the next byte of each."""

    def build_arrays() -> tuple[NDArray[np.intp], NDArray[np.uint8]]:
        pieces = vocabulary.pieces
        tokens = [token for token in vocabulary.starting_with(text) if pieces[token] != text]
        next_bytes = [pieces[token][len(text)] for token in tokens]
        return np.array(tokens, np.intp), np.array(next_bytes, np.uint8)

    # Only a single-byte prefix matches enough tokens to justify caching.
    arrays = (
        vocabulary.derived.get_or_create(("longer", text), build_arrays)
        if len(text) == 1
        else build_arrays()
    )
    return arrays[0], arrays[1]
