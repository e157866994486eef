"""Text constraints: regexes, grammars, choices and lm-format-enforcer parsers."""

import enum
import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.analysis.lexemes import assign_lexemes
from constrain.compiler.grammar.grammar import START_RULE, Grammar
from constrain.compiler.grammar.parser import syntax_detection
from constrain.compiler.grammar.parser.regexes import translate_regex
from constrain.compiler.grammar.step_budget import limit_compile_steps
from constrain.constraints.base import MAX_CACHED_CONSTRAINTS, Constraint, validate_full_match
from constrain.errors import InvalidConstraint
from constrain.matchers.base import Matcher
from constrain.matchers.llguidance_matcher import (
    CompiledGrammar,
    LLGuidanceMatcher,
    validate_tokenizable,
)
from constrain.matchers.unconstrained import UnconstrainedMatcher
from constrain.matchers.vocabulary import Vocabulary, get_byte_vocabulary
from constrain.results import Enforcement, Explanation, ExplanationRow
from constrain.utils.limits import MAX_GRAMMAR_BYTES

if TYPE_CHECKING:
    from lmformatenforcer import CharacterLevelParser


class GrammarConstraint(Constraint[str]):
    """A regex, grammar or choice constraint. `description` names its type in messages."""

    def __init__(
        self,
        description: str,
        grammar: Grammar | str,
        instruction: str,
        *,
        options: tuple[str, ...] = (),
        source: str | None = None,
        syntax: syntax_detection.Syntax | None = None,
        pattern: str | None = None,
    ) -> None:
        if isinstance(grammar, Grammar) and grammar.shortest_match is None:
            raise InvalidConstraint(f"no text matches this {description}", line=1)
        self._description = description
        self._compiled_grammar = CompiledGrammar(grammar)
        self._instruction_text = instruction
        self.options = options
        self._source = source
        self.syntax = syntax
        self.pattern = pattern
        self._parsed_grammar = grammar if isinstance(grammar, Grammar) else None
        self.is_choice = bool(options)
        matcher = self.create_matcher(get_byte_vocabulary())
        if isinstance(grammar, str) and not matcher.is_accepting() and not matcher.can_continue():
            raise InvalidConstraint(f"no text matches this {description}", line=1)

    @property
    def grammar_text(self) -> str | None:
        return self._source

    @property
    def grammar(self) -> Grammar | None:
        return self._parsed_grammar

    def explain(self) -> Explanation:
        return Explanation([ExplanationRow("", self._description, Enforcement.MASKED)])

    def create_matcher(self, vocabulary: Vocabulary) -> LLGuidanceMatcher:
        if self.options:
            validate_tokenizable(vocabulary, "".join(set("".join(self.options))))
        return self._compiled_grammar.create_matcher(vocabulary)

    def validate_text(self, text: str) -> str:
        return validate_full_match(text, self)

    def build_instruction(self) -> str:
        return self._instruction_text

    def can_truncate_value(self, answer: bytes) -> bool:
        # Ending a statement anywhere except after its terminator can drop a clause.
        is_open_statement = self._source is not None and not answer.endswith((b";", b"\n"))
        return is_open_statement or super().can_truncate_value(answer)


class ParserConstraint(Constraint[str]):
    """A constraint for the text that an lm-format-enforcer parser accepts."""

    def __init__(self, parser: CharacterLevelParser) -> None:
        self._parser = parser

    def explain(self) -> Explanation:
        return Explanation([ExplanationRow("", type(self._parser).__name__, Enforcement.MASKED)])

    def create_matcher(self, vocabulary: Vocabulary) -> Matcher:
        from constrain.matchers.format_enforcer.from_parser import FormatEnforcerMatcher

        return FormatEnforcerMatcher(self._parser, vocabulary)

    def validate_text(self, text: str) -> str:
        return validate_full_match(text, self)


