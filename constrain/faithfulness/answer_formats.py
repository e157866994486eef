"""The delimited formats in which the model generates an answer: a JSON object or a code block.

The closing delimiter shows where the model ends the answer, so a valid prefix is never returned.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from constrain.compiler.json_schema.normalize.ir import CONTAINER_KINDS, NormalizedSchema
from constrain.constraints.base import Constraint
from constrain.constraints.json_schema import JsonConstraint
from constrain.constraints.template import TemplateConstraint
from constrain.faithfulness.alignment import (
    CODE_BLOCK,
    JsonNumber,
    align_answer,
    align_json_value,
    serialize_json,
)

ANSWER_KEY = "value"
CODE_FENCE = "```"

_DECODER = json.JSONDecoder(
    parse_int=JsonNumber,
    parse_float=JsonNumber,
    strict=False,
    # An object that repeats a key has several answers, so it is invalid.
    object_pairs_hook=lambda pairs: dict(pairs) if len(dict(pairs)) == len(pairs) else pairs,
)
_TYPE_DESCRIPTIONS = {
    "boolean": '"yes" or "no"',
    "integer": "an integer",
    "number": "a number without thousands separators",
}
_BOOLEAN_LABELS = {"yes": True, "no": False}
"""When prompted for true or false, a small model reports whether its previous answer was true."""
_FORMAT_DESCRIPTIONS = {
    "date": '"YYYY-MM-DD"',
    "time": '"HH:MM:SS" in 24-hour time',
    "date-time": '"YYYY-MM-DDTHH:MM:SS"',
}


class ParsedAnswer(NamedTuple):
    text: str | None
    """The answer reformatted for the constraint, or None if the constraint rejects it."""
    values: tuple[str, ...]
    """The generated values. If `text` is None, only the rejected value, or nothing for null."""
    pointer: str = ""
    """The template's placeholder that rejects its value."""


def get_root_schemas(constraint: Constraint) -> Sequence[NormalizedSchema]:
    """Return the alternatives for the top-level JSON value, or () for a text constraint."""
    return constraint.get_normalized_schemas(()) if isinstance(constraint, JsonConstraint) else ()


def is_container(constraint: Constraint) -> bool:
    """Return True if the constraint's value may be a JSON object or array."""
    return any(schema.kind in CONTAINER_KINDS for schema in get_root_schemas(constraint))


def has_scalar_value(constraint: Constraint) -> bool:
    """Return True if the caller receives a text or a scalar, which a model can restate."""
    return constraint.wrapped_scalar is not None or not is_container(constraint)


def describe_value(constraint: Constraint) -> str:
    """Describe the constraint's values without bounds, which a model would clamp its answer to."""
    if isinstance(constraint, JsonConstraint) and not is_container(constraint):
        return _describe_scalar(constraint)
    if constraint.options:
        return f"one of {', '.join(map(serialize_json, constraint.options))}"
    if constraint.pattern is not None:
        return f"a string that matches the regex {constraint.pattern}"
    return (
        f"as follows. {constraint.build_instruction()}"
        if constraint.build_instruction()
        else "a string"
    )


def _describe_scalar(constraint: JsonConstraint) -> str:
    alternatives: list[str] = []
    for view in constraint.view.ways:
        if view.values is not None:
            alternatives.append(f"one of {', '.join(map(serialize_json, view.values))}")
        elif name := view.keywords.get("format"):
            alternatives.append(_FORMAT_DESCRIPTIONS.get(name, f"a string in the format {name}"))
        elif pattern := view.keywords.get("pattern"):
            alternatives.append(f"a string that matches the regex {pattern}")
        else:
            types = (name for name in view.types or () if name != "null")
            alternatives += (_TYPE_DESCRIPTIONS.get(name, f"a {name}") for name in types)
    description = constraint.view.description
    return " or ".join(dict.fromkeys(alternatives)) + (f" ({description})" if description else "")


