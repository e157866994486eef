"""A draft proposer that predicts JSON field values from the constraint and the prompt."""

import functools
import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from constrain.compiler.json_schema.outline import format_json
from constrain.compiler.json_schema.view import SchemaView, find_reachable_views
from constrain.constraints.json_schema import JsonConstraint
from constrain.decoding.speculative.proposers import Draft, count_ngram_continuations
from constrain.matchers.vocabulary import Vocabulary
from constrain.utils.json_lexer import tokenize_json

_COPY_OUTCOME = -1
"""The outcome for a token that continues a span of the context. Its text is never stored."""
_OTHER_OUTCOME = -2
_PUNCTUATION = re.compile(rb'[\s"{}\[\],:]*(null|true|false)?[\s"{}\[\],:]*')
_LAST_KEY = re.compile(rb'.*"([^"]{1,99})": ?(.*)', re.DOTALL)
_KEY_SEARCH_BYTE_COUNT = 400
"""The length of the output suffix that is searched for the current field's key."""
_MAX_ENUM_VALUES = 64
_MAX_TOKEN_BYTES = 24
_MAX_DRAFT_TOKENS = 64
_RECENT_TURN_COUNT = 4
"""The user's text is the longest of this many final spans between special tokens."""


@dataclass(frozen=True)
class LikelyValues:
    """Drafts complete fields and the forced text between them, to verify in one forward pass.

    A proposal is an enum value that the prompt mentions, the rest of a span that the model is
    copying, or the field's most frequent value in the prompt's examples and this model's previous
    outputs with the same `cache_salt`.
    """

    def check(self, vocabulary: Vocabulary) -> None:
        """Accept any `vocabulary`."""

    def propose(self, draft: Draft) -> None:
        """Push the most probable tokens to `draft` while that reduces the expected latency."""
        if "proposer" not in draft.notes:
            draft.notes["proposer"] = _ValueProposer(draft)
        proposer: _ValueProposer = draft.notes["proposer"]
        while not draft.done and draft.guessed < _MAX_DRAFT_TOKENS:
            if not proposer.try_push_top_token(draft):
                return


class _TokenPrediction(NamedTuple):
    """The prior probabilities of the next token's outcomes, and the key of their statistics."""

    context_key: Hashable
    priors: dict[int, float]
    copy_token: int | None = None
    """The token that `_COPY_OUTCOME` represents."""
    prefix: bytes = b""
    literals: tuple[bytes, ...] = ()
    """The schema's keys or enum values, one of which starts with `prefix`."""

    def classify_token(self, token: int, vocabulary: Vocabulary) -> int:
        """Return the outcome to record for `token`. Free text is never recorded by token id."""
        if token == self.copy_token:
            return _COPY_OUTCOME
        piece = vocabulary.text_of(token)
        generated_text = (self.prefix + piece).lstrip()
        is_literal = any(
            literal.startswith(generated_text[: len(literal)]) for literal in self.literals
        )
        return token if is_literal or _PUNCTUATION.fullmatch(piece) else _OTHER_OUTCOME


@functools.lru_cache(64)
def _collect_enum_values(view: SchemaView) -> dict[bytes, tuple[bytes, ...]]:
    """Return the JSON-encoded enum values of each field in `view`, or of the field's items."""
    values_by_key = {}
    for subschema in find_reachable_views(view):
        for name, field in subschema.properties.items():
            items = field.at([0])
            alternatives = [*field.ways, *(items.ways if items else ())]
            values = [
                value
                for alternative in alternatives
                for value in alternative.values or ()
                if value is not None
            ]
            key = format_json(name)[1:-1].encode(errors="replace")
            values_by_key[key] = tuple(
                format_json(value).encode(errors="replace") for value in values[:_MAX_ENUM_VALUES]
            )
    return values_by_key


def _classify_characters(text: bytes) -> bytes:
    """Return the character classes at the start of `text`, without revealing its content."""
    classes = re.sub(rb"[a-z\x80-\xff]", b"a", re.sub(rb"[A-Z]", b"A", text[:2]))
    classes = re.sub(rb"\d", b"0", classes)
    return classes[:1] if classes[:1].isalnum() else classes