class _UnconstrainedText(Constraint[str]):
    is_unconstrained = True

    def explain(self) -> Explanation:
        return Explanation()

    def create_matcher(self, vocabulary: Vocabulary) -> Matcher:
        return UnconstrainedMatcher(vocabulary)

    def validate_text(self, text: str) -> str:
        return text


UNCONSTRAINED: Constraint[str] = _UnconstrainedText()
"""The constraint that `constraint=None` selects."""


def _validate_source_text(description: str, text: object) -> str:
    """Return `text`, or raise `InvalidConstraint` if it is not a str within the size limit."""
    if not isinstance(text, str):
        raise InvalidConstraint(f"a {description} must be a str, not {type(text).__name__}")
    if len(text.encode(errors="surrogatepass")) > MAX_GRAMMAR_BYTES:
        raise InvalidConstraint(
            f"the {description} is larger than {MAX_GRAMMAR_BYTES >> 20} MB", line=1
        )
    return text


@functools.lru_cache(MAX_CACHED_CONSTRAINTS)
def _compile_regex(pattern: str, flags: int) -> Constraint[str]:
    with limit_compile_steps("regex", len(pattern)):
        compiled_rules = Grammar({START_RULE: ex.create_lexeme(translate_regex(pattern, flags))})
    instruction = f"The answer must match this regex: {pattern}"
    flagless_pattern = None if flags & ~re.UNICODE else pattern
    return GrammarConstraint("regex", compiled_rules, instruction, pattern=flagless_pattern)


def regex(
    pattern: str | re.Pattern[str],
    *,
    after: str | None = None,
    max_reasoning_tokens: int | None = None,
) -> Constraint[str]:
    """Create a constraint for text that `re.fullmatch` matches with `pattern`.

    Args:
        pattern: A regex in Python syntax. The flags of a compiled pattern are preserved.
        after: A marker, such as "Answer:". The text before it is unconstrained reasoning.
        max_reasoning_tokens: The token limit for the model's reasoning or the text before `after`.
    """
    flags = 0
    if isinstance(pattern, re.Pattern):
        flags = pattern.flags
        pattern = pattern.pattern
    constraint = _compile_regex(_validate_source_text("regex", pattern), flags)
    return constraint.apply_reasoning_options(after, max_reasoning_tokens)


@functools.lru_cache(MAX_CACHED_CONSTRAINTS)
def _compile_grammar(text: str, syntax: syntax_detection.Syntax) -> Constraint[str]:
    # Import Lark lazily, so that only programs that use a grammar pay the import time.
    from constrain.compiler.grammar.parser import bnf, lark_syntax

    instruction = f"The answer must follow this grammar:\n{text}"
    if syntax == "lark":
        with limit_compile_steps("grammar", len(text)):
            parsed_rules = lark_syntax.parse_lark(text)
            lark_grammar = (
                lark_syntax.convert_to_llguidance(text)
                if parsed_rules is None
                else assign_lexemes(Grammar(parsed_rules))
            )
        return GrammarConstraint(
            "Lark grammar", lark_grammar, instruction, source=text, syntax=syntax
        )
    with limit_compile_steps("grammar", len(text)):
        compiled_rules = assign_lexemes(Grammar(bnf.parse_rules(text, syntax)))
    description = f"{syntax.upper()} grammar"
    return GrammarConstraint(description, compiled_rules, instruction, source=text, syntax=syntax)


