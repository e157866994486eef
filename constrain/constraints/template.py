"""The template constraint: literal text with constrained placeholders."""

import copy
import functools
import string
from typing import Any, NamedTuple, Self

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.grammar import START_RULE, Grammar
from constrain.constraints.base import (
    Constraint,
    PartialParser,
    ReasoningOptions,
    validate_full_match,
)
from constrain.constraints.conversion import as_constraint
from constrain.constraints.tools import ToolsConstraint
from constrain.errors import InvalidConstraint, InvalidOutput
from constrain.matchers.llguidance_matcher import validate_tokenizable
from constrain.matchers.template import TemplateMatcher
from constrain.matchers.vocabulary import Vocabulary, get_byte_vocabulary
from constrain.results import Explanation
from constrain.utils.limits import MAX_GRAMMAR_BYTES


class PlaceholderMatch(NamedTuple):
    """The byte range of one placeholder in an output."""

    name: str
    constraint: Constraint
    start: int
    end: int


class TemplateConstraint(Constraint[dict[str, Any]]):
    def __init__(self, literals: list[str], placeholders: dict[str, Constraint]) -> None:
        self.literals = literals
        """The literal texts that precede, separate and follow the placeholders."""
        self.placeholders = placeholders
        self.has_size_limits = any(
            constraint.has_size_limits for constraint in placeholders.values()
        )

    @property
    def value_type(self) -> Any:
        return dict[str, Any]

    @functools.cached_property
    def grammar(self) -> Grammar | None:
        rules: dict[str, ex.Expr] = {}
        parts = [ex.create_literal(self.literals[0])]
        for (name, constraint), literal in zip(
            self.placeholders.items(), self.literals[1:], strict=True
        ):
            if constraint.grammar is None:
                return None
            rules |= constraint.grammar.prefix_rule_names(f"{name}/")
            parts += [ex.create_reference(f"{name}/{START_RULE}"), ex.create_literal(literal)]
        return Grammar(rules | {START_RULE: ex.create_sequence(*parts)})

    @property
    def source(self) -> str:
        """The template string, in the syntax that `template` accepts."""
        escaped_literals = [
            literal.replace("{", "{{").replace("}", "}}") for literal in self.literals
        ]
        return TemplateConstraint(escaped_literals, self.placeholders).render_text(
            {name: f"{{{name}}}" for name in self.placeholders}
        )

    def create_matcher(self, vocabulary: Vocabulary) -> TemplateMatcher:
        validate_tokenizable(vocabulary, "".join(set("".join(self.literals))))
        placeholder_matchers = [
            constraint.create_matcher(vocabulary) for constraint in self.placeholders.values()
        ]
        return TemplateMatcher(
            vocabulary, [literal.encode() for literal in self.literals], placeholder_matchers
        )

    def match_placeholders(self, answer: bytes) -> list[PlaceholderMatch]:
        """Return the placeholders that have started in `answer`, which must be a valid prefix."""
        matcher = self.create_matcher(get_byte_vocabulary())
        matcher.accept_bytes(answer)
        named_spans = zip(self.placeholders.items(), matcher.get_placeholder_spans(), strict=False)
        return [
            PlaceholderMatch(name, constraint, *span) for (name, constraint), span in named_spans
        ]

    def validate_text(self, text: str) -> dict[str, Any]:
        data = validate_full_match(text, self).encode()
        values = {}
        for name, constraint, start, end in self.match_placeholders(data):
            try:
                values[name] = constraint.validate_text(data[start:end].decode())
            except InvalidOutput as error:
                raise InvalidOutput(f"in {{{name}}}: {error}", text) from error
        return values

    def bind_validation_context(self, context: Any) -> Self:
        clone = copy.copy(self)
        clone.placeholders = {
            name: constraint.bind_validation_context(context)
            for name, constraint in self.placeholders.items()
        }
        return clone

    def render_text(self, values: dict[str, str]) -> str:
        """Return the template with each placeholder replaced by its entry in `values`."""
        parts = (
            values[name] + literal
            for name, literal in zip(self.placeholders, self.literals[1:], strict=True)
        )
        return self.literals[0] + "".join(parts)

    def build_instruction(self) -> str:
        example = self.render_text({name: f"<{name}>" for name in self.placeholders})
        placeholder_instructions = [
            f"For <{name}>: {instruction}"
            for name, constraint in self.placeholders.items()
            if (instruction := constraint.build_instruction())
        ]
        return "\n\n".join([f"Answer in exactly this form:\n{example}", *placeholder_instructions])

    def can_truncate_value(self, answer: bytes) -> bool:
        return not list(self.placeholders.values())[-1].is_choice

    def create_partial_parser(self) -> PartialParser:
        return _PartialTemplateParser(self)

    def explain(self) -> Explanation:
        return Explanation(
            row._replace(pointer=f"/{name}{row.pointer}")
            for name, constraint in self.placeholders.items()
            for row in constraint.explain()
        )


