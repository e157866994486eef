"""Logit biases toward strings that are spans of the text, and against a low-confidence null."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from constrain import Vocabulary
from constrain.compiler.json_schema.outline import format_json
from constrain.compiler.json_schema.verbatim import iterate_word_spans
from constrain.decoding.cursor import ReplyCursor
from constrain.extraction.pipeline.extraction_schema import ExtractionSchema
from constrain.matchers.vocabulary import LogitsArray
from constrain.utils.json_lexer import tokenize_json
from constrain.utils.partial_json import find_current_path

_SPAN_BIAS = 4.0
"""The logit bias of a token that continues a span. A larger bias prevents more hallucinations, but
also more intended paraphrases."""
_SPAN_END_BIAS = 1.0
"""The additional bias of a closing quote at a word boundary. A larger bias prevents more overlong
values, but truncates others."""
_MIN_NULL_PROBABILITY = 0.85
"""A null before the first value is penalized below this probability. In later fields, the penalty
would cause false values."""
_NULL_PENALTY = 10.0
_MIN_REWRITE_PROBABILITY = 0.5
_NON_NULL_VALUE = re.compile(rb'":[\s\[]*["\d\-tf]')
_MAX_TOKEN_BYTES = 24


class _TokenIndex(NamedTuple):
    id_by_piece: dict[bytes, int]
    closing_ids: dict[bytes, list[int]]
    """The tokens that contain a quote, keyed by the bytes before the quote."""
    null_ids: list[int]
    whitespace_ids: list[int]


def _build_token_index(vocabulary: Vocabulary) -> _TokenIndex:
    token_index = _TokenIndex({}, defaultdict(list), [], [])
    for token_id, piece in enumerate(vocabulary.pieces):
        if token_id not in vocabulary.special_tokens:
            token_index.id_by_piece[piece] = token_id
            if piece.strip() == b"null":
                token_index.null_ids.append(token_id)
            elif piece.isspace():
                token_index.whitespace_ids.append(token_id)
            prefix, quote, _ = piece.partition(b'"')
            if quote:
                token_index.closing_ids[prefix].append(token_id)
    return token_index


def _compute_softmax(logits: LogitsArray) -> LogitsArray:
    weights = np.exp(logits - logits.max())
    probabilities: LogitsArray = weights / weights.sum()
    return probabilities


def _penalize_uncertain_null(cursor: ReplyCursor, logits: LogitsArray) -> LogitsArray:
    """Penalize the null tokens in `logits` unless their probability is high.

    A model is most likely to generate null in the first field, and then tends to repeat it.
    """
    token_index = _get_token_index(cursor.vocabulary)
    probabilities = _compute_softmax(logits)
    null_probability = probabilities[token_index.null_ids].sum() / max(
        1 - float(probabilities[token_index.whitespace_ids].sum()), 1e-6
    )
    if null_probability < _MIN_NULL_PROBABILITY:
        logits[token_index.null_ids] -= _NULL_PENALTY
    return logits


def _is_rewriting_number(
    vocabulary: Vocabulary, logits: LogitsArray, span_token_ids: set[int]
) -> bool:
    """Return True if the model confidently prefers digits that are not in `span_token_ids`.

    For example, a field's description can require 16:00 where the text has 4 pm.
    """
    top_token_id = int(logits.argmax())
    is_different_number = (
        top_token_id not in span_token_ids and vocabulary.text_of(top_token_id).isdigit()
    )
    return is_different_number and _compute_softmax(logits)[top_token_id] > _MIN_REWRITE_PROBABILITY


def _get_token_index(vocabulary: Vocabulary) -> _TokenIndex:
    token_index: _TokenIndex = vocabulary.derived.get_or_create(
        "span tokens", lambda: _build_token_index(vocabulary)
    )
    return token_index


class SpanLogitBias:
    """A stateful logits processor for one output that favors spans of `text`."""

    def __init__(self, text: str, extraction_schema: ExtractionSchema) -> None:
        self._extraction_schema = extraction_schema
        normalized_text = " ".join(text.split())
        self._source = bytearray()
        """The text, escaped as the content of a JSON string."""
        self._word_boundaries = {0}
        for start, end in iterate_word_spans(normalized_text):
            self._source += format_json(normalized_text[start:end])[1:-1].encode(errors="replace")
            self._word_boundaries.add(len(self._source))
        self._answer = b""
        self._open_token_offset = 0
        """The offset of the incomplete JSON token at the end of the answer."""
        self._candidate_starts: list[int] | None = None
        """The offsets in `_source` that match the open string. None until a string is open."""
        self._canonical_tokens: dict[int, tuple[int, ...]] = {}
        """The first token of the tokenizer's encoding at each offset of `_source`, if any."""

    def __call__(self, cursor: ReplyCursor, logits: LogitsArray) -> LogitsArray:
        answer = cursor.answer
        # A repair can roll the output back into a string that was already closed.
        scan_offset = self._open_token_offset if answer.startswith(self._answer) else 0
        self._answer = answer
        open_token_offset = tokenize_json(answer, scan_offset)[1]
        if open_token_offset != self._open_token_offset:
            self._open_token_offset = open_token_offset
            self._candidate_starts = None
        if answer[open_token_offset : open_token_offset + 1] != b'"':
            is_before_value = open_token_offset == len(answer) and answer.rstrip().endswith(b":")
            is_first_value = is_before_value and not _NON_NULL_VALUE.search(answer)
            return _penalize_uncertain_null(cursor, logits) if is_first_value else logits
        if self._candidate_starts is None:
            self._candidate_starts = (
                self._find_word_starts()
                if self._should_bias_string(answer, open_token_offset)
                else []
            )
        string_prefix = answer[open_token_offset + 1 :]
        self._candidate_starts = [
            start
            for start in self._candidate_starts
            if self._source.startswith(string_prefix, start)
        ]
        if not self._candidate_starts:
            return logits
        continuing_ids, closing_ids = self._find_next_tokens(
            cursor.vocabulary, len(string_prefix), self._candidate_starts
        )
        if _is_rewriting_number(cursor.vocabulary, logits, continuing_ids | closing_ids):
            return logits
        logits[list(continuing_ids | closing_ids)] += _SPAN_BIAS
        logits[list(closing_ids)] += _SPAN_END_BIAS
        return logits

    def _should_bias_string(self, answer: bytes, open_token_offset: int) -> bool:
        path = find_current_path(answer)
        is_key = bool(answer[:open_token_offset].strip()) and path == find_current_path(
            answer[:open_token_offset]
        )
        field = self._extraction_schema.get_field(path)
        # With a pattern, a biased token that the mask forbids would be reported as a masked step.
        return not is_key and field.is_extractive and field.is_unconstrained_string

    def _find_word_starts(self) -> list[int]:
        return [
            match.start()
            for match in re.finditer(rb"\S", self._source)
            if match.start() in self._word_boundaries
        ]

    def _find_next_tokens(
        self, vocabulary: Vocabulary, prefix_length: int, starts: list[int]
    ) -> tuple[set[int], set[int]]:
        """Return the IDs of the tokens that continue a span, and of those that close the string."""
        token_index = _get_token_index(vocabulary)
        continuing_ids = set()
        closing_ids: set[int] = set()
        for start in starts:
            offset = start + prefix_length
            remainder = bytes(self._source[offset : offset + _MAX_TOKEN_BYTES])
            word_prefixes = [
                remainder[:end]
                for end in range(len(remainder) + 1)
                if offset + end in self._word_boundaries
            ]
            for prefix in word_prefixes:
                if prefix and prefix in token_index.id_by_piece:
                    continuing_ids.add(token_index.id_by_piece[prefix])
                if prefix_length or prefix:
                    closing_ids.update(token_index.closing_ids.get(prefix, ()))
            # Of the prefixes of a word, bias only the canonical token: "L" could start any name.
            if offset not in self._canonical_tokens:
                token_ids = (
                    vocabulary.spell(max(word_prefixes, default=b"", key=len) or remainder) or ()
                )
                self._canonical_tokens[offset] = token_ids[:1]
            continuing_ids.update(self._canonical_tokens[offset])
        return continuing_ids, closing_ids