def grammar(
    text: str | os.PathLike[str],
    *,
    syntax: Literal["gbnf", "bnf", "ebnf", "lark"] | None = None,
    after: str | None = None,
    max_reasoning_tokens: int | None = None,
) -> Constraint[str]:
    """Create a constraint from a GBNF, classic BNF, EBNF or Lark grammar.

    Args:
        text: The grammar source, or the `Path` of a grammar file.
        syntax: The grammar syntax. By default it is detected from the first rule.
        after: A marker, such as "Answer:". The text before it is unconstrained reasoning.
        max_reasoning_tokens: The token limit for the model's reasoning or the text before `after`.
    """
    if syntax not in (None, "gbnf", "bnf", "ebnf", "lark"):
        raise InvalidConstraint(f"syntax must be 'gbnf', 'bnf', 'ebnf' or 'lark', not {syntax!r}")
    if isinstance(text, os.PathLike):
        text = syntax_detection.read_grammar_file(Path(text))
    text = _validate_source_text("grammar", text).removeprefix("\ufeff").replace("\r\n", "\n")
    resolved_syntax = "bnf" if syntax == "ebnf" else syntax or syntax_detection.detect_syntax(text)
    return _compile_grammar(text, resolved_syntax).apply_reasoning_options(
        after, max_reasoning_tokens
    )


@functools.lru_cache(MAX_CACHED_CONSTRAINTS)
def _compile_choice(options: tuple[str, ...]) -> Constraint[str]:
    compiled_rules = Grammar(
        {START_RULE: ex.create_lexeme(ex.create_alternation(*map(ex.create_literal, options)))}
    )
    instruction = f"Answer with one of these and nothing else: {', '.join(options)}"
    return GrammarConstraint("choice", compiled_rules, instruction, options=options)


class EnumConstraint[E: enum.Enum](Constraint[E]):
    """A choice constraint whose value is a member of `enum_type`."""

    is_choice = True

    def __init__(self, enum_type: type[E]) -> None:
        self._enum_type = enum_type
        self.members = map_text_to_members(enum_type)
        self.text_constraint = choice(self.members)
        self.options = self.text_constraint.options

    @property
    def value_type(self) -> Any:
        return self._enum_type

    @property
    def grammar(self) -> Grammar | None:
        return self.text_constraint.grammar

    def explain(self) -> Explanation:
        return self.text_constraint.explain()

    def create_matcher(self, vocabulary: Vocabulary) -> Matcher:
        return self.text_constraint.create_matcher(vocabulary)

    def validate_text(self, text: str) -> E:
        return self.members[self.text_constraint.validate_text(text)]

    def build_instruction(self) -> str | None:
        return self.text_constraint.build_instruction()


def map_text_to_members[E: enum.Enum](enum_type: type[E]) -> dict[str, E]:
    """Map output text to members: by value if all values are strings, and otherwise by name."""
    has_string_values = all(isinstance(member.value, str) for member in enum_type)
    return {member.value if has_string_values else member.name: member for member in enum_type}


@overload
def choice[E: enum.Enum](  # type: ignore[overload-overlap]
    options: type[E], *, after: str | None = None, max_reasoning_tokens: int | None = None
) -> Constraint[E]: ...
@overload
def choice(
    options: Iterable[str], *, after: str | None = None, max_reasoning_tokens: int | None = None
) -> Constraint[str]: ...
def choice(
    options: Iterable[str] | type[enum.Enum],
    *,
    after: str | None = None,
    max_reasoning_tokens: int | None = None,
) -> Constraint[Any]:
    """Create a constraint for exactly one of `options`.

    Args:
        options: The allowed strings, of which one may be a prefix of another, or an `Enum` class.
            For an `Enum`, the value is a member. The model generates the member's value if all
            values are strings, and otherwise its name.
        after: A marker, such as "Answer:". The text before it is unconstrained reasoning.
        max_reasoning_tokens: The token limit for the model's reasoning or the text before `after`.
    """
    if isinstance(options, enum.EnumType):
        return EnumConstraint[Any](options).apply_reasoning_options(after, max_reasoning_tokens)
    option_tuple = tuple(options)
    if (
        isinstance(options, str)
        or not option_tuple
        or not all(isinstance(option, str) for option in option_tuple)
    ):
        raise InvalidConstraint(f"options must be a list of one or more strings, not {options!r}")
    _validate_source_text("choice", "".join(option_tuple))
    return _compile_choice(option_tuple).apply_reasoning_options(after, max_reasoning_tokens)
