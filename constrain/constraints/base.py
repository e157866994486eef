"""The base classes of all constraints."""

import copy
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from constrain.compiler.grammar.grammar import Grammar
from constrain.compiler.json_schema.view import SchemaView
from constrain.errors import InvalidConstraint, InvalidOutput
from constrain.matchers.base import Matcher
from constrain.matchers.segments.formats import ReplyFormat
from constrain.matchers.segments.replies import create_reply_matcher
from constrain.matchers.vocabulary import Vocabulary, get_byte_vocabulary
from constrain.results import Explanation

# lm-format-enforcer imports torch if torch is installed, so import it lazily.
if TYPE_CHECKING:
    from lmformatenforcer import CharacterLevelParser

MAX_CACHED_CONSTRAINTS = 64
"""The cache size for compiled constraints, per constraint type."""


class ReasoningOptions(NamedTuple):
    """The user's options for the unconstrained text before an answer."""

    after: str | None = None
    max_reasoning_tokens: int | None = None


class PartialParser(Protocol):
    def feed_text(self, text: str, is_final: bool = False) -> Any:
        """Append `text` and return the partial value, built from JSON types."""


class ConstraintBase[T = Any](ABC):
    """Internal: the interface that the engine uses. Every member describes only the answer."""

    reasoning_options = ReasoningOptions()
    is_json = False
    is_unconstrained = False
    is_choice = False
    has_size_limits = False
    """True if any array or object has a minimum or maximum size."""
    has_composed_values = False
    wrapped_scalar: Constraint | None = None
    """The constraint on the value, if this constraint is an object whose only key is "value"."""
    options: tuple[str, ...] = ()
    """The allowed strings of a choice constraint."""
    pattern: str | None = None
    """The pattern of a regex constraint that has no flags."""

    @property
    def value_type(self) -> Any:
        """The type annotation of the result of `validate_text`."""
        return str

    @abstractmethod
    def create_matcher(self, vocabulary: Vocabulary) -> Matcher: ...

    @abstractmethod
    def validate_text(self, text: str) -> T:
        """Return the value of `text`. Raise `InvalidOutput` if `text` is invalid."""

    def is_valid(self, text: str) -> bool:
        """Internal: return True if the constraint accepts `text`."""
        try:
            self.validate_text(text)
        except InvalidOutput:
            return False
        return True

    def build_instruction(self) -> str | None:
        """Return prompt text that describes the expected answer, or None."""
        return None

    @property
    def grammar(self) -> Grammar | None:
        """The language as a `Grammar`, or None. A schema's grammar can overapproximate it."""
        return None

    def create_partial_parser(self) -> PartialParser | None:
        """Return a parser for incomplete output, or None if the value is the text itself."""
        return None

    def can_truncate_value(self, answer: bytes) -> bool:
        """Return True if forcing completion after `answer` could truncate a value."""
        return not self.is_choice and answer[-1:].isalnum()

    def bind_validation_context(self, context: Any) -> Self:
        """Return an equivalent constraint that passes `context` to Pydantic validators."""
        return self

    def apply_reasoning_options(self, after: str | None, max_reasoning_tokens: int | None) -> Self:
        """Return the constraint with these options. Raise `InvalidConstraint` if one is invalid."""
        if after is None and max_reasoning_tokens is None:
            return self
        if after is not None and (not isinstance(after, str) or not after):
            raise InvalidConstraint(
                "after must be a non-empty string that ends the reasoning, such as '</think>', "
                f"not {after!r}"
            )
        token_limit = max_reasoning_tokens
        if token_limit is not None and (not isinstance(token_limit, int) or token_limit < 0):
            raise InvalidConstraint(
                f"max_reasoning_tokens must be a non-negative integer, not {token_limit!r}"
            )
        clone = copy.copy(self)
        clone.reasoning_options = ReasoningOptions(
            after or self.reasoning_options.after, token_limit
        )
        return clone


class Constraint[T = Any](ConstraintBase[T]):
    """An immutable description of valid output, which threads and models can share.

    The type parameter is the type of the value that `parse` returns.
    """

    @property
    def after(self) -> str | None:
        """The marker that ends the unconstrained reasoning, or None."""
        return self.reasoning_options.after

    @property
    def schema(self) -> Any:
        """A copy of the JSON Schema, or None for other constraint types."""
        return None

    @property
    def view(self) -> SchemaView | None:
        """The JSON Schema with its references resolved, or None for other constraint types."""
        return None

    @property
    def grammar_text(self) -> str | None:
        """The source text of a `grammar` constraint, or None for other constraint types."""
        return None

    def parse(self, text: str) -> T:
        """Return the value of `text`, or raise `InvalidOutput` if `text` is invalid.

        If `after` is set, `text` may start with reasoning.
        """
        return self.validate_text(extract_answer(text, self))

    def parse_partial(self, text: str) -> Any:
        """Return the unvalidated value of the incomplete output `text`, built from JSON types.

        Raises `InvalidOutput` if `text` is malformed.
        """
        answer = extract_answer(text, self)
        partial_parser = self.create_partial_parser()
        try:
            return answer if partial_parser is None else partial_parser.feed_text(answer)
        except (ValueError, RecursionError) as error:
            if self.after is not None and self.after not in text:
                # The output is still in the reasoning.
                return None
            raise InvalidOutput(f"text is not a prefix of a valid output: {error}", text) from None

    def parser(self) -> CharacterLevelParser:
        """Return an lm-format-enforcer parser for the same language."""
        from constrain.matchers.format_enforcer.as_parser import MatcherParser

        vocabulary = get_byte_vocabulary()
        matcher = self.create_matcher(vocabulary)
        if self.after is not None:
            reply_format = ReplyFormat().replace_reasoning_marker(self.after)
            token_limit = self.reasoning_options.max_reasoning_tokens
            matcher = create_reply_matcher(vocabulary, reply_format, matcher, None, token_limit)
        return MatcherParser(matcher)

    @abstractmethod
    def explain(self) -> Explanation:
        """Return a report of how each part of the constraint is enforced."""


def build_full_instruction(constraint: Constraint) -> str | None:
    """Return prompt text that describes the answer and the `after` marker of `constraint`."""
    instruction = constraint.build_instruction()
    marker = (constraint.after or "").strip()
    if not marker:
        return instruction
    reasoning_instruction = (
        f"First think it through. Then write {marker} and after that only the answer."
    )
    return "\n".join(filter(None, (reasoning_instruction, instruction)))


def extract_answer(text: str, constraint: Constraint) -> str:
    """Return the part of `text` after `constraint.after`, or all of `text` without that marker."""
    if constraint.after is None or constraint.after not in text:
        return text
    matcher = constraint.create_matcher(get_byte_vocabulary())
    padding = "".join(char for char in "\n " if not matcher.can_accept_bytes(char.encode()))
    return text.partition(constraint.after)[2].lstrip(padding)


def validate_full_match(text: str, constraint: Constraint) -> str:
    """Return `text` if the matcher of `constraint` accepts it. Otherwise raise `InvalidOutput`."""
    matcher = constraint.create_matcher(get_byte_vocabulary())
    data = text.encode(errors="surrogatepass")
    if not matcher.can_accept_bytes(data):
        for index, char in enumerate(text):
            piece = char.encode(errors="surrogatepass")
            if not matcher.can_accept_bytes(piece):
                raise InvalidOutput(f"{char!r} is not allowed at offset {index}", text)
            matcher.accept_bytes(piece)
    matcher.accept_bytes(data)
    if not matcher.is_accepting():
        raise InvalidOutput(f"the text ending in {text[-40:]!r} is incomplete", text)
    return text