class JsonFormat:
    """An object with one key for the answer, or one for each placeholder of a template."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        is_template = isinstance(constraint, TemplateConstraint)
        self.fields = (
            constraint.placeholders
            if isinstance(constraint, TemplateConstraint)
            else {ANSWER_KEY: constraint.wrapped_scalar or constraint}
        )
        self.opening = f'{{"{next(iter(self.fields))}":'
        self._is_template = is_template
        # A tokenizer joins the space to a quote or a word, but not to a digit.
        is_number = any(schema.kind == "number" for schema in get_root_schemas(constraint))
        self.output_prefix = self.opening + (" " * is_number if constraint.is_json else ' "')
        """The text that precedes an output that is generated or scored under the mask."""
        if is_template or constraint.wrapped_scalar is not None:
            self.output_prefix = ""

    def describe(self) -> str:
        members = ", ".join(f'"{key}": ...' for key in self.fields)
        if not isinstance(self._constraint, TemplateConstraint):
            return f"{{{members}}}, where the value is {describe_value(self.fields[ANSWER_KEY])}"
        values = "; ".join(
            f"{key} is {describe_value(constraint)}" for key, constraint in self.fields.items()
        )
        return f'{{{members}}}, to fill in "{self._constraint.source}", where {values}'

    def is_closed(self, text: str) -> bool:
        """Return True if `text` is a complete object, or has ended an invalid one."""
        if "}" not in text:
            return False
        try:
            _DECODER.raw_decode(text)
        except json.JSONDecodeError as error:
            return error.pos < len(text) and not error.msg.startswith("Unterminated")
        return True

    def parse(self, text: str) -> ParsedAnswer:
        try:
            members, _ = _DECODER.raw_decode(text.strip())
        except json.JSONDecodeError:
            members = None
        if not isinstance(members, dict) or not members.keys() >= self.fields.keys():
            value = text.removeprefix(self.opening).strip(" \n}")
            return ParsedAnswer(None, (value,) if value else ())
        aligned_values: dict[str, str] = {}
        values: list[str] = []
        for key, constraint in self.fields.items():
            value = members[key]
            values.append(value if isinstance(value, str) else serialize_json(value))
            aligned_value = align_json_value(value, constraint)
            if aligned_value is None and constraint.is_json and isinstance(value, str):
                aligned_value = align_json_value(
                    _BOOLEAN_LABELS.get(value.lower(), value), constraint
                )
            if aligned_value is None:
                pointer = f"/{key}" if self._is_template else ""
                return ParsedAnswer(None, () if value is None else (values[-1],), pointer)
            aligned_values[key] = aligned_value
        if isinstance(self._constraint, TemplateConstraint):
            return ParsedAnswer(self._constraint.render_text(aligned_values), tuple(values))
        return ParsedAnswer(
            wrap_scalar(aligned_values[ANSWER_KEY], self._constraint), tuple(values)
        )


def wrap_scalar(text: str, constraint: Constraint) -> str:
    """Return `text` inside the scalar wrapper object of `constraint`, if it has one."""
    return text if constraint.wrapped_scalar is None else f'{{"{ANSWER_KEY}": {text}}}'


class CodeBlockFormat:
    """A fenced code block, for a grammar."""

    opening = CODE_FENCE
    output_prefix = f"{CODE_FENCE}\n"

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        self.fields: dict[str, Constraint] = {}

    def describe(self) -> str:
        return f"a code block. {self._constraint.build_instruction()}"

    def is_closed(self, text: str) -> bool:
        return text.count(CODE_FENCE) > 1

    def parse(self, text: str) -> ParsedAnswer:
        # A model may end its turn instead of closing the block.
        block = CODE_BLOCK.search(text + CODE_FENCE)
        code = (block[1] if block else text.replace(CODE_FENCE, "")).strip()
        return ParsedAnswer(align_answer(code, self._constraint), (code,) if code else ())


type AnswerFormat = JsonFormat | CodeBlockFormat
