"""Detects distorted numbers, strings and arrays under a JSON Schema.

The mask selects keys, enum values and types by design, so those never count as distorted.
"""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence

from constrain.compiler.json_schema.normalize.ir import NormalizedSchema
from constrain.constraints.json_schema import JsonConstraint
from constrain.faithfulness import equivalence, limit_messages
from constrain.faithfulness.size_distortions import ContainerSizeChecker
from constrain.faithfulness.steps import (
    EOS_MARKER,
    DivergentStep,
    allows_character_class,
    count_allowed_characters,
    create_matcher_at_prefix,
    has_unconstrained_character,
)
from constrain.results import Spoil
from constrain.utils.json_lexer import JsonLeaf, JsonPath, find_leaf_at_offset, iterate_leaves
from constrain.utils.json_pointer import format_pointer, parse_pointer
from constrain.utils.numbers import GROUPED_INTEGER, PARTIAL_GROUP_SEPARATOR, parse_number
from constrain.utils.partial_json import parse_partial_json

# Includes fraction, time and range separators, since truncating there changes the value.
_NUMERAL = rf"(?:[-+]|−)?(?:{GROUPED_INTEGER}|\.?[0-9]+)(?:(?:[./:%s-]|[eE][-+]?)[0-9]+)*"
_TERMINATED_NUMERAL = (
    rb"\s*+(?:[-+]|\xe2\x88\x92)?+\.?+"
    rb"(?:[0-9]++(?:[./:%s-]|[eE][-+]?+|" + PARTIAL_GROUP_SEPARATOR + rb")?+)*+[^0-9]"
)
_COMPLETE_STRING = re.compile(rb'\s*"(?:[^"\\\0]++|\\.)*+["\0]', re.DOTALL)
_LINE_REMAINDER = re.compile(rb'[^\n\0"]*+[\n\0]|[^"]*+"\s*+\S|\s*+[,\]}`]')
VALUE_TERMINATOR = re.compile(
    rb'[ \t]*(?:[\r\n\0,\]}`#]|//|/\*|"[^"]*"\s*:|"[^\s,\]}]|[.;]\s*[\n\0])'
)


def find_json_distortions(
    constraint: JsonConstraint, text: bytes, steps: Sequence[DivergentStep]
) -> Iterator[tuple[Spoil, DivergentStep]]:
    """Yield at most one distortion per value of `text`, with the step that caused it."""
    leaves = list(iterate_leaves(text))
    size_checker = (
        ContainerSizeChecker(constraint, text, leaves) if constraint.has_size_limits else None
    )
    reported_pointers = set()
    for step in steps:
        distortions = [size_checker.find_distortion(step) if size_checker else None]
        leaf = find_leaf_at_offset(step.offset, text, leaves)
        if leaf is not None and format_pointer(*leaf.path) not in reported_pointers:
            distortions.append(_JsonValueChecker(constraint, text, leaf, step).find_distortion())
        for distortion in filter(None, distortions):
            pointer = distortion.pointer
            path = _resolve_path(pointer, text)
            if pointer not in reported_pointers and not constraint.is_composed_value(path):
                reported_pointers.add(pointer)
                yield distortion, step


def _resolve_path(pointer: str, text: bytes) -> JsonPath:
    """Convert `pointer` to a path. The JSON `text` shows whether digits are a key or an index."""
    value = json.loads(text)
    path: list[str | int] = []
    for key in parse_pointer(pointer):
        path.append(int(key) if isinstance(value, list) else key)
        value = value[path[-1]]
    return tuple(path)


