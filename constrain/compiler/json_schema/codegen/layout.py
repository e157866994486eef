"""Formatting options for generated JSON: key order, additional keys and whitespace."""

from dataclasses import dataclass
from typing import Literal, get_args

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.expressions import Expr
from constrain.errors import InvalidConstraint

KeyOrder = Literal["declared", "any"]
Whitespace = Literal["spaced", "compact", "flexible"]

_FLEXIBLE_WHITESPACE = ex.create_repeat(ex.create_character_choice(" \t\n\r"), 0, 40)


@dataclass(frozen=True)
class JsonLayout:
    extra_keys: bool
    key_order: KeyOrder
    whitespace: Whitespace

    def __post_init__(self) -> None:
        for name, literal_type in (("key_order", KeyOrder), ("whitespace", Whitespace)):
            if getattr(self, name) not in get_args(literal_type):
                allowed_values = " or ".join(map(repr, get_args(literal_type)))
                raise InvalidConstraint(
                    f"{name} must be {allowed_values}, not {getattr(self, name)!r}"
                )

    @property
    def optional_whitespace(self) -> Expr:
        return (
            ex.create_lexeme(_FLEXIBLE_WHITESPACE) if self.whitespace == "flexible" else ex.EPSILON
        )

    def compile_separator(self, char: str) -> Expr:
        """Return an expression for `char`, a comma or a colon, with its surrounding whitespace."""
        if self.whitespace == "flexible":
            return ex.create_sequence(
                self.optional_whitespace, ex.create_literal(char), self.optional_whitespace
            )
        return ex.create_literal(f"{char} " if self.whitespace == "spaced" else char)

    def compile_container(self, brackets: str, members: Expr, allow_empty: bool) -> Expr:
        """Return an expression for `members` enclosed in `brackets`.

        `members` must not be nullable, because two adjacent whitespace lexemes would merge.
        """
        contents = ex.create_alternation(
            ex.create_sequence(members, self.optional_whitespace),
            ex.EPSILON if allow_empty else ex.EMPTY_LANGUAGE,
        )
        return ex.create_sequence(
            ex.create_literal(brackets[0]),
            self.optional_whitespace,
            contents,
            ex.create_literal(brackets[1]),
        )