class _ValueProposer:
    """The state of `LikelyValues` for one output."""

    def __init__(self, draft: Draft) -> None:
        self._vocabulary = vocabulary = draft.vocabulary
        constraint = draft.cursor.reply.constraint
        is_json = isinstance(constraint, JsonConstraint)
        self._enum_values_by_key = (
            _collect_enum_values(constraint.view) if is_json and constraint.view else {}
        )
        self._quoted_keys = tuple(b'"%s"' % key for key in self._enum_values_by_key)
        pieces = (vocabulary.text_of(token) or b"\0" for token in draft.cursor.prompt)
        self._user_text = max(b"".join(pieces).split(b"\0")[-_RECENT_TURN_COUNT:], key=len)
        self._get_mentioned_value = functools.cache(self._find_mentioned_value)

    def try_push_top_token(self, draft: Draft) -> bool:
        """Push the most probable allowed token. Return False if none is allowed or profitable."""
        prediction = self._predict_token(draft)
        statistics = draft.speculation_context.acceptance_statistics
        # Draft lengths affect latency, which would reveal the values of another salt's outputs.
        context_key = (draft.speculation_context.cache_salt, prediction.context_key)
        draft.add_token_listener(
            lambda token: statistics.record_outcome(
                context_key, prediction.classify_token(token, self._vocabulary)
            )
        )
        probabilities = statistics.estimate_probabilities(context_key, prediction.priors)
        for outcome in sorted(probabilities, key=probabilities.__getitem__, reverse=True):
            token = prediction.copy_token if outcome == _COPY_OUTCOME else outcome
            if token is not None and token >= 0 and draft.allows(token):
                return draft.push_if_profitable(token, probabilities[outcome])
        return False

    def _predict_token(self, draft: Draft) -> _TokenPrediction:
        field_match = _LAST_KEY.fullmatch(draft.cursor.data[-_KEY_SEARCH_BYTE_COUNT:])
        if field_match is None or field_match[1] not in self._enum_values_by_key:
            return self._predict_from_ngrams(draft)
        key, generated_text = field_match.groups()
        tokens, incomplete_offset = tokenize_json(generated_text)
        prefix = generated_text[incomplete_offset:]
        lexemes = [token.text for token in tokens]
        is_in_array = lexemes.count(b"[") > lexemes.count(b"]") and lexemes[-1] != b"{"
        if lexemes and not is_in_array:
            return self._predict_literal(
                draft, (key, "key", generated_text[-1:]), prefix, self._quoted_keys, None
            )
        if self._enum_values_by_key[key] or not prefix:
            position_key = (
                key,
                "value",
                len(lexemes[:3]),
                generated_text[-1:] if not prefix else b"",
            )
            return self._predict_literal(
                draft,
                position_key,
                prefix,
                self._enum_values_by_key[key],
                self._get_mentioned_value(key),
            )
        return self._predict_copied_span(draft, key, prefix)

    def _predict_from_ngrams(self, draft: Draft) -> _TokenPrediction:
        """Predict a token outside a field, from the continuations of the same n-gram."""
        match_length, counts = count_ngram_continuations(draft.context)
        token = next((token for token, _ in counts.most_common(4) if draft.allows(token)), None)
        priors = {} if token is None else {_COPY_OUTCOME: match_length / (match_length + 3)}
        return _TokenPrediction(
            (match_length, draft.cursor.data[-1:] in (b"{", b'"')), priors, token
        )

    def _find_mentioned_value(self, key: bytes) -> bytes | None:
        """Return the enum value of `key` that the user's text mentions last.

        A quoted value is ignored, because it belongs to a schema or an example.
        """
        match_ends = {}
        for enum_value in self._enum_values_by_key[key]:
            pattern = rb'(?<![\w"])%s(?![\w"])' % re.escape(enum_value.strip(b'"'))
            for match in re.finditer(pattern, self._user_text, re.IGNORECASE):
                match_ends[enum_value] = (match.end(), len(enum_value))
        return max(match_ends, key=match_ends.__getitem__, default=None)

    def _predict_literal(
        self,
        draft: Draft,
        position_key: Hashable,
        prefix: bytes,
        literals: tuple[bytes, ...],
        mentioned_value: bytes | None,
    ) -> _TokenPrediction:
        """Predict punctuation, or the next token of one of the schema's `literals`."""
        _, counts = count_ngram_continuations(draft.context)
        priors = {token: count / (counts.total() + 1) for token, count in counts.most_common(4)}
        matching_literals = [literal for literal in literals if literal.startswith(prefix)]
        expected_literal = (
            mentioned_value
            if mentioned_value in matching_literals
            else matching_literals[0]
            if len(matching_literals) == 1
            else None
        )
        if expected_literal is not None:
            suffix = expected_literal[len(prefix) :] + b","
            token = self._find_allowed_first_token(draft, suffix) if prefix else None
            token = (
                self._find_allowed_first_token(draft, b" " + suffix, suffix)
                if not prefix
                else token
            )
            priors = priors if token is None else {token: 0.8}
        matched_prefix = prefix if matching_literals else b""
        return _TokenPrediction(
            (position_key, matched_prefix, mentioned_value), priors, None, prefix, literals
        )

    def _predict_copied_span(self, draft: Draft, key: bytes, prefix: bytes) -> _TokenPrediction:
        """Predict the next token of a free string or number that is copied from the user's text."""
        copied_text = prefix.removeprefix(b'"')
        start = self._user_text.rfind(copied_text) if copied_text else -1
        if start < 0:
            return _TokenPrediction((key, "own words", bool(copied_text)), {})
        suffix = self._user_text[start + len(copied_text) :][:_MAX_TOKEN_BYTES]
        quote = prefix[: len(prefix) - len(copied_text)]
        copy_token = self._find_allowed_first_token(draft, suffix)
        closing_token = self._find_allowed_first_token(draft, quote + b",", quote + b"}")
        character_classes = _classify_characters(suffix)
        is_continuation = character_classes in (b"a", b"A", b"0", b" A", b" 0")
        priors = {_COPY_OUTCOME: 0.8 if is_continuation else 0.4}
        if closing_token is not None and closing_token != copy_token:
            priors[closing_token] = 0.1 if is_continuation else 0.5
        return _TokenPrediction((key, "span", character_classes), priors, copy_token)

    def _find_allowed_first_token(self, draft: Draft, *texts: bytes) -> int | None:
        tokenizations = filter(None, map(self._vocabulary.spell, texts))
        return next((tokens[0] for tokens in tokenizations if draft.allows(tokens[0])), None)