class _JsonValueChecker:
    """Checks whether the masked step `step` has distorted the JSON value `leaf`."""

    def __init__(
        self, constraint: JsonConstraint, text: bytes, leaf: JsonLeaf, step: DivergentStep
    ) -> None:
        self._constraint = constraint
        self._text = text
        self._leaf = leaf
        self._step = step
        self._prefix = text[leaf.start : step.offset]

    def _get_non_enum_schemas(self, kind: str) -> list[NormalizedSchema]:
        schemas = self._constraint.get_normalized_schemas(self._leaf.path)
        return [schema for schema in schemas if schema.kind == kind and schema.values is None]

    def _create_distortion(self, expected: object, reason: str) -> Spoil:
        return Spoil(format_pointer(*self._leaf.path), expected, self._leaf.value, reason)

    def find_distortion(self) -> Spoil | None:
        start = (self._prefix + self._step.piece).lstrip()
        if not start.startswith(b'"'):
            return self._check_number() if re.match(rb"[-+.0-9]|\xe2\x88\x92", start) else None
        if self._step.offset < self._leaf.end:
            return self._check_string()
        return self._check_unescaped_quote() if self._step.offset == self._leaf.end else None

    def _check_number(self) -> Spoil | None:
        schemas = self._get_non_enum_schemas("number")
        if not schemas:
            return None
        path = self._leaf.path
        # In an array, a comma between digits separates items.
        comma = "" if path and isinstance(path[-1], int) else ","
        continuation = self._step.get_unconstrained_text(
            self._prefix, re.compile(_TERMINATED_NUMERAL % comma.encode())
        )
        text = continuation.decode(errors="replace").lstrip()
        numeral = re.match(_NUMERAL % comma, text)
        if numeral is None:
            # Without lookahead text after a dash, treat it as a minus sign.
            expected = text if text in ("-", "−") else None
        else:
            # Likewise, a trailing point may start a fraction.
            expected = text if text == f"{numeral[0]}." else numeral[0]
        if expected is None:
            return None
        number = parse_number(expected)
        actual = self._text[self._leaf.start : self._leaf.end].decode().strip('"')
        if number is not None and number == parse_number(actual):
            return None
        # The mask allows no more decimal digits than a float can represent.
        is_float = type(self._leaf.value) is float
        if is_float and number is not None and float(number) == self._leaf.value:
            return None
        cause = (
            limit_messages.describe_number_violation(number, schemas)
            or f"the schema made it {actual}"
        )
        reason = _format_reason(expected, cause)
        distortion = self._create_distortion(expected if number is None else number, reason)
        return dataclasses.replace(distortion, bounds=limit_messages.get_numeric_bounds(schemas))

    def _check_string(self) -> Spoil | None:
        schemas = self._get_non_enum_schemas("string")
        actual = self._leaf.value
        if not schemas or not isinstance(actual, str):
            return None
        partial_string = _parse_string(self._prefix + self._step.piece)
        has_pattern = any(schema.languages for schema in schemas)
        if partial_string == (actual, True) or (not self._prefix and not partial_string[0]):
            return None
        if has_pattern and not self._has_free_prefix():
            return None

        expected, is_complete = _parse_string(
            self._step.get_unconstrained_text(self._prefix, _COMPLETE_STRING)
        )
        cause = limit_messages.describe_length_violation(expected, is_complete, schemas)
        if expected == actual and is_complete:
            return None
        if cause is None and self._constraint.is_verbatim(self._leaf.path):
            # The mask selects a span of the source by design, like an enum value.
            return None
        if cause is None or has_pattern:
            prefix_length = len(partial_string[0])
            is_long = len(expected) > prefix_length + _MAX_COMPARED_CHARACTERS
            if (not has_pattern and not is_complete) or is_long:
                expected, is_complete = _truncate_after_word(expected, prefix_length), False
            compare = equivalence.is_equivalent if is_complete else equivalence.is_equivalent_prefix
            if compare(expected, actual):
                return None
        expected_json = json.dumps(expected if is_complete else f"{expected}…", ensure_ascii=False)
        actual_json = json.dumps(actual, ensure_ascii=False)
        reason = _format_reason(expected_json, cause or f"the schema made it {actual_json:.80}")
        return self._create_distortion(expected, reason)

    def _has_free_prefix(self) -> bool:
        """Return False if the pattern only fixes the string's start or enumerates its values."""
        matcher = create_matcher_at_prefix(self._constraint, self._text[: self._leaf.start + 1])
        content = (self._prefix + self._step.piece).lstrip()[1:].decode(errors="replace")
        length = count_allowed_characters(matcher, content)
        if has_unconstrained_character(matcher, content[:length]):
            return True
        matcher.accept_bytes(content[:length].encode())
        rejected_char = content[length : length + 1]
        # A sign would have started a number, and a closing quote makes the mask invent a value.
        probe_chars = {"-": "0", '"': "0aA", "\ufffd": "aA"}.get(rejected_char, rejected_char)
        return any(allows_character_class(matcher, char) for char in probe_chars)

    def _check_unescaped_quote(self) -> Spoil | None:
        """Detect an unescaped quote that ended the string early, as in `27" monitor`."""
        if VALUE_TERMINATOR.match(self._step.piece) or not self._get_non_enum_schemas("string"):
            return None
        remainder = self._step.get_unconstrained_text(b"", _LINE_REMAINDER)
        if VALUE_TERMINATOR.match(remainder) or remainder == b' "':
            return None
        line = re.split(rb"[\n\0]", remainder)[0].decode(errors="replace")
        if not self._leaf.path and '"' not in line:
            # Text after a top-level string is commentary, not part of the value.
            return None
        expected = f"""{self._leaf.value}"{line.partition('"')[0]}"""
        expected_json = json.dumps(expected, ensure_ascii=False)
        return self._create_distortion(
            expected, _format_reason(expected_json, "a quote without a backslash ended the string")
        )


_MAX_COMPARED_CHARACTERS = 40
"""Beyond this many characters, equivalent free text diverges in wording."""


def _format_reason(expected: str, cause: str) -> str:
    return f"the model was writing {expected}, but {cause}"


def _parse_string(data: bytes) -> tuple[str, bool]:
    """Return the string at the start of `data`, even if badly escaped, and True if it is closed."""
    complete_match = _COMPLETE_STRING.match(data)
    content = (
        complete_match[0][:-1] if complete_match else data.removesuffix(EOS_MARKER)
    ).lstrip()[1:]
    text = content.decode(errors="replace")
    try:
        return str(parse_partial_json(f'"{text}')), bool(complete_match)
    except ValueError:
        return text.replace("\\n", "\n").replace("\\\\", "\\"), bool(complete_match)


def _truncate_after_word(text: str, start: int) -> str:
    word = re.compile(r"\W*\w+").match(text, start)
    return text[: word.end()] if word else text