class _PartialTemplateParser:
    def __init__(self, template: TemplateConstraint) -> None:
        self._placeholders = template.placeholders
        self._matcher = template.create_matcher(get_byte_vocabulary())
        self._data = b""
        self._placeholder_parsers: dict[str, _PartialPlaceholderParser] = {}

    def feed_text(self, text: str, is_final: bool = False) -> dict[str, Any]:
        if not self._matcher.can_accept_bytes(text.encode()):
            raise ValueError(f"text={text!r:.80} does not match the template")
        self._matcher.accept_bytes(text.encode())
        self._data += text.encode()
        spans = self._matcher.get_placeholder_spans()
        values = {}
        for index, (name, (start, end)) in enumerate(zip(self._placeholders, spans, strict=False)):
            is_open = not is_final and index == len(spans) - 1 and self._matcher.is_in_placeholder()
            if name not in self._placeholder_parsers or not self._placeholder_parsers[
                name
            ].can_extend_to(start, end):
                self._placeholder_parsers[name] = _PartialPlaceholderParser(
                    self._placeholders[name], start
                )
            value = self._placeholder_parsers[name].parse_value(self._data, end, is_open)
            if not is_open or value not in (None, ""):
                values[name] = value
        return values


class _PartialPlaceholderParser:
    def __init__(self, constraint: Constraint, start: int) -> None:
        self._is_choice = constraint.is_choice
        self._partial_parser = constraint.create_partial_parser()
        self._start = start
        self._end = start
        self._has_ended = False

    def can_extend_to(self, start: int, end: int) -> bool:
        """Return False if the span `start:end` belongs to another interpretation of the text."""
        return start == self._start and (end == self._end if self._has_ended else end >= self._end)

    def parse_value(self, data: bytes, end: int, is_open: bool) -> Any:
        """Consume `data` up to `end` and return the placeholder's partial value."""
        new_bytes = data[self._end : end]
        self._end = end
        self._has_ended = not is_open
        if self._partial_parser is not None:
            return self._partial_parser.feed_text(new_bytes.decode(), is_final=not is_open)
        return None if is_open and self._is_choice else data[self._start : end].decode()


def template(text: str, /, **holes: object) -> Constraint[dict[str, Any]]:
    """Create a constraint for literal text with placeholders.

    The value is a dict that maps each placeholder name to its value.

    Args:
        text: The template. Each `{name}` is a placeholder, and `{{` and `}}` are literal braces.
        holes: The constraint for each placeholder, or any value that `as_constraint` accepts.
    """
    literals, names = _parse_template(text)
    for name in holes.keys() - names:
        raise InvalidConstraint(
            f"the template has no placeholder {{{name}}}; remove the argument {name}="
        )
    return TemplateConstraint(
        literals, {name: _create_placeholder_constraint(name, holes) for name in names}
    )


def _parse_template(text: str) -> tuple[list[str], list[str]]:
    """Return the literals of the template `text` and the placeholder names between them."""
    if not isinstance(text, str) or len(text) > MAX_GRAMMAR_BYTES:
        raise InvalidConstraint(
            f"the template text must be a str of at most {MAX_GRAMMAR_BYTES >> 20} MB"
        )
    try:
        text.encode()
        parts = list(string.Formatter().parse(text))
    except ValueError as error:
        raise InvalidConstraint(f"the template text cannot be parsed: {error}") from None
    literals = [""]
    names: list[str] = []
    for literal, name, format_spec, conversion in parts:
        literals[-1] += literal
        if name is None:
            continue
        if not name.isidentifier() or format_spec or conversion:
            raise InvalidConstraint(
                f"the placeholder {{{name}…}} must be an identifier in braces; to escape a "
                "literal brace, double it"
            )
        if name in names:
            raise InvalidConstraint(
                f"the placeholder {{{name}}} occurs twice; use a unique name for each placeholder"
            )
        names.append(name)
        literals.append("")
    if not names:
        raise InvalidConstraint(
            "the template text requires at least one placeholder, such as {name}"
        )
    return literals, names


def _create_placeholder_constraint(name: str, constraints: dict[str, object]) -> Constraint:
    if name not in constraints:
        raise InvalidConstraint(f"the placeholder {{{name}}} has no constraint; pass {name}=")
    try:
        constraint = as_constraint(constraints[name])
    except InvalidConstraint as error:
        raise InvalidConstraint(f"in {{{name}}}: {error}") from error
    if (
        isinstance(constraint, ToolsConstraint)
        or constraint.reasoning_options != ReasoningOptions()
    ):
        raise InvalidConstraint(
            f"in {{{name}}}: a placeholder cannot use tools or the reasoning options after= and "
            "max_reasoning_tokens="
        )
    return constraint
