"""Repairs strings that the mask would distort, when the intended content is unambiguous."""

import re
from typing import NamedTuple

from constrain.constraints.json_schema import JsonConstraint
from constrain.decoding.cursor import ReplyCursor
from constrain.faithfulness.json_distortions import VALUE_TERMINATOR
from constrain.utils import json_lexer
from constrain.utils.partial_json import find_current_path, parse_partial_json

_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])[.!?…](?:\\\"|[)'”’])*\Z")
"""Excludes the period of an initial, or of a title such as Dr."""
_NEXT_SENTENCE = re.compile(r"\\n| (?![a-z])")
_UNSPACED_SENTENCE_END = ("。", "！", "？", "।")
_LOOKBEHIND_BYTES = 24


class StringRepair(NamedTuple):
    rollback_cursor: ReplyCursor
    text: bytes
    """The text to force after rolling back to `rollback_cursor`."""


class _OpenString(NamedTuple):
    """A JSON string value whose closing quote has not been generated yet."""

    constraint: JsonConstraint
    path: json_lexer.JsonPath
    text: str


def _find_open_string(cursor: ReplyCursor, suffix: bytes = b"") -> _OpenString | None:
    segment = cursor.matcher.get_active_segment()
    if segment is None or segment.has_argument_format:
        return None
    reply = cursor.reply
    constraint = reply.constraint
    if segment.pointer.endswith("/arguments") and reply.tools is not None:
        constraint = reply.tools.argument_constraints[cursor.get_parts().calls[-1].name]
    elif segment.pointer:
        return None
    if not isinstance(constraint, JsonConstraint):
        return None
    output = cursor.data[segment.start :] + suffix
    _, start = json_lexer.tokenize_json(output)
    if output[start : start + 1] != b'"':
        return None
    path = find_current_path(output)
    if start and path == find_current_path(output[:start]):
        # The string is an object key.
        return None
    text = parse_partial_json(output[start:].decode(errors="ignore"))
    return _OpenString(constraint, path, text)


class StringRepairer:
    """Tracks rollback points in strings. Call `observe_token` before the cursor accepts a token."""

    def __init__(self, cursor: ReplyCursor) -> None:
        self._cursor = cursor
        self._has_composed_values = any(
            item.has_composed_values for item in cursor.reply.constraints
        )
        self._quote_repair: StringRepair | None = None
        """The repair for the last token, if its quote may have been part of the string."""
        self._quoted_text = ""
        self._last_boundary: ReplyCursor | None = None
        """The position at which to end an `OwnWords` string if it exceeds its maximum length."""
        self._has_complete_sentence = False
        self._max_length: int | None = None
        self._is_max_length_stale = True

    @property
    def committed_cursor(self) -> ReplyCursor | None:
        """The state that a repair may roll back to, or None if the entire output is final."""
        return self._last_boundary or (self._quote_repair and self._quote_repair.rollback_cursor)

    def observe_token(self, token_id: int) -> None:
        piece = self._cursor.vocabulary.text_of(token_id)
        self._quote_repair = None
        if self._has_composed_values:
            self._record_boundary(piece)
        if piece.endswith(b'"') and self._cursor.matcher.compute_forced_token() != token_id:
            self._record_quote(piece[:-1])
        if b'"' in piece and self._has_composed_values:
            self._is_max_length_stale = True
            if not piece.endswith(b'\\"') and not self._cursor.data.endswith(b"\\"):
                self._last_boundary = None
                self._has_complete_sentence = False

    def find_repair(self, top_token_id: int) -> StringRepair | None:
        """Return the repair that applies if the mask forbids `top_token_id`, or None."""
        piece = self._cursor.vocabulary.text_of(top_token_id)
        repair = self._find_quote_repair(piece) or self._find_length_repair(piece)
        if repair is not None:
            self._quote_repair = None
            self._last_boundary = None
            self._is_max_length_stale = True
        return repair

    def _record_quote(self, content: bytes) -> None:
        cursor = self._cursor
        escaped = content + b'\\"'
        if b'"' in content or not cursor.matcher.can_accept_bytes(escaped):
            return
        string = _find_open_string(cursor, content)
        if string is None or not string.text:
            return
        # If the prompt has the string in quotes, this quote is the closing one.
        if re.search(f'(?<!"){re.escape(string.text)}"[^,:\\]}}\n]', cursor.prompt_text):
            self._quote_repair = StringRepair(cursor.fork(), escaped)
            self._quoted_text = f'{string.text}"'

    def _find_quote_repair(self, piece: bytes) -> StringRepair | None:
        if self._quote_repair is None or VALUE_TERMINATOR.match(piece) or piece == b' "':
            return None
        next_text = piece.partition(b'"')[0].decode(errors="ignore")
        is_in_prompt = bool(next_text) and self._quoted_text + next_text in self._cursor.prompt_text
        return self._quote_repair if is_in_prompt else None

    def _record_boundary(self, piece: bytes) -> None:
        cursor = self._cursor
        if self._is_max_length_stale:
            self._is_max_length_stale = False
            self._max_length = _get_max_length(_find_open_string(cursor))
        if self._max_length is None:
            return
        output = cursor.data[-_LOOKBEHIND_BYTES:].decode(errors="ignore")
        next_text = piece.decode(errors="ignore")
        is_sentence_end = output.endswith(_UNSPACED_SENTENCE_END) or bool(
            _SENTENCE_END.search(output) and _NEXT_SENTENCE.match(next_text)
        )
        is_word_end = output[-1:].isalnum() and (
            next_text[:1] == " " or (next_text[:1] in ",;:\\" and not output[-1].isdigit())
        )
        is_preferred = is_sentence_end or (is_word_end and not self._has_complete_sentence)
        if is_preferred and next_text and cursor.matcher.can_accept_bytes(b'"'):
            self._last_boundary = cursor.fork()
            self._has_complete_sentence = is_sentence_end

    def _find_length_repair(self, piece: bytes) -> StringRepair | None:
        string = _find_open_string(self._cursor) if self._last_boundary else None
        if string is None or self._max_length is None:
            return None
        suffix = piece.partition(b'"')[0].decode(errors="replace")
        if len(string.text + suffix) <= self._max_length:
            return None
        self._record_boundary(piece)
        assert self._last_boundary is not None
        return StringRepair(self._last_boundary, b'"')


def _get_max_length(string: _OpenString | None) -> int | None:
    """Return the maximum length of `string`, or None unless it is a bounded `OwnWords` value."""
    if string is None or not string.constraint.is_composed_value(string.path):
        return None
    schemas = string.constraint.get_normalized_schemas(string.path)
    limits = [schema.max_size for schema in schemas if schema.kind == "string"]
    return None if None in limits else max(filter(None, limits), default=None)
